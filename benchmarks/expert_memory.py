"""Measures a server's peak memory beyond its weights and KV, while it packs and serves models of experts. Linux only.

Each file has a published model's shapes and random weights, and as many of its layers as fit in `--gb`.
"""

import argparse
import json
import math
import os
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import gguf
import numpy as np
import psutil

from benchmarks.served import Served
from stoker.home import cache_folder
from stoker.models.footprint import estimate
from stoker.models.reader import open_checkpoint
from stoker.models.tokenizers.byte_level import byte_level_spec
from stoker.options import EngineOptions
from tests.runtimes.native.families.gguf_writer import convert, plain_vocabulary, write
from tests.runtimes.native.families.tiny import FULL, LINEAR, SLIDING, seeded_tensors, text_config
from tests.runtimes.native.families.tiny_tensors import Seeded

PHASES = ["packing", "serving", "first grammar"]  # For its first grammar, the engine loads the tokenizer too.
REQUESTS = [(1, 512, 8), (8, 32, 8)]  # how many at once, prompt tokens, and output tokens
_NO_BYTES = np.dtype([])  # An array of this type can be split and stacked, and takes no memory.


def _shape(family, layers, vocab, hidden, heads, kv_heads, **more):
    sizes = {"num_hidden_layers": layers, "vocab_size": vocab, "hidden_size": hidden}
    return text_config(family, num_attention_heads=heads, num_key_value_heads=kv_heads, **sizes, **more)


def _experts(count, chosen, inner):
    return {"num_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": inner}


def _local_experts(count, chosen, inner):
    return {"num_local_experts": count, "num_experts_per_tok": chosen, "intermediate_size": inner}


def _latent(q_rank, key_size, value_size, inner, dense_inner):
    sizes = {"q_lora_rank": q_rank, "qk_nope_head_dim": key_size, "v_head_dim": value_size}
    experts = {"n_routed_experts": 64, "moe_intermediate_size": inner, "intermediate_size": dense_inner}
    return sizes | experts | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}


