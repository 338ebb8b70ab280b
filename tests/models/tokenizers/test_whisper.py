"""The files of Whisper's slow tokenizer give the same tokens as its tokenizer.json."""

import json

import pytest

from stoker.errors import ModelError
from stoker.models.tokenizers.loading import folder_tokenizer

TEXT = " It's 1,234.5 km  to Zürich;\n\n#version नमस्ते 你好 🙂<|de|><|endoftext|> <|0.02|>"


def test_vocab_and_merges_stand_in_for_tokenizer_json(speech_model_path, tmp_path):
    spec = json.loads((speech_model_path / "tokenizer.json").read_bytes())
    vocab = spec["model"]["vocab"]
    added = {one["content"]: one["id"] for one in spec["added_tokens"] if one["content"] not in vocab}
    (tmp_path / "vocab.json").write_text(json.dumps(vocab))
    (tmp_path / "added_tokens.json").write_text(json.dumps(added, sort_keys=True))
    (tmp_path / "merges.txt").write_text(
        "\r\n".join(["#version: 0.2", *spec["model"]["merges"], ""]), "utf-8", newline=""
    )
    with pytest.raises(ModelError, match=r"tokenizer\.json is missing"):  # Another class may split text differently.
        folder_tokenizer(tmp_path)

    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "WhisperTokenizer"}')
    found, expected = folder_tokenizer(tmp_path), folder_tokenizer(speech_model_path)
    assert (found.encode(TEXT), found.encode_marked(TEXT)) == (expected.encode(TEXT), expected.encode_marked(TEXT))
    assert found.all_token_bytes(51865) == expected.all_token_bytes(51865)
