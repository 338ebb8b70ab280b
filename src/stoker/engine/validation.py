"""The checks on a request that depend on the model. Each raises a RequestError that names the field."""

from collections.abc import Collection

from msgspec.structs import replace

from stoker.checks import require, require_absent
from stoker.engine.multimodal import PlaceholderRange, audio_range, placeholder_ranges
from stoker.engine.shared import IdentityCache
from stoker.errors import RequestError
from stoker.protocol.request import ADAPTER_SALT, MAX_SCORED_IDS, GenerationRequest
from stoker.runtimes.base import Capabilities


def validate(
    request: GenerationRequest, capabilities: Capabilities, end_tokens: frozenset[int], shared: IdentityCache
) -> tuple[GenerationRequest, list[PlaceholderRange]]:
    """Returns the request, with placeholder ids if it has only `input_embeds`, and its multimodal ranges."""
    require(not request.cache_salt.startswith(ADAPTER_SALT), "cache_salt", "begins with a reserved text")
    if not capabilities.hidden_size:
        where = f" for this model on the {capabilities.runtime} runtime"
        require_absent(request, ("input_embeds", "return_hidden_states"), where=where)
    if (embeds := request.input_embeds) is not None:
        require(embeds, "input_embeds", "must not be empty")
        if not request.prompt_ids:
            scored = request.logprobs and request.logprobs.prompt_start >= 0
            require(not scored, "logprob_start_len", "needs token ids beside input_embeds")
            request = replace(request, prompt_ids=shared.once(_placeholder_ids, embeds))
        require(len(request.prompt_ids) == len(embeds), "input_embeds", "must have a row for each token")
    require(request.prompt_ids or not request.output_ids, "output_ids", "must leave a prompt")
    ranges = []
    if request.images or embeds:
        ranges = shared.once(placeholder_ranges, request.images or None, embeds, capabilities)
    if capabilities.speech or request.audio is not None:
        ranges = [_check_audio(request, capabilities)]
    require(request.prompt_ids, "prompt_ids", "must not be empty")
    shared.once(_check_ids, request.prompt_ids, "prompt_ids", capabilities)
    _check_ids(request.output_ids, "prompt_ids", capabilities)
    needs_token = not request.output_ids and request.max_tokens != 0
    _check_length(len(request.prompt_ids) + len(request.output_ids), capabilities, extra_tokens=needs_token)

    if request.logprobs:
        in_prompt = -1 <= request.logprobs.prompt_start < len(request.prompt_ids)
        require(in_prompt, "logprob_start_len", "must be -1 or in the prompt")
        scored_ids = request.logprobs.token_ids or []
        require(len(scored_ids) <= MAX_SCORED_IDS, "token_ids_logprob", f"holds at most {MAX_SCORED_IDS} ids")
        shared.once(_check_ids, scored_ids, "token_ids_logprob", capabilities)
    if request.thinking_budget is not None and request.reasoning:
        require(request.reasoning.close.strip(), "thinking_budget", "needs a marker that closes the reasoning")
        _check_ids(request.reasoning.closing_ids, "reasoning", capabilities)
    if stop_ids := request.stop_token_ids:
        shared.once(_check_ids, stop_ids, "stop_token_ids", capabilities)
    some_left = not request.min_tokens or shared.once(_count_distinct, stop_ids, end_tokens) < capabilities.vocab_size
    require(some_left, "stop_token_ids", "leaves no token")
    shared.once(_check_ids, request.logit_bias, "logit_bias", capabilities)
    return request, ranges


def check_prompt(tokens: list[int], capabilities: Capabilities) -> None:
    require(tokens, "prompt_ids", "must not be empty")
    _check_ids(tokens, "prompt_ids", capabilities)
    _check_length(len(tokens), capabilities)


def _check_audio(request: GenerationRequest, capabilities: Capabilities) -> PlaceholderRange:
    if (speech := capabilities.speech) is None:
        raise RequestError("This model takes no audio", param="audio", code="unsupported_parameter")
    if request.audio is None:
        raise RequestError("This is a speech model, so a request needs audio", param="audio")
    require_absent(request, ("grammar", "thinking_budget"), where=" for a speech model")
    count = speech.audio_positions
    require(len(request.prompt_ids) > count, "prompt_ids", f"must have {count} placeholders, and then the prompt")
    scores_audio = request.logprobs and 0 <= request.logprobs.prompt_start < count
    require(not scores_audio, "logprob_start_len", "must lie after the audio")
    return audio_range(request.audio, speech)


def _placeholder_ids(embeds: list[list[float]]) -> list[int]:
    return [0] * len(embeds)


def _count_distinct(stop_ids: list[int] | None, end_tokens: frozenset[int]) -> int:
    return len(end_tokens.union(stop_ids or ()))


def _check_length(length: int, capabilities: Capabilities, extra_tokens: int = 0) -> None:
    """`extra_tokens` more must fit in the context."""
    if length + extra_tokens > capabilities.context:
        limit = f"This model's maximum context length is {capabilities.context} tokens."
        message = f"{limit} However, the prompt has {length} tokens."
        raise RequestError(message, param="prompt_ids", code="context_length_exceeded")


def _check_ids(ids: Collection[int], field: str, capabilities: Capabilities) -> None:
    within = not ids or (min(ids) >= 0 and max(ids) < capabilities.vocab_size)
    require(within, field, f"must hold token ids from 0 to {capabilities.vocab_size - 1}")
