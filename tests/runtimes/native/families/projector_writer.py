"""Turns a tiny checkpoint that takes images into a GGUF model and its projector, as llama.cpp's converter does."""

import json
import re

import gguf
import numpy as np
from safetensors.numpy import load_file

from tests.runtimes.native.families.gguf_writer import convert, write
from tests.runtimes.native.families.tiny import seeded_tensors

_NAMES = gguf.TensorNameMap(gguf.MODEL_ARCH.MMPROJ, 8)
_SUFFIXES = (".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max")
_IS_VISION = re.compile(r"vision|visual|connector|multi_modal")
_UNIFIED = {"patch_dense": "patch_embd", "pos_embedding": "position_embd", "pos_norm": "patch_norm.3"}
_UNIFIED |= {"patch_ln1": "patch_norm.1", "patch_ln2": "patch_norm.2"}
_KEYS = {
    "embedding_length": ("hidden_size", "mm_embed_dim"),
    "feed_forward_length": ("intermediate_size",),
    "block_count": ("num_hidden_layers", "depth"),
    "attention.head_count": ("num_attention_heads", "num_heads"),
    "patch_size": ("patch_size",),
    "image_size": ("image_size",),
}


def write_gguf_pair(source, folder, kind="F32", *, edit=None):
    """Returns the model's file. `edit` may change the projector's metadata and tensors."""
    folder.mkdir(exist_ok=True)
    text = json.loads((source / "config.json").read_text())["text_config"]
    metadata, tensors = convert(text, seeded_tensors(text))
    model = write(folder / "tiny-F32.gguf", metadata | _vocabulary(source, text["vocab_size"]), tensors)
    metadata, tensors = convert_projector(source)
    if edit:
        edit(metadata, tensors)
    write(folder / f"mmproj-tiny-{kind}.gguf", metadata, tensors, kind)
    return model


def convert_projector(source):
    config = json.loads((source / "config.json").read_text())
    processor = {}
    for file in sorted(source.glob("pr*_config.json")):
        settings = json.loads(file.read_text())
        processor |= settings | settings.get("image_processor", {})
    vision, family = config["vision_config"], config["model_type"]
    keys = {key: next((vision[name] for name in names if name in vision), 0) for key, names in _KEYS.items()}
    keys |= {name: processor[name] for name in ("image_mean", "image_std")}
    keys |= {"projection_dim": config["text_config"]["hidden_size"], "attention.layer_norm_epsilon": 1e-6}
    metadata = {"general.architecture": "clip", "clip.has_vision_encoder": True, "clip.use_gelu": True}
    if family.startswith("gemma4"):
        keys["projector_type"] = "gemma4uv" if family == "gemma4_unified" else "gemma4v"
    elif family.startswith("qwen"):
        metadata["clip.projector_type"] = "qwen3vl_merger"
        keys |= {"image_min_pixels": processor["size"]["shortest_edge"], "spatial_merge_size": 2}
        keys["image_max_pixels"] = processor["size"]["longest_edge"]
    else:
        metadata["clip.projector_type"] = family
        keys["projector.scale_factor"] = 2
        keys |= {"preproc_image_size": processor["size"]["longest_edge"]} if family == "idefics3" else {}
    tensors = {}
    for name, values in load_file(source / "model.safetensors").items():
        if _IS_VISION.search(name):
            tensors |= _stored(name, np.atleast_1d(values), vision["patch_size"])
    tensors = {name: np.ascontiguousarray(values) for name, values in tensors.items()}
    return metadata | {f"clip.vision.{key}": value for key, value in keys.items()}, tensors


def _stored(name, values, patch):
    if name.endswith("patch_embed.proj.weight"):
        return {"v.patch_embd.weight": values[:, :, 0], "v.patch_embd.weight.1": values[:, :, 1]}
    if merger := re.search(r"(?:merger|merger_list\.(\d))\.(?:linear_)?(\w+)(\.\w+)", name):
        main = {"norm": "v.post_ln", "fc1": "mm.0", "fc2": "mm.2"}[merger[2]]
        return {(f"v.deepstack.{merger[1]}.{merger[2]}" if merger[1] else main) + merger[3]: values}
    if "soft_emb_norm" in name:
        values = values + 1
    elif name.endswith("input_proj.weight"):
        values = values.reshape(-1, patch, patch, 3).transpose(0, 3, 1, 2)
    elif "patch_ln1" in name or name.endswith("patch_dense.weight"):
        values = values.reshape(*values.shape[:-1], -1, 3).swapaxes(-1, -2).reshape(values.shape)
    elif name.endswith("pos_embedding"):
        values = values.swapaxes(0, 1)
    if unified := re.search(r"vision_embedder\.(\w+)(.*)", name):
        return {f"v.{_UNIFIED[unified[1]]}{unified[2] or '.weight'}": values}
    for old, new in {
        "model.visual.": "visual.",
        "model.vision_tower.encoder.": "vision_model.model.",
        ".linear.weight": ".weight",
        "_weight": ".weight",
        "embedding_table": "embedding_table.weight",
    }.items():
        name = name.replace(old, new)
    return {_NAMES.get_name(name, _SUFFIXES): values}


def _vocabulary(source, size):
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    settings = json.loads((source / "tokenizer_config.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    # The first converters left this one out, since it lay beyond the tokenizer's own vocabulary.
    specials = [token["content"] for token in tokenizer["added_tokens"] if token["content"] != "<image_soft_token>"]
    tokens = [*sorted(vocab, key=vocab.get), *specials, "~~"]
    unused = [f"[PAD{token}]" for token in range(len(tokens), size)]
    fields = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tokens + unused,
        "token_type": [1] * len(vocab) + [3] * len(specials) + [1] + [5] * len(unused),
        "merges": ["~ ~"],
        **{f"{kind}_id": tokens.index(settings[kind]) for kind in ("bos_token", "eos_token") if kind in settings},
    }
    template = {"tokenizer.chat_template": settings["chat_template"]}
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()} | template
