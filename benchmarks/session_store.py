"""Measures the session store when it is large: the time, memory and longest hold of the GIL of each operation.

python -m benchmarks.session_store [MEGABYTES]
"""

import sqlite3
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import msgspec
import psutil

from stoker.sessions import views
from stoker.sessions.database import FILE_NAME
from stoker.sessions.records import Content, Turn
from stoker.sessions.retention import Retention
from stoker.sessions.store import SessionStore, new_id
from stoker.sessions.tree import SessionRow, Tree

TOKENS = list(range(1000, 1500))
_WORDS = "Twenty letters, süß "  # Text outside ASCII is slower to search.


def make_turn(parent: str | None, depth: int, characters: int) -> Turn:
    text = _WORDS * (characters // len(_WORDS))
    content = Content(model="m", tokenizer="t", prompt_tokens=1, sampling={}, prompt=text)
    return Turn(rid=new_id("turn"), parent=parent, created=0, shared=depth * len(TOKENS), added=TOKENS, content=content)


def write_sessions(file: Path, count: int, turns: int, characters: int) -> str:
    """Writes them in one transaction, which is much faster than the store's one for each turn."""
    with closing(sqlite3.connect(file)) as db, db:
        tree = Tree(db)
        for _ in range(count):
            tree.save(SessionRow(session := new_id("sess"), time.time(), time.time(), None, None, "", "session"))
            for depth in range(turns):
                row = tree.session(session)
                tree.add(row, make_turn(row.newest, depth, characters))
    return session


def export(store: SessionStore, session: str) -> int:
    return sum(map(len, views.export_json(*store.scan(session), msgspec.json.encode)))


def measure(name: str, work: Callable[[], object]) -> None:
    process = psutil.Process()
    before = peak = process.memory_info().rss
    started = last = time.perf_counter()
    cpu, stall = time.process_time(), 0.0
    (thread := threading.Thread(target=work)).start()
    while thread.is_alive():
        thread.join(0.01)
        stall, last = max(stall, time.perf_counter() - last - 0.01), time.perf_counter()
        peak = max(peak, process.memory_info().rss)
    times = f"{last - started:7.3f} s {time.process_time() - cpu:7.3f} CPU s"
    print(f"{name:40} {times} {(peak - before) / 1e6:5.0f} MB   stalled others for {stall:.3f} s", flush=True)


def measure_chats() -> None:
    """Measures a store of 500 chats, each with 10 turns of 1,500 characters."""
    with tempfile.TemporaryDirectory() as name:
        store = SessionStore(Path(name), Retention(), lambda _erased: None)
        store.create()
        write_sessions(Path(name) / FILE_NAME, 500, turns=10, characters=1500)
        measure("5,000 turns: list 100 sessions", lambda: store.entries(100))
        measure("5,000 turns: search them all", lambda: store.search("absent"))


def main(megabytes: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        file = folder / FILE_NAME
        store = SessionStore(folder, Retention(size=1 << 40), lambda _erased: None)
        small = store.create().id
        write_sessions(file, megabytes * 10, turns=10, characters=1500)
        large = write_sessions(file, 1, turns=megabytes // 2, characters=1_000_000)
        print(f"{file.stat().st_size / 1e6:.0f} MB, of which one session has {megabytes // 2} MB")

        measure("start", store.prepare)
        measure("list 1,000 sessions", lambda: store.recent(1000))
        measure("search until the budget ends", lambda: store.search("absent"))
        measure("count evictions", store.evictions)
        measure("export the large session", lambda: export(store, large))
        measure("add a turn", lambda: store.append(small, make_turn(None, 0, 1500)))
        with closing(sqlite3.connect(file)) as backup:
            backup.executescript("BEGIN; SELECT count(*) FROM turns")
            measure("add a turn during a backup", lambda: store.append(small, make_turn(None, 0, 1500)))
        full = SessionStore(folder, Retention(size=file.stat().st_size), lambda _erased: None)
        measure("add a turn to a full store", lambda: full.append(small, make_turn(None, 0, 50_000)))
        measure("check the file", store.repair)
        deleting = threading.Thread(target=measure, args=("delete the large session", lambda: store.delete(large)))
        deleting.start()
        time.sleep(1)
        measure("add a turn during that deletion", lambda: store.append(small, make_turn(None, 0, 1500)))
        deleting.join()


if __name__ == "__main__":
    measure_chats()
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
