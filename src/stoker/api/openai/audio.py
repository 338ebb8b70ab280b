"""/v1/audio/transcriptions and /v1/audio/translations."""

import math
from typing import Any, ClassVar, Literal, Required

import msgspec

from stoker.api.body import CheckedLater, GenerationBody, merge_alias, select
from stoker.api.dialect import GenerationRoute, LongHandler, StreamingHandler
from stoker.api.forms import FileField, FormDecoder, form_file
from stoker.api.models import Models
from stoker.api.openai.handler import DONE
from stoker.api.replies import data_event, error_body, extension_fields, warnings_header
from stoker.audio.decoding import AudioFile, require_decoder
from stoker.audio.subtitles import subtitles
from stoker.checks import unsupported
from stoker.errors import RequestError, StokerError
from stoker.generation.frames import Frame, Reply, Segment
from stoker.generation.output.completion import Completion
from stoker.request_warnings import RequestWarning, warn_ignored
from stoker.tasks.transcription.languages import LANGUAGE_NAMES
from stoker.tasks.transcription.options import check_options
from stoker.tasks.transcription.task import submit_transcription

MAX_FILE_BYTES = 1 << 30

_UNSUPPORTED = {
    **dict.fromkeys(("include", "known_speaker_names", "known_speaker_references"), ()),
    # With these, vLLM and whisper.cpp answer in another language.
    "to_language": (),
    "translate": ("false", "False", "0"),
}
_TEXT_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}


class AudioBody(GenerationBody, total=False):
    """`diarized_json` and `word` are decoded only to be refused as unsupported."""

    file: Required[FileField]
    response_format: Literal["json", "text", "srt", "verbose_json", "vtt", "diarized_json"]
    timestamp_granularities: list[Literal["segment", "word"]]
    language: str
    languages: list[str]
    prompt: str
    keywords: list[str]
    temperature: float
    seed: int
    chunking_strategy: CheckedLater[Literal["auto"]]


class TranscriptionHandler(StreamingHandler, LongHandler):
    translates: ClassVar[bool] = False
    media_types = ("text/plain", "text/vtt")

    def _read(self, body: Any) -> None:
        self._audio = form_file(body, "file")
        self._format = _read_format(body)
        self._options = _read_options(body) | {"translate": self.translates}
        check_options(self._options)  # These refusals need not wait for the model to load.
        require_decoder()
        self._texts: list[str] = []
        self._segments: list[Segment] = []
        self._sent = 0  # The bytes of a text body that went out early.

    def submit(self, models: Models) -> Completion:
        pipeline = models.find(self.model, "transcribe")
        return submit_transcription(pipeline, self._audio.open(), self._options, self.scheduling)

    def observe(self, frame: Frame) -> None:
        for delta in frame.choices:
            self._texts.append(delta.text)
            self._segments += delta.segments

    def headers(self, warnings: list[RequestWarning]) -> dict[str, str]:
        if media_type := _TEXT_TYPES.get(self._format):
            return {"content-type": f"{media_type}; charset=utf-8"} | warnings_header(warnings)
        return super().headers(warnings)

    def check_input(self) -> None:
        with AudioFile(self._audio.open()) as file:
            for _ in file:
                pass

    def early_bytes(self) -> bytes:
        """JSON may begin with spaces. The other formats may not, so they get the transcript so far."""
        if self._format not in _TEXT_TYPES:
            return b" "
        if self._format == "text":
            text = "".join(self._texts)
        else:
            text = "".join(subtitles(self._segments, "srt" if self._format == "srt" else "vtt"))
        unsent = text.encode()[self._sent :]
        self._sent += len(unsent)
        return unsent

    def reply(self, reply: Reply) -> bytes:
        if self._format in _TEXT_TYPES:
            return self.early_bytes() + (b"\n" if self._format == "text" else b"")
        if self._format == "verbose_json":
            return msgspec.json.encode(verbose_transcript(reply, translated=self.translates))
        fields = {"text": reply.text, "languages": _languages(reply), "usage": _duration_usage(reply)}
        return msgspec.json.encode(fields | extension_fields(reply))

    def events(self, model: str, frame: Frame) -> bytes:
        events = b"".join(_delta_event(delta.text) for delta in frame.choices if delta.text)
        if not frame.last:
            return events
        inputs, outputs = frame.usage.prompt_tokens, frame.usage.completion_tokens
        done = {
            "type": "transcript.text.done",
            "text": "".join(self._texts),
            "languages": _languages(frame),
            "usage": {
                "type": "tokens",
                "input_tokens": inputs,
                "output_tokens": outputs,
                "total_tokens": inputs + outputs,
            },
        }
        return events + data_event(done | extension_fields(frame)) + DONE

    def ping_event(self, model: str) -> bytes:
        return _delta_event("")

    def error_event(self, error: StokerError) -> bytes:
        return data_event(msgspec.Raw(error_body(error))) + DONE


