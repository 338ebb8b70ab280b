"""Accepts engines on one thread, and receives from each engine on a thread of its own."""

import logging
import os
import threading
import time
from collections.abc import Callable

from stoker.engine_client.recovery import RequestTracker
from stoker.engine_client.registry import THREAD_PREFIX, EngineHandle, EngineRegistry
from stoker.protocol.engine import EngineState
from stoker.wire.frontend_link import EngineConnection, HandshakeSocket

log = logging.getLogger(__name__)

_REGISTRATION_TIMEOUT = 600  # Some engines load their model in the middle of the handshake.
_Callback = Callable[[EngineHandle], None]


class EngineListener:
    """An engine's receiving thread calls `on_join` first and `on_leave` last. The owner must then call `release`."""

    def __init__(
        self, address: str, tracker: RequestTracker, registry: EngineRegistry, on_join: _Callback, on_leave: _Callback
    ) -> None:
        self._handshake = HandshakeSocket(address)
        self.address = self._handshake.address
        self._tracker = tracker
        self._registry = registry
        self._on_join = on_join
        self._on_leave = on_leave
        self._closing = False
        self._wakeup_reader, self._wakeup_writer = os.pipe()
        self._receivers: dict[EngineConnection, threading.Thread] = {}
        self._newest: dict[int, EngineConnection] = {}  # by rank
        self._acceptor = threading.Thread(target=self._accept, name=f"{THREAD_PREFIX}-accept", daemon=True)
        self._acceptor.start()

    def release(self, connection: EngineConnection) -> None:
        connection.close()
        del self._receivers[connection]

    def close(self) -> None:
        """No thread may be sending."""
        self._closing = True
        os.write(self._wakeup_writer, b"!")
        self._acceptor.join()
        for connection, thread in self._receivers.copy().items():
            thread.join()
            connection.close()
        self._handshake.close()
        os.close(self._wakeup_reader)
        os.close(self._wakeup_writer)

    def _accept(self) -> None:
        while connection := self._handshake.accept(self._wakeup_reader):
            name = f"{THREAD_PREFIX}-receive"
            thread = threading.Thread(target=self._register, args=(connection,), name=name, daemon=True)
            self._newest[connection.rank] = connection
            self._receivers[connection] = thread
            thread.start()

    def _register(self, connection: EngineConnection) -> None:
        deadline = time.monotonic() + _REGISTRATION_TIMEOUT

        def check() -> None:
            if self._closing or self._newest[connection.rank] is not connection or time.monotonic() > deadline:
                raise TimeoutError

        try:
            engine = EngineHandle(connection, connection.read_spec(check))
        except (TimeoutError, ValueError, RecursionError) as error:
            if not isinstance(error, TimeoutError):
                log.error("Refused engine %d: its registration does not decode: %s", connection.rank, error)
            self.release(connection)
            return
        self._on_join(engine)
        try:
            self._receive(engine)
        finally:
            self._on_leave(engine)

    def _receive(self, engine: EngineHandle) -> None:
        while not self._closing and (payload := engine.connection.receive_frame(self._wakeup_reader)) is not None:
            engine.watchdog.silent_checks = 0
            message = engine.connection.decode(payload)
            if isinstance(message, EngineState):
                self._registry.on_state(engine, message)
                continue
            for output in message:
                if output.finish_reason:
                    engine.prefill_rids.discard(output.rid)
                self._tracker.deliver(output, engine)
