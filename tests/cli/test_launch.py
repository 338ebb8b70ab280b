import json
import os
import subprocess
import sys
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from stoker.client.agents import AGENTS
from stoker.client.server import Client, ListedModel
from tests.cli.commands import STOKER, error_line, run, run_here
from tests.servers import serving

FAKE_AGENT = f"""#!/bin/sh
exec '{sys.executable}' -c 'import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)])); sys.exit(7)' "$@"
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    for agent in ("claude", "codex", "opencode"):
        (tmp_path / "bin" / agent).write_text(FAKE_AGENT)
        (tmp_path / "bin" / agent).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(tmp_path))
    yield tmp_path
    assert [file.name for file in tmp_path.iterdir()] == ["bin"]


def listed(context, *capabilities):
    return ListedModel("owl", "stoker", context, [], ["generate", *capabilities])


def printed_and_run(server, *arguments):
    script = run_here("launch", "--print", *arguments).stdout
    assert server.key not in script
    return json.loads(subprocess.run(["sh", "-c", script], capture_output=True, timeout=120).stdout)


def test_claude_is_started_with_the_server_and_its_own_arguments(server, home):
    result = run("launch", "claude", "-p", "a b", "--verbose", "--", "--print", ANTHROPIC_API_KEY="for the cloud")
    (flag, settings, *passed), environment = json.loads(result.stdout)
    assert (result.returncode, flag, passed) == (7, "--settings", ["-p", "a b", "--verbose", "--print"])
    wanted = {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_DEFAULT_HAIKU_MODEL": "owl", "ANTHROPIC_API_KEY": ""}
    wanted |= {"ANTHROPIC_DEFAULT_FABLE_MODEL": "owl", "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "40000"}
    wanted["CLAUDE_CODE_USE_MANTLE"] = ""
    assert wanted.items() <= json.loads(settings)["env"].items() <= environment.items()
    assert (environment["ANTHROPIC_AUTH_TOKEN"], server.key in settings) == (server.key, False)
    assert printed_and_run(server, "claude")[1]["ANTHROPIC_AUTH_TOKEN"] == server.key


def test_codex_gets_all_overrides_before_its_subcommand(server, home):
    (*overrides, verb, prompt), environment = printed_and_run(server, "codex", "exec", "-c", "mine=1", "Hi")
    assert (set(overrides[::2]), verb, prompt) == ({"-c"}, "exec", "Hi")
    config = tomllib.loads("\n".join(overrides[1::2]))
    provider = config["model_providers"][config["model_provider"]]
    assert (config["model"], config["model_context_window"], config["mine"]) == ("owl", 40000, 1)
    assert (provider["base_url"], environment[provider["env_key"]]) == (f"{server.url}/v1", server.key)


def test_opencode_gets_a_provider(server, home):
    arguments, environment = printed_and_run(server, "opencode", "run", "Hi")
    config = json.loads(environment["OPENCODE_CONFIG_CONTENT"])
    provider = config["provider"]["stoker"]
    assert (arguments, config["model"], config["small_model"]) == (["run", "Hi"], "stoker/owl", "stoker/owl")
    assert provider["options"] == {"baseURL": f"{server.url}/v1", "apiKey": "{env:STOKER_API_KEY}"}
    assert provider["models"]["owl"]["limit"] == {"context": 40000, "output": 10000}


@pytest.mark.parametrize(("context", "result_limit", "waits"), [(32_768, "4096", "1"), (262_144, "25000", None)])
def test_claude_gets_limits_that_suit_the_context(context, result_limit, waits):
    arguments, environment, _ = AGENTS["claude"].command(Client("127.0.0.1", 1), listed(context), [])
    assert environment["CLAUDE_CODE_FILE_READ_MAX_OUTPUT_TOKENS"] == result_limit
    assert environment.get("CLAUDE_CODE_DISABLE_UNKNOWN_MODEL_WINDOW_ENFORCEMENT") == waits
    assert json.loads(arguments[1])["permissions"] == {"deny": ["WebSearch"], "disableAutoMode": "disable"}


def test_each_model_keeps_its_own_codex_catalog():
    def catalog_file(model):
        arguments = AGENTS["codex"].command(Client("127.0.0.1", 1), model, []).arguments
        return Path(tomllib.loads("\n".join(arguments[1::2]))["model_catalog_json"])

    files = [catalog_file(listed(32_768)), catalog_file(listed(65_536, "images"))]
    entries = [json.loads(file.read_text())["models"][0] for file in files]
    described = [(entry["slug"], entry["context_window"], entry["input_modalities"]) for entry in entries]
    assert described == [("owl", 32_768, ["text"]), ("owl", 65_536, ["text", "image"])]


def test_a_context_that_is_too_small_for_the_agent_is_reported_first(server, home, monkeypatch):
    monkeypatch.setattr(Client, "load", lambda *_: listed(24_576))
    assert run_here("launch", "codex", "--print").stderr == ""
    result = run_here("launch", "claude", "--print")
    assert (result.returncode, "--settings" in result.stdout) == (0, True)
    assert "context of 24576 tokens" in result.stderr
    assert "--context 32768 or more" in result.stderr


@pytest.mark.slow
def test_in_a_terminal_a_context_that_is_too_small_waits_for_enter(owl, home, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("small"), owl, "--context", 512, "--threads", 1) as small:
        ours, theirs = os.openpty()
        command = [*STOKER, "launch", "opencode", "--host", small.url]
        with subprocess.Popen(command, stdin=theirs, stderr=theirs, stdout=subprocess.DEVNULL) as process:
            os.close(theirs)
            with os.fdopen(ours, "r+b", buffering=0) as terminal:
                assert b"--context 24576" in terminal.readline()
                assert b"press Enter" in terminal.readline()
                terminal.write(b"\n")
                assert process.wait(timeout=120) == 7


def test_no_server_and_no_agent_are_one_line_errors(tmp_path, monkeypatch):
    assert "start one with: stoker serve" in error_line(run_here("launch", "codex", "--print"))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "codex is not on the PATH" in error_line(run_here("launch", "codex"))


def test_a_wrong_key_or_model_is_a_one_line_error(server):
    assert "set STOKER_API_KEY" in error_line(run_here("launch", "codex", "--print", "--api-key", "wrong"))
    assert error_line(run_here("launch", "codex", "--print", "--model", "hawk")).endswith(": owl")


@pytest.mark.parametrize("body", [b"<html>", b"[]", b'{"data": [{"id": "owl", "owned_by": "vllm"}]}'])
def test_another_program_at_the_port_is_not_taken_for_stoker(body):
    class Other(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + body)

    with HTTPServer(("127.0.0.1", 0), Other) as other:
        threading.Thread(target=other.handle_request, daemon=True).start()
        assert "is not Stoker" in error_line(run_here("launch", "codex", "--print", "--port", other.server_port))
