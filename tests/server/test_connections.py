"""Silent, slow and surplus connections. An echoing app shows the limits quickly, and a real server takes a flood."""

import asyncio
import json
import resource
import select
import signal
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPResponse
from urllib.parse import urlsplit

import psutil
import pytest
import trustme
import uvicorn
import uvloop
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from uvicorn.server import ServerState

from stoker.server import connections
from tests.servers import COMPLETIONS, Server, wait_until

GET = b"GET / HTTP/1.1\r\n\r\n"
H2C = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
TIMEOUT = 0.2
LARGE = bytes(16 << 20)  # This is more than the kernel buffers.


class Echo:
    """Answers with the body's length. `/refuse` does not read the body, and `/hold` waits for `release`."""

    def __init__(self, client_tls):
        self.client_tls = client_tls
        self.loop = uvloop.new_event_loop()
        self.cleanup = ExitStack()
        self.listener = self.cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.released = asyncio.Event()
        self.requests = 0
        self.state = ServerState()

    async def __call__(self, scope, receive, send):
        self.requests += 1
        with suppress(ClientDisconnect):
            body = b"" if scope["path"] == "/refuse" else await Request(scope, receive).body()
            if scope["path"] == "/hold":
                await self.released.wait()
            await Response(LARGE if scope["path"] == "/large" else str(len(body)))(scope, receive, send)

    def release(self):
        self.loop.call_soon_threadsafe(self.released.set)

    def connect(self, data=b"", handshake=True):
        client = socket.create_connection(self.listener.getsockname(), timeout=60)
        if self.client_tls and handshake:
            client = self.client_tls.wrap_socket(client, server_hostname="127.0.0.1")
        client.sendall(data)
        return self.cleanup.enter_context(client)

    def start(self, data):
        """Returns once the app has the request."""
        count, client = self.requests, self.connect(data)
        wait_until(lambda: self.requests > count)
        return client


@pytest.fixture(scope="module", params=["http", "https"])
def contexts(request):
    if request.param == "http":
        return None, None
    authority = trustme.CA()
    server, client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert("127.0.0.1").configure_cert(server)
    authority.configure_trust(client)
    return server, client


@pytest.fixture
def echo(contexts, monkeypatch, caplog):
    monkeypatch.setattr(connections, "connection_limit", lambda: 3)
    app = Echo(contexts[1])
    state = app.state
    config = uvicorn.Config(app, ws="none", log_config=None, access_log=False, timeout_keep_alive=600)

    async def start():
        return connections.Acceptor(app.listener, config, state, contexts[0])

    async def stop():
        acceptor.close()

    acceptor = app.loop.run_until_complete(start())
    thread = threading.Thread(target=app.loop.run_forever)
    thread.start()
    yield app
    app.release()
    asyncio.run_coroutine_threadsafe(stop(), app.loop).result()
    app.cleanup.close()
    try:
        wait_until(lambda: not acceptor._open and not acceptor._waiting and not state.connections, 30)
    finally:
        app.loop.call_soon_threadsafe(app.loop.stop)
        thread.join()
        app.loop.close()
    assert [record.message for record in caplog.get_records("call") if record.exc_info] == []


def post(path, length):
    return f"POST {path} HTTP/1.1\r\ncontent-length: {length}\r\n\r\n".encode()


def answer(client, data=b""):
    client.sendall(data)
    with HTTPResponse(client) as response:
        response.begin()
        return response.status, response.read()


def read_to_end(client):
    received = b""
    with suppress(ConnectionError):
        while data := client.recv(1 << 16):
            received += data
    return received


def trickle_until_closed(client, byte):
    for _ in range(3000):
        try:
            client.sendall(byte)
        except OSError:
            break
        if select.select([client], [], [], 0.01)[0]:
            break
    else:
        pytest.fail("the connection stayed open")
    with suppress(ssl.SSLError):
        assert read_to_end(client) == b""


@contextmanager
def short(monkeypatch, name):
    with monkeypatch.context() as patch:
        patch.setattr(connections, name, TIMEOUT)
        yield


def test_a_silent_connection_is_closed(echo, monkeypatch):
    with short(monkeypatch, "HEAD_TIMEOUT"):
        assert read_to_end(echo.connect(handshake=False)) == b""


def test_a_trickled_first_head_or_handshake_is_closed(echo, monkeypatch):
    with short(monkeypatch, "HEAD_TIMEOUT"):
        start = b"\x16\x03\x01\x3f\xff\x01\x00\x3f\xfb" if echo.client_tls else b"GET /"
        trickle_until_closed(echo.connect(start, handshake=False), b"a")


