"""The limits on the store's age and size, which the store itself keeps, and the evictions that enforce them."""

import logging
import os
import sqlite3
import time
from collections import Counter
from typing import NamedTuple, Self

from stoker.errors import StokerError
from stoker.options import format_size, parse_size
from stoker.sessions.idempotency import erase_reply
from stoker.sessions.records import Kind
from stoker.sessions.schema import checksum
from stoker.sessions.tree import Tree

log = logging.getLogger(__name__)

EVICTION_LABELS = [
    *((kind, reason) for kind in ("session", "response") for reason in ("age", "size")),
    ("reply", "size"),
]

_DAY = 24 * 60 * 60
_MIN_SIZE = 64 << 10
_MAX_SIZE = (1 << 63) - 1  # SQLite's largest integer
# Stored responses may always take this share of the size limit, even beyond it, or a store that is full of sessions
# would refuse them all.
_RESPONSE_SHARE = 0.1
# One write evicts no more than this, and leaves the rest to later writes.
_MAX_EVICTIONS = 1000
_MAX_EVICTED_BYTES = 64 << 20
_MAX_LOGGED_IDS = 20


class Retention(NamedTuple):
    """None is a limit that nobody has set."""

    days: float | None = None
    size: int | None = None

    @classmethod
    def from_environment(cls) -> Self:
        days, size = os.environ.get("STOKER_SESSION_DAYS"), os.environ.get("STOKER_SESSION_SIZE")
        if days and not (days.replace(".", "", 1).isdecimal() and float(days) > 0):
            raise StokerError(f"STOKER_SESSION_DAYS={days!r} is not a number of days above 0")
        limit = min(parse_size(size, "STOKER_SESSION_SIZE"), _MAX_SIZE) if size else None
        if limit is not None and limit < _MIN_SIZE:  # a number without its unit would evict every session
            raise StokerError(f"STOKER_SESSION_SIZE={size!r} is {limit} bytes, too small for a store; write it like 4G")
        return cls(float(days) if days else None, limit)

    @classmethod
    def load(cls, db: sqlite3.Connection) -> Self:
        """Damaged limits count as not set, so they evict nothing."""
        row = db.execute("SELECT days, size, checksum FROM retention").fetchone()
        return cls(*row[:2]) if row and row[2] == checksum(row[:2]) else cls()

    def save(self, db: sqlite3.Connection) -> None:
        row = self.days and float(self.days), self.size
        db.execute("DELETE FROM retention")
        db.execute("INSERT INTO retention VALUES (?, ?, ?)", (*row, checksum(row)))

    def with_defaults(self, other: "Retention") -> "Retention":
        """Takes from `other` the limits that are not set here."""
        return Retention(self.days or other.days, self.size or other.size)

    def __str__(self) -> str:
        days = f"{self.days:g} days" if self.days else "no age limit"
        return f"{days}, {format_size(self.size) if self.size else 'no size limit'}"


DEFAULT = Retention(90, 1 << 30)  # of a new store


