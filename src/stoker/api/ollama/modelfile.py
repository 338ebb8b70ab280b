"""Writes a model's settings as /api/show gives them: as a list of parameters, and as a Modelfile."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from stoker.api.models import ModelInfo

_OPTION_NAMES = {"repetition_penalty": "repeat_penalty", "max_tokens": "num_predict"}
# `ollama create` refuses a Modelfile with any other of a preset's parameters.
_KNOWN_TO_OLLAMA = {
    "seed", "num_predict", "top_k", "top_p", "min_p", "typical_p", "repeat_last_n", "temperature", "repeat_penalty",
    "presence_penalty", "frequency_penalty", "stop",
}  # fmt: skip
_ENDS_QUOTED_TEXT = re.compile(r'"""[ \t]*[\r\n]')
_INHERITED = "# A Modelfile cannot hold the settings in the comments below, so FROM takes them from the preset itself."


def parameter_lines(options: Mapping[str, Any]) -> str:
    return "\n".join(f"{name} {json.dumps(value, ensure_ascii=False)}" for name, value in _parameters(options))


def modelfile(model: ModelInfo) -> str:
    """From this text, `ollama create` makes a preset with exactly the model's settings."""
    if not (preset := model.preset):
        return f"FROM {_name(model.name)}\n"
    settings: list[tuple[str, Any, bool]] = [("SYSTEM", preset.system, True)] if preset.system else []
    settings += [(f"PARAMETER {name}", one, name in _KNOWN_TO_OLLAMA) for name, one in _parameters(preset.sampling)]
    # A Modelfile's stop strings replace all that it would inherit, so it holds either all of them or none.
    inherited = {command for command, value, is_known in settings if not (is_known and _survives_parsing(value))}
    lines = [_INHERITED, f"FROM {preset.name}"] if inherited else [f"FROM {_name(preset.base)}"]
    for command, value, _ in settings:
        line = f'{command} """{value}"""' if isinstance(value, str) else f"{command} {json.dumps(value)}"
        lines += [f"# {part}" for part in line.splitlines()] if command in inherited else [line]
    return "\n".join(lines) + "\n"


def _parameters(options: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields Ollama's name and the value of each, with one entry for each stop string."""
    for name, value in options.items():
        for one in value if name == "stop" and not isinstance(value, str) else [value]:
            yield _OPTION_NAMES.get(name, name), one


def _name(name: str) -> str:
    return name if re.fullmatch(r"[\w./:@+-]+", name) else f'"""{name}"""'


def _survives_parsing(value: Any) -> bool:
    """Ollama's parser has no escapes, drops characters that do not print, and reads floats with 32 bits."""
    if isinstance(value, str):
        return not _ENDS_QUOTED_TEXT.search(value) and re.sub(r"[\t\r\n]", "", value).isprintable()
    return float(str(np.float32(value))) == value if isinstance(value, float) else -(2**63) <= value < 2**63
