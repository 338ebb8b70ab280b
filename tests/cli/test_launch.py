import json
import os
import subprocess
import sys
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.cli.commands import error_line, run, run_here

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
