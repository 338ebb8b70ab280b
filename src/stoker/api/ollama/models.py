"""/api/tags, /api/ps and /api/show. A served model is always loaded."""

import hashlib
import math
from collections import Counter
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from stoker.api.dialect import Call
from stoker.api.ollama.exchange import take_model
from stoker.generation.pipeline import Pipeline
from stoker.models.reader import open_checkpoint

_NEVER = datetime(2300, 1, 1, tzinfo=UTC)
_OPTION_NAMES = {"repetition_penalty": "repeat_penalty"}
# Clients read from this Go template only whether the model takes a suffix or tools.
_TEMPLATE_PARTS = {"completion": "{{ .Prompt }}", "insert": "{{ .Suffix }}", "tools": "{{ .Tools }}"}


class _Files(NamedTuple):
    listing: dict[str, Any]
    family: str
    parameters: int


def list_models(call: Call) -> dict[str, Any]:
    return {"models": [_entry(call, pipeline) for pipeline in call.models.loaded()]}


def list_running(call: Call) -> dict[str, Any]:
    return {
        "models": [
            _entry(call, pipeline) | {"expires_at": _NEVER, "size_vram": 0, "context_length": pipeline.context}
            for pipeline in call.models.loaded()
        ]
    }


def show_model(call: Call) -> dict[str, Any]:
    pipeline = call.models.find(take_model(call.fields) or take_model(call.fields, "name"))
    files, capabilities = _describe(pipeline.engine.model.path), _capabilities(call, pipeline)
    options = {"num_ctx": pipeline.context, **pipeline.prompter.sampling_defaults}
    return {
        "modified_at": files.listing["modified_at"],
        "details": files.listing["details"],
        "capabilities": capabilities,
        "template": "".join(_TEMPLATE_PARTS.get(name, "") for name in capabilities),
        "parameters": "\n".join(f"{_OPTION_NAMES.get(name, name)} {value}" for name, value in options.items()),
        "model_info": {
            "general.architecture": files.family,
            "general.basename": pipeline.name,
            "general.parameter_count": files.parameters,
            f"{files.family}.context_length": pipeline.context,
        },
    }


def _entry(call: Call, pipeline: Pipeline) -> dict[str, Any]:
    names = {"name": pipeline.name, "model": pipeline.name}
    return names | _describe(pipeline.engine.model.path).listing | {"capabilities": _capabilities(call, pipeline)}


def _capabilities(call: Call, pipeline: Pipeline) -> list[str]:
    insert = ["insert"] if call.models.can_infill(pipeline.name) else []
    return ["completion", *sorted(pipeline.prompter.features & {"tools", "thinking"}), *insert]


@lru_cache(maxsize=64)
def _describe(path: Path) -> _Files:
    checkpoint = open_checkpoint(path)
    by_type: Counter[str] = Counter()
    for tensor in checkpoint.tensors.values():
        by_type[tensor.type] += math.prod(tensor.shape)
    stats = [file.stat() for file in sorted({tensor.file for tensor in checkpoint.tensors.values()})]
    size, modified = sum(stat.st_size for stat in stats), max(stat.st_mtime for stat in stats)
    family, count = str(checkpoint.config.get("model_type", "unknown")), by_type.total()
    listing = {
        "modified_at": datetime.fromtimestamp(modified, UTC),
        "size": size,
        "digest": hashlib.sha256(repr((str(path), size, modified)).encode()).hexdigest(),
        "details": {
            "parent_model": "",
            "format": checkpoint.format,
            "family": family,
            "families": [family],
            "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
            "quantization_level": by_type.most_common(1)[0][0],
        },
    }
    return _Files(listing, family, count)
