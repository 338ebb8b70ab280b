"""Models that Ollama or LM Studio hold, in stores laid out as those programs do."""

import hashlib
import json
import shutil
from itertools import product

import pytest

import stoker
from stoker.errors import ModelError
from stoker.models.hub.locate import locate
from stoker.models.hub.names import match_name
from stoker.models.reader import open_checkpoint
from tests.checkpoints import write_gguf
from tests.cli.commands import error_line, listed, run_here, succeed
from tests.cli.conftest import TEMPLATE
from tests.servers import user


@pytest.fixture
def ollama(cache, tmp_path, monkeypatch):
    """Returns a function that adds a model, given its layers."""
    store = tmp_path / "ollama"
    monkeypatch.setenv("OLLAMA_MODELS", str(store))
    (store / "blobs").mkdir(parents=True)

    def add(place, **layers):
        listing = []
        for kind, content in layers.items():
            data = content if isinstance(content, bytes) else json.dumps(content).encode()
            (store / "blobs" / f"sha256-{(digest := hashlib.sha256(data).hexdigest())}").write_bytes(data)
            listing.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
        manifest = store / "manifests" / place
        manifest.parent.mkdir(parents=True, exist_ok=True)
        manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listing}))
        return manifest

    return add


def contents(folder):
    return {file: file.stat().st_mtime_ns for file in folder.rglob("*")}


def test_ollamas_models_keep_their_names_and_are_never_removed(ollama, gguf, tmp_path):
    latest = ollama("registry.ollama.ai/library/owl/latest", model=gguf)
    tagged = ollama("registry.ollama.ai/ann/owl/8b-q8_0", model=gguf)
    from_hub = ollama("hf.co/org/Owl-GGUF/Q8_0", model=gguf)
    ollama("registry.ollama.ai/library/owl/cloud")
    ollama("registry.ollama.ai/library/owl/damaged").write_text("{")
    before = contents(tmp_path / "ollama")
    assert listed() == ["ann/owl:8b-q8_0", "hf.co/org/Owl-GGUF:Q8_0", "owl:latest"]
    assert succeed("list").endswith("MiB  Ollama\n")
    names = {"owl": latest, "registry.ollama.ai/library/owl:latest": latest, "ann/owl:8B-Q8_0": tagged}
    names |= {"hf.co/org/Owl-GGUF:Q8_0": from_hub, "org/Owl-GGUF:q8_0": from_hub}
    assert {name: locate(name, download=False).path for name in names} == names
    assert "server: ollama rm owl:latest" in error_line(run_here("remove", "owl"))
    assert "no single GGUF file" in error_line(run_here("pull", "owl:cloud"))
    assert "not a valid Ollama manifest" in error_line(run_here("pull", "owl:damaged"))
    assert "did you mean owl:latest?" in error_line(run_here("pull", "owl:lates"))
    assert contents(tmp_path / "ollama") == before


def test_ollamas_default_store_is_in_the_home_folder(ollama, gguf, tmp_path, monkeypatch):
    ollama("registry.ollama.ai/library/owl/1b", model=gguf)
    (tmp_path / "user" / ".ollama").mkdir(parents=True)
    (tmp_path / "ollama").rename(tmp_path / "user" / ".ollama" / "models")
    assert listed() == []
    monkeypatch.delenv("OLLAMA_MODELS")
    assert "owl:1b" in listed()


def test_each_of_ollamas_layers_is_applied_or_named(ollama, owl, tmp_path, capfd, runtimes):
    gguf = write_gguf(owl, tmp_path / "owl.gguf", edit=lambda writer: writer.add_chat_template(TEMPLATE)).read_bytes()
    parameters = {
        "temperature": 0.25,
        "repeat_penalty": 1.5,
        "top_p": 7,
        "num_ctx": 99,
        "stop": ["<|fim_prefix|>", "Q:"],
    }
    layers = {"model": gguf, "system": b"Hoot.", "params": parameters, "template": b"{{ .Prompt }}", "license": b"MIT"}
    manifest = ollama("registry.ollama.ai/library/owl/wise", **layers, messages=[], projector=b"eyes")
    checkpoint = open_checkpoint(manifest)
    assert checkpoint.sampling_defaults == {"temperature": 0.25, "repetition_penalty": 1.5}
    assert checkpoint.metadata["tokenizer.ggml.tokens"].index("<|fim_prefix|>") in checkpoint.end_tokens
    assert checkpoint.projector.read_bytes() == b"eyes"
    assert "not Ollama's TEMPLATE" in succeed("doctor", "owl:wise")

    with stoker.load("owl:wise", threads=1, context=128) as model:
        system = [{"role": "system", "content": "Purr."}]
        for given, text in [([], "Hoot."), (system, "Purr.")]:
            prompt = f"system: {text}\nuser: Hi\nassistant: "
            reply = model.chat(given + user("Hi"), max_tokens=8, seed=1).result()
            assert reply.token_ids == model.complete(prompt, max_tokens=8, seed=1).result().token_ids
    log = capfd.readouterr().err
    assert "owl:wise: Ollama's messages layer is not used" in log
    assert "not applied: stop 'Q:', top_p 7, num_ctx 99" in log

    with pytest.raises(ModelError, match=r"has an ADAPTER.* name .*blobs/sha256-"):
        open_checkpoint(ollama("registry.ollama.ai/library/owl/tuned", model=gguf, adapter=b"lora"))


