"""A transcription's thread, which reads the windows, keeps some in flight and publishes their text in order."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

from msgspec.structs import replace

from stoker.audio.windows import Window, cut_windows
from stoker.engine_client.supervisor import Supervisor
from stoker.errors import EngineError, StokerError
from stoker.generation.frames import AudioProgress, Delta, Frame, Segment, Timing, Usage
from stoker.generation.output.completion import FrameLog
from stoker.generation.output.generation import error_for, sole_fingerprint
from stoker.models.speech import SAMPLE_RATE
from stoker.protocol.output import EngineOutput, TokenScore
from stoker.request_warnings import collect_warnings, collected_warnings, warn
from stoker.tasks.transcription.decoder import Steps, Transcript, WindowDecoder
from stoker.tasks.transcription.source import Audio
from stoker.tasks.window import running_capacity

log = logging.getLogger(__name__)

_FIELD_NAMES = {"audio": "file", "prompt_ids": "prompt"}
_MAX_ENCODING = 2  # Each engine is sent one window to encode, and one more so that its encoder does not idle.
_active: "set[Transcription]" = set()


class _CancelledError(Exception):
    pass


@dataclass(eq=False)
class _Job:
    """One window's work. It has at most one request in flight."""

    end: int  # in samples
    steps: Steps[Transcript]
    encoded: bool = False
    result: Transcript | None = None


class _Collector:
    """Reports a request's first output, its first token, and all its outputs as one. It runs on a decoding thread."""

    def __init__(self, report: Callable[[EngineOutput | EngineError], None]) -> None:
        self.fail = self._report = report
        self._accepted = False
        self._token_ids: list[int] = []
        self._scores: list[TokenScore] = []
        self._fingerprints: set[str] = set()

    def on_output(self, output: EngineOutput) -> None:
        is_first = not self._accepted or (output.token_ids and not self._token_ids)
        self._accepted = True
        self._token_ids += output.token_ids
        self._scores += output.scores
        if output.fingerprint is not None:
            self._fingerprints.add(output.fingerprint)
        if output.finish_reason:
            fingerprint = sole_fingerprint(self._fingerprints)
            self._report(replace(output, token_ids=self._token_ids, scores=self._scores, fingerprint=fingerprint))
        elif is_first:
            self._report(output)


