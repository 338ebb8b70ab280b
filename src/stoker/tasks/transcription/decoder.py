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
from stoker.audio.windows import Window, cut_windows, pause_near, sound_after
from stoker.generation.frames import Segment
from stoker.models.speech import SAMPLE_RATE, TIMESTAMP_SAMPLES, Speech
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
_CLEAR_SPEECH = 0.2  # Noise can have a no-speech probability under the reference's threshold, but hardly under this.
_SURE_LANGUAGE = 0.8  # Under this probability, a language counts only once it has given a sentence.
_SENTENCE_TOKENS = 8
_TEMPERATURE_STEPS = 5  # The temperature rises from 0 to 1 in this many steps.
_MAX_PARTS = 8  # Each part of a window takes a pass of the encoder.
_LONE_WORD_SECONDS = 3  # In a window this short, the model scores a real word no better than an invented one.
_WORD_SAMPLES = SAMPLE_RATE // 5  # the least sound that is taken for a word
# The model's times can be off by most of a second, so less sound than this after a segment may belong to it.
_TIME_ERROR_SAMPLES = SAMPLE_RATE
_SLOW_TOKEN_SAMPLES = SAMPLE_RATE // 3  # the sound of one token in slow speech


class Doubt(NamedTuple):
    """A stretch whose transcript may be wrong, in samples from the start of the audio."""

    start: int
    end: int
    reason: str


class Transcript(NamedTuple):
    segments: list[Segment]
    doubts: list[Doubt]

    @property
    def confirms_language(self) -> bool:
        return not self.doubts and sum(len(segment.token_ids) for segment in self.segments) >= _SENTENCE_TOKENS


