"""The terms that a request is served on: how urgently, and whose cache it shares. They never change its reply.

They hold for whatever is submitted within `under`, so a dialect, a session or an infill need not pass them on.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Annotated, Any, NamedTuple, TypedDict

from msgspec import Meta

from stoker.checks import checked
from stoker.errors import RequestError
from stoker.protocol.request import PRIORITIES, Priority

_Salt = Annotated[str, Meta(max_length=1024)]


class TermKeywords(TypedDict, total=False):
    priority: Priority | None
    cache_salt: str | None


class Terms(NamedTuple):
    priority: Priority | None = None  # None leaves it to the kind of request
    cache_salt: str = ""

    def priority_class(self, *, fim: bool = False) -> Priority:
        return self.priority or ("completion" if fim else "agent")


_NONE_GIVEN = Terms()
_current = ContextVar("terms", default=_NONE_GIVEN)


def current_terms() -> Terms:
    return _current.get()


@contextmanager
def under(terms: Terms) -> Iterator[None]:
    token = _current.set(terms)
    try:
        yield
    finally:
        _current.reset(token)


def check_terms(priority: Any, cache_salt: Any, priority_name: str = "priority") -> Terms:
    if priority is not None and priority not in PRIORITIES:
        raise RequestError(f"{priority_name} must be one of {', '.join(PRIORITIES)}", param=priority_name)
    return Terms(priority, checked(cache_salt, _Salt | None, "cache_salt") or "")


def split_terms(keywords: Any) -> tuple[Terms, dict[str, Any]]:
    """The library's keywords, as the terms and the rest."""
    rest = dict(keywords)
    return check_terms(rest.pop("priority", None), rest.pop("cache_salt", None)), rest
