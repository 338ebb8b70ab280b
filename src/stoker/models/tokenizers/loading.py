"""Opens a checkpoint's tokenizer and chat template, and compares two checkpoints' vocabularies."""

from pathlib import Path
from typing import NamedTuple

from stoker.errors import ModelError
from stoker.models.checkpoint import Checkpoint, JsonObject, read_json
from stoker.models.tokenizers import tekken, whisper
from stoker.models.tokenizers.gguf import NORMAL, gguf_tokenizer
from stoker.models.tokenizers.tokenizer import Tokenizer, join_templates, model_pieces
from stoker.system import release_freed_memory

_TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}


class AdapterChat(NamedTuple):
    """What a trainer saved of its tokenizer beside a LoRA adapter. One that tunes a base model for chat sets both."""

    template: str | None = None
    eos_token: str = ""

    def end_tokens(self, tokenizer: Tokenizer) -> frozenset[int]:
        ids = tokenizer.encode(self.eos_token)
        return frozenset(ids if len(ids) == 1 else ())


def open_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    is_gguf = checkpoint.format == "gguf"
    try:
        return gguf_tokenizer(checkpoint.metadata, checkpoint.path) if is_gguf else folder_tokenizer(checkpoint.path)
    except ModelError:
        raise
    except Exception as error:  # the tokenizers library raises plain Exception
        file = checkpoint.path if is_gguf else _tokenizer_file(checkpoint.path)
        reason = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise ModelError(f"{file} has no usable tokenizer: {reason}") from None
    finally:
        release_freed_memory()


def open_tuned_tokenizer(checkpoint: Checkpoint, adapter: Path | None) -> Tokenizer:
    """Returns the model's tokenizer, with the chat template and `eos_token` that the adapter was saved with."""
    tokenizer = open_tokenizer(checkpoint)
    if adapter:
        saved = read_adapter_chat(adapter)
        tokenizer.chat_template = saved.template or tokenizer.chat_template
        if saved.end_tokens(tokenizer):
            tokenizer.named_tokens["eos_token"] = saved.eos_token
    return tokenizer


def read_adapter_chat(adapter: Path) -> AdapterChat:
    if not adapter.is_dir():
        return AdapterChat()
    config, named_tokens = _read_settings(adapter)
    try:
        template = _folder_template(adapter, config)
        return AdapterChat(template if template and template.strip() else None, named_tokens.get("eos_token", ""))
    except (AttributeError, LookupError, TypeError):
        raise ModelError(f"{adapter}: chat_template must be a text, or a list of names and templates") from None


def folder_tokenizer(folder: Path) -> Tokenizer:
    config, named_tokens = _read_settings(folder)
    spec, tekken_template = _read_tokenizer(folder)
    if is_tekken := _tokenizer_file(folder).name == tekken.FILE_NAME:
        named_tokens = tekken.NAMED_TOKENS | named_tokens
    tokenizer = Tokenizer(spec, named_tokens, _folder_template(folder, config) or tekken_template)
    # Gemma needs BOS, although Gemma 4's first files do not say so.
    needs_bos = is_tekken or config.get("add_bos_token") or str(config.get("tokenizer_class")).startswith("Gemma")
    if needs_bos and not tokenizer.bos_ids and len(bos := tokenizer.encode(named_tokens.get("bos_token", ""))) == 1:
        tokenizer.bos_ids = bos
    return tokenizer


def _read_settings(folder: Path) -> tuple[JsonObject, dict[str, str]]:
    """Returns the tokenizer's settings, and the named tokens among them."""
    config = read_json(folder / "special_tokens_map.json", required=False)
    config |= read_json(folder / "tokenizer_config.json", required=False)
    named = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
    return config, {key: text for key, text in named.items() if key.endswith("_token") and isinstance(text, str)}


def _tokenizer_file(folder: Path) -> Path:
    common, mistral = folder / "tokenizer.json", folder / tekken.FILE_NAME
    if common.exists():
        return common
    if _read_settings(folder)[0].get("tokenizer_class") == whisper.CLASS_NAME:
        return folder / whisper.VOCABULARY
    return mistral if mistral.exists() else common


def _read_tokenizer(folder: Path) -> tuple[JsonObject, str | None]:
    """Returns the contents of a tokenizer.json, and the chat template that a tekken.json implies."""
    file = _tokenizer_file(folder)
    if file.name == whisper.VOCABULARY:
        return whisper.read_whisper_vocabulary(folder), None
    return tekken.read_tekken(file) if file.name == tekken.FILE_NAME else (read_json(file), None)


def _folder_template(folder: Path, config: JsonObject) -> str | None:
    # Some multimodal checkpoints have the template only in their processor's file.
    listed = (read_json(folder / "chat_template.json", required=False) | config).get("chat_template") or ""
    named = {one["name"]: one["template"] for one in listed} if isinstance(listed, list) else {"default": listed}
    for name, file in _TEMPLATE_FILES.items():
        if (folder / file).exists():
            named[name] = read_template(folder / file)
    return join_templates(named)


def read_template(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ModelError(f"{file} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ModelError(f"{file} is not UTF-8 text") from None


def check_same_vocabulary(model: Checkpoint, draft: Checkpoint) -> None:
    """Only ordinary tokens are compared: related models differ in their added tokens and in padding."""
    ours, theirs = ordinary_tokens(model), ordinary_tokens(draft)
    if (token := first_difference(ours, theirs)) is not None:
        raise ModelError(
            f"{draft.path} cannot draft for {model.path}: their vocabularies differ, "
            f"as token {token} is {theirs[token]!r} and {ours[token]!r}"
        )


def first_difference(ours: dict[int, str], theirs: dict[int, str]) -> int | None:
    """Returns the lowest id to which the two vocabularies give different texts."""
    return min((token for token in ours.keys() & theirs.keys() if ours[token] != theirs[token]), default=None)


def ordinary_tokens(checkpoint: Checkpoint) -> dict[int, str]:
    if checkpoint.format == "gguf":
        texts, kinds = (checkpoint.metadata.get(f"tokenizer.ggml.{key}") for key in ("tokens", "token_type"))
        return {token: text for token, text in enumerate(texts or ()) if not kinds or kinds[token] == NORMAL}
    file = _tokenizer_file(checkpoint.path)
    tokenizer = _read_tokenizer(checkpoint.path)[0] if file.exists() else {}
    try:
        pieces = model_pieces(tokenizer.get("model", {}).get("vocab", {}))
        added = {entry["id"] for entry in tokenizer.get("added_tokens", ())}
    except (AttributeError, LookupError, TypeError, ValueError):
        raise ModelError(f"{file} has a malformed vocabulary") from None
    return {token: text for token, text in pieces.items() if token not in added}
