"""/v1/models: lists, loads and unloads models. vLLM's routes do the same for LoRA adapters."""

from typing import Any, Required, TypedDict

from stoker.api.body import BodyDecoder, KeepAliveBody, ModelBody
from stoker.api.dialect import Call, JsonRoute
from stoker.api.keep_alive import parse_keep_alive
from stoker.api.models import ModelInfo


class LoadAdapterBody(ModelBody, total=False):
    lora_name: Required[str]
    lora_path: Required[str]
    load_inplace: bool


class UnloadAdapterBody(TypedDict):
    lora_name: str


def _list(call: Call) -> dict[str, Any]:
    return {"object": "list", "data": [_model_object(call, model) for model in call.models.list_models()]}


def _show(call: Call) -> dict[str, Any]:
    return _model_object(call, call.models.describe(call.path["name"]))


def _load(call: Call) -> dict[str, Any]:
    call.models.keep_alive = parse_keep_alive(call.body.get("keep_alive"))
    return _model_object(call, call.models.describe(call.models.load(call.body.get("model")).name))


def _unload(call: Call) -> dict[str, Any]:
    return _model_object(call, call.models.unload(call.body.get("model")))


def _load_adapter(call: Call) -> dict[str, Any]:
    name, path, replace = call.body["lora_name"], call.body["lora_path"], bool(call.body.get("load_inplace"))
    return _model_object(call, call.models.load_adapter(call.body.get("model"), name, path, replace=replace))


def _unload_adapter(call: Call) -> dict[str, Any]:
    call.models.unload_adapter(call.body["lora_name"])
    return {"id": call.body["lora_name"], "object": "model", "deleted": True}


def _model_object(call: Call, model: ModelInfo) -> dict[str, Any]:
    info = model.engine_info
    expires_at = model.expires_at
    return {
        "id": model.name,
        "object": "model",
        "created": call.models.created,
        "owned_by": "stoker",
        "max_model_len": model.context,
        "context_length": model.context,  # Clients look for the context size under either name.
        "aliases": model.aliases,
        "kind": model.kind,
        "parent": model.parent,
        "size": model.size,
        "memory": model.memory,
        "fits": model.fits(call.models.memory_limit),
        "deletable": model.deletable,
        "status": model.status,
        "runtime": info.runtime or None,
        "device": info.device or None,
        "capabilities": info.features,
        "expires_at": expires_at and round(expires_at),
        "last_error": model.error,
    }


ROUTES = [
    JsonRoute("GET", "/v1/models", "List the models", _list),
    JsonRoute("POST", "/v1/models/load", "Load a model", _load, BodyDecoder(KeepAliveBody)),
    JsonRoute("POST", "/v1/models/unload", "Unload a model once it is idle", _unload, BodyDecoder(ModelBody)),
    JsonRoute("POST", "/v1/load_lora_adapter", "Load a LoRA adapter", _load_adapter, BodyDecoder(LoadAdapterBody)),
    JsonRoute(
        "POST",
        "/v1/unload_lora_adapter",
        "Unload a LoRA adapter",
        _unload_adapter,
        BodyDecoder(UnloadAdapterBody, ignored={"lora_int_id"}),
    ),
    JsonRoute("GET", "/v1/models/{name:path}", "Get a model", _show),
]
