import random
import re
import struct

import pytest
from msgspec.structs import replace

from stoker.errors import StokerError
from stoker.sessions.database import FILE_NAME
from stoker.sessions.retention import Retention
from stoker.sessions.schema import PAGE_BYTES
from stoker.sessions.store import DamagedSessionError, SessionStore
from stoker.tasks.turns.store import drop_cached_blocks
from tests.sessions.files import execute, flip, make_older, on_disk
from tests.sessions.turns import ids, open_in, say, start, texts

TOKENS = list(range(7000, 7040))


@pytest.mark.parametrize("by_retention", [False, True], ids=["deleted", "evicted"])
@pytest.mark.parametrize(
    ("found", "intact_tokens"),
    [(b"1000 euros", 40), (b'"pay', 40), (struct.pack("<2I", 7030, 7031), 30)],
    ids=["text", "JSON", "token"],
)
def test_a_damaged_turn_costs_only_those_who_share_it(store, folder, erased, found, intact_tokens, by_retention):
    other, session = start(store, "other"), store.create().id
    first = say(store, session, "first", [1, 2])
    early = store.fork(session).id
    say(store, session, "pay 1000 euros", TOKENS, cache_salt="salt")
    late = store.fork(session).id
    flip(folder, found)

    for name in (session, late):
        for read in (store.path, store.turns, store.scan):
            with pytest.raises(DamagedSessionError, match=f"Session {name} is damaged"):
                read(name)
    assert texts(store.path(early)) == texts(store.path(session, first)) == ["first"]
    assert ids(store) == {other, session, early, late}

    for name in (session, late):
        make_older(folder, name, 91) if by_retention else store.delete(name)
    say(store, other, "more")
    assert ids(store) == {other, early}
    assert b"euros" not in on_disk(folder)
    (sequence,) = erased
    assert (sequence.tokenizer, sequence.cache_salt) == ("t", "salt")
    assert sequence.token_ids[: 2 + intact_tokens] == [1, 2, *TOKENS[:intact_tokens]]


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE turns SET shared = 0 WHERE rid = :rid",
        "UPDATE turns SET parent = NULL WHERE rid = :rid",
        "UPDATE turns SET parent = rid WHERE rid = :rid",
        "UPDATE turns SET session = 'lost' || :rid WHERE rid = :rid",
        "UPDATE sessions SET newest = NULL WHERE newest = :rid",
        "UPDATE sessions SET updated = 9e999 WHERE newest = :rid",
        "UPDATE contents SET added = 5 WHERE rid = :rid",
        "DELETE FROM contents WHERE rid = :rid",
    ],
)
def test_damage_outside_the_text_is_found_too(store, folder, change):
    other, session = start(store, "other"), start(store, "secret")
    execute(folder, change.replace(":rid", repr(say(store, session, "second"))))
    with pytest.raises(DamagedSessionError, match=session):
        store.turns(session)
    assert {int(info.updated) >= 0 for info in store.recent()} == {True}
    store.delete(session)
    assert (ids(store), texts(store.path(other))) == ({other}, ["other"])
    assert not re.search(b"secret|second", on_disk(folder))


def test_a_damaged_pointer_does_not_erase_the_turn_that_it_points_into(store, folder):
    victim, damaged = start(store, "v" * 5000), start(store, "d" * 5000)
    data = bytearray((folder / FILE_NAME).read_bytes())
    into, origin = (data.index(letter * (PAGE_BYTES - 4)) - 4 for letter in (b"v", b"d"))
    data[origin : origin + 4] = data[into : into + 4]
    (folder / FILE_NAME).write_bytes(data)
    store.delete(damaged)
    assert texts(store.path(victim)) == ["v" * 5000]
    assert b"ddddd" not in on_disk(folder)


@pytest.mark.parametrize("table", ["turns", "contents"])
def test_a_new_turn_is_not_lost_in_a_damaged_page(store, folder, table):
    session = start(store, "first")
    ((page,),) = execute(folder, "SELECT rootpage FROM sqlite_master WHERE name = ?", table)
    data = bytearray((folder / FILE_NAME).read_bytes())
    data[(page - 1) * PAGE_BYTES + 4] ^= 2  # the page's count of rows
    (folder / FILE_NAME).write_bytes(data)
    new = start(store, "new")
    store.repair()
    assert (texts(store.path(session)), texts(store.path(new))) == (["first"], ["new"])


def test_a_damaged_schema_is_restored(store, folder):
    session = start(store, "words")
    flip(folder, b"shared INTEGER NOT NULL")
    assert texts(store.path(session)) == ["words"]


