"""The tokens that a model's files forbid it to generate."""

import logging

from msgspec import Struct

from stoker.errors import ModelError
from stoker.models.checkpoint import Checkpoint, read_json, validate
from stoker.models.speech import transcribes

log = logging.getLogger(__name__)

# These settings of transformers also ban or favour tokens, but are not implemented.
_NOT_APPLIED = ("begin_suppress_tokens", "sequence_bias", "no_repeat_ngram_size", "forced_bos_token_id")


class _Bans(Struct):
    suppress_tokens: list[int] | None = None
    bad_words_ids: list[list[int]] | None = None


def suppressed_tokens(checkpoint: Checkpoint) -> frozenset[int]:
    """Logs the related settings that it leaves out."""
    if checkpoint.format == "gguf":
        file, settings = checkpoint.path, {"suppress_tokens": checkpoint.metadata.get("tokenizer.ggml.suppress_tokens")}
    elif (file := checkpoint.path / "generation_config.json").exists():
        settings = read_json(file)
    else:
        file, settings = checkpoint.config_file, checkpoint.stored_config
    try:
        bans = validate(file, settings, _Bans)
    except ModelError as error:
        log.warning("%s; no token is suppressed", error)
        return frozenset()
    words = bans.bad_words_ids or []
    ignored = [key for key in _NOT_APPLIED if settings.get(key)]
    if transcribes(checkpoint):  # Its first token must be a timestamp, so this setting would ban nothing more.
        ignored = [key for key in ignored if key != "begin_suppress_tokens"]
    if any(len(word) > 1 for word in words):
        ignored.append("the bad_words_ids of several tokens")
    if ignored:
        log.warning("%s: Stoker does not apply %s", file, ", ".join(ignored))
    # As in transformers, an end token is never a bad word.
    tokens = ({word[0] for word in words if len(word) == 1} - checkpoint.end_tokens).union(bans.suppress_tokens or ())
    return frozenset(token for token in tokens if 0 <= token < checkpoint.vocab_size)
