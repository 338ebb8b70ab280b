"""The list of models follows the disk while the server runs."""

import hashlib
import json
import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
from huggingface_hub import snapshot_download

from stoker.engine_client.supervisor import Supervisor
from stoker.errors import ModelError, RequestError
from stoker.models.hub.locate import locate
from stoker.models.hub.removal import plan_removal
from stoker.models.hub.repository import cache_root, default_variant_file, repository_folder
from stoker.options import EngineOptions
from stoker.server.config import Config, read_config
from stoker.server.downloads import DownloadService
from stoker.server.models import discovery, watch
from stoker.server.models.catalog import Catalog
from stoker.server.models.specs import ServeArgs, resolve_specs
from tests.adapters import write_seeded
from tests.checkpoints import write_gguf
from tests.hub import Hub
from tests.servers import COMPLETIONS, ENDLESS, read_until, serving_here, wait_until


@pytest.fixture(autouse=True)
def stores(tmp_path, monkeypatch, home):
    for variable, folder in {"HF_HUB_CACHE": "hub", "OLLAMA_MODELS": "ollama", "HOME": "", "USERPROFILE": ""}.items():
        monkeypatch.setenv(variable, str(tmp_path / folder))


@pytest.fixture(scope="module")
def gguf(tiny):
    return write_gguf(tiny, tiny.parent / "tiny-q8_0.gguf").read_bytes()


def add_snapshot(model, repository, commit="a", **config):
    """Lays the files out as huggingface_hub does. `model` is a folder, or a GGUF file's bytes."""
    root = repository_folder(repository)
    (snapshot := root / "snapshots" / (commit * 40)).mkdir(parents=True)
    if isinstance(model, bytes):
        (snapshot / "tiny-Q8_0.gguf").write_bytes(model)
    else:
        shutil.copytree(model, snapshot, dirs_exist_ok=True)
    if config:
        (snapshot / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | config))
    (root / "refs").mkdir(exist_ok=True)
    (root / "refs" / "main").write_text(snapshot.name)
    return snapshot


@contextmanager
def opened(*models, config=None, memory=None, template=None, **options):
    tables = read_config(config) if config else Config()
    args = ServeArgs(models, EngineOptions(threads=1, **options), template, config=tables)
    catalog = Catalog(resolve_specs(args), memory=memory, args=args)
    with closing(catalog.loader):
        catalog.open()
        with serving_here(catalog) as clients:
            yield catalog, clients


def listed(clients):
    return [model["id"] for model in clients.http.get("/v1/models").json()["data"]]


def selected(clients, name):
    """Returns the id of the model that the name selects, or else the error's message."""
    body = clients.http.get(f"/v1/models/{name}").json()
    return body.get("id") or body["error"]["message"]


def refusal_to_delete(catalog, name):
    with pytest.raises(RequestError) as caught:
        DownloadService(catalog, True).delete(name)
    return str(caught.value)


def test_an_empty_server_is_healthy_and_says_what_to_do_until_a_model_arrives(tiny):
    with opened() as (_, clients):
        assert (listed(clients), clients.ollama.list().models, clients.ollama.ps().models) == ([], [], [])
        assert clients.http.get("/health").status_code == clients.http.get("/metrics").status_code == 200
        refused = clients.post(COMPLETIONS, prompt="a")
        assert (refused.status_code, "stoker pull" in refused.text) == (404, True)
        add_snapshot(tiny, "org/owl")
        assert clients.post(COMPLETIONS, model="org/owl", prompt="a", max_tokens=1).json()["model"] == "org/owl"
        shutil.rmtree(repository_folder("org/owl"))
        assert "its files were removed" in clients.post(COMPLETIONS, model="org/owl", prompt="a").text


