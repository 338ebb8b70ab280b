"""The session store and its retention limits. Each method of the store is one transaction."""

import os
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Self

from stoker.errors import RequestError, StokerError
from stoker.options import format_size, parse_size
from stoker.sessions.database import Database
from stoker.sessions.records import ROOT, Erased, SessionInfo, Turn
from stoker.sessions.tree import Tree

_DAY = 24 * 60 * 60
_ID = re.compile(r"[A-Za-z0-9_-]{1,128}")
_SESSIONS = "SELECT id, created, updated, newest, base FROM sessions"


class Retention(NamedTuple):
    days: float = 90
    size: int = 1 << 30

    @classmethod
    def from_environment(cls) -> Self:
        default = cls()
        days, size = os.environ.get("STOKER_SESSION_DAYS"), os.environ.get("STOKER_SESSION_SIZE")
        if days and not (days.replace(".", "", 1).isdecimal() and float(days) > 0):
            raise StokerError(f"STOKER_SESSION_DAYS={days!r} is not a number of days above 0")
        return cls(float(days or default.days), parse_size(size, "STOKER_SESSION_SIZE") if size else default.size)

    def enforce(self, tree: Tree, spared: str) -> None:
        """Deletes the least recently changed sessions. Raises, which rolls back, if `spared` alone is too large."""
        query = "SELECT id, updated FROM sessions WHERE id != ? ORDER BY updated LIMIT 1"
        expiry = time.time() - self.days * _DAY
        while oldest := tree.db.execute(query, (spared,)).fetchone():
            session, updated = oldest
            if updated >= expiry and not self._full(tree):
                break
            tree.delete_session(session)
        if self._full(tree):
            raise StokerError(f"Session {spared} alone is larger than STOKER_SESSION_SIZE, {format_size(self.size)}")

    def _full(self, tree: Tree) -> bool:
        names = ("page_count", "freelist_count", "page_size")
        pages, free, page_bytes = (int(tree.db.execute(f"PRAGMA {name}").fetchone()[0]) for name in names)
        return (pages - free) * page_bytes > self.size


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"


class SessionStore:
    """Threads and processes may share a folder. `on_erased` is called after turns are erased."""

    def __init__(self, folder: Path, retention: Retention, on_erased: Callable[[list[Erased]], None]) -> None:
        self._database = Database(folder)
        self._retention = retention
        self._on_erased = on_erased

    def create(self) -> SessionInfo:
        with self._tree(write=True, create=True) as tree:
            return self._insert(tree, new_id("sess"), None)

    def fork(self, session: str, rid: str | None = None) -> SessionInfo:
        """Creates a session that continues from `rid`, or from the newest turn."""
        with self._tree(write=True) as tree:
            return self._insert(tree, new_id("sess"), _resolve(tree, session, rid))

    def info(self, session: str) -> SessionInfo:
        with self._tree() as tree:
            return _info(tree, session)

    def recent(self, limit: int | None = None, after: str | None = None) -> list[SessionInfo]:
        """Lists the most recently changed first."""
        with self._tree() as tree:
            start = (_info(tree, after).updated, after) if after else (float("inf"), "")
            query = f"{_SESSIONS} WHERE (updated, id) < (?, ?) ORDER BY updated DESC, id DESC LIMIT ?"
            return [SessionInfo(*row) for row in tree.db.execute(query, (*start, -1 if limit is None else limit))]

    def turns(self, session: str) -> tuple[SessionInfo, list[Turn]]:
        """Returns the turns of every branch, oldest first."""
        with self._tree() as tree:
            info = _info(tree, session)
            return info, tree.visible_turns(session, info.forked_at)

    def path(self, session: str, rid: str | None = None) -> list[Turn]:
        """Returns the turns from the root to `rid`, or to the newest."""
        with self._tree() as tree:
            return tree.path(_resolve(tree, session, rid))

    def append(self, session: str, turn: Turn, *, replace: bool = False) -> None:
        """With `replace`, the parent's other descendants are removed from the session."""
        with self._tree(write=True) as tree:
            _check_parent(tree, session, turn)
            released = tree.detach_below(session, turn.parent) if replace and turn.parent else []
            tree.add(session, turn)
            tree.erase_orphans(released)
            self._retention.enforce(tree, session)

    def append_as_fork(self, session: str | None, turn: Turn) -> None:
        """Stores the turn as a new session named by its rid. `session` holds its parent."""
        with self._tree(write=True, create=True) as tree:
            if session:
                _check_parent(tree, session, turn)
            self._insert(tree, turn.rid, turn.parent)
            tree.add(turn.rid, turn)
            self._retention.enforce(tree, turn.rid)

    def delete(self, session: str) -> None:
        with self._tree(write=True) as tree:
            tree.delete_session(_info(tree, session).id)

    @contextmanager
    def appending(self, path: list[Turn]) -> Iterator[None]:
        """Wraps an append of the path's last turn. If it fails, `on_erased` gets the turns that are not stored."""
        try:
            yield
        except RequestError:
            with self._tree() as tree:
                tree.record_missing(path)
            raise

    def _insert(self, tree: Tree, session: str, base: str | None) -> SessionInfo:
        now = time.time()
        tree.db.execute("INSERT INTO sessions VALUES (?, ?, ?, ?, ?)", (session, base, base, now, now))
        self._retention.enforce(tree, session)
        return SessionInfo(session, now, now, base, base)

    @contextmanager
    def _tree(self, *, write: bool = False, create: bool = False) -> Iterator[Tree]:
        with self._database.transaction(write=write, create=create) as db:
            tree = Tree(db)
            yield tree
        if tree.erased:
            self._on_erased(tree.erased)


def _check_id(value: str, param: str) -> None:
    if not _ID.fullmatch(value):
        raise RequestError(f"Invalid {param}: an id is 1 to 128 letters, digits, '-' and '_'", param=param)


def _info(tree: Tree, session: str) -> SessionInfo:
    _check_id(session, "session.id")
    if row := tree.db.execute(f"{_SESSIONS} WHERE id = ?", (session,)).fetchone():
        return SessionInfo(*row)
    raise RequestError(f"There is no session {session}", param="session.id", code="not_found")


def _resolve(tree: Tree, session: str, rid: str | None) -> str | None:
    info = _info(tree, session)
    if rid is None:
        return info.newest
    if rid == ROOT:
        return None
    _check_id(rid, "session.rid")
    if not tree.is_visible(session, info.forked_at, rid):
        raise RequestError(f"Session {session} has no turn {rid}", param="session.rid", code="not_found")
    return rid


def _check_parent(tree: Tree, session: str, turn: Turn) -> None:
    try:
        _resolve(tree, session, turn.parent)
    except RequestError as error:
        message = f"{error} any more: it was deleted or replaced while this reply was being written"
        raise RequestError(message, param=error.param, code="conflict") from None
