"""The tables of the store, their checksums, and the steps from one version of them to the next."""

import sqlite3
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
import xxhash

from stoker.sessions.records import Content

APPLICATION_ID = 0x53544B52  # "STKR"

# SQLite zeroes the pages that it frees, but leaves stale copies of the rows that it moves between pages. A row that
# starts with a page of padding keeps the rest in overflow pages, which never move, so deleting it leaves no copy.
PAGE_BYTES = 1024
ROW_BYTES = 3 * PAGE_BYTES  # about what a turn, a title or a saved reply takes besides its data

# The columns that the checksums cover. A turn's `session` can change, so its session's `turn_count` checks that.
_UNTITLED_COLUMNS = "id, created, updated, newest, base, owner, kind, turn_count"
SESSION_COLUMNS = f"{_UNTITLED_COLUMNS}, title_size"
TURN_COLUMNS = "rid, parent, created, shared, added, content"

# Only damage can leave a title without its session.
ERASE_ORPHAN_TITLES = "DELETE FROM titles WHERE NOT EXISTS (SELECT 1 FROM sessions WHERE id = titles.session)"

# Step i takes a file from version i to version i + 1. A released step is never edited.
_STEPS = [
    """
    CREATE TABLE sessions (
        id TEXT PRIMARY KEY,
        base TEXT REFERENCES turns,  -- a fork sees this turn and its ancestors, besides its own turns
        newest TEXT REFERENCES turns,
        created REAL NOT NULL,
        updated REAL NOT NULL
    );
    CREATE TABLE turns (
        rid TEXT PRIMARY KEY,
        parent TEXT REFERENCES turns,
        session TEXT REFERENCES sessions ON DELETE SET NULL,  -- null once only forks need it
        created REAL NOT NULL,
        shared INTEGER NOT NULL
    );
    CREATE TABLE contents (
        rid TEXT PRIMARY KEY REFERENCES turns ON DELETE CASCADE,
        padding BLOB NOT NULL,
        added BLOB NOT NULL,  -- token ids, as little-endian uint32
        content BLOB NOT NULL  -- JSON
    );
    CREATE INDEX sessions_by_base ON sessions (base);
    CREATE INDEX sessions_by_newest ON sessions (newest);
    CREATE INDEX sessions_by_age ON sessions (updated, id);
    CREATE INDEX turns_by_parent ON turns (parent);
    CREATE INDEX turns_by_session ON turns (session);
    """,
    f"""
    ALTER TABLE sessions ADD owner TEXT NOT NULL DEFAULT '';
    ALTER TABLE sessions ADD kind TEXT NOT NULL DEFAULT 'session';
    ALTER TABLE sessions ADD turn_count INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE sessions ADD checksum BLOB;
    ALTER TABLE turns ADD owner TEXT NOT NULL DEFAULT '';
    ALTER TABLE turns ADD kind TEXT NOT NULL DEFAULT 'response';
    ALTER TABLE turns ADD size INTEGER NOT NULL DEFAULT {ROW_BYTES};
    ALTER TABLE turns ADD checksum BLOB;
    CREATE TABLE idempotency_keys (
        id TEXT PRIMARY KEY,  -- a hash of the owner and the client's key
        request TEXT NOT NULL,
        created REAL NOT NULL,
        session TEXT,  -- what the request wrote, which may have been deleted since
        rid TEXT
    );
    CREATE TABLE replies (
        id TEXT PRIMARY KEY REFERENCES idempotency_keys,
        owner TEXT NOT NULL,
        size INTEGER NOT NULL,
        checksum BLOB NOT NULL,
        padding BLOB NOT NULL,
        reply BLOB NOT NULL  -- MessagePack
    );
    CREATE TABLE retention (days REAL, size INTEGER, checksum BLOB NOT NULL);
    CREATE TABLE evictions (kind TEXT, reason TEXT, count INTEGER NOT NULL, PRIMARY KEY (kind, reason));

    UPDATE sessions SET turn_count = (SELECT count(*) FROM turns WHERE session = sessions.id);
    UPDATE sessions SET kind = 'response' WHERE newest = id AND turn_count = 1;
    WITH RECURSIVE needed (rid) AS (
        SELECT base FROM sessions WHERE kind = 'session'
        UNION SELECT rid FROM turns JOIN sessions ON session = id WHERE sessions.kind = 'session'
        UNION SELECT parent FROM turns JOIN needed USING (rid)
    )
    UPDATE turns SET kind = 'session' WHERE rid IN needed;

    CREATE INDEX sessions_by_owner ON sessions (owner, updated, id);
    CREATE INDEX sessions_by_kind ON sessions (kind, owner, updated);
    CREATE INDEX turns_by_kind ON turns (kind, owner, size);
    CREATE INDEX turns_by_size ON turns (size);
    CREATE INDEX keys_by_age ON idempotency_keys (created);
    CREATE INDEX keys_by_session ON idempotency_keys (session);
    CREATE INDEX replies_by_owner ON replies (owner);
    CREATE INDEX replies_by_size ON replies (size);
    """,
    """
    ALTER TABLE sessions ADD title_size INTEGER NOT NULL DEFAULT 0;  -- 0 if it has no title
    CREATE TABLE titles (
        session TEXT PRIMARY KEY REFERENCES sessions,
        checksum BLOB NOT NULL,
        padding BLOB NOT NULL,
        title BLOB NOT NULL  -- UTF-8
    );
    """,
]
VERSION = len(_STEPS)


def checksum(values: Sequence[Any]) -> bytes:
    return xxhash.xxh3_64_digest(msgspec.msgpack.encode(values))


def session_checksum(row: Sequence[Any]) -> bytes:
    """Leaves out a `title_size` of 0, so that the checksums of version 2 still hold."""
    return checksum(row[:-1] if row[-1] == 0 else row)


def version_of(db: sqlite3.Connection) -> int | None:
    """Returns 0 for an empty file, and None for one that is not a session store."""
    try:
        query = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        application, version, tables = db.execute(query).fetchone()
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_NOTADB:
            return None
        raise
    if application == APPLICATION_ID:
        return int(version)
    return None if tables else 0


def migrate(db: sqlite3.Connection, version: int, target: int = VERSION) -> None:
    """Takes every step in one transaction."""
    if version == target:
        return
    pragmas = f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {target};"
    db.executescript(f"BEGIN IMMEDIATE; {''.join(_STEPS[version:target])} {pragmas}")
    if version == 1:
        _add_checksums(db)
    db.execute("COMMIT")


def _add_checksums(db: sqlite3.Connection) -> None:
    """A turn that cannot be decoded gets none, and so counts as damaged."""
    for rowid, *row in db.execute(f"SELECT rowid, {_UNTITLED_COLUMNS} FROM sessions").fetchall():
        db.execute("UPDATE sessions SET checksum = ? WHERE rowid = ?", (checksum(row), rowid))
    query = f"SELECT {TURN_COLUMNS} FROM turns JOIN contents USING (rid) WHERE turns.rowid = ?"
    for (rowid,) in db.execute("SELECT rowid FROM turns").fetchall():
        for row in db.execute(query, (rowid,)).fetchall():
            *_, added, content = row
            with suppress(msgspec.DecodeError, ValueError, TypeError):
                msgspec.json.decode(content, type=Content)
                size = ROW_BYTES + memoryview(added).cast("I").nbytes + len(content)
                db.execute("UPDATE turns SET size = ?, checksum = ? WHERE rowid = ?", (size, checksum(row), rowid))
