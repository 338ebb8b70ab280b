"""Faults around an engine, and in the frontend's own threads. None may leave a model that cannot serve."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

import stoker
from stoker.engine_client import children, supervisor, watchdog
from stoker.engine_client.dispatcher import Dispatcher
from stoker.engine_client.processes import EngineProcess
from stoker.engine_client.recovery import RequestTracker
from stoker.wire.frontend_link import EngineConnection, HandshakeSocket
from tests.engine_client.frontends import SCORED
from tests.servers import wait_until, write_long_model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tiny, faults):
    with stoker.load(tiny, threads=1, speculate="off") as model:
        yield model


@pytest.fixture
def engines(model):
    engines = model._pipeline.engine
    wait_until(lambda: engines.alive)
    engines._failures = 0  # The tests' exceptions must not add up.
    return engines


def reply(model):
    return model.complete("Owls", max_tokens=20, **SCORED).result().choices


@pytest.fixture(scope="module")
def expected(model):
    return reply(model)


def kill(engines):
    """Returns when the supervisor has noticed."""
    (engine,) = engines._registry.engines
    os.kill(engines.pids[0], signal.SIGKILL)
    wait_until(lambda: engine not in engines._registry.engines)


def raise_once(monkeypatch, owner, name):
    """Returns a list that is empty once the method has raised."""
    healthy, errors = getattr(owner, name), [RuntimeError("an injected fault")]

    def faulty(*arguments, **keywords):
        if errors:
            raise errors.pop()
        return healthy(*arguments, **keywords)

    monkeypatch.setattr(owner, name, faulty)
    return errors


@pytest.mark.parametrize(
    ("owner", "name", "needs_restart"),
    [
        pytest.param(EngineConnection, "submit", False, id="send"),
        pytest.param(RequestTracker, "deliver", False, id="receive"),
        pytest.param(HandshakeSocket, "answer", True, id="accept"),
        pytest.param(EngineProcess, "wait", True, id="wait"),
        pytest.param(threading.Thread, "start", True, id="no new thread"),
    ],
)
def test_an_exception_in_any_thread_costs_no_reply(model, expected, engines, monkeypatch, owner, name, needs_restart):
    errors = raise_once(monkeypatch, owner, name)
    if needs_restart:
        kill(engines)
    assert (reply(model), errors, engines.alive) == (expected, [], True)


def test_an_exception_while_a_crash_is_handled_loses_no_request(model, expected, engines, monkeypatch):
    errors = raise_once(monkeypatch, Dispatcher, "on_crash")
    os.kill(engines.pids[0], signal.SIGSTOP)
    completion = model.complete("Owls", max_tokens=20, **SCORED)
    wait_until(lambda: engines.loads[0])
    kill(engines)
    assert (completion.result().choices, errors) == (expected, [])


def test_requests_fail_while_an_exception_persists(model, expected, engines, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(supervisor, "MAX_BACKOFF_SECONDS", 0.1)
        patch.setattr(supervisor, "private_address", lambda _cleanup: os.mkdir("/"))  # noqa: PTH102
        raise_once(patch, EngineConnection, "submit")
        with pytest.raises(stoker.EngineError, match=r"does not start again.*exists"):
            reply(model)
        assert not engines.alive
    wait_until(lambda: engines.alive)
    assert reply(model) == expected


def test_the_socket_folder_may_be_removed(model, expected, engines):
    folder = Path(engines.address.removeprefix("ipc://")).parent
    shutil.rmtree(folder)
    assert reply(model) == expected
    kill(engines)
    assert (reply(model), engines.alive) == (expected, True)
    assert not folder.exists()  # Someone else could have made a folder of that name by now.


def test_the_whole_temporary_folder_may_be_removed(model, expected, engines, monkeypatch):
    with tempfile.TemporaryDirectory() as removed:
        monkeypatch.setattr(tempfile, "tempdir", removed)
    shutil.rmtree(Path(engines.address.removeprefix("ipc://")).parent)
    kill(engines)
    assert reply(model) == expected


def test_an_engine_that_dies_just_after_joining_is_restarted(model, expected, engines, faults, monkeypatch):
    """The frontend learns of the death first, and of the registration afterwards."""
    read_spec = EngineConnection.read_spec

    def late(connection, check):
        monkeypatch.undo()
        (pid,) = engines.pids
        spec = read_spec(connection, check)
        wait_until(lambda: engines.pids != [pid])
        return spec

    monkeypatch.setattr(EngineConnection, "read_spec", late)
    (faults / "die after joining").touch()
    kill(engines)
    assert (reply(model), list(faults.iterdir())) == (expected, [])


def test_an_engine_whose_thread_dies_is_replaced(model, expected, engines, faults, caplog):
    (faults / "thread dies").touch()
    assert reply(model) == expected
    assert "exited with status 1; restarting it" in caplog.text


def test_a_stopped_engine_is_reported_and_replaced_without_any_request(engines, monkeypatch):
    monkeypatch.setattr(supervisor, "CHECK_SECONDS", 0.05)
    (pid,) = engines.pids
    alive_when_killed = []

    def kill_and_record_alive():
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not watchdog.is_stopped(pid))
        alive_when_killed.append(engines.alive)

    monkeypatch.setattr(engines._children[0].process, "kill", kill_and_record_alive)
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: not engines.alive)
    wait_until(lambda: engines.alive)
    assert alive_when_killed == [False]
    assert pid not in engines.pids


@pytest.mark.parametrize("fault", ["deadlock", "hang while joining"])
def test_an_engine_that_hangs_is_replaced(model, expected, engines, faults, monkeypatch, fault):
    monkeypatch.setattr(supervisor, "CHECK_SECONDS", 0.05)
    (faults / fault).touch()
    if fault != "deadlock":
        kill(engines)
    assert (reply(model), list(faults.iterdir())) == (expected, [])


def test_requests_fail_and_the_model_is_down_while_every_start_hangs(model, expected, engines, faults, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(supervisor, "CHECK_SECONDS", 0.05)
        patch.setattr(watchdog, "_MAX_IDLE_CHECKS", 10)
        (faults / "hang while loading").touch()
        kill(engines)
        assert not engines.alive
        with pytest.raises(stoker.EngineError, match="hung while loading"):
            reply(model)
    (faults / "hang while loading").unlink()
    wait_until(lambda: engines.alive)
    assert reply(model) == expected


def test_the_first_start_has_a_deadline(tiny, faults, monkeypatch):
    monkeypatch.setattr(supervisor, "CHECK_SECONDS", 0.02)
    monkeypatch.setattr(children, "_LOAD_TIMEOUT", 3)
    (faults / "hang while loading").touch()
    with pytest.raises(stoker.ModelError, match="hung while loading"):
        stoker.load(tiny)
    (faults / "hang while loading").unlink()


def rename_a_copy_over(file):
    Path(shutil.copy(file, file.parents[1])).replace(file)


def overwrite_and_keep_the_time(file):
    status, data = file.stat(), bytearray(file.read_bytes())
    data[-2] ^= 1
    file.write_bytes(data)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("change", [rename_a_copy_over, overwrite_and_keep_the_time])
def test_a_reply_never_ends_on_other_weights(tmp_path, change):
    folder = write_long_model(tmp_path / "model")
    with stoker.load(folder, threads=1) as model:
        completion = model.complete("Owls", max_tokens=60_000, ignore_eos=True)
        next(completion)
        change(folder / "model.safetensors")
        os.kill(model._pipeline.engine.pids[0], signal.SIGKILL)
        for attempt in (completion.result, lambda: model.complete("Owls")):
            with pytest.raises(stoker.EngineError, match="have changed"):
                attempt()


_WITHOUT_DESCRIPTORS = """
import contextlib, os, resource, signal, sys, time, stoker

def wait_until(condition):
    while not condition():
        time.sleep(0.005)

resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
with stoker.load(sys.argv[1], threads=1) as model:
    engines = model._pipeline.engine
    expected = model.complete("Owls", max_tokens=20, seed=1).result().choices
    (pid,) = engines.pids
    os.kill(pid, signal.SIGSTOP)
    completion = model.complete("Owls", max_tokens=20, seed=1)
    if sys.argv[2] == "while it loads":
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: engines.pids != [pid])
    held = []
    end = time.monotonic() + 3
    while time.monotonic() < end:
        with contextlib.suppress(OSError):
            while True:
                held.append(os.dup(1))
        if sys.argv[2] == "before it dies" and time.monotonic() > end - 1.5 and pid:
            pid = os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)
    for descriptor in held:
        os.close(descriptor)
    assert completion.result().choices == expected
"""


@pytest.mark.parametrize("when", ["before it dies", "while it loads"])
def test_a_program_survives_a_restart_while_it_has_no_descriptors(tiny, when):
    """ZeroMQ would abort the program if the new engine dialled during the shortage."""
    subprocess.run([sys.executable, "-c", _WITHOUT_DESCRIPTORS, tiny, when], check=True, timeout=120)
