"""The vocabularies of GGUF encoders tokenize as the tokenizer.json that they were converted from."""

import base64
import json
import random
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from stoker.models.hub.locate import locate
from stoker.models.tokenizers.gguf import gguf_tokenizer
from stoker.models.tokenizers.tokenizer import Tokenizer
from tests.runtimes.native.families.encoder_oracle import EMBEDDERS, PASSAGES
from tests.runtimes.native.families.gguf_writer import plain_vocabulary

FRAGMENTS = [
    "Hello",
    " WORLD",
    " naïve",
    "e\u0301",
    "日本語",
    " мир",
    " don't",
    "3.14",
    "##",
    "  x",
    "ﬁ",
    "²",
    "🦉",
    " ǅ",
]
TEXTS = [*PASSAGES[:-1], *("".join(random.Random(seed).choices(FRAGMENTS, k=6)).strip() for seed in range(50))]


def convert(**fields):
    return gguf_tokenizer({f"tokenizer.ggml.{key}": value for key, value in fields.items()})


def assert_same(converted, source):
    assert converted.encode_batch(TEXTS) == source.encode_batch(TEXTS)
    assert [converted.special_ids_around(n) for n in (1, 2)] == [source.special_ids_around(n) for n in (1, 2)]


@pytest.mark.parametrize("lower_case", [True, False])
def test_word_piece(lower_case):
    spec = json.loads((locate(EMBEDDERS[0]).path / "tokenizer.json").read_text())
    spec["normalizer"]["lowercase"] = lower_case
    controls, pieces = {token["content"] for token in spec["added_tokens"]}, list(spec["model"]["vocab"])
    tokens = [one if one in controls else one[2:] if one.startswith("##") else f"▁{one}" for one in pieces]
    case = {} if lower_case else {"normalizer.lowercase": False}
    converted = convert(model="bert", tokens=tokens, token_type=[3 if one in controls else 1 for one in pieces], **case)
    assert_same(converted, Tokenizer(spec, {}, None))


def unigram(vocabulary, **fields):
    tokens, scores = map(list, zip(*vocabulary, strict=True))
    fields |= {"bos_token_id": 0, "eos_token_id": 2, "unknown_token_id": 3, "seperator_token_id": 2}
    fields |= dict.fromkeys(("add_bos_token", "add_eos_token", "add_space_prefix", "remove_extra_whitespaces"), True)
    return convert(model="t5", tokens=tokens, scores=scores, token_type=[3, 3, 3, 2] + [1] * len(tokens[4:]), **fields)


SMALL = [(piece, -1.0) for piece in ("<s>", "<pad>", "</s>", "<unk>", "▁", "a", "b", "▁a")] + [("ab", -9), ("bb", -1)]


def test_unigram_takes_the_best_split_and_drops_extra_spaces():
    tokenizer = unigram([(piece, float(score)) for piece, score in SMALL])
    assert tokenizer.encode("  abb   ab ?? ") == [7, 9, 7, 6, 4, 3]
    assert tokenizer.special_ids_around(2) == ([[0], [2, 2], [2]], None)


def trie(root, text):
    return [0, 4, 0, 0, *root.to_bytes(4, "little"), *[0] * 1020, *text]


@pytest.mark.parametrize("charsmap", [[1, 2], [0, 4, 0, 0, 7], trie(0, [255]), trie(300 << 10, [0]), trie(256, [0])])
def test_a_damaged_charsmap_is_refused(charsmap):
    with pytest.raises(ValueError, match="precompiled_charsmap is damaged"):
        unigram(SMALL, precompiled_charsmap=charsmap)


@pytest.mark.slow
def test_the_unigram_vocabulary_of_xlm_roberta():
    spec = json.loads(Path(hf_hub_download("FacebookAI/xlm-roberta-base", "tokenizer.json")).read_text())
    spec["model"]["vocab"], spec["added_tokens"] = (
        spec["model"]["vocab"][:20_000],
        spec["added_tokens"][:4],
    )  # for speed
    charsmap = list(base64.b64decode(spec["normalizer"]["precompiled_charsmap"]))
    assert_same(unigram(spec["model"]["vocab"], precompiled_charsmap=charsmap), Tokenizer(spec, {}, None))


def test_a_decoder_adds_its_end_token_only_to_a_text_that_it_embeds():
    tokenizer = gguf_tokenizer(plain_vocabulary(300) | {"tokenizer.ggml.add_eos_token": True})
    assert tokenizer.special_ids_around(1)[0] == [[], [299]]
    assert 299 not in tokenizer.with_bos(tokenizer.encode("a"))
