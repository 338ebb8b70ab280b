"""Queries on the tree of turns, within one transaction. Whatever they return has passed its checksum.

A turn belongs to the session that created it, while that exists. A fork points at a base turn, and shares it and its
ancestors. A turn that no session can reach is an orphan, and is erased.
"""

import math
import sqlite3
import struct
import time
from typing import Any, NamedTuple

import msgspec

from stoker.errors import StokerError
from stoker.sessions.erasure import Erasure
from stoker.sessions.records import Content, Kind, SessionInfo, Turn
from stoker.sessions.schema import (
    ERASE_ORPHAN_TITLES,
    PAGE_BYTES,
    ROW_BYTES,
    SESSION_COLUMNS,
    TURN_COLUMNS,
    checksum,
    session_checksum,
)

_ANCESTORS = """
    WITH RECURSIVE ancestors (rid) AS (VALUES (:tip) UNION SELECT parent FROM turns JOIN ancestors USING (rid))
    SELECT rid FROM ancestors
"""
_DESCENDANTS = """
    WITH RECURSIVE below (rid) AS (
        SELECT rid FROM turns WHERE parent = :root UNION SELECT turns.rid FROM turns JOIN below ON parent = below.rid
    )
    SELECT rid FROM below
"""
# The subquery makes the values come from the table, where they show if a damaged index has found the wrong turn. A
# parent is always inserted before its children.
_LINKS = "SELECT rid, parent, session, size FROM turns WHERE rowid IN (SELECT rowid FROM turns WHERE {}) ORDER BY rowid"
_TURN = f"SELECT checksum, {TURN_COLUMNS} FROM turns JOIN contents USING (rid) WHERE rid = ?"
_ORPHAN_LEAF = """
    SELECT CAST(size AS INTEGER) FROM turns WHERE rid = :rid
    AND NOT EXISTS (SELECT 1 FROM sessions WHERE id = turns.session)
    AND NOT EXISTS (SELECT 1 FROM sessions WHERE base = :rid)
    AND NOT EXISTS (SELECT 1 FROM sessions WHERE newest = :rid)
    AND NOT EXISTS (SELECT 1 FROM turns AS child WHERE child.parent = :rid AND child.rowid > turns.rowid)
"""
_REPLIES = "SELECT id, CAST(size AS INTEGER) FROM idempotency_keys JOIN replies USING (id) WHERE {}"


class DamageError(StokerError):
    """Stored data is not as it was written. The message says which part."""


class SessionRow(NamedTuple):
    id: str
    created: float
    updated: float
    newest: str | None
    base: str | None
    owner: str
    kind: Kind
    turn_count: int = 0  # of its own turns
    title_size: int = 0

    def info(self, title: str | None) -> SessionInfo:
        return SessionInfo(self.id, self.created, self.updated, self.newest, self.base, title)


class Link(NamedTuple):
    """A turn's place in the tree."""

    rid: str
    parent: str | None
    session: str | None
    size: int


