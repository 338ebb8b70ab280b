"""Grouped-query attention, in the pieces that families put together in their own ways."""

from stoker._kernels import Weights
from stoker.models.families.config import DecoderConfig, LayerType
from stoker.runtimes.native.layers.builder import Blocks


class Attention:
    """One layer's, with its cache. Given the `cache` of an earlier layer, it only reads."""

    def __init__(
        self,
        blocks: Blocks[DecoderConfig],
        layer: str,
        kind: LayerType,
        *,
        head_size: int = 0,
        kv_heads: int = 0,
        cache: int | None = None,
    ) -> None:
        self.blocks, self.kind = blocks, kind
        self.module, self.input_norm = f"{layer}.self_attn", f"{layer}.input_layernorm"
        self.size, kv_heads = head_size or blocks.config.head_size, kv_heads or blocks.config.kv_heads
        self.q_width, self.kv_width = blocks.config.num_attention_heads * self.size, kv_heads * self.size
        self.cache = blocks.kv_cache(kind, kv_heads, self.size) if cache is None else cache

    def project(self, x: int, names: str = "qkv", *, q_width: int = 0) -> list[int]:
        """Some of the queries, keys and values of norm(x)."""
        parameters, hidden = self.blocks.parameters, self.blocks.config.hidden_size
        matrices = [
            parameters.linear(
                f"{self.module}.{name}_proj",
                (q_width or self.q_width) if name == "q" else self.kv_width,
                hidden,
                role="value" if name == "v" else "other",
                norm=self.input_norm,
                paired_head_size=self.size if parameters.paired and name != "v" else 0,
            )
            for name in names
        ]
        return self.blocks.program.linear(self.blocks.norm(x, self.input_norm), matrices)

    def project_and_normalize(self, x: int) -> list[int]:
        q, k, v = self.project(x)
        return [self.normalize(q, "q"), self.normalize(k, "k"), v]

    def normalize(self, heads: int, name: str) -> int:
        return self.blocks.norm(heads, f"{self.module}.{name}_norm", self.size)

    def attend(
        self,
        q: int | None,
        k: int | None = None,
        v: int | None = None,
        *,
        rotate: bool = True,
        scale: float | None = None,
        first_position: int = 0,
    ) -> int:
        rotation = self.blocks.rotation(self.kind, self.size) if rotate else None
        return self.blocks.program.attend(self.cache, q, k, v, rotation, scale or self.size**-0.5, first_position)

    def output(self) -> Weights:
        return self.blocks.parameters.linear(f"{self.module}.o_proj", self.blocks.config.hidden_size, self.q_width)
