"""Traces, as a collector on loopback receives them."""

import asyncio
import logging
import socket
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from starlette.datastructures import Headers

from stoker.server.otel import tracing_from_environment
from stoker.server.telemetry import Metrics, with_access_log
from tests.cli.commands import error_line, run_here
from tests.extras import need
from tests.servers import CHAT, COMPLETIONS, ENDLESS, read_until, serving, user, wait_until

ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"
PARENT = "b7ad6b7169203331"
PROCESSOR = "def fail(logits, prompt, output, params):\n    raise KeyError(params['word'])\n"


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Export)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bodies, self.spans = [], []

    def trace(self, number):
        """Returns the request's span, and its children by name in the order of their start."""

        def spans():
            return [span for span in self.spans if span.trace == number]

        (root,) = wait_until(lambda: [span for span in spans() if span.parent == PARENT])  # It is exported last.
        children = sorted((span for span in spans() if span.parent == root.id), key=lambda span: span.start)
        return root, {span.name: span for span in children}


class Export(BaseHTTPRequestHandler):
    def do_POST(self):
        from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

        self.server.bodies.append(body := self.rfile.read(int(self.headers["content-length"])))
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.server.spans += [
                SimpleNamespace(
                    name=span.name,
                    trace=int.from_bytes(span.trace_id),
                    id=span.span_id.hex(),
                    parent=span.parent_span_id.hex(),
                    start=span.start_time_unix_nano,
                    end=span.end_time_unix_nano,
                    failed=span.status.code == span.status.STATUS_CODE_ERROR,
                    attributes=decoded(span.attributes),
                    service=decoded(resource.resource.attributes)["service.name"],
                    sent_with=(self.path, self.headers["x-team"]),
                )
                for scope in resource.scope_spans
                for span in scope.spans
            ]
        self.send_response(200)
        self.end_headers()


def decoded(attributes):
    def value(one):
        kind = one.WhichOneof("value")
        return list(map(value, one.array_value.values)) if kind == "array_value" else getattr(one, kind)

    return {attribute.key: value(attribute.value) for attribute in attributes}


@contextmanager
def traced(folder, model, url, *flags, **variables):
    need("opentelemetry", "otel")
    environment = {ENDPOINT: url, "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1", **variables}
    with serving(folder, model, "--threads", 1, "--speculate", "off", *flags, environment=environment) as server:
        yield server


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        yield collector
        collector.shutdown()