class Tree:
    """Erasing a damaged session, title or turn raises DamageError, unless SQLite's integrity check has been run.

    The damage could be a pointer into another turn's pages, which SQLite would then erase too.
    """

    def __init__(self, db: sqlite3.Connection, integrity_checked: bool = False, erasure: Erasure | None = None) -> None:
        self.db = db
        self.erasure = erasure or Erasure()
        self.erased_bytes = 0
        self._integrity_checked = integrity_checked

    def owns(self, owner: str, session: str) -> bool:
        """Asks a second index before it says no, so that one damaged index cannot hide a session."""
        query = "SELECT 1 FROM sessions INDEXED BY {} WHERE owner = ? AND id = ?"
        if self.db.execute(query.format("sqlite_autoindex_sessions_1"), (owner, session)).fetchone():
            return True
        if self.db.execute(query.format("sessions_by_owner"), (owner, session)).fetchone():
            raise DamageError(f"an index has lost {session}")
        return False

    def session(self, session: str) -> SessionRow:
        found = self.db.execute(f"SELECT checksum, {SESSION_COLUMNS} FROM sessions WHERE id = ?", (session,)).fetchone()
        if not found or found[0] != session_checksum(found[1:]):
            raise DamageError(f"the record of {session} fails its checksum")
        return SessionRow(*found[1:])

    def save(self, row: SessionRow) -> None:
        query = f"REPLACE INTO sessions ({SESSION_COLUMNS}, checksum) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
        self.db.execute(query, (*row, session_checksum(row)))
        self.session(row.id)  # SQLite can lose a row that it adds to a damaged page

    def info(self, row: SessionRow) -> SessionInfo:
        """Leaves a damaged title out, so that the session's turns can still be read."""
        try:
            return row.info(self._title(row))
        except DamageError:
            return msgspec.structs.replace(row.info(None), title_damaged=True)

    def _title(self, row: SessionRow) -> str | None:
        if not row.title_size:
            return None
        found = self.db.execute("SELECT checksum, title FROM titles WHERE session = ?", (row.id,)).fetchone()
        if not found or found[0] != checksum((row.id, found[1])):
            raise DamageError(f"the title of {row.id} fails its checksum")
        return str(found[1], "utf-8")

    def save_with_title(self, row: SessionRow, title: str | None) -> None:
        """Saves the row with a new title. It erases the old one, and the saved replies that show it."""
        if row.title_size:
            self._erase_title(row.id)
            self._erase_replies("session = :session AND rid IS NULL", {"session": row.id})
        if data := (title or "").encode():
            values = row.id, checksum((row.id, data)), PAGE_BYTES, data
            self.db.execute("INSERT INTO titles VALUES (?, ?, zeroblob(?), ?)", values)
        row = row._replace(title_size=ROW_BYTES + len(data) if data else 0)
        self.save(row)
        self._title(row)  # SQLite can lose a row that it adds to a damaged page

    def turn(self, rid: str) -> Turn:
        _, parent, created, shared, added, content = self.verify(rid)
        ids = list(struct.unpack(f"<{len(added) // 4}I", added))
        decoded = msgspec.json.decode(content, type=Content)
        return Turn(rid=rid, parent=parent, created=created, shared=shared, added=ids, content=decoded)

    def verify(self, rid: str) -> tuple[Any, ...]:
        """Returns the turn's columns."""
        found = self.db.execute(_TURN, (rid,)).fetchone()
        if not found or found[0] != checksum(found[1:]):
            raise DamageError(f"turn {rid} fails its checksum")
        return tuple(found[1:])

    def path(self, tip: str | None) -> list[Link]:
        return self._links(f"rid IN ({_ANCESTORS})", [tip], tip=tip)

    def visible(self, row: SessionRow) -> list[Link]:
        condition = f"session = :session OR rid IN ({_ANCESTORS})"
        links = self._links(condition, [row.newest, row.base], session=row.id, tip=row.base)
        own = {link.rid for link in links if link.session == row.id}
        if len(own) != row.turn_count or len(own | {link.rid for link in self.path(row.base)}) != len(links):
            raise DamageError(f"{row.id} does not have the turns that it stored")
        return links

    def is_visible(self, session: str, base: str | None, rid: str) -> bool:
        query = f"SELECT 1 FROM turns WHERE rid = :rid AND (session = :session OR rid IN ({_ANCESTORS}))"
        return self.db.execute(query, {"rid": rid, "session": session, "tip": base}).fetchone() is not None

    def has(self, rid: str) -> bool:
        return self.db.execute("SELECT 1 FROM turns WHERE rid = ?", (rid,)).fetchone() is not None

    def add(self, row: SessionRow, turn: Turn) -> None:
        """Stores the turn as the session's newest."""
        links = turn.rid, turn.parent, float(turn.created), turn.shared
        blobs = struct.pack(f"<{len(turn.added)}I", *turn.added), msgspec.json.encode(turn.content)
        self.db.execute(
            "INSERT INTO turns (rid, parent, created, shared, session, owner, kind, size, checksum) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (*links, row.id, row.owner, row.kind, ROW_BYTES + sum(map(len, blobs)), checksum((*links, *blobs))),
        )
        self.db.execute("INSERT INTO contents VALUES (?, zeroblob(?), ?, ?)", (turn.rid, PAGE_BYTES, *blobs))
        self.save(row._replace(newest=turn.rid, updated=time.time(), turn_count=row.turn_count + 1))
        self.verify(turn.rid)

    def count_as_session(self, tip: str | None) -> None:
        """Stored responses that a session builds on can no longer be evicted, so their size counts as the session's."""
        self.db.execute(f"UPDATE turns SET kind = 'session' WHERE rid IN ({_ANCESTORS})", {"tip": tip})

    def detach_below(self, row: SessionRow, root: str) -> tuple[SessionRow, list[str]]:
        """Removes the descendants of `root` from a session. Returns its new row, and the descendants."""
        names = {"session": row.id, "root": root}
        below = self._children_first(f"rid IN ({_DESCENDANTS})", **names)
        own = f"session = :session AND rid IN ({_DESCENDANTS})"
        self._erase_replies(own, names)
        detached = self.db.execute(f"UPDATE turns SET session = NULL WHERE {own}", names).rowcount
        return row._replace(base=root if row.base in below else row.base, turn_count=row.turn_count - detached), below

    def detach_session(self, session: str, limit: float = math.inf) -> list[str] | None:
        """Erases the session's saved replies and then its title and row, and returns the turns that may now be orphans.

        It returns None if it reaches `limit` bytes first.
        """
        visible = [] if self._integrity_checked else self.visible(self.session(session))
        if not self._erase_replies("session = :session", {"session": session}, limit):
            return None
        self._erase_title(session)
        self.db.execute("DELETE FROM sessions WHERE id = ?", (session,))
        return self.detached() if self._integrity_checked else [link.rid for link in reversed(visible)]

    def detached(self) -> list[str]:
        """Returns every turn that has no session. It finds those that damage or a crash has cut off."""
        return self._children_first("NOT EXISTS (SELECT 1 FROM sessions WHERE id = turns.session)")

    def erase_orphans(self, candidates: list[str], limit: float = math.inf) -> list[str]:
        """Erases the orphans among `candidates`, where children come first. Returns those left at `limit` bytes."""
        for index, rid in enumerate(candidates):
            if self.erased_bytes >= limit:
                return candidates[index:]
            if found := self.db.execute(_ORPHAN_LEAF, {"rid": rid}).fetchone():
                if not self._integrity_checked:
                    self.verify(rid)
                self.erasure.add_stored(self.db, rid)
                self.db.execute("DELETE FROM contents WHERE rid = ?", (rid,))
                self.db.execute("DELETE FROM turns WHERE rid = ?", (rid,))
                self.erased_bytes += found[0] or 0
        return []

    def _erase_title(self, session: str) -> None:
        if self._integrity_checked:
            self.db.execute(ERASE_ORPHAN_TITLES)
        elif self._title(row := self.session(session)):
            self.erased_bytes += row.title_size
        else:
            return
        self.db.execute("DELETE FROM titles WHERE session = ?", (session,))

    def _erase_replies(self, condition: str, names: dict[str, str], limit: float = math.inf) -> bool:
        for key, size in self.db.execute(_REPLIES.format(condition), names).fetchall():
            if self.erased_bytes >= limit:
                return False
            self.db.execute("DELETE FROM replies WHERE id = ?", (key,))
            self.erased_bytes += size or 0
        return True

    def _children_first(self, condition: str, **names: str) -> list[str]:
        return [
            rid for (rid,) in self.db.execute(f"SELECT rid FROM turns WHERE {condition} ORDER BY rowid DESC", names)
        ]

    def _links(self, condition: str, tips: list[str | None], **names: str | None) -> list[Link]:
        links = list(map(Link._make, self.db.execute(_LINKS.format(condition), names)))
        seen: set[str | None] = {None}
        for link in links:
            if link.parent not in seen or not isinstance(link.size, int):
                raise DamageError(f"turn {link.rid} has lost its place in the tree")
            seen.add(link.rid)
        if missing := set(tips) - seen:
            raise DamageError(f"turn {missing.pop()} is missing")
        return links
