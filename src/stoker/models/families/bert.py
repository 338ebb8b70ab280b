"""BERT and its relatives, which embed or rerank. A config class also holds its family's tensor names and graph."""

from typing import ClassVar, Literal

import numpy as np
from msgspec import field
from numpy.typing import NDArray

from stoker.models.families.config import Activation, EncoderConfig
from stoker.models.families.numbers import Count, Size


class BertConfig(EncoderConfig, kw_only=True):
    graph: ClassVar[str] = "bert:Bert"
    # Regular expressions that rewrite stored tensor names to the graph's.
    renames: ClassVar[dict[str, str]] = {r"^bert\.": "", r"Norm\.gamma$": "Norm.weight", r"Norm\.beta$": "Norm.bias"}
    unused: ClassVar[tuple[str, ...]] = ("cls", "pooler")  # modules that only training uses
    head: ClassVar[tuple[str, Literal["tanh", "relu"], str]] = ("pooler.dense", "tanh", "classifier")  # a reranker's
    pair_token_types: ClassVar[bool] = True  # whether the second text of a pair has token type 1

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
    def max_context(self) -> int:
        return self.max_position_embeddings

    def positions(self, tokens: list[int]) -> slice | NDArray[np.int64]:
        return slice(len(tokens))


class DistilBertConfig(BertConfig, kw_only=True):
    renames = BertConfig.renames | {
        r"^distilbert\.": "",
        r"^transformer\.": "encoder.",
        "q_lin": "self.query",
        "k_lin": "self.key",
        "v_lin": "self.value",
        "out_lin": "output.dense",
        "sa_layer_norm": "attention.output.LayerNorm",
        r"ffn\.lin1": "intermediate.dense",
        r"ffn\.lin2": "output.dense",
        "output_layer_norm": "output.LayerNorm",
    }
    unused = ("vocab_transform", "vocab_layer_norm", "vocab_projector")
    head = ("pre_classifier", "relu", "classifier")

    hidden_size: Size = field(default=768, name="dim")
    intermediate_size: Size = field(default=3072, name="hidden_dim")
    num_hidden_layers: Size = field(default=6, name="n_layers")
    num_attention_heads: Size = field(default=12, name="n_heads")
    hidden_act: Activation = field(default="gelu", name="activation")
    type_vocab_size: Count = 0


class RobertaConfig(BertConfig, kw_only=True):
    renames = BertConfig.renames | {r"^roberta\.": ""}
    unused = ("lm_head", "pooler")
    head = ("classifier.dense", "tanh", "classifier.out_proj")
    pair_token_types = False

    pad_token_id: Count = 1  # positions start after it

    @property
    def max_context(self) -> int:
        return self.max_position_embeddings - self.pad_token_id - 1

    def positions(self, tokens: list[int]) -> NDArray[np.int64]:
        counted = np.array(tokens) != self.pad_token_id
        return np.asarray(np.cumsum(counted) * counted + self.pad_token_id, np.int64)


FAMILIES: dict[str, type[BertConfig]] = {
    "bert": BertConfig,
    "distilbert": DistilBertConfig,
    "roberta": RobertaConfig,
    "xlm-roberta": RobertaConfig,
}
