"""OpenAI's audio routes, with the official client and a real Whisper model."""

import errno
import gc
import json
import re
import socket
import tempfile
import threading
import weakref
from contextlib import ExitStack, closing, contextmanager
from unittest.mock import patch
from urllib.parse import urlsplit

import httpx
import numpy as np
import openai
import pytest
from openai.types import audio as types

from stoker.api.openai import audio
from stoker.engine_client.supervisor import Supervisor
from stoker.errors import EngineError
from stoker.generation.pipeline import Pipeline
from stoker.models.hub.locate import locate
from stoker.options import EngineOptions
from stoker.server import endpoints, uploads
from stoker.server.access import Access
from stoker.server.keys import Key
from tests.extras import need
from tests.servers import CHAT, Clients, read_until, serving_here, user, wait_until
from tests.speech import RATE, encoded, speak

need("av", "audio")

PATH = "/v1/audio/transcriptions"
SENTENCE = "Good morning, my name is John."
MIB = 1 << 20


@pytest.fixture(scope="module")
def pipeline(speech_model_path):
    pipeline = Pipeline(Supervisor(locate(str(speech_model_path)), EngineOptions()))
    yield pipeline
    pipeline.close()


@pytest.fixture(scope="module")
def clients(pipeline):
    access = Access("unused", named_keys=[Key("frugal", "frugal", tokens_per_minute=10)])
    with serving_here(pipeline, access) as clients:
        yield clients


@pytest.fixture(scope="module")
def wav():
    return encoded(speak(SENTENCE))


@pytest.fixture
def create(clients, wav):
    """Every request has the same samples, so the encoder's work comes from the prefix cache."""
    return lambda **fields: clients.client.audio.transcriptions.create(
        **{"model": "whisper-1", "file": ("a.wav", wav)} | fields
    )


@pytest.fixture
def post(clients, wav):
    return lambda file=wav, headers=None, **fields: clients.http.post(
        PATH, files={"file": file}, data=fields, headers=headers
    )


def strictly(kind, parsed):
    """The SDK builds its objects without checking them."""
    return kind.model_validate(parsed.to_dict(), strict=True)


def test_json(create):
    reply = strictly(types.Transcription, create())
    assert reply.text == SENTENCE
    assert [language.code for language in reply.languages] == ["en"]
    assert (reply.usage.type, reply.usage.seconds) == ("duration", np.ceil(len(speak(SENTENCE)) / RATE))
    assert "warnings" not in reply.stoker


def test_verbose_json_and_the_text_formats_agree(create):
    reply = create(response_format="verbose_json", timestamp_granularities=["segment"], chunking_strategy="auto")
    (segment,) = strictly(types.TranscriptionVerbose, reply).segments
    assert (reply.text, reply.language, reply.task) == (SENTENCE, "english", "transcribe")
    assert (segment.id, segment.seek, segment.text) == (0, 0, f" {SENTENCE}")
    assert 0 <= segment.start < segment.end <= reply.duration == len(speak(SENTENCE)) / RATE
    assert "warnings" not in reply.stoker
    times = f"00:00:{segment.start:06.3f} --> 00:00:{segment.end:06.3f}"
    assert create(response_format="text") == f"{SENTENCE}\n"
    assert create(response_format="vtt") == f"WEBVTT\n\n{times}\n{SENTENCE}\n\n"
    assert create(response_format="srt") == f"1\n{times.replace('.', ',')}\n{SENTENCE}\n\n"


def test_a_stream(create):
    *deltas, done = create(stream=True)
    assert "".join(strictly(types.TranscriptionTextDeltaEvent, one).delta for one in deltas) == SENTENCE
    usage = strictly(types.TranscriptionTextDoneEvent, done).usage
    assert done.text == SENTENCE
    assert usage.total_tokens == usage.input_tokens + usage.output_tokens > usage.output_tokens > 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # OpenAI is retiring this route.
