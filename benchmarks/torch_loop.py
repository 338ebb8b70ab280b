"""The GPU's peer: a plain PyTorch loop for Llama in bf16, with random weights, whose steps are CUDA graphs."""

import time
from types import SimpleNamespace

import torch
from torch.nn import functional

from stoker.workloads import Timing


def copy_bandwidth():
    """Returns the bytes per second that a large copy reads and writes."""
    source = torch.randint(256, (1 << 30,), dtype=torch.uint8, device="cuda")
    target, times = source.clone(), []
    for _ in range(20):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        target.copy_(source)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return 2 * len(source) / min(times)


def _random(rows, columns):
    return torch.randn(rows, columns, dtype=torch.bfloat16, device="cuda") * columns**-0.5


class TorchLoop:
    """Its projections are fused, its cache is contiguous, and it decodes greedily without returning to the host."""

    def __init__(self, config):
        self._config = config = SimpleNamespace(**config)
        hidden, inner = config.hidden_size, config.intermediate_size
        self._head_size = hidden // config.num_attention_heads
        self._heads = [config.num_attention_heads + config.num_key_value_heads, config.num_key_value_heads]
        shapes = (sum(self._heads) * self._head_size, hidden), (hidden, hidden), (2 * inner, hidden), (hidden, inner)
        self._layers = [[_random(*shape) for shape in shapes] for _ in range(config.num_hidden_layers)]
        self._embedding = _random(config.vocab_size, hidden)
        self._norm = torch.ones(hidden, dtype=torch.bfloat16, device="cuda")
        self._frequencies = config.rope_theta ** -(torch.arange(0, self._head_size, 2, device="cuda") / self._head_size)
        self._graphs = {}

    def generate(self, prompts, count):
        key = len(prompts), len(prompts[0]), count
        if key not in self._graphs:
            self._graphs[key] = self._capture(*key)
        tokens, prefill, decode, _ = self._graphs[key]
        started = time.perf_counter()
        tokens.copy_(torch.tensor(prompts))
        prefill.replay()
        torch.cuda.synchronize()
        first = time.perf_counter()
        for _ in range(count - 1):
            decode.replay()
        torch.cuda.synchronize()
        return Timing(first - started, time.perf_counter() - started)

    def _capture(self, batch, length, count):
        tokens = torch.zeros(batch, length, dtype=torch.long, device="cuda")
        last, position = tokens[:, :1].clone(), tokens[0, :1].clone()
        shape = len(self._layers), 2, batch, self._config.num_key_value_heads, length + count, self._head_size
        cache = torch.zeros(shape, dtype=torch.bfloat16, device="cuda")

        def prefill():
            last.copy_(self._forward(tokens, torch.arange(length, device="cuda"), cache))
            position.fill_(length)

        def decode():
            last.copy_(self._forward(last, position, cache))
            position.add_(1)

        graphs = []
        for step in (prefill, decode):
            step()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
            graphs.append(graph)
        return tokens, *graphs, (last, position, cache)  # The graphs do not keep their tensors alive.

    def _forward(self, tokens, positions, cache):
        """Decoding attends to the whole cache without a mask. That gives wrong tokens, but the fastest attention."""
        angles = torch.outer(positions, self._frequencies).repeat(1, 2)
        cosines, sines = angles.cos().bfloat16(), angles.sin().bfloat16()
        x = self._embedding[tokens]
        for (qkv, output, gate_up, down), (keys, values) in zip(self._layers, cache, strict=True):
            heads = functional.linear(self._normalize(x), qkv).unflatten(2, (-1, self._head_size)).transpose(1, 2)
            rotated, v = heads.split(self._heads, dim=1)
            first, second = rotated.chunk(2, dim=-1)
            rotated = torch.addcmul(rotated * cosines, torch.cat([-second, first], dim=-1), sines)
            q, k = rotated.split(self._config.num_attention_heads, dim=1)
            keys.index_copy_(2, positions, k)
            values.index_copy_(2, positions, v)
            is_prefill = tokens.shape[1] > 1
            context = (k, v) if is_prefill else (keys, values)
            attended = functional.scaled_dot_product_attention(q, *context, is_causal=is_prefill, enable_gqa=True)
            x = x + functional.linear(attended.transpose(1, 2).flatten(2), output)
            gate, up = functional.linear(self._normalize(x), gate_up).chunk(2, dim=-1)
            x = x + functional.linear(functional.silu(gate) * up, down)
        return functional.linear(self._normalize(x[:, -1:]), self._embedding).argmax(-1)

    def _normalize(self, x):
        return functional.rms_norm(x, self._norm.shape, self._norm, self._config.rms_norm_eps)
