"""Checks that a draft model shares its target's vocabulary."""

from stoker.errors import ModelError
from stoker.models.checkpoint import Checkpoint, read_json


def check_same_vocabulary(model: Checkpoint, draft: Checkpoint) -> None:
    """Only ordinary tokens are compared: related models differ in their added tokens and in padding."""
    ours, theirs = _ordinary_tokens(model), _ordinary_tokens(draft)
    for token in sorted(ours.keys() & theirs.keys()):
        if ours[token] != theirs[token]:
            raise ModelError(
                f"{draft.path} cannot draft for {model.path}: their vocabularies differ, "
                f"as token {token} is {theirs[token]!r} and {ours[token]!r}"
            )


def _ordinary_tokens(checkpoint: Checkpoint) -> dict[int, str]:
    if checkpoint.format == "gguf":
        texts, kinds = (checkpoint.metadata.get(f"tokenizer.ggml.{key}") for key in ("tokens", "token_type"))
        ordinary = 1
        return {token: text for token, text in enumerate(texts or ()) if not kinds or kinds[token] == ordinary}
    tokenizer = read_json(checkpoint.path / "tokenizer.json", required=False)
    vocabulary = tokenizer.get("model", {}).get("vocab", {})
    if isinstance(vocabulary, list):  # a unigram model lists [text, score]
        vocabulary = {entry[0]: token for token, entry in enumerate(vocabulary)}
    added = {entry["id"] for entry in tokenizer.get("added_tokens", ())}
    return {token: text for text, token in vocabulary.items() if token not in added}
