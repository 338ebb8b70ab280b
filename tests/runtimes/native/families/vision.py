"""Tiny seeded checkpoints that take images, with every file that their families are published with."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.runtimes.native.families.tiny import seeded_tensors, text_config
from tests.runtimes.native.families.tiny_tensors import Seeded

VOCAB = 320  # the 256 bytes, and then the special tokens
_SCALING = {
    "do_normalize": True,
    "do_rescale": True,
    "do_resize": True,
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
    "rescale_factor": 1 / 255,
}

SMOLVLM_SPECIALS = [
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<global-img>"),
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
    *("<fake_token_around_image>", "<image>", "<end_of_utterance>"),
]
_SMOLVLM_TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}:"
    "{% if m.content is string %} {{ m.content }}{% else %}{{ '' if m.content[0].type == 'image' else ' ' }}"
    "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)

GEMMA3_SPECIALS = [
    *("<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>"),
    *("<start_of_image>", "<end_of_image>", "<image_soft_token>"),
]
_GEMMA3_TEMPLATE = (
    "{{ bos_token }}{% set system = messages[0].content if messages[0].role == 'system' else none %}"
    "{% for m in messages[(0 if system is none else 1):] %}"
    "{{ '<start_of_turn>' + ('model' if m.role == 'assistant' else m.role) + '\n' }}"
    "{% if loop.first and system is not none %}{{ (system if system is string else system[0].text) + '\n\n' }}"
    "{% endif %}{% if m.content is string %}{{ m.content | trim }}{% else %}{% for part in m.content %}"
    "{{ '<start_of_image>' if part.type == 'image' else part.text | trim }}{% endfor %}{% endif %}"
    "{{ '<end_of_turn>\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"
)


def write_smolvlm(folder: Path, *, edit=None, **changes) -> Path:
    """A tile is 64 pixels a side and 16 tokens. `changes` go into the config, and `edit` may change the tensors."""
    ids = {text: 256 + index for index, text in enumerate(SMOLVLM_SPECIALS)}
    text = text_config("mistral", model_type="llama", vocab_size=VOCAB, eos_token_id=ids["<|im_end|>"])
    del text["sliding_window"]
    vision = _vision_config(hidden_size=64, intermediate_size=96, image_size=64, patch_size=8)
    tensors = _with_vision_encoder(text, "model.text_model.", vision, "model.vision_model")
    tensors.linear("model.connector.modality_projection.proj", text["hidden_size"], 4 * 64, 0.5)
    config = {
        "architectures": ["Idefics3ForConditionalGeneration"],
        "model_type": "idefics3",
        "image_token_id": ids["<image>"],
        "pad_token_id": ids["<|im_end|>"],
        "scale_factor": 2,
        "tie_word_embeddings": False,
        "text_config": text,
        "vision_config": vision,
    }
    processor = {"processor_class": "Idefics3Processor"}
    files = {
        "config": config | changes,
        "generation_config": {"eos_token_id": ids["<end_of_utterance>"]},
        "processor_config": processor | {"image_seq_len": 16},
        "preprocessor_config": processor
        | _SCALING
        | {
            "image_processor_type": "Idefics3ImageProcessor",
            "do_convert_rgb": True,
            "do_image_splitting": True,
            "do_pad": True,
            "max_image_size": {"longest_edge": 64},
            "size": {"longest_edge": 256},
            "resample": 1,
        },
        "tokenizer_config": processor
        | {
            "bos_token": "<|im_start|>",
            "eos_token": "<end_of_utterance>",
            "pad_token": "<|im_end|>",
            "additional_special_tokens": SMOLVLM_SPECIALS[-3:],
        },
    }
    return write_files(folder, tensors, edit, files, _SMOLVLM_TEMPLATE, byte_tokenizer(ids))


def write_gemma3(folder: Path, *, edit=None, **changes) -> Path:
    """A tile is 56 pixels a side and 49 tokens, which is more than the window of 40.

    As in the real encoder, the head size is not a multiple of 16, nor the MLP width of 32.
    """
    ids = {text: 256 + index for index, text in enumerate(GEMMA3_SPECIALS)}
    text = text_config("gemma3_multimodal", vocab_size=VOCAB, eos_token_id=ids["<eos>"], bos_token_id=ids["<bos>"])
    vision = _vision_config(hidden_size=96, intermediate_size=80, image_size=56, patch_size=4, num_attention_heads=4)
    tensors = _with_vision_encoder(text, "language_model.model.", vision, "vision_tower.vision_model")
    tensors.add("multi_modal_projector.mm_soft_emb_norm.weight", 96, 0.2)
    tensors.add("multi_modal_projector.mm_input_projection_weight", (96, text["hidden_size"]), 0.2)
    config = {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "boi_token_index": ids["<start_of_image>"],
        "eoi_token_index": ids["<end_of_image>"],
        "image_token_index": ids["<image_soft_token>"],
        "eos_token_id": [ids["<eos>"], ids["<end_of_turn>"]],
        "mm_tokens_per_image": 49,
        "text_config": text,
        "vision_config": vision | {"model_type": "siglip_vision_model", "vision_use_head": False},
    }
    processor = {"processor_class": "Gemma3Processor"}
    marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    files = {
        "config": config | changes,
        "processor_config": processor | {"image_seq_length": 49},
        "preprocessor_config": processor
        | _SCALING
        | {
            "image_processor_type": "Gemma3ImageProcessor",
            "do_convert_rgb": None,
            "do_pan_and_scan": None,
            "image_seq_length": 49,
            "size": {"height": 56, "width": 56},
            "resample": 2,
        },
        "tokenizer_config": processor
        | marks
        | {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>", "extra_special_tokens": marks},
    }
    return write_files(folder, tensors, edit, files, _GEMMA3_TEMPLATE, byte_tokenizer(ids, first="<bos>"))


WRITERS = {"smolvlm": write_smolvlm, "gemma3": write_gemma3}


def _vision_config(**sizes):
    return {"num_hidden_layers": 2, "num_attention_heads": 2} | sizes


def _with_vision_encoder(text, text_prefix, config, vision):
    tensors = Seeded({name.replace("model.", text_prefix, 1): values for name, values in seeded_tensors(text).items()})
    hidden, inner, patch = config["hidden_size"], config["intermediate_size"], config["patch_size"]
    tensors.add(f"{vision}.embeddings.patch_embedding.weight", (hidden, 3, patch, patch), 1 / patch)
    tensors.add(f"{vision}.embeddings.patch_embedding.bias", hidden, 0.3)
    tensors.add(f"{vision}.embeddings.position_embedding.weight", ((config["image_size"] // patch) ** 2, hidden), 0.5)
    for index in range(config["num_hidden_layers"]):
        layer = f"{vision}.encoder.layers.{index}"
        for name in ("q", "k", "v", "out"):
            tensors.linear(f"{layer}.self_attn.{name}_proj", hidden, hidden, 1.3, bias=True)
        tensors.linear(f"{layer}.mlp.fc1", inner, hidden, bias=True)
        tensors.linear(f"{layer}.mlp.fc2", hidden, inner, bias=True)
        tensors.layer_norm(f"{layer}.layer_norm1", hidden)
        tensors.layer_norm(f"{layer}.layer_norm2", hidden)
    tensors.layer_norm(f"{vision}.post_layernorm", hidden)
    return tensors


def byte_tokenizer(specials, first=None):
    """Each byte's token id is its value. With special tokens, a text begins with `first`."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in shown]
    vocab = {chr(byte if byte in shown else 256 + hidden.index(byte)): byte for byte in range(256)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    begun = [{"SpecialToken": {"id": first, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    return {
        "version": "1.0",
        "added_tokens": [{"id": token, "content": text, **flags} for text, token in specials.items()],
        "pre_tokenizer": byte_level,
        "post_processor": first
        and {
            "type": "TemplateProcessing",
            "single": begun,
            "pair": [*begun, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {first: {"id": first, "ids": [specials[first]], "tokens": [first]}},
        },
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }


def write_files(folder, tensors, edit, files, template, tokenizer):
    if edit:
        edit(tensors)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(dict(tensors), folder / "model.safetensors")
    files["tokenizer_config"] |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    for name, content in (files | {"chat_template": {"chat_template": template}, "tokenizer": tokenizer}).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def seeded_tiles(count, side):
    return np.random.RandomState(side).uniform(-1, 1, (count, 3, side, side)).astype(np.float32)
