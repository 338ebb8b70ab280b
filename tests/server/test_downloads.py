"""Ollama's pull and delete routes, on a real server whose hub is on loopback."""

import json
import re
import shutil
from contextlib import ExitStack, closing, contextmanager, suppress

import ollama
import psutil
import pytest

from stoker.server.downloads import MAX_PULLS
from tests.adapters import write_seeded
from tests.checkpoints import write_gguf
from tests.hub import Hub
from tests.ollama_cli import ollama_output, run_ollama
from tests.servers import COMPLETIONS, ENDLESS, Clients, serving, wait_until

pytestmark = pytest.mark.slow  # Each pull starts a process.

STALL = 256 << 10
Q8, Q4 = "org/owl:Q8_0", "org/owl:Q4_0"
KEYS = '[keys.boss]\nkey = "boss"\nadmin = true\n[keys.guest]\nkey = "guest"\n'


@pytest.fixture(scope="module")
def files(tiny, tmp_path_factory):
    (tiny / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}\n{% endfor %}")
    gguf = write_gguf(tiny, tmp_path_factory.mktemp("gguf") / "owl.gguf").read_bytes()
    ggufs = {"owl-Q8_0.gguf": gguf + bytes(2 * STALL), "owl-Q4_0.gguf": gguf + bytes(3 * STALL)}
    return {file.name: file.read_bytes() for file in tiny.iterdir()} | ggufs


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="module")
def shared_hub():
    with Hub() as hub:
        yield hub


@pytest.fixture(scope="module")
def shared_server(shared_hub, folder):
    environment = shared_hub.environment(folder) | {"TMPDIR": folder}
    with serving(folder, "--allow-downloads", "--threads", 1, environment=environment) as server:
        yield server


@pytest.fixture
def hub(shared_hub, files):
    shared_hub.files, shared_hub.commit, shared_hub.starts, shared_hub.stall_at = dict(files), "a" * 40, [], None
    shared_hub.refusal, shared_hub.revisions = None, {}
    shared_hub.released.clear()
    yield shared_hub
    shared_hub.released.set()


@pytest.fixture
def server(shared_server, hub, folder):
    """It starts each test without a model."""
    yield shared_server
    wait_until(lambda: not pull_processes(shared_server) and not list(folder.glob("stoker-pull-*")))
    shutil.rmtree(folder / "cache", ignore_errors=True)


def pull_processes(server):
    found = []
    for child in server.engines:
        with suppress(psutil.NoSuchProcess):  # It has just ended.
            found += [child] if "stoker.models.hub.pull_process" in child.cmdline() else []
    return found


def offered(server):
    return [model.model for model in server.ollama.list().models]


def refusal(action, *arguments):
    with pytest.raises(ollama.ResponseError) as caught:
        action(*arguments)
    return caught.value.status_code, caught.value.error


def partial_sizes(folder):
    return [file.stat().st_size for file in folder.glob("cache/*/blobs/*.incomplete")]


@contextmanager
def pulling(server, name, until=STALL):
    """Yields the rest of a pull's lines, once one has reported this many bytes. Leaving closes the connection."""
    with server.http.stream("POST", "/api/pull", json={"model": name}) as response:
        lines = map(json.loads, response.iter_lines())
        assert any(line.get("completed") == until for line in lines)
        yield lines


def test_a_server_without_a_model_is_healthy_and_says_what_to_do(server):
    assert (offered(server), server.http.get("/health").json()) == ([], {"status": "ok"})
    assert "stoker pull" in server.post(COMPLETIONS, prompt="a").json()["error"]["message"]
    wait_until(lambda: f"open {server.url} and pull one there" in server.log)


def test_the_sdk_pulls_uses_and_deletes_a_model(server, hub, folder):
    first, *progress, last = server.ollama.pull("org/owl", stream=True)
    assert (first.status, last.status, offered(server)) == ("pulling manifest", "success", ["org/owl"])
    final = {line.status: (line.completed, line.total) for line in progress}
    assert final == {f"pulling {name}": (len(data),) * 2 for name, data in hub.files.items() if "gguf" not in name}
    assert all(re.fullmatch("sha256:[0-9a-f]{64}|git:[0-9a-f]{40}", line.digest) for line in progress)

    with server.http.stream("POST", COMPLETIONS, json=ENDLESS | {"model": "org/owl"}):
        assert refusal(server.ollama.delete, "org/owl")[0] == 409
    for name in ("owl", "org/ow", Q8):
        assert refusal(server.ollama.delete, name)[0] == 404
    wait_until(lambda: server.http.request("DELETE", "/api/delete", json={"name": "org/owl:latest"}).is_success)
    assert (offered(server), server.engines, list(folder.glob("cache/models--*"))) == ([], [], [])
    assert re.search("Pulled org/owl\n.*Deleted org/owl ", server.log, re.DOTALL)


