"""The blocks that every decoder is described with. A value is the number of a buffer in the program."""

from typing import Generic, TypeVar

import numpy as np

from stoker._kernels import Program, Weights
from stoker.models.families.config import FULL, SLIDING, DecoderConfig, LayerType
from stoker.options import EngineOptions
from stoker.runtimes.native.weights.parameters import Parameters

Config = TypeVar("Config", bound=DecoderConfig, covariant=True)


class Blocks(Generic[Config]):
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
        """If `headless`, the output head is left out."""
        self.config = config
        self.parameters = parameters
        self.program = program
        self.context = context
        self.options = options
        self.headless = headless
        self.takes_inserts = True
        self.hidden: int | None = None  # what the output head reads
        self.predicted: int | None = None  # the logits of a multi-token-prediction head, in a section of its own
        self.rope_facts: list[float] = []  # the frequencies and magnitudes, which can depend on the context
        self._rotations: dict[tuple[LayerType, int], int] = {}
        # A fine-tune may train the two apart and leave the config as it was. Like transformers, we trust the tensors.
        both = parameters.has("model.embed_tokens.weight") and parameters.has("lm_head.weight")
        self._tied = config.tie_word_embeddings and not both

    def begin_section(self) -> None:
        self.program.begin_section()
        self._rotations.clear()

    def embedding(self, scale: float = 1) -> int:
        """With a step's inserts in their places, which are not scaled."""
        config, linear = self.config, self.parameters.linear
        if self._tied:
            x = self.program.embed(self._head())
        else:
            x = self.program.embed(
                linear("model.embed_tokens", config.vocab_size, config.hidden_size, role="embedding")
            )
        return self.program.input_embeds(x if scale == 1 else self.program.pointwise(x, scale))

    def rotation(self, kind: LayerType, head_size: int) -> int:
        """Layers of one kind share it."""
        if (kind, head_size) not in self._rotations:
            config, rope, trained = self.config, self.config.rope(kind), self.config.max_position_embeddings
            frequencies = rope.frequencies(
                config.rope_theta, config.rotary_size(rope, head_size), trained, self.context
            )
            # GGUF files hold some scalings as divisors, and old checkpoints hold the plain frequencies.
            if kind == FULL and self.parameters.has("rope_freqs.weight"):
                frequencies /= self.parameters.vector("rope_freqs.weight", len(frequencies))
            self.parameters.ignore("rotary_emb.inv_freq")
            self.rope_facts += [*frequencies.tolist(), magnitude := rope.magnitude(trained)]
            self._rotations[kind, head_size] = self.program.rope_table(frequencies.astype(np.float32), magnitude)
        return self._rotations[kind, head_size]

    def kv_cache(self, kind: LayerType, heads: int, head_size: int) -> int:
        window = 0
        if kind == SLIDING and (window := self.config.sliding_window or 0) < 1:
            raise ValueError("a sliding_attention layer needs a sliding_window")
        # A window that covers the context never slides, so its layer can have pages, which rewind.
        return self.program.kv_cache(heads, head_size, self.options.kv_bits, window if window < self.context else 0)

    def norm(self, x: int, module: str, size: int = 0) -> int:
        """With a `size`, of each head on its own."""
        weight = self.parameters.vector(f"{module}.weight", size or self.config.hidden_size)
        return self.program.rms_norm(x, weight + np.float32(self.config.norm_offset), self.config.rms_norm_eps)

    def add_output(self, x: int, mixed: int, output: Weights, *, last: bool = False) -> int:
        """x + output(mixed). After the `last` block that mixes tokens, only the rows that need logits go on."""
        if last:
            x, mixed = self.program.gather_rows(x), self.program.gather_rows(mixed)
        return self.program.add_linear(x, mixed, output)

    def logits(self, normed: int) -> int:
        if self.hidden is None:  # a prediction head comes later
            self.hidden = normed
        if self.headless:
            self.parameters.ignore_module("lm_head")
            return normed
        return self.program.linear(normed, [self._head()])[0]

    def _head(self) -> Weights:
        config, module = self.config, "lm_head"
        if self._tied and self.parameters.has("model.embed_tokens.weight"):  # it may be stored under either name
            module = "model.embed_tokens"
        return self.parameters.linear(module, config.vocab_size, config.hidden_size, role="head", norm="model.norm")
