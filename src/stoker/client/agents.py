"""Points a coding agent at a server for one run, without changing its files."""

import json
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from stoker.client.server import Client, ListedModel
from stoker.errors import StokerError

KEY_VARIABLE = "STOKER_API_KEY"
_MAX_OUTPUT_TOKENS = 32_000


class AgentCommand(NamedTuple):
    arguments: list[str]
    environment: dict[str, str]
    key_variable: str  # the API key goes only here, since other users can read arguments


def choose_model(server: Client, name: str | None) -> ListedModel:
    usable = [model for model in server.models() if "generate" in model.capabilities]
    chosen = server.find(name) if name else usable[0] if len(usable) == 1 else None
    if chosen and "generate" in chosen.capabilities:
        return chosen
    if not usable:
        raise StokerError(f"the server at {server.url} offers no model that generates text")
    raise StokerError(f"set --model to one of the models at {server.url}: {', '.join(model.id for model in usable)}")


def _output_tokens(model: ListedModel) -> int:
    """Agents reserve this much of the context."""
    return min(_MAX_OUTPUT_TOKENS, model.max_model_len // 4)


def _claude(server: Client, model: ListedModel, arguments: Sequence[str]) -> AgentCommand:
    tiers = (f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("FABLE", "OPUS", "SONNET", "HAIKU"))
    clouds = (f"CLAUDE_CODE_USE_{cloud}" for cloud in ("ANTHROPIC_AWS", "BEDROCK", "FOUNDRY", "MANTLE", "VERTEX"))
    environment = {
        "ANTHROPIC_BASE_URL": server.url,
        **dict.fromkeys(("ANTHROPIC_MODEL", *tiers, "CLAUDE_CODE_SUBAGENT_MODEL"), model.id),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(model.max_model_len),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(_output_tokens(model)),
        **dict.fromkeys(("ANTHROPIC_API_KEY", *clouds), ""),
    }
    if not server.api_key:
        environment["ANTHROPIC_AUTH_TOKEN"] = "unused"  # without one, it asks to log in
    # Its settings files override the environment, and could name another server. This flag overrides them.
    settings = json.dumps({"env": environment})
    return AgentCommand(["--settings", settings, *arguments], environment, "ANTHROPIC_AUTH_TOKEN")


def _codex(server: Client, model: ListedModel, arguments: Sequence[str]) -> AgentCommand:
    provider = {"name": "Stoker", "base_url": f"{server.url}/v1", "wire_api": "responses"}
    provider |= {"env_key": KEY_VARIABLE} if server.api_key else {}
    settings = {"model": model.id, "model_provider": "stoker", "model_context_window": model.max_model_len}
    settings |= {f"model_providers.stoker.{key}": value for key, value in provider.items()}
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


def _opencode(server: Client, model: ListedModel, arguments: Sequence[str]) -> AgentCommand:
    entry: dict[str, Any] = {"limit": {"context": model.max_model_len, "output": _output_tokens(model)}}
    if "images" in model.capabilities:
        entry["modalities"] = {"input": ["text", "image"], "output": ["text"]}
    options = {"baseURL": f"{server.url}/v1"} | ({"apiKey": f"{{env:{KEY_VARIABLE}}}"} if server.api_key else {})
    provider = {"npm": "@ai-sdk/openai-compatible", "name": "Stoker", "options": options, "models": {model.id: entry}}
    config = dict.fromkeys(("model", "small_model"), f"stoker/{model.id}") | {"provider": {"stoker": provider}}
    if os.environ.get("OPENCODE_CONFIG_CONTENT"):  # it may hold permissions, which must not be lost
        raise StokerError("OPENCODE_CONFIG_CONTENT is set, and launch needs it; move its settings to opencode.json")
    return AgentCommand(list(arguments), {"OPENCODE_CONFIG_CONTENT": json.dumps(config)}, KEY_VARIABLE)


# Each agent's npm package, and the function that builds its command.
AGENTS = {
    "claude": ("@anthropic-ai/claude-code", _claude),
    "codex": ("@openai/codex", _codex),
    "opencode": ("opencode-ai", _opencode),
}
