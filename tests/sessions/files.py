"""Direct access to the session store's files."""

import sqlite3
from contextlib import closing
from pathlib import Path


def on_disk(folder):
    return b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())


def restore_version_1(home):
    folder = home / "data" / "sessions"
    folder.mkdir(parents=True)
    with closing(sqlite3.connect(folder / "sessions.sqlite3")) as db:
        db.executescript(Path(__file__).with_name("version_1.sql").read_text())
