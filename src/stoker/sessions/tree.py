"""The tree of turns, within one transaction.

A turn belongs to the session that made it. A fork only points at a turn, and sees that and its ancestors. A turn is
erased once no session sees it.
"""

import sqlite3
import struct
from collections.abc import Iterable

import msgspec

from stoker.sessions.database import PAGE_BYTES
from stoker.sessions.records import Content, Erased, Turn

_ANCESTORS = """
    WITH RECURSIVE line (rid) AS (VALUES (:tip) UNION SELECT parent FROM turns JOIN line USING (rid))
    SELECT rid FROM line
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
_UNSEEN_LEAF = """
    SELECT parent FROM turns WHERE rid = :rid AND session IS NULL
    AND NOT EXISTS (SELECT 1 FROM turns WHERE parent = :rid) AND NOT EXISTS (SELECT 1 FROM sessions WHERE base = :rid)
"""


class Tree:
    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db
        self.erased: list[Erased] = []

    def path(self, rid: str | None) -> list[Turn]:
        """From the root to this turn."""
        return self._turns(f"rid IN ({_ANCESTORS})", tip=rid)

    def seen_by(self, session: str, base: str | None) -> list[Turn]:
        return self._turns(f"session = :session OR rid IN ({_ANCESTORS})", session=session, tip=base)

    def sees(self, session: str, base: str | None, rid: str) -> bool:
        query = f"SELECT 1 FROM turns WHERE rid = :rid AND (session = :session OR rid IN ({_ANCESTORS}))"
        return self.db.execute(query, {"rid": rid, "session": session, "tip": base}).fetchone() is not None

    def add(self, session: str, turn: Turn) -> None:
        self.db.execute(
            "INSERT INTO turns VALUES (?, ?, ?, ?, ?)", (turn.rid, turn.parent, session, turn.created, turn.shared)
        )
        self.db.execute(
            "INSERT INTO contents VALUES (?, zeroblob(?), ?, ?)",
            (turn.rid, PAGE_BYTES, struct.pack(f"<{len(turn.added)}I", *turn.added), msgspec.json.encode(turn.content)),
        )

    def cut_below(self, session: str, root: str) -> list[str]:
        """Take this turn's descendants out of a session. Returns them, for `erase_unseen`."""
        names = {"session": session, "root": root}
        self.db.execute(f"UPDATE turns SET session = NULL WHERE session = :session AND rid IN ({_DESCENDANTS})", names)
        self.db.execute(f"UPDATE sessions SET base = :root WHERE id = :session AND base IN ({_DESCENDANTS})", names)
        return [rid for (rid,) in self.db.execute(_DESCENDANTS, names)]

    def delete_session(self, session: str) -> None:
        query = "SELECT rid FROM turns WHERE session = :id UNION SELECT base FROM sessions WHERE id = :id"
        released = [rid for (rid,) in self.db.execute(query, {"id": session})]
        self.db.execute("DELETE FROM sessions WHERE id = ?", (session,))
        self.erase_unseen(released)

    def erase_unseen(self, candidates: Iterable[str | None]) -> None:
        """Erase each of these that is a leaf which no session sees, and then those of its ancestors that become so."""
        for rid in candidates:
            if not self._is_unseen_leaf(rid):
                continue
            path = self.path(rid)
            alive = len(path)
            while alive and self._is_unseen_leaf(path[alive - 1].rid):
                alive -= 1
                self.db.execute("DELETE FROM turns WHERE rid = ?", (path[alive].rid,))
            self.erased += _sequences(path, alive)

    def note_lost(self, path: list[Turn]) -> None:
        """Count as erased the turns of this path that are not stored."""
        stored = (self.db.execute("SELECT 1 FROM turns WHERE rid = ?", (turn.rid,)).fetchone() for turn in path)
        self.erased += _sequences(path, sum(map(bool, stored)))

    def _is_unseen_leaf(self, rid: str | None) -> bool:
        return self.db.execute(_UNSEEN_LEAF, {"rid": rid}).fetchone() is not None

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


def _sequences(path: list[Turn], alive: int) -> list[Erased]:
    """Those of the turns from `alive` on. A turn that its child only extends needs no entry of its own.

    Each salt has its own copy of the pages, and a surviving turn keeps only the copy that it used.
    """
    tokens: list[int] = []
    kept: dict[str, int] = {}
    found = []
    for depth, (turn, child) in enumerate(zip(path, [*path[1:], None], strict=True)):
        tokens[turn.shared :] = turn.added
        kept, salt = {salt: min(count, turn.shared) for salt, count in kept.items()}, turn.content.cache_salt
        if depth < alive:
            kept[salt] = len(tokens)
        elif child is None or child.shared < len(tokens) or child.content.cache_salt != salt:
            found.append(
                Erased(turn.content.tokenizer, tokens.copy(), kept.get(salt, 0), salt, tuple(turn.content.media))
            )
    return found
