"""DistilBERT: BERT without segments, under other names."""

from msgspec import field

from stoker.models.families.config import Count, Size
from stoker.runtimes.native.architectures import bert
from stoker.runtimes.native.layers.encoder import ActivationName


class Config(bert.Config, kw_only=True):
    renames = bert.Config.renames | {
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
    hidden_act: ActivationName = field(default="gelu", name="activation")
    type_vocab_size: Count = 0
