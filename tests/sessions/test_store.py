import json
import random
import re
import sqlite3
import struct
import subprocess
import sys
import threading
from contextlib import closing

import pytest
from typer.testing import CliRunner

from stoker.cli.commands.sessions import app
from stoker.errors import RequestError, StokerError
from stoker.sessions import store as store_module
from stoker.sessions.database import FILE_NAME, Database
from stoker.sessions.records import tokens_of
from stoker.sessions.schema import VERSION
from stoker.sessions.store import SessionStore
from stoker.sessions.tree import Tree
from stoker.tasks.turns.history import trim
from stoker.tasks.turns.store import open_store
from tests.servers import wait_until
from tests.sessions.files import execute, flip, on_disk, restore_version_1
from tests.sessions.turns import ids, open_in, respond, say, start, texts, turn


def test_random_operations_match_a_reference_and_leave_no_deleted_data(store, tmp_path):
    """In the reference, each session holds its own copy of every path."""
    rng, sessions, words = random.Random(5), {}, {}
    for step in range(160):
        session = rng.choice(list(sessions)) if sessions else None
        paths = sessions.get(session, {})
        rid, action = rng.choice(list(paths)) if paths else None, rng.random()
        if session is None or action < 0.05:
            sessions[store.create().id] = {}
        elif action < 0.2 and rid:
            sessions[store.fork(session, rid).id] = {one: paths[one] for one in paths[rid]}
        elif action < 0.3:
            store.delete(session)
            del sessions[session]
        else:
            replace = bool(rid) and action < 0.45
            text = f"<word {step}>" * rng.choice([1, 5, 40, 300])
            new = say(store, session, text, [0xABCD0000 + step] * 3, rid, replace=replace)
            words[new] = step
            kept = {one: path for one, path in paths.items() if not (replace and rid in path[:-1])}
            sessions[session] = kept | {new: [*paths.get(rid, ()), new]}

    assert len(sessions) > 3
    for session, paths in sessions.items():
        assert {one.rid for one in store.turns(session)[1]} == paths.keys()
        for rid, path in paths.items():
            assert tokens_of(store.path(session, rid)) == [0xABCD0000 + words[one] for one in path for _ in range(3)]
    alive, data = {words[rid] for paths in sessions.values() for rid in paths}, on_disk(tmp_path)
    assert 10 < len(alive) < len(words) - 10
    assert {int(step) for step in re.findall(rb"<word (\d+)>", data)} == alive
    assert {step for step in words.values() if struct.pack("<2I", *[0xABCD0000 + step] * 2) in data} == alive


def test_text_is_stored_only_in_overflow_pages(store, tmp_path):
    session = store.create().id
    for size in range(1, 400, 13):
        say(store, session, "secret " * size)
    data = (tmp_path / "sessions" / FILE_NAME).read_bytes()
    size = int.from_bytes(data[16:18])
    # An overflow page opens with the number of the next, and a b-tree page with its type.
    first_bytes = {data[start] for start in range(0, len(data), size) if b"secret" in data[start : start + size]}
    assert first_bytes == {0}


def test_a_fork_copies_nothing_and_outlives_its_origin(store, tmp_path, erased):
    origin = store.create().id
    first = say(store, origin, "shared words", [1, 2, 3])
    say(store, origin, "private words", [4, 5])
    say(store, origin, "rewritten words", [6], shared=2)
    fork = store.fork(origin, first).id
    say(store, fork, "later", [7])
    assert on_disk(tmp_path).count(b"shared words") == 1

    store.delete(origin)
    assert texts(store.path(fork)) == ["shared words", "later"]
    assert b"private words" not in on_disk(tmp_path)
    assert {(tuple(one.token_ids), one.keep) for one in erased} == {((1, 2, 3, 4, 5), 3), ((1, 2, 6), 2)}
    store.delete(fork)
    assert erased[-1] == ("t", [1, 2, 3, 7], 0, "", ())
    assert b"words" not in on_disk(tmp_path)


def test_a_branch_can_start_before_the_first_turn(store):
    session = store.create().id
    first = say(store, session, "first")
    say(store, session, "again", rid="root")
    assert (texts(store.path(session)), texts(store.path(session, first))) == (["again"], ["first"])


def test_two_writers_get_two_branches_or_a_conflict(store):
    session = store.create().id
    root = say(store, session, "root")
    one, two = (turn(store.path(session), text, [2]) for text in ("one", "two"))
    store.append(session, one)
    store.append(session, two)
    assert texts(store.path(session, one.rid)) == ["root", "one"]
    assert texts(store.path(session)) == ["root", "two"]

    late = turn(store.path(session), "late", [3])
    say(store, session, "instead", rid=root, replace=True)
    with pytest.raises(RequestError, match="deleted or replaced") as refusal:
        store.append(session, late)
    assert refusal.value.code == "conflict"
    assert texts(store.turns(session)[1]) == ["root", "instead"]


