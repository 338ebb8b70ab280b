"""Adds a decoder's layers to a graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from stoker.graph.graph import Graph
from stoker.graph.operations import KVCache, Matrix
from stoker.models.families.config import FULL, DecoderConfig, KVSpec, LayerType
from stoker.models.families.vision.config import MultimodalConfig
from stoker.options import EngineOptions
from stoker.portable_math import rsqrt
from stoker.runtimes.native.layers.speech import SpeechParts
from stoker.runtimes.native.weights.packing import Role
from stoker.runtimes.native.weights.parameters import Parameters

Config = TypeVar("Config", bound=DecoderConfig, covariant=True)
AddMlp = Callable[["ModelBuilder[Any]", int, str], int]
_MLP_NAMES = "gate_proj", "up_proj", "down_proj"


@dataclass
class ModelBuilder(Generic[Config]):
    config: Config
    params: Parameters
    graph: Graph
    context: int
    options: EngineOptions
    kv_bits: int
    headless: bool = False  # whether the output head is left out
    vision: MultimodalConfig | None = None  # if the model takes images

    def __post_init__(self) -> None:
        self.takes_input_embeds = True
        self.output = -1  # a step's result: the logits, or if `headless`, the hidden states
        self.hidden = -1  # the output head's input
        # A row of input embeddings also holds an image's deepstack embeddings.
        self.embeds_width = self.config.hidden_size * (1 + (self.vision.deepstack_layers if self.vision else 0))
        self._embeds = -1
        self.mtp_logits: int | None = None
        self.mtp_hidden: int | None = None  # the next input of an MTP head that shares the model's keys and values
        self.speech: SpeechParts | None = None
        self._rope_tables: dict[tuple[LayerType, int, tuple[float, int]], int] = {}
        self.caches: dict[int, KVCache] = {}  # by layer
        # A fine-tune may untie the head without updating its config. As in transformers, the tensors decide.
        both = self.params.tensors.keys() >= {"model.embed_tokens.weight", "lm_head.weight"}
        self._tied = self.config.tie_word_embeddings and not both

    def begin_section(self) -> None:
        self.graph.begin_section()
        self._rope_tables.clear()

    def embedding(self, scale: float = 1) -> int:
        """Embeds the tokens. A step's input embeddings then replace their rows, and are not scaled."""
        graph, x, hidden = self.graph, self.embed_tokens(scale), self.config.hidden_size
        if not (extra := self.embeds_width - hidden):
            return graph.input_embeds(x)
        self._embeds = graph.input_embeds(graph.concat([(x, 0, hidden), (graph.zeros(extra), 0, extra)]))
        return graph.concat([(self._embeds, 0, hidden)])

    def add_deepstack(self, x: int, index: int) -> int:
        """Adds an image's further embeddings to the output of layer `index`, if it has any for that layer."""
        graph, hidden = self.graph, self.config.hidden_size
        if (first := (index + 1) * hidden) >= self.embeds_width:
            return x
        update = graph.concat([(self._embeds, first, hidden)])
        return graph.pointwise(graph.gather_rows(update) if graph.buffers[x].gathered else update, plus=x)

    def embed_tokens(self, scale: float) -> int:
        shape = (self.config.vocab_size, self.config.hidden_size)
        table = self._head() if self._tied else self.params.linear("model.embed_tokens", *shape, role="embedding")
        x = self.graph.embed(table)
        return x if scale == 1 else self.graph.pointwise(x, scale)

    def rope_table(self, kind: LayerType, head_size: int, *, queries: bool = False) -> int:
        growth, period = (queries and self.config.query_growth()) or (0, 1)
        if (key := (kind, head_size, (growth, period))) not in self._rope_tables:
            config = self.config
            rope = config.rope(kind)
            trained = config.max_position_embeddings
            frequencies = rope.frequencies(config.rotary_size(rope, head_size), trained, self.context)
            # GGUF files store some scalings as divisors. Old checkpoints store the base frequencies, unneeded here.
            if kind == FULL and "rope_freqs.weight" in self.params.tensors:
                frequencies /= self.params.array("rope_freqs.weight", len(frequencies))
            self.params.ignore("rotary_emb.inv_freq")
            magnitude = rope.magnitude(trained)
            axes = self.vision.rope_axes(len(frequencies)) if self.vision else ()
            self._rope_tables[key] = self.graph.rope_table(
                frequencies.astype(np.float32), magnitude, axes, growth, period
            )
        return self._rope_tables[key]

    def kv_cache(self, index: int, spec: KVSpec) -> KVCache:
        if spec.shared_from is not None:
            return self.caches[spec.shared_from]
        self.caches[index] = self.graph.kv_cache(
            spec.heads, spec.head_size, self.kv_bits, spec.window, latent=spec.latent
        )
        return self.caches[index]

    def linear(self, x: int, module: str, rows: int, columns: int, role: Role = "other") -> int:
        return self.graph.linear(x, [self.params.linear(module, rows, columns, role=role)])[0]

    def norm(self, x: int, module: str, size: int = 0) -> int:
        """Applies an RMS norm to whole rows, or given a `size`, to each head of that size."""
        weight = self.params.norm_weight(module, size or self.config.hidden_size)
        return self.graph.rms_norm(x, weight, self.config.rms_norm_eps)

    def add_output(self, x: int, update: int, output: Matrix, *, last: bool = False) -> int:
        """Returns x + output(update). In the `last` layer, it keeps only the rows that need logits."""
        if last:
            x, update = self.graph.gather_rows(x), self.graph.gather_rows(update)
        return self.graph.add_linear(x, update, output)

    def gated_mlp(
        self, normed: int, module: str, inner: int, norm: str, names: Sequence[str] = _MLP_NAMES
    ) -> tuple[int, Matrix]:
        """Returns activation(gate(normed)) * up(normed), and the down projection.

        `names` are those of the gate, up and down projections. With only two, the first fuses gate and up.
        """
        params, hidden = self.params, self.config.hidden_size
        *inputs, output = (f"{module}.{name}" for name in names)
        if len(inputs) == 1:
            gate, up = params.fused(inputs[0], [(inner, "other")] * 2, hidden, norm=norm)
        else:
            gate, up = (params.linear(name, inner, hidden, norm=norm) for name in inputs)
        down = params.linear(output, hidden, inner, role="down")
        return self.graph.gated_linear(normed, gate, up, self.config.activation), down

    def add_mlp(self, x: int, layer: str, names: Sequence[str] = _MLP_NAMES) -> int:
        norm, inner = f"{layer}.post_attention_layernorm", self.config.intermediate_size
        return self.add_output(x, *self.gated_mlp(self.norm(x, norm), f"{layer}.mlp", inner, norm, names))

    def logits(self, normed: int) -> int:
        if self.hidden < 0:  # an MTP head calls this again
            self.hidden = normed
        if self.headless:
            self.params.ignore_module("lm_head")
            return normed
        return self.graph.linear(normed, [self._head()])[0]

    def _head(self) -> Matrix:
        config = self.config
        module = "lm_head"
        if self._tied and "model.embed_tokens.weight" in self.params.tensors:  # it may be stored under either name
            module = "model.embed_tokens"
        return self.params.linear(module, config.vocab_size, config.hidden_size, role="head", norm=config.final_norm)


