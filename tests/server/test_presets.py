"""Presets: made through Ollama's routes, stored on disk, and used as a model's name everywhere."""

import json
import logging
from contextlib import closing

import ollama
import pytest

from stoker.client.agents import choose_model
from stoker.client.server import Client
from stoker.errors import RequestError
from stoker.generation.preset import Preset
from stoker.models.hub.locate import Located
from stoker.options import EngineOptions
from stoker.server.keys import Key
from stoker.server.models.catalog import Catalog
from stoker.server.models.preset_store import read_preset, write_preset
from stoker.server.models.specs import ModelSpec
from tests.adapters import write_seeded
from tests.ollama_cli import ollama_output, run_ollama
from tests.servers import CHAT, COMPLETIONS, serving_here, user, wait_until

pytestmark = pytest.mark.usefixtures("home")

SYSTEM = "Be an owl."
PARAMETERS = {"temperature": 1.5, "seed": 7, "num_predict": 9}
SPELT_OUT = {"temperature": 1.5, "seed": 7, "max_tokens": 9}
VERSION_1 = """{
  "version": 1,
  "name": "ann/Owl:v2",
  "base": "base",
  "system": "Say \\"é\\".\\n",
  "sampling": {
    "max_tokens": 9,
    "repetition_penalty": 1.1,
    "seed": 7,
    "stop": [
      "END"
    ],
    "temperature": 0.5
  }
}
""".encode()