class TranslationHandler(TranscriptionHandler):
    translates = True


def _read_format(body: AudioBody) -> str:
    format = body.get("response_format", "json")
    if format == "diarized_json":
        raise unsupported("response_format", "response_format diarized_json, which tells speakers apart,")
    granularities = body.get("timestamp_granularities", [])
    if "word" in granularities:
        message = "timestamp_granularities word is not supported; only segments have times"
        raise RequestError(message, param="timestamp_granularities", code="unsupported_parameter")
    if format not in ("json", "text"):
        if body.get("stream"):
            message = f"stream sends only text, so it cannot be combined with response_format {format}"
            raise RequestError(message, param="stream", code="unsupported_parameter")
    elif granularities:
        warn_ignored("timestamp_granularities", "this response_format has no times")
    return format


def _read_options(body: AudioBody) -> dict[str, Any]:
    options = select(body, ("language", "prompt", "temperature", "seed"))
    if len(languages := set(body.get("languages", ()))) == 1:
        merge_alias(options, "language", languages.pop(), "languages")
    elif languages:
        warn_ignored("languages", "a file has one language, which is either given or detected among all")
    if keywords := body.get("keywords"):  # They come last, since a long prompt loses its start.
        options["prompt"] = f"{options.get('prompt', '')} {', '.join(keywords)}.".lstrip()
    if body.get("chunking_strategy", "auto") != "auto":
        warn_ignored("chunking_strategy", "Stoker always chooses where to cut the audio, as with auto")
    return options


def verbose_transcript(reply: Reply, *, translated: bool) -> dict[str, Any]:
    """Returns OpenAI's `verbose_json`."""
    assert reply.audio
    code = "en" if translated else reply.audio.language or ""
    return {
        "task": "translate" if translated else "transcribe",
        "language": LANGUAGE_NAMES.get(code, code),
        "duration": reply.audio.duration,
        "text": reply.text,
        "segments": [_segment_object(index, segment) for index, segment in enumerate(reply.segments)],
        "usage": _duration_usage(reply),
    } | extension_fields(reply)


def _segment_object(index: int, segment: Segment) -> dict[str, Any]:
    fields = msgspec.structs.asdict(segment)
    seek, tokens = round(100 * fields.pop("window_start")), fields.pop("token_ids")
    return {"id": index, "seek": seek, **fields, "tokens": tokens}


def _languages(source: Reply | Frame) -> list[dict[str, str]]:
    return [{"code": source.audio.language}] if source.audio and source.audio.language else []


def _duration_usage(reply: Reply) -> dict[str, Any]:
    assert reply.audio
    return {"type": "duration", "seconds": math.ceil(reply.audio.processed)}


def _delta_event(text: str) -> bytes:
    return data_event({"type": "transcript.text.delta", "delta": text})


_FORM = FormDecoder(AudioBody, MAX_FILE_BYTES, _UNSUPPORTED, {"user"})
ROUTES = [
    GenerationRoute("/v1/audio/transcriptions", "Turn speech into text", _FORM, TranscriptionHandler),
    GenerationRoute("/v1/audio/translations", "Turn speech into English text", _FORM, TranslationHandler),
]
