"""Runs a real coding agent against a real server whose model writes scripted replies."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tests.checkpoints import write_tiny
from tests.extras import lacking
from tests.isolation import run_isolated
from tests.servers import serving
from tests.text.families import OWN

PROGRAMS = Path(__file__).parents[2] / ".npm-agents/node_modules/.bin"
_HOOK = Path(__file__).parent / "scripted"
_OFFLINE = (
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
    "DISABLE_AUTOUPDATER",
    "DISABLE_TELEMETRY",
    "OPENCODE_DISABLE_AUTOUPDATE",
    "OPENCODE_DISABLE_DEFAULT_PLUGINS",
    "OPENCODE_DISABLE_LSP_DOWNLOAD",
    "OPENCODE_DISABLE_MODELS_FETCH",
)
_CODEX_OFFLINE = """check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false
"""
_ANSWER = "The work is done."
# It is longer than the 64 tokens that a request may prefill again, so that losing it from the history is noticed.
_REASONING = f"<think>\n{'I must look closely. ' * 15}\n</think>\n\n"


@dataclass
class Recorded:
    is_title_or_summary: bool
    prompt: str = field(repr=False)
    system_tokens: int  # The system prompt and the tools.
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    warnings: list


def run_with_agents(function, *arguments):
    """Runs the function in a network namespace, so that the agents can reach only the server."""
    if not PROGRAMS.exists():
        lacking("the coding agents are not installed: run .ci/install-agents")
    run_isolated(function.__module__, function.__name__, *arguments)


def write_model(folder, tokenizer_folder):
    """Writes a tiny random model. It has a real tokenizer, so that the agents' prompts have realistic lengths."""
    tokenizer = json.loads((tokenizer_folder / "tokenizer.json").read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    for text in ("<|turn|>", "</s>"):
        vocabulary[text] = len(vocabulary)
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": vocabulary[text], "content": text})
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    write_tiny(
        folder, vocab_size=len(vocabulary), eos_token_id=vocabulary["</s>"], max_position_embeddings=1 << 17, **sizes
    )
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(OWN["hermes"])
    return folder


class Sandbox:
    """A fresh home, a project folder and a server. Use it only in a function given to `run_with_agents`."""

    def __init__(self, folder, model):
        self.folder, self.model = Path(folder), model
        self.home, self.project, self.script, temporary = (
            self.folder / name for name in ("home", "project", "script", "tmp")
        )
        for path in (self.home / ".codex", self.project, self.script, temporary):
            path.mkdir(parents=True)
        (self.home / ".codex/config.toml").write_text(_CODEX_OFFLINE)
        self.environment = dict.fromkeys(_OFFLINE, "1") | {
            "PATH": f"{PROGRAMS}:{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": str(self.home),
            "TMPDIR": str(temporary),  # Codex does not work fully if its home is inside the temporary folder.
            "STOKER_HOME": str(self.folder / "stoker"),
            "TZ": f"Etc/GMT{time.gmtime().tm_hour - 12:+}",  # It is noon, so the date in a prompt cannot change.
            "CLAUDE_CODE_MAX_RETRIES": "0",  # Otherwise, a failure takes minutes to show.
        }

    @contextmanager
    def serving(self, context):
        flags = ("--context", context, "--threads", 1, "--kv-memory", "256M", "--speculate", "off")
        flags += ("--logit-processors", f"force={_HOOK / 'sitecustomize.py'}:force")
        environment = {"PYTHONPATH": _HOOK, "SCRIPT": self.script, "STOKER_HOME": self.environment["STOKER_HOME"]}
        with serving(self.folder, self.model, *flags, environment=environment) as self.server:
            self.environment["STOKER_PORT"] = self.server.url.rpartition(":")[2]
            yield

    def _run(self, command, replies, folder):
        """Runs the command while the model gives these replies. Returns the process and its requests."""
        for index, reply in enumerate(replies):
            (self.script / f"{index:03}.reply").write_text(reply)
        (record := self.script / "requests.jsonl").write_text("")
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 240}
        process = subprocess.run(command, cwd=folder, env=self.environment | {"PWD": str(folder)}, **options)
        return process, [Recorded(**json.loads(line)) for line in record.read_text().splitlines()]

    def turn(self, command, calls, folder=None):
        """Runs a user's turn, which must succeed. The model reasons, makes the calls one by one, and answers."""
        replies = [*(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls), _ANSWER]
        process, requests = self._run(command, [_REASONING + replies[0], *replies[1:]], folder or self.project)
        output = process.stdout + process.stderr
        assert (process.returncode, _ANSWER in process.stdout) == (0, True), output + self.server.log
        assert set(re.findall(r" error=(\w+)", self.server.log)) <= {"context_length_exceeded"}, self.server.log
        assert sum(not request.is_title_or_summary for request in requests) == len(replies), requests
        return requests