@pytest.mark.parametrize(
    ("setting", "encoding"), [("default", None), *product(["moved home", "chosen folder"], ["utf-8", "utf-8-sig"])]
)
def test_lm_studios_models_keep_their_names_and_are_never_removed(cache, owl, gguf, tmp_path, setting, encoding):
    (user_home := tmp_path / "user").mkdir()
    home = tmp_path / "moved" if setting == "moved home" else user_home / ".lmstudio"
    models = cache / "large disk" if setting == "chosen folder" else home / "models"
    home.mkdir()
    if setting == "moved home":
        (user_home / ".lmstudio-home-pointer").write_text(f"{home}\n", encoding)
    if setting == "chosen folder":
        (home / "settings.json").write_text(json.dumps({"downloadsFolder": str(models)}), encoding)
    folder = shutil.copytree(owl, models / "org" / "Owl-MLX")
    (repository := models / "org" / "Owl-1B-GGUF").mkdir()
    for name in ("Owl-Q4_K_M.gguf", "Owl-Q8_0.gguf", "mmproj-Owl-F16.gguf", "downloading_Owl-Q6_K.gguf.part"):
        (repository / name).write_bytes(gguf)
    before = contents(models)
    assert listed() == ["org/Owl-1B-GGUF:Q4_K_M", "org/Owl-1B-GGUF:Q8_0", "org/Owl-MLX"]
    names = dict.fromkeys(["org/Owl-1B-GGUF", "owl-1b"], repository / "Owl-Q4_K_M.gguf")
    eight_bits = ["org/owl-1b-gguf:Q8_0", "owl-1b@q8_0", "org/Owl-1B-GGUF/Owl-Q8_0.gguf"]
    names |= dict.fromkeys(eight_bits, repository / "Owl-Q8_0.gguf") | {"org/Owl-MLX": folder, "owl-mlx": folder}
    assert {name: locate(name, download=False).path for name in names} == names
    assert open_checkpoint(locate("owl-1b").path).projector == repository / "mmproj-Owl-F16.gguf"
    assert "belongs to LM Studio" in error_line(run_here("remove", "org/Owl-1B-GGUF:Q8_0"))
    assert contents(models) == before


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ('{"downloadsFolder": "D:\\models"}', "is not valid JSON: Invalid \\escape: line 1"),
        ("[]", "must hold a JSON object"),
        ('{"downloadsFolder": 7}', "got `int` - at `$.downloadsFolder`"),
        ('{"downloadsFolder": null}', None),
        ('{"language": "en"}', None),
        (None, None),
    ],
)
def test_invalid_settings_of_lm_studio_get_one_warning(cache, gguf, tmp_path, caplog, settings, cause):
    home = tmp_path / "user" / ".lmstudio"
    (repository := home / "models" / "org" / "Owl-GGUF").mkdir(parents=True)
    (repository / "Owl-Q8_0.gguf").write_bytes(gguf)
    if settings:
        (home / "settings.json").write_text(settings)
    assert listed() == listed() == ["org/Owl-GGUF:Q8_0"]
    assert len(caplog.messages) == bool(cause)
    assert all(str(home / "settings.json") in message and cause in message for message in caplog.messages)


@pytest.mark.parametrize("folder", ["/unmounted/models", "~unknown-user/models"])
def test_a_missing_folder_of_lm_studio_gets_a_warning(cache, tmp_path, caplog, folder):
    (home := tmp_path / "user" / ".lmstudio").mkdir(parents=True)
    (home / "settings.json").write_text(json.dumps({"downloadsFolder": folder}))
    run_here("list")
    assert f"{folder}, which is not a folder" in caplog.text


def test_a_served_model_answers_to_any_spelling_of_its_name():
    served = ["org/owl:Q8_0", "org/owl", "owl:latest", "org/owl@v1"]
    spellings = ["hf.co/org/owl:q8_0", "https://huggingface.co/org/owl/tree/main", "owl", "hf.co/org/owl/tree/v1"]
    assert [match_name(name, served) for name in spellings] == served
    assert [match_name(name, served) for name in ("org/owl:Q4_0", "org/owl@v2", "owl:8b")] == [None] * 3
