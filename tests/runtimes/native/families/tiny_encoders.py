"""Tiny seeded encoders, each with the config keys and tensor names that its family is published with."""

from tests.runtimes.native.families.tiny import text_config
from tests.runtimes.native.families.tiny_tensors import FULL, SLIDING, VOCAB, WINDOW, Seeded, Tensors

_INNER, _LAYERS, _HEADS, _POSITIONS = 96, 2, 2, 300
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_BERT_LAYER = {
    "linears": ["attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"],
    "feed_forward": ["intermediate.dense", "output.dense"],
    "norms": ["attention.output.LayerNorm", "output.LayerNorm"],
}
_DISTILBERT_LAYER = {
    "linears": [f"attention.{name}_lin" for name in ("q", "k", "v", "out")],
    "feed_forward": ["ffn.lin1", "ffn.lin2"],
    "norms": ["sa_layer_norm", "output_layer_norm"],
}
_MPNET_LAYER = _BERT_LAYER | {
    "linears": [f"attention.attn.{name}" for name in "qkvo"],
    "norms": ["attention.LayerNorm", "output.LayerNorm"],
}
# Each family's class in transformers, its layers' modules, and the two modules of its head.
_BERTS = {
    "bert": ("Bert", _BERT_LAYER, "bert.pooler.dense", "classifier"),
    "distilbert": ("DistilBert", _DISTILBERT_LAYER, "pre_classifier", "classifier"),
    "roberta": ("Roberta", _BERT_LAYER, "classifier.dense", "classifier.out_proj"),
    "xlm-roberta": ("XLMRoberta", _BERT_LAYER, "classifier.dense", "classifier.out_proj"),
    "mpnet": ("MPNet", _MPNET_LAYER, "classifier.dense", "classifier.out_proj"),
}


def _bert(family, reranks, hidden, vocab):
    (name, modules, dense, output), distilled = _BERTS[family], family == "distilbert"
    keys = ("dim", "hidden_dim", "n_layers", "n_heads") if distilled else _SIZES
    config = dict(zip(keys, (hidden, _INNER, _LAYERS, _HEADS), strict=True))
    config |= {"max_position_embeddings": _POSITIONS}
    if "roberta" in family:
        config |= {"type_vocab_size": 1, "pad_token_id": 1, "layer_norm_eps": 1e-5}

    tensors, prefix = Seeded(), f"{family.removeprefix('xlm-')}." if reranks else ""
    types = 0 if family in ("distilbert", "mpnet") else config.get("type_vocab_size", 2)
    for table, rows in {"word": vocab, "position": _POSITIONS, "token_type": types}.items():
        if rows:
            tensors.add(f"{prefix}embeddings.{table}_embeddings.weight", (rows, hidden), 0.3)
    tensors.layer_norm(f"{prefix}embeddings.LayerNorm", hidden)
    for index in range(_LAYERS):
        layer = f"{prefix}{'transformer' if distilled else 'encoder'}.layer.{index}"
        shapes = [*[(hidden, hidden)] * 4, (_INNER, hidden), (hidden, _INNER)]
        for module, shape in zip(modules["linears"] + modules["feed_forward"], shapes, strict=True):
            tensors.linear(f"{layer}.{module}", *shape, 1.2, bias=True)
        for module in modules["norms"]:
            tensors.layer_norm(f"{layer}.{module}", hidden)
    if family == "mpnet":
        tensors.add(f"{prefix}encoder.relative_attention_bias.weight", (32, _HEADS), 2)
    if reranks:
        tensors.linear(dense, hidden, hidden, bias=True)
        tensors.linear(output, 1, hidden, 2, bias=True)
    elif not distilled:
        tensors.linear("pooler.dense", hidden, hidden, bias=True)
    return name, config, tensors


