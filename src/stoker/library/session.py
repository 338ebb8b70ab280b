"""The library's handle on a stored session."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypedDict, Unpack

from stoker.checks import checked, require_known
from stoker.generation.frames import Parsed
from stoker.generation.output.completion import Completion, with_parser
from stoker.generation.pipeline import Pipeline
from stoker.generation.request.keywords import (
    ChatKeywords,
    Messages,
    RawKeywords,
    SchedulingKeywords,
    chat_request,
    parser_for,
    raw_request,
)
from stoker.generation.request.types import Chat, Request, Sampling, check_sampling, take_scheduling
from stoker.request_warnings import collect_warnings
from stoker.sessions import views
from stoker.tasks.turns import history
from stoker.tasks.turns.new_turn import check_session, submit_in_session
from stoker.tasks.turns.store import open_store


class _TurnKeywords(TypedDict, total=False):
    rid: str | None
    offset: int | None
    replace: bool | None


class _ChatTurn(ChatKeywords[Parsed], _TurnKeywords, total=False):
    pass


class _RawTurn(RawKeywords[Parsed], _TurnKeywords, total=False):
    pass


class _ResumedTurn(Sampling, SchedulingKeywords, _TurnKeywords, total=False):
    pass


class Session:
    """A conversation on disk, as a tree of turns. Each call takes only new input.

    A turn follows the turn `rid` (by default the newest), of which it keeps `offset` tokens (by default all).
    With `replace`, it deletes the turns that already follow `rid`.
    """

    def __init__(self, pipeline: Pipeline, id: str | None = None) -> None:
        self._pipeline = pipeline
        self._store = open_store()
        self.id = (self._store.create() if id is None else self._store.info(checked(id, str, "id"))).id

    def chat(self, messages: Messages, **keywords: Unpack[_ChatTurn[Parsed]]) -> Completion[Parsed]:
        """Like `Model.chat`, after the stored messages."""
        require_known(keywords, _ChatTurn.__annotations__)
        return self._submit(partial(chat_request, messages), dict(keywords))

    def complete(self, prompt: str | Sequence[int], **keywords: Unpack[_RawTurn[Parsed]]) -> Completion[Parsed]:
        """Like `Model.complete`, after the stored tokens."""
        require_known(keywords, [*_RawTurn.__annotations__, "echo", "input_embeds"])
        return self._submit(partial(raw_request, prompt), dict(keywords))

    def resume(self, **keywords: Unpack[_ResumedTurn]) -> Completion:
        """Continues a reply that was cut short, or that `offset` cuts, with the tokens it would have had."""
        if "adapter" not in keywords and self._pipeline.adapters.by_name:
            path = self._store.path(self.id, checked(keywords.get("rid"), str | None, "session.rid"), history.trim)
            if path and (name := path[-1].content.model) in self._pipeline.adapters.by_name:
                keywords["adapter"] = name
        require_known(keywords, _ResumedTurn.__annotations__)
        return self._submit(_resume_request, dict(keywords))

    def fork(self, rid: str | None = None) -> "Session":
        """Returns a new session that continues from the turn `rid`, or from the newest."""
        return Session(self._pipeline, self._store.fork(self.id, checked(rid, str | None, "rid")).id)

    def export(self) -> dict[str, Any]:
        """Returns the session and all its turns as JSON values."""
        return views.export(*self._store.turns(self.id))

    def delete(self) -> None:
        """Erases the session, except for the turns that its forks share."""
        self._store.delete(self.id)

    def __repr__(self) -> str:
        return f"<Session {self.id} of {self._pipeline.name}>"

    @collect_warnings()
    def _submit(self, make_request: Callable[..., Request], keywords: dict[str, Any]) -> Completion:
        ref = {name: keywords.pop(name, None) for name in _TurnKeywords.__annotations__}
        request = make_request(**keywords)
        completion = submit_in_session(self._pipeline, self._store, request, check_session({"id": self.id, **ref}))
        return with_parser(completion, parser_for(keywords))


def _resume_request(**keywords: Any) -> Request:
    scheduling = take_scheduling(keywords)
    return scheduling.request(Chat(messages=[]), check_sampling(keywords))