class Attention:
    """One layer's grouped-query attention, in steps that graphs combine."""

    def __init__(
        self, model: ModelBuilder[DecoderConfig], layer: str, index: int, *, gathers_last: bool = True
    ) -> None:
        config = model.config
        self.model = model
        self.layer = layer
        # After the last layer's attention, a graph normally keeps only the rows that need logits.
        self.gathers_rows = gathers_last and index == config.num_hidden_layers - 1
        self.module = f"{layer}.self_attn"
        self.input_norm = f"{layer}.input_layernorm"
        self.kind = config.layer_type(index)
        spec = config.kv_spec(index, model.context)
        self.shares_kv = spec.shared_from is not None
        self.head_size = spec.head_size
        self.q_width = config.num_attention_heads * self.head_size
        self.kv_width = spec.heads * self.head_size
        self._uses_rope = config.uses_rope(index)
        self._cache = model.kv_cache(index, spec)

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
        params.rope_head_sizes |= {f"{self.module}.{name}_proj": self.head_size for name in "qk"}
        return self.model.graph.linear(self.model.norm(x, self.input_norm), matrices)

    def project_and_normalize(self, x: int) -> list[int]:
        q, k, v = self.project(x)
        return [self.normalize(q, "q"), self.normalize(k, "k"), v]

    def normalize(self, heads: int, name: str) -> int:
        return self.model.norm(heads, f"{self.module}.{name}_norm", self.head_size)

    def store(self, k: int, v: int) -> None:
        self.model.graph.store_kv(self._cache, self._rotate(k), v)

    def attend(self, q: int, *kv: int, scale: float = 0, first_position: int = 0, **options: Any) -> int:
        """Stores the keys and values first, unless the layer shares another's and so has none.

        The `options` are those of `Graph.attention`.
        """
        if kv:
            self.store(*kv)
        scale = scale or rsqrt(self.head_size)
        return self.model.graph.attention(
            self._cache,
            self._rotate(q, queries=True),
            scale,
            first_position,
            selected_only=self.gathers_rows,
            **options,
        )

    def _rotate(self, heads: int, *, queries: bool = False) -> int:
        if not self._uses_rope:
            return heads
        table = self.model.rope_table(self.kind, self.head_size, queries=queries)
        return self.model.graph.rope(heads, table, self.head_size)

    def output(self) -> Matrix:
        return self.model.params.linear(f"{self.module}.o_proj", self.model.config.hidden_size, self.q_width)
