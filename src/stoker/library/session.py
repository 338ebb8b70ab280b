"""The library's handle on a stored session."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, Unpack

from stoker.checks import checked
from stoker.generation.output.completion import Completion
from stoker.generation.pipeline import Pipeline
from stoker.generation.request.keywords import (
    ChatKeywords,
    RawKeywords,
    SchedulingKeywords,
    chat_request,
    raw_request,
    take_scheduling,
)
from stoker.generation.request.types import Chat, Request, Sampling, check_sampling
from stoker.sessions import views
from stoker.tasks.turns.new_turn import check_session, submit_in_session
from stoker.tasks.turns.store import open_store


class Place(TypedDict, total=False):
    """Where a turn goes on from. None means absent."""

    rid: str | None
    offset: int | None
    replace: bool | None


class _ChatTurn(ChatKeywords, Place, total=False):
    pass


class _RawTurn(RawKeywords, Place, total=False):
    pass


class _ResumedTurn(Sampling, SchedulingKeywords, Place, total=False):
    pass


class Session:
    """A tree of turns on disk. Each call takes only what is new, and goes on from the newest turn unless told where."""

    def __init__(self, pipeline: Pipeline, id: str | None = None) -> None:
        self._pipeline = pipeline
        self.id = (open_store().create() if id is None else open_store().info(checked(id, str, "id"))).id

    def chat(self, messages: Sequence[Mapping[str, Any]], **keywords: Unpack[_ChatTurn]) -> Completion:
        place, rest = _split(keywords)
        return self._submit(chat_request(messages, **rest), place)

    def complete(self, prompt: str | Sequence[int], **keywords: Unpack[_RawTurn]) -> Completion:
        place, rest = _split(keywords)
        return self._submit(raw_request(prompt, **rest), place)

    def resume(self, **keywords: Unpack[_ResumedTurn]) -> Completion:
        """Go on with a reply that was cut, or that `offset` cuts, as if it never had been."""
        place, rest = _split(keywords)
        scheduling = take_scheduling(rest)
        return self._submit(scheduling.request(Chat(messages=[]), check_sampling(rest)), place)

    def fork(self, rid: str | None = None) -> "Session":
        return Session(self._pipeline, open_store().fork(self.id, checked(rid, str | None, "rid")).id)

    def export(self) -> dict[str, Any]:
        """The session and all its turns, as plain JSON values."""
        return views.export(*open_store().turns(self.id))

    def delete(self) -> None:
        open_store().delete(self.id)

    def _submit(self, request: Request, place: dict[str, Any]) -> Completion:
        return submit_in_session(self._pipeline, request, check_session({"id": self.id, **place}))


def _split(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    rest = dict(keywords)
    return {name: rest.pop(name, None) for name in Place.__annotations__}, rest
