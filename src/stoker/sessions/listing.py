"""Lists sessions with their previews, and searches them.

Both read the turns themselves. An index would be a second copy of the text, which a deletion would have to erase too.
"""

import sqlite3
import unicodedata
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import msgspec

from stoker.sessions.database import Database
from stoker.sessions.records import Message, SessionInfo
from stoker.sessions.tree import DamageError, Link, SessionRow, Tree

_PREVIEW_CHARS = 100
_CHARS_BEFORE_MATCH = 30
_CHARS_AFTER_MATCH = 70

# Work is counted in bytes of turns that were read.
_SEARCH_BYTES = 256 << 20  # for one search
_STEP_BYTES = 16 << 20  # for one transaction, since deleted text stays in the file while a transaction is open
_SESSION_BYTES = 16 << 10  # what reading a session's row counts as
_LINK_BYTES = 1 << 10  # what reading a turn's place in the tree counts as


class Snippet(NamedTuple):
    text: str
    rid: str | None  # None for one from the title


class Entry(NamedTuple):
    info: SessionInfo
    preview: str | None = None
    snippet: Snippet | None = None  # only in a search
    damaged: bool = False  # a part that it needed could not be read


class Matches(NamedTuple):
    entries: list[Entry]
    damaged: list[str]  # the sessions of which a part could not be searched
    stopped_after: str | None  # the last session that was searched, if the budget ended before the sessions did


class _Texts(msgspec.Struct):
    """The fields of `Content` that hold a conversation's text."""

    instructions: str | None = None
    prompt: str | list[int] | None = None
    messages: list[Message] = []
    reply: Message = {}


class _StepEndedError(Exception):
    """A step has used its budget within a session, which the next step continues."""


class Listing:
    """Reads the entries of `sessions`, in order. With a `query`, it keeps only those that contain it."""

    def __init__(self, owner: str, sessions: Iterable[str], query: str = "") -> None:
        self._owner = owner
        self._unread = deque(sessions)
        self._query = _fold(query)
        self._entries: list[Entry] = []
        self._damaged: dict[str, None] = {}
        self._last_read: str | None = None
        # Forks share turns, and a large session takes several steps, so each turn's result is kept under its rid.
        self._previews: dict[str, str | None] = {}
        self._snippets: dict[str, str | None] = {}
        self._spent = self._step_end = 0
        self._over_budget = False  # It is set only between sessions, since the next page starts after a whole one.

    def read(self, database: Database, limit: int | None) -> Matches:
        def wants_more() -> bool:
            return bool(self._unread) and len(self._entries) != limit

        def step(db: sqlite3.Connection) -> None:
            self._step_end = self._spent + _STEP_BYTES
            with suppress(_StepEndedError):
                while wants_more() and not self._over_budget and self._spent < self._step_end:
                    self._read_next(Tree(db))

        while wants_more() and not self._over_budget:
            database.read(step)
        return Matches(self._entries, list(self._damaged), self._last_read if wants_more() else None)

    def _read_next(self, tree: Tree) -> None:
        session = self._unread[0]
        self._spent += _SESSION_BYTES
        entry: Entry | None = Entry(SessionInfo(session, 0, 0, None, None), damaged=True)
        try:
            if not tree.owns(self._owner, session):  # it has just been deleted
                self._unread.popleft()
                return
            entry = self._entry(tree, tree.session(session))
        except DamageError:
            self._damaged[session] = None
        if entry and (entry.snippet or not self._query):
            self._entries.append(entry)
        self._last_read = self._unread.popleft()
        self._over_budget = bool(self._query) and self._spent >= _SEARCH_BYTES

    def _entry(self, tree: Tree, row: SessionRow) -> Entry | None:
        preview = snippet = None
        if (info := tree.info(row)).title_damaged:
            self._damaged[row.id] = None
        if self._query and not (snippet := self._search_turns(tree, row)):
            if not (text := _snippet([info.title or ""], self._query)):
                return None
            snippet = Snippet(text, None)
        with self._noting_damage(row.id):
            preview = self._preview(tree, self._counted(tree.path(row.newest))[0]) if row.newest else None
        return Entry(info, preview, snippet, row.id in self._damaged)

    def _preview(self, tree: Tree, first: Link) -> str | None:
        if first.rid not in self._previews:
            texts = self._texts(tree, first)
            asked = (" ".join(_content(one)) for one in texts.messages if one.get("role") == "user")
            text = next(asked, texts.prompt if isinstance(texts.prompt, str) else "")
            self._previews[first.rid] = " ".join(text.split(maxsplit=_PREVIEW_CHARS))[:_PREVIEW_CHARS].rstrip() or None
        return self._previews[first.rid]

    def _search_turns(self, tree: Tree, row: SessionRow) -> Snippet | None:
        """Returns a snippet from the oldest turn that matches."""
        links: list[Link] = []
        with self._noting_damage(row.id):
            links = self._counted(tree.visible(row))
        progressed = False
        for link in links:
            if link.rid not in self._snippets:
                if progressed and self._spent >= self._step_end:
                    raise _StepEndedError
                with self._noting_damage(row.id):
                    self._snippets[link.rid] = _snippet(_all_texts(self._texts(tree, link)), self._query)
                    progressed = True
            if text := self._snippets.get(link.rid):
                return Snippet(text, link.rid)
        return None

    def _texts(self, tree: Tree, link: Link) -> _Texts:
        content = tree.verify(link.rid)[-1]
        self._spent += link.size
        return msgspec.json.decode(content, type=_Texts)

    def _counted(self, links: list[Link]) -> list[Link]:
        self._spent += _LINK_BYTES * len(links)
        return links

    @contextmanager
    def _noting_damage(self, session: str) -> Iterator[None]:
        try:
            yield
        except DamageError:
            self._damaged[session] = None


