"""Chats with one model, stored as sessions, whether this process has loaded it or a server has."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from stoker.client.server import ServedModel, Server
from stoker.client.session import RemoteSession
from stoker.errors import RequestError, StokerError

if TYPE_CHECKING:
    from stoker.library.model import Model
    from stoker.library.session import Session

_MOST_SEARCHED = 200


class Chats(NamedTuple):
    model: str
    context: int
    session: "Callable[[str | None], Session | RemoteSession]"
    recent: Callable[[], Iterable[str]]

    @classmethod
    def local(cls, model: "Model") -> Self:
        from stoker.tasks.turns.store import open_store

        return cls(
            model.name, model.context, model.session, lambda: [one.id for one in open_store().recent(_MOST_SEARCHED)]
        )

    @classmethod
    def remote(cls, server: Server, model: ServedModel) -> Self:
        def recent() -> list[str]:
            return [one["id"] for one in server.call("GET", f"/v1/sessions?limit={_MOST_SEARCHED}")["data"]]

        return cls(model.id, model.max_model_len, lambda id: RemoteSession(server, model.id, id), recent)

    def newest(self) -> str:
        """The id of the latest chat with this model. Stored responses are sessions too, but of other programs."""
        for id in self.recent():
            with suppress(RequestError):  # it has just been deleted
                turns = id.startswith("sess_") and branch(self.session(id).export())
                if turns and turns[-1]["model"] == self.model and turns[-1]["chat"] is not None:
                    return id
        raise StokerError(f"there is no chat with {self.model} to resume; start one without --resume")


def branch(session: dict[str, Any]) -> list[dict[str, Any]]:
    """The turns of an exported session that lead to its newest, oldest first."""
    by_rid, rid = {turn["rid"]: turn for turn in session["turns"]}, session["newest"]
    turns = []
    while turn := by_rid.get(rid):
        turns.append(turn)
        rid = turn["parent"]
    return turns[::-1]


def messages_of(session: dict[str, Any]) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    for turn in branch(session):
        if turn["resumes"] or turn["parent_reply"]:  # either replaces the reply before
            messages[-1:] = [] if turn["resumes"] else [turn["parent_reply"]]
        messages += [*turn["messages"], turn["reply"]]
    return messages