def test_the_command_line_pulls_runs_lists_and_removes(server, hub):
    pulled = run_ollama(server.url, "pull", "--insecure", f"hf.co/{Q8}")
    assert (pulled.returncode, "100%" in pulled.stderr, "success" in pulled.stderr) == (0, True, True)
    config = json.loads(hub.files["config.json"]) | {"max_position_embeddings": 32}  # That ends the reply.
    hub.files["config.json"] = json.dumps(config).encode()
    ollama_output(server.url, "run", "org/owl", "Hi")  # It pulls first, though another model could answer.
    assert [model.model for model in server.ollama.ps().models] == ["org/owl"]
    assert [line.split()[0] for line in ollama_output(server.url, "list").splitlines()] == ["NAME", "org/owl", Q8]
    assert ollama_output(server.url, "rm", "org/owl", Q8) == f"deleted 'org/owl'\ndeleted '{Q8}'\n"
    assert offered(server) == []
    assert "never from Ollama's registry" in run_ollama(server.url, "pull", "llama3.2").stderr
    assert "never uploads" in run_ollama(server.url, "push", Q8).stderr


def test_closing_the_connection_stops_a_stalled_download_and_the_next_pull_resumes_it(server, hub, folder):
    hub.stall_at = STALL
    with pulling(server, Q8):
        assert refusal(server.ollama.delete, Q8)[0] == 409
    wait_until(lambda: not pull_processes(server))
    assert (partial_sizes(folder), offered(server)) == ([STALL], [])
    hub.stall_at = None
    response = server.post("/api/pull", name=Q8, insecure=True, stream=False)  # as Open WebUI writes it
    assert (response.json(), offered(server), hub.starts) == ({"status": "success"}, [Q8], [0, STALL])


def test_pulls_of_one_name_share_a_download_up_to_the_limit(server, hub):
    hub.stall_at = STALL
    with ExitStack() as others:
        with pulling(server, Q8):
            rest = [others.enter_context(pulling(server, f"hf.co/{Q8}")) for _ in range(MAX_PULLS - 1)]
            assert refusal(server.ollama.pull, Q4)[0] == 429
        wait_until(lambda: len(hub.starts) == 2)  # Another has taken over.
        hub.released.set()
        assert [list(lines)[-1] for lines in rest] == [{"status": "success"}] * (MAX_PULLS - 1)
    assert (offered(server), hub.starts) == ([Q8], [0, STALL])


def test_a_pull_updates_and_a_cancelled_download_can_be_deleted(server, hub, folder):
    server.ollama.pull(Q8)
    assert [line.status for line in server.ollama.pull(Q8, stream=True)][1:] == [
        f"{Q8} is up to date, at commit aaaaaaa",
        "success",
    ]
    before = server.ollama.list().models[0].size
    hub.commit, hub.files["owl-Q8_0.gguf"] = "b" * 40, hub.files["owl-Q8_0.gguf"] + bytes(64)
    assert f"{Q8} was updated" in list(server.ollama.pull(Q8, stream=True))[-2].status
    assert server.ollama.list().models[0].size == before + 64
    server.ollama.delete(f"org/owl@{'a' * 40}:Q8_0")

    hub.refusal = 418  # The hub's client would wait and retry after a status of 500 or more.
    status, message = refusal(server.ollama.pull, Q8)
    assert (status, offered(server)) == (502, [Q8])
    assert re.fullmatch(f"{Q8} is on disk, but could not be updated: org/owl cannot be downloaded: .*418.*'", message)

    hub.refusal, hub.stall_at = None, STALL
    with pulling(server, Q4):
        pass
    wait_until(lambda: not pull_processes(server))
    server.ollama.delete(Q4)
    assert (offered(server), [file.stat().st_size for file in folder.glob("cache/*/blobs/*")]) == ([Q8], [before + 64])


def test_the_case_of_a_name_makes_no_second_copy(server, hub, folder):
    server.ollama.pull(Q8)
    assert server.ollama.show("ORG/Owl:q8_0").modelfile == f"FROM {Q8}\n"
    server.ollama.pull("ORG/Owl:q8_0")
    assert (offered(server), hub.starts) == ([Q8], [0])
    server.ollama.delete("ORG/Owl:q8_0")
    assert list(folder.glob("cache/models--*")) == []


def test_running_a_preset_whose_base_has_gone_names_the_base(server):
    server.ollama.pull(Q8)
    server.ollama.copy(Q8, "me/brief")
    server.ollama.delete(Q8)
    assert f"pull its base, {Q8}" in run_ollama(server.url, "run", "me/brief", "Hi").stderr
    server.ollama.delete("me/brief")


def test_only_the_hub_is_a_source(server, hub, tiny):
    for name in (tiny, "../owl", "~", "llama3.2:1b", "registry.example/org/owl", f"{hub.url}/org/owl", "org/owl:\n1"):
        status, message = refusal(server.ollama.pull, str(name))
        assert (status, "only from its own hub" in message) == (400, True)
    assert refusal(server.ollama.delete, str(tiny))[0] == 404
    assert refusal(server.ollama.pull, "a" * 2000)[0] == 413
    assert (server.post("/api/pull").status_code, hub.starts, tiny.exists()) == (400, [], True)

    hub.files = {
        "adapter_config.json": json.dumps({"peft_type": "LORA", "base_model_name_or_path": str(tiny)}).encode(),
        "adapter_model.safetensors": b"weights",
    }
    assert "is not a Hugging Face id" in refusal(server.ollama.pull, "org/owl")[1]


