"""Reads how a model embeds or reranks, from its sentence-transformers files or its GGUF keys."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from stoker.errors import ModelError
from stoker.models.checkpoint import Checkpoint, read_json_as
from stoker.models.families import DECODERS, find_encoder
from stoker.models.families.numbers import Size
from stoker.models.families.rerankers import RERANKERS
from stoker.models.families.text_encoder import GGUF_MODES, Dense, HeadLayer, LogitScore, Mode, TextEncoderConfig
from stoker.models.pooling_modules import read_modules

_GGUF_RANK = 4  # a pooling type
_GGUF_DENSE = ("dense_2", "dense_3")


class ChatPrompt(NamedTuple):
    """The chat template renders a text as a `user` message, and a pair as a `query` and a `document` message."""

    variables: dict[str, Any]
    wants_parts: bool  # whether a message's content is a list
    adds_special_tokens: bool  # whether the tokenizer's own go around a prompt that does not start with BOS
    source: str  # a template to use instead of the default one


@dataclass(frozen=True, kw_only=True)
class Pooling:
    task: Literal["embed", "rerank"]
    dimensions: int  # 1 for a cross-encoder
    max_tokens: int  # with the tokenizer's special tokens
    modes: tuple[Mode, ...] = ("cls",)  # their vectors are concatenated
    head: tuple[HeadLayer, ...] = ()  # the layers after pooling
    normalize: bool = False
    lower_case: bool = False  # whether text is lower-cased before tokenizing
    prompt: str = ""  # a prefix for every text, or a `ChatPrompt`'s system message
    # A string is a reranker's prompt, with {query} and {document}. Without any, special tokens surround the texts.
    template: str | ChatPrompt = ""
    answers: tuple[str, ...] = ()  # If the model generates, its logit is the first one's logprob less the second's.
    warning: str = ""  # how the file's results differ from those of the model that it was made from


class _Config(msgspec.Struct):
    hidden_size: Size = 768
    max_position_embeddings: Size = 512
    id2label: dict[str, Any] | None = None  # absent if there are two labels


class _TextSettings(msgspec.Struct):
    max_seq_length: Size | None = None
    model_max_length: Annotated[float, msgspec.Meta(ge=1)] | None = None
    do_lower_case: bool = False
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    modality_config: dict[str, dict[str, Any]] = {}
    processing_kwargs: dict[str, dict[str, Any]] = {}


def read_pooling(checkpoint: Checkpoint) -> Pooling | None:
    """Returns None for a model that generates text."""
    return _from_gguf(checkpoint) if checkpoint.format == "gguf" else _from_folder(checkpoint)


def read_named_reranker(checkpoint: Checkpoint) -> Pooling | None:
    """Returns how a model that generates text also reranks, if its name says that it does."""
    if not (reranker := RERANKERS.get(checkpoint.model_type)):
        return None
    path = checkpoint.path.absolute()
    own = path.parents[1] if path.parent.name == "snapshots" else path  # as in Hugging Face's cache
    names = own.name, checkpoint.config.get("_name_or_path"), checkpoint.metadata.get("general.name")
    if not any(re.search(reranker.name, str(name)) for name in names):
        return None
    positions = _positions(checkpoint)
    return Pooling(
        task="rerank", dimensions=1, max_tokens=positions, template=reranker.template, answers=reranker.answers
    )


def pooled_width(checkpoint: Checkpoint, modes: tuple[Mode, ...]) -> int:
    return len(modes) * (_encoder_config(checkpoint) or checkpoint.parse_config(_Config)).hidden_size


def _from_folder(checkpoint: Checkpoint) -> Pooling | None:
    folder = checkpoint.path
    is_classifier = "ForSequenceClassification" in str(checkpoint.config.get("architectures"))
    is_known = find_encoder(checkpoint.config) or (is_classifier and checkpoint.model_type in DECODERS)
    if not (is_known or (folder / "modules.json").exists()):
        return None
    texts = read_json_as(folder / "sentence_bert_config.json", _TextSettings)
    prompts = read_json_as(folder / "config_sentence_transformers.json", _TextSettings)
    tokenizer = read_json_as(folder / "tokenizer_config.json", _TextSettings)
    positions = _positions(checkpoint)
    base = Pooling(
        task="rerank",
        dimensions=1,
        max_tokens=int(min(positions, texts.max_seq_length or tokenizer.model_max_length or positions)),
        lower_case=texts.do_lower_case,
        prompt=prompts.prompts.get(prompts.default_prompt_name or "") or "",
        template=_chat_prompt(folder, texts),
    )
    modules = read_modules(folder, base.prompt, checkpoint.vocab_size)
    if modules and modules.scores:
        return _reranker(checkpoint, base, modules.modes, modules.head)
    if modules and modules.modes:
        return _embedder(checkpoint, replace(base, normalize=modules.normalize), modules.modes, modules.head)
    if is_classifier:
        if len(checkpoint.parse_config(_Config).id2label or ()) != 1:
            raise ModelError(f"{checkpoint.config_file}: id2label must have one label, which is a reranker's score")
        return _reranker(checkpoint, base, *_classifier(checkpoint, Dense("score", 1)))
    if modules:
        raise ModelError(f"{folder / 'modules.json'}: a Transformer alone is not supported; it needs Pooling after it")
    return _embedder(checkpoint, base, ("mean",), ()) if is_known else None


def _chat_prompt(folder: Path, settings: _TextSettings) -> ChatPrompt | Literal[""]:
    if (message := settings.modality_config.get("message")) is None:
        return ""
    variables, source = settings.processing_kwargs.get("chat_template", {}), ""
    if (name := variables.get("chat_template", "default")) != "default":
        if not re.fullmatch(r"[\w-]{1,100}", str(name)):
            raise ModelError(f"{folder / 'sentence_bert_config.json'}: chat_template must be the name of a template")
        try:
            source = (file := folder / f"additional_chat_templates/{name}.jinja").read_text("utf-8")
        except (OSError, ValueError) as error:
            raise ModelError(f"{file} cannot be read: {error}") from None
    # In transformers, a multimodal model's processor adds special tokens to a chat prompt, and a tokenizer does not.
    has_processor = any((folder / f"{kind}_config.json").exists() for kind in ("preprocessor", "processor"))
    return ChatPrompt(variables, message.get("format") == "structured", has_processor, source)


def _from_gguf(checkpoint: Checkpoint) -> Pooling | None:
    kind, tensors = checkpoint.gguf_value("pooling_type") or 0, checkpoint.tensors
    # An unsupported encoder must not be served for chat either, where it would generate nonsense.
    is_encoder = find_encoder(checkpoint.config) or "bert" in checkpoint.metadata["general.architecture"]
    has_classifier = "cls.output.weight" in tensors
    if not (kind or is_encoder or has_classifier):
        return None
    if not isinstance(kind, int) or kind not in (0, *GGUF_MODES, _GGUF_RANK):
        raise ModelError(f"{checkpoint.path}: pooling_type {kind} is not supported")
    base = Pooling(task="rerank", dimensions=1, max_tokens=_positions(checkpoint))
    template = checkpoint.metadata.get("tokenizer.chat_template.rerank", "")
    if not isinstance(template, str) or (template and not _has_both_texts(template)):
        raise ModelError(f"{checkpoint.path}: its rerank template must have {{query}} and then {{document}}, once each")
    if has_classifier or kind == _GGUF_RANK:
        labels = checkpoint.gguf_value("classifier.output_labels") or ["score"]
        if labels != ["yes", "no"] and not (isinstance(labels, list) and len(labels) == 1):
            raise ModelError(f"{checkpoint.path}: classifier.output_labels must be one label, or yes and no")
        output = Dense("cls.output", 1) if len(labels) == 1 else LogitScore("cls.output", 2, 0, 1)
        return _reranker(checkpoint, replace(base, template=template), *_classifier(checkpoint, output))
    shapes = {name: tensors[f"{name}.weight"].shape for name in _GGUF_DENSE if f"{name}.weight" in tensors}
    head = tuple(Dense(name, shape[0] if len(shape) > 1 else 1) for name, shape in shapes.items())
    encoder = _encoder_config(checkpoint)
    if encoder and encoder.has_dense_modules and not head:
        cause = "it was converted without --sentence-transformers-dense-modules"
        base = replace(base, warning=f"its vectors differ from the original model's, because {cause}")
    # GGUF has no key for this, and llama.cpp's server always normalizes.
    return _embedder(checkpoint, replace(base, normalize=True), (GGUF_MODES.get(kind, "mean"),), head)


def _has_both_texts(template: str) -> bool:
    return re.findall(r"\{(query|document)\}", template) == ["query", "document"]


def _embedder(checkpoint: Checkpoint, base: Pooling, modes: tuple[Mode, ...], head: tuple[HeadLayer, ...]) -> Pooling:
    widths = [pooled_width(checkpoint, modes), *(layer.rows for layer in head if isinstance(layer, Dense))]
    return replace(base, task="embed", dimensions=widths[-1], modes=modes, head=head)


def _reranker(checkpoint: Checkpoint, base: Pooling, modes: tuple[Mode, ...], head: tuple[HeadLayer, ...]) -> Pooling:
    template = base.template
    if not template and checkpoint.model_type in DECODERS and not find_encoder(checkpoint.config):
        if checkpoint.model_type not in RERANKERS:
            raise ModelError(f"{checkpoint.path}: this decoder has no template for a query and a document to rerank")
        template = RERANKERS[checkpoint.model_type].template
    return replace(base, modes=modes, head=head, template=template)


def _classifier(checkpoint: Checkpoint, output: HeadLayer) -> tuple[tuple[Mode, ...], tuple[HeadLayer, ...]]:
    """Returns an encoder's own classifier. A decoder's is `output`, at the last token."""
    if not (encoder := _encoder_config(checkpoint)):
        return ("lasttoken",), (output,)
    try:
        mode, head = encoder.classifier()
    except ValueError as error:
        raise ModelError(f"{checkpoint.config_file}: {error}") from None
    return (mode,), head


def _positions(checkpoint: Checkpoint) -> int:
    encoder = _encoder_config(checkpoint)
    return encoder.max_context if encoder else checkpoint.parse_config(_Config).max_position_embeddings


def _encoder_config(checkpoint: Checkpoint) -> TextEncoderConfig | None:
    with suppress(ModelError):  # loading the model reports it
        if family := find_encoder(checkpoint.config):
            return checkpoint.parse_config(family)
    return None
