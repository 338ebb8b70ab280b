"""Tiny seeded checkpoints that take an image of any shape, with every file that their families are published with.

As in the larger real encoders, the head size is not a multiple of 16.
"""

from functools import partial
from pathlib import Path

import numpy as np

from tests.runtimes.native.families.tiny import seeded_tensors, text_config
from tests.runtimes.native.families.tiny_tensors import Seeded
from tests.runtimes.native.families.vision import VOCAB, byte_tokenizer, write_files

_HIDDEN, _INNER, _HEADS, _PATCH = 96, 80, 4, 4

_QWEN_SPECIALS = [
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>"),
    *("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
]
_QWEN_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_GEMMA4_MARKS = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
_GEMMA4_MARKS |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
_GEMMA4_SPECIALS = ["<pad>", "<eos>", "<bos>", "<|turn>", "<turn|>", "<|video|>", *_GEMMA4_MARKS.values()]
_GEMMA4_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ '<|turn>' + ('model' if m.role == 'assistant' else m.role) + '\n' }}"
    "{% if m.content is string %}{{ m.content | trim }}{% else %}{% for part in m.content %}"
    "{{ '<|image|>' if part.type == 'image' else part.text | trim }}{% endfor %}{% endif %}"
    "{{ '<turn|>\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|turn>model\n' }}{% endif %}"
)


def _text_tensors(text):
    return Seeded(
        {name.replace("model.", "model.language_model.", 1): one for name, one in seeded_tensors(text).items()}
    )


