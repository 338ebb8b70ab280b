"""One small server with a key, a short queue and JSON logs: access, overload, priorities, metrics and logs."""

import json
import re
import socket
import stat
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import anthropic
import httpx
import openai
import psutil
import pytest

import stoker
from stoker.options import EngineOptions
from stoker.server import daemon
from stoker.server.models.specs import ServeArgs
from tests.servers import (
    CHAT,
    COMPLETIONS,
    ENDLESS,
    MESSAGES,
    read_until,
    serving,
    user,
    wait_until,
    write_long_model,
)

KEY, ORIGIN = "a-long-secret", "https://editor.test"
TEXT = "A prompt that is long enough to fill some KV blocks of the cache. " * 2
ROUTES = {
    CHAT: {"messages": user(TEXT), "max_tokens": 1},
    COMPLETIONS: {"prompt": TEXT, "max_tokens": 1},
    "/v1/responses": {"input": TEXT, "max_output_tokens": 1},
    MESSAGES: {"messages": user(TEXT), "max_tokens": 1},
    "/api/chat": {"messages": user(TEXT), "options": {"num_predict": 1}},
    "/api/generate": {"prompt": TEXT, "options": {"num_predict": 1}},
    "/completion": {"prompt": TEXT, "n_predict": 1},
    "/infill": {"input_prefix": TEXT, "input_suffix": "end", "n_predict": 1, "temperature": 0},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("daemon")
    write_long_model(folder / "model")
    (folder / "chat.jinja").write_text("{% for message in messages %}{{ message.content }}\n{% endfor %}")
    return folder


@pytest.fixture(scope="module")
def running(folder):
    flags = ["--max-running", 2, "--max-queue", 2, "--log-format", "json", "--chat-template", folder / "chat.jinja"]
    flags += ["--allow-origin", ORIGIN, "--allow-host", "*.lan", "--threads", 1, "--speculate", "off"]
    home = {"STOKER_HOME": folder / "new" / "home"}
    with serving(folder, folder / "model", *flags, key=KEY, environment=home) as server:
        yield server


@pytest.fixture
def server(running):
    wait_until(lambda: running.metric("requests_running") + running.metric("requests_waiting") == 0)
    return running


def logged(server, send):
    """The response, and its line in the log."""

    def lines():
        return [json.loads(line) for line in server.log.splitlines() if '"message": "request"' in line]

    server.http.get("/health")  # earlier requests have ended by now
    count, response = len(lines()), send()
    (line,) = wait_until(lambda: lines()[count:])
    return response, line


@pytest.mark.parametrize("path", ROUTES)
def test_every_route_keeps_salts_apart(server, path):
    def cached(salt):
        response = server.post(path, **ROUTES[path], cache_salt=f"{path} {salt}", stream=False)
        return int(response.headers["x-stoker-warm"]) > 0

    assert [cached(salt) for salt in "aab"] == [False, True, False]
    response = server.post(path, **ROUTES[path], cache_salt=7)
    assert (response.status_code, "cache_salt" in response.text) == (400, True)


@pytest.mark.parametrize("path", ROUTES)
def test_every_route_takes_a_priority(server, path):
    def ask(**headers):
        return server.http.post(path, json=ROUTES[path], headers={f"x-stoker-{k}": v for k, v in headers.items()})

    assert logged(server, ask)[1]["priority"] == ("completion" if path == "/infill" else "agent")
    assert logged(server, lambda: ask(priority="background"))[1]["priority"] == "background"
    response = ask(priority="urgent")
    assert (response.status_code, "x-stoker-priority" in response.text) == (400, True)


def test_a_higher_priority_preempts_streams_that_fill_the_engine(server):
    before = server.metric("preemptions_total")
    with server.open(**ENDLESS, n=2) as busy:
        read_until(busy, b"data: ")
        wait_until(lambda: server.metric("requests_running", priority="agent") == 2)
        server.complete("Hi", max_tokens=1, extra_headers={"x-stoker-priority": "interactive"})
        wait_until(lambda: server.metric("requests_running", priority="agent") == 2)
        assert server.post("/infill", **ROUTES["/infill"], cache_salt="new").status_code == 200
    assert server.metric("preemptions_total") == before + 2


def test_requests_beyond_the_queue_are_refused_before_any_stream_starts(server):
    with ExitStack() as stack:
        connections = [stack.enter_context(server.open(**ENDLESS)) for _ in range(10)]
        heads = [read_until(connection, b"\r\n\r\n") for connection in connections]
        assert sorted(head.split()[1] for head in heads) == [b"200"] * 4 + [b"429"] * 6
        for path, fields in ROUTES.items():
            response = server.post(path, **fields, stream=True, cache_salt="refused")
            assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        assert isinstance(server.post("/api/chat", **ROUTES["/api/chat"]).json()["error"], str)
        assert server.post(COMPLETIONS, prompt="a" * 70_000).status_code == 429  # Tokenizing would find it too long.
        assert server.post("/tokenize", content="a").is_success
        with pytest.raises(openai.RateLimitError) as refused:
            server.chat(user("Hi"))
        assert refused.value.code == "overloaded"
        with pytest.raises(anthropic.RateLimitError, match="rate_limit_error"):
            server.anthropic.messages.create(model="any", messages=user("Hi"), max_tokens=1)


def test_every_token_is_timed_once(server):
    names = ("first_token_seconds_count", "inter_token_seconds_count")
    wait_until(lambda: not server.metric("requests_running"))
    before = [server.metric(name) for name in names]
    server.complete("Hi", max_tokens=40, n=2, extra_body={"ignore_eos": True})
    assert [server.metric(name) - count for name, count in zip(names, before, strict=True)] == [1, 79]


def test_a_stalled_client_does_not_block_others(server):
    before = server.metric("computed_tokens_total")
    with server.open(**ENDLESS | {"max_tokens": 2000}, logprobs=20, n=2) as stopped:
        stopped.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        wait_until(lambda: server.metric("computed_tokens_total") >= before + 4000)
        assert server.complete("Hi", max_tokens=2, extra_body={"ignore_eos": True}).usage.completion_tokens == 2


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="only Linux has this")
def test_a_stalled_client_is_disconnected(monkeypatch):
    monkeypatch.setattr(daemon, "_STALLED_CLIENT_TIMEOUT_MS", 100)
    with ExitStack() as cleanup:
        listener = daemon._bind("127.0.0.1", 0, cleanup)
        listener.listen()
        with socket.create_connection(listener.getsockname()), listener.accept()[0] as served:
            served.settimeout(60)
            with pytest.raises(TimeoutError, match="Connection timed out"):
                served.sendall(bytes(64 << 20))


