"""Opens a checkpoint's tokenizer and chat template, and compares two checkpoints' vocabularies."""

from pathlib import Path

from stoker.errors import ModelError
from stoker.models.checkpoint import Checkpoint, read_json
from stoker.models.tokenizers.gguf import NORMAL, gguf_tokenizer
from stoker.models.tokenizers.tokenizer import Tokenizer, model_pieces


def open_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    is_gguf = checkpoint.format == "gguf"
    try:
        return gguf_tokenizer(checkpoint.metadata, checkpoint.path) if is_gguf else folder_tokenizer(checkpoint.path)
    except ModelError:
        raise
    except Exception as error:  # the tokenizers library raises plain Exception
        file = checkpoint.path if is_gguf else checkpoint.path / "tokenizer.json"
        reason = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise ModelError(f"{file} has no usable tokenizer: {reason}") from None


def folder_tokenizer(folder: Path) -> Tokenizer:
    config = read_json(folder / "special_tokens_map.json", required=False)
    config |= read_json(folder / "tokenizer_config.json", required=False)
    named = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
    named_tokens = {key: text for key, text in named.items() if key.endswith("_token") and isinstance(text, str)}

    # Some multimodal checkpoints have the template only in their processor's file.
    template = (read_json(folder / "chat_template.json", required=False) | config).get("chat_template")
    if (folder / "chat_template.jinja").exists():
        template = read_template(folder / "chat_template.jinja")
    elif isinstance(template, list):
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return Tokenizer(read_json(folder / "tokenizer.json"), named_tokens, template)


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
    tokenizer = read_json(checkpoint.path / "tokenizer.json", required=False)
    try:
        pieces = model_pieces(tokenizer.get("model", {}).get("vocab", {}))
        added = {entry["id"] for entry in tokenizer.get("added_tokens", ())}
    except (AttributeError, LookupError, TypeError, ValueError):
        raise ModelError(f"{checkpoint.path / 'tokenizer.json'} has a malformed vocabulary") from None
    return {token: text for token, text in pieces.items() if token not in added}