def test_translation(clients):
    file = encoded(speak("Muchas gracias por todo.", "es"), "mp3")
    options = {"model": "whisper-1", "file": file, "extra_body": {"language": "es"}}
    reply = clients.client.audio.translations.create(response_format="verbose_json", **options)
    assert strictly(types.TranslationVerbose, reply).language == "english"
    assert "thank" in reply.text.lower()
    assert strictly(types.Translation, clients.client.audio.translations.create(**options)).text == reply.text


def test_the_options_reach_the_task(create):
    with patch.object(audio, "submit_transcription", side_effect=audio.submit_transcription) as submit:
        reply = create(
            languages=["en"], prompt="Grüße:", keywords=["Ann", "Bo"], temperature=0.25, extra_body={"seed": 7}
        )
    expected = {"language": "en", "prompt": "Grüße: Ann, Bo.", "temperature": 0.25, "seed": 7, "translate": False}
    assert submit.call_args.args[2] == expected
    assert reply.stoker["seed"] == 7


def test_forms_as_other_clients_write_them(clients, post, wav):
    empty = dict.fromkeys(("model", "language", "prompt", "temperature", "stream", "response_format", "include[]"), "")
    assert post(**empty).json()["text"] == SENTENCE
    verbose = post(
        translate="False",
        stream="False",
        temperature=".0",
        response_format="verbose_json",
        timestamp_granularities="segment",
    )
    assert verbose.json()["text"] == SENTENCE
    as_files = {"file": ("blob", wav), "response_format": ("response_format", "text")}
    assert clients.http.post(PATH, files=as_files).text == f"{SENTENCE}\n"


@pytest.mark.parametrize(
    ("fields", "param", "code"),
    [
        ({"timestamp_granularities": ["segment", "word"]}, "timestamp_granularities", "unsupported_parameter"),
        ({"response_format": "diarized_json"}, "response_format", "unsupported_parameter"),
        ({"include": ["logprobs"]}, "include", "unsupported_parameter"),
        ({"known_speaker_names": ["Ann", "Bo"]}, "known_speaker_names", "unsupported_parameter"),
        ({"known_speaker_references": ["a" * MIB]}, "known_speaker_references", "unsupported_parameter"),
        ({"stream": True, "response_format": "srt"}, "stream", "unsupported_parameter"),
        ({"extra_body": {"to_language": "fr"}}, "to_language", "unsupported_parameter"),
        ({"extra_body": {"response_format": "xml"}}, "response_format", "invalid_value"),
        ({"language": "klingon", "stream": True}, "language", "invalid_value"),
        ({"language": "en", "languages": ["de"]}, "languages", "invalid_value"),
        *[({"temperature": value}, "temperature", "invalid_value") for value in (1.5, -1, "warm", "nan")],
        *[({"file": ("a.mp3", content)}, "file", "invalid_value") for content in (b"", b"not audio" * 100)],
    ],
)
def test_a_refusal_names_the_field(create, fields, param, code):
    with pytest.raises(openai.BadRequestError) as refusal:
        create(**fields)
    assert (refusal.value.param, refusal.value.code) == (param, code)


def test_a_request_without_a_file_says_how_to_send_one(clients):
    assert "file=@PATH" in clients.http.post(PATH, files={"file": (None, "a.wav")}).text
    assert "file is required" in clients.http.post(PATH, files={"audio": b"a" * MIB}).text
    assert "multipart/form-data" in clients.post(PATH, file="a.wav").text


def test_a_missing_extra_names_the_command(post):
    with patch.dict("sys.modules", av=None):
        assert re.search(r"install .*\[audio\]", post().json()["error"]["message"])


