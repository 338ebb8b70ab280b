"""The session store, as one owner sees it."""

import logging
import re
import secrets
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from stoker.errors import RequestError, StokerError
from stoker.sessions.database import Database, DiskFullError
from stoker.sessions.erasure import Erasure
from stoker.sessions.idempotency import IdempotencyKey, erase_expired
from stoker.sessions.listing import Entry, Listing, Matches
from stoker.sessions.records import ROOT, Erased, Idempotency, Kind, SavedReply, SessionInfo, Turn
from stoker.sessions.retention import DEFAULT, EVICTION_LABELS, Eviction, Retention
from stoker.sessions.tree import DamageError, Link, SessionRow, Tree

log = logging.getLogger(__name__)

T = TypeVar("T")

_ID = re.compile(r"[A-Za-z0-9_-]{1,128}")
_MAX_PATH_BYTES = 128 << 20
_LISTED_TOKEN_BYTES = 40  # the memory of an int in a list
_BATCH_BYTES = 1 << 20
_STEP_BYTES = 4 << 20
_FULL_DISK_STEP_BYTES = 16 << 10  # the reserve has room for this and one more turn

_damage_seen: set[tuple[Path, str]] = set()  # each is checked once, since a check reads the whole file


class DamagedSessionError(StokerError):
    """It names the session, which can still be listed and deleted."""


class _Addition(NamedTuple):
    """A write that adds to the store, and so may cause evictions."""

    work: Callable[[Tree], object]
    written_id: str  # the session or saved reply that it writes
    kind: Kind = "session"
    source: str | None = None  # the session that it builds on
    path: Sequence[Turn] = ()  # the turns from the root to the one that it adds


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"


