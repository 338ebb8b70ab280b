"""A text that is tokenized in windows has the ids of the whole text, with every kind of tokenizer."""

import json
import random

import pytest

from stoker.errors import RequestError
from stoker.models.hub.locate import locate
from stoker.models.tokenizers import tokenizer as tokenizer_module
from stoker.models.tokenizers import windows
from stoker.models.tokenizers.gguf import gguf_tokenizer
from stoker.models.tokenizers.loading import folder_tokenizer
from stoker.models.tokenizers.tokenizer import ControlTokens, Tokenizer
from tests.models.test_tokenizer import byte_level_metadata
from tests.models.vocabularies import sentencepiece_metadata
from tests.runtimes.native.families.encoder_oracle import EMBEDDERS

FRAGMENTS = [
    *("Hello", " world", " owl", "hi", " ", "\n", "\r\n", "\t", " don't", "1", "1234567", "0", "a", "A", "ab"),
    *("-", "=.", "🦉", "日本語", "é", "\u0301", "\u2460", "\0", "<|im_end|>", "<|im_", "<s>", "[SEP]", "OWL "),
]  # fmt: skip


def with_digit_groups(metadata):
    """Adds tokens for groups of digits, as the vocabularies that split numbers in threes have."""
    pairs, triples = ([f"{number:0{width}}" for number in range(10**width)] for width in (2, 3))
    added = {"tokens": pairs + triples, "token_type": [1] * 1100}
    added["merges"] = [f"{digits[:-1]} {digits[-1]}" for digits in pairs + triples]
    return metadata | {f"tokenizer.ggml.{key}": metadata[f"tokenizer.ggml.{key}"] + added[key] for key in added}


def unigram():
    pieces = ["<unk>", "▁", *"aAbehilowl1", "aa", "aaa", "ab", "▁owl", "hi", "11", "111"]
    step = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    model = {"type": "Unigram", "unk_id": 0, "vocab": [[piece, -2 - rank / 8] for rank, piece in enumerate(pieces)]}
    spec = {"version": "1.0", "model": model, "normalizer": {"type": "NFKC"}, "pre_tokenizer": step, "decoder": step}
    return Tokenizer(json.loads(json.dumps(spec)), {}, None)


KINDS = {
    "smollm": folder_tokenizer,
    "llama3": lambda path: gguf_tokenizer(with_digit_groups(byte_level_metadata(path, "llama3"))),
    "gpt-4o": lambda path: gguf_tokenizer(with_digit_groups(byte_level_metadata(path, "gpt-4o"))),
    "sentencepiece": lambda _: gguf_tokenizer(sentencepiece_metadata()),
    "wordpiece": lambda _: folder_tokenizer(locate(EMBEDDERS[0]).path),
    "unigram": lambda _: unigram(),
}


def runs(rng):
    return "".join(rng.choice(FRAGMENTS) * rng.choice([1, 1, 1, 2, 7, 40, 300]) for _ in range(60))


@pytest.fixture
def small_windows(monkeypatch):
    for module in (windows, tokenizer_module):
        monkeypatch.setattr(module, "WINDOW", 600)
    monkeypatch.setattr(windows, "OVERLAP", 300)


@pytest.mark.parametrize("kind", KINDS)
def test_windows_give_the_ids_of_the_whole_text(small_model_path, small_windows, kind):
    tokenizer = KINDS[kind](small_model_path)
    joints = 0
    for seed in range(12):
        text = runs(random.Random(seed))
        parts = list(tokenizer.encode_parts(text))
        assert [token for part in parts for token in part] == tokenizer._encode_window(tokenizer.controls.mark(text))
        joints += len(parts) - 1
    assert joints >= 6


@pytest.mark.parametrize("unit", ["1234567", "a", "ab", "-", "🦉", "<|im_end|>", "OWL "])
def test_a_run_is_tokenized_in_windows(tokenizer, unit):
    text = " " + unit * (70_000 // len(unit))
    first, second = tokenizer.encode_parts(text)
    assert first + second == tokenizer._encode_window(tokenizer.controls.mark(text))


def test_windows_are_not_joined_in_marks_that_follow_punctuation(small_model_path, small_windows):
    tokenizer = KINDS["gpt-4o"](small_model_path)
    text = "=" + "\u0301" * 900 + "'s"  # Without the first character, the apostrophe would begin a contraction.
    assert tokenizer.encode(text) == tokenizer._encode_window(text)


def test_a_run_that_cannot_be_split_is_refused(tokenizer):
    with pytest.raises(RequestError, match="run of white space of over about 1 MiB") as error:
        tokenizer.encode_up_to(" " * (2 << 20), 100, "content")
    assert error.value.param == "content"


def test_text_beyond_a_limit_is_not_tokenized(tokenizer):
    text = "1" * 100_000 + " " * (2 << 20)  # Its end would be refused.
    assert tokenizer.encode_up_to(text[:50], 50, "prompt") == tokenizer.encode(text[:50])
    assert tokenizer.encode_up_to("1" * 100_000 + text, 50, "prompt") == tokenizer.encode(text[:51])


def test_the_longest_control_token_matches():
    controls = ControlTokens(["<a>", "<a>>", "<ab>", "[x]", "<", "<a>>b."])
    assert controls.find("<a>>b <ab><a <a>>b.[x][") == ["<a>>", "<ab>", "<", "<a>>b.", "[x]"]
    assert ControlTokens([]).find("<a>") == []