class _Attempt(NamedTuple):
    tokens: list[int]
    truncated: bool  # by the token limit
    temperature: float
    logprob: float  # of the tokens and the end token
    compression_ratio: float  # 0 if there is no text
    no_speech_prob: float

    @property
    def avg_logprob(self) -> float:
        return self.logprob / (len(self.tokens) + 1)

    def followed_by(self, more: "_Attempt") -> "_Attempt":
        return self._replace(
            tokens=self.tokens + more.tokens,
            truncated=more.truncated,
            logprob=self.logprob + more.logprob,
            compression_ratio=max(self.compression_ratio, more.compression_ratio),
        )

    @property
    def silent(self) -> bool:
        return self.no_speech_prob > MAX_NO_SPEECH_PROB and self.avg_logprob < MIN_AVG_LOGPROB

    @property
    def fault(self) -> str | None:
        if not self.compression_ratio and self.no_speech_prob < _CLEAR_SPEECH:
            return "the model heard speech and wrote nothing"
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
        """Returns the likeliest language, and whether the model is sure of it and clearly hears speech."""
        prompt, languages = self._prompts.for_detection(), self._prompts.language_ids
        output = yield self._request(window, prompt, [self._speech.no_speech, *languages.values()], max_tokens=0)
        assert output.token_ids_logprobs is not None
        logprobs = output.token_ids_logprobs[0, 1:]
        sure = portable_math.exp(float(logprobs.max())) > _SURE_LANGUAGE and _no_speech(output) < _CLEAR_SPEECH
        return list(languages)[np.argmax(logprobs)], sure

    def transcribe(self, window: Window, language: str) -> Steps[Transcript]:
        """If the model stops before the sound does, the rest is transcribed as a further part."""
        transcript = Transcript([], [])
        waiting = deque([window])
        for _ in range(_MAX_PARTS):
            part = waiting.popleft()
            attempt = yield from self._best_attempt(part, language)
            if attempt and self._is_noise(part, attempt):
                end = part.start + len(part.samples)
                transcript.doubts.append(Doubt(part.start, end, "the model could not tell speech from noise"))
            elif attempt:
                waiting.extendleft(reversed(self._add_segments(part, attempt, transcript)))
            if not waiting:
                return transcript
        transcript.doubts.append(Doubt(waiting[0].start, waiting[-1].end, "the model kept stopping before it"))
        return transcript

    def _add_segments(self, window: Window, attempt: _Attempt, transcript: Transcript) -> list[Window]:
        """Adds the attempt's segments to the transcript, and returns the windows that are left to transcribe."""
        length = len(window.samples)
        parts = split_at_timestamps(attempt.tokens, self._speech, length)
        closed = [part for part in parts if part.closed]
        rest: list[Window] = []
        # A segment without an end time covers as much sound as its tokens can account for, unless it is truncated.
        open_tokens = sum(len(part.token_ids) for part in parts if not part.closed)
        covered = 0 if attempt.truncated else max(_TIME_ERROR_SAMPLES, open_tokens * _SLOW_TOKEN_SAMPLES)
        if closed and sound_after(window.samples, reached := max(closed[-1].end, _TIME_ERROR_SAMPLES)) > covered:
            resume = max(closed[-1].start, pause_near(window.samples, reached))
            closed[-1] = closed[-1]._replace(end=min(closed[-1].end, resume))
            parts, rest = closed, _windows_in(window, resume, length)
        elif attempt.truncated and not attempt.fault and length > 4 * SAMPLE_RATE:
            # The text is too long for the decoder and has no segment's end to resume at, so the window is split.
            parts, rest = [], _windows_in(window, 0, length * 3 // 4)
        if attempt.fault:
            end = rest[0].start if rest else window.start + length
            transcript.doubts.append(Doubt(window.start, end, attempt.fault))
        transcript.segments.extend(self._segments(window, parts, attempt))
        return rest

    def _best_attempt(self, window: Window, language: str) -> Steps[_Attempt | None]:
        """Raises the temperature until an attempt passes, or else takes the best. Returns None if it is not speech."""
        prompt = self._prompts.for_text(language)
        attempts: list[_Attempt] = []
        for temperature in self._temperatures:
            request = self._request(
                window,
                prompt,
                [self._speech.no_speech],
                max_tokens=self._token_limit(prompt, 0),
                sampler={"temperature": temperature},
                seed=((self._shared.seed or 0) + window.start + len(attempts)) % 2**64,
            )
            output = yield request
            attempts.append(attempt := self._read_attempt(output, temperature, _no_speech(output)))
            if not self._is_noise(window, attempt):
                if not attempt.fault:
                    return (yield from self._continued(window, request, attempt))
            elif len(attempts) == 1:  # A later one proves less, since sampling gives unlikely words for speech too.
                return None if attempt.no_speech_prob > MAX_NO_SPEECH_PROB else attempt
            elif attempt.silent:
                return attempt
        return min(attempts, key=lambda attempt: self._badness(window, attempt))

    def _is_noise(self, window: Window, attempt: _Attempt) -> bool:
        """The reference's rule lets a lone "Thank you." through for music. Speech has several tokens a second."""
        tokens = sum(token < self._speech.end for token in attempt.tokens)
        sparse = tokens < len(window.samples) / SAMPLE_RATE - _LONE_WORD_SECONDS
        doubted = attempt.no_speech_prob > max(_CLEAR_SPEECH, portable_math.exp(attempt.avg_logprob))
        return attempt.silent or (sparse and doubted)

    def _badness(self, window: Window, attempt: _Attempt) -> tuple[float, bool, float]:
        """A loop, which runs to the token limit, is worst. Repetition that ends by itself may be the speaker's own."""
        loops = attempt.truncated and attempt.compression_ratio > MAX_COMPRESSION_RATIO
        return attempt.compression_ratio if loops else 0, self._is_noise(window, attempt), -attempt.avg_logprob

    def _continued(self, window: Window, request: GenerationRequest, attempt: _Attempt) -> Steps[_Attempt]:
        """Makes the model go on where it has more to say. The encoder's output is still in the prefix cache."""
        while self._is_unfinished(window, attempt):
            done = len(attempt.tokens)
            if (limit := self._token_limit(request.prompt_ids, done)) <= done:
                break
            output = yield replace(
                request,
                rid=uuid.uuid4().hex,
                output_ids=attempt.tokens,
                min_tokens=done + (not attempt.truncated),
                max_tokens=limit,
                logprobs=LogprobParams(),
            )
            if (more := self._read_attempt(output, attempt.temperature, attempt.no_speech_prob)).fault:
                break
            attempt = attempt.followed_by(more)
        return attempt

    def _is_unfinished(self, window: Window, attempt: _Attempt) -> bool:
        """The model gives only the start time of a segment that it expects to run past the window's end."""
        times = [token - self._speech.first_timestamp for token in attempt.tokens[-2:]]
        opens_segment = len(times) == 2 and min(times) >= 0
        return attempt.truncated or (
            opens_segment and sound_after(window.samples, times[1] * TIMESTAMP_SAMPLES) >= _WORD_SAMPLES
        )

    def _token_limit(self, prompt: list[int], done: int) -> int:
        speech = self._speech
        return min(done + speech.text_positions // 2, speech.audio_positions + speech.text_positions - len(prompt))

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

    def _read_attempt(self, output: EngineOutput, temperature: float, no_speech_prob: float) -> _Attempt:
        end = self._speech.end
        tokens = [token for token in output.token_ids if token != end]
        return _Attempt(
            tokens=tokens,
            truncated=output.finish_reason == "length",
            temperature=temperature,
            logprob=math.fsum(score.logprob or 0 for score in output.scores),
            compression_ratio=compression_ratio(self._tokenizer.decode(one for one in tokens if one < end).strip()),
            no_speech_prob=no_speech_prob,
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
