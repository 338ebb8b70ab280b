"""Tiny seeded checkpoints that embed or rerank, and their test inputs."""

import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from stoker.runtimes.base import PoolInput
from tests.runtimes.native.families.tiny import VOCAB, write_family
from tests.runtimes.native.families.tiny_encoders import ENCODERS, tiny_encoder
from tests.runtimes.native.families.tiny_tensors import Seeded
from tests.runtimes.native.families.vision_any_size import write_qwen

_RANDOM = np.random.RandomState(11)
# Token 1 is RoBERTa's padding, which takes no position.
TEXTS = [
    [*_RANDOM.randint(3, VOCAB, count).tolist(), *end] for count, end in [(1, []), (7, [1, 9]), (33, []), (290, [])]
]

_FLAGS = ("cls_token", "mean_tokens", "max_tokens", "mean_sqrt_len_tokens", "lasttoken")
_IDENTITY = "torch.nn.modules.linear.Identity"


def _dense(columns, rows, activation=_IDENTITY, *, bias=False, **keys):
    return "Dense", {
        "in_features": columns,
        "out_features": rows,
        "bias": bias,
        "activation_function": activation,
    } | keys


_SCORE = [
    _dense(64, 64, "torch.nn.modules.activation.GELU"),
    ("LayerNorm", {"dimension": 64}),
    _dense(64, 1, bias=True, module_output_name="scores"),
]
_TANH = [_dense(128, 40, "torch.nn.modules.activation.Tanh", bias=True)]
YES, NO = 9, 200

# A family and how it pools. `modules` follow Pooling, and without either it has a classifier.
VARIANTS = {
    "bert_mean": ("bert", {"modes": ["mean_tokens"]}),
    "bert_cls": ("bert", {"modes": ["cls_token"], "normalize": False}),
    "bert_ragged": ("bert", {"modes": ["max_tokens", "mean_tokens", "lasttoken"], "hidden": 52, "hidden_act": "relu"}),
    "roberta_mean": ("roberta", {"modes": ["mean_tokens"], "normalize": False}),
    "distilbert_max": ("distilbert", {"modes": ["max_tokens"]}),
    "mpnet_dense": ("mpnet", {"modes": ["cls_token", "mean_tokens"], "modules": _TANH, "normalize": False}),
    "nomic_bert_mean": ("nomic_bert", {"modes": ["mean_tokens"], "normalize": False}),
    "modernbert_cls": ("modernbert", {"modes": ["cls_token"]}),
    "gemma_dense": ("gemma-embedding", {"modes": ["mean_tokens"], "modules": [_dense(64, 96), _dense(96, 64)]}),
    "qwen3_last": ("qwen3", {"modes": ["lasttoken"]}),
    "mistral_window_mean": ("mistral_window", {"modes": ["mean_tokens"]}),
    **{f"{family}_rerank": (family, {}) for family in ("bert", "distilbert", "xlm-roberta", "modernbert", "qwen3")},
    "modernbert_dense_rerank": ("modernbert", {"modes": ["mean_tokens"], "modules": _SCORE, "normalize": False}),
    "qwen3_yes_rerank": ("qwen3", {"modules": [("LogitScore", {"true_token_id": YES, "false_token_id": NO})]}),
}


