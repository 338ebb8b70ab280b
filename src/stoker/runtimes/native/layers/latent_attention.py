"""Multi-head latent attention (MLA), with absorbed projections.

The cache holds each token's latent and its RoPE key, which all heads share. A head's key projection is applied to its
query instead of to every latent, and its value projection to its weighted sum of latents.
"""

from collections.abc import Iterator

from stoker.graph.operations import Matrix
from stoker.models.families.config import FULL
from stoker.models.families.deepseek import DeepseekConfig
from stoker.portable_math import rsqrt
from stoker.runtimes.native.layers.builder import ModelBuilder


class LatentAttention:
    def __init__(self, model: ModelBuilder[DeepseekConfig], layer: str, index: int) -> None:
        self._model, self._config = model, model.config
        self._module, self._input_norm = f"{layer}.self_attn", f"{layer}.input_layernorm"
        self._cache = model.kv_cache(index, model.config.kv_spec(index, model.context))

    def store(self, x: int) -> int:
        """Stores each token's latent and RoPE key. Returns the layer's normalized input."""
        config, graph, select = self._config, self._model.graph, self._model.params.select
        rank, norm = config.kv_lora_rank, self._input_norm
        source = f"{self._module}.kv_a_proj_with_mqa", (config.head_size, config.hidden_size)
        matrices = [select(*source, rows, role="value", norm=norm) for rows in (range(rank), self._rope_rows(rank))]
        latent, key = graph.linear(normed := self._model.norm(x, norm), matrices)
        latent = self._normalize(latent, "kv_a", rank)
        joined = graph.concat([(latent, 0, rank), (self._rotate(key), 0, config.qk_rope_head_dim)])
        graph.store_kv(self._cache, joined, joined)
        return normed

    def add_to(self, x: int, *, last: bool = False, first_position: int = 0) -> int:
        """Returns x + attention. In the `last` layer, it keeps only the rows that need logits."""
        config, graph = self._config, self._model.graph
        heads, rank, rotary = config.num_attention_heads, config.kv_lora_rank, config.qk_rope_head_dim
        plain, rotated = self._queries(self.store(x))
        to_keys, to_values = self._head_matrices()
        parts = (graph.head_linear(plain, to_keys), rank), (rotated, rotary)
        queries = graph.concat([(part, head * size, size) for head in range(heads) for part, size in parts])
        scale = rsqrt(config.qk_nope_head_dim + rotary) * config.rope(FULL).score_factor()
        attended = graph.attention(self._cache, queries, scale, first_position, selected_only=last)
        if last:
            x, attended = graph.gather_rows(x), graph.gather_rows(attended)
        output = self._model.params.linear(f"{self._module}.o_proj", config.hidden_size, heads * config.v_head_dim)
        return graph.add_linear(x, graph.head_linear(attended, to_values), output)

    def _queries(self, normed: int) -> tuple[int, int]:
        """Returns all heads' parts without RoPE, and their rotated parts."""
        config, graph, params = self._config, self._model.graph, self._model.params
        module, norm, width = f"{self._module}.q_proj", self._input_norm, config.hidden_size
        if rank := config.q_lora_rank:
            (latent,) = graph.linear(normed, [params.linear(f"{self._module}.q_a_proj", rank, width, norm=norm)])
            normed = self._normalize(latent, "q_a", rank)
            module, norm, width = f"{self._module}.q_b_proj", f"{self._module}.q_a_layernorm", rank
        plain_size = config.qk_nope_head_dim
        size = plain_size + config.qk_rope_head_dim
        starts = range(0, config.num_attention_heads * size, size)
        plain_rows = (start + row for start in starts for row in range(plain_size))
        rope_rows = (row for start in starts for row in self._rope_rows(start + plain_size))
        matrices = [params.select(module, (starts.stop, width), rows, norm=norm) for rows in (plain_rows, rope_rows)]
        plain, rotated = graph.linear(normed, matrices)
        return plain, self._rotate(rotated)

    def _head_matrices(self) -> tuple[list[Matrix], list[Matrix]]:
        """Returns each head's transposed key projection, and its value projection."""
        config, params, module = self._config, self._model.params, self._module
        heads, rank = config.num_attention_heads, config.kv_lora_rank
        key_size, value_size = config.qk_nope_head_dim, config.v_head_dim

        def each(name: str, shape: tuple[int, ...], rows: slice, *, transposed: bool = False) -> list[Matrix]:
            size = shape[0] // heads if len(shape) == 2 else shape[1]
            parts = (range(head * size, (head + 1) * size)[rows] for head in range(heads))
            return [params.select(f"{module}.{name}", shape, one, role="value", transposed=transposed) for one in parts]

        if f"{module}.k_b_proj.weight" in params.tensors:  # Newer GGUF files store them in this form.
            keys = each("k_b_proj", (heads, rank, key_size), slice(None))
            return keys, each("v_b_proj", (heads, value_size, rank), slice(None))
        both = "kv_b_proj", (heads * (key_size + value_size), rank)
        return each(*both, slice(key_size), transposed=True), each(*both, slice(key_size, None))

    def _rope_rows(self, first: int) -> Iterator[int]:
        """Yields one head's rotated rows for the kernels, which pair dimension i with i + size / 2."""
        rows = range(first, first + self._config.qk_rope_head_dim)
        yield from (*rows[::2], *rows[1::2]) if self._config.rope_interleave else rows

    def _rotate(self, heads: int) -> int:
        size = self._config.qk_rope_head_dim
        return self._model.graph.rope(heads, self._model.rope_table(FULL, size), size)

    def _normalize(self, latent: int, name: str, rank: int) -> int:
        weight = self._model.params.norm_weight(f"{self._module}.{name}_layernorm", rank)
        return self._model.graph.rms_norm(latent, weight, self._config.latent_norm_eps)
