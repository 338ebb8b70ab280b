"""An adapter is a model's name on every dialect, and admins load and unload adapters while serving."""

import json
import shutil
from contextlib import closing

import pytest

from tests.adapters import seeded_factors, write_peft, write_seeded
from tests.servers import COMPLETIONS, Clients, serving, team_flags, user

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
GREEDY = {"prompt": "Once upon a time", "max_tokens": 8, "temperature": 0, "ignore_eos": True}
CONFIG = """
[models.base]
model = '{model}'
lora = ["red=red"]

[keys.guest]
key = "guest-key"
"""


@pytest.fixture(scope="module")
def served(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    write_seeded(folder / "red", tiny)
    with serving(folder, "base", *team_flags(folder, CONFIG.format(model=tiny)), key="admin-key") as server:
        yield server


def text(server, model, **fields):
    response = server.post(COMPLETIONS, model=model, **GREEDY | fields)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["text"]


def test_every_dialect_takes_the_adapters_name(served):
    def replies(model):
        common = {"model": model, "messages": user("Hello")}
        chat = served.client.chat.completions.create(**common, max_tokens=6, temperature=0)
        message = served.anthropic.messages.create(**common, max_tokens=6, extra_body={"temperature": 0})
        ollama = served.ollama.chat(**common, options={"num_predict": 6, "temperature": 0})
        response = served.client.responses.create(model=model, input="Hello", max_output_tokens=6, temperature=0)
        assert {chat.model, message.model, ollama.model, response.model} == {model}
        assert chat.choices[0].message.content == message.content[0].text == ollama.message.content
        assert response.output_text == ollama.message.content
        llama = served.post("/completion", model=model, prompt="Hello", n_predict=6, temperature=0).json()
        return response.output_text, llama["content"], text(served, model, suffix="b"), chat.system_fingerprint

    assert all(plain != adapted for plain, adapted in zip(replies("base"), replies("red"), strict=True))
    assert [(one.id, one.parent) for one in served.client.models.list()] == [("base", None), ("red", "base")]
    assert [one.model for one in served.ollama.list().models] == ["base", "red"]
    assert served.post(COMPLETIONS, model="rad", **GREEDY).status_code == 404


def test_replacing_and_unloading_leave_running_requests_alone(served, tiny, tmp_path):
    def load(seed, **fields):
        return served.post(LOAD, lora_name="blue", lora_path=str(write_seeded(tmp_path / "b", tiny, seed)), **fields)

    assert load(1).json()["id"] == "blue"
    first, long = text(served, "blue"), text(served, "blue", max_tokens=4000)
    body = GREEDY | {"model": "blue", "max_tokens": 4000, "stream": True}
    with served.http.stream("POST", COMPLETIONS, json=body) as stream:
        assert "load_inplace" in load(2).json()["error"]["message"]
        assert load(2, load_inplace=True).status_code == 200
        assert text(served, "blue") not in (first, text(served, "base"))
        assert served.post(UNLOAD, lora_name="blue").status_code == 200
        shutil.rmtree(tmp_path / "b")
        events = [json.loads(line[6:]) for line in stream.iter_lines() if line.startswith("data: {")]
    assert "".join(event["choices"][0]["text"] for event in events) == long
    assert served.post(COMPLETIONS, model="blue", **GREEDY).status_code == 404
    assert served.post(UNLOAD, lora_name="blue").status_code == 404


def test_adapters_outlast_an_unloaded_model_unless_their_files_are_gone(served, tiny, tmp_path):
    for seed, name in enumerate(("kept", "gone"), 3):
        served.post(LOAD, lora_name=name, lora_path=str(write_seeded(tmp_path / name, tiny, seed))).raise_for_status()
    before = text(served, "kept")
    served.post("/v1/models/unload", model="base").raise_for_status()
    shutil.rmtree(tmp_path / "gone")
    assert text(served, "kept") == before
    assert "load it again" in served.post(COMPLETIONS, model="gone", **GREEDY).json()["error"]["message"]
    for name in ("kept", "gone"):
        served.post(UNLOAD, lora_name=name).raise_for_status()


def test_a_bad_load_is_refused_by_its_field(served, tmp_path):
    other = str(write_peft(tmp_path, seeded_factors({"model.layers.0.self_attn.q_proj": (8, 8)})))
    for name, path, param, message in [
        ("base", other, "lora_name", "is taken"),
        ("two words", other, "lora_name", "letters"),
        ("new", other, "lora_path", "for another model"),
        ("new", str(tmp_path / "missing"), "lora_path", "is missing"),
        ("new", "nul\0", "lora_path", "is missing"),
        ("new", "org/not-downloaded", "lora_path", "stoker pull"),
    ]:
        response = served.post(LOAD, lora_name=name, lora_path=path)
        assert (response.status_code, response.json()["error"]["param"]) == (400, param)
        assert message in response.json()["error"]["message"]
    assert len(served.client.models.list().data) == 2


def test_only_an_admin_loads_and_unloads(served):
    with closing(Clients(served.url, "guest-key")) as guest:
        assert guest.post(LOAD, lora_name="new", lora_path="red").status_code == 403
        assert guest.post(UNLOAD, lora_name="red").status_code == 403
        assert text(guest, "red") == text(served, "red")
