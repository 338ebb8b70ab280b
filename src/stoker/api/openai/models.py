"""The model list, and loading and unloading. Clients look for the context size under several names."""

from typing import Any

from stoker.api.dialect import Call, Offered, log_unknown, take
from stoker.api.keep_alive import parse_keep_alive


def list_models(call: Call) -> dict[str, Any]:
    return {"object": "list", "data": [_entry(call, model) for model in call.models.offered()]}


def show_model(call: Call) -> dict[str, Any]:
    return _entry(call, call.models.describe(call.path["name"]))


def load_model(call: Call) -> dict[str, Any]:
    name = take(call.fields, "model", str)
    call.models.keep_alive(parse_keep_alive(call.fields.pop("keep_alive", None)))
    log_unknown(call.fields)
    return _entry(call, call.models.describe(call.models.find(name).name))


def unload_model(call: Call) -> dict[str, Any]:
    name = take(call.fields, "model", str)
    log_unknown(call.fields)
    return _entry(call, call.models.unload(name))


def _entry(call: Call, model: Offered) -> dict[str, Any]:
    offer, expires_at = model.offer, model.expires_at
    return {
        "id": model.name,
        "object": "model",
        "created": call.models.created,
        "owned_by": "stoker",
        "max_model_len": model.context,
        "context_length": model.context,
        "aliases": model.aliases,
        "status": model.status,
        "runtime": offer.runtime or None,
        "device": offer.device or None,
        "capabilities": offer.features,
        "expires_at": expires_at and round(expires_at),
        "last_error": model.error,
    }
