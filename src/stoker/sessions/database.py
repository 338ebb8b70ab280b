"""The SQLite file and its durable transactions. Writers take turns, and readers wait for nobody."""

import errno
import logging
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from stoker.errors import StokerError
from stoker.home import make_private
from stoker.sessions import repair
from stoker.sessions.schema import PAGE_BYTES, VERSION, migrate, version_of

log = logging.getLogger(__name__)

T = TypeVar("T")
Work = Callable[[sqlite3.Connection], T]

FILE_NAME = "sessions.sqlite3"
_BUSY_TIMEOUT = 30
_CHECKPOINT_RETRY_SECONDS = 0.1
_MIN_RESERVE = 256 << 10
_LARGEST_ROW = 128 << 20  # so that a damaged size cannot fill the disk

# A process's writers wait here, because SQLite and FileLock would sleep and retry.
_lock = threading.Lock()
_awaiting_checkpoint: set[Path] = set()  # guarded by `_lock`


class DiskFullError(StokerError):
    pass


class _NotCurrentError(Exception):
    """The file must be created or upgraded, which only a writer may do."""


class Database:
    """Each transaction has its own connection, so nothing is held open between them. A missing file reads as empty.

    `work` runs a second time if the first meets damage to SQLite's own structures.
    """

    def __init__(self, folder: Path, initialize: Work[None]) -> None:
        self.file = folder / FILE_NAME
        self._reserve = folder / "reserve"
        self._initialize = initialize  # fills a new store

    def read(self, work: Work[T]) -> T:
        with self._translate_errors():
            if not self.file.exists():
                return _on_empty(work)
            try:
                with closing(self._connect()) as db:
                    if not _is_current(db):
                        raise _NotCurrentError
                    return _transaction(db, "BEGIN", work)
            except (_NotCurrentError, sqlite3.DatabaseError, UnicodeDecodeError) as error:
                full = _is_full(error)
            with self._writing():
                return self._retry_after_repair(lambda db: _transaction(db, "BEGIN", work), exclusive=full)

    def peek(self, query: str) -> list[Any]:
        """Returns no rows if the query fails or would have to wait."""
        with suppress(sqlite3.Error, UnicodeDecodeError), closing(self._connect(timeout=0.1)) as db:
            return db.execute(query).fetchall()
        return []

    def write(self, work: Work[T], *, create: bool = False) -> T:
        def commit(db: sqlite3.Connection) -> T:
            result = _transaction(db, "BEGIN IMMEDIATE", work)
            self._checkpoint(db)
            return result

        with self._translate_errors():
            if not create and not self.file.exists():
                return _on_empty(work)
            with self._writing():
                return self._retry_after_repair(commit)

    def repair(self) -> None:
        """Checks SQLite's own structures, and rebuilds the file if they are damaged."""
        if not self.read(repair.is_sound):
            with self._translate_errors(), self._writing():
                self._repair()

    def keep_reserve(self, db: sqlite3.Connection) -> None:
        """Sets aside the disk space to delete any one turn or reply, since a deletion is first written to the log."""
        query = "SELECT total(size) FROM (SELECT size FROM {} ORDER BY size DESC LIMIT 1)"
        largest = max(db.execute(query.format(table)).fetchone()[0] for table in ("turns", "replies"))
        wanted = _MIN_RESERVE + int(2.5 * min(max(largest, 0), _LARGEST_ROW))
        before = self._reserve_bytes()
        try:
            self._resize_reserve(wanted)
        except OSError:
            self._resize_reserve(before)
            raise

    @contextmanager
    def using_reserve(self) -> Iterator[None]:
        """Frees the reserve, and takes as much of it back as there is room for afterwards."""
        size = self._reserve_bytes()
        with suppress(OSError):
            self._resize_reserve(0)
        try:
            yield
        finally:
            with suppress(OSError):
                self._resize_reserve(size)

    def _reserve_bytes(self) -> int:
        return self._reserve.stat().st_size if self._reserve.exists() else 0

    def _resize_reserve(self, size: int) -> None:
        self._reserve.touch(0o600)
        with self._reserve.open("ab", buffering=0) as file:
            while (missing := size - file.tell()) > 0:  # a hole would take no space
                file.write(bytes(min(missing, 1 << 20)))
            file.truncate(size)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, UnicodeDecodeError) as error:  # SQLite's message may quote a damaged schema
            if _is_full(error):
                message = f"The disk of the session store {self.file} is full. Free some space, or delete sessions"
                raise DiskFullError(message) from None
            raise StokerError(f"The session store {self.file} cannot be used: {error}") from None

    @contextmanager
    def _writing(self) -> Iterator[None]:
        make_private(self.file.parent)
        with _lock, FileLock(f"{self.file}.lock", mode=0o600):
            repair.scratch_file(self.file).unlink(missing_ok=True)  # a crash may have left this copy of the text
            yield

    def _retry_after_repair(self, use: Work[T], exclusive: bool = False) -> T:
        try:
            with closing(self._open(exclusive)) as db:
                return use(db)
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            if not repair.suggests_damage(error):
                raise
        self._repair()
        with closing(self._open(exclusive)) as db:
            return use(db)

    def _repair(self) -> None:
        with closing(self._connect()) as db:
            if repair.rebuild_if_damaged(db, self.file):
                self._checkpoint(db)

    def _connect(self, timeout: float = _BUSY_TIMEOUT) -> sqlite3.Connection:
        db = sqlite3.connect(f"{self.file.absolute().as_uri()}?mode=rw", timeout, isolation_level=None, uri=True)
        db.text_factory = lambda data: data.decode(errors="replace")  # the checksums will find the damage
        return db

    def _open(self, exclusive: bool) -> sqlite3.Connection:
        """Creates or upgrades the file. An `exclusive` connection needs no shared memory file, so no disk space."""
        if not self.file.exists():  # closing an existing file would drop the locks of this process's readers
            self.file.touch(0o600)  # SQLite gives its log the same mode
        db = self._connect()
        try:
            if exclusive:
                db.execute("PRAGMA locking_mode = EXCLUSIVE")
            if (version := version_of(db)) is not None:
                self._upgrade(db, version)
                return db
        except BaseException:
            db.close()
            raise
        db.close()
        if not repair.restore_header(self.file):
            self._move_aside()
        return self._open(exclusive)

    def _upgrade(self, db: sqlite3.Connection, version: int) -> None:
        if not 0 <= version <= VERSION:
            raise StokerError(
                f"The session store {self.file} has schema version {version}, and this release of Stoker reads "
                f"versions up to {VERSION}. Upgrade Stoker, or set STOKER_HOME to another folder"
            )
        if version == 0:
            db.executescript(f"PRAGMA page_size = {PAGE_BYTES}; PRAGMA auto_vacuum = FULL")
        db.executescript("PRAGMA journal_mode = WAL; PRAGMA secure_delete = ON; PRAGMA synchronous = FULL")
        db.execute("PRAGMA cell_size_check = ON")  # it keeps writes out of many damaged pages
        migrate(db, version)
        if version == 0:
            _transaction(db, "BEGIN IMMEDIATE", self._initialize)
        elif version < VERSION:
            log.warning("Upgraded the session store %s from version %d to %d", self.file, version, VERSION)

    def _move_aside(self) -> None:
        aside = f"{self.file}.unreadable-{time.time_ns()}"
        log.warning("%s is not a session store; moving it to %s", self.file, aside)
        for suffix in ("-wal", "-shm", ""):
            if (part := Path(f"{self.file}{suffix}")).exists():
                part.rename(aside + suffix)

    def _checkpoint(self, db: sqlite3.Connection) -> None:
        """Deleted data stays in the file and its log until a checkpoint, which a reader or a full disk can put off."""
        if not _try_checkpoint(db) and self.file not in _awaiting_checkpoint:
            with suppress(RuntimeError):  # without the thread, the next write tries again
                threading.Thread(target=self._retry_checkpoint, name="stoker-checkpoint", daemon=True).start()
                _awaiting_checkpoint.add(self.file)

    def _retry_checkpoint(self) -> None:
        done = False
        while not done:
            time.sleep(_CHECKPOINT_RETRY_SECONDS)
            with _lock:
                try:
                    with closing(self._connect()) as db:
                        done = _try_checkpoint(db)
                except (sqlite3.Error, UnicodeDecodeError):
                    done = True
                if done:
                    _awaiting_checkpoint.discard(self.file)


def _try_checkpoint(db: sqlite3.Connection) -> bool:
    with suppress(sqlite3.Error):
        db.execute("PRAGMA busy_timeout = 0")
        return not db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
    return False


def _transaction(db: sqlite3.Connection, begin: str, work: Work[T]) -> T:
    db.execute(begin)
    with db:
        return work(db)


def _on_empty(work: Work[T]) -> T:
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as db:
        migrate(db, 0)
        return work(db)


def _is_current(db: sqlite3.Connection) -> bool:
    return version_of(db) == VERSION and db.execute("PRAGMA journal_mode").fetchone() == ("wal",)


def _is_full(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    return getattr(error, "sqlite_errorcode", None) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE)