class SessionStore:
    """Threads and processes may share a folder. Another owner's session looks like a missing one.

    The limits that `retention` sets replace the store's own when something is added. `on_erased` is called after turns
    are erased. With `idempotency`, one session, fork, title or turn can be added. It is written only by `save_reply`,
    in the same transaction as the reply, so that a crash cannot leave one without the other.
    """

    def __init__(
        self,
        folder: Path,
        retention: Retention,
        on_erased: Callable[[list[Erased]], None],
        owner: str = "",
        idempotency: Idempotency | None = None,
    ) -> None:
        self._database = Database(folder, retention.with_defaults(DEFAULT).save)
        self._configured = retention
        self._on_erased = on_erased
        self._owner = owner
        self._key = IdempotencyKey(owner, idempotency) if idempotency else None
        self._deferred: _Addition | None = None

    def create(self, title: str | None = None) -> SessionInfo:
        row = self._new_row(new_id("sess"), None, "session")
        self._add(_Addition(lambda tree: tree.save_with_title(row, title), row.id))
        return row.info(title)

    def fork(self, session: str, rid: str | None = None, title: str | None = None) -> SessionInfo:
        """Creates a session that continues from `rid`, or from the newest turn."""
        fork = self._new_row(new_id("sess"), self._read(session, partial(_resolve, rid=rid)), "session")

        def work(tree: Tree) -> None:
            row = self._row(tree, session)
            _resolve(tree, row, fork.base)  # the turn may have been replaced since
            if row.kind == "response":
                tree.count_as_session(fork.base)
            tree.save_with_title(fork, title)

        self._add(_Addition(work, fork.id, source=session))
        return fork.info(title)

    def rename(self, session: str, title: str | None) -> SessionInfo:
        """Leaves `updated` alone, which orders the list and decides the session's age."""
        row = self._read(session, lambda _tree, row: row)

        def work(tree: Tree) -> None:
            tree.save_with_title(self._row(tree, session), title)

        self._add(_Addition(work, session, row.kind, source=session))
        return row.info(title)

    def info(self, session: str) -> SessionInfo:
        return self._read(session, Tree.info)

    def recent(self, limit: int | None = None, after: str | None = None) -> list[SessionInfo]:
        """Lists the most recently changed first. A session whose own record is damaged has only its id."""
        return [entry.info for entry in self.entries(limit, after)]

    def entries(self, limit: int | None = None, after: str | None = None) -> list[Entry]:
        """Like `recent`, with previews."""
        return Listing(self._owner, self._ids(after)).read(self._database, limit).entries

    def search(self, query: str, limit: int | None = None, after: str | None = None) -> Matches:
        """Finds the sessions whose title or turns contain `query`, ignoring case."""
        return Listing(self._owner, self._ids(after), query).read(self._database, limit)

    def turns(self, session: str) -> tuple[SessionInfo, list[Turn]]:
        """Returns the turns of every branch, oldest first."""
        return self._read(
            session, lambda tree, row: (tree.info(row), [tree.turn(one.rid) for one in tree.visible(row)])
        )

    def scan(self, session: str) -> tuple[SessionInfo, Iterator[Turn]]:
        """Like `turns`, but checks them all now and reads them as they are needed, with no transaction in between."""

        def check(tree: Tree, row: SessionRow) -> tuple[SessionInfo, list[Link]]:
            for link in (links := tree.visible(row)):
                tree.verify(link.rid)
            return tree.info(row), links

        def read_batch(links: list[Link], tree: Tree, _row: SessionRow) -> list[Turn]:
            if not all(tree.has(link.rid) for link in links):
                raise RequestError(f"Turns of session {session} were replaced while it was being read", code="conflict")
            return [tree.turn(link.rid) for link in links]

        info, links = self._read(session, check)
        return info, (turn for batch in _batches(links) for turn in self._read(session, partial(read_batch, batch)))

    def path(self, session: str, rid: str | None = None, trim: Callable[[Turn], Turn] | None = None) -> list[Turn]:
        """Returns the turns from the root to `rid`, or to the newest. `trim` makes all but the last one smaller."""

        def work(tree: Tree, row: SessionRow) -> list[Turn]:
            tip = _resolve(tree, row, rid)
            turns, size = [], 0
            for link in tree.path(tip):
                turn = tree.turn(link.rid)
                turns.append(turn := trim(turn) if trim and link.rid != tip else turn)
                size += len(msgspec.json.encode(turn.content)) + _LISTED_TOKEN_BYTES * len(turn.added)
                if size > _MAX_PATH_BYTES:
                    message = f"The conversation up to {tip} is over the limit of {_MAX_PATH_BYTES >> 20} MiB"
                    raise RequestError(message, param="session", code="request_too_large")
            return turns

        return self._read(session, work)

    def turn(self, session: str, rid: str) -> Turn:
        return self._read(session, lambda tree, row: tree.turn(_visible(tree, row.id, row.base, rid)))

    def append(self, session: str, turn: Turn, *, replace: bool = False, ancestors: Sequence[Turn] = ()) -> None:
        """With `replace`, the parent's other descendants are removed from the session.

        If it fails, `on_erased` gets the turn, and those of its `ancestors` that are no longer stored.
        """

        def work(tree: Tree) -> None:
            row = self._parent_row(tree, session, turn)
            if row.kind == "response":
                tree.count_as_session(row.newest)
            row, released = tree.detach_below(row, turn.parent) if replace and turn.parent else (row, [])
            tree.add(row._replace(kind="session"), turn)
            tree.erase_orphans(released)

        self._add(_Addition(work, session, "session", session, [*ancestors, turn]))

    def append_as_fork(self, session: str | None, turn: Turn, *, ancestors: Sequence[Turn] = ()) -> None:
        """Stores the turn as a stored response, which is a new session named by its rid. `session` holds its parent."""

        def work(tree: Tree) -> None:
            if session:
                self._parent_row(tree, session, turn)
            tree.save(row := self._new_row(turn.rid, turn.parent, "response"))
            tree.add(row, turn)

        self._add(_Addition(work, turn.rid, "response", session, [*ancestors, turn]))

    def delete(self, session: str, *, required_rid: str | None = None) -> None:
        """With `required_rid`, the session must have that turn of its own.

        A large session is erased in several transactions, so that other writes can come between them.
        """

        def step(left: list[str] | None, limit: int, tree: Tree) -> list[str] | None:
            if left is None:
                self._check_owner(tree, session)
                if required_rid:
                    _visible(tree, session, None, required_rid)
                left = tree.detach_session(session, limit)
            return left and tree.erase_orphans(left, limit)

        erasure = Erasure()
        left: list[str] | None = None
        try:
            while left != []:
                left = self._write(partial(step, left, _STEP_BYTES), erasure=erasure)
        except DiskFullError:
            with self._database.using_reserve():
                while left != []:
                    left = self._write(partial(step, left, _FULL_DISK_STEP_BYTES), erasure=erasure)
        finally:
            self._report(erasure)

    def save_reply(self, reply: SavedReply) -> None:
        """Also writes what the request has added, or raises. A failure to save only the reply is logged."""
        key, deferred = self._key, self._deferred
        assert key
        saving = _Addition(lambda tree: key.save_reply(tree.db, reply), key.id, "response")
        try:
            self._commit([deferred, saving] if deferred else [saving])
        except StokerError as error:
            if deferred:  # there may be room for it alone
                self._add_now(deferred)
            log.error("A reply could not be saved for retries: %s", error)

    def saved_reply(self) -> SavedReply | None:
        """Raises if the key came with another request, or if its write is stored but its reply is not."""
        return self._database.read(self._key.saved_reply) if self._key else None

    def retention(self) -> Retention:
        """Returns the limits in force."""
        return self._database.read(Retention.load) if self._database.file.exists() else DEFAULT

    def evictions(self) -> dict[tuple[str, str], int]:
        """Counts all evictions so far, by kind and reason. It is empty if the store cannot be read at once."""
        rows = self._database.peek("SELECT kind, reason, count FROM evictions UNION ALL SELECT '', '', 0")
        if not rows and self._database.file.exists():
            return {}
        counts = {(kind, reason): count for kind, reason, count in rows if isinstance(count, int)}
        return {labels: counts.get(labels, 0) for labels in EVICTION_LABELS}

    def prepare(self) -> None:
        """Upgrades the file, stores the limits that are set, and finishes any deletion that a crash cut short."""

        def work(tree: Tree) -> Eviction:
            erase_expired(tree.db)
            tree.erase_orphans(tree.detached())
            self._database.keep_reserve(tree.db)
            return Eviction(tree, self._configured, self._owner, "")

        if not (any(self._configured) or self._database.file.exists()):
            return
        try:
            self._write(work, create=True).log()
            if not all(limits := self.retention()):
                advice = "Set STOKER_SESSION_DAYS and STOKER_SESSION_SIZE once; a new store has 90 and 1G"
                log.warning("The session store can grow without bound: its retention is %s. %s", limits, advice)
        except DiskFullError as error:  # sessions can still be read and deleted
            log.warning("%s", error)

    def repair(self) -> None:
        """Rebuilds the file if SQLite's own structures are damaged."""
        self._database.repair()

    def owners(self) -> list[str]:
        """Returns everyone who has a session. Only the command line may show this."""
        query = "SELECT DISTINCT CAST(owner AS TEXT) FROM sessions ORDER BY owner"
        return self._database.read(lambda db: [owner for (owner,) in db.execute(query)])

    def _ids(self, after: str | None) -> list[str]:
        def work(db: sqlite3.Connection) -> list[str]:
            condition = "owner = :owner"
            if after:
                self._check_owner(Tree(db), after)
                condition += " AND (updated, id) < (SELECT updated, id FROM sessions WHERE id = :after)"
            query = f"SELECT id FROM sessions WHERE {condition} ORDER BY updated DESC, id DESC"
            return [str(session) for (session,) in db.execute(query, {"owner": self._owner, "after": after})]

        with _as_damaged_session(after):
            return self._read_or_repair(work)

    def _new_row(self, session: str, base: str | None, kind: Kind) -> SessionRow:
        now = time.time()
        return SessionRow(session, now, now, base, base, self._owner, kind)

    def _check_owner(self, tree: Tree, session: str) -> None:
        if not tree.owns(self._owner, session.encode(errors="replace").decode()):
            _check_id(session, "session.id")  # only now, since damage can give a session an invalid id
            raise RequestError(f"There is no session {session}", param="session.id", code="not_found")

    def _row(self, tree: Tree, session: str) -> SessionRow:
        self._check_owner(tree, session)
        return tree.session(session)

    def _parent_row(self, tree: Tree, session: str, turn: Turn) -> SessionRow:
        try:
            _resolve(tree, row := self._row(tree, session), turn.parent)
        except RequestError as error:
            message = f"{error} any more: it was deleted or replaced while this reply was being written"
            raise RequestError(message, param=error.param, code="conflict") from None
        return row

    def _read(self, session: str, work: Callable[[Tree, SessionRow], T]) -> T:
        def read(db: sqlite3.Connection) -> T:
            tree = Tree(db)
            return work(tree, self._row(tree, session))

        with _as_damaged_session(session):
            return self._read_or_repair(read)

    def _read_or_repair(self, read: Callable[[sqlite3.Connection], T]) -> T:
        """Reads again after a repair, since damage may lie in an index, which can be rebuilt."""
        try:
            return self._database.read(read)
        except DamageError as damage:
            if (seen := (self._database.file, str(damage))) in _damage_seen:
                raise
            _damage_seen.add(seen)
            log.warning("Checking the session store, because a read found that %s", damage)
        with suppress(DiskFullError):
            self._database.repair()
        return self._database.read(read)

    def _add(self, addition: _Addition) -> None:
        if not (key := self._key):
            return self._add_now(addition)

        def keyed(tree: Tree) -> None:
            key.record(tree.db, addition.written_id, addition.path[-1].rid if addition.path else None)
            addition.work(tree)

        self._deferred = addition._replace(work=keyed)
        return None

    def _add_now(self, addition: _Addition) -> None:
        def missing(db: sqlite3.Connection) -> Erasure:
            tree = Tree(db)
            for turn in addition.path:
                if not tree.has(turn.rid):
                    tree.erasure.add_unstored(db, turn)
            return tree.erasure

        try:
            self._commit([addition])
        except StokerError:
            self._report(self._database.read(missing))
            raise

    def _commit(self, additions: list[_Addition]) -> None:
        """Makes the additions in one transaction. Only the first can have a source."""

        def add(tree: Tree, addition: _Addition) -> Eviction:
            erase_expired(tree.db)
            addition.work(tree)
            eviction = Eviction(tree, self._configured, self._owner, addition.written_id)
            eviction.enforce(addition.kind)
            self._database.keep_reserve(tree.db)
            return eviction

        source = additions[0].source
        with _as_damaged_session(source):
            evictions = self._write(lambda tree: [add(tree, one) for one in additions], create=source is None)
        for eviction in evictions:
            eviction.log()

    def _write(self, work: Callable[[Tree], T], *, create: bool = False, erasure: Erasure | None = None) -> T:
        """Reports what it erased, unless the caller collects that in `erasure`."""

        def write(db: sqlite3.Connection, integrity_checked: bool = False) -> tuple[T, Erasure]:
            tree = Tree(db, integrity_checked, erasure)
            return work(tree), tree.erasure

        try:
            result, erased = self._database.write(write, create=create)
        except DamageError as damage:
            log.warning("Checking the session store, because a write found that %s", damage)
            self._database.repair()
            result, erased = self._database.write(partial(write, integrity_checked=True), create=create)
        if erasure is None:
            try:
                self._report(erased)
            except Exception:  # the write is committed, and a caller who saw an error would repeat it
                log.exception("The KV blocks of erased turns could not be erased")
        return result

    def _report(self, erasure: Erasure) -> None:
        for sequence in erasure.sequences():  # one at a time, since each branch repeats its whole prefix
            self._on_erased([sequence])


@contextmanager
def _as_damaged_session(session: str | None) -> Iterator[None]:
    try:
        yield
    except DamageError as damage:
        raise DamagedSessionError(f"Session {session} is damaged: {damage}. It can still be deleted") from None


def _batches(links: list[Link]) -> Iterator[list[Link]]:
    batch, size = [], 0
    for link in links:
        batch.append(link)
        size += link.size
        if size >= _BATCH_BYTES or link is links[-1]:
            yield batch
            batch, size = [], 0


def _check_id(value: str, param: str) -> None:
    if not _ID.fullmatch(value):
        raise RequestError(f"Invalid {param}: an id is 1 to 128 letters, digits, '-' and '_'", param=param)


def _resolve(tree: Tree, row: SessionRow, rid: str | None) -> str | None:
    if rid is None:
        return row.newest
    return None if rid == ROOT else _visible(tree, row.id, row.base, rid)


def _visible(tree: Tree, session: str, base: str | None, rid: str) -> str:
    _check_id(rid, "session.rid")
    if not tree.is_visible(session, base, rid):
        raise RequestError(f"Session {session} has no turn {rid}", param="session.rid", code="not_found")
    return rid
