"""A speech model among the others: finding, choosing and sizing it."""

import pytest

from stoker.errors import RequestError
from stoker.models.hub.locate import locate
from stoker.models.reader import summarize
from stoker.options import EngineOptions
from stoker.server.models.catalog import Catalog
from stoker.server.models.discovery import why_unusable
from stoker.server.models.memory import MemoryEstimate, choose_kv_memory
from stoker.server.models.specs import ModelSpec
from tests.extras import need
from tests.servers import serving
from tests.speech import encoded, speak

GIB = 1 << 30


def lease_of(*models):
    catalog = Catalog(
        [ModelSpec(locate(str(path))._replace(name=name), EngineOptions(context=64)) for name, path in models]
    )
    catalog.ready = True
    return catalog.lease()


def test_a_speech_model_on_disk_is_usable(speech_model_path):
    assert why_unusable(speech_model_path) == ""


@pytest.mark.parametrize("name", [None, "whisper-1"])
def test_the_task_chooses_the_model(tiny, speech_model_path, name):
    lease = lease_of(("chat", tiny), ("speech", speech_model_path))
    assert [lease.describe(name, task).name for task in ("generate", "transcribe")] == ["chat", "speech"]
    assert [model.context for model in lease.list_models()] == [64, 1504 + 448]
    with pytest.raises(RequestError, match=r"must be one of a, b$"):
        lease_of(("chat", tiny), ("a", speech_model_path), ("b", speech_model_path)).describe(name, "transcribe")
    with pytest.raises(RequestError, match=r"no speech model.*openai/whisper-base"):
        lease_of(("a", tiny), ("b", tiny)).describe(name, "transcribe")


def test_its_memory_follows_neither_the_context_nor_what_is_free(speech_model_path):
    options = EngineOptions(context=32_768)
    footprint = summarize(speech_model_path, options).footprint
    speech = MemoryEstimate("speech", footprint, options)
    assert choose_kv_memory(speech, [speech], 64 * GIB) == footprint.default_kv
    window = footprint.kv_bytes(footprint.context)
    assert window <= choose_kv_memory(speech, [speech], speech.fixed + 2 * window) < 2 * window


@pytest.mark.slow
def test_it_is_served_beside_a_chat_model_whose_flags_do_not_suit_it(tiny, speech_model_path, tmp_path):
    need("av", "audio")
    with serving(tmp_path, tiny, speech_model_path, "--context", 4096, "--speculate", "lookup") as server:
        assert [model.capabilities for model in server.client.models.list()] == [["generate"], ["transcribe"]]
        assert server.ollama.show(speech_model_path.name).capabilities == []
        file = encoded(speak("Good morning, my name is John."))
        assert "morning" in server.client.audio.transcriptions.create(model="whisper-1", file=file).text
        assert server.complete("a", max_tokens=1).model == tiny.name
        refusal = server.http.post("/v1/audio/transcriptions", files={"file": file}, data={"model": tiny.name})
        assert refusal.json()["error"]["code"] == "unsupported_model"
        assert "will not load" not in server.log
