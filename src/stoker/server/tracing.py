"""Exports a trace of each request. It needs the extra `otel`, so `stoker.server.otel` decides whether to import it."""

import threading
import time
from collections.abc import Iterator
from http import HTTPMethod
from typing import Any

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.generation.frames import Frame
from stoker.server.telemetry import POLLED_ROUTES, RequestContext

_FLUSH_TIMEOUT = 2

# Maps each field of the access log to its attribute. The log's `cause` is left out, since it may name local files.
_ATTRIBUTES = {
    "route": "http.route",
    "status": "http.response.status_code",
    "error": "error.type",
    "model": "gen_ai.response.model",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
    "priority": "stoker.priority",
    "key": "stoker.key",
}
# The first of these words that is in a route gives its operation.
_OPERATIONS = {
    "embed": "embeddings",
    "rank": "rerank",
    "chat": "chat",
    "messages": "chat",
    "responses": "chat",
    "audio": "transcription",
}


class Tracing:
    """The SDK reads the `OTEL_*` variables, and exports on a thread of its own."""

    def __init__(self) -> None:
        resource = Resource.create()
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "stoker"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("stoker")

    def close(self) -> None:
        """Sends the remaining spans. The SDK alone would wait up to 30 s for a collector that does not answer."""
        flush = threading.Thread(target=self._provider.shutdown, name="stoker-traces", daemon=True)
        flush.start()
        flush.join(_FLUSH_TIMEOUT)

    def wrap(self, app: ASGIApp) -> ASGIApp:
        """`app` must include the access log, whose record of a request becomes its spans."""

        async def middleware(scope: Scope, receive: Receive, send: Send) -> None:
            arrived = time.time_ns()
            try:
                await app(scope, receive, send)
            finally:
                if scope["context"].fields["route"] not in POLLED_ROUTES:
                    self._record(scope, arrived, time.time_ns())

        return middleware

    def _record(self, scope: Scope, arrived: int, ended: int) -> None:
        request: RequestContext = scope["context"]
        # `tracestate` and `baggage` are client text, which the SDK would export or quote in a warning.
        carrier = {"traceparent": Headers(scope=scope).get("traceparent", "")}
        parent = TraceContextTextMapPropagator().extract(carrier, Context())
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "_OTHER"
        attributes = _attributes(request) | {"http.request.method": method, "url.scheme": scope["scheme"]}
        name = f"{method} {attributes.get('http.route', '')}".rstrip()
        span = self._tracer.start_span(name, parent, SpanKind.SERVER, attributes, start_time=arrived)
        if request.failed:
            span.set_status(StatusCode.ERROR)
        inside = set_span_in_context(span, parent)
        for phase, start, end in _phases(request.frame):
            child = self._tracer.start_span(phase, inside, start_time=round(start * 1e9))
            child.end(round(end * 1e9) if end else ended)
        span.end(ended)


def _attributes(request: RequestContext) -> dict[str, Any]:
    fields = request.fields
    attributes = {attribute: fields[name] for name, attribute in _ATTRIBUTES.items() if fields.get(name, "-") != "-"}
    if request.frame:
        operations = (operation for word, operation in _OPERATIONS.items() if word in fields["route"])
        attributes["gen_ai.operation.name"] = next(operations, "text_completion")
        attributes["gen_ai.provider.name"] = "stoker"
        attributes["gen_ai.request.model"] = fields["model"]  # The name that the client wrote is request text.
    if request.finish_reasons:
        attributes["gen_ai.response.finish_reasons"] = [reason for _, reason in sorted(request.finish_reasons.items())]
    return attributes


def _phases(frame: Frame | None) -> Iterator[tuple[str, float, float | None]]:
    """Yields each phase's name, start and end. A phase without an end lasted until the request ended."""
    if frame is None or frame.timing is None or (frame.fim and frame.fim.cached):
        return
    timing = frame.timing
    prefill_end = timing.first_token or timing.finished
    if frame.fim and frame.fim.expired:
        yield "queue", timing.submitted, timing.finished
    elif timing.scheduled is None:
        yield "queue_and_prefill", timing.submitted, prefill_end
    else:
        yield "queue", timing.submitted, timing.scheduled
        yield "prefill", timing.scheduled, prefill_end
    if timing.first_token:
        yield "decode", timing.first_token, timing.finished
