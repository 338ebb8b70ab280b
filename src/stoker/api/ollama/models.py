"""/api/tags, /api/ps and /api/show. None of them loads a model."""

import hashlib
from datetime import UTC, datetime
from typing import Any

from stoker.api.dialect import Call, Offered
from stoker.api.ollama.exchange import take_model

_NEVER = datetime(2300, 1, 1, tzinfo=UTC)
_OPTION_NAMES = {"repetition_penalty": "repeat_penalty"}
# Clients read from this Go template only whether the model takes a suffix or tools.
_TEMPLATE_PARTS = {"completion": "{{ .Prompt }}", "insert": "{{ .Suffix }}", "tools": "{{ .Tools }}"}
_CAPABILITIES = {"generate": "completion", "embed": "embedding", "images": "vision"}


def list_models(call: Call) -> dict[str, Any]:
    return {"models": [_entry(call, model) for model in call.models.offered()]}


def list_running(call: Call) -> dict[str, Any]:
    running = [model for model in call.models.offered() if model.status in ("loaded", "unloading")]
    return {"models": [_entry(call, model) | _residence(model) for model in running]}


def show_model(call: Call) -> dict[str, Any]:
    model = call.models.describe(take_model(call.fields) or take_model(call.fields, "name"))
    summary, capabilities, entry = model.summary, _capabilities(call, model, read_files=True), _entry(call, model)
    options = {"num_ctx": model.context, **model.sampling_defaults}
    return {
        "modified_at": entry["modified_at"],
        "details": entry["details"],
        "capabilities": capabilities,
        "template": "".join(_TEMPLATE_PARTS.get(name, "") for name in capabilities),
        "parameters": "\n".join(f"{_OPTION_NAMES.get(name, name)} {value}" for name, value in options.items()),
        "model_info": {
            "general.architecture": summary.family,
            "general.basename": model.name,
            "general.parameter_count": summary.parameters,
            f"{summary.family}.context_length": model.context,
        },
    }


def _entry(call: Call, model: Offered) -> dict[str, Any]:
    summary, count = model.summary, model.summary.parameters
    return {
        "name": model.name,
        "model": model.name,
        "modified_at": datetime.fromtimestamp(summary.modified, UTC),
        "size": summary.size,
        "digest": hashlib.sha256(repr((str(model.path), summary.size, summary.modified)).encode()).hexdigest(),
        "details": {
            "parent_model": "",
            "format": summary.format,
            "family": summary.family,
            "families": [summary.family],
            "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
            "quantization_level": summary.element_type,
        },
        "capabilities": _capabilities(call, model, read_files=False),
    }


def _residence(model: Offered) -> dict[str, Any]:
    expires_at = model.expires_at
    return {
        "expires_at": datetime.fromtimestamp(expires_at, UTC) if expires_at else _NEVER,
        "size_vram": 0,
        "context_length": model.context,
    }


def _capabilities(call: Call, model: Offered, *, read_files: bool) -> list[str]:
    names = [theirs for ours, theirs in _CAPABILITIES.items() if ours in model.offer.features]
    if "completion" not in names:
        return names
    abilities = model.abilities(read_files=read_files)
    insert = ["insert"] if call.models.fim_model or "insert" in abilities else []
    return [*names, *sorted(abilities - {"insert"}), *insert]
