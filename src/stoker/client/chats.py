"""Stored chats with one model, which runs either in this process or on a server."""

import json
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from http.client import HTTPConnection
from typing import TYPE_CHECKING, Any, NamedTuple, Self
from urllib.parse import quote

import msgspec

from stoker.client.server import Client, ListedModel, NoServerError
from stoker.errors import RequestError, StokerError
from stoker.generation.frames import Delta, Frame, PromptProgress, Usage
from stoker.request_warnings import RequestWarning

if TYPE_CHECKING:
    from stoker.library.model import Model
    from stoker.library.session import Session

_MAX_SEARCHED = 200
_STORE_TIMEOUT = 3


class Chats(NamedTuple):
    model: str
    context: int
    session: "Callable[[str | None], Session | RemoteSession]"
    recent: Callable[[], Iterable[str]]

    @classmethod
    def local(cls, model: "Model") -> Self:
        from stoker.tasks.turns.store import open_store

        return cls(
            model.name, model.context, model.session, lambda: [one.id for one in open_store().recent(_MAX_SEARCHED)]
        )

    @classmethod
    def remote(cls, server: Client, model: ListedModel) -> Self:
        def recent() -> list[str]:
            return [one["id"] for one in server.call("GET", f"/v1/sessions?limit={_MAX_SEARCHED}")["data"]]

        return cls(model.id, model.max_model_len, lambda id: RemoteSession(server, model.id, id), recent)

    def newest(self) -> str:
        """Returns the id of the latest chat with this model. Sessions of the Responses API are skipped."""
        for id in self.recent():
            with suppress(RequestError):  # it has just been deleted
                turns = id.startswith("sess_") and branch(self.session(id).export())
                if turns and turns[-1]["model"] == self.model and turns[-1]["chat"] is not None:
                    return id
        raise StokerError(f"there is no chat with {self.model} to resume; start one without --resume")


def branch(session: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the path from an exported session's root to its newest turn."""
    by_rid = {turn["rid"]: turn for turn in session["turns"]}
    rid = session["newest"]
    turns = []
    while turn := by_rid.get(rid):
        turns.append(turn)
        rid = turn["parent"]
    return turns[::-1]


def messages_of(session: dict[str, Any]) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    for turn in branch(session):
        if turn["resumes"] or turn["parent_reply"]:  # either replaces the previous reply
            messages[-1:] = [] if turn["resumes"] else [turn["parent_reply"]]
        messages += [*turn["messages"], turn["reply"]]
    return messages


class RemoteSession:
    """A session on a server, with the methods of the library's `Session` that a chat needs."""

    def __init__(self, server: Client, model: str, id: str | None = None) -> None:
        self._server = server
        self._model = model
        self.id: str = server.call("POST", "/v1/sessions", {})["id"] if id is None else id
        self._last: RemoteCompletion | None = None
        self._newest: str | None = None  # the turn that preceded `_last`

    def export(self) -> dict[str, Any]:
        return dict(self._server.call("GET", f"/v1/sessions/{quote(self.id, safe='', errors='replace')}"))

    def delete(self) -> None:
        self._server.call("DELETE", f"/v1/sessions/{self.id}")

    def chat(self, messages: Sequence[Mapping[str, Any]], **fields: Any) -> "RemoteCompletion":
        self._await_cancelled_turn()
        priority = fields.pop("priority", None)
        fields |= {"model": self._model, "messages": messages, "session": {"id": self.id}}
        fields |= {"stream": True, "stream_options": {"continuous_usage_stats": True}}
        connection = self._server.send("POST", "/v1/chat/completions", fields, priority)
        self._last = RemoteCompletion(self._server, connection)
        return self._last

    def _await_cancelled_turn(self) -> None:
        """The server stores a cancelled turn shortly after the disconnect. A turn sent sooner would branch off."""
        if self._last and self._last.cancelled and self._last.accepted:
            deadline = time.monotonic() + _STORE_TIMEOUT
            while self.export()["newest"] == self._newest and time.monotonic() < deadline:
                time.sleep(0.05)
        self._newest = self.export()["newest"]


class RemoteCompletion:
    """A streamed chat reply, whose frames hold text, reasoning, usage, progress and warnings."""

    def __init__(self, server: Client, connection: HTTPConnection) -> None:
        self._server = server
        self._connection = connection
        self._socket = connection.sock
        self.accepted = self.cancelled = False

    def cancel(self) -> None:
        """A signal handler may call this."""
        self.cancelled = True
        with suppress(OSError):  # A TLS socket's own method would make the reader see encrypted bytes.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def frames(self) -> Iterator[Frame]:
        frame = Frame(choices=[], usage=Usage(prompt_tokens=0, cached_tokens=0, completion_tokens=0))
        try:
            with closing(self._connection), self._server.reading():
                for line in self._server.response(self._connection):
                    if line.startswith(b"data: {"):
                        frame = self._frame(json.loads(line[6:]), frame.usage)
                        self.accepted = True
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
        progress = msgspec.convert(chunk.get("prompt_progress"), PromptProgress | None)
        # The codes are not checked, because a newer server may have more of them.
        listed = chunk.get("stoker", {}).get("warnings", ())
        warnings = [RequestWarning(one["code"], one.get("param"), one["message"]) for one in listed]
        last = bool(delta.finish_reason)
        return Frame(choices=[delta], usage=usage, prompt_progress=progress, warnings=warnings, last=last)
