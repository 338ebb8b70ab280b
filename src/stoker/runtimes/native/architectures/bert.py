"""BERT: learned positions and segments, and a norm after each block. As a cross-encoder it has a small head."""

from typing import ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from stoker.models.families.config import Count, Size
from stoker.runtimes.base import PoolInput
from stoker.runtimes.native.layers.encoder import Encoder, EncoderConfig


class Config(EncoderConfig, kw_only=True):
    # Patterns in the stored names of tensors, and what they are called here.
    renames: ClassVar[dict[str, str]] = {r"^bert\.": "", r"Norm\.gamma$": "Norm.weight", r"Norm\.beta$": "Norm.bias"}
    unused: ClassVar[tuple[str, ...]] = ("cls", "pooler")  # modules that served in training
    head: ClassVar[tuple[str, Literal["tanh", "relu"], str]] = ("pooler.dense", "tanh", "classifier")
    marks_pairs: ClassVar[bool] = True  # whether the second text of a pair has a segment of its own

    vocab_size: Size
    max_position_embeddings: Size = 512
    type_vocab_size: Count = 2
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_decoder:
            raise ValueError("is_decoder must be false")

    @property
    def longest_context(self) -> int:
        return self.max_position_embeddings

    def positions(self, tokens: list[int]) -> slice | NDArray[np.int64]:
        return slice(len(tokens))


class Bert:
    def __init__(self, encoder: Encoder[Config], *, first_only: bool, scores: bool) -> None:
        """With `first_only`, the result has only the selected rows, and `scores` makes each of them a logit."""
        config, parameters, program = encoder.config, encoder.parameters, encoder.program
        hidden, layers, kinds = config.hidden_size, config.num_hidden_layers, config.type_vocab_size
        self.encoder = encoder
        self._places = parameters.array("embeddings.position_embeddings.weight", config.max_position_embeddings, hidden)
        self._segments = np.zeros((1, hidden), np.float32)
        if kinds:
            self._segments = parameters.array("embeddings.token_type_embeddings.weight", kinds, hidden)

        words = parameters.linear("embeddings.word_embeddings", config.vocab_size, hidden, role="embedding")
        x = encoder.norm(program.pointwise(program.embed(words), plus=encoder.given(hidden)), "embeddings.LayerNorm")
        for index in range(layers):
            layer = f"encoder.layer.{index}"
            attended = encoder.attend(x, *(f"{layer}.attention.self.{name}" for name in ("query", "key", "value")))
            if first_only and index == layers - 1:
                x, attended = program.gather_rows(x), program.gather_rows(attended)
            x = encoder.add_output(x, attended, f"{layer}.attention.output.dense")
            x = encoder.norm(x, f"{layer}.attention.output.LayerNorm")
            x = encoder.add_feed_forward(x, x, f"{layer}.intermediate.dense", f"{layer}.output.dense")
            x = encoder.norm(x, f"{layer}.output.LayerNorm")
        if scores:
            dense, activation, output = config.head
            (x,) = program.linear(x, [parameters.linear(dense, hidden, hidden, role="unrounded")], activation)
            (x,) = program.linear(x, [parameters.linear(output, 1, hidden, role="unrounded")])
        self.result = x

        for module in config.unused:
            parameters.ignore_module(module)
        parameters.ignore("embeddings.position_ids")
        parameters.ignore("embeddings.token_type_ids")

    def placed(self, text: PoolInput) -> NDArray[np.float32]:
        """What is added to the embeddings of a text's tokens."""
        places = self._places[self.encoder.config.positions(text.tokens)]
        rows: NDArray[np.float32] = places + self._segments[0]
        if text.second_segment and self.encoder.config.marks_pairs and len(self._segments) > 1:
            rows[text.second_segment :] = places[text.second_segment :] + self._segments[1]
        return rows
