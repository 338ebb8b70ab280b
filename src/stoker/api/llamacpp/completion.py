"""POST /completion and /infill"""

import time
from collections import Counter
from typing import Annotated, Any, Required

import msgspec

from stoker.api.body import Absent, Alias, BodyDecoder, CheckedLater, GenerationBody, select
from stoker.api.dialect import GenerationRoute, StreamingHandler
from stoker.api.models import Models
from stoker.api.peer_fields import PEER_FIELDS
from stoker.api.replies import data_event, error_body, extension_fields, logprob_object, warnings_field
from stoker.checks import checked
from stoker.errors import RequestError, StokerError
from stoker.generation.frames import Choice, Delta, Frame, Reply, Usage
from stoker.generation.output.completion import Completion
from stoker.generation.request.constraints import Constraints, take_constraint
from stoker.generation.request.types import Count, Sampling, check_raw, check_sampling
from stoker.tasks.infill import Infill
from stoker.tasks.line_limits import LineLimiter, LineLimits
from stoker.text.fim import ContextSnippet, Mode

_BANNED_BIAS = -100
_PENALTIES_OFF = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
# The values that turn each sampler off.
_SAMPLERS_OFF: dict[str, dict[str, int]] = {
    "top_k": {"top_k": 0}, "top_p": {"top_p": 1}, "min_p": {"min_p": 0}, "typ_p": {"typical_p": 1},
    "tfs_z": {"tfs_z": 1}, "top_n_sigma": {"top_n_sigma": -1}, "xtc": {"xtc_probability": 0},
    "temperature": {"temperature": 1, "dynatemp_range": 0}, "penalties": _PENALTIES_OFF, "dry": {"dry_multiplier": 0},
}  # fmt: skip
_SAMPLER_BY_LETTER = {
    "k": "top_k", "p": "top_p", "m": "min_p", "t": "temperature", "e": "penalties", "i": "infill",
    "d": "dry", "y": "typ_p", "s": "top_n_sigma", "x": "xtc", "a": "adaptive_p", "f": "tfs_z",
}  # fmt: skip
_OTHER_SPELLINGS = {"temp": "temperature", "nucleus": "top_p", "typical_p": "typ_p", "typical": "typ_p"}
# llama.cpp's `infill` sampler keeps only tokens that are about as likely as the best one.
_INFILL_MIN_P = 0.5

# These do not affect the reply, or they tune an unsupported sampler.
_IGNORED = {
    "cache_prompt", "id_slot", "n_keep", "n_discard", "n_cache_reuse", "t_max_prompt_ms", "sse_ping_interval",
    "mirostat_tau", "mirostat_eta", "adaptive_decay",
}  # fmt: skip
_UNSUPPORTED = PEER_FIELDS | {"session": ()}


class LlamaCppBody(GenerationBody, Sampling, Constraints, total=False):
    max_tokens: CheckedLater[int]  # type: ignore[misc]  # A negative value means no limit.
    temperature: float  # type: ignore[misc]  # A negative value means greedy.
    seed: Annotated[int, Absent((-1, 2**32 - 1))]  # type: ignore[misc]
    logit_bias: list[tuple[int, float | bool]] | dict[int, float | bool]  # type: ignore[misc]
    grammar: Annotated[str, Absent(("",))]  # type: ignore[misc]
    n_predict: Annotated[int, Alias("max_tokens", overrides=True)]
    n_cmpl: Annotated[int, Alias("n", overrides=True)]
    n_probs: Annotated[int, Alias("top_logprobs", overrides=True)]
    repeat_penalty: Annotated[float, Alias("repetition_penalty", overrides=True)]
    samplers: str | list[str]
    n_indent: Count
    t_max_predict_ms: float | None
    return_tokens: bool
    return_progress: bool
    timings_per_token: bool
    response_fields: list[str]


class LlamaCppCompletionBody(LlamaCppBody):
    prompt: CheckedLater[str | list[int | str | list[int]]]


class InfillBody(LlamaCppBody, total=False):
    input_prefix: Required[str]
    input_suffix: Required[str]
    input_extra: list[ContextSnippet]
    prompt: str
    fim_mode: Mode


def read_sampling(body: LlamaCppBody) -> Sampling:
    given = select(body, Sampling.__annotations__)
    if given.get("top_logprobs"):
        given["logprobs"] = True
    if checked(given.get("max_tokens", 0), int, "max_tokens") < 0:
        del given["max_tokens"]
    if given.get("temperature", 0) < 0:
        given["temperature"] = 0
    if "logit_bias" in given:
        biases = dict(given["logit_bias"])
        given["logit_bias"] = {token: _BANNED_BIAS if bias is False else bias for token, bias in biases.items()}
    if "samplers" in body:
        _apply_samplers(body["samplers"], given)
    if given.get("repeat_last_n") == 0:  # A penalty that is off may have any value.
        given |= _PENALTIES_OFF
    return check_sampling(given)


def _apply_samplers(samplers: str | list[str], given: dict[str, Any]) -> None:
    """Turns off the samplers that are left out. `samplers` is a list of names, or a string of their letters."""
    names = set()
    for entry in samplers:
        name = _SAMPLER_BY_LETTER.get(entry, "") if isinstance(samplers, str) else entry.replace("-", "_")
        name = _OTHER_SPELLINGS.get(name, name)
        if name not in _SAMPLER_BY_LETTER.values():
            raise RequestError(f"Invalid samplers: {entry[:64]!r} is not a sampler", param="samplers")
        names.add(name)
    for name, off in _SAMPLERS_OFF.items():
        if name not in names:
            given |= off
    if "infill" in names:
        given["min_p"] = max(_INFILL_MIN_P, checked(given.get("min_p", 0), float, "min_p"))


