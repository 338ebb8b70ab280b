"""Stored files and batches, which several servers may share.

SQLite holds their records, `files/` the files' contents, and `jobs/` the results of each batch that is still running.
Contents are written before their record and deleted after it, so a crash leaves at most contents for `sweep` to find.
"""

import shutil
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import msgspec

from stoker.batches.records import Batch, File, now
from stoker.batches.results import sync
from stoker.errors import RequestError, StokerError
from stoker.home import data_path, make_private
from stoker.system import delete

VERSION = 1  # It also covers the records' JSON, and the journals in `jobs/`.
MAX_FILES = 1000  # This limit and the next three are for each owner.
MAX_STORED_BYTES = 8 << 30
MAX_ACTIVE_BATCHES = 100
MAX_ENDED_BATCHES = 1000  # The oldest are forgotten. Their files stay.
_BUSY_TIMEOUT = 30
_ORPHAN_SECONDS = 3600  # Newer contents without a record may be about to get one.
_LIVE = "(expires_at IS NULL OR expires_at > :now)"
_TABLES = (
    """CREATE TABLE files (
        id TEXT PRIMARY KEY, owner TEXT NOT NULL, purpose TEXT NOT NULL, bytes INTEGER NOT NULL, expires_at INTEGER,
        record BLOB NOT NULL
    )""",
    """CREATE TABLE batches (
        id TEXT PRIMARY KEY, owner TEXT NOT NULL, input_file_id TEXT NOT NULL, active INTEGER NOT NULL,
        record BLOB NOT NULL
    )""",
    "CREATE INDEX files_by_owner ON files (owner, id)",
    "CREATE INDEX batches_by_owner ON batches (owner, id)",
    "CREATE INDEX batches_by_state ON batches (active, owner, id)",
)


