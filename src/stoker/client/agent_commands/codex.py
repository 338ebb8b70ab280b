"""Codex's command, and the model catalogue that it needs."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stoker.client.agent_commands.common import (
    KEY_VARIABLE,
    AgentCommand,
    input_modalities,
    output_tokens,
    tool_result_tokens,
)
from stoker.client.server import Client, ListedModel
from stoker.home import cache_folder

_DEFAULT_TOOL_RESULT_TOKENS = 10_000
# A model in a catalogue must bring its own system prompt.
_INSTRUCTIONS = """\
You are a programmer who works in the user's project through Codex, a terminal program. Use your tools to finish the \
task, and ask only if you cannot go on without an answer.

- Read the relevant code before you change it. Search with `rg`, and read a long file in parts.
- Obey the project's AGENTS.md files. The user's own words take precedence over them.
- Change only what the task needs, in the style of the surrounding code. Then run the tests that cover it.
- Do not commit, delete the user's work or undo their changes unless they ask you to.
- End with a short message that says what you changed, what you checked and what is left.

Edit files with the `apply_patch` tool. Paths are relative to the working folder. In an update, an unchanged line \
starts with a space, a removed line with `-` and a new line with `+`. Give enough unchanged lines to identify the place:

*** Begin Patch
*** Update File: shapes.py
@@
 def area(width, height):
-    return width + height
+    return width * height
*** Add File: notes.txt
+Each line of a new file starts with a plus sign.
*** Delete File: unused.py
*** End Patch
"""


def command(server: Client, model: ListedModel, arguments: Sequence[str]) -> AgentCommand:
    provider = {"name": "Stoker", "base_url": f"{server.url}/v1", "wire_api": "responses"}
    provider |= {"env_key": KEY_VARIABLE} if server.api_key else {}
    settings = {
        "model": model.id,
        "model_provider": "stoker",
        "model_catalog_json": str(_write_catalog(model)),
        "model_context_window": model.max_model_len,
        "model_auto_compact_token_limit": model.max_model_len - output_tokens(model),
        "web_search": "disabled",  # It runs on OpenAI's servers.
        **{f"model_providers.stoker.{key}": value for key, value in provider.items()},
    }
    assignments = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items())
    overrides = [word for assignment in assignments for word in ("-c", assignment)]
    # An override after a subcommand would discard all those before it, so the user's are moved up with ours.
    rest: list[str] = []
    words = iter(arguments)
    for word in words:
        if word == "--":
            rest += [word, *words]
        elif word in ("-c", "--config"):
            overrides += [word, next(words, "")]
        else:
            (overrides if word.startswith(("-c", "--config=")) else rest).append(word)
    return AgentCommand(overrides + rest, {}, KEY_VARIABLE)


def _catalog_entry(model: ListedModel) -> dict[str, Any]:
    return {
        "slug": model.id,
        "display_name": model.id,
        "base_instructions": _INSTRUCTIONS,
        "context_window": model.max_model_len,
        "input_modalities": input_modalities(model),
        "apply_patch_tool_type": "freeform",
        "shell_type": "unified_exec",
        "truncation_policy": {"mode": "tokens", "limit": tool_result_tokens(model, _DEFAULT_TOOL_RESULT_TOKENS)},
        # Codex has no defaults for the rest.
        "supported_reasoning_levels": [],
        "visibility": "list",
        "supported_in_api": True,
        "priority": 0,
        "support_verbosity": False,
        "experimental_supported_tools": [],
    }


def _write_catalog(model: ListedModel) -> Path:
    """The file is named by its content, so that a later launch never changes what an earlier command refers to."""
    content = json.dumps({"models": [_catalog_entry(model)]}, indent=2).encode()
    file = cache_folder("codex").absolute() / f"{hashlib.sha256(content).hexdigest()[:16]}.json"
    partial = file.with_suffix(f".{os.getpid()}.partial")
    partial.write_bytes(content)
    return partial.replace(file)
