"""A roofline model: the machine's int8 peak and bandwidth, and the speed that they allow a workload."""

import math
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from stoker._kernels import BLOCK_TOKENS
from stoker.graph.operations import KVCache
from stoker.hardware import chosen_isa
from stoker.models.footprint import native_kv_bits
from stoker.options import EngineOptions


class Limits(NamedTuple):
    operations: float
    bandwidth: float


class Probe:
    def __init__(self, threads):
        self._folder = tempfile.TemporaryDirectory()
        self._command = [Path(self._folder.name, "limits"), str(threads)]
        source = Path(__file__).with_suffix(".cpp")
        flags = ["-std=c++20", "-O2", "-march=native", "-pthread", f"-DSTOKER_{chosen_isa()}"]
        subprocess.run(["c++", *flags, source, "-o", self._command[0]], check=True)

    def measure(self):
        return Limits(*map(float, subprocess.check_output(self._command).split()))


def ceiling(workload, checkpoint, limits):
    """Returns the tokens/s if each step took only the longer of its matrix arithmetic and its memory reads."""
    config, depth = checkpoint.config, checkpoint.config["num_hidden_layers"]
    prefixes = tuple(f"blk.{layer}." for layer in range(depth))  # without an MTP head
    layers = [tensor for name, tensor in checkpoint.tensors.items() if name.startswith(prefixes)]
    head = checkpoint.tensors.get("output.weight") or checkpoint.tensors["token_embd.weight"]
    active = (config.get("num_experts_per_tok") or config.get("top_k_experts") or 1) / (config.get("num_experts") or 1)

    def share(tensor, tokens):
        """Returns the fraction of a tensor that is used if tokens pick experts independently, an upper estimate."""
        return 1 - (1 - active) ** tokens if "_exps." in tensor.name else 1

    # In the last layer, a token without logits needs only the Q, K and V projections.
    late = [t for t in layers if t.name.startswith((f"{prefixes[-1]}ffn", f"{prefixes[-1]}attn_output"))]
    per_output = 2 * sum(math.prod(tensor.shape) * share(tensor, 1) for tensor in [*late, head])
    per_token = 2 * sum(math.prod(tensor.shape) * share(tensor, 1) for tensor in layers if tensor not in late)

    cache = KVCache(1, config["head_dim"], native_kv_bits(checkpoint, EngineOptions()))
    token_bytes = cache.head_bytes / BLOCK_TOKENS / cache.head_size  # for one dimension of a key and of a value

    def state_bytes(layer, length):
        kind = config["layer_types"][layer] if "layer_types" in config else "full_attention"
        if kind == "linear_attention":
            return 4 * math.prod(config[f"linear_{n}"] for n in ("num_value_heads", "key_head_dim", "value_head_dim"))
        keys = checkpoint.tensors.get(f"blk.{layer}.attn_k.weight")
        width = keys.shape[0] if keys else config["head_dim"] * config["num_key_value_heads"]
        return token_bytes * width * (min(length, config["sliding_window"]) if kind == "sliding_attention" else length)

    def step_seconds(tokens, length):
        operations = workload.requests * (tokens * per_token + per_output)
        read = sum(t.row_size * math.prod(t.shape[:-1]) * share(t, workload.requests * tokens) for t in [*layers, head])
        read += workload.requests * sum(state_bytes(layer, length) for layer in range(depth))
        return max(operations / limits.operations, read / limits.bandwidth)

    prompt, count = workload.prompt_tokens, workload.output_tokens
    first = step_seconds(prompt, prompt)
    last = first + sum(step_seconds(1, prompt + made) for made in range(1, count))
    return workload.rate(first, last)
