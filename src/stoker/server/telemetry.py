"""Prometheus metrics and the access log. Client text is never logged."""

import logging
import time
from collections.abc import Iterator
from typing import Any

from msgspec.structs import asdict
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stoker.api.replies import error_code
from stoker.errors import RequestError, StokerError
from stoker.generation.frames import FinishReason, Frame
from stoker.generation.request.types import resolve_priority
from stoker.logs import describe_error
from stoker.protocol.request import Priority
from stoker.request_warnings import RequestWarning, log_once
from stoker.server.models.catalog import Catalog
from stoker.tasks.turns.store import open_store

log = logging.getLogger(__name__)

_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)
_CLIENT_DISCONNECTED = 499  # As in nginx.
# The web page loads dozens of files and polls the models, which would push everything else off the terminal.
_PAGE_ROUTES = ("/web/{name}", "/v1/models")
POLLED_ROUTES = ("/health", "/metrics")

# Maps each EngineState field to its metric's name and help text.
_GAUGES = {
    "running": ("requests_running", "Choices that hold KV memory"),
    "waiting": ("requests_waiting", "Choices in the queue"),
    "kv_active_pages": ("kv_active_pages", "KV blocks of running choices"),
    "kv_cached_pages": ("kv_cached_pages", "KV blocks in the prefix cache"),
    "kv_total_pages": ("kv_capacity_pages", "KV blocks in total"),
    "disk_cache_bytes": ("disk_cache_bytes", "Size of the disk cache"),
    "up": ("engine_up", "1 if an engine can serve the model now"),
}
_COUNTERS = {
    "hit_tokens": ("cache_hit_tokens", "Prompt tokens found in a cache"),
    "computed_tokens": ("computed_tokens", "Tokens run through the model"),
    "drafted_tokens": ("drafted_tokens", "Draft tokens proposed"),
    "accepted_tokens": ("accepted_tokens", "Draft tokens accepted"),
    "preemptions": ("preemptions", "Preemptions of running choices"),
    "first_tokens": ("engine_first_tokens", "Choices that have had a first token"),
    "first_token_seconds": ("engine_first_token_seconds", "Total time to first token"),
    "finished_requests": ("engine_requests", "Choices that the engine has finished"),
    "request_seconds": ("engine_request_seconds", "Total time of finished choices"),
    "restarts": ("engine_restarts", "Engine restarts"),
}
_KEY_LABELS = {"running": "priority", "waiting": "priority", "hit_tokens": "tier"}  # These fields are dicts.


class Metrics(Collector):
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.registry = CollectorRegistry()
        common: dict[str, Any] = {"namespace": "stoker", "registry": self.registry}
        timed: dict[str, Any] = common | {"labelnames": ["model", "priority"], "buckets": _BUCKETS}
        self.requests = Counter("requests", "HTTP requests that have ended", ["route", "status"], **common)
        self.tokens = Counter("tokens", "Tokens of requests that have ended", ["model", "kind"], **common)
        self.first_token = Histogram("first_token_seconds", "Time to first token, from a request's arrival", **timed)
        self.inter_token = Histogram("inter_token_seconds", "Time between a reply's tokens", **timed)
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        """Waits for each engine's current step. Only a scrape calls it, so an idle server stays idle."""
        states: dict[str, dict[str, Any]] = {}
        for model, pipeline in self._catalog.pipelines.items():
            engine = pipeline.engine
            states[model] = asdict(engine.state()) | {"restarts": engine.restarts, "up": engine.alive}
        for key, (name, help_text) in (_GAUGES | _COUNTERS).items():
            kind = GaugeMetricFamily if key in _GAUGES else CounterMetricFamily
            label = _KEY_LABELS.get(key)
            family = kind(f"stoker_{name}", help_text, labels=["model", label] if label else ["model"])
            for model, values in states.items():
                if label:
                    for part, value in values[key].items():
                        family.add_metric([model, part], value)
                else:
                    family.add_metric([model], values[key])
            yield family
        help_text = "Sessions, stored responses and saved replies that retention has deleted"
        evictions = CounterMetricFamily("stoker_store_evictions", help_text, labels=["kind", "reason"])
        for labels, count in open_store().evictions().items():
            evictions.add_metric(labels, count)
        yield evictions


