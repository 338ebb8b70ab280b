"""Checkpoints made for tests: tiny seeded ones, and GGUF copies of safetensors folders."""

import json
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file

from stoker.models.reader import open_checkpoint

TINY_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 203,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "tie_word_embeddings": False,
    "eos_token_id": 2,
}


def tiny_tensors(config):
    """Returns seeded weights that bfloat16 and float16 both hold exactly, with sharp attention and uneven norms."""
    random = np.random.RandomState(7)  # its stream is frozen across numpy versions
    hidden, inner, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    size = config.get("head_dim", hidden // config["num_attention_heads"])
    queries, keys = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    tensors = {}

    def add(name, shape, spread, mean=0.0):
        values = np.round((mean + spread * random.standard_normal(shape)) * 2**14) / 2**14
        tensors[name] = (values.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)

    def add_linear(module, rows, columns, gain=1.0, bias=False):
        add(f"{module}.weight", (rows, columns), gain / np.sqrt(columns))
        if bias:
            add(f"{module}.bias", rows, 0.3)

    add("model.embed_tokens.weight", (vocab, hidden), 0.3)
    for index in range(config["num_hidden_layers"]):
        layer, biased = f"model.layers.{index}", config.get("attention_bias")
        add(f"{layer}.input_layernorm.weight", hidden, 0.2, 1)
        add(f"{layer}.post_attention_layernorm.weight", hidden, 0.2, 1)
        add_linear(f"{layer}.self_attn.q_proj", queries, hidden, 1.4, biased)
        add_linear(f"{layer}.self_attn.k_proj", keys, hidden, 1.4, biased)
        add_linear(f"{layer}.self_attn.v_proj", keys, hidden, 1, biased)
        add_linear(f"{layer}.self_attn.o_proj", hidden, queries, 0.5, biased)
        for name, rows, columns in [("gate", inner, hidden), ("up", inner, hidden), ("down", hidden, inner)]:
            add_linear(f"{layer}.mlp.{name}_proj", rows, columns, 0.7, config.get("mlp_bias"))
    add("model.norm.weight", hidden, 0.2, 1)
    if not config["tie_word_embeddings"]:
        add_linear("lm_head", vocab, hidden, 2)
    return tensors


def write_tiny(folder: Path, *, shards=1, dtype=np.float32, edit=None, **changes) -> Path:
    """Writes a Llama checkpoint without a tokenizer. `changes` go into its config; `edit` may change its tensors."""
    folder.mkdir(parents=True, exist_ok=True)
    config = TINY_CONFIG | changes
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: values.astype(dtype) for name, values in tiny_tensors(config).items()}
    if edit:
        edit(tensors)
    files = (
        [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    weight_map = {name: files[i % shards] for i, name in enumerate(tensors)}
    for file in files:
        save_file({name: tensors[name] for name in tensors if weight_map[name] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def write_gguf(folder: Path, file: Path, tensor_type="Q8_0", *, edit=None, **writer_options) -> Path:
    """Converts a Llama folder to GGUF, with its byte-level tokenizer if it has one. `edit` may add to the writer."""
    checkpoint = open_checkpoint(folder)
    config = checkpoint.config
    size = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
    writer = gguf.GGUFWriter(file, "llama", **writer_options)
    for key, value in {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": size,
        "attention.value_length": size,
        "rope.dimension_count": size,
    }.items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_float32("llama.rope.freq_base", config["rope_theta"])
    writer.add_float32("llama.attention.layer_norm_rms_epsilon", config["rms_norm_eps"])
    _add_vocabulary(writer, folder, config)
    if edit:
        edit(writer)

    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in checkpoint.tensors.items():
        values = tensor.floats()
        if ".q_proj." in name or ".k_proj." in name:
            rows = np.arange(len(values))
            values = values[rows - rows % size + rows % size // 2 + rows % 2 * (size // 2)]
        kind = gguf.GGMLQuantizationType[tensor_type if values.ndim == 2 else "F32"]
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def _add_vocabulary(writer, folder, config):
    writer.add_tokenizer_model("gpt2")
    if not (folder / "tokenizer.json").exists():
        writer.add_token_list([f"t{token}" for token in range(config["vocab_size"])])
        writer.add_eos_token_id(config["eos_token_id"])
        return
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    texts = {token: text for text, token in tokenizer["model"]["vocab"].items()}
    special = {added["id"] for added in tokenizer["added_tokens"]}
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([texts[token] for token in range(len(texts))])
    writer.add_token_types([3 if token in special else 1 for token in range(len(texts))])
    writer.add_add_bos_token(False)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
