"""The model list. Clients look for the context size under several names."""

from typing import Any

from stoker.api.dialect import Call
from stoker.generation.pipeline import Pipeline


def list_models(call: Call) -> dict[str, Any]:
    return {"object": "list", "data": [_entry(model, call.models.created) for model in call.models.loaded()]}


def show_model(call: Call) -> dict[str, Any]:
    return _entry(call.models.find(call.path["name"]), call.models.created)


def _entry(model: Pipeline, created: int) -> dict[str, Any]:
    return {
        "id": model.name,
        "object": "model",
        "created": created,
        "owned_by": "stoker",
        "max_model_len": model.context,
        "context_length": model.context,
    }