def test_a_failure_is_the_last_line_or_the_status(server, hub):
    status, message = refusal(server.ollama.pull, "org/hawk")
    assert (status, message.startswith("org/hawk is not a Hugging Face model")) == (404, True)
    assert "accept its terms" in refusal(list, server.ollama.pull("org/gated:Q8_0", stream=True))[1]
    assert "hawk" not in server.log
    hub.stall_at = STALL
    with pulling(server, Q8) as lines:
        pull_processes(server)[0].kill()
        assert "pull again to resume" in list(lines)[-1]["error"]


def test_another_site_cannot_pull_or_delete(server):
    for method, path in (("POST", "/api/pull"), ("DELETE", "/api/delete")):
        headers = {"origin": "https://other.example", "content-type": "text/plain"}
        assert server.http.request(method, path, content='{"model": "org/owl"}', headers=headers).status_code == 403
    assert offered(server) == []


def test_a_pull_with_an_idempotency_key_outlives_its_connection(server, hub):
    hub.stall_at = STALL
    request = {"json": {"model": Q8}, "headers": {"idempotency-key": "once"}}
    with server.http.stream("POST", "/api/pull", **request):
        wait_until(lambda: hub.starts)
    hub.released.set()
    retry = server.http.post("/api/pull", **request)
    assert (retry.text.splitlines()[-1], hub.starts) == ('{"status":"success"}', [0])


def test_uploaded_weights_are_refused_with_a_reason(server):
    path = f"/api/blobs/sha256:{'0' * 64}"
    assert server.http.head(path).status_code == 404
    assert "takes no uploaded weights" in server.http.post(path, content=b"GGUF").json()["error"]


def test_an_adapter_comes_with_its_base_model_and_goes_alone(server, hub, tiny, tmp_path):
    adapter = write_seeded(tmp_path / "tuned", tiny, base_model_name_or_path="org/owl")
    hub.revisions = {"tuned": ("b" * 40, {file.name: file.read_bytes() for file in adapter.iterdir()})}
    server.ollama.pull("org/owl@tuned")
    assert sorted(offered(server)) == ["org/owl", "org/owl@tuned"]
    assert server.post(COMPLETIONS, model="org/owl@tuned", prompt="a", max_tokens=1).json()["model"] == "org/owl@tuned"
    server.ollama.delete("org/owl@tuned")
    assert offered(server) == ["org/owl"]


def test_a_model_of_another_program_is_offered_and_never_deleted(server, hub, folder):
    (file := folder / "user/.lmstudio/models/org/owl/owl-Q8_0.gguf").parent.mkdir(parents=True)
    file.write_bytes(hub.files[file.name])
    assert "belongs to LM Studio" in list(server.ollama.pull(Q8, stream=True))[1].status
    assert "belongs to LM Studio" in refusal(server.ollama.delete, Q8)[1]
    assert (offered(server), hub.starts) == ([Q8], [])
    file.unlink()


def test_without_the_flag_the_refusal_names_it(hub, tmp_path):
    with serving(tmp_path, environment=hub.environment(tmp_path)) as server:
        wait_until(lambda: "restart with --allow-downloads" in server.log)
        for action in (server.ollama.pull, server.ollama.delete):
            status, message = refusal(action, "org/owl")
            assert (status, "--allow-downloads" in message) == (403, True)


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_a_download_ends_with_its_server(hub, tmp_path, tiny, ending):
    hub.stall_at = STALL
    (config := tmp_path / "stoker.toml").write_text(KEYS + f"[models.'org/hawk']\nmodel = {json.dumps(str(tiny))}")
    flags, environment = ("--allow-downloads", "--config", config), hub.environment(tmp_path) | {"TMPDIR": tmp_path}
    with serving(tmp_path, *flags, environment=environment) as server, closing(Clients(server.url, "boss")) as boss:
        with closing(Clients(server.url, "guest")) as guest:
            for action in (guest.ollama.pull, guest.ollama.delete):
                status, message = refusal(action, Q8)
                assert (status, "needs an admin key" in message) == (403, True)
        assert refusal(boss.ollama.delete, "org/hawk")[0] == 409
        with pulling(boss, Q8) as lines:
            (child,) = pull_processes(server)
            getattr(server.process, ending)()
            if ending == "terminate":
                assert "shutting down" in list(lines)[-1]["error"]
            with suppress(psutil.NoSuchProcess):  # An orphan stays a zombie if no process reaps it.
                wait_until(lambda: child.status() == psutil.STATUS_ZOMBIE)
    assert (partial_sizes(tmp_path), tiny.exists()) == ([STALL], True)
