"""Queries on the tree of turns, within one transaction.

A turn belongs to the session that created it. A fork points at a base turn, and shares it and its ancestors. A turn
that no session can reach is an orphan, and is erased.
"""

import sqlite3
import struct
import time
from collections.abc import Iterable

import msgspec

from stoker.sessions.database import PAGE_BYTES
from stoker.sessions.records import Content, Erased, Turn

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
# A parent is always inserted before its children.
_TURNS = """
    SELECT rid, parent, created, shared, added, content FROM turns JOIN contents USING (rid)
    WHERE {} ORDER BY turns.rowid
"""
_ORPHAN_LEAF = """
    SELECT parent FROM turns WHERE rid = :rid AND session IS NULL
    AND NOT EXISTS (SELECT 1 FROM turns WHERE parent = :rid) AND NOT EXISTS (SELECT 1 FROM sessions WHERE base = :rid)
"""


class Tree:
    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db
        self.erased: list[Erased] = []

    def path(self, rid: str | None) -> list[Turn]:
        return self._turns(f"rid IN ({_ANCESTORS})", tip=rid)

    def visible_turns(self, session: str, base: str | None) -> list[Turn]:
        return self._turns(f"session = :session OR rid IN ({_ANCESTORS})", session=session, tip=base)

    def is_visible(self, session: str, base: str | None, rid: str) -> bool:
        query = f"SELECT 1 FROM turns WHERE rid = :rid AND (session = :session OR rid IN ({_ANCESTORS}))"
        return self.db.execute(query, {"rid": rid, "session": session, "tip": base}).fetchone() is not None

    def add(self, session: str, turn: Turn) -> None:
        """Stores the turn as the session's newest."""
        row = (turn.rid, turn.parent, session, turn.created, turn.shared)
        self.db.execute("INSERT INTO turns VALUES (?, ?, ?, ?, ?)", row)
        blobs = struct.pack(f"<{len(turn.added)}I", *turn.added), msgspec.json.encode(turn.content)
        self.db.execute("INSERT INTO contents VALUES (?, zeroblob(?), ?, ?)", (turn.rid, PAGE_BYTES, *blobs))
        self.db.execute("UPDATE sessions SET newest = ?, updated = ? WHERE id = ?", (turn.rid, time.time(), session))

    def detach_below(self, session: str, root: str) -> list[str]:
        """Removes the descendants of `root` from a session, and returns them."""
        names = {"session": session, "root": root}
        self.db.execute(f"UPDATE turns SET session = NULL WHERE session = :session AND rid IN ({_DESCENDANTS})", names)
        self.db.execute(f"UPDATE sessions SET base = :root WHERE id = :session AND base IN ({_DESCENDANTS})", names)
        return [rid for (rid,) in self.db.execute(_DESCENDANTS, names)]

    def delete_session(self, session: str) -> None:
        query = "SELECT rid FROM turns WHERE session = :id UNION SELECT base FROM sessions WHERE id = :id"
        released = [rid for (rid,) in self.db.execute(query, {"id": session})]
        self.db.execute("DELETE FROM sessions WHERE id = ?", (session,))
        self.erase_orphans(released)

    def erase_orphans(self, candidates: Iterable[str | None]) -> None:
        """Erases each candidate that is an orphaned leaf, and then each ancestor that becomes one."""
        for rid in candidates:
            if not self._is_orphan_leaf(rid):
                continue
            path = self.path(rid)
            surviving = len(path)
            while surviving and self._is_orphan_leaf(path[surviving - 1].rid):
                surviving -= 1
                self.db.execute("DELETE FROM turns WHERE rid = ?", (path[surviving].rid,))
            self.erased += _sequences(path, surviving)

    def record_missing(self, path: list[Turn]) -> None:
        stored = (self.db.execute("SELECT 1 FROM turns WHERE rid = ?", (turn.rid,)).fetchone() for turn in path)
        self.erased += _sequences(path, sum(map(bool, stored)))

    def _is_orphan_leaf(self, rid: str | None) -> bool:
        return self.db.execute(_ORPHAN_LEAF, {"rid": rid}).fetchone() is not None

    def _turns(self, condition: str, **names: str | None) -> list[Turn]:
        return [
            Turn(
                rid=rid,
                parent=parent,
                created=created,
                shared=shared,
                added=list(struct.unpack_from(f"<{len(added) // 4}I", added)),
                content=msgspec.json.decode(content, type=Content),
            )
            for rid, parent, created, shared, added, content in self.db.execute(_TURNS.format(condition), names)
        ]


def _sequences(path: list[Turn], surviving: int) -> list[Erased]:
    """Returns the sequences of `path[surviving:]`, omitting any that its child only extends.

    Each cache salt has its own KV blocks, and a surviving turn keeps only those of its own salt.
    """
    tokens: list[int] = []
    kept: dict[str, int] = {}
    found = []
    for depth, (turn, child) in enumerate(zip(path, [*path[1:], None], strict=True)):
        tokens[turn.shared :] = turn.added
        kept = {salt: min(count, turn.shared) for salt, count in kept.items()}
        salt = turn.content.cache_salt
        if depth < surviving:
            kept[salt] = len(tokens)
        elif child is None or child.shared < len(tokens) or child.content.cache_salt != salt:
            media = tuple(turn.content.media)
            found.append(Erased(turn.content.tokenizer, tokens.copy(), kept.get(salt, 0), salt, media))
    return found
