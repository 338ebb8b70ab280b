import unicodedata
from types import SimpleNamespace

import pytest

from stoker.sessions import listing
from stoker.sessions.database import Database
from stoker.tasks.turns.store import open_store
from tests.servers import serving_here, user
from tests.sessions.files import execute, flip
from tests.sessions.turns import say, start

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,QUJDREVG"}}


def found(store, query):
    return {entry.info.id: entry.snippet.text for entry in store.search(query).entries}


def test_a_preview_is_the_start_of_the_first_user_message(store):
    system = {"role": "system", "content": "Be brief."}
    long = start(store, None, messages=[system, *user("  Two\n lines " + "é" * 200), *user("Later")])
    say(store, long, None, messages=user("Next turn"))
    store.fork(long)
    start(store, None, messages=user([IMAGE, {"type": "text", "text": "What?"}]))
    start(store, None, messages=user([IMAGE]))
    start(store, "Raw")
    start(store, [1, 2])
    store.create("No turn")
    cut = "Two lines " + "é" * 90
    assert [entry.preview for entry in reversed(store.entries())] == [cut, cut, "What?", None, "Raw", None, None]


@pytest.mark.parametrize(
    ("text", "query"),
    [
        ("Die STRASSE", "straße"),
        ("ΟΔΥΣΣΕΥΣ", "οδυσσευς"),
        ("Журавль", "жУРАВ"),
        ("İstanbul", "istanbul"),
        ("ISPARTA", "\N{LATIN SMALL LETTER DOTLESS I}sparta"),
        (unicodedata.normalize("NFD", "Café 한글"), "CAFÉ 한"),
        ("猫头鹰🦉", "鹰🦉"),
        ('C:\\new "100%" a_b.*', '\\new "100%" a_b.*'),
    ],
)
def test_a_search_is_literal_and_ignores_case(store, text, query):
    session = start(store, text)
    start(store, 'C:/new "1000" axb.c')
    assert found(store, query) == {session: text}


def test_a_search_reads_what_was_said_and_nothing_else(store):
    call = {"id": "call_1", "type": "function", "function": {"name": "lookup", "arguments": {"city": ["Zürich"]}}}
    reply = {"role": "assistant", "content": "answer", "reasoning_content": "thought", "tool_calls": [call]}
    messages = [{"role": "system", "content": "rules"}, *user([IMAGE, {"type": "text", "text": "two\nlines"}])]
    session = start(store, None, messages=messages, reply=reply, instructions="orders", cache_salt="salt")
    store.rename(session, "heading")
    for query in ("heading", "rules", "orders", "two\nlines", "answer", "thought", "lookup", "Zürich"):
        assert found(store, query) == {session: query.replace("\n", " ")}
    for query in ("role", "assistant", "content", "city", "call_1", "image", "QUJD", "\\n", "nlines", "salt"):
        assert found(store, query) == {}


def test_a_search_covers_all_branches_and_what_forks_share(store):
    session = store.create().id
    first = say(store, session, "shared")
    abandoned = say(store, session, "abandoned")
    say(store, session, "newest", rid=first)
    fork = store.fork(session, first).id
    say(store, fork, "forked")
    results = [set(found(store, query)) for query in ("shared", "abandoned", "forked")]
    assert results == [{session, fork}, {session}, {fork}]
    assert store.search("abandoned").entries[0].snippet.rid == abandoned
    store.delete(session)
    assert (set(found(store, "shared")), found(store, "abandoned")) == ({fork}, {})


def test_a_snippet_has_the_match_even_where_folding_changes_lengths(store):
    session = start(store, "ß" * 5000 + " the\n Needle " + "İ" * 5000)
    assert found(store, "needle") == {session: "…" + "ß" * 24 + " the Needle " + "İ" * 69 + "…"}


def test_a_search_goes_past_damage_and_names_it(store, folder):
    sound, broken, session = start(store, "word"), start(store, "word"), start(store, "pay 1000 euros")
    say(store, session, "word")
    flip(folder, b"1000 euros")
    execute(folder, "UPDATE sessions SET created = 0 WHERE id = ?", broken)
    entries, damaged, _ = store.search("word")
    assert ([entry.info.id for entry in entries], damaged) == ([session, sound], [session, broken])
    assert found(store, "euros") == {}


def test_writes_and_deletions_come_between_the_steps_of_a_search(store, monkeypatch):
    kept, doomed, long = start(store, "word"), start(store, "word"), start(store, "other")
    for text in ("other", "other", "word"):
        say(store, long, text)
    read, steps = Database.read, []

    def read_then_delete(database, work):
        result = read(database, work)
        steps.append(work)
        if len(steps) == 2:
            store.delete(doomed)
        return result

    monkeypatch.setattr(listing, "_STEP_BYTES", 1)
    monkeypatch.setattr(Database, "read", read_then_delete)
    assert list(found(store, "word")) == [long, kept]
    assert len(steps) == 7  # the ids, each of the five turns, and the deleted session


@pytest.mark.parametrize(("budget", "sizes"), [(1 << 30, [2, 1]), (1, [1, 0, 0, 1, 1, 0])])
def test_paging_finds_every_match_whatever_the_budget(home, monkeypatch, budget, sizes):
    monkeypatch.setattr(listing, "_SEARCH_BYTES", budget)
    sessions = [start(open_store(), text) for text in ("no", "a word", "b word", "no", "no", "c word")]
    with serving_here(SimpleNamespace(find=None)) as server:
        pages = [server.http.get("/v1/sessions?q=WORD&limit=2").json()]
        while pages[-1]["has_more"]:
            pages.append(server.http.get(f"/v1/sessions?q=WORD&limit=2&after={pages[-1]['last_id']}").json())
        assert len(server.http.get("/v1/sessions?q=+").json()["data"]) == 6
        refusal = server.http.get("/v1/sessions", params={"q": "x" * 201})
    assert [len(page["data"]) for page in pages] == sizes
    matches = [(one["id"], one["snippet"]) for page in pages for one in page["data"]]
    assert matches == [(sessions[5], "c word"), (sessions[2], "b word"), (sessions[1], "a word")]
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "q")
