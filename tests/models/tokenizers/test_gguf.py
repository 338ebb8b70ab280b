"""Compares converted GGUF tokenizers with llama.cpp's, on vocabularies in which any wrong split changes the ids."""

import os
import random
import re

import pytest

from stoker.errors import RequestError
from stoker.models.tokenizers.gguf import PRE_TOKENIZERS, gguf_tokenizer
from tests.extras import need
from tests.runtimes.native.families.gguf_writer import plain_vocabulary, write

need("llama_cpp", "llamacpp")
llama_cpp = pytest.importorskip("llama_cpp")

FRAGMENTS = [
    "Hello", " world", " don't", " WE'LL", "iPhone", "HTTPServer", " 1234567", "3.14", "x²", "٣٤", " naïve", "e\u0301",
    " Привет", " мир", "日本語の", "中文", "。", " 한국어", " مَرْحَبًا", " नमस्ते", "สวัสดี", " Việt",
    "def f(x):", "\n", "\n\n", "\r\n", "\t", " ", "  ", "    ", "a+=b;", "</div>", "//\n/", "$x|~y", "_id", "?!", "'",
    "<think>", "<|im_end|>", "<|im_", "🦉", "👩\u200d💻", "\u00a0",
]  # fmt: skip
TEXTS = ["".join(random.Random(seed).choices(FRAGMENTS, k=8)) for seed in range(300)]
ADDED = {"<unk>": 2, "<s>": 3, "</s>": 3, "<|im_end|>": 3, "<|endoftext|>": 3, "<think>": 4}
BYTES = plain_vocabulary(257)["tokenizer.ggml.tokens"][:256]
PRINTABLE = [ord(letter) for letter in BYTES if ord(letter) < 256]
SPELLING = dict(zip([*PRINTABLE, *sorted(set(range(256)) - set(PRINTABLE))], BYTES, strict=True))


def learn(texts):
    """Returns merges that join neighbours at random, across words too, until few pieces of each text are left."""
    rng, merges, made = random.Random(0), [], set()
    for text in texts:
        pieces = list(text)
        while len(pieces) > len(text) // 3 + 1:
            at = rng.randrange(len(pieces) - 1)
            if (joined := pieces[at] + pieces[at + 1]) not in made:
                made.add(joined)
                merges.append((pieces[at], pieces[at + 1]))
            pieces[at : at + 2] = [joined]
    return [pair for pair in merges if "".join(pair) not in ADDED]


def vocabulary(model, letters, merges, byte_tokens=(), **fields):
    normal = [*letters, *map("".join, merges)]
    fields |= {
        "model": model,
        "tokens": [*ADDED, *byte_tokens, *normal],
        "token_type": [*ADDED.values(), *[6] * len(byte_tokens), *[1] * len(normal)],
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    if model == "llama":
        fields["scores"] = [-float(rank) for rank in range(len(fields["tokens"]))]
    else:
        fields["merges"] = [" ".join(pair) for pair in merges]
    return {"general.architecture": "llama"} | {f"tokenizer.ggml.{key}": value for key, value in fields.items()}


def assert_agreement(tmp_path, metadata, texts=TEXTS):
    file = write(tmp_path / "v.gguf", metadata, {})
    ours, settings = gguf_tokenizer(metadata, file), llama_cpp.llama_model_default_params()
    settings.vocab_only = True
    model = llama_cpp.llama_model_load_from_file(os.fsencode(file), settings)
    assert model
    theirs, ids = llama_cpp.llama_model_get_vocab(model), (llama_cpp.llama_token * 1024)()
    for text in texts:
        count = llama_cpp.llama_tokenize(theirs, text.encode(), len(text.encode()), ids, len(ids), True, True)
        assert ours.bos_ids + ours.encode(text) == ids[:count], text
    llama_cpp.llama_model_free(model)
    return ours


@pytest.fixture(scope="module")
def byte_merges():
    return learn("".join(SPELLING[byte] for byte in text.encode()) for text in TEXTS[:120])


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_byte_level_vocabularies(tmp_path, byte_merges, pre):
    # Where a pattern tells the cases apart, llama.cpp does so only for ASCII. `test_tokenizer.py` tests other letters.
    is_cased = r"\p{Lu}" in PRE_TOKENIZERS[pre].patterns[0]
    texts = [re.sub("[ïệА-я]", "文", text) for text in TEXTS] if is_cased else TEXTS
    assert_agreement(tmp_path, vocabulary("gpt2", BYTES, byte_merges, pre=pre), texts)


@pytest.mark.parametrize(
    ("model", "fields", "name"),
    [
        ("llama", {}, "Mistral"),
        ("llama", {"add_space_prefix": False}, "Gemma 3"),
        ("llama", {}, "Phi-3-mini"),
        ("gemma4", {"add_space_prefix": False}, "Gemma 4"),
    ],
)
def test_vocabularies_that_mark_spaces(tmp_path, model, fields, name):
    marked = [text.replace(" ", "▁").replace("🦉", "") for text in TEXTS[:120]]  # the owl falls back to bytes
    # As in Gemma's vocabularies, line breaks join only each other.
    merges = [("\n", "\n"), ("\n\n", "\n"), *learn(line for text in marked for line in text.split("\n"))]
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    metadata = vocabulary(model, sorted(set("".join(marked))), merges, byte_tokens, **fields)
    # After Phi-3's markers we drop any white space, as its own tokenizer does, and llama.cpp only that of ASCII.
    texts = [text for text in TEXTS if "Phi" not in name or not re.search(r">\s*\xa0", text)]
    assert_agreement(tmp_path, metadata | {"general.name": name}, texts)


@pytest.mark.parametrize("pre", ["deepseek-coder", "kimi-k2", "seed-coder", "tekken-num3"])
def test_other_vocabularies_are_left_to_llama_cpp(tmp_path, byte_merges, pre):
    ours = assert_agreement(tmp_path, vocabulary("gpt2", BYTES, byte_merges, pre=pre))
    assert [ours.decode(ours.encode(text)) for text in TEXTS] == TEXTS
    for letter in "a 1!é":  # longer runs would overflow llama.cpp's stack
        assert ours.decode(ours.encode(letter * 4096)) == letter * 4096
        with pytest.raises(RequestError, match="4096 characters"):
            ours.encode(letter * 100_000)


@pytest.mark.parametrize("kind", [3, 4])
def test_llama_cpp_makes_no_control_token_of_plain_text(tmp_path, byte_merges, kind):
    metadata = vocabulary("gpt2", BYTES, byte_merges, pre="seed-coder")
    metadata["tokenizer.ggml.tokens"][5], metadata["tokenizer.ggml.token_type"][5] = "<|user|>", kind
    ours = gguf_tokenizer(metadata, write(tmp_path / "v.gguf", metadata, {}))
    plain = ours.encode_marked("a<|user|>b")
    assert (ours.decode(plain), ours.control_ids & set(plain)) == ("a<|user|>b", set())
    assert 5 in ours.encode("a<|user|>b")


def test_a_vocabulary_that_llama_cpp_does_not_know_either_is_refused_by_name(tmp_path, byte_merges):
    metadata = vocabulary("gpt2", BYTES, byte_merges, pre="unheard-of")
    file = write(tmp_path / "v.gguf", metadata, {})
    with pytest.raises(ValueError, match="'unheard-of' is not supported without"):
        gguf_tokenizer(metadata)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"'unheard-of' is not supported, and llama\.cpp .*unheard-of"):
            gguf_tokenizer(metadata, file)
        llama_cpp.llama_log_set(llama_cpp.llama_log_callback(), None)  # as a program's own use of the library may