@pytest.fixture(scope="module")
def catalog(tiny):
    (template := tiny.parent / "chat.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    )
    spec = ModelSpec(Located("base", tiny), EngineOptions(threads=1, context=512), template, aliases=["bird"])
    catalog = Catalog([spec._replace(at_start=True)])
    with closing(catalog.loader):
        catalog.open()
        yield catalog


@pytest.fixture(scope="module")
def served(catalog):
    with serving_here(catalog) as clients:
        yield clients


@pytest.fixture
def owl(served, home):
    assert served.ollama.create("owl", from_="bird", system=SYSTEM, parameters=PARAMETERS).status == "success"
    return home / "data" / "presets" / "preset-owl.json"


def create(served, model="new", **fields):
    return served.post("/api/create", model=model, **{"from": "base", "stream": False} | fields)


def chat(served, model, messages=None, **fields):
    response = served.post(CHAT, model=model, messages=user("Hi") if messages is None else messages, **fields)
    assert response.status_code == 200, response.text
    return response.json()


def said(reply):
    return reply["choices"][0]["message"]["content"]


def with_system(text):
    return [{"role": "system", "content": text}, *user("Hi")]


def listed(served):
    return [(model.id, model.kind, model.parent) for model in served.client.models.list()]


def test_every_dialect_and_a_batch_give_the_reply_of_the_spelt_out_request(served, owl):
    expected = chat(served, "base", with_system(SYSTEM), **SPELT_OUT)
    assert said(expected) != said(chat(served, "base", **SPELT_OUT))
    openai = served.client.chat.completions.create(model="owl", messages=user("Hi"))
    message = served.anthropic.messages.create(model="Owl", messages=user("Hi"), max_tokens=9)
    response = served.client.responses.create(model="owl", input="Hi", store=False)
    own, generated = served.ollama.chat("owl:latest", user("Hi")), served.ollama.generate("owl", "Hi")
    assert {one.model for one in (openai, message, response, own, generated)} == {"owl"}
    texts = openai.choices[0].message.content, message.content[0].text, response.output_text, own.message.content
    assert {*texts, generated.response} == {said(expected)}
    counted = served.anthropic.messages.count_tokens(model="owl", messages=user("Hi"))
    assert counted.input_tokens == expected["usage"]["prompt_tokens"]

    for fields in ({}, {"suffix": "b"}):
        ours = served.post(COMPLETIONS, model="owl", prompt="a", **fields).json()
        theirs = served.post(COMPLETIONS, model="base", prompt="a", **fields, **SPELT_OUT).json()
        assert (ours["model"], ours["choices"]) == ("owl", theirs["choices"])
    llama = served.post("/completion", model="owl", prompt="a").json()
    assert llama["content"] == served.post("/completion", model="base", prompt="a", **SPELT_OUT).json()["content"]

    line = {"custom_id": "a", "method": "POST", "url": CHAT, "body": {"model": "owl", "messages": user("Hi")}}
    file = served.client.files.create(file=("in.jsonl", json.dumps(line).encode()), purpose="batch")
    batch = served.client.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")
    output = wait_until(lambda: served.client.batches.retrieve(batch.id).output_file_id)
    assert said(served.client.files.content(output).json()["response"]["body"]) == said(expected)


def test_a_session_takes_the_defaults_and_a_cut_reply_keeps_its_own_settings(served, owl):
    def session():
        return {"id": served.post("/v1/sessions").json()["id"]}

    first = chat(served, "owl", session=session())
    assert (
        said(first) == said(chat(served, "owl")) == served.client.responses.create(model="owl", input="Hi").output_text
    )

    own, cut = {"temperature": 0.9, "seed": 8, "ignore_eos": True}, session()
    parts = chat(served, "owl", session=cut, max_tokens=4, **own), chat(served, "owl", [], session=cut)
    assert [part["usage"]["completion_tokens"] for part in parts] == [4, 9]
    stored = served.http.get(f"/v1/sessions/{cut['id']}").json()["turns"][-1]
    assert (stored["model"], stored["reply"]["content"]) == ("owl", said(chat(served, "owl", max_tokens=13, **own)))


def test_a_requests_own_system_message_and_fields_win(served, owl):
    own = {"temperature": 0.9, "seed": 8, "max_tokens": 12}
    assert said(chat(served, "owl", with_system("No."), **own)) == said(chat(served, "base", with_system("No."), **own))
    whole = said(chat(served, "owl"))
    stop = next(letter for letter in whole[2:] if letter.isalnum() and letter.isascii())
    create(served, "short", parameters={"stop": [stop]}, **{"from": "owl"})
    assert said(chat(served, "short")) == whole.partition(stop)[0]
    assert said(chat(served, "short", stop=[])) == whole
    unlimited = served.post("/api/chat", model="owl", messages=user("Hi"), stream=False, options={"num_predict": -1})
    assert unlimited.json()["eval_count"] > 9
    random = served.post("/api/chat", model="owl", messages=user("Hi"), stream=False, options={"seed": -1})
    assert random.json()["stoker"]["seed"] != 7


def test_a_preset_of_a_preset_is_a_copy_that_outlives_it(served, owl):
    served.ollama.create("wise", from_="owl", parameters={"top_k": 5, "num_predict": -1})
    served.ollama.copy("owl", "twin:latest")
    served.ollama.copy("base", "plain")
    served.ollama.create("OWL", from_="base", system="Hoot.")
    settings = {
        name: (one.system, one.sampling) for name in ("wise", "twin", "plain", "owl") if (one := read_preset(name))
    }
    assert settings == {
        "wise": (SYSTEM, {"temperature": 1.5, "seed": 7, "top_k": 5}),
        "twin": (SYSTEM, SPELT_OUT),
        "plain": ("", {}),
        "owl": ("Hoot.", {}),
    }
    assert listed(served)[1:] == [(name, "preset", "base") for name in ("OWL", "plain", "twin", "wise")]
    assert len({model.digest for model in served.ollama.list().models}) == 5
    assert [model.model for model in served.ollama.ps().models] == ["base"]
    assert choose_model(Client(served.url, 0), None).id == "base"


def test_a_deleted_preset_selects_no_other_model_on_any_server_of_the_home(served, catalog, owl, tiny):
    other = Catalog([ModelSpec(Located("base", tiny))])
    other.ready = True
    assert other.lease().describe("owl").preset.system == SYSTEM
    assert [catalog.lease().delete_preset(name) for name in ("owl:latest", "owl", "base")] == [True, False, False]
    with pytest.raises(RequestError, match="the preset owl was deleted; model must be one of base"):
        other.lease().describe("owl")
    assert other.lease().describe("any").name == "base"
    served.ollama.copy("base", "owl")
    assert other.lease().describe("owl").name == "owl"


def test_a_preset_of_an_adapter_applies_it_and_waits_while_it_is_unloaded(served, catalog, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(catalog.models[0].adapters, "ever_used", False)  # This undoes the load's lasting effect.
    adapter = {"lora_name": "red", "lora_path": str(write_seeded(tmp_path / "red", tiny))}
    served.post("/v1/load_lora_adapter", **adapter)
    create(served, "robin", system=SYSTEM, parameters=PARAMETERS, **{"from": "red"})
    assert listed(served)[1:] == [("red", "adapter", "base"), ("robin", "preset", "red")]
    adapted, plain = (said(chat(served, name, with_system(SYSTEM), **SPELT_OUT)) for name in ("red", "base"))
    assert said(chat(served, "robin")) == adapted != plain
    assert "taken by robin" in served.post("/v1/load_lora_adapter", **adapter | {"lora_name": "robin"}).text
    assert served.post("/v1/unload_lora_adapter", lora_name="robin").status_code == 404
    served.post("/v1/unload_lora_adapter", lora_name="red")
    refused = served.post(CHAT, model="robin", messages=user("Hi"))
    assert (refused.status_code, "robin is for red, which is not offered" in refused.text) == (404, True)
    assert listed(served) == [("base", "model", None)]
    assert catalog.lease().delete_preset("robin")


def test_a_model_keeps_its_name_from_a_preset_that_another_server_made(served, catalog):
    write_preset(Preset("bird", "base", SYSTEM))
    assert (chat(served, "bird", max_tokens=1)["model"], listed(served)) == ("base", [("base", "model", None)])
    assert not catalog.lease().delete_preset("bird")


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"template": "{{ .Prompt }}"}, 400, "template is not supported"),
        ({"files": {"a.gguf": "sha256:0"}, "from": None}, 400, "files is not supported"),
        ({"adapters": {"a.gguf": "sha256:0"}}, 400, "adapters is not supported"),
        ({"quantize": "q4_K_M"}, 400, "quantize is not supported"),
        ({"messages": user("Hi")}, 400, "messages is not supported"),
        ({"modelfile": "FROM base", "from": None}, 400, "modelfile is not supported"),
        ({"parameters": {"mirostat": 2}}, 400, "parameters.mirostat is not supported"),
        ({"parameters": {"top_p": 2}}, 400, "parameters.top_p"),
        ({"parameters": {"repeat_penalty": 9}}, 400, "parameters.repeat_penalty"),
        ({"system": "a" * (2**20 + 1)}, 400, "system"),
        ({"from": ""}, 400, "from is required"),
        ({"from": "other"}, 404, "from must be one of base"),
        ({"model": "BASE:latest"}, 409, "already names base"),
        ({"model": "bird"}, 409, "already names base"),
        *(({"model": name}, 400, "must be a name") for name in ("../a", "a b", "a\n", "é", "a" * 129)),
    ],
)
def test_what_a_preset_cannot_be_is_refused_by_name(served, fields, status, words):
    response = create(served, **fields)
    assert (response.status_code, words in response.json()["error"]) == (status, True)
    assert len(listed(served)) == 1


