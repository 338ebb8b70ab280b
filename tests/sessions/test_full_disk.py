"""Runs on a small tmpfs, in a mount namespace of its own."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from stoker.sessions.database import DiskFullError
from stoker.sessions.records import SavedReply
from tests.extras import lacking
from tests.sessions.files import on_disk
from tests.sessions.turns import ids, open_in, say, start, texts, turn


@pytest.mark.slow
def test_on_a_full_disk_only_writes_fail(tmp_path):
    unshare = ["unshare", "--mount", *["--map-root-user"] * bool(os.getuid())]
    mounted = [*unshare, "sh", "-c", 'mount -t tmpfs -o size=8m tmpfs "$0" && exec "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        lacking("`unshare` cannot mount a tmpfs here")
    subprocess.run([*mounted, sys.executable, "-m", __name__, tmp_path], cwd=Path(__file__).parents[2], check=True)


def fill(disk):
    with (disk / "filler").open("ab", buffering=0) as file, suppress(OSError):
        while True:
            file.write(bytes(4096))
    assert shutil.disk_usage(disk).free == 0


def filled_by_another_program(disk):
    erased = []
    store = open_in(disk / "sessions", erased=erased)
    large, small = store.create().id, start(store, "small words")
    for index in range(20):  # Together they are several times the reserve.
        say(store, large, "large words " * 10_000, [index])
    long = store.create().id
    for index in range(150):
        keyed = open_in(disk / "sessions", key=str(index))
        keyed.append(long, turn([], "long words", [index]))
        keyed.save_reply(SavedReply(200, [], b"long words" * 500))
    kept = start(store, "kept words " * 10_000)

    for doomed, words in ((large, b"large words"), (small, b"small words"), (long, b"long words")):
        fill(disk)
        store.prepare()
        assert {doomed, kept} <= ids(store)
        assert list(store.scan(doomed)[1]) == store.turns(doomed)[1]
        for write in (store.create, lambda: say(store, kept, "more")):
            with pytest.raises(DiskFullError, match="is full"):
                write()
        assert erased.pop().token_ids == [1, 1]  # The KV of the turn that could not be stored is erased too.
        store.delete(doomed)
        assert doomed not in ids(store)
        assert words not in on_disk(disk)
    assert [sequence.token_ids for sequence in erased[:2]] == [list(range(20)), [1]]
    assert texts(store.path(kept)) == ["kept words " * 10_000]


def filled_by_the_store(disk):
    store, stored = open_in(disk / "sessions"), []
    for size in (300_000, 20_000, 100):
        with suppress(DiskFullError):
            while True:
                stored.append((start(store, "x" * size), size))
    assert len(stored) > 10
    assert [len(store.path(session)[0].content.prompt) for session, _ in stored] == [size for _, size in stored]
    for session, _ in stored[:3]:
        store.delete(session)
    start(store, "x" * 300_000)


if __name__ == "__main__":
    root = Path(sys.argv[1])
    filled_by_another_program(root)
    shutil.rmtree(root / "sessions")
    (root / "filler").unlink()
    filled_by_the_store(root)
