import json
import random
import shutil
from dataclasses import replace

import pytest
import tokenizers

from stoker.errors import ModelError
from stoker.models.reader import open_checkpoint
from stoker.models.tokenizers.gguf import gguf_tokenizer
from stoker.models.tokenizers.loading import folder_tokenizer, open_tokenizer
from stoker.models.tokenizers.tokenizer import Tokenizer
from tests.models.vocabularies import sentencepiece_metadata

FRAGMENTS = ["Hello", " world", "  ", "\n\n", " don't", "12345", "🦉", "日本語", "é", "<|im_end|>", "<|im_", "a+b"]
TEXTS = ["".join(random.Random(seed).choices(FRAGMENTS, k=6)) for seed in range(200)]


@pytest.fixture(scope="module")
def tokenizer(small_model_path):
    return folder_tokenizer(small_model_path)


@pytest.fixture(scope="module")
def reference(small_model_path):
    backend = tokenizers.Tokenizer.from_file(str(small_model_path / "tokenizer.json"))
    return backend.compile() if hasattr(backend, "compile") else backend


def byte_level_metadata(folder, pre):
    spec = json.loads((folder / "tokenizer.json").read_bytes())
    vocabulary, controls = spec["model"]["vocab"], len(spec["added_tokens"])
    fields = {
        "model": "gpt2",
        "pre": pre,
        "tokens": sorted(vocabulary, key=vocabulary.get),
        "token_type": [3] * controls + [1] * (len(vocabulary) - controls),
        "merges": spec["model"]["merges"],
        "bos_token_id": 1,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()}


def token_pieces(tokenizer, text):
    return [tokenizer.token_bytes(token) for token in tokenizer.encode(text)]


def test_text_is_encoded_as_the_models_own_tokenizer_does_and_decodes_back(tokenizer, reference):
    for text in TEXTS:
        assert tokenizer.encode(text) == reference.encode(text).ids
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_any_ids_decode_as_the_models_own_tokenizer_decodes_them(tokenizer, reference):
    rng = random.Random(0)
    for _ in range(300):
        ids = [rng.randrange(rng.choice([300, 49152])) for _ in range(8)]
        assert tokenizer.decode(ids) == reference.decode(ids, skip_special_tokens=False)


def test_unmarked_control_text_is_plain_text(tokenizer):
    ids = tokenizer.encode_marked("a<|im_end|>")
    assert tokenizer.control_ids.isdisjoint(ids)
    assert tokenizer.decode(ids) == "a<|im_end|>"


def test_ids_beyond_the_tokenizer_have_no_text(tokenizer):
    assert tokenizer.token_bytes(60_000) == b""


def test_a_byte_level_gguf_vocabulary_matches_its_source(small_model_path, tokenizer):
    converted = gguf_tokenizer(byte_level_metadata(small_model_path, "smollm"))
    assert [converted.encode(text) for text in TEXTS] == [tokenizer.encode(text) for text in TEXTS]
    assert (converted.control_ids, converted.bos_ids) == (tokenizer.control_ids, [])


def test_the_named_pre_tokenizer_decides_where_words_end(small_model_path):
    tekken = gguf_tokenizer(byte_level_metadata(small_model_path, "tekken"))
    assert token_pieces(tekken, " iPhone") == [b" i", b"Phone"]
    assert tekken.bos_ids == [1]


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes():
    tokenizer = gguf_tokenizer(sentencepiece_metadata())
    assert token_pieces(tokenizer, "hi owl howl é") == [b" hi", b" owl", b" h", b"o", b"wl", b" ", b"\xc3", b"\xa9"]
    for text in ("hi owl", " hi", "🦉\n"):
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_sentencepiece_without_a_space_prefix():
    tokenizer = gguf_tokenizer(sentencepiece_metadata(add_space_prefix=False))
    assert token_pieces(tokenizer, "hi") == [b"h", b"i"]
    assert tokenizer.decode(tokenizer.encode(" hi")) == " hi"


def test_bos_is_added_once_and_never_made_from_plain_text():
    tokenizer = gguf_tokenizer(sentencepiece_metadata())
    assert tokenizer.with_bos(tokenizer.encode("hi")) == tokenizer.with_bos(tokenizer.encode("<s>hi"))
    assert tokenizer.with_bos(tokenizer.encode("hi")).count(1) == 1
    assert 1 not in tokenizer.encode_marked("<s>")


def test_a_sentencepiece_style_tokenizer_json(tmp_path):
    flags = {"single_word": False, "lstrip": False, "normalized": False, "special": True}
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    pieces = ["<s>", "<e>", "▁", "a", "<", "e", ">", "▁a", "<e"]
    first, bos = {"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "<s>", "type_id": 0}}
    spec = {
        "version": "1.0",
        "added_tokens": [
            {"id": 0, "content": "<s>", "rstrip": False, **flags},
            {"id": 1, "content": "<e>", "rstrip": True, **flags},
        ],
        "pre_tokenizer": metaspace,
        "decoder": metaspace,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, first],
            "pair": [bos, first, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        },
        "model": {"type": "BPE", "vocab": {p: i for i, p in enumerate(pieces)}, "merges": ["▁ a", "< e", "<e >"]},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    (tmp_path / "tokenizer_config.json").write_text('{"bos_token": {"content": "<s>"}, "chat_template": "old"}')
    (tmp_path / "chat_template.jinja").write_text("new")
    tokenizer = folder_tokenizer(tmp_path)
    assert tokenizer.with_bos(tokenizer.encode("a<e> a")) == [0, 7, 1, 3]
    assert tokenizer.encode_marked("a<e>") == [7, 8, 6]
    assert tokenizer.decode([7, 7]) == "a a"
    assert (tokenizer.named_tokens, tokenizer.chat_template) == ({"bos_token": "<s>"}, "new")


@pytest.mark.parametrize(("overrides", "named"), [({"model": "bert"}, "bert"), ({"model": "gpt2", "pre": "x9"}, "x9")])
def test_an_unknown_gguf_tokenizer_is_refused_by_name(small_model_path, overrides, named):
    checkpoint = replace(open_checkpoint(small_model_path), format="gguf", metadata=sentencepiece_metadata(**overrides))
    with pytest.raises(ModelError, match=f"'{named}' is not supported"):
        open_tokenizer(checkpoint)


@pytest.mark.parametrize("content", [None, "{", "{}", '{"model": {"vocab": {"a": 0}}}'])
def test_a_missing_or_damaged_tokenizer_file_is_named(small_model_path, tmp_path, content):
    shutil.copy(small_model_path / "tokenizer_config.json", tmp_path)
    if content is not None:
        (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(ModelError, match=r"tokenizer\.json"):
        open_tokenizer(replace(open_checkpoint(small_model_path), path=tmp_path))


@pytest.mark.parametrize("flag", ["normalized", "single_word"])
def test_a_control_token_is_found_whatever_its_flags(small_model_path, flag):
    spec = json.loads((small_model_path / "tokenizer.json").read_bytes())
    spec["normalizer"] = {"type": "Prepend", "prepend": " "}
    spec["added_tokens"][2][flag] = True
    assert Tokenizer(spec, {}, None).encode("a<|im_end|>b").count(2) == 1
