"""What is noted of each request: one line in the log, and its share of the metrics. Nothing a client wrote is."""

import logging
import time
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stoker.generation.frames import Frame
from stoker.generation.request.types import resolve_priority
from stoker.protocol.request import Priority
from stoker.server.metrics import Metrics

log = logging.getLogger(__name__)

_CLIENT_LEFT = 499  # nginx's status for a request that got no answer
_POLLED = ("/health", "/metrics")


class Visit:
    """An endpoint finds it in `scope["visit"]`, and adds what only it knows."""

    def __init__(self, metrics: Metrics) -> None:
        self.status = _CLIENT_LEFT
        self.answered = False
        self.priority: Priority | None = None
        self.error_code: str | None = None
        self._metrics = metrics
        self._arrived = self._last_token = time.perf_counter()
        self._facts: dict[str, Any] = {}
        self._frame: Frame | None = None

    def observe(self, model: str, frame: Frame) -> None:
        before, self._frame = self._frame.usage.completion_tokens if self._frame else None, frame
        if before is None:
            self._facts = {"model": model, "priority": resolve_priority(self.priority, infill=frame.fim is not None)}
            self._first_token = self._metrics.first_token.labels(**self._facts)
            self._inter_token = self._metrics.inter_token.labels(**self._facts)
        if (new := frame.usage.completion_tokens - (before or 0)) > 0:
            now = time.perf_counter()
            (self._inter_token if before else self._first_token).observe(now - self._last_token)
            for _ in range(new - 1):
                self._inter_token.observe(0)
            if not before:
                self._facts["first_token_ms"] = round(1000 * (now - self._arrived))
            self._last_token = now

    def end(self, method: str, route: str) -> None:
        self._metrics.requests.labels(route, self.status).inc()
        facts = {"method": method, "route": route, "status": self.status, **self._facts}
        if self._frame:
            for kind in ("prompt", "cached", "completion"):
                facts[f"{kind}_tokens"] = count = getattr(self._frame.usage, f"{kind}_tokens")
                self._metrics.tokens.labels(facts["model"], kind).inc(count)
        if code := self.error_code or (None if self.answered else "client_left"):
            facts["error"] = code
        facts["ms"] = round(1000 * (time.perf_counter() - self._arrived))
        log.log(logging.DEBUG if route in _POLLED else logging.INFO, "request", extra={"fields": facts})


class NoteVisits:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["visit"] = visit = Visit(self._metrics)

        async def noting(message: Message) -> None:
            if message["type"] == "http.response.start":
                visit.status = message["status"]
            elif not message.get("more_body"):
                visit.answered = True
            await send(message)

        try:
            await self._app(scope, receive, noting)
        finally:
            # The route's pattern, since the path itself is the client's text.
            visit.end(scope["method"], getattr(scope.get("route"), "path_format", "-"))