def inputs_of(variant):
    return [PoolInput(tokens, len(tokens) // 3 if "rerank" in variant else 0) for tokens in TEXTS]


def write_pooler(variant, folder: Path, **changes) -> Path:
    """Writes a checkpoint without a tokenizer."""
    family, settings = VARIANTS[variant]
    settings = settings | changes
    modes, modules = settings.pop("modes", None), settings.pop("modules", [])
    normalize, has_classifier = settings.pop("normalize", True), not (modes or modules)
    if family in ENCODERS:
        config, tensors = tiny_encoder(family, reranks=has_classifier, **settings)
    else:
        config, tensors = _decoder(family, folder, is_base=bool(modes), has_classifier=has_classifier, **settings)
    _write(folder, config, tensors)
    if modes:
        flags = {f"pooling_mode_{flag}": flag in modes for flag in (*_FLAGS, *modes)}
        modules = [("Pooling", {"word_embedding_dimension": 64, **flags}), *modules, *[("Normalize", None)] * normalize]
    if modules:
        write_modules(folder, ["Transformer", *(kind for kind, _ in modules)])
    for index, (kind, keys) in enumerate(modules, 1):
        tensors = Seeded()
        if kind == "Dense":
            tensors.linear("linear", keys["out_features"], keys["in_features"], bias=keys["bias"])
        elif kind == "LayerNorm":
            tensors.layer_norm("norm", keys["dimension"])
        if keys:
            _write(folder / f"{index}_{kind}", keys, tensors)
    return folder


def write_modules(folder, kinds):
    modules = [
        {
            "idx": i,
            "name": str(i),
            "path": f"{i}_{kind}" if i else "",
            "type": f"sentence_transformers.{package}.{kind}",
        }
        for i, kind in enumerate(kinds)
        for package in ["cross_encoder.modules" if kind == "LogitScore" else "models"]
    ]
    (folder / "modules.json").write_text(json.dumps(modules))


def _decoder(family, folder, *, is_base, has_classifier, **changes):
    write_family(family, folder, **changes)
    config, tensors = json.loads((folder / "config.json").read_text()), Seeded(load_file(folder / "model.safetensors"))
    if is_base:
        return config, {name[6:]: values for name, values in tensors.items() if name.startswith("model.")}
    config["architectures"] = [family.title() + ("ForSequenceClassification" if has_classifier else "ForCausalLM")]
    if has_classifier:
        config["id2label"] = {"0": "LABEL_0"}
        tensors.linear("score", 1, config["hidden_size"], 2)
    return config, tensors


def _write(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if tensors:
        save_file(dict(tensors), folder / "model.safetensors")


PAIR_TEMPLATE = """\
{%- set texts = messages | map(attribute="content") | list -%}
<|im_start|>system
{{ texts[0] }}<|im_end|>
<|im_start|>user
<Query>: {{ messages | selectattr("role", "eq", "query") | map(attribute="content") | first }}
<Document>: {{ messages | selectattr("role", "eq", "document") | map(attribute="content") | first }}<|im_end|>
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def write_prompted_reranker(folder, tokenizer_folder):
    """A causal reranker in the layout of sentence-transformers, with a real tokenizer that has ChatML's tokens."""
    vocabulary = json.loads((tokenizer_folder / "tokenizer.json").read_text())["model"]["vocab"]
    modules = [("LogitScore", {"true_token_id": vocabulary["yes"], "false_token_id": vocabulary["no"]})]
    write_pooler("qwen3_yes_rerank", folder, vocab_size=len(vocabulary), modules=modules)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tokenizer_folder / name, folder)
    (folder / "chat_template.jinja").write_text(PAIR_TEMPLATE)
    text = {"method": "forward", "method_output_name": "logits"}
    settings = {
        "transformer_task": "text-generation",
        "modality_config": {"text": text, "message": text | {"format": "flat"}},
        "module_output_name": "causal_logits",
        "processing_kwargs": {"chat_template": {"add_generation_prompt": True}},
    }
    (folder / "sentence_bert_config.json").write_text(json.dumps(settings))
    prompts = {"model_type": "CrossEncoder", "prompts": {"query": "Is it relevant?"}, "default_prompt_name": "query"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    return folder


def write_multimodal_embedder(folder):
    """Laid out as Qwen3-VL-Embedding: it reads a chat prompt, after which its tokenizer adds an end token."""

    def as_base_model(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("model.")] = tensors.pop(name)
        tensors.pop("lm_head.weight", None)

    write_qwen("qwen3_vl", folder, edit=as_base_model)
    end, file = "<|endoftext|>", folder / "tokenizer.json"
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    adds_end = {
        "type": "TemplateProcessing",
        "single": [first, {"SpecialToken": {"id": end, "type_id": 0}}],
        "pair": [first, second],
        "special_tokens": {end: {"id": end, "ids": [256], "tokens": [end]}},
    }
    file.write_text(json.dumps(json.loads(file.read_bytes()) | {"post_processor": adds_end}))
    write_modules(folder, ["Transformer", "Pooling", "Normalize"])
    _write(folder / "1_Pooling", {"embedding_dimension": 64, "pooling_mode": "lasttoken"}, {})
    text = {"method": "forward", "method_output_name": "last_hidden_state"}
    settings = {
        "transformer_task": "feature-extraction",
        "modality_config": {"text": text, "image": text, "message": text | {"format": "structured"}},
        "module_output_name": "token_embeddings",
        "processing_kwargs": {"chat_template": {"add_generation_prompt": True}},
    }
    (folder / "sentence_bert_config.json").write_text(json.dumps(settings))
    prompts = {"prompts": {"default": "Represent it."}, "default_prompt_name": "default"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    return folder