class Transcription(FrameLog):
    """`language` is None if it must be detected. The frames carry the warnings collected so far."""

    def __init__(self, engine: Supervisor, decoder: WindowDecoder, language: str | None, seed: int) -> None:
        super().__init__()
        self._engine = engine
        self._decoder = decoder
        self._language = language
        self._seed = seed
        self._warnings = collected_warnings()
        self._cancelled = False
        self._events: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._jobs: deque[_Job] = deque()  # those that are not yet published, in order
        self._in_flight: dict[str, _Job] = {}  # by request id
        self._admitted = self._has_text = False
        self._progress = AudioProgress(processed=0, duration=None, language=language)
        self._usage = Usage(prompt_tokens=0, cached_tokens=0, completion_tokens=0)
        self._timing = Timing(submitted=time.time())
        self._fingerprints: set[str] = set()

    def start(self, audio: Audio, window_samples: int) -> None:
        """Takes ownership of the audio."""
        self._progress = replace(self._progress, duration=audio.duration)
        try:
            arguments = (audio, window_samples)
            threading.Thread(target=self._run, args=arguments, name="stoker-transcribe", daemon=True).start()
        except RuntimeError:
            audio.close()
            raise EngineError("The system has no more threads; try again shortly", code="overloaded") from None

    def cancel(self) -> None:
        """Takes no lock, so that finalizers may call it."""
        self._cancelled = True
        self._engine.abort(list(self._in_flight))
        self._events.put(_nothing)

    def _run(self, audio: Audio, window_samples: int) -> None:
        _active.add(self)
        try:
            with closing(audio), collect_warnings(self._warnings):
                self._transcribe(audio, window_samples)
            self._progress = replace(self._progress, duration=self._progress.processed)
            self._publish(Delta(index=0, finish_reason="stop"))
        except _CancelledError:
            self.cancel()  # A request may have been sent since the caller's.
            self._publish(Delta(index=0, finish_reason="aborted"))
        except StokerError as error:
            self.fail(error)
        except BaseException:  # Whatever it is, the reader must not wait for ever.
            log.exception("Could not transcribe")
            self.fail(StokerError("The audio could not be transcribed"))
        finally:
            _active.discard(self)
            self._jobs.clear()
            self._in_flight.clear()

    def _transcribe(self, audio: Audio, window_samples: int) -> None:
        for window in cut_windows(audio, window_samples):
            self._wait_until(self._has_room)
            self._jobs.append(job := _Job(window.end, self._steps(window)))
            self._advance(job, None)
        self._wait_until(lambda: not self._jobs)

    def _has_room(self) -> bool:
        """A model's transcriptions divide what its engines can run at once, so a long one does not hold up the others.

        Further windows would only wait in the engine's queue, and could evict the KV of one that needs another attempt.
        """
        if self._language is None or not self.frames:  # The next window waits for the language, and for admission.
            return not self._in_flight
        if sum(not job.encoded for job in self._in_flight.values()) >= _MAX_ENCODING * max(1, len(self._engine.loads)):
            return False
        sharing = sum(other._engine is self._engine for other in _active.copy())
        return len(self._in_flight) < math.ceil(running_capacity(self._engine) / sharing)

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not self._cancelled and not (self._events.empty() and condition()):
            self._events.get()()
        if self._cancelled:
            raise _CancelledError

    def _steps(self, window: Window) -> Steps[Transcript]:
        if not len(window.samples):
            return Transcript([], [])
        if (language := self._language) is None:
            language, sure = yield from self._decoder.detect_language(window)
            self._language = language if sure else None  # Noise at the start must not decide it.
        transcript = yield from self._decoder.transcribe(window, language)
        if transcript.confirms_language:
            self._language = language
        elif transcript.segments:  # This is reported only until a language is confirmed.
            self._progress = replace(self._progress, language=language)
        return transcript

    def _advance(self, job: _Job, output: EngineOutput | None) -> None:
        try:
            request = next(job.steps) if output is None else job.steps.send(output)
        except StopIteration as finished:
            job.result = finished.value
            self._publish_finished()
        else:
            self._in_flight[request.rid] = job
            collector = _Collector(lambda event: self._events.put(partial(self._on_event, event)))
            # A full queue refuses only the first request. It must not end a transcription that is under way.
            self._engine.submit([request], collector, admitted=self._admitted)
            self._admitted = True

    def _on_event(self, output: EngineOutput | EngineError) -> None:
        if self._cancelled:
            return
        if isinstance(output, EngineError):
            raise output
        if output.failure:
            raise error_for(output.failure, _FIELD_NAMES)
        if not self.frames:
            self._publish()
        self._in_flight[output.rid].encoded |= bool(output.token_ids)
        if output.finish_reason:
            self._fingerprints.add(output.fingerprint or "")
            self._usage = Usage(
                prompt_tokens=self._usage.prompt_tokens + output.prompt_tokens,
                cached_tokens=self._usage.cached_tokens + output.cached_tokens,
                completion_tokens=self._usage.completion_tokens + len(output.token_ids),
            )
            self._advance(self._in_flight.pop(output.rid), output)

    def _publish_finished(self) -> None:
        while self._jobs and (transcript := self._jobs[0].result) is not None:
            processed = self._jobs.popleft().end / SAMPLE_RATE
            duration = self._progress.duration and max(self._progress.duration, processed)
            language = self._language or self._progress.language
            self._progress = AudioProgress(processed=processed, duration=duration, language=language)
            for start, end, reason in transcript.doubts:
                times = f"from {start / SAMPLE_RATE:.1f} s to {end / SAMPLE_RATE:.1f} s"
                warn("unreliable_transcript", None, f"The text {times} may be wrong or incomplete, because {reason}")
            if transcript.segments or self.frames:  # The first frame means that the engine has accepted the work.
                self._publish(self._delta(transcript.segments))

    def _delta(self, segments: list[Segment]) -> Delta | None:
        if not segments:
            return None
        text = "".join(segment.text for segment in segments)
        if not self._has_text:
            text, self._has_text = text.lstrip(), True
            self._timing = replace(self._timing, first_token=time.time())
        token_ids = [token for segment in segments for token in segment.token_ids]
        return Delta(index=0, token_ids=token_ids, data=text.encode(), text=text, segments=segments)

    def _publish(self, delta: Delta | None = None) -> None:
        last = bool(delta and delta.finish_reason)
        frame = Frame(
            choices=[delta] if delta else [],
            usage=self._usage,
            timing=replace(self._timing, finished=time.time()) if last else self._timing,
            audio=self._progress,
            warnings=self._warnings.copy(),
            seed=self._seed,
            system_fingerprint=sole_fingerprint(self._fingerprints),
            last=last,
        )
        self.append(frame)


def _nothing() -> None:
    pass
