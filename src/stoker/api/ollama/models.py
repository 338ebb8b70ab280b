"""/api/tags, /api/ps, /api/show and /api/version. None of them loads a model."""

import hashlib
from datetime import UTC, datetime
from typing import Any

from stoker.api.body import BodyDecoder, CheckedLater, ModelBody
from stoker.api.dialect import Call, JsonRoute
from stoker.api.models import ModelInfo
from stoker.api.ollama.modelfile import modelfile, parameter_lines
from stoker.api.ollama.request import model_name
from stoker.checks import checked
from stoker.request_warnings import warn_ignored

# The Ollama release whose API this follows. Clients refuse a server whose version is too old.
_VERSION = "0.33.0"
_NEVER = datetime(2300, 1, 1, tzinfo=UTC).timestamp()
# Clients read from this Go template only whether the model takes a suffix or tools.
_TEMPLATE_PARTS = {"completion": "{{ .Prompt }}", "insert": "{{ .Suffix }}", "tools": "{{ .Tools }}"}
_CAPABILITIES = {"generate": "completion", "embed": "embedding", "images": "vision"}
_OVERRIDES = ("system", "template", "options")  # Ollama's command sends these with every /api/show, but empty.


class ShowBody(ModelBody, total=False):
    name: CheckedLater[str]  # The older name of `model`.


def _list(call: Call) -> dict[str, Any]:
    return {"models": [_entry(call, model) for model in call.models.list_models()]}


def _list_running(call: Call) -> dict[str, Any]:
    models = (model for model in call.models.list_models() if not model.preset)  # A preset takes no memory.
    running = [model for model in models if model.status in ("loaded", "unloading")]
    return {"models": [_entry(call, model) | _running_fields(model) for model in running]}


def _show(call: Call) -> dict[str, Any]:
    for field in filter(call.body.get, _OVERRIDES):
        warn_ignored(field)
    name = model_name(call.body.get("model")) or model_name(checked(call.body.get("name"), str | None, "name"))
    # Ollama's clients pull a model that this route does not find, so the only model must not stand in for it.
    model = call.models.describe_exactly(name) if name and call.downloads.allowed else call.models.describe(name)
    summary = model.summary
    capabilities = _capabilities(call, model, read_files=True)
    entry = _entry(call, model)
    options = {"num_ctx": model.context, **model.sampling_defaults}
    return {
        "modified_at": entry["modified_at"],
        "details": entry["details"],
        "capabilities": capabilities,
        "template": "".join(_TEMPLATE_PARTS.get(name, "") for name in capabilities),
        "parameters": parameter_lines(options),
        "system": (model.preset and model.preset.system) or summary.system_prompt,
        "modelfile": modelfile(model),
        "model_info": {
            "general.architecture": summary.family,
            "general.basename": model.name,
            "general.parameter_count": summary.parameters,
            f"{summary.family}.context_length": model.context,
        },
    }


def _entry(call: Call, model: ModelInfo) -> dict[str, Any]:
    summary = model.summary
    count = summary.parameters
    own = [model.preset or model.name] if model.parent else []
    identity = (str(model.path), summary.size, summary.modified, *own)
    return {
        "name": model.name,
        "model": model.name,
        "modified_at": datetime.fromtimestamp((model.preset or summary).modified, UTC),
        "size": summary.size,
        "digest": hashlib.sha256(repr(identity).encode()).hexdigest(),
        "details": {
            "parent_model": model.parent or "",
            "format": summary.format,
            "family": summary.family,
            "families": [summary.family],
            "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
            "quantization_level": summary.element_type,
        },
        "capabilities": _capabilities(call, model, read_files=False),
    }


def _running_fields(model: ModelInfo) -> dict[str, Any]:
    expires_at = datetime.fromtimestamp(model.expires_at or _NEVER, UTC)
    return {"expires_at": expires_at, "size_vram": 0, "context_length": model.context}


def _capabilities(call: Call, model: ModelInfo, *, read_files: bool) -> list[str]:
    names = [theirs for ours, theirs in _CAPABILITIES.items() if ours in model.engine_info.features]
    if "completion" not in names:
        return names
    features = model.text_features(read_files=read_files)
    insert = ["insert"] if call.models.fim_model or "insert" in features else []
    return [*names, *sorted(features - {"insert"}), *insert]


ROUTES = [
    JsonRoute("GET", "/api/tags", "List the models (Ollama)", _list),
    JsonRoute("GET", "/api/ps", "List the loaded models", _list_running),
    JsonRoute(
        "POST", "/api/show", "Get a model (Ollama)", _show, BodyDecoder(ShowBody, ignored={"verbose", *_OVERRIDES})
    ),
    JsonRoute("GET", "/api/version", "Get the Ollama release that is followed", lambda _call: {"version": _VERSION}),
]
