"""What survives an engine or server restart, and how a server shuts down."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import stoker
from tests.fim_models import write_fim_model
from tests.servers import COMPLETIONS, ENDLESS, read_until, serving, slow_engines, wait_until, write_long_model

SEEDED = {"seed": 3, "temperature": 0.9, "logprobs": 0, "max_tokens": 6, "ignore_eos": True}
SAVED = list(range(3, 203))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_long_model(tmp_path_factory.mktemp("restarts") / "model")


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def block_files(home):
    return [file for file in home.glob("cache/kv/*/*") if file.suffix != ".partial"]


@pytest.mark.slow
def test_a_session_is_warm_in_the_next_server_and_in_one_beside_it_until_it_is_deleted(model, home, tmp_path):
    def extend(server, salt):
        place = {"id": session, "rid": rid}
        reply = server.post(COMPLETIONS, prompt=[5, 6], session=place, cache_salt=salt, **SEEDED).json()
        return reply["stoker"]["warm"], reply["choices"]

    with serving(tmp_path, model) as first:
        session = first.post("/v1/sessions").json()["id"]
        reply = first.post(COMPLETIONS, prompt=SAVED, session={"id": session}, cache_salt="ours", **SEEDED).json()
        rid = reply["stoker"]["session"]["rid"]
        wait_until(lambda: len(block_files(home)) == 6)
        first.process.kill()

    (tmp_path / "other").mkdir()
    with serving(tmp_path, model) as second, serving(tmp_path / "other", model) as beside:
        (warm, choices), cold = extend(second, "ours"), extend(second, "theirs")
        assert (warm, second.metric("cache_hit_tokens_total", tier="disk"), cold) == (192, 192, (0, choices))
        wait_until(lambda: len(block_files(home)) == 12)
        assert extend(beside, "theirs") == (192, choices)
        assert "ours" not in beside.http.get(f"/v1/sessions/{session}").text
        beside.post(COMPLETIONS, prompt=SAVED, max_tokens=1)
        wait_until(lambda: len(block_files(home)) == 18)

    subprocess.run([sys.executable, "-m", "stoker", "sessions", "delete", session], check=True)
    assert len(block_files(home)) == 6  # those of the request that had no session


@pytest.mark.slow
def test_faults_in_the_engine_as_a_client_sees_them(model, home, tmp_path):
    def stream():
        return [event["choices"] for event in server.events(COMPLETIONS, prompt="Owls", **SEEDED)]

    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1] / "faults"), os.environ.get("PYTHONPATH")]))
    faults = {"FAULTS": tmp_path, "PYTHONPATH": path}
    (tmp_path / "third step").touch()
    with serving(tmp_path, model, "--speculate", "off", environment=faults, faulty=True) as server:
        through_faults = stream()
        (tmp_path / "third step").unlink()
        restarts = server.metric("engine_restarts_total")
        assert (through_faults, restarts > 0) == (stream(), True)
        # Each traceback ends without the exception's message, which could hold request text.
        assert (server.log.count("\nRuntimeError\n"), server.log.count("exited with status 1")) == (restarts, restarts)

        with server.open(**ENDLESS) as connection:
            read_until(connection, b"data: ")
            (tmp_path / "no start").touch()
            server.engines[0].kill()
            assert b"engine_unavailable" in read_until(connection, b"[DONE]")
        assert server.http.get("/health").status_code == server.post(COMPLETIONS, prompt="a").status_code == 503
        (tmp_path / "no start").unlink()
        wait_until(lambda: server.http.get("/health").status_code == 200)


@pytest.mark.slow
def test_a_model_whose_files_were_replaced_is_loaded_afresh_after_a_crash(home, tmp_path):
    def health():
        return server.http.get("/health").status_code

    model, other = write_long_model(tmp_path / "model"), write_fim_model(tmp_path / "other", "codellama")
    with stoker.load(other) as library:
        expected = library.complete("Owls", **SEEDED | {"logprobs": False}).result().text
    with serving(tmp_path, model) as server, server.open(**ENDLESS) as connection:
        read_until(connection, b"data: ")
        (model / "config.json").write_text("half of a copy")
        server.engines[0].kill()
        assert b"have changed" in read_until(connection, b"[DONE]")
        wait_until(lambda: "cannot be loaded" in server.log)
        assert (health(), server.metric("engine_up")) == (503, 0)
        shutil.copytree(other, model, dirs_exist_ok=True)
        assert server.post(COMPLETIONS, prompt="Owls", **SEEDED).json()["choices"][0]["text"] == expected

        (model / "model.safetensors").touch()
        server.engines[0].kill()
        wait_until(lambda: server.log.count("Loaded model") == 2)  # No request asks for this load.
        assert (health(), server.metric("engine_up")) == (200, 1)


@pytest.mark.parametrize("signals", [1, 2])
@pytest.mark.slow
def test_a_signal_drains_and_a_second_ends_at_once(model, home, tmp_path, signals):
    with serving(tmp_path, model) as server:
        (engine,) = server.engines
        with ExitStack() as stack:
            with slow_engines():  # The short reply must still be running when the signal arrives.
                endless = stack.enter_context(server.open(**ENDLESS))
                short = stack.enter_context(server.open(**ENDLESS | {"max_tokens": 600}))
                for connection in (endless, short):
                    read_until(connection, b"200 OK")
                server.process.terminate()
                wait_until(lambda: server.http.get("/health").json() == {"status": "draining"})
            assert server.http.get("/health").status_code == server.post(COMPLETIONS, prompt="a").status_code == 503
            assert b'"finish_reason":"length"' in read_until(short, b"[DONE]")
            if signals == 2:
                server.process.send_signal(signal.SIGTERM)
                assert b"engine_unavailable" in read_until(endless, b"[DONE]")
        assert (server.process.wait(20), engine.is_running()) == (0, False)


def test_an_exception_in_an_unsupervised_thread_ends_the_server(model, home, tmp_path):
    faults = {"PYTHONPATH": Path(__file__).parents[1] / "faults", "FAULTS": tmp_path}
    with serving(tmp_path, model, environment=faults, faulty=True) as server:
        (engine,) = server.engines
        server.process.send_signal(signal.SIGUSR1)
        assert (server.process.wait(20), "ZeroDivisionError" in server.log) == (1, True)
        wait_until(lambda: not engine.is_running() or engine.status() == "zombie")


@pytest.mark.slow
def test_an_idle_engine_prepares_for_grammars(model, home, tmp_path):
    with serving(tmp_path, model) as server:
        (engine,) = server.engines
        wait_until(lambda: any("llguidance" in mapped.path for mapped in engine.memory_maps()))
        assert server.post(COMPLETIONS, prompt="a", regex="owl").json()["choices"][0]["text"] == "owl"