def test_each_store_is_followed_and_a_removed_name_selects_no_other_model(tiny, gguf, tmp_path):
    add_snapshot(tiny, "org/owl")
    with opened() as (_, clients):
        assert selected(clients, "any") == "org/owl"
        (studio := tmp_path / ".lmstudio" / "models" / "ann" / "gull").mkdir(parents=True)
        (studio / "gull-Q8_0.gguf").write_bytes(gguf)
        assert selected(clients, "ann/gull:Q8_0") == "ann/gull:Q8_0"

        (blobs := tmp_path / "ollama" / "blobs").mkdir(parents=True)
        (blobs / f"sha256-{(digest := hashlib.sha256(gguf).hexdigest())}").write_bytes(gguf)
        (manifests := tmp_path / "ollama" / "manifests" / "registry.ollama.ai" / "library" / "tern").mkdir(parents=True)
        layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"}
        (manifests / "latest").write_text(json.dumps({"schemaVersion": 2, "layers": [layer]}))
        assert listed(clients) == ["ann/gull:Q8_0", "org/owl", "tern:latest"]
        assert selected(clients, "any").startswith("model must be one of")

        (manifests / "latest").unlink()
        shutil.rmtree(studio)
        for name in ("tern", "ann/gull:q8_0"):
            assert selected(clients, name).endswith("its files were removed; model must be one of org/owl")
        assert selected(clients, "any") == "org/owl"


