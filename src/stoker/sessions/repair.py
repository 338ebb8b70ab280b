"""Rebuilds a file in which SQLite's own structures are damaged, from the rows that can still be read."""

import logging
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from stoker.sessions.schema import PAGE_BYTES, migrate, version_of

log = logging.getLogger(__name__)


def suggests_damage(error: sqlite3.DatabaseError) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_CONSTRAINT, sqlite3.SQLITE_TOOBIG)


def rebuild_if_damaged(db: sqlite3.Connection, file: Path) -> bool:
    """Replaces the contents of `db` in one transaction. The caller keeps other writers out."""
    if not (version := version_of(db)) or _is_sound(db):
        return False
    scratch = Path(f"{file}.rebuilt")
    scratch.unlink(missing_ok=True)
    scratch.touch(0o600)
    try:
        with closing(sqlite3.connect(scratch, isolation_level=None)) as rebuilt:
            rebuilt.executescript(f"PRAGMA page_size = {PAGE_BYTES}; PRAGMA auto_vacuum = FULL")
            rebuilt.executescript("PRAGMA journal_mode = MEMORY; PRAGMA synchronous = OFF")
            migrate(rebuilt, 0, version)
            rebuilt.execute("BEGIN")
            tables = rebuilt.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
            lost = sum(_copy_table(db, rebuilt, table) for (table,) in tables)
            rebuilt.execute("UPDATE turns SET session = NULL WHERE session NOT IN (SELECT id FROM sessions)")
            rebuilt.execute("COMMIT")
            if lost > 1:  # one row's own bytes are beyond help, but more may be intact behind a damaged pointer
                _keep_copy(db, file)
            rebuilt.backup(db)
    finally:
        scratch.unlink()
    log.warning("The session store %s was damaged, and has been rebuilt. %d rows could not be read", file, lost)
    return True


def _is_sound(db: sqlite3.Connection) -> bool:
    try:
        return db.execute("PRAGMA integrity_check(1)").fetchall() == [("ok",)]
    except sqlite3.DatabaseError as error:
        if suggests_damage(error):
            return False
        raise


def _copy_table(db: sqlite3.Connection, rebuilt: sqlite3.Connection, table: str) -> int:
    """Returns how many rows were lost. A table and its indexes each list the rows, so one can stand in for another."""
    indexes = rebuilt.execute("SELECT name FROM sqlite_master WHERE type = 'index' AND tbl_name = ?", (table,))
    listings = [f"SELECT rowid FROM {table} NOT INDEXED ORDER BY rowid {order}" for order in ("ASC", "DESC")]
    listings += [f"SELECT rowid FROM {table} INDEXED BY {index}" for (index,) in indexes.fetchall()]
    rowids = {rowid for query in listings for (rowid,) in _readable(db, query) if isinstance(rowid, int)}
    lost = 0
    for rowid in sorted(rowids):
        row = next(_readable(db, f"SELECT * FROM {table} WHERE rowid = {rowid}"), None)
        lost += not (row and rebuilt.execute(f"INSERT OR IGNORE INTO {table} VALUES ({_marks(row)})", row).rowcount)
    return lost


def _marks(row: tuple[Any, ...]) -> str:
    return ", ".join("?" * len(row))


def _readable(db: sqlite3.Connection, query: str) -> Iterator[Any]:
    try:
        yield from db.execute(query)
    except sqlite3.DatabaseError as error:
        if not suggests_damage(error):
            raise


def _keep_copy(db: sqlite3.Connection, file: Path) -> None:
    aside = Path(f"{file}.damaged-{time.time_ns()}")
    aside.touch(0o600)
    try:
        with closing(sqlite3.connect(aside)) as copy:
            db.backup(copy)
    except sqlite3.Error:
        with suppress(OSError):
            aside.unlink()
        raise
    log.warning("A copy of the damaged session store is in %s. Deleting a session does not erase it there", aside)
