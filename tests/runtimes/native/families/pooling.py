"""Tiny seeded checkpoints that embed or rerank, and their test inputs."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from stoker.runtimes.base import PoolInput
from tests.runtimes.native.families.tiny import VOCAB, write_family
from tests.runtimes.native.families.tiny_tensors import Seeded

_RANDOM = np.random.RandomState(11)
# Token 1 is RoBERTa's padding, which takes no position.
TEXTS = [
    [*_RANDOM.randint(3, VOCAB, count).tolist(), *end] for count, end in [(1, []), (7, [1, 9]), (33, []), (290, [])]
]

_FLAGS = ("cls_token", "mean_tokens", "max_tokens", "mean_sqrt_len_tokens", "lasttoken")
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
# Each family's class in transformers, and the two modules of its head.
_FAMILIES = {
    "bert": ("Bert", "bert.pooler.dense", "classifier"),
    "distilbert": ("DistilBert", "pre_classifier", "classifier"),
    "roberta": ("Roberta", "classifier.dense", "classifier.out_proj"),
    "xlm-roberta": ("XLMRoberta", "classifier.dense", "classifier.out_proj"),
}

# A family and how it pools; without modes, it reranks.
VARIANTS = {
    "bert_mean": ("bert", {"modes": ["mean_tokens"]}),
    "bert_cls": ("bert", {"modes": ["cls_token"], "normalize": False}),
    "bert_ragged": ("bert", {"modes": ["max_tokens", "mean_tokens", "lasttoken"], "hidden": 52, "hidden_act": "relu"}),
    "roberta_mean": ("roberta", {"modes": ["mean_tokens"], "normalize": False}),
    "distilbert_max": ("distilbert", {"modes": ["max_tokens"]}),
    "qwen3_last": ("qwen3", {"modes": ["lasttoken"]}),
    "mistral_window_mean": ("mistral_window", {"modes": ["mean_tokens"]}),
    **{f"{family}_rerank": (family, {}) for family in ("bert", "distilbert", "xlm-roberta")},
}


def inputs_of(variant):
    return [PoolInput(tokens, len(tokens) // 3 if "rerank" in variant else 0) for tokens in TEXTS]


def write_pooler(variant, folder: Path, **changes) -> Path:
    """Writes a checkpoint without a tokenizer."""
    family, settings = VARIANTS[variant]
    settings = settings | changes
    modes, normalize = settings.pop("modes", None), settings.pop("normalize", True)
    if family in _FAMILIES:
        _write_encoder(family, folder, reranks=not modes, **settings)
    else:
        tensors = load_file(file := write_family(family, folder, **settings) / "model.safetensors")
        save_file({name[6:]: values for name, values in tensors.items() if name.startswith("model.")}, file)
    if modes:
        write_modules(folder, ["Transformer", "Pooling", *["Normalize"] * normalize])
        (folder / "1_Pooling").mkdir(exist_ok=True)
        flags = {f"pooling_mode_{flag}": flag in modes for flag in (*_FLAGS, *modes)}
        (folder / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 64, **flags}))
    return folder


def write_modules(folder, kinds):
    modules = [
        {"idx": i, "name": str(i), "path": f"{i}_{kind}" if i else "", "type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))


def _write_encoder(family, folder, *, reranks, hidden=64, **changes):
    (name, dense, output), distilled, inner = _FAMILIES[family], family == "distilbert", 96
    keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    config = dict(
        zip(("dim", "hidden_dim", "n_layers", "n_heads") if distilled else keys, (hidden, inner, 2, 2), strict=True)
    )
    config |= {"model_type": family, "vocab_size": changes.get("vocab_size", VOCAB), "max_position_embeddings": 300}
    config |= {"architectures": [name + ("ForSequenceClassification" if reranks else "Model")]}
    if "roberta" in family:
        config |= {"type_vocab_size": 1, "pad_token_id": 1, "layer_norm_eps": 1e-5}

    tensors, prefix = Seeded(), f"{family.removeprefix('xlm-')}." if reranks else ""
    tables = {
        "word": config["vocab_size"],
        "position": 300,
        "token_type": 0 if distilled else config.get("type_vocab_size", 2),
    }
    for table, rows in tables.items():
        if rows:
            tensors.add(f"{prefix}embeddings.{table}_embeddings.weight", (rows, hidden), 0.3)
    tensors.layer_norm(f"{prefix}embeddings.LayerNorm", hidden)
    modules = _DISTILBERT_LAYER if distilled else _BERT_LAYER
    for index in range(2):
        layer = f"{prefix}{'transformer' if distilled else 'encoder'}.layer.{index}"
        shapes = [*[(hidden, hidden)] * 4, (inner, hidden), (hidden, inner)]
        for module, shape in zip(modules["linears"] + modules["feed_forward"], shapes, strict=True):
            tensors.linear(f"{layer}.{module}", *shape, 1.2, bias=True)
        for module in modules["norms"]:
            tensors.layer_norm(f"{layer}.{module}", hidden)
    if reranks:
        config["id2label"] = {"0": "LABEL_0"}
        tensors.linear(dense, hidden, hidden, bias=True)
        tensors.linear(output, 1, hidden, 2, bias=True)
    elif not distilled:
        tensors.linear("pooler.dense", hidden, hidden, bias=True)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | changes))
    save_file(dict(tensors), folder / "model.safetensors")