def test_what_has_no_effect_is_warned_of_in_the_status_lines(served):
    parameters = {"num_ctx": 4096, "num_gpu": 1, "colour": 1, "top_k": 3}
    lines = served.ollama.create("new", from_="base", license="MIT", parameters=parameters, stream=True)
    *warnings, last = (line.status.split() for line in lines)
    assert {words[1] for words in warnings} == {
        "license",
        "parameters.num_ctx",
        "parameters.num_gpu",
        "parameters.colour",
    }
    assert (last, read_preset("new").sampling) == (["success"], {"top_k": 3})
    assert create(served, name="new", model="", parameters={"num_ctx": 512}).json() == {"status": "success"}


def test_only_an_admin_changes_presets(catalog, owl):
    guest = catalog.lease(Key("guest", "secret"))
    for change in (lambda: guest.save_preset(Preset("owl", "base")), lambda: guest.delete_preset("owl")):
        with pytest.raises(RequestError, match="needs an admin key"):
            change()
    assert guest.describe("owl").preset.system == SYSTEM


def test_version_1_is_written_with_these_bytes_and_read_however_an_editor_saves_them(served, home):
    parameters = {"temperature": 0.5, "stop": ["END"], "seed": 7, "repeat_penalty": 1.1, "num_predict": 9}
    create(served, "ann/Owl:v2", system='Say "é".\n', parameters=parameters)
    (file,) = (home / "data" / "presets").iterdir()
    assert (file.name, file.read_bytes()) == ("preset-ann%2Fowl%3Av2.json", VERSION_1)
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        file.write_bytes(VERSION_1.decode().replace("\n", "\r\n").encode(encoding))
        shown = served.post("/api/show", model="ann/owl:v2").json()
        assert shown["system"] == 'Say "é".\n'
        expected = {"num_ctx 512", "num_predict 9", "repeat_penalty 1.1", "seed 7", 'stop "END"', "temperature 0.5"}
        assert expected <= set(shown["parameters"].splitlines())


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (b'"version": 1', b'"version": 2, "more": 1', "has format version 2"),
        (b'"version": 1,', b"", "is damaged"),
        (b"}\n}", b"", "is damaged"),
        (b"Be", b"\xff", "is damaged"),
        (b"1.5", b"-1", "temperature"),
        (b'"seed"', b'"sed"', "sed"),
        (b'"owl"', b'"other"', "must match the file's name"),
    ],
)
def test_a_damaged_or_newer_file_is_named_and_left_alone(served, catalog, owl, caplog, old, new, words):
    owl.write_bytes(data := owl.read_bytes().replace(old, new))
    served.ollama.copy("base", "plain")
    for use in (lambda: served.ollama.chat("owl", user("Hi")), lambda: served.ollama.copy("base", "owl")):
        with pytest.raises(ollama.ResponseError, match=rf"preset-owl\.json.*{words}"):
            use()
    with pytest.raises(RequestError, match=words):
        catalog.lease().delete_preset("owl")
    with caplog.at_level(logging.WARNING):
        assert [listed(served)[1:] for _ in range(2)] == [[("plain", "preset", "base")]] * 2
    assert (owl.read_bytes(), caplog.text.count(owl.name)) == (data, 1)


