"""/v1/files and /v1/batches, with OpenAI's client."""

import socket
import time
from contextlib import ExitStack, closing
from types import SimpleNamespace

import openai
import pytest
from openai.types import FileObject

import stoker
from stoker.api.openai import batches as routes
from stoker.batches import store
from stoker.server.access import Access
from stoker.server.keys import Key
from tests.batches.clients import ENDLESS, QUICK, request_lines, results, start, upload, wait
from tests.runtimes.native.families.encoder_oracle import EMBEDDERS
from tests.servers import CHAT, COMPLETIONS, Clients, read_until, serving_here, team_flags, user, wait_until

KEYS = [Key("ann", "ann"), Key("bob", "bob"), Key("two", "two", max_running=2), Key("few", "few", tokens_per_minute=1)]


@pytest.fixture(scope="module")
def team(tiny, tmp_path_factory):
    template = team_flags(tmp_path_factory.mktemp("team"), "")[-1]
    with ExitStack() as stack:
        model = stack.enter_context(stoker.load(tiny, chat_template=template, threads=1, disk_cache=0))
        admin = stack.enter_context(serving_here(model._pipeline, Access("unused", named_keys=KEYS)))
        named = {key.name: stack.enter_context(closing(Clients(admin.url, key.secret))) for key in KEYS}
        yield SimpleNamespace(admin=admin, **named)


@pytest.fixture
def ann(team, home):
    return team.ann


def cancel(clients, batch):
    assert clients.client.batches.cancel(batch.id).status == "cancelling"
    return wait(clients, batch)


def test_a_file_is_stored_listed_read_and_deleted(ann, home):
    content = bytes(range(256)) * 9000 + b"\r\n--"
    file = ann.client.files.create(file=("../é 1.jsonl", content), purpose="batch")
    FileObject.model_validate(file.to_dict(), strict=True)
    assert (file.filename, file.bytes, file.expires_at) == ("../é 1.jsonl", len(content), None)
    assert list(ann.client.files.list()) == [ann.client.files.retrieve(file.id)] == [file]
    assert ann.client.files.content(file.id).content == content
    assert ann.client.files.delete(file.id).deleted
    assert list(home.glob("data/batches/files/*")) == []
    with pytest.raises(openai.NotFoundError):
        ann.client.files.content(file.id)


@pytest.mark.parametrize(
    "content", [b"", b"\r\n", b"\r\n--bound", b"\r\n--boundaryx\r\n--boundary-x\r", b"a--boundary\r\n"]
)
def test_content_that_resembles_the_boundary_is_kept(ann, content):
    headers = {"content-type": "multipart/form-data; boundary=boundary"}
    file = ann.http.post("/v1/files", files={"file": content}, data={"purpose": "batch"}, headers=headers).json()
    assert ann.client.files.content(file["id"]).content == content


def test_lists_are_paged_even_while_their_items_are_deleted(ann):
    ids = [start(ann, b"").id for _ in range(3)]
    assert [batch.id for batch in ann.client.batches.list(limit=2)] == ids[::-1]
    files = list(ann.client.files.list(limit=2, order="asc"))
    assert (len(files), list(ann.client.files.list(purpose="batch_output"))) == (3, [])
    assert [ann.client.files.delete(one.id).id for one in ann.client.files.list(limit=1)] == [f.id for f in files[::-1]]


def test_an_expired_file_is_gone(ann, home, monkeypatch):
    expiry = {"anchor": "created_at", "seconds": 3600}
    file = upload(ann, expires_after=expiry)
    batch = wait(ann, start(ann, [QUICK], output_expires_after=expiry))
    assert file.expires_at == file.created_at + 3600
    monkeypatch.setattr(store, "now", lambda: int(time.time()) + 3600)
    kept = {batch.input_file_id, upload(ann).id}
    assert (
        {one.id for one in ann.client.files.list()} == {one.name for one in home.glob("data/batches/files/*")} == kept
    )


