"""Claude Code's command."""

import json
from collections.abc import Sequence

from stoker.client.agent_commands.common import AgentCommand, output_tokens, tool_result_tokens
from stoker.client.server import Client, ListedModel

_TIERS = ("FABLE", "OPUS", "SONNET", "HAIKU")
_CLOUDS = ("ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD", "BEDROCK", "FOUNDRY", "MANTLE", "VERTEX")
_DEFAULT_TOOL_RESULT_TOKENS = 25_000
# Claude Code compacts when only its output limit and 13,000 more tokens are free. In a smaller context than this, its
# own prompt nearly reaches that point, so it compacts again and again, and then gives up.
_MIN_CONTEXT_FOR_EARLY_COMPACTION = 65_536
_SETTINGS = {
    # Web search and auto mode's safety check both run on Anthropic's servers.
    "permissions": {"deny": ["WebSearch"], "disableAutoMode": "disable"},
    # Auto memory puts the folder's path in the system prompt, so each folder would need a prefill of its own.
    "autoMemoryEnabled": False,
}


def command(server: Client, model: ListedModel, arguments: Sequence[str]) -> AgentCommand:
    tiers = (f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in _TIERS)
    result_limit = str(tool_result_tokens(model, _DEFAULT_TOOL_RESULT_TOKENS))
    environment = {
        "ANTHROPIC_BASE_URL": server.url,
        **dict.fromkeys(("ANTHROPIC_MODEL", *tiers, "CLAUDE_CODE_SUBAGENT_MODEL"), model.id),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(model.max_model_len),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(output_tokens(model)),
        **dict.fromkeys(("CLAUDE_CODE_FILE_READ_MAX_OUTPUT_TOKENS", "MAX_MCP_OUTPUT_TOKENS"), result_limit),
        **dict.fromkeys(("ANTHROPIC_API_KEY", *(f"CLAUDE_CODE_USE_{cloud}" for cloud in _CLOUDS)), ""),
    }
    if model.max_model_len < _MIN_CONTEXT_FOR_EARLY_COMPACTION:
        # With this, it compacts only when the server says that the prompt is too long.
        environment["CLAUDE_CODE_DISABLE_UNKNOWN_MODEL_WINDOW_ENFORCEMENT"] = "1"
    if not server.api_key:
        environment["ANTHROPIC_AUTH_TOKEN"] = "unused"  # without one, it asks to log in
    # Its settings files override the environment, and could name another server. This flag overrides them.
    settings = json.dumps({"env": environment, **_SETTINGS})
    return AgentCommand(["--settings", settings, *arguments], environment, "ANTHROPIC_AUTH_TOKEN")
