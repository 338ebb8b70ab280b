"""A roofline model: the machine's int8 peak and bandwidth, and the speed that they allow a workload."""

import math
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from stoker._kernels import BLOCK_TOKENS
from stoker.graph.operations import KVCache
from stoker.hardware import chosen_isa
from stoker.models.families import DECODERS
from stoker.models.families.config import KVSpec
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


def attended_keys(start, end, window):
    """Counts the keys that the queries at positions `start` to `end - 1` see in all. A window of 0 is no limit."""
    return sum(min(position + 1, window or end) for position in range(start, end))


def ceiling(workload, checkpoint, limits):
    """Returns the tokens/s if each step took only the longer of its arithmetic and its memory reads.

    The arithmetic is the products with the weights and attention's two products, all at the int8 peak.
    """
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

    prompt, count = workload.prompt_tokens, workload.output_tokens
    decoder = checkpoint.parse_config(DECODERS[checkpoint.model_type].config)
    specs = [decoder.cache_spec(layer, prompt + count) for layer in range(depth)]
    kv_bits = native_kv_bits(checkpoint, EngineOptions())

    def attention_operations(spec, start, end):
        """A query and a key take a multiply and an add per dimension, once for the score and once for the value."""
        return 4 * decoder.num_attention_heads * spec.head_size * attended_keys(start, end, spec.window)

    def state_bytes(spec, length):
        if not isinstance(spec, KVSpec):
            return 4 * spec.value_heads * spec.key_size * spec.value_size
        token_bytes = spec.heads * KVCache(spec.heads, spec.head_size, kv_bits).head_bytes / BLOCK_TOKENS
        return token_bytes * min(length, spec.window or length)

    def step_seconds(tokens, length):
        queries = [tokens] * (depth - 1) + [1]  # The last layer attends only for the token with logits.
        attending = [(spec, count) for spec, count in zip(specs, queries, strict=True) if isinstance(spec, KVSpec)]
        attention = sum(attention_operations(spec, length - count, length) for spec, count in attending)
        operations = workload.requests * (tokens * per_token + per_output + attention)
        read = sum(t.row_size * math.prod(t.shape[:-1]) * share(t, workload.requests * tokens) for t in [*layers, head])
        read += workload.requests * sum(state_bytes(spec, length) for spec in specs)
        return max(operations / limits.operations, read / limits.bandwidth)

    first = step_seconds(prompt, prompt)
    last = first + sum(step_seconds(1, prompt + made) for made in range(1, count))
    return workload.rate(first, last)