def test_a_write_that_fails_keeps_the_old_preset(served, owl, monkeypatch):
    def fail(_descriptor):
        raise OSError(28, "No space left on device")

    before = owl.read_bytes()
    monkeypatch.setattr("os.fsync", fail)
    assert "No space left on device" in create(served, "owl").json()["error"]
    assert {file: file.read_bytes() for file in owl.parent.iterdir()} == {owl: before}


@pytest.mark.slow
def test_ollamas_command_makes_copies_and_runs_a_preset(served, tmp_path):
    lines = ["FROM base", f"SYSTEM {SYSTEM}", *(f"PARAMETER {name} {value}" for name, value in PARAMETERS.items())]
    (tmp_path / "Modelfile").write_text("\n".join([*lines, "PARAMETER num_ctx 9000"]))
    created = run_ollama(served.url, "create", "owl", cwd=tmp_path)
    assert (created.returncode, "warning: parameters.num_ctx was ignored" in created.stderr) == (0, True)
    ollama_output(served.url, "cp", "owl", "twin")
    assert (read_preset("twin").system, read_preset("twin").sampling) == (SYSTEM, SPELT_OUT)
    assert SYSTEM in ollama_output(served.url, "show", "twin")
    assert "Warning" not in run_ollama(served.url, "rm", "owl").stderr
    assert [line.split()[0] for line in ollama_output(served.url, "list").splitlines()] == ["NAME", "base", "twin"]
    assert ollama_output(served.url, "run", "twin", "--nowordwrap", "Hi").split() == said(chat(served, "twin")).split()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("system", "parameters", "source"),
    [
        ('"Quoted" \\n\r\n\t# {{ .Prompt }} é\nFROM x\nPARAMETER seed 1\n\n ', {"top_p": 0.7, "min_p": 1e-7}, "base"),
        ('"\n""\nUse """ inside, and end with """', {"stop": [" ", "\n\n", '"', "<|end|>"], "seed": 2**62}, "base"),
        ('"""A docstring.""" \nTEMPLATE x\rSYSTEM y', {"repeat_penalty": 1.1, "stop": ["a", '"""\n']}, "owl"),
        ("no\xa0break, 👩\u200d💻", {"temperature": 0.123456789012, "dry_multiplier": 0.8, "bad_words": ["a"]}, "owl"),
    ],
)
def test_a_shown_modelfile_makes_the_same_preset(served, tmp_path, system, parameters, source):
    create(served, "owl", system=system, parameters=parameters)
    modelfile = served.ollama.show("owl").modelfile
    assert f"\nFROM {source}\n" in f"\n{modelfile}"
    printed = ollama_output(served.url, "show", "--modelfile", "owl")
    assert printed.split() == modelfile.split()  # The helper's pipe changes line endings.
    (tmp_path / "Modelfile").write_bytes(modelfile.encode())
    ollama_output(served.url, "create", "again", cwd=tmp_path)
    original, again = read_preset("owl"), read_preset("again")
    assert (again.base, again.system, again.sampling) == ("base", system, original.sampling)
