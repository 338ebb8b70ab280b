"""Refusing, by the field's name, a wire request that the engine cannot serve as written."""

import math

import msgspec

from stoker.engine.grammar.compiler import GRAMMAR_FIELDS
from stoker.errors import RequestError
from stoker.runtimes.base import Capabilities
from stoker.wire.messages import MAX_TOP_LOGPROBS, Extras, GenerateRequest, SamplingParams

_UNSERVED = (
    "input_embeds",
    "custom_logit_processor",
    "return_hidden_states",
    "bootstrap_host",
    "input_multi_ids",
    "input_extra_infos",
    "multimodal_inputs",
)


def _require(condition: bool, field: str, rule: str) -> None:
    if not condition:
        raise RequestError(f"{field} {rule}", param=field)


def read_extras(params: SamplingParams) -> Extras:
    given = params.custom_params or {}
    for name in given.keys() & Extras.__struct_fields__:
        try:
            msgspec.convert({name: given[name]}, Extras)
        except msgspec.ValidationError as error:
            raise RequestError(f"Invalid custom_params.{name}: {error}", param=f"custom_params.{name}") from None
    return msgspec.convert(given, Extras)


def validate(request: GenerateRequest, capabilities: Capabilities, end_tokens: frozenset[int]) -> None:
    if request.validation_error:
        raise RequestError(request.validation_error, param="validation_error")
    params, tokens, vocab_size = request.sampling_params, request.input_ids or [], capabilities.vocab_size

    unserved = [field for field in _UNSERVED if getattr(request, field)]
    if params.structural_tag is not None:
        unserved.append("structural_tag")
    if request.return_logprob and request.token_ids_logprob:
        unserved.append("token_ids_logprob")
    if request.session_params and request.session_params.id is not None:
        unserved.append("session_params")
    if request.input_ids_unpadded not in (None, tokens):
        unserved.append("input_ids_unpadded")
    if unserved:
        raise RequestError(f"{unserved[0]} is not supported", param=unserved[0], code="unsupported_parameter")

    in_vocabulary = f"must hold token ids from 0 to {vocab_size - 1}"
    _require(bool(tokens), "input_ids", "must not be empty")
    _require(min(tokens) >= 0 and max(tokens) < vocab_size, "input_ids", in_vocabulary)
    prompt_length = len(tokens) - read_extras(params).resumed
    _require(prompt_length > 0, "custom_params.resumed", "must leave a prompt")
    if max(len(tokens), prompt_length + (params.max_new_tokens != 0)) > capabilities.context:
        raise RequestError(
            f"This model's maximum context length is {capabilities.context} tokens. "
            f"However, the prompt has {len(tokens)} tokens.",
            param="input_ids",
            code="context_length_exceeded",
        )
    if request.return_logprob:
        _require(-1 <= request.logprob_start_len < prompt_length, "logprob_start_len", "must be -1 or in the prompt")
        _require(0 <= request.top_logprobs_num <= MAX_TOP_LOGPROBS, "top_logprobs_num", f"is 0 to {MAX_TOP_LOGPROBS}")

    _validate_ranges(params)
    if params.thinking_budget is not None:
        markers = read_extras(params).reasoning
        _require(bool(markers and markers.close.strip()), "thinking_budget", "needs custom_params.reasoning")
        closing_ids = markers.closing_ids if markers else ()
        _require(all(0 <= token < vocab_size for token in closing_ids), "custom_params.reasoning", in_vocabulary)
    stop_ids = set(params.stop_token_ids or ())
    _require(all(0 <= token < vocab_size for token in stop_ids), "stop_token_ids", in_vocabulary)
    _require(not params.min_new_tokens or len(stop_ids | end_tokens) < vocab_size, "stop_token_ids", "leaves no token")
    for key, bias in (params.logit_bias or {}).items():
        _require(
            key.isascii() and key.isdigit() and len(key) < 12 and int(key) < vocab_size, "logit_bias", in_vocabulary
        )
        _require(math.isfinite(bias), "logit_bias", "must hold finite values")


def _validate_ranges(params: SamplingParams) -> None:
    most = math.inf if params.max_new_tokens is None else params.max_new_tokens
    _require(most >= 0, "max_new_tokens", "must not be negative")
    _require(0 <= params.min_new_tokens <= most, "min_new_tokens", "must be from 0 to max_new_tokens")
    _require(0 <= params.temperature < math.inf, "temperature", "must be finite and not negative")
    _require(0 < params.top_p <= 1, "top_p", "must be above 0 and at most 1")
    _require(params.top_k == -1 or params.top_k >= 1, "top_k", "must be -1 or at least 1")
    _require(0 <= params.min_p <= 1, "min_p", "must be from 0 to 1")
    _require(-2 <= params.frequency_penalty <= 2, "frequency_penalty", "must be from -2 to 2")
    _require(-2 <= params.presence_penalty <= 2, "presence_penalty", "must be from -2 to 2")
    _require(0 < params.repetition_penalty <= 2, "repetition_penalty", "must be above 0 and at most 2")
    _require((params.thinking_budget or 0) >= 0, "thinking_budget", "must not be negative")
    grammars = [field for field in GRAMMAR_FIELDS if getattr(params, field) is not None]
    _require(len(grammars) < 2, "".join(grammars[-1:]), "cannot be combined with another grammar")
    _require(not params.logprobs, "logprobs", "must be nil or 0; use return_logprob")
    _require(params.n == 1, "n", "must be 1; send one request per choice")
