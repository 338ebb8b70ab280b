"""Rewrites the header of a file from Ollama's own converter as llama.cpp's converter would have written it.

Only names and defaults change. Whatever is left over is refused by the translation.
"""

import base64
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from stoker.models.tensors import TensorInfo

Keys = dict[str, Any]
Tensors = dict[str, TensorInfo]

_ENCODER_PREFIXES = ("v.", "a.", "mm.", "model.vision_tower.")
_RENAMED_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_IMAGE_KEYS = (
    "image_token_id", "image_token_index", "vision_start_token_id", "vision_end_token_id", "spatial_merge_size",
    "mrope_sections", "rope.mrope_section", "rope.mrope_interleaved",
)  # fmt: skip
# llama.cpp has no keys for these, and always assumes these values.
_ASSUMED = {
    "norm_top_k_prob": True,
    "ssm.v_head_reordered": True,
    "rope.scaling.mscale": 1,
    "rope.scaling.extrapolation_factor": 1,
}
_RENAMED_TENSORS = {"ssm_dt": "ssm_dt.bias", "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"}
_CHARSMAP = "tokenizer.ggml.precompiled_charsmap"
_LAYER = re.compile(r"(blk\.\d+\.)(.*)")
_GEMMA3_LONG_CONTEXT = 131_072  # The models of this context scale RoPE by 8.
# Gemma 3 has no system role: that message begins the first turn.
_GEMMA3_TEMPLATE = (
    "{{ bos_token }}{% set has_system = messages[0].role == 'system' %}"
    "{% for message in (messages[1:] if has_system else messages) %}"
    "<start_of_turn>{{ 'model' if message.role == 'assistant' else 'user' }}{{ '\\n' }}"
    "{% if loop.first and has_system %}{{ messages[0].content }}{{ '\\n\\n' }}{% endif %}"
    "{{ message.content | trim }}<end_of_turn>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model{{ '\\n' }}{% endif %}"
)


def adopt_ollama_layout(metadata: Keys, tensors: Tensors) -> list[str]:
    """Changes both in place. Returns the parts whose tensors were removed, which llama.cpp would refuse."""
    architecture = metadata["general.architecture"]
    prefix = f"{architecture}."
    keys = {key.removeprefix(prefix): metadata.pop(key) for key in list(metadata) if key.startswith(prefix)}
    # The head's norms lack the offset that the other norms include, so renaming would not be enough.
    parts = {"vision or audio encoder": _ENCODER_PREFIXES, "MTP head": ("mtp.",)}
    removed = [part for part, prefixes in parts.items() if _remove_tensors(tensors, prefixes)]
    if adapt := _ADAPTERS.get(architecture):
        adapt(metadata, keys, tensors)
    for old, new in _RENAMED_KEYS.items():
        if old in keys:
            keys.setdefault(new, keys.pop(old))
    for name in list(tensors):
        if (layer := _LAYER.fullmatch(name)) and layer[2] in _RENAMED_TENSORS:
            tensors[layer[1] + _RENAMED_TENSORS[layer[2]]] = tensors.pop(name)
    for key, value in keys.items():
        if key not in _IMAGE_KEYS and _ASSUMED.get(key) != value:
            metadata[f"{metadata['general.architecture']}.{key}"] = value
    return removed


def _remove_tensors(tensors: Tensors, prefixes: tuple[str, ...]) -> list[TensorInfo]:
    return [tensors.pop(name) for name in list(tensors) if name.startswith(prefixes)]


def _adapt_gemma3(metadata: Keys, keys: Keys, tensors: Tensors) -> None:
    if "dense.0.weight" in tensors:
        _adapt_embedding_gemma(metadata, keys, tensors)
        return
    marks = "rope.local.freq_base" in keys, "tokenizer.ggml.add_padding_token" in metadata
    if "attention.layer_norm_rms_epsilon" in keys and not any(marks):
        return
    keys.setdefault("attention.layer_norm_rms_epsilon", 1e-6)
    keys.setdefault("rope.freq_base", keys.pop("rope.global.freq_base", 1e6))
    if keys.get("context_length") == _GEMMA3_LONG_CONTEXT or "vision.block_count" in keys:
        keys.setdefault("rope.scaling.factor", 8.0)
    metadata.setdefault("tokenizer.chat_template", _GEMMA3_TEMPLATE)
    # The vocabulary may list an image token that has no embedding.
    if (embedding := tensors.get("token_embd.weight")) and len(embedding.shape) == 2 and embedding.shape[0]:
        for key in ("tokens", "scores", "token_type"):
            if isinstance(values := metadata.get(f"tokenizer.ggml.{key}"), list):
                del values[embedding.shape[0] :]


def _adapt_embedding_gemma(metadata: Keys, keys: Keys, tensors: Tensors) -> None:
    """Its attention is bidirectional and has the usual pattern, whatever these two keys say."""
    metadata["general.architecture"] = "gemma-embedding"
    for key in ("attention.causal", "attention.sliding_window_pattern"):
        keys.pop(key, None)
    for old, new in {"dense.0": "dense_2", "dense.1": "dense_3", "norm": "output_norm"}.items():
        if f"{old}.weight" in tensors:
            tensors[f"{new}.weight"] = tensors.pop(f"{old}.weight")


def _adapt_bert(metadata: Keys, keys: Keys, tensors: Tensors) -> None:
    """The charsmap may be a list of base64 characters. Vectors from GGUF are always normalized."""
    keys.pop("normalize_embeddings", None)
    with suppress(KeyError, TypeError, ValueError):
        metadata[_CHARSMAP] = list(base64.b64decode("".join(metadata[_CHARSMAP])))


def _adapt_gemma4(metadata: Keys, keys: Keys, tensors: Tensors) -> None:
    if metadata.get("tokenizer.ggml.model") == "llama" and "tokenizer.ggml.merges" in metadata:
        metadata["tokenizer.ggml.model"] = "gemma4"


def _adapt_lfm2(metadata: Keys, keys: Keys, tensors: Tensors) -> None:
    """Ollama's first files give the MLP's width as config.json does, before the model adjusts it."""
    if "token_embd_norm.weight" in tensors or "output_norm.weight" not in tensors:
        return
    tensors["token_embd_norm.weight"] = tensors.pop("output_norm.weight")
    metadata["tokenizer.ggml.pre"] = "lfm2"
    if (gate := tensors.get("blk.0.ffn_gate.weight")) and gate.shape:
        keys["feed_forward_length"] = gate.shape[0]


def _adapt_mistral3(metadata: Keys, keys: Keys, tensors: Tensors) -> None:
    if metadata.get("tokenizer.ggml.model") == "gpt2" and metadata.get("tokenizer.ggml.pre") in (None, "", "default"):
        metadata["tokenizer.ggml.pre"] = "tekken"


def _adapt_delta_net(metadata: Keys, keys: Keys, tensors: Tensors) -> None:
    """A recurrent layer is listed as having no KV heads."""
    heads = keys.get("attention.head_count_kv")
    if isinstance(heads, list) and all(isinstance(count, int) for count in heads) and len(set(heads) - {0}) == 1:
        keys["attention.head_count_kv"] = max(heads)
        if 0 in heads:
            keys.setdefault("attention.recurrent_layers", [not count for count in heads])


_ADAPTERS: dict[str, Callable[[Keys, Keys, Tensors], None]] = {
    **dict.fromkeys(("bert", "nomic-bert"), _adapt_bert),
    "gemma3": _adapt_gemma3,
    "gemma4": _adapt_gemma4,
    "lfm2": _adapt_lfm2,
    "mistral3": _adapt_mistral3,
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), _adapt_delta_net),
}
