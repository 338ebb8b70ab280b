"""Reads a model in Ollama's store: a GGUF file, and the layers that its Modelfile added."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from stoker.errors import ModelError
from stoker.models.checkpoint import MODEL_DEFAULT_FIELDS, Checkpoint, read_json
from stoker.models.formats.gguf.checkpoint import read_gguf
from stoker.models.formats.ollama_files import read_layers
from stoker.protocol.sampling import SAMPLER_FIELDS

_SAMPLING_NAMES = {"repeat_penalty" if name == "repetition_penalty" else name: name for name in MODEL_DEFAULT_FIELDS}
_HANDLED_LAYERS = ("model", "projector", "params", "system", "template", "prompt", "license")
_OWN_LAYOUT = "Ollama converts some models in its own way, so a GGUF file of it from Hugging Face may run"
_CONTROL_TYPE = 3  # in tokenizer.ggml.token_type


def read_ollama(manifest: Path) -> Checkpoint:
    layers = read_layers(manifest)
    if len(layers.get("model", ())) != 1:
        kind = "is stored as separate tensors" if "tensor" in layers else "has no single GGUF file on this disk"
        raise ModelError(f"{manifest}: this Ollama model {kind}; use its repository on Hugging Face")
    (blob,) = layers["model"]
    if "adapter" in layers:
        problem = f"{manifest}: this Ollama model has an ADAPTER, which Stoker cannot apply"
        raise ModelError(f"{problem}; to run the base model without it, name {blob}")
    checkpoint = read_gguf(blob, layers["projector"][0] if "projector" in layers else None)
    if checkpoint.unsupported:
        checkpoint = replace(checkpoint, unsupported=f"{checkpoint.unsupported} ({_OWN_LAYOUT})")
    warnings = [f"Ollama's {kind} layer is not used" for kind in layers if kind not in _HANDLED_LAYERS]
    if "tokenizer.chat_template" not in checkpoint.metadata:
        if not checkpoint.gguf_value("pooling_type"):
            warnings.append("its chat template is Ollama's own; to chat, give a Jinja one with --chat-template")
    elif "template" in layers or "prompt" in layers:
        warnings.append("the model's Jinja chat template is used, and not Ollama's TEMPLATE")
    if "system" in layers:
        checkpoint = replace(checkpoint, system_prompt=layers["system"][-1].read_bytes().decode(errors="replace"))
    if "params" in layers:
        checkpoint, unused = _with_parameters(checkpoint, read_json(layers["params"][-1]))
        if unused:
            warnings.append(f"these parameters of Ollama's are not applied: {', '.join(unused)}")
    return replace(checkpoint, warnings=(*checkpoint.warnings, *warnings))


def _with_parameters(checkpoint: Checkpoint, parameters: dict[str, Any]) -> tuple[Checkpoint, list[str]]:
    """Also returns the parameters that a checkpoint cannot hold."""
    stops = parameters.pop("stop", None) or []
    stops = list(map(str, stops if isinstance(stops, list) else [stops]))
    tokens, kinds = (checkpoint.metadata.get(f"tokenizer.ggml.{key}") for key in ("tokens", "token_type"))
    pairs = zip(tokens or (), kinds if isinstance(kinds, list) else (), strict=False)
    ends = {text: token for token, (text, kind) in enumerate(pairs) if kind == _CONTROL_TYPE and text in stops}
    unused = [f"stop {text!r}" for text in stops if text not in ends]
    defaults = dict(checkpoint.sampling_defaults)
    for key, value in parameters.items():
        try:
            defaults[_SAMPLING_NAMES[key]] = msgspec.convert(value, SAMPLER_FIELDS[_SAMPLING_NAMES[key]])
        except (KeyError, msgspec.ValidationError):
            unused.append(f"{key} {value}")
    return replace(checkpoint, sampling_defaults=defaults, end_tokens=checkpoint.end_tokens | {*ends.values()}), unused