def test_a_download_by_huggingface_hub_is_offered_only_once_it_has_ended(tiny, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    with ThreadPoolExecutor() as pool, Hub() as hub, opened() as (_, clients):
        hub.add_folder(tiny)
        hub.revisions = {"main": (hub.commit, hub.files)}  # The library lists the files by commit.
        hub.stall_at = 100
        download = pool.submit(snapshot_download, "org/owl", cache_dir=cache_root(), endpoint=hub.url, token=False)
        wait_until(lambda: download.done() or (hub.starts and any(cache_root().glob("*/snapshots/*/config.json"))))
        assert listed(clients) == []
        hub.released.set()
        download.result()
        assert listed(clients) == ["org/owl"]


def test_a_lone_engine_that_started_early_is_counted_once_another_model_loads(tiny):
    add_snapshot(tiny, "org/owl")
    args = ServeArgs(["org/owl"], EngineOptions(threads=1, kv_memory=20 << 20))
    (spec,) = resolve_specs(args)
    catalog = Catalog([spec], Supervisor(spec.model, spec.options), 200 << 20, args)  # Only one model fits.
    with closing(catalog.loader):
        catalog.open()
        add_snapshot(tiny, "org/tern")
        catalog.loader.load(catalog.offer(locate("org/tern"))).result()
        assert [model.status for model in catalog.models] == ["unloaded", "loaded"]


def test_a_partial_or_unusable_model_is_logged_once_and_offered_when_it_is_whole(tiny, gguf, caplog):
    add_snapshot(tiny, "org/clip", architectures=["CLIPModel"])
    add_snapshot(tiny, "org/odd", hidden_size="wide")
    file = add_snapshot(gguf[:100], "org/gull") / "tiny-Q8_0.gguf"
    with caplog.at_level(logging.WARNING), opened() as (_, clients):
        for size in (200, len(gguf) // 2, len(gguf) - 100):
            file.write_bytes(gguf[:size])
            assert listed(clients) == []
        assert selected(clients, "org/clip").startswith("org/clip is not offered: it is not a language")
        file.write_bytes(gguf)
        assert listed(clients) == ["org/gull:Q8_0"]
    assert [message.split()[0] for message in caplog.messages] == ["org/gull:Q8_0", "org/odd"]


def test_unknown_names_do_not_list_an_unchanged_disk(tiny, monkeypatch):
    add_snapshot(tiny, "org/owl")
    scans, installed = [], discovery.installed_models
    monkeypatch.setattr(watch, "_CLOCK_TICK_NS", 0)
    with opened() as (_, clients), ThreadPoolExecutor(8) as pool:
        listed(clients)
        monkeypatch.setattr(discovery, "installed_models", lambda: scans.append(1) or installed())
        assert set(pool.map(lambda index: selected(clients, f"org/{index}"), range(40))) == {"org/owl"}
    assert not scans


@pytest.mark.parametrize("arguments", [(), ("org/owl",)])
def test_a_name_moves_to_its_new_snapshot_while_a_stream_ends_on_the_old(tiny, arguments):
    add_snapshot(tiny, "org/owl")
    with opened(*arguments, kv_memory=40 << 20) as (catalog, clients):
        with clients.open(model="org/owl", **ENDLESS) as stream:
            read_until(stream, b"data: ")
            (old,) = catalog.models
            add_snapshot(tiny, "org/owl", "b", max_position_embeddings=256)
            if arguments:  # Only a pull through the server moves a model that it was started with.
                assert (listed(clients), catalog.models) == (["org/owl"], (old,))
                catalog.offer(locate("org/owl"))
            assert clients.post("/tokenize", model="org/owl", prompt="a").json()["max_model_len"] == 256
            assert old.pipeline.engine.alive
            read_until(stream, b"data: ")
        wait_until(lambda: catalog.loader.models == catalog.models)
        assert (old.pipeline, listed(clients)) == (None, ["org/owl"])


def test_named_models_are_joined_only_by_those_pulled_through_the_server(tiny, gguf, tmp_path):
    add_snapshot(tiny, "org/owl")
    (config := tmp_path / "stoker.toml").write_text('[models."org/tern"]\ncontext = 64\naliases = ["bird"]')
    with opened("org/owl", config=config) as (catalog, clients):
        add_snapshot(tiny, "org/tern")
        add_snapshot(tiny, "org/clip", architectures=["CLIPModel"])
        assert listed(clients) == ["org/owl"]
        assert catalog.offer(locate("org/tern")) is catalog.offer(locate("hf.co/org/tern:latest"))
        assert listed(clients) == ["org/owl", "org/tern"]
        assert clients.http.get("/v1/models/bird").json()["max_model_len"] == 64
        assert selected(clients, "any") == "org/owl"
        with pytest.raises(ModelError, match="not a language"):
            catalog.offer(locate("org/clip"))
        assert "arguments or config file" in refusal_to_delete(catalog, "org/owl")
        shutil.rmtree(repository_folder("org/tern"))
        assert "its files were removed" in selected(clients, "bird")
        shutil.rmtree(repository_folder("org/owl"))
        assert listed(clients) == ["org/owl"]


def test_a_pulled_model_gets_neither_the_named_ones_template_nor_its_draft_model(tiny, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{{ messages[0].content }}")
    for name in ("org/owl", "org/gull", "org/tern"):
        add_snapshot(tiny, name)
    with opened("org/owl", "org/gull", template=template, speculate=f"draft:{tiny}", context=64) as (catalog, _):
        spec = catalog.offer(locate("org/tern")).spec
        assert (spec.template, spec.options.draft_model, spec.options.context) == (None, None, 64)


def test_a_pulled_name_never_becomes_a_path(tiny, tmp_path, monkeypatch):
    snapshot = add_snapshot(tiny, "org/tern")
    shutil.copytree(tiny, tmp_path / "org" / "tern")
    monkeypatch.chdir(tmp_path)
    with opened(str(tiny)) as (catalog, clients):
        catalog.offer(locate("org/tern", takes_paths=False))
        assert (listed(clients), catalog.models[1].path) == (["tiny", "org/tern"], snapshot)


def test_no_deletion_takes_an_earlier_revision_or_an_adapter_that_is_in_use(tiny, tmp_path):
    add_snapshot(tiny, "org/owl")
    add_snapshot(write_seeded(tmp_path / "tuned", tiny), "org/tuned")
    (config := tmp_path / "stoker.toml").write_text('[models.small]\nmodel = "org/owl"')
    with opened(config=config) as (catalog, clients):
        add_snapshot(tiny, "org/owl", "b")
        assert listed(clients) == ["small", "org/owl"]
        assert "those of small" in refusal_to_delete(catalog, "org/owl")

        clients.post("/v1/load_lora_adapter", model="small", lora_name="a", lora_path="org/tuned").raise_for_status()
        assert "unload that first" in refusal_to_delete(catalog, "org/tuned")
        clients.post("/v1/unload_lora_adapter", lora_name="a").raise_for_status()
        DownloadService(catalog, True).delete("org/tuned")
        assert not repository_folder("org/tuned").exists()


def test_a_bare_id_selects_the_quantization_that_it_was_pulled_as(tiny, gguf):
    add_snapshot(tiny, "org/owl")
    with opened() as (catalog, clients):
        record = default_variant_file(add_snapshot(gguf, "org/gull"))
        record.parent.mkdir(parents=True)
        record.write_text("Q8_0")
        assert catalog.offer(locate("org/gull")).name == selected(clients, "hf.co/org/gull") == "org/gull:Q8_0"
        DownloadService(catalog, True).delete("org/gull")
        assert "org/gull:Q8_0 is not offered" in selected(clients, "org/gull")


def test_a_model_is_withdrawn_only_when_idle_and_comes_back_if_the_deletion_fails(tiny):
    add_snapshot(tiny, "org/owl")
    with opened() as (catalog, clients):
        with clients.open(model="org/owl", **ENDLESS) as stream:
            read_until(stream, b"data: ")
            engine = catalog.pipelines["org/owl"].engine
            assert "in use" in refusal_to_delete(catalog, "org/owl")
        wait_until(lambda: not catalog.models[0].leases)
        assert "is not in the Hugging Face cache" in refusal_to_delete(catalog, "any")

        def fail_to_delete():
            with catalog.withdrawn(plan_removal("org/owl").deletes):
                assert engine.closed
                assert "is being deleted" in clients.post(COMPLETIONS, model="org/owl", prompt="a").text
                raise PermissionError

        with pytest.raises(PermissionError):
            fail_to_delete()
        assert clients.post(COMPLETIONS, model="org/owl", prompt="a", max_tokens=1).status_code == 200


def test_a_model_fits_exactly_when_the_memory_that_it_states_lets_it_load(tiny):
    size = (add_snapshot(tiny, "org/owl") / "model.safetensors").stat().st_size
    with opened() as (_, clients):
        model = clients.http.get("/v1/models/org/owl").json()
    assert (model["size"], model["kind"], model["runtime"], model["status"]) == (size, "model", "native", "unloaded")
    for memory, fits, status in ((model["memory"] - 1, False, 507), (model["memory"], True, 200)):
        with opened(memory=memory) as (_, clients):
            assert clients.http.get("/v1/models/org/owl").json()["fits"] is fits
            assert clients.post("/v1/models/load", model="org/owl").status_code == status


def test_a_batch_waits_for_a_removed_model_and_goes_on_when_it_is_back(tiny, monkeypatch, caplog):
    monkeypatch.setattr("stoker.server.batches.service._RETRY_SECONDS", 0.05)
    add_snapshot(tiny, "org/owl")
    body = {"model": "org/owl", "prompt": "a", "max_tokens": 1}
    line = json.dumps({"custom_id": "a", "method": "POST", "url": COMPLETIONS, "body": body})
    with opened() as (catalog, clients):
        file = clients.client.files.create(file=("in.jsonl", line.encode()), purpose="batch")
        with monkeypatch.context() as patch:
            patch.setattr("stoker.server.batches.service.BatchService.wake", lambda *_: None)
            batch = clients.client.batches.create(input_file_id=file.id, endpoint=COMPLETIONS, completion_window="24h")
            shutil.rmtree(repository_folder("org/owl"))
        clients.client.batches.list()
        wait_until(lambda: "waits for a server of org/owl" in caplog.text, 20)
        add_snapshot(tiny, "org/owl")
        wait_until(lambda: catalog.pipelines)
        wait_until(lambda: clients.client.batches.retrieve(batch.id).status == "completed")
        assert clients.client.batches.retrieve(batch.id).request_counts.completed == 1
