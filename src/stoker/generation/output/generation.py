"""One request in flight: the engine's rows for all its choices go in, and frames come out."""

import copy
import logging
import threading
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import msgspec

from stoker.errors import EngineError, RequestError, StokerError
from stoker.generation.frames import Delta, Frame, Speculation, Usage
from stoker.generation.output.completion import FrameLog
from stoker.wire.rows import Row

log = logging.getLogger(__name__)

_FIELD_NAMES = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "top_logprobs_num": "top_logprobs"}


# Sees each frame on the receiving thread before any reader does, and returns the frame to publish in its place.
FrameTransform = Callable[[Frame], Frame]
# Stores a whole reply. It has a thread of its own, and the last frame is published only once it has returned.
OnComplete = Callable[[list[Frame]], None]


class Decoder(Protocol):
    """Of one choice."""

    token_count: int
    reasoning_count: int

    @property
    def stopped(self) -> bool:
        """It has all that it wants, though the engine would go on."""

    def feed(self, row: Row) -> list[Delta]: ...


class Generation(FrameLog):
    """Rows are decoded as they arrive, so a stop string ends the work even when nobody is reading."""

    def __init__(
        self,
        decoders: Mapping[str, Decoder],
        prompt_lengths: dict[str, int],
        field_names: dict[str, str],
        abort: Callable[[list[str]], None],
        transform: FrameTransform | None = None,
        on_complete: OnComplete | None = None,
    ) -> None:
        """Two maps are keyed by engine request id; `prompt_lengths` has only the first choice of each prompt.

        `field_names` gives the caller's names for the wire's fields.
        """
        super().__init__()
        self._transform = transform or (lambda frame: frame)
        self._on_complete = on_complete
        self._decoders = decoders
        self._field_names = _FIELD_NAMES | field_names
        self._abort = abort
        self._unaccepted = set(decoders)
        self._running = set(decoders)
        self._cancelled = False
        self._pending: list[Delta] = []
        self._prompt_tokens = sum(prompt_lengths.values())
        self._cached = dict.fromkeys(prompt_lengths, 0)
        self._cached_tokens = self._completion_tokens = self._reasoning_tokens = 0
        self._speculation: Speculation | None = None

    def cancel(self) -> None:
        """Takes no lock, so that finalizers may call it."""
        if not self._cancelled:
            self._cancelled = True
            self._abort(list(self._running))

    def on_row(self, row: Row) -> None:
        if self.done:
            return
        decoder, details = self._decoders[row.rid], row.finish_details or {}
        if row.finish_reason == "abort" and not (decoder.stopped or self._cancelled):
            self.fail(self._explain_abort(details))
            return

        was_stopped, counted, reasoned = decoder.stopped, decoder.token_count, decoder.reasoning_count
        self._pending += decoder.feed(row)
        self._completion_tokens += decoder.token_count - counted
        self._reasoning_tokens += decoder.reasoning_count - reasoned
        if row.cached_tokens > self._cached.get(row.rid, row.cached_tokens):
            self._cached_tokens += row.cached_tokens - self._cached[row.rid]
            self._cached[row.rid] = row.cached_tokens
        if row.finish_reason:
            self._running.discard(row.rid)
            if counts := details.get("speculation"):
                speculation = msgspec.convert(counts, Speculation)
                self._speculation = self._speculation + speculation if self._speculation else speculation
        elif decoder.stopped and not was_stopped:
            self._abort([row.rid])

        # Nothing goes out until every choice is accepted, so that a refusal never falls in mid-stream.
        self._unaccepted.discard(row.rid)
        if not self._unaccepted and (self._pending or not self.frames):
            self._publish()

    def _explain_abort(self, details: dict[str, Any]) -> StokerError:
        message = details.get("message") or "The engine dropped the request"
        if details.get("status_code") != 400:
            return EngineError(message)
        param = self._field_names.get(details.get("param", ""), details.get("param"))
        return RequestError(message, param=param, code=details.get("code") or "invalid_value")

    def _publish(self) -> None:
        usage = Usage(
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            completion_tokens=self._completion_tokens,
            reasoning_tokens=self._reasoning_tokens,
        )
        frame = Frame(choices=self._pending, usage=usage, speculation=self._speculation, last=not self._running)
        self._pending = []
        try:
            frame = self._transform(frame)
        except StokerError as error:
            self.fail(error)
            return
        if frame.last and self._on_complete:
            # Not a daemon, so that a program's exit waits for it.
            threading.Thread(
                target=self._finish, args=(self._on_complete, frame), name="stoker-keep", daemon=False
            ).start()
        else:
            self.append(frame)

    def _finish(self, on_complete: OnComplete, last: Frame) -> None:
        try:
            on_complete([*self.frames, last])
        except StokerError as error:
            self.fail(copy.copy(error))  # its traceback would on_complete the model alive
        except Exception:
            log.exception("Could not store a reply")
            self.fail(StokerError("The reply could not be stored"))
        else:
            self.append(last)
