"""Idempotency keys, with what each request wrote and the reply that it got, within one transaction."""

import hashlib
import logging
import sqlite3
import time
from typing import NamedTuple

import msgspec

from stoker.errors import RequestError
from stoker.sessions.records import Idempotency, SavedReply
from stoker.sessions.schema import PAGE_BYTES, ROW_BYTES, checksum

log = logging.getLogger(__name__)

_KEPT_SECONDS = 24 * 60 * 60
IDEMPOTENCY_HEADER = "Idempotency-Key"


def key_reused() -> RequestError:
    return RequestError(
        f"This {IDEMPOTENCY_HEADER} was already used with another route or body",
        param=IDEMPOTENCY_HEADER,
        code="idempotency_key_reused",
    )


class _Written(NamedTuple):
    session: str | None  # None for a stateless request
    rid: str | None

    def conflict(self) -> RequestError:
        what = f"{self.rid} in {self.session}" if self.rid else self.session
        done = f"has already stored {what}, and its reply is not available" if self.session else "has been answered"
        return RequestError(
            f"The request with this {IDEMPOTENCY_HEADER} {done}", param=IDEMPOTENCY_HEADER, code="conflict"
        )


class IdempotencyKey:
    """A key outlives what it wrote, so that a late retry cannot bring a deleted turn back."""

    def __init__(self, owner: str, idempotency: Idempotency) -> None:
        self.id = hashlib.sha256(ascii((owner, idempotency.key)).encode()).hexdigest()[:32]
        self._owner = owner
        self._request = idempotency.request

    def record(self, db: sqlite3.Connection, session: str | None, rid: str | None) -> None:
        """Raises, which rolls the write back, if the key has been used."""
        if written := self._find(db):
            raise written.conflict()
        db.execute("DELETE FROM replies WHERE id = ?", (self.id,))
        row = self.id, self._request, time.time(), session, rid
        db.execute("REPLACE INTO idempotency_keys VALUES (?, ?, ?, ?, ?)", row)

    def save_reply(self, db: sqlite3.Connection, reply: SavedReply) -> None:
        """Does nothing if the key has an intact reply."""
        if not self._find(db):
            self.record(db, None, None)
        elif self._load_reply(db):
            return
        data = msgspec.msgpack.encode(reply)
        row = self.id, self._owner, ROW_BYTES + len(data), checksum((self.id, data)), PAGE_BYTES, data
        db.execute("REPLACE INTO replies VALUES (?, ?, ?, ?, zeroblob(?), ?)", row)

    def saved_reply(self, db: sqlite3.Connection) -> SavedReply | None:
        if not (written := self._find(db)):
            return None
        if (reply := self._load_reply(db)) is None and written.session:
            raise written.conflict()
        return reply

    def _load_reply(self, db: sqlite3.Connection) -> SavedReply | None:
        if row := db.execute("SELECT checksum, reply FROM replies WHERE id = ?", (self.id,)).fetchone():
            if row[0] == checksum((self.id, row[1])):
                return msgspec.msgpack.decode(row[1], type=SavedReply)
            log.warning("The saved reply %s is damaged", self.id)
        return None

    def _find(self, db: sqlite3.Connection) -> _Written | None:
        query = "SELECT request, session, rid FROM idempotency_keys WHERE id = ? AND created >= ?"
        if not (row := db.execute(query, (self.id, time.time() - _KEPT_SECONDS)).fetchone()):
            return None
        if row[0] != self._request:
            raise key_reused()
        return _Written(*row[1:])


def erase_expired(db: sqlite3.Connection) -> None:
    expiry = (time.time() - _KEPT_SECONDS,)
    db.execute("DELETE FROM replies WHERE id IN (SELECT id FROM idempotency_keys WHERE created < ?)", expiry)
    db.execute("DELETE FROM idempotency_keys WHERE created < ?", expiry)


def erase_reply(db: sqlite3.Connection, key_id: str) -> None:
    """The key stays only if it guards a write."""
    db.execute("DELETE FROM replies WHERE id = ?", (key_id,))
    db.execute("DELETE FROM idempotency_keys WHERE id = ? AND session IS NULL", (key_id,))
