"""Fill-in-the-middle, with a cache of deterministic replies."""

import hashlib
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

import msgspec
from cachetools import LRUCache
from msgspec import Struct
from msgspec.structs import replace

from stoker.checks import checked
from stoker.errors import RequestError
from stoker.generation.frames import Fim, Frame, PromptProgress
from stoker.generation.output.completion import Completion, FrameLog
from stoker.generation.preset import Preset
from stoker.generation.request.types import Constraint, Raw, Request, Sampling, SchedulingOptions, resolve_priority
from stoker.protocol.request import Adapter, prefix_salt
from stoker.request_warnings import collected_warnings, warn
from stoker.tasks.line_limits import LineLimiter, LineLimits
from stoker.text.fim import ContextSnippet, FimText, Mode, build_fim_prompt, trim_prefix

if TYPE_CHECKING:
    from stoker.generation.pipeline import Pipeline

MAX_CACHE_BYTES = 16 << 20
_ENTRY_BYTES = 256  # roughly the overhead of a key and its table entry


class Infill(Struct, frozen=True):
    """The input of one request. Nothing in its texts can become a control token."""

    prefix: str
    suffix: str
    mode: Mode | None = None  # None leaves the order to the model's style
    typed: str = ""  # the start of the middle, which the reply continues
    chunks: Sequence[ContextSnippet] = ()
    constraint: Constraint | None = None
    limits: LineLimits = LineLimits()
    watch: Callable[[Frame], object] | None = None  # called with each newly generated frame
    trims_prefix: bool = False  # the prefix is an editor's sliding window, whose first lines may be left out
    return_progress: bool = False
    route_defaults: Sampling = {}  # as in `Request`


def check_infill(prefix: Any, suffix: Any, mode: Any = None, constraint: Constraint | None = None) -> Infill:
    texts = checked(prefix, str, "prefix"), checked(suffix, str, "suffix")
    return Infill(*texts, checked(mode, Mode | None, "fim_mode"), constraint=constraint)


class ResultCache:
    """An LRU cache of replies. They are stored encoded, so their size is known and no reader can change them."""

    def __init__(self, max_bytes: int = MAX_CACHE_BYTES) -> None:
        self._entries = LRUCache[bytes, bytes](max_bytes, getsizeof=lambda encoded: len(encoded) + _ENTRY_BYTES)
        self._lock = threading.Lock()

    def get(self, key: bytes) -> list[Frame] | None:
        with self._lock:
            encoded = self._entries.get(key)
        return msgspec.msgpack.decode(encoded, type=list[Frame]) if encoded else None

    def put(self, key: bytes, frames: list[Frame]) -> None:
        encoded = msgspec.msgpack.encode(frames)
        with self._lock, suppress(ValueError):  # the reply is larger than the cache
            self._entries[key] = encoded


