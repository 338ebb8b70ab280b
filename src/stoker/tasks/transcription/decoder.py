"""Decides what to ask the engine about one window, and turns the answers into segments.

The three thresholds, the temperatures and the token limit are those of Whisper's reference implementation.
"""

import math
import time
import uuid
from collections import deque
from collections.abc import Generator
from typing import Any, NamedTuple, TypeVar

import numpy as np
from msgspec.structs import replace

from stoker import portable_math
from stoker.audio.windows import Window, cut_windows, speech_after
from stoker.generation.frames import Segment
from stoker.models.speech import SAMPLE_RATE, Speech
from stoker.models.tokenizers.tokenizer import Tokenizer
from stoker.protocol.output import EngineOutput
from stoker.protocol.request import GenerationRequest, LogprobParams
from stoker.tasks.transcription.prompts import Prompts
from stoker.tasks.transcription.repetition import compression_ratio
from stoker.tasks.transcription.segments import TimedTokens, split_at_timestamps
from stoker.text.utf8 import Utf8Stream

T = TypeVar("T")
# It yields each request, and is sent that request's outputs, joined into one.
Steps = Generator[GenerationRequest, EngineOutput, T]

MAX_COMPRESSION_RATIO = 2.4
MIN_AVG_LOGPROB = -1.0
MAX_NO_SPEECH_PROB = 0.6
_TEMPERATURE_STEPS = 5  # from 0 to 1
_MAX_PARTS = 8  # Each part of a window takes a pass of the encoder.


class Doubt(NamedTuple):
    """A stretch whose transcript may be wrong, in samples from the start of the audio."""

    start: int
    end: int
    reason: str


class Transcript(NamedTuple):
    segments: list[Segment]
    doubts: list[Doubt]


class _Attempt(NamedTuple):
    tokens: list[int]
    cut: bool  # by the token limit
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float

    @property
    def silent(self) -> bool:
        return self.no_speech_prob > MAX_NO_SPEECH_PROB and self.avg_logprob < MIN_AVG_LOGPROB

    @property
    def fault(self) -> str | None:
        if self.compression_ratio > MAX_COMPRESSION_RATIO:
            return "the model repeated itself"
        return "the model had low confidence" if self.avg_logprob < MIN_AVG_LOGPROB else None


