"""opencode's command."""

import json
import os
from collections.abc import Sequence

from stoker.client.agent_commands.common import KEY_VARIABLE, AgentCommand, input_modalities, output_tokens
from stoker.client.server import Client, ListedModel
from stoker.errors import StokerError


def command(server: Client, model: ListedModel, arguments: Sequence[str]) -> AgentCommand:
    entry = {
        "limit": {"context": model.max_model_len, "output": output_tokens(model)},
        "modalities": {"input": input_modalities(model), "output": ["text"]},
    }
    options = {"baseURL": f"{server.url}/v1"} | ({"apiKey": f"{{env:{KEY_VARIABLE}}}"} if server.api_key else {})
    provider = {"npm": "@ai-sdk/openai-compatible", "name": "Stoker", "options": options, "models": {model.id: entry}}
    config = dict.fromkeys(("model", "small_model"), f"stoker/{model.id}") | {"provider": {"stoker": provider}}
    if os.environ.get("OPENCODE_CONFIG_CONTENT"):  # it may hold permissions, which must not be lost
        raise StokerError("OPENCODE_CONFIG_CONTENT is set, and launch needs it; move its settings to opencode.json")
    return AgentCommand(list(arguments), {"OPENCODE_CONFIG_CONTENT": json.dumps(config)}, KEY_VARIABLE)
