"""What the agents' commands have in common."""

from typing import NamedTuple

from stoker.client.server import ListedModel

KEY_VARIABLE = "STOKER_API_KEY"
_MAX_OUTPUT_TOKENS = 32_000


class AgentCommand(NamedTuple):
    arguments: list[str]
    environment: dict[str, str]
    key_variable: str  # the API key goes only here, since other users can read arguments


def output_tokens(model: ListedModel) -> int:
    """Agents reserve this much of the context."""
    return min(_MAX_OUTPUT_TOKENS, model.max_model_len // 4)


def tool_result_tokens(model: ListedModel, default: int) -> int:
    """The agents' default limits suit a large context. In a small one, a single result could fill it."""
    return min(default, model.max_model_len // 8)


def input_modalities(model: ListedModel) -> list[str]:
    return ["text", "image"] if "images" in model.capabilities else ["text"]
