"""Direct access to the session store's files."""

import gzip
import sqlite3
from contextlib import closing
from pathlib import Path

from stoker.sessions.database import FILE_NAME
from stoker.sessions.tree import Tree


def on_disk(folder):
    return b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())


def restore_version_1(home):
    folder = home / "data" / "sessions"
    folder.mkdir(parents=True)
    with closing(sqlite3.connect(folder / FILE_NAME)) as db:
        db.executescript(Path(__file__).with_name("version_1.sql").read_text())


def restore_released(home, version=1):
    """Restores the very file that a server of that schema version wrote. Like what it answered, it never changes.

    Each has branches, forks, a resumed turn, a raw turn, stored responses, and turns whose session was deleted.
    Version 1 also has images. Version 2 has a session of the key `ada`, a saved reply and limits.
    """
    folder = home / "data" / "sessions"
    folder.mkdir(parents=True)
    (folder / FILE_NAME).write_bytes(
        gzip.decompress(Path(__file__).with_name(f"version_{version}.sqlite3.gz").read_bytes())
    )
    return folder


def execute(folder, query, *values):
    with closing(sqlite3.connect(folder / FILE_NAME)) as db, db:
        return db.execute(query, values).fetchall()


def make_older(folder, session, days):
    with closing(sqlite3.connect(folder / FILE_NAME)) as db, db:
        row = Tree(db).session(session)
        Tree(db).save(row._replace(updated=row.updated - days * 86400))


def flip(folder, found, offset=0, bit=3):
    """Flips a bit at `offset` from the only copy of the bytes `found`."""
    data = bytearray((folder / FILE_NAME).read_bytes())
    assert data.count(found) == 1
    data[data.index(found) + offset] ^= 1 << bit
    (folder / FILE_NAME).write_bytes(data)