_DELTA_NET = {
    "head_dim": 256, "shared_expert_intermediate_size": 512, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    "linear_num_key_heads": 16, "linear_num_value_heads": 32, "full_attention_interval": 4,
}  # fmt: skip
SHAPES = {
    "Qwen3-30B-A3B": _shape("qwen3_moe", 48, 151_936, 2048, 32, 4, head_dim=128, **_experts(128, 8, 768)),
    "Qwen3.6-35B-A3B": _shape(
        "qwen3_5_moe", 40, 248_320, 2048, 16, 2, layer_types=[LINEAR, LINEAR, LINEAR, FULL] * 10,
        **_DELTA_NET, **_experts(256, 8, 512),
    ),
    "Qwen3-Next-80B-A3B": _shape("qwen3_next", 48, 151_936, 2048, 16, 2, **_DELTA_NET, **_experts(512, 10, 512)),
    "Qwen1.5-MoE-A2.7B": _shape(
        "qwen2_moe", 24, 151_936, 2048, 16, 16, shared_expert_intermediate_size=5632, **_experts(60, 4, 1408)
    ),
    "Gemma-4-26B-A4B": _shape(
        "gemma4_moe", 30, 262_144, 2816, 16, 8, layer_types=([SLIDING] * 5 + [FULL]) * 5, sliding_window=1024,
        head_dim=256, global_head_dim=512, num_global_key_value_heads=2, intermediate_size=2112,
        num_experts=128, top_k_experts=8, moe_intermediate_size=704,
    ),
    "gpt-oss-20b": _shape(
        "gpt_oss", 24, 201_088, 2880, 64, 8, head_dim=64, layer_types=[SLIDING, FULL] * 12, sliding_window=128,
        experts_per_token=4, **_local_experts(32, 4, 2880),
    ),
    "Mixtral-8x7B": _shape("mixtral", 32, 32_000, 4096, 32, 8, head_dim=128, **_local_experts(8, 2, 14_336)),
    "Granite-4.0-H-Small": _shape(
        "granitemoehybrid", 40, 100_352, 4096, 32, 8, layer_types=(["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4,
        mamba_n_heads=128, mamba_d_head=64, mamba_d_state=128, shared_intermediate_size=1536,
        **_local_experts(72, 10, 768),
    ),
    "LFM2-8B-A1B": _shape(
        "lfm2_moe", 24, 65_536, 2048, 32, 8, layer_types=["conv", "conv", FULL, "conv"] * 6, num_dense_layers=2,
        intermediate_size=7168, **_experts(32, 4, 1792),
    ),
    "DeepSeek-V2-Lite": _shape(
        "deepseek_v2", 27, 102_400, 2048, 16, 16, num_experts_per_tok=6, **_latent(None, 128, 128, 1408, 10_944)
    ),
    "GLM-4.7-Flash": _shape(
        "glm4_moe_lite", 47, 154_880, 2048, 20, 20, num_experts_per_tok=4, **_latent(768, 192, 256, 1536, 10_240)
    ),
}  # fmt: skip


def shapes_only(config):
    """Returns the tensors, of which only the small ones have values."""
    add = Seeded.add

    def add_shape(self, name, shape, *values):
        if math.prod(np.atleast_1d(shape)) < 1 << 18:
            add(self, name, shape, *values)
        else:
            self[name] = np.empty(shape, _NO_BYTES)

    with patch.object(Seeded, "add", add_shape):
        return seeded_tensors(config)


def first_layers(config, parameters):
    """Returns the config cut to the layers that fit in `parameters`, but to at least two."""

    def cut(layers):
        types = {"layer_types": [*config["layer_types"][: layers - 1], attention]} if attention else {}
        return config | {"num_hidden_layers": layers} | types

    attention = next((kind for kind in config.get("layer_types", ()) if kind in (FULL, "attention")), None)
    layers = config["num_hidden_layers"]
    whole = sum(values.size for values in shapes_only(config).values())
    outside = config["vocab_size"] * config["hidden_size"] * (1 if config.get("tie_word_embeddings", True) else 2)
    fitting = int(layers * (parameters - outside) / (whole - outside))
    return config if fitting >= layers else cut(max(fitting, 2))


def write_gguf(config, folder):
    random = np.random.default_rng(0)

    def encode(values, kind):
        if values.dtype != _NO_BYTES:
            return gguf.quantize(values, kind)
        if kind != gguf.GGMLQuantizationType.Q4_0:
            return random.standard_normal(values.shape, np.float32) * values.shape[-1] ** -0.5
        count = values.size // 32
        blocks = random.bit_generator.random_raw(-(-count * 18 // 8)).view(np.uint8)[: count * 18].reshape(count, 18)
        # Codes have a mean of -1/2, so with scales of one sign every token would go to the same experts.
        blocks.view(np.float16)[:, 0] = np.resize(
            np.float16([1, -1, -1, 1, 1, -1]) * values.shape[-1] ** -0.5 / 5, count
        )
        return blocks

    metadata, tensors = convert(config, shapes_only(config))
    return write(folder / "model.gguf", metadata | plain_vocabulary(config["vocab_size"]), tensors, "Q4_0", encode)


def write_safetensors(config, folder):
    tensors, header, end = shapes_only(config), {}, 0
    for name, values in tensors.items():
        header[name] = {"dtype": "F16", "shape": values.shape, "data_offsets": [end, end := end + 2 * values.size]}
    noise = (np.random.default_rng(0).standard_normal(10_000_019) * config["hidden_size"] ** -0.5).astype(np.float16)
    with (folder / "model.safetensors").open("wb") as stream:
        stream.write(len(text := json.dumps(header).encode()).to_bytes(8, "little") + text)
        for values in tensors.values():
            if values.dtype != _NO_BYTES:
                stream.write(values.astype(np.float16).tobytes())
                continue
            for left in range(values.size, 0, -len(noise)):
                stream.write(np.roll(noise, stream.tell())[:left])
    vocabulary = plain_vocabulary(config["vocab_size"])
    tokenizer = byte_level_spec([], vocabulary["tokenizer.ggml.merges"], ignore_merges=False)
    pieces = vocabulary["tokenizer.ggml.tokens"]
    tokenizer["model"] |= {"type": "BPE", "vocab": {piece: token for token, piece in enumerate(pieces)}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


FORMATS = {"gguf": (write_gguf, 18 / 32), "safetensors": (write_safetensors, 34 / 32)}  # packed bytes for each weight


@contextmanager
def anonymous_memory_samples():
    """Yields a list that gets the frontend's and then the engine's resident memory without their files, every 10 ms."""
    samples, done = [], threading.Event()

    def sample():
        while not done.wait(0.01):
            with suppress(psutil.Error):
                infos = [child.memory_info() for child in psutil.Process().children(recursive=True)]
                if len(infos) == 2:
                    samples.append([info.rss - info.shared for info in infos])

    threading.Thread(target=sample).start()
    try:
        yield samples
    finally:
        done.set()


def measure(model, vocab_size, kv):
    """Returns the seconds of the first start, the weights' bytes, and each phase's samples beyond weights and KV."""
    random = np.random.default_rng(0)
    with anonymous_memory_samples() as samples, Served(model, "--runtime", "native", "--kv-memory", kv) as server:
        starts = [len(samples)]
        for count, length, output in REQUESTS:
            server.generate(random.integers(0, vocab_size, (count, length)).tolist(), output)
        starts.append(len(samples))
        server.post("/v1/completions", prompt=[1], max_tokens=1, regex="[a-z]+")
        maps = [process.memory_maps() for process in server.processes]
    weights = sum(area.size for area in maps[1] if area.path.endswith(".pack"))
    code = [sum(area.rss - area.anonymous for area in areas if not area.path.endswith(".pack")) for areas in maps]
    packing, *later = np.split(np.add(samples, code), starts)
    phases = [packing, *(one - [0, kv] for one in later)]
    return server.ready_seconds, weights, dict(zip(PHASES, phases, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--gb", type=float, default=psutil.virtual_memory().total / 2e9, help="of packed weights")
    arguments = parser.parse_args()
    parent = cache_folder("weights").parent
    print("Peaks are in MB beyond the weights and KV: the engine's/the whole server's.")
    for name in arguments.shapes:
        for format in arguments.formats:
            write_model, weight_bytes = FORMATS[format]
            config = first_layers(SHAPES[name], arguments.gb * 1e9 / weight_bytes)
            with tempfile.TemporaryDirectory(dir=parent) as home, patch.dict(os.environ, STOKER_HOME=home):
                model = write_model(config, Path(home))
                footprint = estimate(open_checkpoint(model), EngineOptions())
                # This is just enough for the requests. Snapshots would fill any spare, and count as overhead.
                kv = sum(count * footprint.kv_bytes(length + output) for count, length, output in REQUESTS)
                seconds, weights, phases = measure(model, config["vocab_size"], kv)
            layers = f"{config['num_hidden_layers']} of {SHAPES[name]['num_hidden_layers']} layers"
            sizes = f"weights {weights / 1e9:.1f} GB, KV {kv / 1e6:.0f} MB"
            peaks = [
                f"{phase} {one[:, 1].max() / 1e6:.0f}/{one.sum(1).max() / 1e6:.0f}" for phase, one in phases.items()
            ]
            print(f"{name}, {format}, {layers}: {sizes}, ready after {seconds:.0f} s; {', '.join(peaks)}", flush=True)


if __name__ == "__main__":
    main()
