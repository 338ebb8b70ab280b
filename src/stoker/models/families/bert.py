"""BERT and its relatives with learned positions: DistilBERT, RoBERTa and MPNet."""

from typing import ClassVar, Literal

import numpy as np
from msgspec import field
from numpy.typing import NDArray

from stoker.models.families.config import Activation
from stoker.models.families.numbers import Count, Size
from stoker.models.families.record import GgufMetadata, GgufNames
from stoker.models.families.text_encoder import Dense, HeadLayer, Mode, TextEncoderConfig, read_encoder_keys

_GGUF_TENSORS = {
    "token_embd": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
    "cls": "pooler.dense",
    "cls.output": "classifier",
}


def count_token_types(gguf: GgufMetadata) -> None:
    table = gguf.tensors.get("token_types.weight")
    gguf.config["type_vocab_size"] = 0 if table is None else table.shape[0] if len(table.shape) > 1 else 1


def _read_keys(gguf: GgufMetadata) -> None:
    """GGUF calls the relatives "bert" too. The converter removes the unused rows of RoBERTa's positions."""
    read_encoder_keys(gguf)
    count_token_types(gguf)
    if not gguf.config["type_vocab_size"]:  # only DistilBERT has none
        gguf.config["head_activation"] = "relu"
    if "cls.output.weight" in gguf.tensors and "cls.weight" not in gguf.tensors:
        raise ValueError("the converter has dropped this reranker's pooler (cls.weight); use its safetensors")


class BertConfig(TextEncoderConfig, kw_only=True):
    graph = "bert:build"
    gguf: ClassVar[GgufNames | None] = GgufNames("bert", _read_keys, _GGUF_TENSORS)
    renames: ClassVar[dict[str, str]] = {
        r"^bert\.": "",
        r"^model\.layers\.": "encoder.layer.",
        r"Norm\.gamma$": "Norm.weight",
        r"Norm\.beta$": "Norm.bias",
    }
    unused: ClassVar[tuple[str, ...]] = ("cls", "pooler")
    head: ClassVar[tuple[str, str]] = ("pooler.dense", "classifier")  # a reranker's two modules
    pair_token_types: ClassVar[bool] = True  # whether the second text of a pair has token type 1

    type_vocab_size: Count = 2
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: bool = False
    head_activation: Literal["tanh", "relu"] = "tanh"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_decoder:
            raise ValueError("is_decoder must be false")

    def classifier(self) -> tuple[Mode, tuple[HeadLayer, ...]]:
        return "cls", (Dense(self.head[0], self.hidden_size, self.head_activation), Dense(self.head[1], 1))

    def positions(self, tokens: list[int]) -> slice | NDArray[np.int64]:
        return slice(len(tokens))

    def relative_buckets(self) -> list[int]:
        """Returns the row of the attention bias for each distance from a query to a key, from -n to n."""
        return []


class DistilBertConfig(BertConfig, kw_only=True):
    gguf = None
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
    head = ("pre_classifier", "classifier")

    hidden_size: Size = field(default=768, name="dim")
    intermediate_size: Size = field(default=3072, name="hidden_dim")
    num_hidden_layers: Size = field(default=6, name="n_layers")
    num_attention_heads: Size = field(default=12, name="n_heads")
    hidden_act: Activation = field(default="gelu", name="activation")
    type_vocab_size: Count = 0
    head_activation: Literal["tanh", "relu"] = "relu"


class RobertaConfig(BertConfig, kw_only=True):
    gguf = None
    renames = BertConfig.renames | {r"^roberta\.": ""}
    unused = ("lm_head", "pooler")
    head = ("classifier.dense", "classifier.out_proj")
    pair_token_types = False

    pad_token_id: Count = 1  # positions start after it

    @property
    def max_context(self) -> int:
        return self.max_position_embeddings - self.pad_token_id - 1

    def positions(self, tokens: list[int]) -> NDArray[np.int64]:
        counted = np.array(tokens) != self.pad_token_id
        return np.asarray(np.cumsum(counted) * counted + self.pad_token_id, np.int64)


class MPNetConfig(RobertaConfig, kw_only=True):
    renames = BertConfig.renames | {
        r"^mpnet\.": "",
        r"attn\.q\.": "self.query.",
        r"attn\.k\.": "self.key.",
        r"attn\.v\.": "self.value.",
        r"attn\.o\.": "output.dense.",
        r"attention\.LayerNorm": "attention.output.LayerNorm",
    }

    pad_token_id: Literal[1] = 1
    relative_attention_num_buckets: Literal[32] = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        self.type_vocab_size = 0

    def relative_buckets(self) -> list[int]:
        """Each side has a bucket for each distance below 8, and then one for each factor of sqrt(2), up to 128."""
        side = [n if n < 8 else min(15, 7 + (n * n // 64).bit_length()) for n in range(129)]
        return side[::-1] + [16 + bucket for bucket in side[1:]]


FAMILIES: dict[str, type[TextEncoderConfig]] = {
    "bert": BertConfig,
    "distilbert": DistilBertConfig,
    "roberta": RobertaConfig,
    "xlm-roberta": RobertaConfig,
    "mpnet": MPNetConfig,
}