def test_what_is_not_served_is_warned_of_in_every_format(post):
    fields = {
        "chunking_strategy[type]": "server_vad",
        "languages[]": ["en", "de"],
        "timestamp_granularities[]": "segment",
        "beam_size": "5",
    }
    in_json = post(**fields).json()["stoker"]["warnings"]
    assert {warning["param"] for warning in in_json} == {name.partition("[")[0] for name in fields}
    assert json.loads(post(**fields, response_format="text").headers["x-stoker-warnings"]) == in_json
    assert json.loads(post(**fields, stream="true").text.split("data: ")[-2])["stoker"]["warnings"] == in_json
    many = post(**{f"{'a' * 60}{number}": "1" for number in range(40)}, response_format="srt")
    assert len(many.headers["x-stoker-warnings"]) < 2048
    (repaired,) = post(prompt="Grüße".encode("cp1252")).json()["stoker"]["warnings"]
    assert (repaired["code"], repaired["param"]) == ("repaired_text", "prompt")


def test_silence_gives_an_empty_transcript(create):
    file = encoded(np.zeros(RATE))
    reply = strictly(types.TranscriptionVerbose, create(file=file, response_format="verbose_json"))
    assert (reply.text, reply.segments, reply.duration) == ("", [], 1)
    assert create(file=file, response_format="vtt") == "WEBVTT\n\n"
    assert [event.text for event in create(file=file, stream=True)] == [""]


def test_a_speech_model_does_not_chat(clients):
    assert clients.post(CHAT, messages=user("Hi")).json()["error"]["code"] == "unsupported_model"
    assert "transcribe" in clients.client.models.list().data[0].capabilities


def test_a_retry_is_recognized_although_its_boundary_differs(post):
    headers = {"idempotency-key": "speech"}
    first, second = (post(headers=headers, response_format="vtt") for _ in range(2))
    assert first.request.headers["content-type"] != second.request.headers["content-type"]
    assert (second.text, second.headers["idempotent-replayed"]) == (first.text, "true")
    assert second.headers["content-type"] == "text/vtt; charset=utf-8"
    assert post(headers=headers, response_format="srt").status_code == 422


def test_tokens_count_against_a_key_and_in_the_metrics(clients, wav):
    before = clients.metric("tokens_total", kind="completion")
    with closing(Clients(clients.url, "frugal")) as frugal:
        assert [frugal.http.post(PATH, files={"file": wav}).status_code for _ in range(2)] == [200, 429]
    wait_until(lambda: clients.metric("tokens_total", kind="completion") > before)


def send_head(clients, length, content_type="multipart/form-data; boundary=b"):
    address = urlsplit(clients.url)
    connection = socket.create_connection((address.hostname, address.port), timeout=60)
    head = f"POST {PATH} HTTP/1.1\r\nHost: {address.netloc}\r\nx-api-key: unused\r\n"
    connection.sendall(f"{head}Content-Type: {content_type}\r\nContent-Length: {length}\r\n\r\n".encode())
    return connection


def test_an_upload_over_the_limit_is_refused_before_it_is_sent(clients):
    with send_head(clients, audio.MAX_FILE_BYTES + MIB) as connection:
        assert read_until(connection, b"1024 MiB").startswith(b"HTTP/1.1 413")


@contextmanager
def held_back(pipeline):
    """No window reaches the engine before the block ends."""
    submit, released = pipeline.engine.submit, threading.Event()

    def submit_later(*arguments, **keywords):
        released.wait()
        submit(*arguments, **keywords)

    with patch.object(pipeline.engine, "submit", submit_later):
        try:
            yield
        finally:
            released.set()


@contextmanager
def watching_tasks():
    """Yields a list that gets each transcription's completion."""
    submit, completions = audio.submit_transcription, []

    def record(*arguments):
        completions.append(submit(*arguments))
        return completions[-1]

    with patch.object(audio, "submit_transcription", record):
        yield completions