class LlamaCppHandler(StreamingHandler):
    """A subclass must pass each frame to `_record_time` as the engine produces it."""

    def _read(self, body: Any) -> None:
        self._returns_tokens = body.get("return_tokens")
        self._returns_progress = self.stream and body.get("return_progress", False)
        self._always_timed = body.get("timings_per_token")
        self._selected = body.get("response_fields")
        seconds = (body.get("t_max_predict_ms") or 0) / 1000
        self._limits = LineLimits(body.get("n_indent", 0), seconds if seconds > 0 else None)
        self._constraint = take_constraint(dict(body))
        self._sampling = read_sampling(body)
        self._predicted: Counter[int] = Counter()
        self._started_at = self._latest_at = time.perf_counter()
        self._first_token_at: float | None = None

    def _record_time(self, frame: Frame) -> Frame:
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
        return msgspec.json.encode(results if len(results) > 1 else results[0])

    def events(self, model: str, frame: Frame) -> bytes:
        events = []
        if progress := frame.prompt_progress:
            events.append(self._piece(0, Delta(index=0), frame.usage) | {"prompt_progress": progress})
        for delta in frame.choices:
            self._predicted[delta.index] += len(delta.token_ids)
            if delta.text or delta.token_ids:
                timings = {"timings": self._timings(delta.index, frame.usage)} if self._always_timed else {}
                events.append(self._piece(delta.index, delta, frame.usage) | timings)
            if delta.finish_reason:
                empty = self._piece(delta.index, Delta(index=delta.index), frame.usage)
                events.append(self._ending(empty, delta, model, frame))
        return b"".join(map(data_event, events))

    def ping_event(self, model: str) -> bytes:
        return b": keep-alive\n\n"

    def error_event(self, error: StokerError) -> bytes:
        return data_event(msgspec.Raw(error_body(error)))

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

    def _ending(self, piece: dict[str, Any], choice: Choice | Delta, model: str, end: Reply | Frame) -> dict[str, Any]:
        word = choice.stopped_by if isinstance(choice.stopped_by, str) else ""
        result = piece | {
            "stop": True,
            "model": model,
            "stop_type": "word" if word else "eos" if choice.finish_reason == "stop" else "limit",
            "stopping_word": word,
            "truncated": False,  # A prompt that is too long is refused.
            "tokens_cached": end.usage.cached_tokens,
            "generation_settings": {"n_predict": self._sampling.get("max_tokens", -1), **self._sampling},
            "timings": self._timings(piece["index"], end.usage),
            **msgspec.to_builtins(extension_fields(end)),
        }
        return warnings_field(end) | _response_fields(result, self._selected) if self._selected else result

    def _timings(self, index: int, usage: Usage) -> dict[str, float]:
        first_token_at = self._first_token_at or self._latest_at
        return {
            "cache_n": usage.cached_tokens,
            **_rates("prompt", usage.prompt_tokens - usage.cached_tokens, first_token_at - self._started_at),
            **_rates("predicted", self._predicted[index], self._latest_at - first_token_at),
        }


class CompletionHandler(LlamaCppHandler):
    def _read(self, body: LlamaCppCompletionBody) -> None:
        super()._read(body)
        self._raw = check_raw(body["prompt"], echo=False)

    def submit(self, models: Models) -> Completion:
        pipeline = models.find(self.model)
        choices = len(self._raw.prompts) * (self._sampling.get("n") or 1)
        limiter = LineLimiter(self._limits, pipeline.input_processor.tokenizer, choices)
        request = self.scheduling.request(
            self._raw, self._sampling, constraint=self._constraint, return_progress=self._returns_progress
        )
        return pipeline.submit(request, transform=lambda frame: self._record_time(limiter(frame)))


class InfillHandler(LlamaCppHandler):
    def _read(self, body: InfillBody) -> None:
        super()._read(body)
        self._infill = Infill(
            body["input_prefix"], body["input_suffix"], body.get("fim_mode"), body.get("prompt", ""),
            body.get("input_extra", []), self._constraint, self._limits, self._record_time,
            trims_prefix=True, return_progress=self._returns_progress,
        )  # fmt: skip

    def submit(self, models: Models) -> Completion:
        return models.infill(self.model, self._infill, self._sampling, self.scheduling)


def _rates(phase: str, tokens: int, seconds: float) -> dict[str, float]:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": 1000 * seconds,
        f"{phase}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{phase}_per_second": tokens / seconds if seconds else 0.0,
    }


def _response_fields(result: dict[str, Any], paths: list[str]) -> dict[str, Any]:
    """A nested field's key is its full path, and an unknown path is left out."""
    selected = {}
    for path in paths:
        value: Any = result
        for name in path.split("/"):
            value = value.get(name) if isinstance(value, dict) else None
        if value is not None:
            selected[path] = value
    return selected


_COMPLETION = BodyDecoder(LlamaCppCompletionBody, _UNSUPPORTED, _IGNORED)
_INFILL = BodyDecoder(InfillBody, _UNSUPPORTED, _IGNORED)
ROUTES = [
    GenerationRoute("/completion", "Continue a prompt (llama.cpp)", _COMPLETION, CompletionHandler),
    GenerationRoute("/completions", "The same as /completion", _COMPLETION, CompletionHandler),
    GenerationRoute("/infill", "Fill in the middle (llama.cpp)", _INFILL, InfillHandler),
]
