"""The limits on time and memory for request bodies."""

import select
import socket
from urllib.parse import urlsplit

import pytest

from stoker.engine_client.supervisor import Supervisor
from stoker.generation.pipeline import Pipeline
from stoker.models.hub.locate import locate
from stoker.options import EngineOptions
from stoker.server import uploads
from tests.servers import COMPLETIONS, read_until, serving_here, wait_until

MIB = 1 << 20


@pytest.fixture(scope="module")
def clients(tiny):
    pipeline = Pipeline(Supervisor(locate(str(tiny)), EngineOptions(context=64, threads=1)))
    with serving_here(pipeline) as clients:
        yield clients
    pipeline.close()


def start_upload(clients, length, sent):
    address = urlsplit(clients.url)
    connection = socket.create_connection((address.hostname, address.port), timeout=60)
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Length: {length}\r\n\r\n"
    connection.sendall(head.encode() + b" " * sent)
    return connection


def padded(clients, size):
    return clients.post(COMPLETIONS, prompt="a", max_tokens=1, user=" " * size)


@pytest.mark.parametrize("sent", [0, MIB])
def test_a_stalled_upload_is_timed_out_and_closed(clients, monkeypatch, sent):
    monkeypatch.setattr(uploads, "IDLE_TIMEOUT", 0.2)
    with start_upload(clients, 2 * MIB, sent) as connection:
        assert read_until(connection, b"request_timeout").startswith(b"HTTP/1.1 408")
        assert connection.recv(4096) == b""


def test_an_upload_of_a_byte_now_and_then_is_timed_out(clients, monkeypatch):
    monkeypatch.setattr(uploads, "IDLE_TIMEOUT", 0.3)
    with start_upload(clients, 1000, 0) as connection:
        while not select.select([connection], [], [], 0.05)[0]:
            connection.sendall(b" ")
        assert connection.recv(4096).startswith(b"HTTP/1.1 408")


def test_large_uploads_share_a_budget_and_leave_room_for_small_ones(clients, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_TOTAL_BYTES", 12 * MIB)
    with start_upload(clients, 6 * MIB, 5 * MIB):
        refusal = wait_until(lambda: (reply := padded(clients, 2 * MIB)).status_code == 429 and reply)
        assert refusal.headers["retry-after"] == "1"
        assert padded(clients, MIB - 100).is_success
    wait_until(lambda: padded(clients, 5 * MIB).is_success)
    assert padded(clients, 5 * MIB).is_success
