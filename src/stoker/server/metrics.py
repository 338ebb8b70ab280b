"""Prometheus metrics. The engines are asked for theirs only when someone scrapes, so an idle server stays idle."""

from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import asdict
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from stoker.server.models.catalog import Catalog

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)

# By the figure's name in EngineState: the metric's kind, name, meaning, and the label of a figure that is a map.
_ENGINE_FIGURES: dict[str, tuple[Any, str, str, str | None]] = {
    "running": (GaugeMetricFamily, "requests_running", "Choices that hold KV memory", "priority"),
    "waiting": (GaugeMetricFamily, "requests_waiting", "Choices in the queue", "priority"),
    "kv_active_pages": (GaugeMetricFamily, "kv_active_pages", "Pages that running choices need", None),
    "kv_cached_pages": (GaugeMetricFamily, "kv_cached_pages", "Pages in the prefix cache", None),
    "kv_total_pages": (GaugeMetricFamily, "kv_capacity_pages", "Pages that KV memory holds", None),
    "disk_cache_bytes": (GaugeMetricFamily, "disk_cache_bytes", "Size of the disk cache", None),
    "hit_tokens": (CounterMetricFamily, "cache_hit_tokens", "Prompt tokens found in a cache", "tier"),
    "computed_tokens": (CounterMetricFamily, "computed_tokens", "Tokens run through the model", None),
    "drafted_tokens": (CounterMetricFamily, "drafted_tokens", "Tokens guessed ahead", None),
    "accepted_tokens": (CounterMetricFamily, "accepted_tokens", "Guessed tokens that were right", None),
    "preemptions": (CounterMetricFamily, "preemptions", "Times that a running choice was paused", None),
    "first_tokens": (CounterMetricFamily, "engine_first_tokens", "Choices that have had a first token", None),
    "first_token_seconds": (CounterMetricFamily, "engine_first_token_seconds", "Their time until then", None),
    "finished_requests": (CounterMetricFamily, "engine_requests", "Choices that the engine has finished", None),
    "request_seconds": (CounterMetricFamily, "engine_request_seconds", "Their time until then", None),
    "restarts": (CounterMetricFamily, "engine_restarts", "Times that the engine was started again", None),
    "up": (GaugeMetricFamily, "engine_up", "1 if the model takes requests", None),
}


class Metrics:
    def __init__(self, catalog: Catalog) -> None:
        self._registry = registry = CollectorRegistry()
        ours: dict[str, Any] = {"namespace": "stoker", "registry": registry}
        timed: dict[str, Any] = ours | {"labelnames": ["model", "priority"], "buckets": _SECONDS}
        self.requests = Counter("requests", "HTTP requests that have ended", ["route", "status"], **ours)
        self.tokens = Counter("tokens", "Tokens of requests that have ended", ["model", "kind"], **ours)
        self.first_token = Histogram("first_token_seconds", "From a request's arrival to its first token", **timed)
        self.inter_token = Histogram("inter_token_seconds", "Between a reply's tokens", **timed)
        ProcessCollector(registry=registry)
        registry.register(_Engines(catalog))

    def render(self) -> bytes:
        """Waits for each engine to end its step."""
        return generate_latest(self._registry)


class _Engines(Collector):
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def collect(self) -> Iterator[Metric]:
        figures: dict[str, dict[str, Any]] = {}
        for model, pipeline in self._catalog.pipelines.items():
            engine = pipeline.engine
            figures[model] = asdict(engine.state()) | {"restarts": engine.restarts, "up": engine.alive}
        for key, (kind, name, meaning, label) in _ENGINE_FIGURES.items():
            family = kind(f"stoker_{name}", meaning, labels=["model", label] if label else ["model"])
            for model, values in figures.items():
                if isinstance(values[key], Mapping):
                    for part, value in values[key].items():
                        family.add_metric([model, part], value)
                else:
                    family.add_metric([model], values[key])
            yield family