def test_a_running_upload_is_counted_apart_until_its_client_leaves(clients, pipeline, post, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_TOTAL_FORM_BYTES", 6 * MIB)
    file = encoded(np.resize(speak(SENTENCE), MIB))  # 2 MiB
    request = httpx.Request("POST", clients.url, files={"file": file})
    body = request.read()
    with watching_tasks() as completions, held_back(pipeline):
        with send_head(clients, len(body), request.headers["content-type"]) as connection:
            connection.sendall(body)
            wait_until(lambda: completions)
            assert post(file).status_code == 429
            assert clients.post("/tokenize", content="a", user=" " * 2 * MIB).is_success
        wait_until(lambda: post(file, temperature="2").status_code == 400)
    assert completions[0].result().finish_reason == "aborted"


@pytest.mark.parametrize("fields", [{}, {"language": "xx"}, {"temperature": "2"}, {"file": b"not audio"}])
def test_an_upload_is_freed_without_the_garbage_collector(post, fields):
    contents = []

    def watch(body, name):
        contents.append(weakref.ref(body[name]))
        return body[name]

    gc.disable()
    try:
        with patch.object(audio, "form_file", watch):
            post(**fields)
        wait_until(lambda: contents[0]() is None, 20)
    finally:
        gc.enable()


def test_a_full_disk_is_reported(post):
    with patch.object(tempfile, "TemporaryFile", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        assert post().is_success
        refusal = post(bytes(2 * MIB))
    assert (refusal.status_code, "No space left" in refusal.text) == (507, True)


def test_only_so_many_transcriptions_run_at_once(clients, post):
    with (
        patch.object(uploads.Upload, "read", autospec=True, side_effect=uploads.Upload.read) as read,
        ExitStack() as stack,
    ):
        for _ in range(uploads.MAX_FORMS):
            stack.enter_context(send_head(clients, 9))
        wait_until(lambda: read.call_count == uploads.MAX_FORMS)
        refusal = post()
        assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
    wait_until(lambda: post().is_success)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(endpoints, "EARLY_REPLY_SECONDS", 0)
    monkeypatch.setattr(endpoints, "KEEP_ALIVE_SECONDS", 0.01)


@pytest.mark.parametrize("format", ["json", "text", "srt", "vtt"])
def test_a_slow_reply_begins_early_and_says_the_same(clients, pipeline, post, wav, format, request):
    fields = {"response_format": format, "seed": "1"}
    post(**fields)  # The cached tokens are then the same in both replies.
    whole = post(**fields)
    request.getfixturevalue("impatient")
    with held_back(pipeline):
        slow = clients.http.send(
            clients.http.build_request("POST", PATH, files={"file": wav}, data=fields), stream=True
        )
    assert slow.headers["content-type"] == whole.headers["content-type"]
    body = slow.read()
    assert (body.lstrip(b" ") if format == "json" else body) == whole.content


@pytest.mark.parametrize("format", ["text", "srt", "vtt"])
def test_text_that_is_sent_after_each_window_adds_up_to_the_whole(post, format):
    file = encoded(np.concatenate([speak(SENTENCE), np.zeros(40 * RATE), speak("Thank you very much.")]))
    observe, pieces = audio.TranscriptionHandler.observe, []

    def observe_and_send(handler, frame):
        observe(handler, frame)
        pieces.append(handler.early_bytes())

    with patch.object(audio.TranscriptionHandler, "observe", observe_and_send):
        rest = post(file, response_format=format).content
    assert sum(b"John" in piece or b"Thank" in piece for piece in pieces) == 2
    assert b"".join(pieces) + rest == post(file, response_format=format).content


@pytest.mark.usefixtures("impatient")
def test_late_damage_is_a_400_even_in_a_slow_reply(pipeline, post):
    file = bytearray(encoded(np.resize(speak(SENTENCE), 100 * RATE), "flac"))
    file[-len(file) // 10 :] = b""
    with held_back(pipeline):
        refusal = post(bytes(file))
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "file")


@pytest.mark.usefixtures("impatient")
def test_a_failure_after_an_early_start_is_never_a_complete_response(clients, pipeline, wav):
    with (
        watching_tasks() as completions,
        held_back(pipeline),
        clients.http.stream("POST", PATH, files={"file": wav}) as slow,
    ):
        completions[0]._log.fail(EngineError("It broke"))
        with pytest.raises(httpx.RemoteProtocolError):
            slow.read()