class Infiller:
    def __init__(self, pipeline: "Pipeline", deadline_seconds: float | None = None) -> None:
        self._pipeline = pipeline
        self._tokenizer = pipeline.input_processor.tokenizer
        self._deadline_seconds = deadline_seconds
        self._cache = ResultCache()

    @property
    def supported(self) -> bool:
        return self._tokenizer.fim is not None

    def submit(
        self, infill: Infill, sampling: Sampling, scheduling: SchedulingOptions, preset: Preset | None = None
    ) -> Completion:
        # The defaults are part of the cache's key.
        sampling = cast(Sampling, {**infill.route_defaults, **(preset.sampling if preset else {}), **sampling})
        # A request for no tokens only warms the KV cache, so it has no deadline and skips the result cache.
        generates = sampling.get("max_tokens") != 0
        start_by = time.time() + self._deadline_seconds if generates and self._deadline_seconds else None
        prefix, omitted = trim_prefix(infill.prefix) if infill.trims_prefix else (infill.prefix, 0)
        if omitted:
            message = f"Left out {omitted} of input_prefix's lines, so that the prompt's start stays in the cache"
            warn("truncated_input", "input_prefix", message)
        request = self._request(replace(infill, prefix=prefix), sampling, scheduling, start_by)
        pipeline, request = self._pipeline.resolve_adapter(request)
        pipeline = pipeline.with_preset(preset)
        fim = Fim(cached=False, expired=False, served_by=pipeline.name, omitted_lines=omitted)
        own_warnings = collected_warnings()
        cache = self._cache  # `transform` must not refer to `self`, or the engine's thread would keep the model alive.

        key = (
            _cache_key(request, infill.limits, pipeline.adapter)
            if generates and self._is_deterministic(sampling)
            else None
        )
        stored = cache.get(key) if key else None
        if stored:
            return Completion(_replay(stored, fim, infill.return_progress), fim.served_by, None)

        limiter = LineLimiter(infill.limits, self._tokenizer, sampling.get("n") or 1)
        frames: list[Frame] = []

        def transform(frame: Frame) -> Frame:
            frame = limiter(frame)
            # The pipeline's warnings follow from the cache key. The earlier ones are only this request's.
            warnings = [warning for warning in frame.warnings if warning not in own_warnings]
            frames.append(replace(frame, warnings=warnings, prompt_progress=None))
            expired = generates and frame.last and _expired(frames)
            aborted = frame.last and any(delta.finish_reason == "aborted" for one in frames for delta in one.choices)
            if key and frame.last and not (expired or aborted or limiter.timed_out):
                cache.put(key, frames)
            if infill.watch:
                infill.watch(frame)
            return replace(frame, fim=replace(fim, expired=expired))

        return pipeline.submit(request, transform=transform)

    def _request(
        self, infill: Infill, sampling: Sampling, scheduling: SchedulingOptions, start_by: float | None
    ) -> Request:
        tokenizer = self._tokenizer
        if (markers := tokenizer.fim) is None:
            message = f"{self._pipeline.name} does not support fill-in-the-middle: its tokenizer has no markers for it"
            raise RequestError(message, param="suffix", code="fim_unsupported")
        parts = build_fim_prompt(markers, infill.prefix, infill.suffix, infill.mode, infill.typed, infill.chunks)
        text = "".join(part.text for part in parts if isinstance(part, FimText))
        self._pipeline.input_processor.check_length(text, "prompt", marked=True)

        ids = list(tokenizer.bos_ids)
        for part in parts:
            if not isinstance(part, FimText):
                ids.append(part)
            elif part.text:
                ids += tokenizer.encode_marked(part.text) if part.at_start else tokenizer.encode_continuation(part.text)
        if not sampling.get("ignore_eos"):
            sampling = sampling | {"stop_token_ids": sorted({*(sampling.get("stop_token_ids") or ()), *markers.ends})}
        scheduling = scheduling._replace(priority=resolve_priority(scheduling.priority, infill=True))
        return scheduling.request(
            Raw([ids]),
            sampling,
            constraint=infill.constraint,
            start_by=start_by,
            return_progress=infill.return_progress,
        )

    def _is_deterministic(self, sampling: Sampling) -> bool:
        given: dict[str, Any] = {**self._pipeline.input_processor.sampling_defaults, **sampling}
        greedy = given.get("temperature") == 0 and not given.get("dynatemp_range")
        return "seed" in given or greedy or given.get("top_k") == 1 or given.get("top_p") == 0


def _cache_key(request: Request, limits: LineLimits, adapter: Adapter | None) -> bytes:
    """Omits the time limit, because replies that it cut are never stored."""
    salt = prefix_salt(request.cache_salt, adapter)
    inputs = request.prompt, sorted(request.sampling.items()), request.constraint, limits.min_indent, salt
    return hashlib.sha256(msgspec.json.encode(inputs)).digest()


def _expired(frames: list[Frame]) -> bool:
    """Returns whether a choice missed its deadline, and so ended without a token."""
    deltas = [delta for frame in frames for delta in frame.choices]
    started = {delta.index for delta in deltas if delta.token_ids}
    return any(delta.finish_reason == "length" and delta.index not in started for delta in deltas)


def _replay(frames: list[Frame], fim: Fim, return_progress: bool) -> FrameLog:
    total = frames[0].usage.prompt_tokens
    if return_progress:
        progress = PromptProgress(total=total, cache=total, processed=total, time_ms=0)
        frames[0] = replace(frames[0], prompt_progress=progress)
    log = FrameLog()
    for frame in frames:
        usage = replace(frame.usage, cached_tokens=total)
        warnings = collected_warnings() + frame.warnings
        log.append(replace(frame, usage=usage, speculation=None, fim=replace(fim, cached=True), warnings=warnings))
    return log
