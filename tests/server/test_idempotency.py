"""Retries with an Idempotency-Key."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest

from tests.servers import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    Clients,
    read_until,
    serving,
    slow_engines,
    suspended,
    team_flags,
    user,
    wait_until,
)

LONG = {"prompt": "a", "max_tokens": 1500, "ignore_eos": True, "stream": True}


@contextmanager
def serving_team(folder, model):
    flags = team_flags(folder, '[keys.ann]\nkey = "ann"\nmax_running = 1\n[keys.bob]\nkey = "bob"')
    options = {"key": "root", "environment": {"STOKER_HOME": folder / "home"}}
    with serving(folder, model, *flags, **options) as server:
        yield server


@pytest.fixture(scope="module")
def root(tiny, tmp_path_factory):
    with serving_team(tmp_path_factory.mktemp("idempotency"), tiny) as server:
        yield server


@pytest.fixture(scope="module")
def ann(root):
    with closing(Clients(root.url, "ann")) as clients:
        yield clients


def post(clients, key, path, **fields):
    return clients.http.post(path, content=json.dumps(fields), headers={"Idempotency-Key": key})


def new_session(clients):
    return {"id": clients.post("/v1/sessions").json()["id"]}


def turns_of(clients, session):
    return clients.http.get(f"/v1/sessions/{session['id']}").json()["turns"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": user("a"), "max_tokens": 8}),
        (MESSAGES, {"messages": user("a"), "max_tokens": 8}),
        ("/v1/responses", {"input": "a", "max_output_tokens": 8}),
        ("/api/generate", {"prompt": "a", "options": {"num_predict": 8}}),
    ],
)
def test_a_retry_gets_the_first_reply(ann, path, body, stream):
    first, retry = (post(ann, f"{path} {stream}", path, stream=stream, **body) for _ in range(2))
    assert (first.status_code, retry.status_code, retry.content) == (200, 200, first.content)
    assert retry.headers["content-type"] == first.headers["content-type"]
    assert [one.headers.get("idempotent-replayed") for one in (first, retry)] == [None, "true"]


def test_creating_and_deleting_happen_once(ann):
    first, retry = (post(ann, "create", "/v1/sessions").json() for _ in range(2))
    assert first == retry
    path, headers = f"/v1/sessions/{first['id']}", {"Idempotency-Key": "delete"}
    assert [ann.http.delete(path, headers=headers).status_code for _ in range(2)] == [200, 200]


def test_a_key_belongs_to_one_request_of_one_api_key(root, ann):
    first = post(ann, "mine", COMPLETIONS, prompt="a", max_tokens=1)
    for path, prompt in [(COMPLETIONS, "b"), ("/completion", "a")]:
        refused = post(ann, "mine", path, prompt=prompt, max_tokens=1)
        assert (refused.status_code, refused.json()["error"]["code"]) == (422, "idempotency_key_reused")
    assert post(root, "mine", COMPLETIONS, prompt="a", max_tokens=1).json()["id"] != first.json()["id"]
    for key in ("", "k" * 256):
        assert post(ann, key, COMPLETIONS, prompt="a").json()["error"]["param"] == "Idempotency-Key"


def test_a_failure_leaves_the_key_free(ann):
    assert post(ann, "failed", COMPLETIONS, prompt="a", top_p=7).status_code == 400
    assert post(ann, "failed", COMPLETIONS, prompt="a", max_tokens=1).status_code == 200


def test_retries_join_a_reply_whose_client_has_left(root, ann):
    body = LONG | {"session": new_session(ann)}
    engines = root.engines
    with slow_engines(), ann.open({"Idempotency-Key": "left"}, **body) as first:
        beginning = read_until(first, b"cmpl-")
    with suspended(engines):
        assert post(ann, "left", COMPLETIONS, prompt="another").status_code == 422
        assert not turns_of(ann, body["session"]), "the reply is still running"
    with ThreadPoolExecutor() as pool:  # Joining does not count against the key's max_running of 1.
        retries = list(pool.map(lambda _: post(ann, "left", COMPLETIONS, **body), range(3)))
    assert len({retry.content for retry in retries}) == 1
    assert retries[0].content.endswith(b"data: [DONE]\n\n")
    assert retries[0].content[:12] in beginning
    (turn,) = turns_of(ann, body["session"])
    assert turn["finish_reason"] == "length"
    wait_until(lambda: ann.post(COMPLETIONS, prompt="a", max_tokens=1).is_success)


@pytest.mark.parametrize("stream", [False, True])
def test_a_turn_that_cannot_be_stored_is_an_error_and_no_reply(root, ann, stream):
    body = LONG | {"session": new_session(ann), "stream": stream}
    engines = root.engines
    with ExitStack() as stack:
        with slow_engines():
            connection = stack.enter_context(ann.open({"Idempotency-Key": f"deleted {stream}"}, **body))
            wait_until(lambda: root.metric("requests_running"))
        with suspended(engines):
            ann.http.delete(f"/v1/sessions/{body['session']['id']}")
        response = read_until(connection, b"was deleted or replaced")
    assert response.startswith(b"HTTP/1.1 200" if stream else b"HTTP/1.1 409")
    assert b'"finish_reason":"length"' not in response


@pytest.mark.slow
def test_a_retry_after_a_crash_stores_no_second_turn(tiny, tmp_path):
    with serving_team(tmp_path, tiny) as server:
        body = {"messages": user("a"), "max_tokens": 8, "session": new_session(server)}
        first = post(server, "turn", CHAT, **body)
        server.process.kill()
    with serving_team(tmp_path, tiny) as server:
        assert post(server, "turn", CHAT, **body).json() == first.json()
        assert len(turns_of(server, body["session"])) == 1
        server.http.delete(f"/v1/sessions/{body['session']['id']}")
        assert post(server, "turn", CHAT, **body).status_code == 409  # The saved reply went with its session.