def _all_texts(texts: _Texts) -> Iterator[str]:
    yield from _strings([texts.instructions, texts.prompt if isinstance(texts.prompt, str) else None])
    for message in [*texts.messages, texts.reply]:
        yield from _content(message)
        yield from _strings(
            [message.get("reasoning_content"), [one["function"] for one in message.get("tool_calls", ())]]
        )


def _content(message: Message) -> list[str]:
    content = message.get("content") or ""
    return [content] if isinstance(content, str) else [part["text"] for part in content if "text" in part]


def _strings(value: Any) -> Iterator[str]:
    """Yields the strings in a JSON value, but not its keys."""
    unread = deque([value])
    while unread:
        if isinstance(one := unread.popleft(), str):
            yield one
        elif isinstance(one, list | dict):
            unread.extend(one.values() if isinstance(one, dict) else one)


def _fold(text: str) -> str:
    """Removes differences of case and of how accents are encoded. Turkish has two letters i, which count as one."""
    folded = text.casefold().replace("\N{LATIN SMALL LETTER DOTLESS I}", "i").replace("i\N{COMBINING DOT ABOVE}", "i")
    return unicodedata.normalize("NFC", folded)


def _snippet(texts: Iterable[str], query: str) -> str | None:
    """Returns the first match of a folded query, with the words around it, on one line."""
    for text in texts:
        if (found := _fold(text).find(query)) >= 0:
            start = max(0, _unfolded_index(text, found) - _CHARS_BEFORE_MATCH)
            end = _unfolded_index(text, found + len(query)) + _CHARS_AFTER_MATCH
            return "…" * (start > 0) + " ".join(text[start:end].split()) + "…" * (end < len(text))
    return None


def _unfolded_index(text: str, index: int) -> int:
    """Folding changes lengths. This bisects for the place in `text`, to within a few characters, in linear time."""
    low, high = 0, len(text)
    while high - low > 1:
        middle = (low + high) // 2
        if (length := len(_fold(text[low:middle]))) <= index:
            low, index = middle, index - length
        else:
            high = middle
    return low