class RequestContext:
    """Collects one request's log fields and metrics. Endpoints find it in `scope["context"]`."""

    def __init__(self, metrics: Metrics) -> None:
        self.status = _CLIENT_DISCONNECTED
        self.response_sent = False
        self.priority: Priority | None = None
        self.key: str | None = None  # The name of the request's API key.
        self.error_code: str | None = None
        self.warnings: list[RequestWarning] = []
        self.frame: Frame | None = None  # The newest.
        self.finish_reasons: dict[int, FinishReason] = {}  # By choice.
        self.fields: dict[str, Any] = {}  # The log line's fields, which are complete once the request has ended.
        self._cause: str | None = None
        self._metrics = metrics
        self._arrived = self._last_token = time.perf_counter()

    @property
    def head_sent(self) -> bool:
        return self.status != _CLIENT_DISCONNECTED

    @property
    def failed(self) -> bool:
        """True if the server is at fault. A stream that ends with an error event has the status 200."""
        return self.status >= 500 or (self.status == 200 and self._cause is not None)

    def fail(self, failure: Exception) -> None:
        """Records the error's code and, unless the request itself is at fault, its cause."""
        self.error_code = error_code(failure) if isinstance(failure, StokerError) else "internal_error"
        self._cause = None if isinstance(failure, RequestError) else describe_error(failure)

    def observe(self, model: str, frame: Frame) -> None:
        before = self.frame.usage.completion_tokens if self.frame else 0
        if self.frame is None:
            self.fields = {"model": model, "priority": resolve_priority(self.priority, infill=frame.fim is not None)}
            self._first_token = self._metrics.first_token.labels(**self.fields)
            self._inter_token = self._metrics.inter_token.labels(**self.fields)
        self.frame, self.warnings = frame, frame.warnings
        for delta in frame.choices:
            if delta.finish_reason:
                self.finish_reasons[delta.index] = delta.finish_reason
        new = frame.usage.completion_tokens - before
        if new > 0:
            now = time.perf_counter()
            (self._inter_token if before else self._first_token).observe(now - self._last_token)
            for _ in range(new - 1):
                self._inter_token.observe(0)
            if not before:
                self.fields["first_token_ms"] = round(1000 * (now - self._arrived))
            self._last_token = now

    def end(self, method: str, route: str) -> None:
        self._metrics.requests.labels(route, self.status).inc()
        key = {} if self.key is None else {"key": self.key}
        self.fields = fields = {"method": method, "route": route, "status": self.status, **key, **self.fields}
        if self.frame:
            for kind in ("prompt", "cached", "completion"):
                fields[f"{kind}_tokens"] = count = getattr(self.frame.usage, f"{kind}_tokens")
                self._metrics.tokens.labels(fields["model"], kind).inc(count)
        if self.warnings and self.status == 200:
            fields["warnings"] = ",".join(dict.fromkeys(warning.code for warning in self.warnings))
            for warning in self.warnings:
                log_once(warning)
        if code := self.error_code or (None if self.response_sent else "client_left"):
            fields["error"] = code
        if self._cause:
            fields["cause"] = self._cause
        fields["ms"] = round(1000 * (time.perf_counter() - self._arrived))
        is_routine = route in POLLED_ROUTES or (route in _PAGE_ROUTES and self.status in (200, 304))
        level = logging.DEBUG if is_routine else logging.INFO
        log.log(logging.ERROR if self.failed and self._cause else level, "request", extra={"fields": fields})


def with_access_log(app: ASGIApp, metrics: Metrics) -> ASGIApp:
    async def middleware(scope: Scope, receive: Receive, send: Send) -> None:
        scope["context"] = context = RequestContext(metrics)

        async def send_and_record(message: Message) -> None:
            if message["type"] == "http.response.start":
                context.status = message["status"]
            elif not message.get("more_body"):
                context.response_sent = True
            await send(message)

        try:
            await app(scope, receive, send_and_record)
        except Exception as failure:
            context.fail(failure)
            raise
        finally:
            # Log the route's pattern, because the path itself is client text.
            context.end(scope["method"], getattr(scope.get("route"), "path_format", "-"))

    return middleware
