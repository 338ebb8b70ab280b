"""The SQLite file, its schema and its durable transactions."""

import logging
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec
from filelock import FileLock

from stoker.errors import StokerError
from stoker.home import make_private

log = logging.getLogger(__name__)

FILE_NAME = "sessions.sqlite3"
APPLICATION_ID = 0x53544B52  # "STKR"
_BUSY_TIMEOUT = 30

# Step i takes a file from version i to version i + 1. A released step is never edited.
_MIGRATIONS = [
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
]
VERSION = len(_MIGRATIONS)

# SQLite zeroes the pages that it frees, but leaves stale copies of the rows that it moves between pages. A row that
# starts with a page of padding keeps the rest in overflow pages, which never move, so deleting it leaves no copy.
PAGE_BYTES = 1024

# Threads wait here, because SQLite would sleep and retry.
_lock = threading.Lock()


class Database:
    """Each transaction has its own connection, so nothing is held open between them."""

    def __init__(self, folder: Path) -> None:
        self.file = folder / FILE_NAME

    @contextmanager
    def transaction(self, *, write: bool = False, create: bool = False) -> Iterator[sqlite3.Connection]:
        """Without `create`, a missing file reads as an empty one."""
        try:
            with _lock, closing(self._connect(create)) as db:
                db.executescript("PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON; PRAGMA synchronous = FULL")
                db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                yield db
                db.execute("COMMIT")
                if write:  # deleted data stays in the file and its log until a checkpoint
                    db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        except (sqlite3.Error, OSError, msgspec.DecodeError) as error:
            raise StokerError(f"The session store {self.file} cannot be used: {error}") from None

    def _connect(self, create: bool) -> sqlite3.Connection:
        if not create and not self.file.exists():
            db = sqlite3.connect(":memory:", isolation_level=None)
            _migrate(db, 0)
            return db
        make_private(self.file.parent)
        with FileLock(f"{self.file}.lock", mode=0o600):  # one process at a time creates, upgrades or replaces the file
            while (opened := self._open()) is None:
                self._move_aside()
            return opened

    def _open(self) -> sqlite3.Connection | None:
        """Returns None if the file is not a session store."""
        self.file.touch(0o600)  # SQLite gives its log the same mode
        db = sqlite3.connect(self.file, timeout=_BUSY_TIMEOUT, isolation_level=None)
        try:
            if (version := _version(db)) is None:
                db.close()
                return None
            if version > VERSION:
                raise StokerError(
                    f"The session store {self.file} has schema version {version}, and this release of Stoker reads "
                    f"versions up to {VERSION}. Upgrade Stoker, or set STOKER_HOME to another folder"
                )
            if version == 0:
                db.executescript(f"PRAGMA page_size = {PAGE_BYTES}; PRAGMA auto_vacuum = FULL")
            db.execute("PRAGMA journal_mode = WAL")
            _migrate(db, version)
        except BaseException:
            db.close()
            raise
        return db

    def _move_aside(self) -> None:
        aside = f"{self.file}.unreadable-{time.time_ns()}"
        log.warning("%s is not a session store; moving it to %s", self.file, aside)
        for suffix in ("-wal", "-shm", ""):
            if (part := Path(f"{self.file}{suffix}")).exists():
                part.rename(aside + suffix)


def _version(db: sqlite3.Connection) -> int | None:
    try:
        (application,) = db.execute("PRAGMA application_id").fetchone()
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_NOTADB:
            return None
        raise
    if application == APPLICATION_ID:
        return int(db.execute("PRAGMA user_version").fetchone()[0])
    return None if db.execute("SELECT 1 FROM sqlite_master").fetchone() else 0


def _migrate(db: sqlite3.Connection, version: int) -> None:
    if steps := "".join(_MIGRATIONS[version:]):
        pragmas = f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {VERSION};"
        db.executescript(f"BEGIN IMMEDIATE; {steps} {pragmas} COMMIT;")
