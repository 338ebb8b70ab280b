"""`ModelBuilder`, with which an architecture adds a decoder's layers to a program."""

from typing import Generic, TypeVar

import numpy as np

from stoker._kernels import Program, Weights
from stoker.models.families.config import FULL, DecoderConfig, KVSpec, LayerType
from stoker.options import EngineOptions
from stoker.runtimes.native.weights.parameters import Parameters

Config = TypeVar("Config", bound=DecoderConfig, covariant=True)


class ModelBuilder(Generic[Config]):
    def __init__(
        self,
        config: Config,
        parameters: Parameters,
        program: Program,
        context: int,
        options: EngineOptions,
        *,
        headless: bool = False,
    ) -> None:
        self.config = config
        self.parameters = parameters
        self.program = program
        self.context = context
        self.options = options
        self.headless = headless  # whether the output head is left out
        self.takes_input_embeds = True
        self.hidden: int | None = None  # the output head's input
        self.mtp_logits: int | None = None
        self.rope_values: list[float] = []  # for the fingerprint, because they can depend on the context
        self._rope_tables: dict[tuple[LayerType, int], int] = {}
        self._caches: dict[int, int] = {}  # by layer
        # A fine-tune may untie the head without updating its config. As in transformers, the tensors decide.
        both = "model.embed_tokens.weight" in parameters.tensors and "lm_head.weight" in parameters.tensors
        self._tied = config.tie_word_embeddings and not both

    def begin_section(self) -> None:
        self.program.begin_section()
        self._rope_tables.clear()

    def embedding(self, scale: float = 1) -> int:
        """Embeds the tokens. A step's input embeddings then replace their rows, and are not scaled."""
        shape = (self.config.vocab_size, self.config.hidden_size)
        table = self._head() if self._tied else self.parameters.linear("model.embed_tokens", *shape, role="embedding")
        x = self.program.embed(table)
        return self.program.input_embeds(x if scale == 1 else self.program.pointwise(x, scale))

    def rope_table(self, kind: LayerType, head_size: int) -> int:
        """Returns the cosines and sines, which all layers of one type and head size share."""
        if (kind, head_size) not in self._rope_tables:
            config = self.config
            rope = config.rope(kind)
            trained = config.max_position_embeddings
            frequencies = rope.frequencies(
                config.rope_theta, config.rotary_size(rope, head_size), trained, self.context
            )
            # GGUF files store some scalings as divisors. Old checkpoints store the base frequencies, unneeded here.
            if kind == FULL and "rope_freqs.weight" in self.parameters.tensors:
                frequencies /= self.parameters.array("rope_freqs.weight", len(frequencies))
            self.parameters.ignore("rotary_emb.inv_freq")
            magnitude = rope.magnitude(trained)
            self.rope_values += [*frequencies.tolist(), magnitude]
            self._rope_tables[kind, head_size] = self.program.rope_table(frequencies.astype(np.float32), magnitude)
        return self._rope_tables[kind, head_size]

    def kv_cache(self, index: int, spec: KVSpec) -> int:
        if spec.shared_from is not None:
            return self._caches[spec.shared_from]
        self._caches[index] = self.program.kv_cache(spec.heads, spec.head_size, self.options.kv_bits, spec.window)
        return self._caches[index]

    def norm(self, x: int, module: str, size: int = 0) -> int:
        """Applies an RMS norm to whole rows, or given a `size`, to each head of that size."""
        weight = self.parameters.norm_weight(module, size or self.config.hidden_size)
        return self.program.rms_norm(x, weight, self.config.rms_norm_eps)

    def add_output(self, x: int, update: int, output: Weights, *, last: bool = False) -> int:
        """Returns x + output(update). In the `last` layer, it keeps only the rows that need logits."""
        if last:
            x, update = self.program.gather_rows(x), self.program.gather_rows(update)
        return self.program.add_linear(x, update, output)

    def logits(self, normed: int) -> int:
        if self.hidden is None:  # an MTP head calls this again
            self.hidden = normed
        if self.headless:
            self.parameters.ignore_module("lm_head")
            return normed
        return self.program.linear(normed, [self._head()])[0]

    def _head(self) -> Weights:
        config = self.config
        module = "lm_head"
        if self._tied and "model.embed_tokens.weight" in self.parameters.tensors:  # it may be stored under either name
            module = "model.embed_tokens"
        return self.parameters.linear(module, config.vocab_size, config.hidden_size, role="head", norm="model.norm")
