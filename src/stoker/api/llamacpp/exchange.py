"""What /completion and /infill have in common: most fields, and the whole reply."""

import time
from collections import Counter
from typing import Any

import msgspec

from stoker.api.dialect import StreamableExchange, dismiss_rest, stoker_object, take
from stoker.api.llamacpp.sampling import UNSERVED_SAMPLERS, take_sampling
from stoker.api.logprobs import logprob_object
from stoker.api.openai.errors import error_body
from stoker.errors import StokerError
from stoker.generation.frames import Choice, Delta, Frame, Reply, Usage
from stoker.generation.request.constraints import take_constraint
from stoker.generation.request.types import Count, SchedulingOptions
from stoker.tasks.line_limits import LineLimits

_encode = msgspec.json.Encoder().encode

# These ask nothing of the reply, or only tune a sampler that is refused when it is on.
_HINTS = {
    "cache_prompt", "id_slot", "n_keep", "n_discard", "n_cache_reuse", "t_max_prompt_ms", "sse_ping_interval",
    "dynatemp_exponent", "dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers",
    "xtc_threshold", "mirostat_tau", "mirostat_eta", "adaptive_decay",
}  # fmt: skip
# Fields that cannot be honoured, each with the values at which it asks for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = UNSERVED_SAMPLERS | {
    **dict.fromkeys(("post_sampling_probs", "return_progress", "grammar_lazy"), (False,)),
    **dict.fromkeys(("lora", "image_data"), ([],)),
    "session": (),
}


class LlamaCppExchange(StreamableExchange):
    """A subclass takes its own fields first, and shows each frame to `_watch` as it arrives."""

    def __init__(self, fields: dict[str, Any], scheduling: SchedulingOptions) -> None:
        self._scheduling = scheduling
        self.model = take(fields, "model", str)
        self.stream = bool(take(fields, "stream", bool))
        self._returns_tokens = bool(take(fields, "return_tokens", bool))
        self._always_timed = bool(take(fields, "timings_per_token", bool))
        self._selected: list[str] | None = take(fields, "response_fields", list[str])
        seconds = (take(fields, "t_max_predict_ms", float) or 0) / 1000
        self._limits = LineLimits(take(fields, "n_indent", Count) or 0, seconds if seconds > 0 else None)
        if fields.get("grammar") == "":
            del fields["grammar"]
        self._constraint = take_constraint(fields)
        self._sampling = take_sampling(fields)
        dismiss_rest(fields, _UNSUPPORTED, _HINTS)

        self._predicted: Counter[int] = Counter()
        self._started_at = self._latest_at = time.perf_counter()
        self._first_token_at: float | None = None

    def _watch(self, frame: Frame) -> Frame:
        self._latest_at = time.perf_counter()
        if frame.choices and self._first_token_at is None:
            self._first_token_at = self._latest_at
        return frame

    def reply(self, reply: Reply) -> bytes:
        results = []
        for index, choice in enumerate(reply.choices):
            self._predicted[index] = len(choice.token_ids)
            piece = self._piece(index, choice, reply.usage)
            if not self._returns_tokens:
                piece["tokens"] = []
            results.append(self._ending(piece, choice, reply.model, reply))
        return _encode(results if len(results) > 1 else results[0])

    def events(self, model: str, frame: Frame) -> bytes:
        events = []
        for delta in frame.choices:
            self._predicted[delta.index] += len(delta.token_ids)
            if delta.text or delta.token_ids:
                timings = {"timings": self._timings(delta.index, frame.usage)} if self._always_timed else {}
                events.append(self._piece(delta.index, delta, frame.usage) | timings)
            if delta.finish_reason:
                empty = self._piece(delta.index, Delta(index=delta.index), frame.usage)
                events.append(self._ending(empty, delta, model, frame))
        return b"".join(b"data: %b\n\n" % _encode(event) for event in events)

    def keep_alive(self, model: str) -> bytes:
        return b": keep-alive\n\n"

    def error_event(self, error: StokerError) -> bytes:
        return b"data: %b\n\n" % error_body(error)

    def _piece(self, index: int, choice: Choice | Delta, usage: Usage) -> dict[str, Any]:
        piece = {
            "index": index,
            "content": choice.text,
            "tokens": choice.token_ids,
            "stop": False,
            "tokens_predicted": self._predicted[index],
            "tokens_evaluated": usage.prompt_tokens,
        }
        if choice.logprobs:
            piece["completion_probabilities"] = [logprob_object(entry, with_ids=True) for entry in choice.logprobs]
        return piece

    def _ending(
        self, piece: dict[str, Any], choice: Choice | Delta, model: str, whole: Reply | Frame
    ) -> dict[str, Any]:
        word = choice.stopped_by if isinstance(choice.stopped_by, str) else ""
        result = piece | {
            "stop": True,
            "model": model,
            "stop_type": "word" if word else "eos" if choice.finish_reason == "stop" else "limit",
            "stopping_word": word,
            "truncated": False,  # a prompt that is too long is refused
            "tokens_cached": whole.usage.cached_tokens,
            "generation_settings": {"n_predict": self._sampling.get("max_tokens", -1), **self._sampling},
            "timings": self._timings(piece["index"], whole.usage),
            "stoker": msgspec.to_builtins(stoker_object(whole)),
        }
        return _select(result, self._selected) if self._selected else result

    def _timings(self, index: int, usage: Usage) -> dict[str, float]:
        turn = self._first_token_at or self._latest_at
        return {
            "cache_n": usage.cached_tokens,
            **_rates("prompt", usage.prompt_tokens - usage.cached_tokens, turn - self._started_at),
            **_rates("predicted", self._predicted[index], self._latest_at - turn),
        }


def _rates(phase: str, tokens: int, seconds: float) -> dict[str, float]:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": 1000 * seconds,
        f"{phase}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{phase}_per_second": tokens / seconds if seconds else 0.0,
    }


def _select(result: dict[str, Any], paths: list[str]) -> dict[str, Any]:
    """A nested field keeps its whole path as its name. A path that leads nowhere is left out."""
    selected = {}
    for path in paths:
        value: Any = result
        for name in path.split("/"):
            value = value.get(name) if isinstance(value, dict) else None
        if value is not None:
            selected[path] = value
    return selected
