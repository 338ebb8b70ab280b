import pytest

from stoker.errors import StokerError
from stoker.sessions import retention
from stoker.sessions.database import FILE_NAME
from stoker.sessions.records import SavedReply
from stoker.sessions.retention import Retention
from stoker.sessions.schema import VERSION
from stoker.tasks.turns.store import check_store, open_store
from tests.sessions.files import execute, make_older, on_disk
from tests.sessions.turns import ids, open_in, respond, say, start, texts

SIZE = 1_000_000
LARGE = "x" * 200_000  # Four fit.


def counted(store):
    return {labels: count for labels, count in store.evictions().items() if count}


def test_old_sessions_are_evicted_logged_and_counted(store, folder, caplog):
    assert set(store.evictions().values()) == {0}
    old, response, kept = start(store, "stale words"), respond(store, "stale words"), start(store, "fresh")
    for session, days in ((old, 91), (response, 91), (kept, 89)):
        make_older(folder, session, days)
    open_in(folder, "ada").create()
    assert ids(store) == {kept}
    assert b"stale words" not in on_disk(folder)
    assert counted(store) == {("session", "age"): 1, ("response", "age"): 1}
    assert (old in caplog.text, response in caplog.text, "stale" in caplog.text) == (True, True, False)


def test_a_full_store_evicts_the_least_recently_changed(folder):
    store = open_in(folder, size=SIZE)
    made = [start(store, LARGE) for _ in range(6)]
    assert ids(store) == set(made[2:])
    assert (folder / FILE_NAME).stat().st_size <= SIZE
    with pytest.raises(StokerError, match="STOKER_SESSION_SIZE"):
        say(store, made[-1], "x" * SIZE)
    assert (ids(store), counted(store)) == (set(made[2:]), {("session", "size"): 2})


def test_only_a_process_that_sets_a_limit_changes_it(home, monkeypatch, caplog):
    with monkeypatch.context() as server:
        server.setenv("STOKER_SESSION_DAYS", "3650")
        check_store()
    old = start(open_store(), "words")
    make_older(home / "data" / "sessions", old, 3000)
    check_store()
    open_store().create()
    monkeypatch.setenv("STOKER_SESSION_SIZE", "2G")
    open_store().create()
    assert (open_store().retention(), old in ids(open_store())) == ((3650, 2 << 30), True)
    assert "changed from 3650 days, 1.0 GiB to 3650 days, 2.0 GiB" in caplog.text

    monkeypatch.setenv("STOKER_SESSION_DAYS", "0.5")
    assert (open_store().retention().days, old in ids(open_store())) == (3650, True)  # Reading changes nothing.
    open_store().create()
    assert (open_store().retention().days, old in ids(open_store())) == (0.5, False)


@pytest.mark.parametrize("setting", ["DAYS=0", "DAYS=-1", "DAYS=soon", "DAYS=nan", "SIZE=0", "SIZE=big"])
def test_a_bad_limit_fails_the_check(home, monkeypatch, setting):
    name, value = f"STOKER_SESSION_{setting}".split("=")
    monkeypatch.setenv(name, value)
    with pytest.raises(StokerError, match=name):
        check_store()


def test_the_check_creates_nothing_and_refuses_a_newer_schema(home):
    check_store()
    assert not home.exists()
    open_store().create()
    execute(home / "data" / "sessions", f"PRAGMA user_version = {VERSION + 1}")
    with pytest.raises(StokerError, match="Upgrade Stoker"):
        check_store()


def test_damaged_limits_evict_nothing(store, folder):
    old = start(store, "words")
    make_older(folder, old, 1)
    execute(folder, "UPDATE retention SET days = 1e-300")
    store.create()
    assert (store.retention(), old in ids(store)) == (Retention(), True)


def test_stored_responses_never_push_out_a_session(folder):
    store = open_in(folder, size=SIZE)
    sessions = [start(store, LARGE) for _ in range(2)]
    responses = [respond(store, LARGE) for _ in range(4)]
    assert ids(store) == {*sessions, *responses[2:]}
    sessions += [start(store, LARGE) for _ in range(2)]
    assert ids(store) == set(sessions)
    with pytest.raises(StokerError, match="no room"):
        respond(store, LARGE)

    say(store, sessions[-1], "x" * 130_000)  # The sessions now fill the store, and responses keep a tenth beyond it.
    responses = [respond(store, "x" * 30_000) for _ in range(5)]
    say(store, sessions[0], "more")
    assert ids(store) == {*sessions, *responses[2:]}
    assert SIZE < (folder / FILE_NAME).stat().st_size <= 1.1 * SIZE
    assert counted(store).keys() == {("response", "size")}


@pytest.mark.parametrize("fork", [False, True])
def test_a_response_that_a_session_builds_on_counts_as_a_session(folder, fork):
    store = open_in(folder, size=SIZE)
    first = respond(store, LARGE)
    session = store.fork(first).id if fork else first
    say(store, session, "more")
    for _ in range(5):
        respond(store, LARGE)
    assert texts(store.path(session)) == [LARGE, "more"]


@pytest.mark.parametrize("write", [start, respond])
def test_the_owner_who_uses_the_most_loses_data_first(folder, write):
    ada, bob = open_in(folder, "ada", size=SIZE), open_in(folder, "bob")
    oldest = write(ada, LARGE)
    bobs = [write(bob, LARGE) for _ in range(5)]
    assert (ids(ada), ids(bob)) == ({oldest}, set(bobs[2:]))
    with pytest.raises(StokerError, match="no room"):
        write(bob, LARGE * 4)
    newest = write(ada, LARGE)
    assert (ids(ada), len(ids(bob) & set(bobs))) == ({oldest, newest}, 2)


def test_saved_replies_are_evicted_first_and_their_keys_still_guard(folder):
    store, keyed = open_in(folder, size=SIZE), open_in(folder, key="key")
    kept = {start(store, LARGE), respond(store, LARGE), respond(keyed, LARGE)}
    keyed.save_reply(SavedReply(200, [], LARGE.encode()))
    kept.add(respond(store, LARGE))
    assert (ids(store), counted(store)) == (kept, {("reply", "size"): 1})
    with pytest.raises(StokerError, match="has already stored"):
        keyed.saved_reply()


def test_one_write_evicts_a_bounded_amount(store, folder, monkeypatch):
    monkeypatch.setattr(retention, "_MAX_EVICTIONS", 2)
    for session in [store.create().id for _ in range(3)]:
        make_older(folder, session, 91)
    for evicted in (2, 3):
        store.create()
        assert counted(store) == {("session", "age"): evicted}


def test_a_size_that_lacks_its_unit_is_refused(monkeypatch):
    monkeypatch.setenv("STOKER_SESSION_SIZE", "10")
    with pytest.raises(StokerError, match="is 10 bytes"):
        retention.Retention.from_environment()