def _nomic_bert(family, reranks, hidden, vocab):
    """The keys are those of Nomic's own code. `TRANSFORMERS_KEYS` has the same model's for transformers."""
    config = {"n_embd": hidden, "n_inner": _INNER, "n_layer": _LAYERS, "n_head": _HEADS, "n_positions": 8192}
    config |= {"activation_function": "swiglu", "layer_norm_epsilon": 1e-12, "type_vocab_size": 2}
    config |= {"rotary_emb_base": 200, "rotary_emb_fraction": 1.0, "rotary_emb_scale_base": None}
    off = ("causal", "prenorm", "rotary_emb_interleaved", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias")
    tensors = Seeded()
    tensors.add("embeddings.word_embeddings.weight", (vocab, hidden), 0.3)
    tensors.add("embeddings.token_type_embeddings.weight", (2, hidden), 0.3)
    tensors.layer_norm("emb_ln", hidden)
    shapes = {"attn.Wqkv": (3 * hidden, hidden), "attn.out_proj": (hidden, hidden), "mlp.fc2": (hidden, _INNER)}
    for layer in (f"encoder.layers.{index}" for index in range(_LAYERS)):
        for module, shape in (shapes | dict.fromkeys(("mlp.fc11", "mlp.fc12"), (_INNER, hidden))).items():
            tensors.linear(f"{layer}.{module}", *shape, 1.2)
        for module in ("norm1", "norm2"):
            tensors.layer_norm(f"{layer}.{module}", hidden)
    return "NomicBert", config | dict.fromkeys(off, False), tensors


TRANSFORMERS_KEYS = {
    "nomic_bert": dict(zip(_SIZES, (64, _INNER, _LAYERS, _HEADS), strict=True))
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 200.0}}
}


def _modernbert(family, reranks, hidden, vocab):
    config = dict(zip(_SIZES, (hidden, _INNER, 4, _HEADS), strict=True))
    config |= {"global_attn_every_n_layers": 3, "global_rope_theta": 5000.0, "local_rope_theta": 100.0}
    config |= {"local_attention": WINDOW, "max_position_embeddings": _POSITIONS, "hidden_activation": "gelu"}
    config |= {"norm_eps": 1e-5, "layer_norm_eps": 1e-5, "classifier_pooling": "mean", "classifier_activation": "gelu"}
    config |= {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
    tensors, prefix = Seeded(), "model." * reranks
    tensors.add(f"{prefix}embeddings.tok_embeddings.weight", (vocab, hidden), 0.3)
    norms = [f"{prefix}embeddings.norm", f"{prefix}final_norm"]
    shapes = {"attn.Wqkv": (3 * hidden, hidden), "attn.Wo": (hidden, hidden)}
    shapes |= {"mlp.Wi": (2 * _INNER, hidden), "mlp.Wo": (hidden, _INNER)}
    for index in range(4):
        layer = f"{prefix}layers.{index}"
        norms += [f"{layer}.mlp_norm", *[f"{layer}.attn_norm"] * bool(index)]
        for module, shape in shapes.items():
            tensors.linear(f"{layer}.{module}", *shape, 1.2)
    if reranks:
        norms.append("head.norm")
        tensors.linear("head.dense", hidden, hidden)
        tensors.linear("classifier", 1, hidden, 2, bias=True)
    for module in norms:
        tensors.add(f"{module}.weight", hidden, 0.2, 1)
    return "ModernBert", config, tensors


def _embedding_gemma(family, reranks, hidden, vocab):
    config = text_config("gemma3", hidden_size=hidden, vocab_size=vocab, use_bidirectional_attention=True)
    config |= {"_sliding_window_pattern": config.pop("sliding_window_pattern"), "layer_types": [SLIDING] * 5 + [FULL]}
    return "Gemma3Text", config, {name.removeprefix("model."): values for name, values in Tensors(config).items()}


ENCODERS = dict.fromkeys(_BERTS, _bert) | {
    "nomic_bert": _nomic_bert,
    "modernbert": _modernbert,
    "gemma-embedding": _embedding_gemma,
}


def tiny_encoder(family, *, reranks, hidden=64, **changes):
    """Returns the config and the tensors."""
    vocab = changes.get("vocab_size", VOCAB)
    name, config, tensors = ENCODERS[family](family, reranks, hidden, vocab)
    common = {"model_type": family, "vocab_size": vocab, "architectures": [f"{name}Model"]}
    if reranks:
        common |= {"architectures": [f"{name}ForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
    return common | config | changes, tensors