@pytest.mark.parametrize(
    ("request_fields", "cause"),
    [
        ({"json": {"purpose": "batch"}}, "must be multipart/form-data"),
        ({"files": {"file": b"x"}}, "purpose is required"),
        ({"files": {"file": b"x"}, "data": {"purpose": "vision"}}, "purpose must be batch"),
        ({"files": {"other": b"x"}, "data": {"purpose": "batch", "file": "x"}}, "file must be a file"),
        ({"files": [("file", b"x"), ("file", b"y")]}, "file more than once"),
        ({"files": {"file": b"x"}, "data": {"purpose": "batch", "expires_after[seconds]": "1"}}, "expires_after"),
        ({"content": b"--b\r\n\r\ncut", "headers": {"content-type": "multipart/form-data; boundary=b"}}, "ends before"),
    ],
)
def test_a_wrong_upload_names_the_cause(ann, request_fields, cause):
    response = ann.http.post("/v1/files", **request_fields)
    assert (response.status_code, cause in response.json()["error"]["message"]) == (400, True)


def test_a_file_may_be_larger_than_a_json_body_and_one_over_the_limit_is_refused_unread(ann):
    assert upload(ann, bytes(33 << 20)).bytes == 33 << 20
    with socket.create_connection(("127.0.0.1", ann.http.base_url.port), timeout=60) as connection:
        connection.sendall(b"POST /v1/files HTTP/1.1\r\nx-api-key: ann\r\nContent-Length: %d\r\n\r\n" % (201 << 20))
        assert b" 413 " in read_until(connection, b"over 200 MiB")


def without_identity(body):
    """Leaves out what differs between two replies to one request."""
    if isinstance(body, list):
        return list(map(without_identity, body))
    varying = ("id", "created", "created_at", "completed_at", "warm", "speculation", "cached_tokens")
    return {k: without_identity(v) for k, v in body.items() if k not in varying} if isinstance(body, dict) else body


@pytest.mark.parametrize(
    ("url", "body"),
    [
        (CHAT, {"messages": user("Hi"), "max_tokens": 4, "seed": 1, "logprobs": True, "n": 2, "unknown": 1}),
        (COMPLETIONS, {"prompt": "a b", "max_tokens": 4, "seed": 1}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 4, "seed": 1, "store": False}),
    ],
)
def test_results_and_errors_are_those_of_the_route(ann, url, body):
    bodies = [body, body | {"top_p": 7}, body | {"seed": 2}]
    batch = wait(ann, start(ann, bodies, url, metadata={"a": "b"}))
    assert (batch.status, batch.model, batch.metadata) == ("completed", "tiny", {"a": "b"})
    assert batch.request_counts.to_dict() == {"total": 3, "completed": 2, "failed": 1}
    (first, third), (second,) = results(ann, batch.output_file_id), results(ann, batch.error_file_id)
    for index, found in enumerate([first, second, third]):
        direct = ann.post(url, **bodies[index])
        assert (found["custom_id"], found["line"], found["error"]) == (f"r{index}", index + 1, None)
        assert found["response"]["status_code"] == direct.status_code
        assert without_identity(found["response"]["body"]) == without_identity(direct.json())
    assert batch.usage.total_tokens == sum(one["response"]["body"]["usage"]["total_tokens"] for one in (first, third))
    assert ann.client.files.retrieve(batch.output_file_id).purpose == "batch_output"
    with pytest.raises(openai.ConflictError):
        ann.client.batches.cancel(batch.id)


def test_embeddings(home):
    with stoker.load(EMBEDDERS[0], threads=1) as model, serving_here(model._pipeline) as clients:
        batch = wait(clients, start(clients, [{"input": "an owl"}], "/v1/embeddings"))
        (found,) = results(clients, batch.output_file_id)
        assert found["response"]["body"] == clients.post("/v1/embeddings", input="an owl").json()
        assert batch.usage.input_tokens == found["response"]["body"]["usage"]["prompt_tokens"]


