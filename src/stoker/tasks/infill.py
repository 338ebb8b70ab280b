"""Fill-in-the-middle: what a caller asks for, and serving that from one model."""

import hashlib
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from stoker.checks import checked
from stoker.errors import RequestError
from stoker.generation.frames import Fim, Frame
from stoker.generation.output.completion import Completion, FrameLog
from stoker.generation.request.types import Constraint, Raw, Request, Sampling, SchedulingOptions, resolve_priority
from stoker.tasks.line_limits import LineLimiter, LineLimits
from stoker.text.fim import Chunk, FimText, Mode, build_fim_prompt

_MOST_BYTES = 16 << 20
_ENTRY_BYTES = 256  # about what the key and the table spend on an entry


class ResultCache:
    """Drops the least recently used. Frames are kept encoded, so their size is known and no reader can change them."""

    def __init__(self, most_bytes: int = _MOST_BYTES) -> None:
        self._entries: OrderedDict[bytes, bytes] = OrderedDict()
        self._room = self._most_bytes = most_bytes
        self._lock = threading.Lock()

    def get(self, key: bytes) -> list[Frame] | None:
        with self._lock:
            if (encoded := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(key)
        return msgspec.msgpack.decode(encoded, type=list[Frame])

    def put(self, key: bytes, frames: list[Frame]) -> None:
        encoded = msgspec.msgpack.encode(frames)
        with self._lock:
            if key in self._entries or len(encoded) + _ENTRY_BYTES > self._most_bytes:
                return
            self._entries[key] = encoded
            self._room -= len(encoded) + _ENTRY_BYTES
            while self._room < 0:
                self._room += len(self._entries.popitem(last=False)[1]) + _ENTRY_BYTES


if TYPE_CHECKING:
    from stoker.generation.pipeline import Pipeline


class Infill(Struct, frozen=True):
    """Nothing in its texts can become a control token."""

    prefix: str
    suffix: str
    mode: Mode | None = None  # None leaves the order to the model's style
    typed: str = ""  # the start of the middle, which the reply continues
    chunks: Sequence[Chunk] = ()
    constraint: Constraint | None = None
    limits: LineLimits = LineLimits()
    watch: Callable[[Frame], object] | None = None  # sees each frame that the model makes, as it arrives


def check_infill(prefix: Any, suffix: Any, mode: Any = None, constraint: Constraint | None = None) -> Infill:
    texts = checked(prefix, str, "prefix"), checked(suffix, str, "suffix")
    return Infill(*texts, checked(mode, Mode | None, "fim_mode"), constraint=constraint)


class Infiller:
    def __init__(self, pipeline: "Pipeline", deadline_seconds: float | None = None) -> None:
        self._pipeline = pipeline
        self._deadline_seconds = deadline_seconds
        self._cache = ResultCache()

    @property
    def supported(self) -> bool:
        return self._pipeline.input_processor.tokenizer.fim is not None

    def submit(self, infill: Infill, sampling: Sampling, scheduling: SchedulingOptions) -> Completion:
        # A request for no tokens is there to warm the engine, so it neither expires nor is answered from results.
        generates = sampling.get("max_tokens") != 0
        start_by = time.time() + self._deadline_seconds if generates and self._deadline_seconds else None
        request = self._request(infill, sampling, scheduling, start_by)
        name, cache = self._pipeline.name, self._cache

        key = _key(request, infill.limits) if generates and self._repeats(sampling) else None
        if key and (stored := cache.get(key)):
            return Completion(_replay(stored, name), name, None)

        limiter = LineLimiter(infill.limits, self._pipeline.input_processor.tokenizer, sampling.get("n") or 1)
        frames: list[Frame] = []

        def transform(frame: Frame) -> Frame:
            frames.append(frame := limiter(frame))
            expired = generates and frame.last and _expired(frames)
            if key and frame.last and not (expired or limiter.timed_out or _aborted(frames)):
                cache.put(key, frames)
            if infill.watch:
                infill.watch(frame)
            return replace(frame, fim=Fim(cached=False, expired=expired, served_by=name))

        return self._pipeline.submit(request, transform=transform)

    def _request(
        self, infill: Infill, sampling: Sampling, scheduling: SchedulingOptions, start_by: float | None
    ) -> Request:
        tokenizer, context = self._pipeline.input_processor.tokenizer, self._pipeline.context
        if (markers := tokenizer.fim) is None:
            message = f"{self._pipeline.name} does not support fill-in-the-middle: its tokenizer has no markers for it"
            raise RequestError(message, param="suffix", code="fim_unsupported")
        parts = build_fim_prompt(markers, infill.prefix, infill.suffix, infill.mode, infill.typed, infill.chunks)
        # Tokenizing megabytes takes seconds and far more memory than the text does.
        if (
            sum(len(part.text) / tokenizer.longest_token if isinstance(part, FimText) else 1 for part in parts)
            > context
        ):
            message = f"This model's maximum context length is {context} tokens. However, your prompt has more."
            raise RequestError(message, param="prompt", code="context_length_exceeded")

        ids = list(tokenizer.bos_ids)
        for part in parts:
            if not isinstance(part, FimText):
                ids.append(part)
            elif part.text:
                ids += tokenizer.encode_marked(part.text) if part.at_start else tokenizer.encode_continuation(part.text)
        if not sampling.get("ignore_eos"):
            sampling = sampling | {"stop_token_ids": sorted({*(sampling.get("stop_token_ids") or ()), *markers.ends})}
        return Request(
            prompt=Raw([ids]),
            sampling=sampling,
            priority=resolve_priority(scheduling.priority, infill=True),
            cache_salt=scheduling.cache_salt,
            constraint=infill.constraint,
            start_by=start_by,
        )

    def _repeats(self, sampling: Sampling) -> bool:
        """Whether the model would give the same reply again."""
        given: dict[str, Any] = {**self._pipeline.input_processor.sampling_defaults, **sampling}
        return "seed" in given or given.get("temperature") == 0 or given.get("top_k") == 1 or given.get("top_p") == 0


def _key(request: Request, limits: LineLimits) -> bytes:
    """The time limit is left out: only replies that it did not cut are stored."""
    asked = request.prompt, sorted(request.sampling.items()), request.constraint, limits.min_indent, request.cache_salt
    return hashlib.sha256(msgspec.json.encode(asked)).digest()


def _expired(frames: list[Frame]) -> bool:
    """A choice that has started yields at least one token."""
    deltas = [delta for frame in frames for delta in frame.choices]
    started = {delta.index for delta in deltas if delta.token_ids}
    return any(delta.finish_reason == "length" and delta.index not in started for delta in deltas)


def _aborted(frames: list[Frame]) -> bool:
    return any(delta.finish_reason == "aborted" for frame in frames for delta in frame.choices)


def _replay(frames: list[Frame], model: str) -> FrameLog:
    log, facts = FrameLog(), Fim(cached=True, expired=False, served_by=model)
    for frame in frames:
        usage = replace(frame.usage, cached_tokens=frame.usage.prompt_tokens)
        log.append(replace(frame, usage=usage, speculation=None, fim=facts))
    return log
