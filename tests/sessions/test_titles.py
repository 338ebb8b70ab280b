import json
import random
import re
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from stoker.cli.commands.sessions import app
from stoker.errors import RequestError
from stoker.sessions import views
from stoker.sessions.records import SavedReply
from stoker.tasks.turns.store import open_store
from tests.servers import serving_here
from tests.sessions.files import execute, flip, make_older, on_disk
from tests.sessions.turns import ids, open_in, say, start, texts


@pytest.fixture
def http(home):
    with serving_here(SimpleNamespace(find=None)) as server:
        yield server.http


def test_titles_over_http(http):
    first = http.post("/v1/sessions", json={"title": " Owls 🦉\n"}).json()
    path = f"/v1/sessions/{first['id']}"
    forks = [http.post(f"{path}/fork", json=body).json() for body in ({"title": "Fork"}, {})]
    assert [one["title"] for one in (first, *forks)] == ["Owls 🦉", "Fork", None]

    assert http.patch(path, json={"title": "🦉" * 200}).json() == first | {"title": "🦉" * 200}
    assert [one["title"] for one in http.get("/v1/sessions").json()["data"]] == [None, "Fork", "🦉" * 200]
    repaired = http.patch(path, content=json.dumps({"title": "cut \ud83e"})).json()
    assert (repaired["title"], repaired["stoker"]["warnings"][0]["code"]) == ("cut \ufffd", "repaired_text")
    for body in ({}, {"title": None}, {"title": 7}, {"title": "x" * 201}):
        refusal = http.patch(path, json=body)
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "title")
    assert http.get(path).json()["title"] == "cut \ufffd"
    assert http.patch(path, json={"title": " "}).json()["title"] is http.get(path).json()["title"] is None
    assert http.patch("/v1/sessions/absent", json={"title": "x"}).status_code == 404


def test_no_old_title_stays_in_the_files(store, folder):
    """With this seed, SQLite moves rows between pages, and would leave copies of titles that had no padding."""
    rng, titles = random.Random(4), {}
    for index in range(200):
        title = f"<title {index}>" + "é" * rng.randrange(180)
        if index < 80:
            titles[store.create(title).id] = title
        elif index % 2:
            titles[store.rename(rng.choice(list(titles)), title).id] = title
        else:
            store.delete(session := rng.choice(list(titles)))
            del titles[session]
        kept = sorted(title.partition(">")[0].encode() for title in titles.values())
        assert set(re.findall(rb"<title \d+(?=>)", on_disk(folder))) <= set(kept)
    assert {info.id: info.title for info in store.recent()} == titles


def test_renaming_erases_the_saved_reply_that_shows_the_old_title(store, folder):
    keyed = open_in(folder, key="create")
    session = keyed.create("old words").id
    keyed.save_reply(reply := SavedReply(200, [], b"old words"))
    assert keyed.saved_reply() == reply
    store.rename(session, "new")
    assert b"old words" not in on_disk(folder)
    with pytest.raises(RequestError, match=f"already stored {session}"):
        keyed.saved_reply()


def test_a_title_outlasts_new_turns_and_goes_with_an_eviction(store, folder):
    session = store.create("titled words").id
    say(store, session, "replacement", rid=say(store, session, "first"), replace=True)
    fork = store.fork(session).id
    assert store.info(session).title == "titled words"
    make_older(folder, session, 91)
    store.rename(fork, "other")
    assert (ids(store), b"titled words" in on_disk(folder)) == ({fork}, False)


def test_titles_count_toward_a_keys_share_of_the_store(folder):
    ada, bob = (open_in(folder, name, size=128 << 10) for name in ("ada", "bob"))
    kept = start(bob, "x" * 40_000)
    made = [ada.create("title").id for _ in range(60)]
    assert (ids(bob), made[0] in ids(ada), made[-1] in ids(ada)) == ({kept}, False, True)


@pytest.mark.parametrize("mend", ["rename", "delete"])
@pytest.mark.parametrize("change", [None, "UPDATE titles SET session = 'lost'", "UPDATE titles SET checksum = 1"])
def test_a_damaged_title_is_never_shown_and_can_be_erased(store, folder, change, mend):
    session = store.create("pay 1000 euros").id
    say(store, session, "first")
    execute(folder, change) if change else flip(folder, b"1000 euros")
    exported = views.export(*store.turns(session))
    assert (exported["title"], exported["title_damaged"], len(exported["turns"])) == (None, True, 1)
    assert store.search("euros") == ([], [session], None)
    ((info, preview, _, damaged),) = store.entries()
    assert (info.title, preview, damaged, texts(store.path(session))) == (None, "first", True, ["first"])
    if mend == "rename":
        store.rename(session, "new")
        assert store.scan(session)[0].title == "new"
    else:
        store.delete(session)
    assert b"euros" not in on_disk(folder)


def test_a_session_with_a_damaged_title_is_served_and_reported(http, home):
    session = open_store().create("pay 1000 euros").id
    say(open_store(), session, "first", reply={"role": "assistant", "content": "Yes"})
    flip(home / "data" / "sessions", b"1000 euros")
    assert len(http.get(f"/v1/sessions/{session}").json()["turns"]) == 1
    shown, checked = (CliRunner().invoke(app, words) for words in (["show", session], ["check"]))
    assert (shown.exit_code, checked.exit_code, "first" in shown.stdout) == (0, 1, True)
    assert all(f"the title of session {session} is damaged" in one.stderr for one in (shown, checked))
    assert "title_damaged" not in http.patch(f"/v1/sessions/{session}", json={"title": "new"}).json()
    assert CliRunner().invoke(app, ["check"]).exit_code == 0


def test_the_command_line_shows_titles_without_control_characters(home):
    title = "red\x1b[31m\r\nline\x9b\x00"
    session = open_store().create(title).id
    say(open_store(), session, "first")
    listed, shown, exported = (
        CliRunner().invoke(app, words).stdout for words in (["list"], ["show", session], ["export", session])
    )
    assert listed.endswith("  red\\x1b[31m line\\x9b\\x00\n")
    assert shown.startswith("title: red\\x1b[31m line\\x9b\\x00\n")
    assert (json.loads(exported)["title"], exported.strip().isprintable()) == (title, True)
