"""The limits on time and memory for request bodies, and on the threads that parse them."""

import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest.mock import patch
from urllib.parse import urlsplit

import pytest

from stoker.engine_client.supervisor import Supervisor
from stoker.generation.pipeline import Pipeline
from stoker.models.hub.locate import locate
from stoker.options import EngineOptions
from stoker.server import uploads, workers
from stoker.server.access import Access
from stoker.server.keys import Key
from tests.servers import COMPLETIONS, Clients, read_until, serving_here, wait_until

MIB = 1 << 20


@pytest.fixture(scope="module")
def pipeline(tiny):
    pipeline = Pipeline(Supervisor(locate(str(tiny)), EngineOptions(context=64, threads=1)))
    yield pipeline
    pipeline.close()


@pytest.fixture(scope="module")
def clients(pipeline):
    access = Access("unused", named_keys=[Key("other", "other")])
    with patch.object(workers, "MAX_WORKERS", 8), serving_here(pipeline, access) as clients:
        yield clients


@pytest.fixture(scope="module")
def other(clients):
    with closing(Clients(clients.url, "other")) as other:
        yield other


def start_upload(clients, length, sent):
    address = urlsplit(clients.url)
    connection = socket.create_connection((address.hostname, address.port), timeout=60)
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: {address.netloc}\r\nx-api-key: unused\r\n"
    head += f"Content-Length: {length}\r\n\r\n"
    connection.sendall(head.encode() + b" " * sent)
    return connection


def padded(clients, size):
    return clients.post(COMPLETIONS, prompt="a", max_tokens=1, user=" " * size)


@pytest.mark.parametrize("sent", [0, MIB])
def test_a_stalled_upload_is_timed_out_and_closed(clients, monkeypatch, sent):
    monkeypatch.setattr(uploads, "STALL_TIMEOUT", 0.2)
    with start_upload(clients, 2 * MIB, sent) as connection:
        assert read_until(connection, b"request_timeout").startswith(b"HTTP/1.1 408")
        assert connection.recv(4096) == b""


def test_an_upload_of_a_byte_now_and_then_is_timed_out(clients, monkeypatch):
    monkeypatch.setattr(uploads, "STALL_TIMEOUT", 0.3)
    with start_upload(clients, 1000, 0) as connection:
        while not select.select([connection], [], [], 0.05)[0]:
            connection.sendall(b" ")
        assert connection.recv(4096).startswith(b"HTTP/1.1 408")


def test_large_uploads_share_a_budget_and_leave_room_for_small_ones(clients, other, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_TOTAL_BYTES", 12 * MIB)
    with (
        patch.object(uploads.Upload, "read", autospec=True, side_effect=uploads.Upload.read) as read,
        start_upload(clients, 6 * MIB, 5 * MIB),
    ):
        # If two bodies were arriving at once, either could be the one that is refused.
        wait_until(lambda: read.call_args and len(read.call_args.args[0].body) == 5 * MIB)
        refusal = padded(clients, 2 * MIB)
        assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
        assert padded(clients, MIB - 100).is_success
        assert padded(other, 5 * MIB).is_success
    wait_until(lambda: padded(clients, 5 * MIB).is_success)
    assert padded(clients, 5 * MIB).is_success


def test_slow_requests_hold_up_neither_the_metrics_nor_another_key(clients, other, pipeline, monkeypatch):
    tokenizer, release, waiting = pipeline.input_processor.tokenizer, threading.Event(), []
    encode = tokenizer.encode_parts

    def slow_encode(text, *arguments, **keywords):
        if text == "slow":
            waiting.append(text)
            release.wait()
        return encode(text, *arguments, **keywords)

    monkeypatch.setattr(tokenizer, "encode_parts", slow_encode)
    with ThreadPoolExecutor(12) as pool:
        try:
            slow = [pool.submit(clients.post, "/tokenize", content="slow") for _ in range(12)]
            wait_until(lambda: len(waiting) == 8)
            assert padded(other, 0).is_success
            assert clients.metric("engine_up") == 1
        finally:
            release.set()
    assert all(one.result().is_success for one in slow)
