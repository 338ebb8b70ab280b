"""Describes how to draw a sequence's tokens. A draw depends only on the request and the tokens before it."""

import zlib
from typing import cast

import numpy as np

from stoker.engine.sampling.words import Words
from stoker.protocol.request import GenerationRequest
from stoker.protocol.sampling import PENALTIES, SAMPLER_DEFAULTS, SamplerParams, any_set
from stoker.runtimes.sampling import Bitmask, Draw, Ids, Logits

_MAX_BIAS = 1e9  # This keeps logits finite.

Bias = tuple[Ids | None, Logits | None]


def bias_arrays(bias: dict[int, float]) -> Bias:
    if not bias:
        return None, None
    return np.fromiter(bias, np.int32), np.clip(list(bias.values()), -_MAX_BIAS, _MAX_BIAS).astype(np.float32)


class Sampler:
    def __init__(
        self,
        request: GenerationRequest,
        bias: Bias,
        stop_ids: Ids,
        words: Words,
        max_length: int,
        suppressed: Ids | None = None,
    ) -> None:
        self._params = params = cast(SamplerParams, SAMPLER_DEFAULTS | dict(request.sampler))
        params["top_k"] = min(params["top_k"], 2**31)
        self._seed = zlib.crc32(request.rid.encode()) if request.seed is None else request.seed % 2**64
        self._bias_ids, self._bias_values = bias
        self._suppressed = suppressed  # the model's own ban
        self._banned_early = stop_ids if suppressed is None else np.append(stop_ids, suppressed)
        self._words = words
        self._prompt_length = len(request.prompt_ids)
        self._min_length = self._prompt_length + request.min_tokens
        self._history = np.empty(max_length, np.int32) if any_set(params, (*PENALTIES, "dry_multiplier")) else None
        # With input embeddings, the prompt's ids are only placeholders.
        self._history_start = self._prompt_length if request.input_embeds else 0
        self._recorded = self._history_start  # The history holds the sequence's own tokens up to here.
        self._after_breaker = self._history_start  # where the last sequence breaker in those ends

    def draw(self, logits: Logits, tokens: list[int], draft: list[int], allowed: Bitmask | None) -> Draw:
        """Describes the draw that follows `tokens` and `draft`. It stays valid until a call with another draft."""
        position = len(tokens) + len(draft)
        output_length = position - self._prompt_length
        banned = self._banned_early if position < self._min_length else self._suppressed
        bad_words, breakers = self._words
        if bad_words:
            output = tokens[max(self._prompt_length, len(tokens) - bad_words.longest) :] + draft
            banned = bad_words.banned(output) if banned is None else np.append(banned, bad_words.banned(output))
        history, since_breaker = (None, 0) if self._history is None else self._record(self._history, tokens, draft)
        return Draw(
            logits, self._params, self._seed, position, history, output_length, self._bias_ids, self._bias_values,
            banned, allowed, breakers.tokens if breakers else None, since_breaker,
        )  # fmt: skip

    def _record(self, history: Ids, tokens: list[int], draft: list[int]) -> tuple[Ids, int]:
        """Returns the history with the draft, and how many of its tokens follow the last sequence breaker."""
        start, end = self._recorded, len(tokens) + len(draft)
        history[start:end] = tokens[start:] + draft
        self._recorded = len(tokens)
        self._after_breaker = self._find_breaker(history[: len(tokens)], start)
        return history[self._history_start : end], end - self._find_breaker(history[:end], len(tokens))

    def _find_breaker(self, history: Ids, first_new: int) -> int:
        """Returns where the last sequence breaker ends. The tokens before `first_new` have been searched already."""
        if (breakers := self._words.breakers) and first_new < len(history):
            start = max(self._history_start, first_new - breakers.longest)
            if length := breakers.length_through_last(history[start:].tolist()):
                return max(self._after_breaker, start + length)  # It may be a short one inside an earlier long one.
        return self._after_breaker