@pytest.mark.parametrize(
    ("first", "start", "byte"),
    [(GET, b"GET /", b"a"), (GET, b"", b"\n"), (post("/refuse", 1 << 20), b"", b"a")],
    ids=["head", "blank lines", "unread body"],
)
def test_trickling_after_a_response_is_closed(echo, monkeypatch, first, start, byte):
    client = echo.connect()
    assert answer(client, first)[0] == 200
    with short(monkeypatch, "HEAD_TIMEOUT"):
        client.sendall(start)
        trickle_until_closed(client, byte)


def test_an_idle_connection_is_closed_also_after_an_unread_body(echo, monkeypatch):
    client = echo.connect()
    assert answer(client, post("/refuse", 2))[0] == 200
    with short(monkeypatch, "IDLE_TIMEOUT"):
        client.sendall(b"ab")
        assert read_to_end(client) == b""


def test_a_request_in_progress_and_an_idle_connection_outlast_the_head_timeout(echo, monkeypatch):
    held, idle = echo.connect(), echo.connect()
    assert answer(held, GET) == answer(idle, GET)
    with short(monkeypatch, "HEAD_TIMEOUT"):
        held.sendall(post("/hold", 2) + b"a")
        assert answer(idle, GET)[0] == 200
        assert read_to_end(echo.connect(handshake=False)) == b""  # By now, the timeout has passed for all three.
    echo.release()
    assert answer(held, b"b") == (200, b"2")
    assert answer(idle, GET)[0] == 200


def test_a_connection_ends_although_its_client_does_not_close(echo, monkeypatch):
    with short(monkeypatch, "IDLE_TIMEOUT"):
        assert answer(echo.connect(), GET)[0] == 200
        assert answer(echo.connect(), b"GET / HTTP/1.0\r\n\r\n")[0] == 200
        wait_until(lambda: not echo.state.connections, 25)  # TLS alone would give up after 30 s.


@pytest.mark.parametrize("version", [b"1.0", b"1.1"])
def test_a_slow_reader_gets_its_whole_reply_from_a_closing_connection(echo, monkeypatch, version):
    with short(monkeypatch, "IDLE_TIMEOUT"):
        client = echo.start(b"GET /large HTTP/%b\r\n\r\n" % version)
        wait_until(lambda: all(one.transport.is_closing() for one in list(echo.state.connections)))
    status, body = answer(client)
    assert (status, len(body)) == (200, len(LARGE))


def head_of(size):
    return b"GET / HTTP/1.1\r\nx: " + b"a" * (size - 23) + b"\r\n\r\n"


def test_a_head_at_the_limits_and_a_large_body_are_served(echo):
    client = echo.connect()
    assert len(head_of(1 << 16)) == 1 << 16
    assert answer(client, head_of(1 << 16))[0] == answer(client, head_of(1 << 16))[0] == 200
    assert answer(client, b"GET / HTTP/1.1\r\n" + b"a: b\r\n" * 256 + b"\r\n")[0] == 200
    assert answer(client, post("/", 1 << 20) + bytes(1 << 20)) == (200, b"1048576")


@pytest.mark.parametrize(
    ("head", "limit"),
    [
        (head_of((1 << 16) + 1), "64 KiB"),
        (b"GET /" + b"a" * (1 << 20), "64 KiB"),
        (b"GET / HTTP/1.1\r\n" + b"a: b\r\n" * 257 + b"\r\n", "256 headers"),
    ],
    ids=["header", "url", "count"],
)
def test_a_head_past_a_limit_is_refused(echo, head, limit):
    status, body = answer(echo.connect(), head)
    assert (status, limit in json.loads(body)["error"]["message"], echo.requests) == (431, True, 0)


@pytest.mark.parametrize(
    "offer",
    [H2C, b"connection: upgrade\r\nUPGRADE: websocket\r\n", b"upgrade: a\r\nupgrade: b\r\nconnection: upgrade\r\n"],
    ids=["h2c", "websocket", "several"],
)
def test_an_upgrade_offer_is_ignored(echo, caplog, offer):
    client, start = echo.connect(), b"POST /?a=1 HTTP/1.1\r\n" + offer
    assert answer(client, start + b"\r\n") == (200, b"0")
    assert answer(client, start + b"content-length: 1048576\r\n\r\n" + bytes(1 << 20)) == (200, b"1048576")
    assert answer(client, start + b"transfer-encoding: chunked\r\n\r\n2\r\nab\r\n1\r\nc\r\n0\r\n\r\n") == (200, b"3")
    client.sendall(start + b"expect: 100-continue\r\ncontent-length: 2\r\n\r\n")
    assert client.recv(4096).startswith(b"HTTP/1.1 100")
    assert answer(client, b"ab") == (200, b"2")
    for byte in start + b"content-length: 2\r\n\r\na":
        client.sendall(bytes([byte]))
    assert answer(client, b"b") == (200, b"2")
    assert (answer(client, GET), echo.requests, caplog.text) == ((200, b"0"), 6, "")


