"""Loading on first use and unloading, tested with one real server and with in-process catalogs."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import psutil
import pytest

from stoker.models.hub.locate import locate
from stoker.models.offload import Offload
from stoker.options import EngineOptions
from stoker.protocol.engine import EngineInfo
from stoker.server.models import loader
from stoker.server.models.catalog import Catalog
from stoker.server.models.specs import ModelSpec
from tests.checkpoints import write_gguf, write_tiny
from tests.servers import (
    COMPLETIONS,
    ENDLESS,
    read_until,
    serving,
    serving_here,
    user,
    wait_until,
    write_long_model,
)

pytestmark = pytest.mark.slow

CONFIG = """
[models.owl]
model = "long"
aliases = ["gpt-4o", "bird:latest"]
chat_template = "chat.jinja"
sampling = { temperature = 0 }

[models."org/tern"]
context = 128

[models.huge]
model = "long"
kv_memory = "1G"

[models.broken]
model = "long"
context = 1_000_000
"""
GGUF = "org/gull:Q8_0"


def snapshot(cache, repository):
    root = cache / f"models--{repository.replace('/', '--')}"
    (root / "refs").mkdir(parents=True)
    (root / "refs" / "main").write_text("abc")
    (root / "snapshots" / "abc").mkdir(parents=True)
    return root / "snapshots" / "abc"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    write_long_model(folder / "long")
    write_long_model(snapshot(folder / "hub", "org/tern"))
    write_gguf(folder / "long", snapshot(folder / "hub", "org/gull") / "gull-q8_0.gguf")
    write_tiny(snapshot(folder / "hub", "org/no-tokenizer"))
    (snapshot(folder / "hub", "org/half") / "half-Q4_0-00001-of-00002.gguf").touch()
    config = write_long_model(snapshot(folder / "hub", "org/clip")) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"architectures": ["CLIPModel"]}))
    (folder / "chat.jinja").write_text("{% for message in messages %}<{{ message.content }}>{% endfor %}")
    (folder / "stoker.toml").write_text(CONFIG)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    """Two models fit at once."""
    flags = "--config", folder / "stoker.toml", "--memory", "330M", "--kv-memory", "20M", "--threads", 1
    environment = {"HF_HUB_CACHE": folder / "hub", "HF_HUB_OFFLINE": 1}
    with serving(folder, *flags, "--weights", "q8", environment=environment) as server:
        server.at_start = server.engines, server.http.get("/v1/models").json()["data"]
        yield server


def ask(server, model, **fields):
    return server.post(COMPLETIONS, model=model, prompt="a", max_tokens=8, **fields)


def state(server, model):
    return server.http.get(f"/v1/models/{model}").json()


def loaded(server):
    return {model.model for model in server.ollama.ps().models}


def engine_of(server, model):
    (engine,) = (one for one in server.engines if json.loads(one.cmdline()[-1])["name"] == model)
    return engine


def test_complete_models_on_disk_are_offered_and_nothing_is_loaded_at_first(server):
    engines, models = server.at_start
    assert (engines, [model["id"] for model in models]) == ([], ["owl", "org/tern", "huge", "broken", GGUF])
    known = {"status": "unloaded", "runtime": "native", "capabilities": ["generate"], "max_model_len": 128}
    assert models[1].items() >= known.items()
    assert [model.details.format for model in server.ollama.list().models] == ["safetensors"] * 4 + ["gguf"]
    assert server.ollama.show("huge").capabilities == ["completion", "insert"]
    assert [ask(server, name).status_code for name in (None, "org/other", "long", "org/half:Q4_0")] == [404] * 4


def test_a_models_table_applies_to_it_under_each_of_its_names(server):
    first, second = ask(server, "gpt-4o").json(), ask(server, "owl", temperature=0).json()
    assert (first["model"], first["choices"]) == ("owl", second["choices"])
    assert ask(server, "owl", temperature=2, seed=1).json()["choices"] != first["choices"]
    assert server.post("/apply-template", model="owl", messages=user("Hi")).json() == {"prompt": "<Hi>"}
    assert server.ollama.generate("bird").model == "owl"
    owl = state(server, "owl")
    assert (owl["status"], owl["runtime"], owl["device"]) == ("loaded", "native", "cpu")
    assert "exact" in owl["capabilities"]


def test_an_idle_model_is_evicted_and_streams_survive_a_crash_or_an_unload(server):
    with server.open(model="owl", **ENDLESS) as stream:
        read_until(stream, b"data: ")
        owl = engine_of(server, "owl")
        assert server.post("/tokenize", model="org/tern", prompt="a").json()["max_model_len"] == 128
        assert server.post("/infill", model=GGUF, input_prefix="a", input_suffix="b", n_predict=1).status_code == 200
        assert (loaded(server), len(server.engines)) == ({"owl", GGUF}, 2)

        engine_of(server, GGUF).kill()
        assert ask(server, GGUF).status_code == server.http.get("/health").status_code == 200
        assert server.post("/v1/models/unload", model="owl").json()["status"] == "unloading"
        assert (ask(server, "owl").status_code, engine_of(server, "owl")) == (200, owl)
        assert server.metric("requests_running", model="owl") == 1
    wait_until(lambda: not owl.is_running())
    assert state(server, "owl")["status"] == "unloaded"


def test_a_model_that_cannot_load_is_refused_and_does_not_affect_others(server):
    assert ask(server, GGUF).status_code == 200
    response = ask(server, "huge")
    assert (response.status_code, response.json()["error"]["code"]) == (507, "insufficient_memory")
    assert all(size in response.text for size in ("needs 1.1 GiB", "1.0 GiB of KV", "330.0 MiB is available"))
    response = ask(server, "broken", stream=True)
    assert (response.status_code, response.json()["error"]["code"]) == (500, "model_load_failed")
    assert "context 1000000" in state(server, "broken")["last_error"]
    assert (GGUF in loaded(server), server.http.get("/health").status_code) == (True, 200)


def test_keep_alive_sets_the_expiry(server):
    def expiry():
        return next(one.expires_at for one in server.ollama.ps().models if one.model == GGUF).timestamp() - time.time()

    assert server.post("/v1/models/load", model=GGUF).json()["status"] == "loaded"
    assert 0 < expiry() <= 300
    server.ollama.generate(GGUF, keep_alive="1h30m")
    ask(server, GGUF)
    assert 5000 < expiry() <= 5400
    assert server.post("/v1/models/load", model=GGUF, keep_alive=-1).json()["expires_at"] is None
    engine = engine_of(server, GGUF)
    assert server.ollama.generate(GGUF, "a", raw=True, keep_alive="50ms", options={"num_predict": 2}).done
    wait_until(lambda: not engine.is_running())
    assert GGUF not in loaded(server)


@contextmanager
def two_models(folder, memory):
    options = EngineOptions(threads=1, kv_memory=20 << 20)
    catalog = Catalog([ModelSpec(locate(folder / "long")._replace(name=name), options) for name in "ab"], memory=memory)
    with closing(catalog.loader):
        catalog.open()
        with serving_here(catalog) as clients:
            yield catalog, clients


def test_requests_that_wait_for_a_load_take_no_threads_from_other_models(folder, monkeypatch):
    allowed, starts, start = threading.Event(), [], loader.Supervisor

    def delayed(model, options):
        starts.append(model.name)
        assert model.name == "a" or allowed.wait(120)
        return start(model, options)

    monkeypatch.setattr(loader, "Supervisor", delayed)
    with two_models(folder, 1 << 30) as (catalog, clients), ExitStack() as stack:
        stack.callback(allowed.set)
        waiting = [stack.enter_context(clients.open(model="b", prompt="a", max_tokens=1)) for _ in range(40)]
        wait_until(lambda: catalog.models[1].leases == 40)
        waiting.pop(0).close()
        assert (ask(clients, "a").status_code, state(clients, "b")["status"]) == (200, "loading")
        allowed.set()
        assert {read_until(one, b"\r\n").split()[1] for one in waiting} == {b"200"}
        wait_until(lambda: catalog.models[1].leases == 0)
    assert starts == ["b", "a"]


def test_an_idle_model_leaves_the_gpu_to_one_that_needs_it_but_a_busy_one_stays(folder, monkeypatch):
    def measure(*_):
        is_full = any(model.pipeline for model in catalog.models)
        return Offload(has_own_memory=True, shortage="it is full" * is_full)

    monkeypatch.setattr(loader.ServedModel, "may_offload", True)
    monkeypatch.setattr(loader, "measure_offload", measure)
    monkeypatch.setattr(loader.ServedModel, "engine_info", EngineInfo(device="CUDA0", features=["generate"]))
    with two_models(folder, 1 << 30) as (catalog, _):
        a, b = catalog.models
        catalog.loader.load(a).result()
        catalog.loader.load(b).result()
        assert (a.status, b.status) == ("unloaded", "loaded")
        catalog.loader.hold(b)
        catalog.loader.load(a).result()
        assert (a.status, b.status) == ("loaded", "loaded")


def test_a_load_or_an_unload_that_gets_no_thread_can_be_tried_again(folder, monkeypatch):
    def refuse(_thread):
        raise RuntimeError("can't start new thread")

    with two_models(folder, 1 << 30) as (catalog, clients):
        a, b = catalog.models
        catalog.loader.load(a).result()
        for change in (lambda: catalog.loader.load(b), lambda: catalog.loader.unload(a)):
            with monkeypatch.context() as patch:
                patch.setattr(threading.Thread, "start", refuse)
                with pytest.raises(RuntimeError):
                    change()
        assert (a.status, b.status) == ("loaded", "unloaded")
        assert ask(clients, "b").status_code == 200


def test_memory_that_a_stream_holds_is_waited_for_and_never_taken(folder, monkeypatch):
    with two_models(folder, 200 << 20) as (catalog, clients), ThreadPoolExecutor() as pool:
        with clients.open(model="a", **ENDLESS) as stream:
            read_until(stream, b"data: ")
            engine = psutil.Process(catalog.pipelines["a"].engine.pids[0])
            with monkeypatch.context() as patch:
                patch.setattr(loader, "MEMORY_TIMEOUT", 0)
                refused = ask(clients, "b")
            assert (refused.status_code, "in use: a" in refused.text) == (503, True)
            waiting = pool.submit(ask, clients, "b")
            wait_until(lambda: state(clients, "b")["status"] == "loading")
            assert engine.is_running()
        assert (waiting.result().status_code, engine.is_running()) == (200, False)
