"""Sends a long list of choices to the engine in parts, since each step takes time for every sequence that waits."""

import threading
from collections import deque
from collections.abc import Sequence

from stoker.engine_client.supervisor import Supervisor
from stoker.errors import EngineError, StokerError
from stoker.generation.output.generation import Generation
from stoker.protocol.output import EngineOutput, aborted
from stoker.protocol.request import GenerationRequest

PART = 512  # choices; the next part is sent when fewer are in flight


class Feeder:
    """Passes outputs on to the generation, and sends the next part as choices finish."""

    def __init__(self, engine: Supervisor, requests: Sequence[GenerationRequest], generation: Generation) -> None:
        self._engine = engine
        self._generation = generation
        self._parts = deque(requests[start : start + PART] for start in range(0, len(requests), PART))
        self._in_flight = 0
        self._lock = threading.Lock()  # Each part's outputs come through a queue of their own.

    def start(self) -> None:
        with self._lock:
            self._generation.accept_after(request.rid for request in self._parts[0])
            self._send_part()

    def on_output(self, output: EngineOutput) -> None:
        with self._lock:
            self._generation.on_output(output)
            if output.finish_reason:
                self._in_flight -= 1
                self._feed()

    def fail(self, error: EngineError) -> None:
        with self._lock:
            self._generation.fail(error)

    def _feed(self) -> None:
        generation = self._generation
        if self._parts and self._in_flight < PART and not generation.cancelled:
            try:
                rids = self._send_part()
            except StokerError as error:
                if not (isinstance(error, EngineError) and error.code == "overloaded" and self._in_flight):
                    generation.fail(error.with_traceback(None))
            else:
                if generation.cancelled:  # The cancellation came before the engine knew of this part.
                    self._engine.abort(rids)
        while generation.cancelled and self._parts:
            for request in self._parts.popleft():
                generation.on_output(aborted(request.rid, "cancelled"))

    def _send_part(self) -> list[str]:
        part = self._parts[0]
        part[-1].more_choices = False
        self._engine.submit(part, self)
        self._parts.popleft()
        self._in_flight += len(part)
        return [request.rid for request in part]