def test_a_malformed_file_fails_with_its_lines(ann, monkeypatch):
    def errors(content):
        batch = wait(ann, start(ann, content))
        assert (batch.status, batch.output_file_id) == ("failed", None)
        return [(error.line, error.code) for error in batch.errors.data]

    content = request_lines([QUICK]) * 2 + b"\n{\n" + request_lines([{}], CHAT).replace(b"r0", b"r1")
    assert errors(content) == [(2, "duplicate_custom_id"), (4, "invalid_json_line"), (5, "invalid_url")]
    assert errors(b"\n") == [(None, "empty_file")]
    monkeypatch.setattr(routes, "MAX_REQUESTS", 2)
    assert errors([QUICK] * 9) == [(3, "too_many_requests")]


def test_cancelling_keeps_the_results_and_stops_the_background_work(team, ann):
    running, waiting = start(ann, [QUICK, ENDLESS]), start(ann, [QUICK])
    wait(ann, running, lambda batch: batch.request_counts.completed)
    assert team.admin.metric("requests_running", priority="background") == 1
    with pytest.raises(openai.ConflictError, match=running.id):
        ann.client.files.delete(running.input_file_id)
    assert (cancel(ann, waiting).output_file_id, ann.client.batches.retrieve(running.id).status) == (
        None,
        "in_progress",
    )
    ended = cancel(ann, running)
    assert (ended.status, [one["custom_id"] for one in results(ann, ended.output_file_id)]) == ("cancelled", ["r0"])
    assert ann.client.batches.cancel(running.id).status == "cancelled"
    wait_until(lambda: team.admin.metric("requests_running") == 0)


def test_a_key_sees_only_its_own(team, ann):
    batch = wait(ann, start(ann, [QUICK]))
    for other in (team.bob, team.admin):
        assert (list(other.client.files.list()), list(other.client.batches.list())) == ([], [])
        file, path = f"/v1/files/{batch.output_file_id}", f"/v1/batches/{batch.id}"
        responses = [*map(other.http.get, (file, f"{file}/content", path)), other.http.delete(file)]
        responses += (
            other.post(f"{path}/cancel"),
            other.post("/v1/batches", input_file_id=batch.input_file_id, endpoint=CHAT),
        )
        assert {response.status_code for response in responses} == {404}


def test_a_batch_leaves_one_of_max_running_to_its_key(team, home):
    batch = start(team.two, [ENDLESS] * 3)
    wait_until(lambda: team.admin.metric("requests_running"))
    assert team.two.post(COMPLETIONS, **QUICK).status_code == 200
    assert team.admin.metric("requests_running") + team.admin.metric("requests_waiting") == 1
    cancel(team.two, batch)


def test_a_batch_uses_its_keys_tokens_and_waits_for_more(team, home):
    assert wait(team.few, start(team.few, [QUICK])).request_counts.completed == 1
    batch = start(team.few, [QUICK])
    wait_until(lambda: team.admin.metric("requests_total", route=COMPLETIONS, status="429"))
    assert cancel(team.few, batch).request_counts.to_dict() == {"total": 1, "completed": 0, "failed": 0}


def test_limits_of_count(team, ann, monkeypatch):
    monkeypatch.setattr(store, "MAX_ACTIVE_BATCHES", 1)
    monkeypatch.setattr(store, "MAX_FILES", 3)
    batch = start(ann, [ENDLESS])
    with pytest.raises(openai.BadRequestError, match="batches in progress"):
        start(ann, [QUICK])
    cancel(ann, batch)
    upload(ann)
    with pytest.raises(openai.BadRequestError, match="delete some first"):
        upload(ann)
    monkeypatch.setattr(store, "MAX_ENDED_BATCHES", 1)
    ended = [start(team.bob, b""), start(team.bob, b"")]
    assert list(team.bob.client.batches.list()) == ended[1:]


def test_results_that_outgrow_the_storage_stop_the_batch(ann, monkeypatch):
    monkeypatch.setattr(store, "MAX_STORED_BYTES", 400)
    batch = wait(ann, start(ann, [QUICK, ENDLESS]))
    assert (batch.status, batch.errors.data[0].code) == ("failed", "storage_limit_exceeded")
    assert len(results(ann, batch.output_file_id)) == 1
