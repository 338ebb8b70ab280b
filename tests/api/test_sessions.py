import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from stoker.sessions import views
from stoker.tasks.turns.store import open_store
from tests.servers import CHAT, COMPLETIONS, serving, user, wait_until
from tests.sessions.files import on_disk
from tests.sessions.turns import say

SHORT = {"max_tokens": 3, "temperature": 0}


def create(server):
    return server.http.post("/v1/sessions").json()["id"]


def turns(server, session):
    return server.http.get(f"/v1/sessions/{session}").json()["turns"]


def test_create_list_fork_and_delete(server, stoker_home):
    session = create(server)
    first = server.post(CHAT, messages=user("Keep quillwort"), session={"id": session}, **SHORT).json()
    last = server.events(CHAT, messages=user("Lose bladderwrack"), session={"id": session}, **SHORT)[-1]
    rids = [reply["stoker"]["session"]["rid"] for reply in (first, last)]
    assert [(turn["rid"], turn["parent"]) for turn in turns(server, session)] == [(rids[0], None), (rids[1], rids[0])]
    assert turns(server, session)[0]["reply"]["content"] == first["choices"][0]["message"]["content"]

    fork = server.post(f"/v1/sessions/{session}/fork", rid=rids[0]).json()["id"]
    page = server.http.get("/v1/sessions?limit=1").json()
    assert (page["last_id"], page["has_more"]) == (fork, True)
    assert server.http.get(f"/v1/sessions?after={fork}").json()["first_id"] == session

    assert b"bladderwrack" in on_disk(stoker_home / "data")
    assert server.http.delete(f"/v1/sessions/{session}").json()["deleted"]
    assert b"bladderwrack" not in on_disk(stoker_home / "data")
    assert server.http.get(f"/v1/sessions/{session}").status_code == 404
    assert [turn["messages"] for turn in turns(server, fork)] == [user("Keep quillwort")]
    assert "quillwort" not in server.log


@pytest.mark.parametrize(("path", "start"), [(CHAT, {"messages": user("Sing")}), (COMPLETIONS, {"prompt": "Sing"})])
def test_a_request_with_nothing_new_continues_the_cut_reply(server, path, start):
    def text(**fields):
        (choice,) = server.post(path, **fields).json()["choices"]
        return choice["message"]["content"] if path == CHAT else choice["text"]

    place, sampling = {"id": create(server)}, {"seed": 2, "temperature": 0.7, "ignore_eos": True}
    halves = text(**start, **sampling, session=place, max_tokens=3) + text(session=place, max_tokens=4)
    assert halves == text(**start, **sampling, max_tokens=7)
    changed = server.post(path, session=place, regex="a+")
    assert (changed.status_code, changed.json()["error"]["param"]) == (400, "regex")


@pytest.mark.parametrize(("path", "start"), [(CHAT, {"messages": user("Sing")}), (COMPLETIONS, {"prompt": "Sing"})])
def test_the_first_chunk_names_the_turn_that_a_cut_stream_stores(server, path, start):
    session = create(server)
    body = {**start, "session": {"id": session}, "stream": True, "max_tokens": 400, "ignore_eos": True}
    with server.http.stream("POST", path, json=body) as response:
        first = json.loads(next(response.iter_lines()).removeprefix("data: "))
    (stored,) = wait_until(lambda: turns(server, session))
    assert first["session"] == {"id": session, "rid": stored["rid"]}
    assert "stoker" not in first  # Clients know the last chunk by it.


def test_writers_at_once_never_mix(server):
    session = create(server)

    def write(word):
        return server.post(COMPLETIONS, prompt=word, session={"id": session}, **SHORT).json()

    with ThreadPoolExecutor(4) as pool:
        replies = dict(zip("abcd", pool.map(write, "abcd"), strict=True))
    stored = {turn["rid"]: turn for turn in turns(server, session)}
    for word, reply in replies.items():
        turn = stored[reply["stoker"]["session"]["rid"]]
        assert (turn["prompt"], turn["reply"]["content"]) == (word, reply["choices"][0]["text"])
        assert turn["prompt_tokens"] == 1 + (stored[turn["parent"]]["total_tokens"] if turn["parent"] else 0)


@pytest.mark.parametrize(
    ("place", "fields", "status", "param"),
    [
        ({"id": "absent"}, {}, 404, "session.id"),
        ({"rid": "absent"}, {}, 404, "session.rid"),
        ({"replace": True}, {}, 400, "session.replace"),
        ({"offset": 5}, {}, 400, "session.offset"),
        ({"ofset": 5}, {}, 400, "session"),
        ({}, {"n": 2}, 400, "n"),
        ({}, {"prompt": ["a", "b"]}, 400, "prompt"),
        ({}, {"prompt": "owl " * 600}, 400, "prompt"),
    ],
)
def test_refusals_name_the_field_and_store_nothing(server, place, fields, status, param):
    session = create(server)
    response = server.post(COMPLETIONS, **{"prompt": "Hi"} | fields, session={"id": session} | place)
    assert (response.status_code, response.json()["error"]["param"]) == (status, param)
    assert turns(server, session) == []


def test_an_id_never_becomes_a_path(server, stoker_home):
    create(server)
    marker = stoker_home / "data" / "marker"
    marker.write_text("untouched")
    responses = [
        server.post(CHAT, messages=user("Hi"), session={"id": "../marker"}),
        server.post("/v1/responses", input="Hi", previous_response_id="../marker"),
        server.http.post("/v1/sessions/..%2Fmarker/fork"),
        server.http.delete("/v1/sessions/..%2Fmarker"),
        server.http.delete("/v1/responses/..%2Fmarker"),
    ]
    assert [response.status_code for response in responses] == [400] * 5
    assert marker.read_text() == "untouched"


def test_every_acknowledged_turn_survives_kill_9(server, small_model_path, tmp_path):
    """The other server shares the home, and has never seen these turns."""
    sampling = {"seed": 4, "temperature": 0.8, "ignore_eos": True}
    with serving(tmp_path, small_model_path, "--context", 512, "--kv-memory", "48M") as doomed:
        place = {"id": create(doomed)}
        earlier = doomed.client.responses.create(model="any", input="Hi", max_output_tokens=2)
        cut = doomed.chat(user("Tell of owls"), max_tokens=4, seed=4, temperature=0.8, extra_body={"session": place})
        endless = {"messages": user("More"), "session": place, "stream": True, "max_tokens": 400, **sampling}
        with doomed.http.stream("POST", CHAT, json=endless) as unfinished:
            lines = unfinished.iter_lines()
            next(lines)
            last = doomed.events(CHAT, session=place, max_tokens=3)[-1]
            doomed.process.kill()
            doomed.process.wait()

    stored = turns(server, place["id"])
    assert [turn["rid"] for turn in stored] == [cut.stoker["session"]["rid"], last["stoker"]["session"]["rid"]]
    assert server.client.responses.retrieve(earlier.id) == earlier
    server.post(CHAT, session=place, max_tokens=3)
    uncut = server.chat(user("Tell of owls"), max_tokens=10, seed=4, temperature=0.8)
    assert turns(server, place["id"])[-1]["reply"]["content"] == uncut.choices[0].message.content


def test_a_large_session_is_streamed_whole(server):
    store = open_store()
    session = store.create().id
    for letter in "abc":
        say(store, session, letter * 3_000_000)
    response = server.http.get(f"/v1/sessions/{session}")
    assert "content-length" not in response.headers
    assert response.json() == views.export(*store.turns(session))
    store.delete(session)
