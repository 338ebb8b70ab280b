"""A real engine process, driven over real sockets."""

import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest
from msgspec import msgpack

from stoker.options import EngineLaunch
from stoker.wire.frontend_link import FrontendLink
from stoker.wire.messages import ABORT, ADD, to_rows
from tests.checkpoints import write_tiny
from tests.wire.frontend import message

pytestmark = pytest.mark.slow


class RunningEngine:
    def __init__(self, link, process):
        self.link = link
        self.process = process
        self._deadline = time.monotonic() + 60
        self.registration = link.accept(self._check)

    def _check(self):
        assert self.process.poll() is None
        assert time.monotonic() < self._deadline, "the engine has not registered"

    def send_raw(self, *frames):
        self.link._input.send_multipart([b"\0\0", *frames])

    def rows_until_final(self):
        rows = []
        while not any(row.finish_reason for row in rows):
            rows += to_rows(self.link.receive(self.process.stdout.fileno()))
        return rows


@pytest.fixture
def engine(tmp_path):
    with tempfile.TemporaryDirectory() as folder:
        link = FrontendLink(Path(folder))
        path = write_tiny(tmp_path, max_position_embeddings=100_000)
        launch = EngineLaunch(path=str(path), name="tiny", connect=link.address, supervised=True)
        with subprocess.Popen(launch.command(), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            yield RunningEngine(link, process)
        link.close()


def test_a_request_is_acknowledged_streamed_and_finished(engine):
    assert (engine.registration.max_model_len, engine.registration.instance_id) == (100_000, "tiny")
    engine.link.add(message("a", [1, 2, 3], 2, ignore_eos=True))
    rows = engine.rows_until_final()
    assert [(len(row.token_ids), row.completion_tokens, row.finish_reason) for row in rows] == [
        (0, 0, ""),
        (1, 1, ""),
        (1, 2, "length"),
    ]


def test_decoding_continues_between_the_chunks_of_a_long_prefill(engine):
    """Outputs are in order, so those between the long prompt's first and final outputs were sent during its prefill."""
    engine.link.add(message("decoding", [1], None, ignore_eos=True))
    engine.link.add(message("long", [7] * 6000, 1))
    rows = engine.rows_until_final()
    accepted, finished = (index for index, row in enumerate(rows) if row.rid == "long")
    assert sum(len(row.token_ids) for row in rows[accepted + 1 : finished]) >= 6000 // 256


def test_an_abort_is_answered(engine):
    engine.link.add(message("a", [1], None, ignore_eos=True))
    engine.link.abort(["unknown", "a"])
    assert engine.rows_until_final()[-1].finish_reason == "abort"


def test_malformed_messages_neither_kill_the_engine_nor_hang_a_request(engine):
    for frames in [[b""], [ADD], [ADD, b"\xc1"], [ABORT, msgpack.encode([1])], [b"\x09", b"x"], [ADD, b"\x91" * 9999]]:
        engine.send_raw(*frames)
    engine.send_raw(ADD, msgpack.encode(["TokenizedGenerateReqInput", "bad", None, None, "not ids", []]))
    (row,) = engine.rows_until_final()
    assert (row.rid, row.finish_details["status_code"]) == ("bad", 400)

    engine.send_raw(ADD, msgpack.encode(["TokenizedGenerateReqInput", "short", None, None, [1], [1]]))
    assert engine.rows_until_final()[-1].completion_tokens == 1


def test_a_terminated_engine_is_reported_as_dead(engine):
    engine.link.add(message("a", [1], 1))
    engine.rows_until_final()
    engine.process.terminate()
    assert engine.link.receive() is None


def test_the_engine_does_not_outlive_its_parent(engine):
    engine.process.stdin.close()
    assert engine.process.wait(30) == 0


def test_the_exit_handler_stays_in_place_for_a_second_signal():
    """If the handler were replaced by SIG_IGN while a second signal is pending, Python would print a traceback."""
    program = """
import signal
from stoker.engine.__main__ import exit_on_signals
exit_on_signals()
try:
    signal.raise_signal(signal.SIGTERM)
finally:
    signal.raise_signal(signal.SIGTERM)
    print(callable(signal.getsignal(signal.SIGTERM)))
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "True\n", "")


@pytest.mark.parametrize("delay", [0, 0.5])
def test_a_link_accepts_another_engine_after_its_first_was_killed(engine, monkeypatch, delay):
    """With the delay, the new engine connects before the link's input socket has dropped the old one."""
    read = engine.link._read_registration
    monkeypatch.setattr(engine.link, "_read_registration", lambda check: time.sleep(delay) or read(check))
    engine.process.kill()
    assert engine.link.receive() is None
    with subprocess.Popen(engine.process.args, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        again = RunningEngine(engine.link, process)
        again.link.add(message("b", [1], 2000, ignore_eos=True, stream_interval=2000))
        assert again.rows_until_final()[-1].completion_tokens == 2000


def test_the_engine_connects_to_a_new_frontend_at_the_same_address(engine):
    engine.link.add(message("a", [1], None, ignore_eos=True))
    engine.link.receive()
    engine.link.close()
    with closing(FrontendLink(Path(engine.link.address.removeprefix("ipc://")).parent)) as link:
        again = RunningEngine(link, engine.process)
        link.add(message("b", [1], 2, ignore_eos=True))
        assert {row.rid for row in again.rows_until_final()} == {"b"}


def test_a_link_that_is_never_closed_is_collected_without_hanging():
    program = (
        "import gc, pathlib, sys; from stoker.wire.frontend_link import FrontendLink\n"
        "link = FrontendLink(pathlib.Path(sys.argv[1])); link.cycle = link; del link; gc.collect()"
    )
    with tempfile.TemporaryDirectory() as folder:
        assert subprocess.run([sys.executable, "-c", program, folder], timeout=60).returncode == 0