@pytest.mark.parametrize(
    ("path", "fields", "status", "name"),
    [
        (COMPLETIONS, {"stop": "x" * 4097}, 400, "stop"),
        (COMPLETIONS, {"stop": ["x"] * 257}, 400, "stop"),
        (COMPLETIONS, {"n": 1025}, 400, "n"),
        (COMPLETIONS, {"prompt": ["a"] * 1025}, 400, "prompt"),
        (COMPLETIONS, {"json_schema": json.loads('{"items":' * 129 + "{}" + "}" * 129)}, 400, "json_schema"),
        (COMPLETIONS, {"json_schema": '{"items":' * 500 + "{}" + "}" * 500}, 400, "json_schema"),
        ("/tokenize", {"prompt": "x" * (9 << 20)}, 413, "prompt"),
    ],
)
def test_limits_are_refused_by_name(server, path, fields, status, name):
    response = server.post(path, **{"prompt": "a"} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (status, name)


def test_the_key_covers_everything_but_health(server):
    with httpx.Client(base_url=server.url, trust_env=False) as anonymous:
        assert anonymous.get("/health").status_code == 200
        for path in (*ROUTES, "/metrics", "/v1/sessions", "/v1/models", "/health/../metrics", "/nowhere"):
            assert anonymous.post(path).status_code == anonymous.get(path).status_code == 401
        assert anonymous.post(MESSAGES).json()["error"]["type"] == "authentication_error"
        for headers, status in (
            ({"authorization": f"bearer {KEY}"}, 200),
            ({"authorization": "Bearer wrong", "x-api-key": KEY}, 200),
            ({"authorization": KEY}, 401),
            ({"x-api-key": KEY[:-1]}, 401),
            ({"x-api-key": b"\xff"}, 401),
        ):
            assert anonymous.get("/v1/models", headers=headers).status_code == status


def test_foreign_hosts_and_origins_are_refused(server):
    def status(**headers):
        body = json.dumps(ROUTES[COMPLETIONS])
        return server.http.post(COMPLETIONS, content=body, headers=headers | {"content-type": "text/plain"}).status_code

    assert {status(host=host) for host in ("other.test", "localhost.other.test", "127.0.0.1.other.test:80")} == {403}
    assert {status(host=host) for host in ("localhost:1", "[::1]:1", "box.lan:1")} == {200}
    assert {status(origin=one) for one in ("https://other.test", "null", f"{ORIGIN}.x", "http://localhost:1")} == {403}
    assert status(host="other.test", origin="http://other.test") == 403
    assert {status(origin=origin) for origin in (ORIGIN, server.url)} == {200}


def test_an_allowed_origin_passes_a_preflight_without_the_key(server):
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    with httpx.Client(base_url=server.url, trust_env=False) as browser:
        for origin, status, echoed in ((ORIGIN, 200, ORIGIN), ("https://other.test", 403, None)):
            response = browser.options(CHAT, headers=asked | {"origin": origin})
            assert (response.status_code, response.headers.get("access-control-allow-origin")) == (status, echoed)
        assert browser.post(CHAT, headers={"origin": ORIGIN}).headers["access-control-allow-origin"] == ORIGIN


def test_no_client_supplied_name_is_used_as_a_path(server, folder):
    (marker := folder / "marker").write_text("untouched")
    for response in (
        server.post(COMPLETIONS, prompt="a", model="../marker"),
        server.post(COMPLETIONS, prompt="a", session={"id": "../marker"}),
        server.post("/v1/responses", input="a", previous_response_id="../marker"),
        server.post("/api/show", model="../marker"),
        server.http.delete("/v1/sessions/..%2Fmarker"),
    ):
        assert response.status_code == 400
    assert server.post(COMPLETIONS, prompt=TEXT, max_tokens=1, cache_salt="../marker").status_code == 200
    assert (marker.read_text(), list(folder.rglob("marker"))) == ("untouched", [marker])


def test_it_listens_only_on_loopback_and_in_private_folders(server, folder):
    processes = [psutil.Process(server.process.pid), *server.engines]
    listeners = [one for process in processes for one in process.net_connections() if not one.raddr]
    assert [one.laddr.ip for one in listeners] == ["127.0.0.1"]
    sockets = {Path(one.laddr).parent for process in processes for one in process.net_connections("unix") if one.laddr}
    server.post("/v1/sessions")
    folders = [*sockets, folder / "new", *(path for path in (folder / "new").rglob("*") if path.is_dir())]
    assert sockets
    assert {stat.S_IMODE(path.stat().st_mode) for path in folders} == {0o700}


@pytest.mark.parametrize("key", [None, KEY])
def test_being_exposed_without_a_key_is_a_warning(key, monkeypatch, caplog, tmp_path):
    monkeypatch.setattr(daemon, "_bind", lambda *_: socket.socket())  # unbound, it names every interface
    with pytest.raises(stoker.ModelError):
        daemon.serve(ServeArgs([str(tmp_path / "missing.gguf")], EngineOptions()), "0.0.0.0", 0, api_key=key)
    assert ("without --api-key" in caplog.text) == (key is None)


@pytest.mark.parametrize("origin", ["*", "http://localhost:*"])
def test_downloads_for_every_web_page_are_a_warning(origin, caplog, tmp_path):
    args = ServeArgs([str(tmp_path / "missing.gguf")], EngineOptions())
    with pytest.raises(stoker.ModelError):
        daemon.serve(args, "127.0.0.1", 0, allowed_origins=[origin], allow_downloads=True)
    assert ("any web page can" in caplog.text) == (origin == "*")


def test_a_logged_traceback_does_not_quote_the_exception():
    program = "import logging, stoker.logs as logs, sys; logs.start_logging(20)\ntry: {}[sys.argv[1]]\n"
    program += "except KeyError: logging.exception('failed')"
    log = subprocess.run([sys.executable, "-c", program, "Zebra"], capture_output=True, text=True).stderr
    assert ("KeyError" in log, "Zebra" in log) == (True, False)


def test_nothing_is_unpickled():
    unsafe = re.compile(r"\b(pickle|marshal|shelve|recv_pyobj|send_pyobj|torch\.load|allow_pickle)\b")
    assert [file for file in Path(stoker.__file__).parent.rglob("*.py") if unsafe.search(file.read_text())] == []


def test_a_request_is_logged_once_and_counted_in_the_metrics(server):
    names = [("first_token_seconds_count", {}), ("tokens_total", {"kind": "completion"})]
    names += [("requests_total", {"route": COMPLETIONS, "status": "200"}), ("engine_requests_total", {})]
    before = [server.metric(name, **labels) for name, labels in names]
    _, line = logged(server, lambda: server.post(COMPLETIONS, prompt=[5, 6], max_tokens=3, ignore_eos=True))
    assert line.items() >= {"route": COMPLETIONS, "status": 200, "prompt_tokens": 2, "completion_tokens": 3}.items()
    assert [server.metric(name, **labels) - was for (name, labels), was in zip(names, before, strict=True)] == [
        1,
        3,
        1,
        1,
    ]


def test_a_refusal_before_any_route_is_logged_with_its_code(server):
    for headers, code in [({"host": "other.test"}, "forbidden"), ({}, "unknown_route")]:
        _, line = logged(server, lambda headers=headers: server.http.get("/nowhere", headers=headers))
        assert line["error"] == code


def test_logs_hold_nothing_that_a_client_wrote(server):
    server.post(CHAT, messages=user("Zebra"), model="Zebra", cache_salt="Zebra", max_tokens=1, **{"A Zebra": 1})
    server.post(COMPLETIONS, prompt="a", regex="(Zebra")
    server.post(COMPLETIONS, prompt="a", temperature="Zebra")
    server.http.get("/Zebra?Zebra")
    _, line = logged(server, lambda: server.http.get("/v1/sessions/Zebra"))
    assert (line["route"], line["error"]) == ("/v1/sessions/{id}", "not_found")
    assert "Zebra" not in server.log
    assert KEY not in server.log
