"""Rebuilds a file in which SQLite's own structures are damaged, from the rows that can still be read."""

import logging
import math
import operator
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from stoker.sessions.schema import APPLICATION_ID, ERASE_ORPHAN_TITLES, PAGE_BYTES, VERSION, migrate

log = logging.getLogger(__name__)

_DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_CONSTRAINT, sqlite3.SQLITE_TOOBIG, sqlite3.SQLITE_ERROR)
# A session whose row is lost gets one without a checksum. It is then listed as damaged, and its turns can be deleted.
_LIST_LOST_SESSIONS = """
    INSERT OR IGNORE INTO sessions (id, created, updated, owner, kind)
    SELECT session, created, created, owner, kind FROM turns WHERE typeof(session) = 'text'
    AND NOT EXISTS (SELECT 1 FROM turns AS child WHERE child.parent = turns.rid)
    AND NOT EXISTS (SELECT 1 FROM sessions WHERE base = turns.rid OR newest = turns.rid)
"""


def suggests_damage(error: Exception) -> bool:
    """A damaged schema gives plain errors, such as a missing column, whose messages may not be valid UTF-8."""
    return isinstance(error, UnicodeDecodeError) or getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGE_CODES


def restore_header(file: Path) -> bool:
    """Corrects the header if exactly one of its fixed bytes is wrong. With more, it may be another kind of file."""
    with file.open("r+b") as stream:
        header = stream.read(72)
        fixed = dict(enumerate(b"SQLite format 3\0" + PAGE_BYTES.to_bytes(2)))
        fixed |= {offset: 1 if header[offset : offset + 1] == b"\1" else 2 for offset in (18, 19)}  # 2 is WAL mode
        fixed |= dict(enumerate([0, 64, 32, 32], 20)) | dict(enumerate(APPLICATION_ID.to_bytes(4), 68))
        wrong = [offset for offset, byte in fixed.items() if header[offset : offset + 1] != bytes([byte])]
        if len(wrong) == 1:
            log.warning("Corrected a damaged byte in the header of %s", file)
            stream.seek(wrong[0])
            stream.write(bytes([fixed[wrong[0]]]))
    return len(wrong) == 1


def scratch_file(file: Path) -> Path:
    return Path(f"{file}.rebuilt")


def rebuild_if_damaged(db: sqlite3.Connection, file: Path) -> bool:
    """Replaces the contents of `db` in one transaction. The caller keeps other writers out."""
    db.execute("PRAGMA writable_schema = ON")  # which also tolerates a damaged one
    application, version = (db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("application_id", "user_version"))
    if application != APPLICATION_ID or not 0 < version <= VERSION:
        return False
    if _restore_schema(db, version) and is_sound(db):
        return False
    db.executescript("PRAGMA writable_schema = RESET; PRAGMA writable_schema = ON")
    scratch = scratch_file(file)
    scratch.touch(0o600)
    try:
        with closing(sqlite3.connect(scratch, isolation_level=None)) as rebuilt:
            rebuilt.executescript(f"PRAGMA page_size = {PAGE_BYTES}; PRAGMA auto_vacuum = FULL")
            rebuilt.executescript("PRAGMA journal_mode = MEMORY; PRAGMA synchronous = OFF; PRAGMA secure_delete = ON")
            migrate(rebuilt, 0, version)
            rebuilt.execute("BEGIN")
            tables = rebuilt.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
            lost = sum(_copy_table(db, rebuilt, table) for (table,) in tables)
            rebuilt.execute("DELETE FROM contents WHERE rid NOT IN (SELECT rid FROM turns)")
            if version >= 2:
                rebuilt.execute("UPDATE OR IGNORE sessions SET id = CAST(id AS TEXT) WHERE typeof(id) != 'text'")
                rebuilt.execute(_LIST_LOST_SESSIONS)
            if version >= 3:
                rebuilt.execute(ERASE_ORPHAN_TITLES)
            rebuilt.execute("COMMIT")
            # If several rows were lost, some may be intact behind a damaged pointer, so a copy is kept.
            if lost > 1:
                _keep_copy(db, file)
            rebuilt.backup(db)
    finally:
        scratch.unlink()
    count = "unknown" if math.isinf(lost) else lost
    log.warning("The session store %s was damaged, and has been rebuilt. Rows lost: %s", file, count)
    return True


def is_sound(db: sqlite3.Connection) -> bool:
    try:
        return db.execute("PRAGMA integrity_check(1)").fetchall() == [("ok",)]
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        if suggests_damage(error):
            return False
        raise


def _restore_schema(db: sqlite3.Connection, version: int) -> bool:
    """Rewrites each definition that differs from the proper one in one field. Returns False if any is still lost."""
    columns = "type, name, tbl_name, sql"
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as empty:
        migrate(empty, 0, version)
        proper = set(empty.execute(f"SELECT {columns} FROM sqlite_master"))
    found = {row[1:]: row[0] for row in _readable(db, f"SELECT rowid, {columns} FROM sqlite_master")}
    lost = proper - found.keys()
    for damaged in found.keys() - proper:
        for entry in lost.copy():
            if sum(map(operator.ne, damaged, entry)) == 1:
                query = f"UPDATE sqlite_master SET ({columns}) = (?, ?, ?, ?) WHERE rowid = ?"
                db.execute(query, (*entry, found[damaged]))
                lost.remove(entry)
                log.warning("Restored the damaged definition of %s in the session store", entry[1])
    db.execute("PRAGMA writable_schema = RESET")
    return not lost


def _copy_table(db: sqlite3.Connection, rebuilt: sqlite3.Connection, table: str) -> float:
    """Returns how many rows were lost, or infinity if that is unknown. An index can find rows that a scan misses."""
    columns = ["rowid", *(name for (name,) in rebuilt.execute("SELECT name FROM pragma_table_info(?)", (table,)))]
    select = f"SELECT {', '.join(columns)} FROM {table} NOT INDEXED"
    insert = f"INSERT OR IGNORE INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"

    def copy(query: str) -> set[int]:
        return {row[0] for row in _readable(db, query) if rebuilt.execute(insert, row).rowcount}

    indexes = rebuilt.execute("SELECT name FROM pragma_index_list(?)", (table,)).fetchall()
    listings = [f"SELECT rowid FROM {table} NOT INDEXED ORDER BY rowid {order}" for order in ("ASC", "DESC")]
    listings += [f"SELECT rowid FROM {table} INDEXED BY {index}" for (index,) in indexes]
    errors: list[Exception] = []
    listed = [[rowid for (rowid,) in _readable(db, query, errors) if isinstance(rowid, int)] for query in listings]
    lost = sum(not copy(f"{select} WHERE rowid = {rowid}") for rowid in set().union(*listed) - copy(select))
    # A damaged rowid can equal that of an intact row, and only one of the two is copied.
    scanned = listed[0]
    lost += len(scanned) - len(set(scanned))
    return math.inf if len(errors) == len(listings) else lost


def _readable(db: sqlite3.Connection, query: str, errors: list[Exception] | None = None) -> Iterator[Any]:
    """Yields the rows that come before any damage."""
    try:
        yield from db.execute(query)
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        if not suggests_damage(error):
            raise
        if errors is not None:
            errors.append(error)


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
