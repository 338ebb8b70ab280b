import json
import random
import shutil
from dataclasses import replace

import pytest
import tokenizers

from stoker.errors import ModelError
from stoker.models.reader import open_checkpoint
from stoker.models.tokenizers.byte_level import spell
from stoker.models.tokenizers.gguf import gguf_tokenizer
from stoker.models.tokenizers.loading import folder_tokenizer, open_tokenizer
from stoker.models.tokenizers.tokenizer import TOKEN_FLAGS, Tokenizer
from stoker.text.template import ChatTemplate
from tests.models.vocabularies import sentencepiece_metadata
from tests.runtimes.native.families.gguf_writer import plain_vocabulary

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


@pytest.mark.parametrize("has_hole", [False, True])
def test_ids_with_gaps_decode_as_the_file_says_and_never_as_a_marker(small_model_path, tokenizer, has_hole):
    spec = json.loads((small_model_path / "tokenizer.json").read_bytes())
    size = len(spec["model"]["vocab"])
    if has_hole:
        del spec["model"]["vocab"][spec["added_tokens"].pop()["content"]]
    spec["added_tokens"].append({"id": size + 2, "content": "<|far|>", "special": True, **TOKEN_FLAGS})
    decoded = map(Tokenizer(spec, {}, None).token_bytes, range(size - 1, size + 4))
    assert list(decoded) == [tokenizer.token_bytes(size - 1), b"", b"", b"<|far|>", b""]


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


@pytest.mark.parametrize(("overrides", "named"), [({"model": "rwkv"}, "rwkv"), ({"model": "gpt2", "pre": "x9"}, "x9")])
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


def folder_with(source, folder, **config):
    shutil.copy(source / "tokenizer.json", folder)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("config", "bos"), [({}, []), ({"add_bos_token": True}, [1]), ({"tokenizer_class": "GemmaTokenizer"}, [1])]
)
def test_the_config_may_ask_for_a_bos_that_tokenizer_json_lacks(small_model_path, tmp_path, config, bos):
    assert folder_tokenizer(folder_with(small_model_path, tmp_path, bos_token="<|im_start|>", **config)).bos_ids == bos


def test_a_base_model_has_no_chat_template(small_model_path, tmp_path):
    assert gguf_tokenizer(sentencepiece_metadata()).chat_template is None
    assert folder_tokenizer(folder_with(small_model_path, tmp_path)).chat_template is None


@pytest.mark.parametrize("place", ["list", "files", "gguf"])
def test_the_tool_use_template_is_taken_if_there_are_tools(small_model_path, tmp_path, place):
    default, tool_use = "\nplain\n ", "{% macro name(tool) %}{{ tool.name }}{% endmacro %}call {{ name(tools[0]) }}\n"
    if place == "gguf":
        templates = {"tokenizer.chat_template": default, "tokenizer.chat_template.tool_use": tool_use}
        tokenizer = gguf_tokenizer(sentencepiece_metadata() | templates)
    elif place == "list":
        listed = [{"name": "default", "template": default}, {"name": "tool_use", "template": tool_use}]
        tokenizer = folder_tokenizer(folder_with(small_model_path, tmp_path, chat_template=listed))
    else:
        (tmp_path / "chat_template.jinja").write_text(default)
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text(tool_use)
        tokenizer = folder_tokenizer(folder_with(small_model_path, tmp_path))
    template = ChatTemplate(tokenizer.chat_template, {}, tokenizer.controls)
    assert [template.render([], tools) for tools in (None, [{"name": "add"}])] == ["\nplain\n ", "call add"]


@pytest.mark.parametrize(
    ("architecture", "name", "strips"),
    [("phi3", "Mini", True), ("llama", "Phi 3.5 Mini Instruct", True), ("llama", "Delphi 3", False)],
)
def test_phi_3s_control_tokens_take_the_white_space_after_them(architecture, name, strips):
    tokenizer = gguf_tokenizer(sentencepiece_metadata() | {"general.architecture": architecture, "general.name": name})
    assert (tokenizer.encode("</s>\na") == tokenizer.encode("</s>a")) == strips


@pytest.mark.parametrize("pre", ["tekken", "gpt-4o"])
def test_words_are_split_by_the_case_of_any_letter(pre):
    metadata = plain_vocabulary(257) | {"tokenizer.ggml.pre": pre}
    letters = [[spell(letter.encode()) for letter in word] for word in ("RÉPUBLIQUE", "étéÉtat", "État")]
    merges = [tuple(spell(letter.encode())) for letter in "éÉ"]
    merges += [("".join(word[:end]), word[end]) for word in letters for end in range(1, len(word))]
    metadata["tokenizer.ggml.tokens"] += ["".join(pair) for pair in merges]
    metadata["tokenizer.ggml.token_type"] += [1] * len(merges)
    tokenizer = gguf_tokenizer(metadata | {"tokenizer.ggml.merges": merges})
    assert token_pieces(tokenizer, "RÉPUBLIQUE") == ["RÉPUBLIQUE".encode()]
    assert token_pieces(tokenizer, "étéÉtat") == ["été".encode(), "État".encode()]


@pytest.mark.parametrize("left", ["a", " ", "#version"])
def test_any_piece_can_be_merged(left):
    merges = [[left[:end], left[end]] for end in range(1, len(left))] + [[left, "b"]]
    pieces = dict.fromkeys([*left, "a", "b", "<s>", *map("".join, merges)])
    spec = {
        "model": {"type": "BPE", "vocab": {piece: token for token, piece in enumerate(pieces)}, "merges": merges},
        "decoder": {"type": "Replace", "pattern": {"String": "_"}, "content": " "},
        "added_tokens": [{"id": list(pieces).index("<s>"), "content": "<s>", "special": True, **TOKEN_FLAGS}],
    }
    assert Tokenizer({"version": "1.0", **spec}, {}, None).encode(f"{left}b") == [len(pieces) - 1]
