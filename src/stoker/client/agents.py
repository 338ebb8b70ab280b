"""Points a coding agent at a server for one run, without changing its files."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from stoker.client.agent_commands import claude, codex, opencode
from stoker.client.agent_commands.common import AgentCommand
from stoker.client.server import Client, ListedModel
from stoker.errors import StokerError


class Agent(NamedTuple):
    npm_package: str
    command: Callable[[Client, ListedModel, Sequence[str]], AgentCommand]
    prompt_tokens: int  # roughly its first request in an empty project
    min_context: int  # with less, too little is left between one compaction and the next


AGENTS = {
    "claude": Agent("@anthropic-ai/claude-code", claude.command, prompt_tokens=13_000, min_context=32_768),
    "codex": Agent("@openai/codex", codex.command, prompt_tokens=7_000, min_context=24_576),
    "opencode": Agent("opencode-ai", opencode.command, prompt_tokens=8_000, min_context=24_576),
}


def choose_model(server: Client, name: str | None) -> ListedModel:
    usable = [model for model in server.models() if "generate" in model.capabilities]
    bases = [model for model in usable if model.kind != "preset"]
    chosen = server.find(name) if name else bases[0] if len(bases) == 1 else None
    if chosen and "generate" in chosen.capabilities:
        return chosen
    if not usable:
        advice = "name a chat model in stoker serve"
        raise StokerError(f"the server at {server.url} offers no model that generates text; {advice}")
    raise StokerError(f"set --model to one of the models at {server.url}: {', '.join(model.id for model in usable)}")
