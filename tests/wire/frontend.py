"""A fake frontend for an engine in this process. It encodes and decodes every message."""

import concurrent.futures

from stoker.engine.loop import EngineLoop
from stoker.wire import OutputBatch, decode_input, decode_output, encode_input, encode_output, to_rows
from stoker.wire.engine_adapter import EngineAdapter
from stoker.wire.requests import to_message
from tests.engine.driving import request


def message(*arguments, **fields):
    return to_message(request(*arguments, **fields))


class Frontend:
    def __init__(self, engine):
        self.engine = engine
        self.received = []
        self._adapter = EngineAdapter(lambda sent: self.received.append(decode_output(encode_output(sent))))
        self.loop = EngineLoop(engine, 0, self._adapter.send_outputs)

    def step(self, *messages):
        """Delivers the messages, and lets the engine take one step."""
        concurrent.futures.wait(getattr(self.engine, "_preparing", {}).values())
        self._adapter.dispatch([decode_input(encode_input(one)) for one in messages], self.loop)
        self.loop.step()

    def send(self, *messages):
        """Returns the final rows and the replies that arrive until the engine is idle."""
        self.step(*messages)
        while self.loop.wait_ms is not None:
            self.step()
        parts = [part for one in self.received for part in (to_rows(one) if isinstance(one, OutputBatch) else [one])]
        self.received.clear()
        return [part for part in parts if getattr(part, "finish_reason", True)]