class WindowDecoder:
    """`shared` has what all requests of a transcription have in common, with its seed and first temperature."""

    def __init__(self, speech: Speech, tokenizer: Tokenizer, prompts: Prompts, shared: GenerationRequest) -> None:
        self._speech = speech
        self._tokenizer = tokenizer
        self._prompts = prompts
        self._shared = shared
        first = shared.sampler["temperature"]
        rising = (round(first + step / _TEMPERATURE_STEPS, 9) for step in range(1, _TEMPERATURE_STEPS + 1))
        self._temperatures = [first, *(one for one in rising if one <= 1)]

    def detect_language(self, window: Window) -> Steps[tuple[str, bool]]:
        """Returns the likeliest language, and whether the model hears speech at all."""
        prompt, languages = self._prompts.for_detection(), self._prompts.language_ids
        output = yield self._request(window, prompt, [self._speech.no_speech, *languages.values()], max_tokens=0)
        assert output.token_ids_logprobs is not None
        return list(languages)[np.argmax(output.token_ids_logprobs[0, 1:])], _no_speech(output) <= MAX_NO_SPEECH_PROB

    def transcribe(self, window: Window, language: str) -> Steps[Transcript]:
        """What the model leaves of the window becomes a window of its own."""
        transcript = Transcript([], [])
        waiting = deque([window])
        for _ in range(_MAX_PARTS):
            part = waiting.popleft()
            attempt = yield from self._best_attempt(part, language)
            if not attempt.silent:
                waiting.extendleft(reversed(self._take(part, attempt, transcript)))
            if not waiting:
                return transcript
        transcript.doubts.append(Doubt(waiting[0].start, waiting[-1].end, "the model kept stopping before it"))
        return transcript

    def _take(self, window: Window, attempt: _Attempt, transcript: Transcript) -> list[Window]:
        """Adds the attempt's segments to the transcript, and returns the windows that are left to transcribe."""
        length = len(window.samples)
        parts = split_at_timestamps(attempt.tokens, self._speech, length)
        closed = [part for part in parts if part.closed]
        rest: list[Window] = []
        if closed and (resume := speech_after(window.samples, closed[-1].end)) is not None:
            closed[-1] = closed[-1]._replace(end=min(closed[-1].end, resume))
            parts, rest = closed, _windows_in(window, resume, length)
        elif attempt.cut and not closed and not attempt.fault and length > 4 * SAMPLE_RATE:
            parts, rest = [], _windows_in(window, 0, length * 3 // 4)
        if parts and attempt.fault:
            transcript.doubts.append(Doubt(window.start, window.start + parts[-1].end, attempt.fault))
        transcript.segments.extend(self._segments(window, parts, attempt))
        return rest

    def _best_attempt(self, window: Window, language: str) -> Steps[_Attempt]:
        """Raises the temperature until an attempt passes. If none does, the likeliest without repetition is taken."""
        prompt = self._prompts.for_text(language)
        room = self._speech.audio_positions + self._speech.text_positions - len(prompt)
        attempts: list[_Attempt] = []
        for temperature in self._temperatures:
            output = yield self._request(
                window,
                prompt,
                [self._speech.no_speech],
                max_tokens=min(room, self._speech.text_positions // 2),
                sampler={"temperature": temperature},
                seed=((self._shared.seed or 0) + window.start + len(attempts)) % 2**64,
            )
            attempts.append(attempt := self._judge(output, temperature))
            if attempt.silent or not attempt.fault:
                return attempt
        return min(attempts, key=lambda one: (max(one.compression_ratio, MAX_COMPRESSION_RATIO), -one.avg_logprob))

    def _request(self, window: Window, prompt: list[int], scored: list[int], **fields: Any) -> GenerationRequest:
        """The `scored` tokens get the logprobs with which they would follow <|startoftranscript|>."""
        return replace(
            self._shared,
            rid=uuid.uuid4().hex,
            created_time=time.time(),
            audio=window.samples,
            prompt_ids=prompt,
            logprobs=LogprobParams(prompt_start=prompt.index(self._speech.start), token_ids=scored),
            **fields,
        )

    def _judge(self, output: EngineOutput, temperature: float) -> _Attempt:
        end = self._speech.end
        tokens = [token for token in output.token_ids if token != end]
        return _Attempt(
            tokens=tokens,
            cut=output.finish_reason == "length",
            temperature=temperature,
            avg_logprob=math.fsum(score.logprob or 0 for score in output.scores) / (len(tokens) + 1),
            compression_ratio=compression_ratio(self._tokenizer.decode(one for one in tokens if one < end).strip()),
            no_speech_prob=_no_speech(output),
        )

    def _segments(self, window: Window, parts: list[TimedTokens], attempt: _Attempt) -> list[Segment]:
        text = Utf8Stream()  # Even a timestamp inside a character leaves it whole.
        segments = (
            Segment(
                start=(window.start + part.start) / SAMPLE_RATE,
                end=(window.start + part.end) / SAMPLE_RATE,
                text=text.feed(b"".join(map(self._tokenizer.token_bytes, part.token_ids)), final=part is parts[-1]),
                token_ids=part.token_ids,
                window_start=window.start / SAMPLE_RATE,
                temperature=attempt.temperature,
                avg_logprob=attempt.avg_logprob,
                compression_ratio=attempt.compression_ratio,
                no_speech_prob=attempt.no_speech_prob,
            )
            for part in parts
        )
        return [segment for segment in segments if segment.text.strip()]


def _no_speech(output: EngineOutput) -> float:
    assert output.token_ids_logprobs is not None
    return portable_math.exp(float(output.token_ids_logprobs[0, 0]))


def _windows_in(window: Window, first: int, limit: int) -> list[Window]:
    """Cuts the window's samples anew, from `first` on."""
    parts = cut_windows([window.samples[first:]], limit, window.start + first)
    return [part for part in parts if len(part.samples)]
