"""Files as Ollama's own converter writes them, against the same models as llama.cpp's converter writes them."""

import numpy as np
import pytest

from stoker.errors import ModelError
from stoker.generation.input.chat_format import ChatFormat
from stoker.generation.pipeline import compile_template
from stoker.generation.request.types import Chat
from stoker.models.reader import open_checkpoint
from stoker.models.runnable import check_runnable
from stoker.models.tokenizers.loading import open_tokenizer
from stoker.options import EngineOptions
from tests.runtimes.native.families.gguf_writer import plain_vocabulary, write
from tests.runtimes.native.families.test_gguf import TOKENS, converted, logits

ENCODER = {name: np.ones(4, np.float32) for name in ("v.blk.0.ln1.weight", "mm.norm.weight", "a.conv1d.0.bias")}


def gemma3(keys, tensors, metadata):
    for key in ("attention.layer_norm_rms_epsilon", "rope.scaling.factor", "rope.freq_base"):
        del keys[key]
    keys |= {"rope.local.freq_base": keys.pop("rope.freq_base_swa"), "vision.block_count": 1}
    for key, extra in (("tokens", "<image_soft_token>"), ("token_type", 3)):
        metadata[f"tokenizer.ggml.{key}"] = [*metadata[f"tokenizer.ggml.{key}"], extra]


def gemma4(keys, tensors, metadata):
    metadata["tokenizer.ggml.model"] = "llama"
    for name in [name for name in tensors if name.endswith("ffn_down_exps.scale")]:
        tensors[name.replace("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")] = tensors.pop(name)


def qwen35(keys, tensors, metadata):
    layers = keys["block_count"] = keys["block_count"] - keys.pop("nextn_predict_layers")
    recurrent = keys.pop("attention.recurrent_layers")[:layers]
    keys["attention.head_count_kv"] = [0 if one else keys["attention.head_count_kv"] for one in recurrent]
    keys |= {"ssm.v_head_reordered": True, "rope.mrope_interleaved": True, "image_token_id": 5}
    keys |= {"mrope_sections": [1, 1, 2], "norm_top_k_prob": True}
    for name in list(tensors):
        stored = name.replace(f"blk.{layers}.", "mtp.layers.0.").replace("ssm_dt.bias", "ssm_dt")
        tensors[stored] = tensors.pop(name)


def lfm2(keys, tensors, metadata):
    metadata["tokenizer.ggml.pre"] = "default"
    keys["feed_forward_length"] += 32
    tensors["output_norm.weight"] = tensors.pop("token_embd_norm.weight")


def mistral3(keys, tensors, metadata):
    metadata["tokenizer.ggml.pre"] = "default"
    keys |= {f"rope.scaling.{name}": keys.pop(f"rope.scaling.yarn_{name}") for name in ("beta_fast", "beta_slow")}
    keys |= {"rope.scaling.mscale": 1.0, "rope.scaling.mscale_all_dim": keys.pop("rope.scaling.yarn_log_multiplier")}
    keys |= {"rope.scaling_beta": keys.pop("attention.temperature_scale"), "image_token_index": 10}
    keys |= {"spatial_merge_size": 2, "mm.projector_bias": False}


GEMMA3_DEFAULTS = {
    "gemma3.attention.layer_norm_rms_epsilon": 1e-6,
    "gemma3.rope.freq_base": 1e6,
    "gemma3.rope.scaling.factor": 8.0,
}
CASES = {
    "gemma3": (gemma3, GEMMA3_DEFAULTS),
    "gemma4_moe": (gemma4, {"tokenizer.ggml.model": "gemma4"}),
    "qwen3_5_moe": (qwen35, {}),
    "lfm2": (lfm2, {"tokenizer.ggml.pre": "lfm2"}),
    "ministral3": (mistral3, {"tokenizer.ggml.pre": "tekken"}),
}


def write_both(folder, name):
    change, shared = CASES[name]
    metadata, tensors = converted(name)
    usual = write(folder / "usual.gguf", metadata := metadata | shared, tensors)
    prefix = f"{metadata['general.architecture']}."
    keys = {key.removeprefix(prefix): metadata.pop(key) for key in list(metadata) if key.startswith(prefix)}
    change(keys, tensors, metadata)
    metadata |= {prefix + key: value for key, value in keys.items()}
    return usual, write(folder / "ollama.gguf", metadata, tensors | ENCODER)


@pytest.mark.parametrize("name", CASES)
def test_the_text_model_has_the_same_bits_and_vocabulary(tmp_path, name):
    files = write_both(tmp_path, name)
    np.testing.assert_array_equal(*(logits(file, TOKENS[:50], speculate="off") for file in files))
    usual, ollama = map(open_checkpoint, files)
    for key in ("tokenizer.ggml.model", "tokenizer.ggml.pre", "tokenizer.ggml.tokens"):
        assert ollama.metadata[key] == usual.metadata[key]
    assert "vision or audio encoder is not used" in ollama.warnings[0]
    with pytest.raises(ModelError, match="the file also holds a vision"):
        check_runnable(ollama, EngineOptions(runtime="llamacpp"))


def test_qwen3_vl_has_the_bits_of_its_text_model(tmp_path):
    metadata, tensors = converted("qwen3")
    keys = {key.replace("qwen3.", "qwen3vl."): value for key, value in metadata.items()}
    keys |= {
        "general.architecture": "qwen3vl",
        "qwen3vl.rope.mrope_section": [6, 5, 5],
        "qwen3vl.vision.block_count": 1,
    }
    files = write(tmp_path / "usual.gguf", metadata, tensors), write(tmp_path / "ollama.gguf", keys, tensors | ENCODER)
    np.testing.assert_array_equal(*(logits(file, TOKENS[:50]) for file in files))


def test_gemma_3_gets_the_template_that_its_file_lacks(tmp_path):
    file = write(tmp_path / "a.gguf", plain_vocabulary(300) | {"general.architecture": "gemma3"}, {})
    tokenizer = open_tokenizer(open_checkpoint(file))
    texts = {"system": "Be brief.", "user": "Hi", "assistant": "Hello "}
    chat = Chat(messages=[{"role": role, "content": texts[role]} for role in (*texts, "user")])
    prompt, _ = ChatFormat(compile_template(tokenizer, None, file)).prepare(chat)
    turns = (
        "user\nBe brief.\n\nHi<end_of_turn>\n",
        "model\nHello<end_of_turn>\n",
        "user\nHi<end_of_turn>\n",
        "model\n",
    )
    assert tokenizer.controls.unmark(prompt) == "<start_of_turn>".join((tokenizer.named_tokens["bos_token"], *turns))
