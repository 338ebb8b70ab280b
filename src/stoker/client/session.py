"""A stored session on a running server, in the shape of the library's own."""

import json
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from http.client import HTTPConnection
from typing import Any
from urllib.parse import quote

import msgspec

from stoker.client.server import NoServerError, Server
from stoker.generation.frames import Delta, Frame, Usage

_STORING_SECONDS = 3


class RemoteSession:
    """The part of the library's `Session` that a chat needs."""

    def __init__(self, server: Server, model: str, id: str | None = None) -> None:
        self._server, self._model = server, model
        self.id: str = server.call("POST", "/v1/sessions", {})["id"] if id is None else id
        self._last: RemoteCompletion | None = None
        self._newest: str | None = None  # the turn before that one

    def export(self) -> dict[str, Any]:
        return dict(self._server.call("GET", f"/v1/sessions/{quote(self.id, safe='', errors='replace')}"))

    def delete(self) -> None:
        self._server.call("DELETE", f"/v1/sessions/{self.id}")

    def chat(self, messages: Sequence[Mapping[str, Any]], **fields: Any) -> "RemoteCompletion":
        self._await_cancelled_turn()
        priority, usage = fields.pop("priority", None), {"continuous_usage_stats": True}
        fields |= {"model": self._model, "messages": messages, "session": {"id": self.id}}
        fields |= {"stream": True, "stream_options": usage}
        connection = self._server.send("POST", "/v1/chat/completions", fields, priority)
        self._last = RemoteCompletion(self._server, connection)
        return self._last

    def _await_cancelled_turn(self) -> None:
        """The server stores it a moment after its client has left. A turn sent before then would branch off."""
        if (last := self._last) and last.cancelled and last.accepted:
            deadline = time.monotonic() + _STORING_SECONDS
            while self.export()["newest"] == self._newest and time.monotonic() < deadline:
                time.sleep(0.05)
        self._newest = self.export()["newest"]


class RemoteCompletion:
    """A streamed chat reply, of which the frames hold text, reasoning and usage."""

    def __init__(self, server: Server, connection: HTTPConnection) -> None:
        self._server, self._connection, self._socket = server, connection, connection.sock
        self.accepted = self.cancelled = False

    def cancel(self) -> None:
        """A signal handler may call this."""
        self.cancelled = True
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def frames(self) -> Iterator[Frame]:
        frame = Frame(choices=[], usage=Usage(prompt_tokens=0, cached_tokens=0, completion_tokens=0))
        try:
            with closing(self._connection), self._server.reading():
                for line in self._server.response(self._connection):
                    if line.startswith(b"data: {"):
                        frame, self.accepted = self._frame(json.loads(line[6:]), frame.usage), True
                        yield frame
                        if frame.last:
                            return
                raise ConnectionError
        except NoServerError:
            if not self.cancelled:
                raise
        yield Frame(choices=[Delta(index=0, finish_reason="aborted")], usage=frame.usage, last=True)

    def _frame(self, chunk: dict[str, Any], usage: Usage) -> Frame:
        if "error" in chunk:
            raise self._server.error(chunk)
        if counts := chunk.get("usage"):
            details = counts["prompt_tokens_details"] | counts["completion_tokens_details"]
            usage = msgspec.convert(counts | details, Usage)
        (choice,) = chunk["choices"]
        text, reasoning = (choice["delta"].get(key) or "" for key in ("content", "reasoning_content"))
        delta = Delta(index=0, text=text, reasoning=reasoning, finish_reason=choice["finish_reason"])
        return Frame(choices=[delta], usage=usage, last=bool(delta.finish_reason))