def test_another_owners_session_looks_like_a_missing_one(folder):
    ada, others = open_in(folder, "ada"), [open_in(folder, "bob"), open_in(folder)]
    session, response = start(ada, "words"), respond(ada, "words")
    calls = [
        *(getattr(SessionStore, name) for name in ("info", "turns", "path", "fork", "delete")),
        lambda store, name: store.recent(after=name),
        lambda store, name: store.search("words", after=name),
        lambda store, name: store.rename(name, "mine"),
        lambda store, name: store.turn(name, name),
        lambda store, name: store.append(name, turn([], "more", [1])),
        lambda store, name: store.append_as_fork(name, turn([], "more", [1])),
    ]

    def refusal(call, store, name):
        with pytest.raises(RequestError) as raised:
            call(store, name)
        return str(raised.value).replace(name, "ID"), raised.value.code, raised.value.param

    for other in others:
        own = start(other, "own")
        for call in calls:
            assert refusal(call, other, session) == refusal(call, other, response) == refusal(call, other, "absent")
        with pytest.raises(RequestError, match="has no turn"):
            other.fork(own, response)
        assert (ids(other), other.search("words").entries) == ({own}, [])
    assert ids(ada) == {session, response}


def test_files_are_private_and_made_only_by_a_write(store, tmp_path):
    folder = tmp_path / "sessions"
    assert store.recent() == []
    with pytest.raises(RequestError, match="no session"):
        store.delete("absent")
    assert not folder.exists()
    folder.mkdir(0o755)
    store.create()
    assert [path.stat().st_mode & 0o077 for path in (folder, folder / FILE_NAME)] == [0, 0]
    with closing(sqlite3.connect(folder / FILE_NAME)) as db:
        assert db.execute("PRAGMA journal_mode").fetchone() == ("wal",)


@pytest.mark.parametrize("foreign", [False, True], ids=["junk", "another program's"])
def test_a_file_that_is_not_a_store_is_moved_aside(store, tmp_path, caplog, foreign):
    folder = tmp_path / "sessions"
    folder.mkdir()
    if foreign:
        with closing(sqlite3.connect(folder / FILE_NAME)) as db:
            db.execute("CREATE TABLE sessions (other)")
    else:
        (folder / FILE_NAME).write_bytes(random.Random(1).randbytes(5000))
    before = (folder / FILE_NAME).read_bytes()
    with pytest.raises(RequestError, match="no session"):
        store.path("any")
    assert "not a session store" in caplog.text
    assert [file.read_bytes() for file in folder.glob("*.unreadable-*")] == [before]
    say(store, store.create().id, "works again")


def test_a_newer_schema_is_refused_and_left_alone(store, tmp_path):
    store.create()
    with closing(sqlite3.connect(tmp_path / "sessions" / FILE_NAME)) as db:
        db.execute(f"PRAGMA user_version = {VERSION + 1}")
    before = on_disk(tmp_path)
    with pytest.raises(StokerError, match=f"schema version {VERSION + 1}"):
        store.create()
    assert on_disk(tmp_path) == before


def test_a_reader_delays_no_write_and_deleted_text_goes_when_it_ends(store, folder):
    session = start(store, "secret words")
    with closing(sqlite3.connect(folder / FILE_NAME, isolation_level=None)) as backup:
        backup.execute("BEGIN")
        assert backup.execute("SELECT count(*) FROM turns").fetchone() == (1,)

        def write():
            store.delete(session)
            for _ in range(3):
                start(store, "later")

        (writer := threading.Thread(target=write)).start()
        writer.join(60)  # If each of the seven writes waited for the reader, they would take 210 s.
        assert len(store.recent()) == 3
        assert backup.execute("SELECT count(*) FROM turns").fetchone() == (1,)
        backup.execute("COMMIT")
        wait_until(lambda: (folder / f"{FILE_NAME}-wal").stat().st_size == 0)
        assert b"secret words" not in on_disk(folder)


def test_the_documented_backup_can_be_restored(folder, tmp_path):
    store = open_in(folder, "ada", days=3650)
    store.delete(start(store, "gone"))
    say(store, session := start(store, "first"), "second")
    (restored := tmp_path / "restored").mkdir()
    execute(folder, "VACUUM INTO ?", str(restored / FILE_NAME))
    opened = open_in(restored, "ada")
    assert (opened.turns(session), opened.retention().days) == (store.turns(session), 3650)
    opened.delete(session)
    assert b"second" not in on_disk(restored)


def test_a_slow_write_blocks_no_read(store, folder):
    session, writing, done = start(store, "words"), threading.Event(), threading.Event()

    def slowly(db):
        db.execute("DELETE FROM sessions")
        writing.set()
        done.wait(60)

    (writer := threading.Thread(target=Database(folder, print).write, args=(slowly,))).start()
    try:
        assert writing.wait(60)
        assert (ids(store), texts(store.path(session)), sum(store.evictions().values())) == ({session}, ["words"], 0)
        assert store.evictions()
    finally:
        done.set()
        writer.join()


