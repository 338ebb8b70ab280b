"""Grouped-query attention, in steps that architectures combine."""

from stoker._kernels import Weights
from stoker.models.families.config import DecoderConfig
from stoker.runtimes.native.layers.builder import ModelBuilder


class Attention:
    def __init__(self, model: ModelBuilder[DecoderConfig], layer: str, index: int) -> None:
        config = model.config
        self.model = model
        self.module = f"{layer}.self_attn"
        self.input_norm = f"{layer}.input_layernorm"
        self.kind = config.layer_type(index)
        self.spec = config.kv_spec(index, model.context)
        self.head_size = self.spec.head_size
        self.q_width = config.num_attention_heads * self.head_size
        self.kv_width = self.spec.heads * self.head_size
        self._uses_rope = config.uses_rope(index)
        self._cache = model.kv_cache(index, self.spec)

    def project(self, x: int, names: str = "qkv", *, q_width: int = 0) -> list[int]:
        params, hidden = self.model.params, self.model.config.hidden_size
        matrices = [
            params.linear(
                f"{self.module}.{name}_proj",
                (q_width or self.q_width) if name == "q" else self.kv_width,
                hidden,
                role="value" if name == "v" else "other",
                norm=self.input_norm,
                paired_head_size=self.head_size if params.interleaved_rope and name != "v" else 0,
            )
            for name in names
        ]
        return self.model.program.linear(self.model.norm(x, self.input_norm), matrices)

    def project_and_normalize(self, x: int) -> list[int]:
        q, k, v = self.project(x)
        return [self.normalize(q, "q"), self.normalize(k, "k"), v]

    def normalize(self, heads: int, name: str) -> int:
        return self.model.norm(heads, f"{self.module}.{name}_norm", self.head_size)

    def attend(
        self, q: int | None, k: int | None = None, v: int | None = None, *, scale: float = 0, first_position: int = 0
    ) -> int:
        rope = self.model.rope_table(self.kind, self.head_size) if self._uses_rope else None
        return self.model.program.attend(self._cache, q, k, v, rope, scale or self.head_size**-0.5, first_position)

    def output(self) -> Weights:
        return self.model.params.linear(f"{self.module}.o_proj", self.model.config.hidden_size, self.q_width)
