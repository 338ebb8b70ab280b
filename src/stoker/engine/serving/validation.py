"""From a wire request to a job that the engine can serve as written, or else to a refusal."""

import math
from typing import NamedTuple

import msgspec

from stoker.engine.grammar.compiler import GRAMMAR_FIELDS
from stoker.engine.multimodal import MultimodalSpan, read_inlays
from stoker.engine.serving.refusals import require, require_absent
from stoker.errors import RequestError
from stoker.protocol.request import MAX_TOP_LOGPROBS
from stoker.runtimes.base import Capabilities
from stoker.wire.messages import Extras, GenerateRequest, SamplingParams

_MOST_SCORED_IDS = 4096
_MOST_STOP_BYTES = 1 << 16


class Job(NamedTuple):
    request: GenerateRequest
    extras: Extras
    tokens: list[int]  # all within the vocabulary; those under an inlay are only placeholders
    inlays: list[MultimodalSpan]


def read_extras(params: SamplingParams) -> Extras:
    given = params.custom_params or {}
    for name in given.keys() & Extras.__struct_fields__:
        try:
            msgspec.convert({name: given[name]}, Extras)
        except msgspec.ValidationError as error:
            raise RequestError(f"Invalid custom_params.{name}: {error}", param=f"custom_params.{name}") from None
    return msgspec.convert(given, Extras)


def check_input(request: GenerateRequest, tokens: list[int], capabilities: Capabilities, room: int = 0) -> None:
    """What holds for any model. `room` is how many more tokens must fit."""
    require_absent(request, ("input_multi_ids", "input_extra_infos"))
    require(bool(tokens), "input_ids", "must not be empty")
    _check_ids(tokens, "input_ids", capabilities)
    if len(tokens) + room > capabilities.context:
        raise RequestError(
            f"This model's maximum context length is {capabilities.context} tokens. "
            f"However, the prompt has {len(tokens)} tokens.",
            param="input_ids",
            code="context_length_exceeded",
        )


def validate(request: GenerateRequest, capabilities: Capabilities, end_tokens: frozenset[int]) -> Job:
    params = request.sampling_params
    extras = read_extras(params)
    require(not extras.pool, "custom_params.pool", "needs an embedding or reranking model")
    if not capabilities.hidden_size:
        where = f" for this model on the {capabilities.runtime} runtime"
        require_absent(request, ("input_embeds", "return_hidden_states"), where=where)

    tokens = _tokens(request, extras)
    prompt_length = len(tokens) - extras.resumed
    require(prompt_length > 0 or not tokens, "custom_params.resumed", "must leave a prompt")
    inlays = read_inlays(request, capabilities, prompt_length)
    if request.multimodal_inputs and request.input_ids_unpadded is None:
        placeholder = request.multimodal_inputs.im_token_id or 0
        for inlay in inlays:
            tokens[inlay.first : inlay.end] = [placeholder] * (inlay.end - inlay.first)
    check_input(request, tokens, capabilities, room=not extras.resumed and params.max_new_tokens != 0)

    if request.return_logprob:
        require(-1 <= request.logprob_start_len < prompt_length, "logprob_start_len", "must be -1 or in the prompt")
        require(0 <= request.top_logprobs_num <= MAX_TOP_LOGPROBS, "top_logprobs_num", f"is 0 to {MAX_TOP_LOGPROBS}")
        scored = request.token_ids_logprob or []
        require(len(scored) <= _MOST_SCORED_IDS, "token_ids_logprob", f"holds at most {_MOST_SCORED_IDS} ids")
        _check_ids(scored, "token_ids_logprob", capabilities)
    _validate_ranges(params)
    _validate_ids(params, extras, capabilities, end_tokens)
    return Job(request, extras, tokens, inlays)


def _tokens(request: GenerateRequest, extras: Extras) -> list[int]:
    tokens = list(request.input_ids or ())
    if (unpadded := request.input_ids_unpadded) is not None:
        fits = len(unpadded) == len(tokens) if request.multimodal_inputs else unpadded == tokens
        require(fits, "input_ids_unpadded", "must be input_ids, but for the positions of media")
        tokens = list(unpadded)
    if (rows := request.input_embeds) is not None:
        require(bool(rows), "input_embeds", "must not be empty")
        if len(tokens) == extras.resumed:
            scored = request.return_logprob and request.logprob_start_len >= 0
            require(not scored, "logprob_start_len", "needs input_ids beside input_embeds")
            tokens[:0] = [0] * len(rows)
        require(len(tokens) - extras.resumed == len(rows), "input_embeds", "must have a row for each of input_ids")
    return tokens


def _check_ids(ids: list[int], field: str, capabilities: Capabilities) -> None:
    within = not ids or (min(ids) >= 0 and max(ids) < capabilities.vocab_size)
    require(within, field, f"must hold token ids from 0 to {capabilities.vocab_size - 1}")


def _validate_ids(params: SamplingParams, extras: Extras, capabilities: Capabilities, ends: frozenset[int]) -> None:
    if params.thinking_budget is not None and (markers := extras.reasoning):
        require(bool(markers.close.strip()), "thinking_budget", "needs a closing marker in custom_params.reasoning")
        _check_ids(markers.closing_ids, "custom_params.reasoning", capabilities)
    _check_ids(stop_ids := params.stop_token_ids or [], "stop_token_ids", capabilities)
    some_left = not params.min_new_tokens or len({*stop_ids, *ends}) < capabilities.vocab_size
    require(some_left, "stop_token_ids", "leaves no token")
    bias = params.logit_bias or {}
    ids = [int(key) if key.isascii() and key.isdigit() and len(key) < 12 else -1 for key in bias]
    _check_ids(ids, "logit_bias", capabilities)
    require(all(map(math.isfinite, bias.values())), "logit_bias", "must hold finite values")


def _validate_ranges(params: SamplingParams) -> None:
    most = math.inf if params.max_new_tokens is None else params.max_new_tokens
    require(most >= 0, "max_new_tokens", "must not be negative")
    require(0 <= params.min_new_tokens <= most, "min_new_tokens", "must be from 0 to max_new_tokens")
    require(0 <= params.temperature < math.inf, "temperature", "must be finite and not negative")
    require(0 < params.top_p <= 1, "top_p", "must be above 0 and at most 1")
    require(params.top_k == -1 or params.top_k >= 1, "top_k", "must be -1 or at least 1")
    require(0 <= params.min_p <= 1, "min_p", "must be from 0 to 1")
    require(-2 <= params.frequency_penalty <= 2, "frequency_penalty", "must be from -2 to 2")
    require(-2 <= params.presence_penalty <= 2, "presence_penalty", "must be from -2 to 2")
    require(0 < params.repetition_penalty <= 2, "repetition_penalty", "must be above 0 and at most 2")
    require((params.thinking_budget or 0) >= 0, "thinking_budget", "must not be negative")
    require(params.stream_interval is None or params.stream_interval > 0, "stream_interval", "must be at least 1")
    short = sum(len(stop.encode()) for stop in params.stop_strings) <= _MOST_STOP_BYTES
    require(short, "stop", f"holds at most {_MOST_STOP_BYTES} bytes")
    grammars = [field for field in GRAMMAR_FIELDS if getattr(params, field) is not None]
    require(len(grammars) < 2, "".join(grammars[-1:]), "cannot be combined with another grammar")
    require(not params.logprobs, "logprobs", "must be nil or 0; use return_logprob")
    require(params.n == 1, "n", "must be 1; send one request per choice")
