"""The library's handle on a stored session."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from msgspec.structs import replace

from stoker.checks import checked
from stoker.generation.output.completion import Completion
from stoker.generation.request.keywords import ChatKeywords, RawKeywords, chat_request, raw_request
from stoker.generation.request.terms import TermKeywords, Terms, split_terms, under
from stoker.generation.request.types import Chat, Request, Sampling, check_sampling, check_session
from stoker.sessions import views
from stoker.tasks.turns.store import open_store

if TYPE_CHECKING:
    from stoker.generation.pipeline import Pipeline


class Place(TypedDict, total=False):
    """Where a turn goes on from. None means absent."""

    rid: str | None
    offset: int | None
    replace: bool | None


class _ChatTurn(ChatKeywords, Place, total=False):
    pass


class _RawTurn(RawKeywords, Place, total=False):
    pass


class _ResumedTurn(Sampling, TermKeywords, Place, total=False):
    pass


class Session:
    """A tree of turns on disk. Each call takes only what is new, and goes on from the newest turn unless told where."""

    def __init__(self, pipeline: "Pipeline", id: str | None = None) -> None:
        self._pipeline = pipeline
        self.id = (open_store().create() if id is None else open_store().info(checked(id, str, "id"))).id

    def chat(self, messages: Sequence[Mapping[str, Any]], **keywords: Unpack[_ChatTurn]) -> Completion:
        terms, place, rest = _split(keywords)
        return self._submit(chat_request(messages, **rest), place, terms)

    def complete(self, prompt: str | Sequence[int], **keywords: Unpack[_RawTurn]) -> Completion:
        terms, place, rest = _split(keywords)
        return self._submit(raw_request(prompt, **rest), place, terms)

    def resume(self, **keywords: Unpack[_ResumedTurn]) -> Completion:
        """Go on with a reply that was cut, or that `offset` cuts, as if it never had been."""
        terms, place, rest = _split(keywords)
        return self._submit(Request(Chat(messages=[]), check_sampling(rest)), place, terms)

    def fork(self, rid: str | None = None) -> "Session":
        return Session(self._pipeline, open_store().fork(self.id, checked(rid, str | None, "rid")).id)

    def export(self) -> dict[str, Any]:
        """The session and all its turns, as plain JSON values."""
        return views.export(*open_store().turns(self.id))

    def delete(self) -> None:
        open_store().delete(self.id)

    def _submit(self, request: Request, place: dict[str, Any], terms: Terms) -> Completion:
        with under(terms):
            return self._pipeline.submit(replace(request, session=check_session({"id": self.id, **place})))


def _split(keywords: Mapping[str, Any]) -> tuple[Terms, dict[str, Any], dict[str, Any]]:
    terms, rest = split_terms(keywords)
    return terms, {name: rest.pop(name, None) for name in Place.__annotations__}, rest