class Eviction:
    """Enforces the limits after `owner` has written `written_id`, which is a session or a saved reply."""

    def __init__(self, tree: Tree, configured: Retention, owner: str, written_id: str) -> None:
        self._tree = tree
        self._db = tree.db
        self._owner = owner
        self._written_id = written_id
        self._before = Retention.load(tree.db)
        self._limits = configured.with_defaults(self._before)
        self._evicted: dict[tuple[str, str], list[str]] = {}
        self._count = self._bytes = 0
        if self._limits != self._before:
            self._limits.save(tree.db)

    def enforce(self, written: Kind) -> None:
        """Raises, which rolls back, if there is no room for what was written."""
        days, size = self._limits
        if days:
            query = "SELECT kind, id FROM sessions WHERE updated < ? AND id != ? ORDER BY updated LIMIT ?"
            for kind, session in self._db.execute(
                query, (time.time() - days * _DAY, self._written_id, _MAX_EVICTIONS)
            ).fetchall():
                if self._within_batch_limit():
                    self._evict(kind, session, "age")
        if size and self._file_bytes() > size:
            self._shrink(size, written)
        query = """
            INSERT INTO evictions VALUES (?, ?, ?)
            ON CONFLICT (kind, reason) DO UPDATE SET count = count + excluded.count
        """
        self._db.executemany(query, [(*labels, len(ids)) for labels, ids in self._evicted.items()])

    def log(self) -> None:
        """Call it after the commit."""
        if self._limits != self._before:
            log.warning("The session store's retention changed from %s to %s", self._before, self._limits)
        for (kind, reason), ids in self._evicted.items():
            log.warning(
                "Evicted from the session store: kind=%s reason=%s count=%d ids=%s",
                kind,
                reason,
                len(ids),
                ",".join(ids[:_MAX_LOGGED_IDS]),
            )

    def _shrink(self, size: int, written: Kind) -> None:
        """Sessions are measured without the stored responses, which get only the space that sessions leave."""
        sessions, responses = self._usage("session"), self._usage("response")
        is_largest = (sessions + responses).most_common(1)[0][0] == self._owner if sessions or responses else False
        while self._within_batch_limit() and self._file_bytes() > size and responses.total() > size * _RESPONSE_SHARE:
            if not self._evict_from(responses, "response", is_largest, protect_smaller=written == "response"):
                if written == "response":
                    raise self._no_room(size)
                break
        while written == "session" and self._within_batch_limit() and self._file_bytes() - responses.total() > size:
            if not self._evict_from(sessions, "session", is_largest, protect_smaller=True):
                raise self._no_room(size)

    def _evict_from(self, usage: Counter[str], kind: Kind, own_first: bool, protect_smaller: bool) -> bool:
        """Evicts the oldest of the owner who uses the most. `protect_smaller` spares owners below the writer."""
        least = usage[self._owner] if protect_smaller else 0
        owners = [owner for owner, used in usage.most_common() if used >= least]
        for owner in [self._owner] * own_first + owners + [self._owner]:
            if found := self._oldest(owner, kind):
                usage[owner] -= self._evict(*found, reason="size")
                return True
        return False

    def _oldest(self, owner: str, kind: Kind) -> tuple[str, str] | None:
        replies = "SELECT 'reply', id FROM replies WHERE owner = :owner AND id != :written_id ORDER BY rowid LIMIT 1"
        sessions = """
            SELECT kind, id FROM sessions WHERE kind = :kind AND owner = :owner AND id != :written_id
            AND id NOT IN (SELECT session FROM idempotency_keys WHERE id = :written_id AND session NOT NULL)
            ORDER BY updated LIMIT 1
        """
        names = {"owner": owner, "kind": kind, "written_id": self._written_id}
        queries = [replies, sessions] if kind == "response" else [sessions]
        return next((row for query in queries for row in self._db.execute(query, names).fetchall()), None)

    def _evict(self, kind: str, name: str, reason: str) -> int:
        """Returns the size that it freed."""
        if kind == "reply":
            (size,) = self._db.execute("SELECT total(size) FROM replies WHERE id = ?", (name,)).fetchone()
            erase_reply(self._db, name)
        else:
            before = self._tree.erased_bytes
            self._tree.erase_orphans(self._tree.detach_session(name) or [])
            size = self._tree.erased_bytes - before
        self._evicted.setdefault((kind, reason), []).append(str(name))
        self._count += 1
        self._bytes += size
        return int(size)

    def _usage(self, kind: Kind) -> Counter[str]:
        query = "SELECT owner, total(size) FROM turns WHERE kind = ? GROUP BY owner"
        usage = Counter({owner: int(size) for owner, size in self._db.execute(query, (kind,))})
        query = "SELECT owner, total(title_size) FROM sessions WHERE kind = ? GROUP BY owner"
        usage += Counter({owner: int(size) for owner, size in self._db.execute(query, (kind,))})
        if kind == "response":
            query = "SELECT owner, total(size) FROM replies GROUP BY owner"
        else:  # a session without turns takes space too
            query = "SELECT owner, count(*) * 512 FROM sessions WHERE kind = 'session' GROUP BY owner"
        return usage + Counter({owner: int(size) for owner, size in self._db.execute(query)})

    def _within_batch_limit(self) -> bool:
        return self._count < _MAX_EVICTIONS and self._bytes < _MAX_EVICTED_BYTES

    def _file_bytes(self) -> int:
        names = ("page_count", "freelist_count", "page_size")
        pages, free, page_bytes = (int(self._db.execute(f"PRAGMA {name}").fetchone()[0]) for name in names)
        return (pages - free) * page_bytes

    def _no_room(self, size: int) -> StokerError:
        return StokerError(f"There is no room for {self._written_id} within STOKER_SESSION_SIZE, {format_size(size)}")
