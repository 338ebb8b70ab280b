"""How long sessions are kept, and how much of them."""

import os
import time
from typing import NamedTuple, Self

from stoker.errors import StokerError
from stoker.options import format_size, parse_size
from stoker.sessions.tree import Tree

_DAY = 24 * 60 * 60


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
        """Delete sessions, the longest unchanged first. If that is not enough, the error undoes the transaction."""
        query = "SELECT id, updated FROM sessions WHERE id != ? ORDER BY updated LIMIT 1"
        expiry = time.time() - self.days * _DAY
        while (oldest := tree.db.execute(query, (spared,)).fetchone()) and (oldest[1] < expiry or self._full(tree)):
            tree.delete_session(oldest[0])
        if self._full(tree):
            raise StokerError(f"Session {spared} alone is larger than STOKER_SESSION_SIZE, {format_size(self.size)}")

    def _full(self, tree: Tree) -> bool:
        names = ("page_count", "freelist_count", "page_size")
        pages, free, block_bytes = (int(tree.db.execute(f"PRAGMA {name}").fetchone()[0]) for name in names)
        return (pages - free) * block_bytes > self.size