class BatchStore:
    """The store as one owner sees it. Making one does no I/O, and any thread may use it."""

    def __init__(self, owner: str = "") -> None:
        self.owner = owner

    @property
    def _folder(self) -> Path:
        return data_path("batches")

    def content_path(self, file: File) -> Path:
        return self._folder / "files" / file.id

    def job_folder(self, batch: Batch) -> Path:
        return self._folder / "jobs" / batch.id

    # Files

    def add_file(self, file: File, size: int, pieces: Iterable[bytes]) -> None:
        with self._transaction() as db:  # A refusal need not wait for the content to be written.
            self._check_room(db, size)
        with self.new_content(file, pieces), self._transaction(write=True) as db:
            self._check_room(db, file.bytes)
            self._insert_file(db, file)
        self.sweep()

    @contextmanager
    def new_content(self, file: File, pieces: Iterable[bytes | memoryview]) -> Iterator[None]:
        """Writes the content and sets the file's size. The block adds its record; if that fails, it is deleted."""
        path = self.content_path(file)
        try:
            with self._translate_errors():
                make_private(path.parent)
                with path.open("xb") as content:
                    content.writelines(pieces)
                    sync(content)
                    file.bytes = content.tell()
            yield
        except BaseException:
            with suppress(OSError):
                path.unlink()
            raise

    def file(self, id: str, param: str | None = None) -> File:
        with self._transaction() as db:
            return self._file(db, id, param)

    def files(self, limit: int, after: str | None, purpose: str | None, *, oldest_first: bool) -> list[File]:
        beyond, order = (">", "ASC") if oldest_first else ("<", "DESC")
        query = f"""SELECT record FROM files WHERE owner = :owner AND {_LIVE} AND (:after IS NULL OR id {beyond} :after)
                    AND (:purpose IS NULL OR purpose = :purpose) ORDER BY id {order} LIMIT :limit"""
        with self._transaction() as db:
            rows = self._execute(db, query, after=after, purpose=purpose, limit=limit)
            return [msgspec.json.decode(record, type=File) for (record,) in rows]

    def delete_file(self, id: str) -> None:
        file = self.file(id)
        with self._transaction(write=True) as db:
            if reader := db.execute("SELECT id FROM batches WHERE active AND input_file_id = ?", (id,)).fetchone():
                raise RequestError(f"The batch {reader[0]} is reading this file; cancel it first", code="conflict")
            db.execute("DELETE FROM files WHERE id = ?", (id,))
        with self._translate_errors(), suppress(FileNotFoundError):
            delete(self.content_path(file))

    def free_bytes(self) -> int:
        with self._transaction() as db:
            return MAX_STORED_BYTES - self._usage(db)[1]

    # Batches

    def check_room_for_batch(self) -> None:
        with self._transaction() as db:
            self._check_room_for_batch(db)

    def add_batch(self, batch: Batch) -> None:
        with self._transaction(write=True) as db:
            self._check_room_for_batch(db)
            self._file(db, batch.input_file_id, "input_file_id")  # It may have been deleted meanwhile.
            self._put_batch(db, batch)
            ended = "SELECT id FROM batches WHERE owner = :owner AND NOT active ORDER BY id DESC LIMIT -1 OFFSET :kept"
            self._execute(db, f"DELETE FROM batches WHERE id IN ({ended})", kept=MAX_ENDED_BATCHES)

    def batch(self, id: str) -> Batch:
        with self._transaction() as db:
            return self._batch(db, id)

    def batches(self, limit: int, after: str | None) -> list[Batch]:
        """Returns the newest first."""
        return self._batches("(:after IS NULL OR id < :after) ORDER BY id DESC LIMIT :limit", after=after, limit=limit)

    def active_batches(self) -> list[Batch]:
        """Returns the oldest first."""
        return self._batches("active ORDER BY id")

    def input_path(self, batch: Batch) -> Path:
        """An input outlives its expiry while its batch is active."""
        return self._folder / "files" / batch.input_file_id

    def update_batch(self, id: str, change: Callable[[Batch], object], new_files: Sequence[File] = ()) -> Batch:
        """Changes the batch, and adds the records of its output files, in one transaction."""
        with self._transaction(write=True) as db:
            batch = self._batch(db, id)
            change(batch)
            self._put_batch(db, batch)
            for file in new_files:
                self._insert_file(db, file)
            return batch

    def sweep(self) -> None:
        """Deletes every owner's expired files, and what crashes have left behind."""
        if not self._folder.exists():
            return
        with self._transaction(write=True) as db:
            query = f"""SELECT id FROM files WHERE NOT {_LIVE}
                        AND id NOT IN (SELECT input_file_id FROM batches WHERE active)"""
            expired = self._execute(db, query).fetchall()
            db.executemany("DELETE FROM files WHERE id = ?", expired)
            needed = {id for (id,) in db.execute("SELECT id FROM files UNION SELECT id FROM batches WHERE active")}
            ended_jobs = [folder for folder in self._folder.glob("jobs/*") if folder.name not in needed]
        for path in self._folder.glob("files/*"):
            with suppress(OSError):  # Another server may be sweeping too.
                if path.name not in needed and (
                    (path.name,) in expired or path.stat().st_mtime < time.time() - _ORPHAN_SECONDS
                ):
                    delete(path)
        for folder in ended_jobs:
            shutil.rmtree(folder, ignore_errors=True)

    def _execute(self, db: sqlite3.Connection, query: str, **values: object) -> sqlite3.Cursor:
        return db.execute(query, {"owner": self.owner, "now": now(), **values})

    def _file(self, db: sqlite3.Connection, id: str, param: str | None) -> File:
        query = f"SELECT record FROM files WHERE id = :id AND owner = :owner AND {_LIVE}"
        (record,) = self._execute(db, query, id=id).fetchone() or _not_found("file", param)
        return msgspec.json.decode(record, type=File)

    def _batch(self, db: sqlite3.Connection, id: str) -> Batch:
        query = "SELECT record FROM batches WHERE id = :id AND owner = :owner"
        (record,) = self._execute(db, query, id=id).fetchone() or _not_found("batch", None)
        return msgspec.json.decode(record, type=Batch)

    def _batches(self, condition: str, **values: object) -> list[Batch]:
        with self._transaction() as db:
            rows = self._execute(db, f"SELECT record FROM batches WHERE owner = :owner AND {condition}", **values)
            return [msgspec.json.decode(record, type=Batch) for (record,) in rows]

    def _insert_file(self, db: sqlite3.Connection, file: File) -> None:
        row = (file.id, self.owner, file.purpose, file.bytes, file.expires_at, msgspec.json.encode(file))
        db.execute("INSERT INTO files VALUES (?, ?, ?, ?, ?, ?)", row)

    def _put_batch(self, db: sqlite3.Connection, batch: Batch) -> None:
        row = (batch.id, self.owner, batch.input_file_id, batch.active, msgspec.json.encode(batch))
        db.execute("INSERT OR REPLACE INTO batches VALUES (?, ?, ?, ?, ?)", row)

    def _usage(self, db: sqlite3.Connection) -> tuple[int, int]:
        query = f"SELECT count(*), total(bytes) FROM files WHERE owner = :owner AND {_LIVE}"
        count, size = self._execute(db, query).fetchone()
        return count, int(size)

    def _check_room(self, db: sqlite3.Connection, new_bytes: int) -> None:
        count, size = self._usage(db)
        if count >= MAX_FILES or size + new_bytes > MAX_STORED_BYTES:
            message = f"A key can store {MAX_FILES:,} files with {MAX_STORED_BYTES >> 30} GiB in all; delete some first"
            raise RequestError(message, code="storage_limit_exceeded")

    def _check_room_for_batch(self, db: sqlite3.Connection) -> None:
        self._check_room(db, 1)
        (count,) = self._execute(db, "SELECT count(*) FROM batches WHERE active AND owner = :owner").fetchone()
        if count >= MAX_ACTIVE_BATCHES:
            message = f"A key can have {MAX_ACTIVE_BATCHES} batches in progress; wait for one, or cancel it"
            raise RequestError(message, code="batch_limit_exceeded")

    @contextmanager
    def _transaction(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        """Each has its own connection. Reading a store that does not exist yet creates nothing."""
        with self._translate_errors():
            file = self._folder / "batches.sqlite3"
            if write:
                make_private(self._folder)
            name = file if write or file.exists() else ":memory:"
            with closing(sqlite3.connect(name, _BUSY_TIMEOUT, isolation_level=None)) as db, db:
                db.execute("PRAGMA secure_delete = ON")
                # A reader that must create the tables would fail at once if it met another writer.
                db.execute("BEGIN IMMEDIATE" if write or not _version(db) else "BEGIN")
                if not (version := _version(db)):
                    for statement in (*_TABLES, f"PRAGMA user_version = {VERSION}"):
                        db.execute(statement)
                elif version != VERSION:
                    raise StokerError(
                        f"The batch store {self._folder} has format version {version}, and this release of Stoker "
                        f"reads versions up to {VERSION}. Upgrade Stoker, or set STOKER_HOME to another folder"
                    )
                yield db

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, msgspec.DecodeError) as error:
            raise StokerError(f"The batch store {self._folder} cannot be used: {error}") from None


def _version(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def _not_found(kind: str, param: str | None) -> NoReturn:
    raise RequestError(f"There is no {kind} with this id", param=param, code="not_found")