@pytest.fixture(scope="module")
def server(collector, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("traced")
    (folder / "chat.jinja").write_text("{{ messages[-1].content }}")
    (folder / "processor.py").write_text(PROCESSOR)
    flags = ["--max-running", 1, "--chat-template", folder / "chat.jinja"]
    flags += ["--logit-processors", f"fail={folder}/processor.py:fail"]
    variables = {"OTEL_BSP_SCHEDULE_DELAY": 20, "OTEL_EXPORTER_OTLP_HEADERS": "x-team=owls"}
    with traced(folder, tiny, collector.url, *flags, **variables) as server:
        yield server


def in_trace(number, sampled=True):
    return {"traceparent": f"00-{number:032x}-{PARENT}-{sampled:02d}"}


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_a_request_has_a_span_for_each_phase_within_the_callers_trace(server, collector, stream):
    fields = {"messages": user("Hi"), "max_tokens": 5, "ignore_eos": True, "n": 2, "stream": stream}
    server.http.post(CHAT, json=fields, headers=in_trace(1 + stream))
    root, phases = collector.trace(1 + stream)
    assert (root.name, root.service, root.failed) == (f"POST {CHAT}", "stoker", False)
    assert root.sent_with == ("/v1/traces", "owls")
    wanted = {"http.route": CHAT, "http.response.status_code": 200, "stoker.priority": "agent"}
    wanted |= {"gen_ai.operation.name": "chat", "gen_ai.response.model": "tiny", "gen_ai.usage.output_tokens": 10}
    wanted |= {"gen_ai.response.finish_reasons": ["length", "length"], "gen_ai.usage.cache_read.input_tokens": 0}
    assert wanted.items() <= root.attributes.items()
    assert list(phases) == ["queue", "prefill", "decode"]
    queue, prefill, decode = phases.values()
    assert root.start < queue.start <= queue.end == prefill.start < prefill.end == decode.start < decode.end < root.end


@pytest.mark.slow
def test_waiting_behind_another_request_counts_as_queue_and_not_as_prefill(server, collector):
    fields = {"prompt": "b", "max_tokens": 1, "stream": True}
    with server.http.stream("POST", COMPLETIONS, json=ENDLESS, headers=in_trace(3)) as busy:
        lines = busy.iter_lines()
        next(lines)
        with server.http.stream("POST", COMPLETIONS, json=fields, headers=in_trace(4)) as queued:
            computed = server.metric("computed_tokens_total")
            wait_until(lambda: server.metric("computed_tokens_total") > computed + 200)
            released = time.time_ns()
            busy.close()
            queued.read()
    _, phases = collector.trace(4)
    assert phases["queue"].start < released < phases["queue"].end
    left, phases = collector.trace(3)
    assert (left.attributes["error.type"], left.failed) == ("client_left", False)
    assert (list(phases), phases["decode"].end) == (["queue_and_prefill", "decode"], left.end)


@pytest.mark.slow
def test_only_sampled_requests_are_traced_and_polling_is_not(server, collector):
    server.http.get("/health", headers=in_trace(5))
    server.http.get("/v1/models", headers=in_trace(6, sampled=False))
    server.http.get("/v1/sessions", headers={"traceparent": "malformed"})
    (span,) = wait_until(lambda: [span for span in collector.spans if span.name == "GET /v1/sessions"])
    assert span.parent == ""
    assert not {5, 6} & {span.trace for span in collector.spans}


@pytest.mark.slow
def test_spans_hold_nothing_that_a_client_wrote(server, collector):
    headers = {"tracestate": "zebra=Zebra,Zebra", "baggage": "Zebra", "user-agent": "Zebra"}
    failing = {"custom_logit_processor": "fail", "custom_params": {"word": "Zebra"}}
    for number, (fields, code, failed) in enumerate(
        [({}, None, False), ({"temperature": "Zebra"}, "invalid_value", False), (failing, "engine_error", True)], 10
    ):
        body = {"messages": user("Zebra"), "model": "Zebra", "cache_salt": "Zebra", "max_tokens": 1} | fields
        server.http.post(f"{CHAT}?Zebra", json=body, headers=headers | in_trace(number))
        root, _ = collector.trace(number)
        assert (root.attributes.get("error.type"), root.failed) == (code, failed)
    server.http.get("/Zebra", headers=in_trace(13))
    assert collector.trace(13)[0].name == "GET"
    assert b"Zebra" not in b"".join(collector.bodies)
    assert "Zebra" not in server.log


@pytest.mark.slow
def test_the_last_spans_are_sent_at_shutdown(collector, tiny, tmp_path):
    variables = {"OTEL_BSP_SCHEDULE_DELAY": 600_000, "OTEL_SERVICE_NAME": "owls"}
    with traced(tmp_path, tiny, collector.url, **variables) as server:
        server.http.get("/v1/models", headers=in_trace(20))
    assert collector.trace(20)[0].service == "owls"


@pytest.mark.slow
def test_a_collector_that_never_answers_holds_up_neither_requests_nor_shutdown(tiny, tmp_path):
    variables = {"OTEL_BSP_SCHEDULE_DELAY": 1, "OTEL_EXPORTER_OTLP_TIMEOUT": 600}
    with socket.create_server(("127.0.0.1", 0)) as stuck:
        stuck.settimeout(60)
        with traced(tmp_path, tiny, f"http://127.0.0.1:{stuck.getsockname()[1]}", **variables) as server:
            server.complete("a", max_tokens=1)
            with stuck.accept()[0] as export:
                read_until(export, b"/v1/traces")
                assert server.complete("a", max_tokens=1).usage.completion_tokens == 1
                server.process.terminate()
                assert server.process.wait(25) == 0


@pytest.mark.slow
def test_the_keys_name_is_in_the_span_and_the_log(collector, monkeypatch, caplog):
    need("opentelemetry", "otel")
    monkeypatch.setenv(ENDPOINT, collector.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    caplog.set_level(logging.INFO, "stoker")

    async def app(scope, _receive, _send):
        scope["context"].key = "alice"

    scope = {"method": "GET", "scheme": "http", "headers": Headers(in_trace(30)).raw}
    with tracing_from_environment() as with_tracing:
        asyncio.run(with_tracing(with_access_log(app, Metrics(SimpleNamespace(pipelines={}))))(scope, None, None))
    assert collector.trace(30)[0].attributes["stoker.key"] == caplog.records[0].fields["key"] == "alice"


@pytest.fixture
def without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "stoker.server.tracing", None)


@pytest.mark.parametrize(
    "variables",
    [{}, {ENDPOINT: ""}, {ENDPOINT: "x", "OTEL_SDK_DISABLED": "TRUE"}, {ENDPOINT: "x", "OTEL_TRACES_EXPORTER": "none"}],
)
def test_nothing_is_imported_unless_traces_are_asked_for(without_the_extra, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with tracing_from_environment() as with_tracing:
        assert with_tracing(app := object()) is app


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://127.0.0.1:0/v1/traces", "traces need the otel extra"),
        (ENDPOINT, "127.0.0.1:0", "starts with http"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc", "only http/protobuf"),
        ("OTEL_TRACES_EXPORTER", "zipkin", "choose from otlp, none"),
    ],
)
def test_a_variable_that_cannot_be_met_stops_the_start(without_the_extra, monkeypatch, variable, value, message):
    monkeypatch.setenv(ENDPOINT, "http://127.0.0.1:0")
    monkeypatch.setenv(variable, value)
    line = error_line(run_here("serve", "./missing.gguf", "--port", 0))
    assert line.startswith(f"stoker: {variable} ")
    assert message in line
