"""Converts a checkpoint of `pooling.py` to GGUF, as llama.cpp's converter does."""

import json
import re

import gguf
import numpy as np
from safetensors.numpy import load_file

from stoker.models.families.rerankers import RERANKERS
from tests.runtimes.native.families import gguf_writer
from tests.runtimes.native.families.pooling import NO, YES

_ARCHITECTURES = {"nomic_bert": "nomic-bert", "modernbert": "modern-bert", "gemma3_text": "gemma-embedding"}
_POOLING_TYPES = {"mean_tokens": 1, "cls_token": 2, "lasttoken": 3}
_KEYS = {
    "block_count": ("num_hidden_layers", "n_layer", "n_layers"),
    "context_length": ("max_position_embeddings",),
    "embedding_length": ("hidden_size", "n_embd", "dim"),
    "feed_forward_length": ("intermediate_size", "n_inner", "hidden_dim"),
    "attention.head_count": ("num_attention_heads", "n_head", "n_heads"),
    "attention.head_count_kv": ("num_key_value_heads",),
    "attention.key_length": ("head_dim",),
    "attention.value_length": ("head_dim",),
    "attention.layer_norm_epsilon": ("layer_norm_eps", "layer_norm_epsilon"),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps", "norm_eps"),
    "attention.sliding_window": ("local_attention", "sliding_window"),
    "attention.sliding_window_pattern": ("global_attn_every_n_layers",),
    "rope.freq_base": ("global_rope_theta", "rope_theta", "rotary_emb_base"),
    "rope.freq_base_swa": ("local_rope_theta", "rope_local_base_freq"),
    "classifier.activation": ("classifier_activation",),
}


def convert_pooler(folder):
    """Returns the metadata and the tensors."""
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    metadata, tensors = (_decoder if config["model_type"] == "qwen3" else _encoder)(config, tensors)
    architecture, keys = metadata["general.architecture"], {}
    if (file := folder / "1_Pooling/config.json").exists():
        flags = json.loads(file.read_text())
        keys["pooling_type"] = next(kind for mode, kind in _POOLING_TYPES.items() if flags[f"pooling_mode_{mode}"])
    for module in folder.glob("*_Dense"):
        name = f"dense_{module.name[0]}"
        tensors[f"{name}.weight"] = weight = load_file(module / "model.safetensors")["linear.weight"]
        keys |= {f"{name}_feat_in": weight.shape[1], f"{name}_feat_out": weight.shape[0]}
    metadata |= {f"{architecture}.{key}": value for key, value in keys.items()}
    return metadata | gguf_writer.plain_vocabulary(config["vocab_size"]), tensors


def _decoder(config, tensors):
    tensors = {"model." + name.removeprefix("model."): values for name, values in tensors.items()}
    metadata, tensors = gguf_writer.convert(config, tensors)
    if "architectures" in config:
        tensors["cls.output.weight"] = tensors["token_embd.weight"][[YES, NO]]
        metadata |= {"qwen3.pooling_type": 4, "qwen3.classifier.output_labels": ["yes", "no"]}
        metadata["tokenizer.chat_template.rerank"] = RERANKERS["qwen3"].template
    return metadata, tensors


def _encoder(config, tensors):
    architecture = _ARCHITECTURES.get(config["model_type"], "bert")
    keys = {"context_length": 2048} | {key: config[name] for key in _KEYS for name in _KEYS[key] if name in config}
    keys["attention.causal"] = False
    if "rope.freq_base" in keys:
        keys["rope.freq_base"] = float(keys["rope.freq_base"])
    if architecture == "bert":
        keys.setdefault("attention.layer_norm_epsilon", 1e-12)
    if architecture == "modern-bert":
        keys |= {"classifier.pooling_type": 1, "hidden_activation": "gelu", "rope.scaling.type": "none"}
        keys["vocab_size"] = config["vocab_size"]
    if "id2label" in config:
        keys["classifier.output_labels"] = list(config["id2label"].values())
    first_position = 2 if "roberta" in config["model_type"] else 0
    keys["context_length"] -= first_position

    (member,) = (member for member, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, converted = gguf.TensorNameMap(member, keys["block_count"]), {}
    for name, values in tensors.items():
        name = re.sub(r"^classifier(?=\.(weight|bias))", "classifier.out_proj", name)
        name = re.sub(r"^(model|bert|roberta|distilbert)\.", "", name)
        if not name.startswith("pooler."):
            stored = names.get_name(name, (".weight", ".bias"))
            offset = np.float32(architecture == "gemma-embedding" and "norm" in name)
            converted[stored] = values[first_position:] if stored == "position_embd.weight" else values + offset
    metadata = {"general.architecture": architecture} | {f"{architecture}.{key}": keys[key] for key in keys}
    types = config.get("type_vocab_size", 2 if config["model_type"] == "bert" else 1)
    return metadata | {"tokenizer.ggml.token_type_count": types}, converted