def write_qwen(family, folder: Path, *, edit=None, **changes) -> Path:
    """A token is 8 pixels a side, and an image has 4 to 60. `changes` go into the vision config."""
    ids = {text: 256 + index for index, text in enumerate(_QWEN_SPECIALS)}
    text = text_config(family, vocab_size=VOCAB, eos_token_id=ids["<|im_end|>"])
    if "rope_scaling" in text:  # As in the real models, time takes the last turns of the other axes.
        text["rope_scaling"] = text["rope_scaling"] | {"mrope_section": [8, 5, 3]}
    vision = {
        "model_type": family,
        "depth": 3,
        "hidden_size": _HIDDEN,
        "intermediate_size": _INNER,
        "num_heads": _HEADS,
        "hidden_act": "gelu_pytorch_tanh",
        "in_channels": 3,
        "patch_size": _PATCH,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "num_position_embeddings": 36,
        "out_hidden_size": text["hidden_size"],
        "deepstack_visual_indexes": [0, 1] if "vl" in family else [],
    }
    tensors = _text_tensors(text)
    _add_qwen_encoder(tensors, vision)
    architecture = family.title().replace("_Vl", "VL").replace("_Moe", "Moe")
    config = {
        "architectures": [f"{architecture}ForConditionalGeneration"],
        "model_type": family,
        **{f"{name}_token_id": ids[f"<|{name}_pad|>"] for name in ("image", "video")},
        **{f"{name}_token_id": ids[f"<|{name}|>"] for name in ("vision_start", "vision_end")},
        "tie_word_embeddings": text["tie_word_embeddings"],
        "text_config": text,
        "vision_config": vision | changes,
    }
    preprocessor = {
        "processor_class": "Qwen3VLProcessor",
        "size": {"longest_edge": 60 * 64, "shortest_edge": 4 * 64},
        "patch_size": _PATCH,
        "temporal_patch_size": 2,
        "merge_size": 2,
        "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.5, 0.5, 0.5],
    }
    files = {
        "config": config,
        "preprocessor_config": preprocessor | {"image_processor_type": "Qwen2VLImageProcessorFast"},
        "video_preprocessor_config": preprocessor | {"video_processor_type": "Qwen3VLVideoProcessor"},
        "tokenizer_config": {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"},
    }
    return write_files(folder, tensors, edit, files, _QWEN_TEMPLATE, byte_tokenizer(ids))


def _add_qwen_encoder(tensors, config):
    root = "model.visual"
    tensors.add(f"{root}.patch_embed.proj.weight", (_HIDDEN, 3, 2, _PATCH, _PATCH), 0.2)
    tensors.add(f"{root}.patch_embed.proj.bias", _HIDDEN, 0.3)
    tensors.add(f"{root}.pos_embed.weight", (config["num_position_embeddings"], _HIDDEN), 0.5)
    for index in range(config["depth"]):
        layer = f"{root}.blocks.{index}"
        tensors.linear(f"{layer}.attn.qkv", 3 * _HIDDEN, _HIDDEN, 1.3, bias=True)
        tensors.linear(f"{layer}.attn.proj", _HIDDEN, _HIDDEN, 1.3, bias=True)
        tensors.linear(f"{layer}.mlp.linear_fc1", _INNER, _HIDDEN, bias=True)
        tensors.linear(f"{layer}.mlp.linear_fc2", _HIDDEN, _INNER, bias=True)
        tensors.layer_norm(f"{layer}.norm1", _HIDDEN)
        tensors.layer_norm(f"{layer}.norm2", _HIDDEN)
    for name in ["merger", *(f"deepstack_merger_list.{index}" for index in config["deepstack_visual_indexes"])]:
        tensors.layer_norm(f"{root}.{name}.norm", _HIDDEN if name == "merger" else 4 * _HIDDEN)
        tensors.linear(f"{root}.{name}.linear_fc1", 4 * _HIDDEN, 4 * _HIDDEN, bias=True)
        tensors.linear(f"{root}.{name}.linear_fc2", config["out_hidden_size"], 4 * _HIDDEN, 0.7, bias=True)


def write_gemma4(family, folder: Path, *, edit=None, **changes) -> Path:
    """A token is 12 pixels a side, and an image has up to 280. `changes` go into the vision config.

    "gemma4" is like the small models, with per-layer embeddings and clipping. The others are bidirectional.
    """
    ids = {text: 256 + index for index, text in enumerate(_GEMMA4_SPECIALS)}
    unified, small = family == "gemma4_unified", family == "gemma4"
    text = text_config(family, vocab_size=VOCAB, eos_token_id=ids["<eos>"], bos_token_id=ids["<bos>"])
    text |= {"vocab_size_per_layer_input": VOCAB} if small else {"use_bidirectional_attention": "vision"}
    tensors = _text_tensors(text)
    vision = {"patch_size": _PATCH, "pooling_kernel_size": 3, "rms_norm_eps": 1e-6}
    vision |= _add_unified_embedder(tensors) if unified else _add_gemma4_encoder(tensors, small)
    tensors.linear("model.embed_vision.embedding_projection", text["hidden_size"], _HIDDEN, 2)
    name = "Gemma4Unified" if unified else "Gemma4"
    config = {
        "architectures": [f"{name}ForConditionalGeneration"],
        "model_type": "gemma4_unified" if unified else "gemma4",
        **{f"{mark}_id": ids[token] for mark, token in _GEMMA4_MARKS.items()},
        "video_token_id": ids["<|video|>"],
        "vision_soft_tokens_per_image": 280,
        "tie_word_embeddings": True,
        "text_config": text,
        "vision_config": vision | changes,
        "audio_config": None,
    }
    scaling = {"patch_size": _PATCH, "pooling_kernel_size": 3, "resample": 3, "do_normalize": False}
    scaling |= {"image_mean": [0.0, 0.0, 0.0], "image_std": [1.0, 1.0, 1.0]}
    files = {
        "config": config,
        "processor_config": {
            "processor_class": f"{name}Processor",
            "image_seq_length": 280,
            "image_processor": scaling | {"image_processor_type": f"{name}ImageProcessor", "max_soft_tokens": 280},
            "video_processor": scaling | {"video_processor_type": f"{name}VideoProcessor", "max_soft_tokens": 70},
            "feature_extractor": {"feature_extractor_type": f"{name}AudioFeatureExtractor"},
        },
        "tokenizer_config": _GEMMA4_MARKS | {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"},
    }
    return write_files(folder, tensors, edit, files, _GEMMA4_TEMPLATE, byte_tokenizer(ids))


def _add_gemma4_encoder(tensors, small):
    root, positions = "model.vision_tower", 840
    tensors.linear(f"{root}.patch_embedder.input_proj", _HIDDEN, 3 * _PATCH**2, 2)
    tensors.add(f"{root}.patch_embedder.position_embedding_table", (2, positions, _HIDDEN), 0.5)
    shapes = {f"self_attn.{name}": (_HIDDEN, _HIDDEN) for name in "qkvo"}
    shapes |= {"mlp.gate": (_INNER, _HIDDEN), "mlp.up": (_INNER, _HIDDEN), "mlp.down": (_HIDDEN, _INNER)}
    for layer in (f"{root}.encoder.layers.{index}" for index in range(2)):
        for name, shape in shapes.items():
            tensors.linear(f"{layer}.{name}_proj.linear", *shape)
            for bound in ("input_min", "input_max", "output_min", "output_max") if small else ():
                tensors.add(key := f"{layer}.{name}_proj.{bound}", 1, 0.1, 1 if "max" in bound else -1)
                tensors[key] = np.asarray(tensors[key][0])
        for name in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
            tensors.add(f"{layer}.{name}_layernorm.weight", _HIDDEN, 0.2, 1)
        for name in "qk":
            tensors.add(f"{layer}.self_attn.{name}_norm.weight", _HIDDEN // _HEADS, 0.15, 0.7)
    if not small:
        tensors.add(f"{root}.std_bias", _HIDDEN, 5)
        tensors.add(f"{root}.std_scale", _HIDDEN, 0.03, 0.1)
    return {
        "model_type": "gemma4_vision",
        "hidden_size": _HIDDEN,
        "intermediate_size": _INNER,
        "num_hidden_layers": 2,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _HEADS,
        "head_dim": _HIDDEN // _HEADS,
        "position_embedding_size": positions,
        "rope_parameters": {"rope_theta": 100.0, "rope_type": "default"},
        "use_clipped_linears": small,
        "standardize": not small,
    }


def _add_unified_embedder(tensors):
    root, area, positions = "model.vision_embedder", 3 * (3 * _PATCH) ** 2, 300
    tensors.layer_norm(f"{root}.patch_ln1", area)
    tensors.linear(f"{root}.patch_dense", _HIDDEN, area, bias=True)
    tensors.layer_norm(f"{root}.patch_ln2", _HIDDEN)
    tensors.add(f"{root}.pos_embedding", (positions, 2, _HIDDEN), 0.5)
    tensors.layer_norm(f"{root}.pos_norm", _HIDDEN)
    sizes = {"mm_embed_dim": _HIDDEN, "output_proj_dims": _HIDDEN, "mm_posemb_size": positions, "num_soft_tokens": 280}
    return {"model_type": "gemma4_unified_vision", "model_patch_size": 3 * _PATCH, **sizes}


WRITERS = {family: partial(write_qwen, family) for family in ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")}
WRITERS |= {family: partial(write_gemma4, family) for family in ("gemma4", "gemma4_moe", "gemma4_unified")}