def test_a_scan_holds_a_few_turns_and_notices_a_change(store):
    session = store.create().id
    rids = [say(store, session, f"{index}" * 600_000) for index in range(5)]
    info, turns = store.scan(session)
    assert (info, list(turns)) == store.turns(session)

    _, turns = store.scan(session)
    assert next(turns).rid == rids[0]
    say(store, session, "instead", rid=rids[1], replace=True)
    assert next(turns).rid == rids[1]
    with pytest.raises(RequestError, match="replaced while"):
        next(turns)


def test_a_conversation_has_a_limit_that_repeated_settings_do_not_count_toward(store, monkeypatch):
    session = store.create().id
    for _ in range(4):
        say(store, session, "words", chat={"tools": ["x" * 400_000], "continues": False})
    monkeypatch.setattr(store_module, "_MAX_PATH_BYTES", 1 << 20)
    with pytest.raises(RequestError, match="limit of 1 MiB"):
        store.path(session)
    assert ["tools" in one.content.chat for one in store.path(session, trim=trim)] == [False, False, False, True]


def test_a_deletion_that_is_cut_short_is_finished_at_the_next_start(store, folder, monkeypatch):
    session = start(store, "secret words")
    say(store, session, "last words")
    erase = Tree.erase_orphans

    def erase_one(tree, candidates, _limit):
        if len(candidates) == 1:
            raise KeyboardInterrupt
        return erase(tree, candidates, 1)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Tree, "erase_orphans", erase_one)
        store.delete(session)
    assert (ids(store), b"secret words" in on_disk(folder)) == (set(), True)
    store.prepare()
    assert b"words" not in on_disk(folder)


WRITER = """
import sys
from pathlib import Path
from stoker.sessions.records import Content, Turn
from stoker.sessions.retention import Retention
from stoker.sessions.store import SessionStore, new_id

store = SessionStore(Path(sys.argv[1]), Retention(), print)
session, parent = store.create().id, None
for count in range(5000):
    content = Content(model="m", tokenizer="t", prompt_tokens=1, sampling={}, prompt="x" * 9000)
    turn = Turn(rid=new_id("turn"), parent=parent, created=0, shared=count, added=[count], content=content)
    store.append(session, turn)
    print(session, parent := turn.rid, flush=True)
"""


def test_processes_share_a_store_and_may_be_killed_in_mid_write(store, tmp_path):
    command = [sys.executable, "-c", WRITER, tmp_path / "sessions"]
    writers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    acknowledged = []
    for count, writer in zip((3, 8, 15), writers, strict=True):
        with writer:
            lines = [writer.stdout.readline() for _ in range(count)]
            writer.kill()
            acknowledged.append([line.split() for line in [*lines, *writer.stdout] if line.endswith("\n")])
    for count, lines in zip((3, 8, 15), acknowledged, strict=True):
        assert len(lines) >= count
        assert tokens_of(store.path(*lines[-1])) == list(range(len(lines)))


def test_the_command_line(home):
    def run(*arguments):
        return subprocess.run([sys.executable, "-m", "stoker", "sessions", *arguments], capture_output=True, text=True)

    restore_version_1(home)
    (session,) = (info.id for info in open_store().recent())
    assert run("list").stdout.split()[0] == session
    assert "user: My name is Ada." in run("show", session).stdout
    exported = json.loads(run("export", session).stdout)
    assert exported["turns"][0]["token_ids"] == open_store().path(session)[0].added
    assert run("delete", session).returncode == 0
    assert b"Ada" not in on_disk(home)
    missing = run("show", session)
    assert (missing.returncode, missing.stderr) == (1, f"stoker: There is no session {session}\n")


def test_the_command_line_reaches_named_keys_and_damaged_sessions(home):
    def run(*arguments):
        result = CliRunner().invoke(app, arguments)
        return result.exit_code, result.stdout, result.stderr

    folder = home / "data" / "sessions"
    ada = open_in(folder, "ada", days=3650)
    sound, damaged = start(ada, "sound words"), start(ada, "damaged words")
    assert run("retention")[1] == "3650 days, 1.0 GiB\n"
    assert run("check") == (0, "", "stoker: no session is damaged\n")
    flip(folder, b"damaged words")

    assert run("list") == (0, "", "stoker: named keys have sessions too, which --key-name lists: ada\n")
    listed = [line.split("  ")[::2] for line in run("list", "--key-name", "ada")[1].splitlines()]
    assert listed == [[damaged, "(damaged)"], [sound, "sound words"]]
    status, _, complaint = run("check")
    assert (status, damaged in complaint, sound in complaint) == (1, True, False)
    assert json.loads(run("export", sound, "--key-name", "ada")[1])["turns"][0]["prompt"] == "sound words"
    assert run("delete", damaged)[0] == 1
    assert run("delete", damaged, "--key-name", "ada")[0] == 0
    assert ids(ada) == {sound}