def test_a_turn_that_another_rows_damaged_rowid_displaces_is_kept_in_a_copy(store, folder):
    first = store.create().id
    rid = say(store, first, "first")
    say(store, first, "second")
    start(store, "intact")
    data = bytearray((folder / FILE_NAME).read_bytes())
    # A cell has the rowid, and then a header of ten bytes. Rowid 1 becomes 3, which is that of the intact turn.
    (cell,) = re.finditer(b"\x01\x0a.{9}" + rid.encode(), data, re.DOTALL)
    data[cell.start()] ^= 2
    (folder / FILE_NAME).write_bytes(data)
    store.repair()
    (copy,) = folder.glob("*.damaged-*")
    assert b"intact" in copy.read_bytes()


@pytest.mark.parametrize("offset", range(-12, -7))
def test_a_session_whose_row_is_destroyed_can_still_be_erased(store, folder, offset):
    """The flips hit the header that says how long the row's values are."""
    session = start(store, "<word>")
    flip(folder, (session + store.info(session).newest).encode(), offset, bit=0)
    store.repair()
    for listed in ids(store):
        store.delete(listed)
    assert list(folder.glob("*.damaged-*")) or b"<word>" not in on_disk(folder)


@pytest.mark.parametrize("flips", [12, pytest.param(150, marks=pytest.mark.slow)])
def test_no_flipped_bit_gives_a_wrong_turn_or_stops_writes(store, folder, tmp_path, monkeypatch, flips):
    """Most flips are in the headers and cells of SQLite's own pages, where they do the most harm."""
    # With the same ids and times, every run damages the same bytes of the same file.
    id_rng = random.Random(0)
    monkeypatch.setattr("secrets.token_hex", lambda size: id_rng.randbytes(size).hex())
    monkeypatch.setattr("time.time", lambda: 1.8e9 + 0.5)
    for index in range(6):
        say(store, session := start(store, f"<word {index}>" * 30 * index, range(index, 80)), f"<word {index}>")
        store.rename(session, f"<word {index}>" if index % 2 else None)
    expected = {session: store.turns(session) for session in sorted(ids(store))}
    data = (folder / FILE_NAME).read_bytes()
    used = [place for place in range(len(data)) if data[place]]
    headers = [start + place for start in range(0, len(data), PAGE_BYTES) for place in range(12)]
    rng, harmless = random.Random(flips), 0
    for index in range(flips):
        damaged = bytearray(data)
        damaged[place := rng.choice(used if index % 3 else headers)] ^= 1 << rng.randrange(8)
        if place < 100:  # The file's header says what it is, and one that is not understood is left alone.
            continue
        (copy := tmp_path / str(index)).mkdir()
        (copy / FILE_NAME).write_bytes(damaged)
        opened, lost = open_in(copy), 0
        for session, (info, turns) in expected.items():
            try:
                found_info, found_turns = opened.turns(session)
            except StokerError:
                lost += 1
                continue
            if found_info.title_damaged:
                assert info.title, place
                info, lost = replace(info, title=None, title_damaged=True), lost + 1
            assert (found_info, found_turns) == (info, turns), place
        harmless += not lost
        assert len(opened.search("<word").entries) >= len(expected) - lost, place
        assert texts(opened.path(start(opened, "new"))) == ["new"], place
        opened.repair()
        for session in sorted(ids(opened)):
            opened.delete(session)
        kept_aside = list(copy.glob("*.damaged-*"))
        assert kept_aside or (lost <= 1 and b"<word" not in on_disk(copy)), place
    assert flips / 3 < harmless < flips


@pytest.mark.parametrize("by_retention", [False, True], ids=["deleted", "evicted"])
def test_an_image_hash_that_damage_has_made_too_large_fails_no_write(folder, by_retention):
    store = SessionStore(folder, Retention(), drop_cached_blocks)
    other, session = start(store, "other"), store.create().id
    say(store, session, "image", TOKENS, media=[(0, 8, 12345678901234567890)])
    execute(folder, "UPDATE contents SET content = CAST(replace(content, '[0,8,1234', '[0,8,9234') AS BLOB)")
    make_older(folder, session, 91) if by_retention else store.delete(session)
    say(store, other, "more")
    assert ids(store) == {other}


@pytest.mark.parametrize(("offset", "mask"), [(3, 1), (16, 8), (19, 4), (21, 1), (70, 4)])
def test_a_flipped_bit_in_the_header_costs_nothing(store, folder, offset, mask):
    session, file = start(store, "kept"), folder / FILE_NAME
    data = bytearray(file.read_bytes())
    data[offset] ^= mask
    file.write_bytes(data)
    assert texts(store.path(session)) == ["kept"]