@pytest.mark.parametrize("start", [b"POST / HTTP/1.1\r\nconnection: close\r\n", b"POST / HTTP/1.0\r\n"])
def test_an_upgrade_offer_is_ignored_in_a_connections_last_request(echo, start):
    received = read_to_end(echo.connect(start + H2C + b"content-length: 2\r\n\r\nab" + GET))
    assert (received.count(b"200 OK"), received[-1:]) == (1, b"2")


def test_the_limits_on_a_head_hold_with_an_upgrade_offer(echo):
    def offering(size):
        return head_of(size - len(H2C)).replace(b"x: ", H2C + b"x:a")

    assert [answer(echo.connect(), offering(size))[0] for size in (1 << 16, (1 << 16) + 1)] == [200, 431]
    assert answer(echo.connect(), b"GET / HTTP/1.1\r\n" + H2C + b"a: b\r\n" * 254 + b"\r\n")[0] == 431


@pytest.mark.parametrize(
    ("head", "status"),
    [
        (b"CONNECT / HTTP/1.1\r\n\r\n", 405),
        (b"not HTTP\r\n\r\n", 400),
        (b"POST / HTTP/1.1\r\n" + H2C + b"content-length: 1\r\ntransfer-encoding: chunked\r\n\r\n", 400),
    ],
    ids=["tunnel", "garbage", "two lengths"],
)
def test_nothing_is_served_after_a_head_that_leaves_the_requests_end_unknown(echo, head, status):
    assert (answer(echo.connect(), head + GET)[0], echo.requests) == (status, 0)


@pytest.mark.parametrize(
    "one", [GET, b"POST / HTTP/1.1\r\n" + H2C + b"content-length: 1\r\n\r\na"], ids=["plain", "h2c"]
)
def test_pipelined_requests_are_answered_up_to_a_limit(echo, one):
    client = echo.start(b"GET /hold HTTP/1.1\r\n\r\n" + one * 100)
    echo.release()
    assert read_to_end(client).count(b"200 OK") == 1 + connections.MAX_PIPELINED


def test_at_the_limit_the_connection_that_is_silent_longest_gives_way(echo, caplog):
    held = echo.start(post("/hold", 0))
    stalled_upload = echo.start(post("/", 2))
    idle = echo.connect()
    assert answer(idle, GET)[0] == 200
    for oldest in (stalled_upload, idle):
        assert answer(echo.connect(), GET)[0] == 200
        assert read_to_end(oldest) == b""
    echo.release()
    assert answer(held)[0] == 200
    assert caplog.text.count("The limit of 3 connections") == 1


def test_while_every_connection_is_busy_a_new_one_is_told_to_retry(echo):
    held = [echo.start(post("/hold", 0)) for _ in range(3)]
    for _ in range(2):
        status, body = answer(echo.connect(), GET)
        assert (status, json.loads(body)["error"]["code"]) == (503, "overloaded")
    echo.release()
    assert [answer(client)[0] for client in held] == [200] * 3
    assert answer(echo.connect(), GET)[0] == 200


def test_accepting_goes_on_after_descriptors_have_run_out(echo, caplog):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with socket.socket() as client:
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            client.connect(echo.listener.getsockname())
            wait_until(lambda: "Cannot accept a connection: Too many open files" in caplog.text)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert answer(echo.connect(), GET)[0] == 200


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows another process's limits")
def test_a_flood_leaves_descriptors_for_clients_sessions_and_a_restart(tiny, tmp_path):
    limited = ["sh", "-c", 'ulimit -Sn 256 && ulimit -Hn 1024 && exec "$@"', "sh"]
    command = [*limited, sys.executable, "-m", "stoker", "serve", tiny, "--port", "0", "--threads", "1"]
    connections.connection_limit()  # This process needs the descriptors too.
    with ExitStack() as cleanup:
        log = cleanup.enter_context((tmp_path / "log").open("w"))
        process = cleanup.enter_context(subprocess.Popen(command, stderr=log))
        cleanup.callback(process.terminate)
        server = cleanup.enter_context(closing(Server(process, tmp_path / "log", "unused")))
        assert resource.prlimit(process.pid, resource.RLIMIT_NOFILE) == (1024, 1024)
        for _ in range(1030):
            cleanup.enter_context(socket.create_connection(("127.0.0.1", urlsplit(server.url).port)))
        assert server.http.get("/health").status_code == 200
        assert 512 < psutil.Process(process.pid).num_fds() < 600

        (engine,) = server.engines
        engine.send_signal(signal.SIGKILL)
        session = {"id": server.post("/v1/sessions").json()["id"]}
        assert server.post(COMPLETIONS, prompt="a", max_tokens=2, session=session).status_code == 200
        assert server.metric("engine_restarts_total") == 1
        process.terminate()
        assert process.wait(60) == 0  # The silent connections do not hold up a shutdown.
    assert "Traceback" not in server.log
