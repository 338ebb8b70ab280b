"""Turns the engine's outputs for all choices of one request into frames."""

import logging
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

from stoker.errors import EngineError, RequestError, StokerError
from stoker.generation.frames import Delta, Frame, Speculation, Usage
from stoker.generation.output.completion import FrameLog
from stoker.generation.output.progress import ProgressCounter
from stoker.generation.output.timing import Timer
from stoker.protocol.output import EngineOutput, Failure
from stoker.request_warnings import RequestWarning, add_warning, collected_warnings

log = logging.getLogger(__name__)

# Gets each frame on a decoding thread, before any reader, and returns the frame to publish in its place.
FrameTransform = Callable[[Frame], Frame]
# Stores a whole reply, usually on a thread of its own. The last frame is published only after it has returned.
OnComplete = Callable[[list[Frame]], None]


class ChoiceProcessor(Protocol):
    """Turns one choice's outputs into deltas."""

    token_count: int
    reasoning_count: int

    @property
    def stopped(self) -> bool:
        """True if the choice has ended although the engine would continue, as after a stop string."""

    @property
    def warnings(self) -> Sequence[RequestWarning]:
        """The warnings about the choice's output. They are read once it has finished."""

    def feed(self, output: EngineOutput) -> list[Delta]: ...


class Generation(FrameLog):
    """Outputs are decoded as they arrive, so a stop string ends the work even when nobody is reading."""

    def __init__(
        self,
        processors: Mapping[str, ChoiceProcessor],
        prompt_lengths: dict[str, int],
        field_names: dict[str, str],
        abort: Callable[[list[str]], None],
        transform: FrameTransform | None = None,
        on_complete: OnComplete | None = None,
        seed: int | None = None,
    ) -> None:
        """`processors` and `prompt_lengths` are keyed by request id. The latter has only each prompt's first choice.

        `field_names` maps the engine's field names to the caller's. The frames carry the warnings collected so far.
        """
        super().__init__()
        self._transform = transform or (lambda frame: frame)
        self._on_complete = on_complete
        self._seed = seed
        self._fingerprints: set[str] = set()  # of the engines that have had a part in the reply
        self._processors = processors
        self._field_names = field_names
        self._abort = abort
        self._unaccepted = set(processors)
        self._running = set(processors)
        self.cancelled = False
        self._pending: list[Delta] = []
        self._prompt_tokens = sum(prompt_lengths.values())
        self._cached = dict.fromkeys(prompt_lengths, 0)
        self._cached_tokens = self._completion_tokens = self._reasoning_tokens = 0
        self._speculation: Speculation | None = None
        self._warnings = collected_warnings()
        self._timer = Timer(len(processors))
        self._progress = ProgressCounter(processors, prompt_lengths)

    def accept_after(self, rids: Iterable[str]) -> None:
        """Lets frames go out once these choices are accepted, where the others are sent later."""
        self._unaccepted = set(rids)

    def cancel(self) -> None:
        """Takes no lock, so that finalizers may call it."""
        if not self.cancelled:
            self.cancelled = True
            self._abort(list(self._running))

    def on_output(self, output: EngineOutput) -> None:
        if self.done:
            return
        processor = self._processors[output.rid]
        if output.failure and not (processor.stopped or self.cancelled):
            self.fail(error_for(output.failure, self._field_names))
            return

        if output.fingerprint is not None:
            self._fingerprints.add(output.fingerprint)
        self._timer.observe(output)
        self._progress.observe(output)
        was_stopped = processor.stopped
        tokens_before, reasoning_before = processor.token_count, processor.reasoning_count
        self._pending += processor.feed(output)
        self._completion_tokens += processor.token_count - tokens_before
        self._reasoning_tokens += processor.reasoning_count - reasoning_before
        if output.rid in self._cached and output.cached_tokens > self._cached[output.rid]:
            self._cached_tokens += output.cached_tokens - self._cached[output.rid]
            self._cached[output.rid] = output.cached_tokens
        if output.finish_reason:
            self._running.discard(output.rid)
            for warning in processor.warnings:
                self._warnings = self._warnings.copy()  # Published frames hold the old list.
                add_warning(self._warnings, warning)
            if speculation := output.speculation:
                self._speculation = self._speculation + speculation if self._speculation else speculation
        elif processor.stopped and not was_stopped:
            self._abort([output.rid])

        # Nothing goes out until every choice is accepted, so that a refusal never falls in mid-stream.
        self._unaccepted.discard(output.rid)
        if not self._unaccepted and (self._pending or self._progress.advanced or not self.frames):
            self._publish()

    def _publish(self) -> None:
        usage = Usage(
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            completion_tokens=self._completion_tokens,
            reasoning_tokens=self._reasoning_tokens,
        )
        frame = Frame(
            choices=self._pending,
            usage=usage,
            speculation=self._speculation,
            timing=self._timer.timing,
            prompt_progress=self._progress.take(self._cached_tokens),
            warnings=self._warnings,
            seed=self._seed,
            system_fingerprint=sole_fingerprint(self._fingerprints),
            last=not self._running,
        )
        self._pending = []
        try:
            frame = self._transform(frame)
        except StokerError as error:
            self.fail(error)
            return
        if frame.last and self._on_complete:
            # The thread is not a daemon, so a program's exit waits for it.
            arguments = (self._on_complete, frame)
            try:
                threading.Thread(target=self._finish, args=arguments, name="stoker-store", daemon=False).start()
            except RuntimeError:  # The system has no more threads, or the program is exiting.
                self._finish(*arguments)
        else:
            self.append(frame)

    def _finish(self, on_complete: OnComplete, last: Frame) -> None:
        try:
            on_complete([*self.frames, last])
        except StokerError as error:
            self.fail(error)
        except BaseException:  # Whatever it is, the reader must not wait for ever.
            log.exception("Could not store a reply")
            self.fail(StokerError("The reply could not be stored"))
        else:
            self.append(last)


def sole_fingerprint(fingerprints: set[str]) -> str | None:
    """Returns None unless exact engines with one fingerprint did all the work. An inexact engine's is empty."""
    return (min(fingerprints) or None) if len(fingerprints) == 1 else None


def error_for(failure: Failure, field_names: Mapping[str, str]) -> StokerError:
    """`field_names` maps the engine's field names to the caller's."""
    if failure.kind != "refusal":
        return EngineError(failure.message)
    param = field_names.get(failure.param or "", failure.param)
    return RequestError(failure.message, param=param, code=failure.code or "invalid_value")
