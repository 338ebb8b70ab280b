"""The third-party gateway smg in front of `stoker engine`."""

import json
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing, suppress

import httpx
import jsonschema
import pytest

from tests.extras import need
from tests.servers import CHAT, Clients, user, wait_until

QUESTION = user("What is the capital of France?")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def handshake_port(path):
    """smg derives the port from the FNV-1a hash of its sockets' path."""
    digest = 0xCBF29CE484222325
    for byte in path.encode():
        digest = (digest ^ byte) * 0x100000001B3 % 2**64
    return 20000 + digest % 10000


class Gateway(Clients):
    def __init__(self, model, sockets, cleanup):
        self._port = free_port()
        self._cleanup = cleanup
        self._command = [
            sys.executable, "-m", "smg.cli", "launch", "--backend", "tokenspeed", "--worker-urls", f"ipc://{sockets}",
            "--model-path", "small", "--tokenizer-path", str(model), "--host", "127.0.0.1", "--port", str(self._port),
            "--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port()), "--policy", "round_robin",
            "--disable-retries", "--health-check-interval-secs", "1", "--worker-wedge-secs", "600",
            "--log-level", "warn",
        ]  # fmt: skip
        super().__init__(f"http://127.0.0.1:{self._port}")

    def start(self):
        self.process = self._cleanup.enter_context(subprocess.Popen(self._command))
        self._cleanup.callback(self.process.kill)
        wait_until(self._ready)

    def _ready(self):
        assert self.process.poll() is None
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{self._port}/readiness").status_code == 200

    def ask(self, messages=QUESTION, **options):
        options = {"max_tokens": 12, "temperature": 0} | options
        return self.client.chat.completions.create(model="small", messages=messages, **options)


@pytest.fixture(scope="module")
def gateway(small_model_path):
    need("smg", "smg")
    with ExitStack() as cleanup:
        sockets = f"{cleanup.enter_context(tempfile.TemporaryDirectory())}/engine"
        command = [sys.executable, "-m", "stoker", "engine", str(small_model_path), "--max-running", "1"]
        command += ["--connect", f"tcp://127.0.0.1:{handshake_port(sockets)}"]
        engine = cleanup.enter_context(subprocess.Popen(command))
        cleanup.callback(engine.terminate)
        gateway = cleanup.enter_context(closing(Gateway(small_model_path, sockets, cleanup)))
        gateway.start()
        yield gateway


def test_a_chat_is_answered_whole_and_streamed(gateway):
    whole = gateway.ask().choices[0].message.content
    pieces = [chunk.choices[0].delta.content for chunk in gateway.ask(stream=True) if chunk.choices]
    assert "Paris" in whole
    assert len(pieces) > 3
    assert "".join(filter(None, pieces)) == whole


def test_a_schema_is_enforced(gateway):
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
    schema["additionalProperties"] = False
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    jsonschema.validate(json.loads(gateway.ask(response_format=form, max_tokens=40).choices[0].message.content), schema)


def test_logprobs_arrive(gateway):
    reply = gateway.ask(logprobs=True, max_tokens=4).choices[0]
    assert "".join(entry.token for entry in reply.logprobs.content) == reply.message.content
    assert all(-5 < entry.logprob < 0 for entry in reply.logprobs.content)


def test_a_client_that_disconnects_frees_the_engine(gateway):
    """The engine runs one request at a time, and this one would take many minutes."""
    fields = {"model": "small", "messages": user("Count."), "ignore_eos": True, "max_tokens": 8000, "stream": True}
    with gateway.http.stream("POST", CHAT, json=fields) as response:
        lines = response.iter_lines()
        assert all(next(lines) is not None for _ in range(6))
    assert "Paris" in gateway.ask(timeout=40).choices[0].message.content


def test_the_engine_reconnects_after_the_gateway_restarts(gateway):
    before = gateway.ask().choices[0].message.content
    gateway.process.kill()
    gateway.process.wait()
    gateway.start()
    after = gateway.ask()
    assert after.choices[0].message.content == before
    assert after.usage.prompt_tokens_details.cached_tokens >= 32
