import gzip
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from stoker.errors import StokerError
from stoker.sessions.database import FILE_NAME
from stoker.tasks.turns.store import check_store, open_store
from tests.servers import serving_here
from tests.sessions.files import execute, flip, on_disk, restore_released
from tests.sessions.turns import ids, start


def recorded(version):
    return json.loads(gzip.decompress(Path(__file__).with_name(f"version_{version}_replies.json.gz").read_bytes()))


RELEASED = recorded(1)
SESSIONS = {one["id"] for one in RELEASED["/v1/sessions"]["data"]}


def replies_now(paths):
    """Leaves out the fields that sessions and turns have gained."""
    with serving_here(SimpleNamespace(find=None)) as server:
        replies = {path: server.http.get(path).json() for path in paths}
    for listed in replies["/v1/sessions"]["data"]:
        del listed["preview"]
        assert listed.pop("title") is replies[f"/v1/sessions/{listed['id']}"].pop("title") is None
        assert all(turn.pop("warnings") == [] for turn in replies[f"/v1/sessions/{listed['id']}"]["turns"])
    return replies


def test_a_version_1_file_gives_the_replies_that_the_release_gave(home):
    folder = restore_released(home)
    contents = execute(folder, "SELECT rowid, * FROM contents")
    assert replies_now(RELEASED) == RELEASED
    assert execute(folder, "SELECT rowid, * FROM contents") == contents
    assert execute(folder, "SELECT kind, count(*) FROM sessions GROUP BY kind") == [("response", 2), ("session", 6)]
    assert execute(folder, "SELECT count(*) FROM turns WHERE kind = 'response'") == [(3,)]
    assert ids(open_store("ada")) == set()

    for session in SESSIONS:
        open_store().delete(session)
    assert not any(word in on_disk(folder) for word in (b"branch", b"words", b"Outlives", b"base64", b"salt"))


def test_a_version_2_file_keeps_everything_and_takes_titles(home):
    folder, replies = restore_released(home, 2), recorded(2)
    tables = "turns", "contents", "idempotency_keys", "replies", "retention"
    rows = [execute(folder, f"SELECT rowid, * FROM {table}") for table in tables]
    assert all(rows)
    assert replies_now(replies) == replies
    assert [execute(folder, f"SELECT rowid, * FROM {table}") for table in tables] == rows
    assert open_store().retention() == (36500, 2 << 30)
    assert [entry.preview for entry in open_store("ada").entries()] == ["Private words"]

    for store in (open_store(), open_store("ada")):
        for session in ids(store):
            store.rename(session, "Titled words")
            assert store.turns(session)[0].title == "Titled words"
            store.delete(session)
    assert b"words" not in on_disk(folder)


def test_a_version_2_file_with_a_damaged_schema_is_repaired_and_upgraded(home):
    flip(restore_released(home, 2), b"shared INTEGER NOT NULL")
    assert replies_now(recorded(2)) == recorded(2)


def test_an_upgraded_store_evicts_nothing_until_a_limit_is_set(home, monkeypatch, caplog):
    execute(restore_released(home), "UPDATE sessions SET updated = 1e9")
    check_store()
    assert "STOKER_SESSION_DAYS" in caplog.text
    new = start(open_store(), "from a shell without the variables")
    assert ids(open_store()) == {*SESSIONS, new}

    monkeypatch.setenv("STOKER_SESSION_DAYS", "90")
    assert {open_store().create().id, new} == ids(open_store())
    assert open_store().retention() == (90, None)


def test_an_upgrade_that_is_killed_leaves_version_1(home):
    folder = restore_released(home)
    before = execute(folder, "SELECT * FROM sqlite_master"), execute(folder, "SELECT * FROM sessions")
    program = """
import os
from stoker.sessions import schema
from stoker.tasks.turns.store import check_store
add = schema._add_checksums
schema._add_checksums = lambda db: (db.execute("PRAGMA cache_size = 1"), add(db), os._exit(7))
check_store()
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 7
    assert execute(folder, "PRAGMA user_version") == [(1,)]
    assert (execute(folder, "SELECT * FROM sqlite_master"), execute(folder, "SELECT * FROM sessions")) == before
    assert ids(open_store()) == SESSIONS


@pytest.mark.parametrize("upgraded_first", [False, True])
def test_damage_to_a_turn_of_version_1_costs_its_session(home, upgraded_first):
    folder = restore_released(home)
    if upgraded_first:
        check_store()
    flip(folder, b'"Raw words"', offset=int(upgraded_first))  # Without a checksum, only broken JSON shows.
    damaged = []
    for session in SESSIONS:
        try:
            open_store().turns(session)
        except StokerError as error:
            damaged.append((session, str(error)))
    ((session, message),) = damaged
    assert message.startswith(f"Session {session} is damaged")
    open_store().delete(session)
    assert b"aw words" not in (folder / FILE_NAME).read_bytes()
