"""Converts a GGUF file's vocabulary to a tokenizer.json that splits text as llama.cpp does."""

import re
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from stoker.models.formats.gguf.checkpoint import gguf_parts
from stoker.models.tokenizers.byte_level import byte_level_spec
from stoker.models.tokenizers.gguf_encoders import special_tokens_spec, unigram_spec, word_piece_spec
from stoker.models.tokenizers.tokenizer import SPACE_MARK, TOKEN_FLAGS, Tokenizer, join_templates

NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # token types
# The first three keys are those of older files.
_FIM_ROLES = {
    "prefix": "prefix", "suffix": "suffix", "middle": "middle",
    "fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle",
    "fim_rep": "repository", "fim_sep": "file", "fim_pad": "pad",
}  # fmt: skip


class _UnsupportedError(Exception):
    pass


class _PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    ignore_merges: bool = False  # a word that is in the vocabulary skips the merges
    adds_bos: bool = False  # unless the file says otherwise


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
# These are the models' own classes. llama.cpp knows only the case of ASCII letters, and so splits some words otherwise.
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES
# DeepSeek V2 lists its letters: most of those that have a case.
_CASED_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376"
    "\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f"
    "\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77"
    "\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d"
    "\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4"
    "\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    "\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d"
    "\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a"
    "\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_PUNCTUATION = "!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002"
_CJK = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_PHRASE = r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]?"


def _words(digits: str, marks: str = "") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[\p{{L}}{marks}]+|{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# Keyed by `tokenizer.ggml.pre`.
PRE_TOKENIZERS = {
    name: pre
    for names, pre in {
        "default": _PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]")),
        "falcon": _PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9][0-9][0-9]")),
        "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4": _PreTokenizer((_GPT2,)),
        "roberta-bpe modern-bert": _PreTokenizer((_GPT2,)),
        "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": _PreTokenizer((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2 midm-2.0": _PreTokenizer(
            (_words(r"\p{N}{1,3}"),), ignore_merges=True, adds_bos=True
        ),
        "dbrx smaug-bpe chatglm-bpe": _PreTokenizer((_words(r"\p{N}{1,3}"),)),
        "glm4 glm5": _PreTokenizer((_words(r"\p{N}{1,3}"),), ignore_merges=True),
        "qwen2 deepseek-r1-qwen stablelm2 hunyuan solar-open megrez kormo grok-2": _PreTokenizer((_words(r"\p{N}"),)),
        "qwen35": _PreTokenizer((_words(r"\p{N}", marks=r"\p{M}"),)),
        "tekken pixtral": _PreTokenizer((_cased_words(r"\p{N}"),), ignore_merges=True, adds_bos=True),
        "gpt-4o llama4 minimax-m2 kanana2": _PreTokenizer((_cased_words(r"\p{N}{1,3}", f"{_CONTRACTION}?"),)),
        "exaone-moe": _PreTokenizer((f"{_CONTRACTION}|{_LEAD}{_PHRASE}|{_SPACES}",)),
        "deepseek-llm": _PreTokenizer(
            (r"[\r\n]", rf"\s?[{_CASED_LETTERS}]+", rf"\s?[{_PUNCTUATION}]+", r"\s+$", _CJK, r"\p{N}+")
        ),
        "deepseek-v3 hunyuan-dense joyai-llm": _PreTokenizer(
            (r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK)
        ),
    }.items()
    for name in names.split()
}


def gguf_tokenizer(metadata: dict[str, Any], file: Path | None = None) -> Tokenizer:
    """If conversion fails, falls back to llama.cpp, which needs its extra and `file`."""
    fields = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    pieces: list[str] = fields["tokens"]
    kinds: list[int] = fields.get("token_type") or [NORMAL] * len(pieces)
    model = fields.get("model")
    make: Callable[..., Tokenizer] = Tokenizer
    try:
        spec, adds_bos = _convert(fields, kinds)
    except _UnsupportedError as error:
        if not file or not find_spec("llama_cpp"):
            raise ValueError(f"{error} without the llamacpp extra") from None
        from stoker.models.tokenizers.llamacpp import LlamaCppTokenizer, LlamaVocabulary

        try:
            vocabulary = LlamaVocabulary(gguf_parts(file, metadata)[0])
        except ValueError as failure:
            raise ValueError(f"{error}, and {failure}") from None
        fields |= vocabulary.fields()
        spec, adds_bos = _metaspace_bpe(fields, [], prefix=False), False
        make = partial(LlamaCppTokenizer, vocabulary)

    pieces = fields["tokens"]  # WordPiece spells them differently.
    spec["model"] = {"type": "BPE", "vocab": {piece: token for token, piece in enumerate(pieces)}} | spec["model"]
    spec["post_processor"] = special_tokens_spec(fields, adds_bos=adds_bos)
    # The converter calls some of Gemma 4's control tokens user-defined, only so that llama.cpp prints them.
    spec["added_tokens"] = [
        {"id": token, "content": piece, "special": kind != _USER_DEFINED or model == "gemma4", **TOKEN_FLAGS}
        for token, (piece, kind) in enumerate(zip(pieces, kinds, strict=True))
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) and piece
    ]
    # Phi-3's special tokens strip the white space after them. GGUF has no key for that. Phi-4 has the same
    # architecture with another tokenizer model, and a Phi-3 that was converted to Llama has only its name.
    is_phi3 = (metadata.get("general.architecture"), model) == ("phi3", "llama")
    if is_phi3 or re.search(r"\bphi[-_ ]?3", str(metadata.get("general.name")), re.IGNORECASE):
        for added in spec["added_tokens"]:
            added["rstrip"] = added["content"] not in ("<unk>", "<s>", "<|endoftext|>")
    names = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
    ids = {name: fields.get(f"{key}_token_id", -1) for key, name in names.items()}
    named_tokens = {name: pieces[token] for name, token in ids.items() if 0 <= token < len(pieces)}
    fim_ids = {role: fields[f"{key}_token_id"] for key, role in _FIM_ROLES.items() if f"{key}_token_id" in fields}
    key = "tokenizer.chat_template"
    template = join_templates({"default": metadata.get(key, ""), "tool_use": metadata.get(f"{key}.tool_use", "")})
    tokenizer = make({"version": "1.0", **spec}, named_tokens, template, fim_ids)
    if "bos_token" in named_tokens and fields.get("add_bos_token", adds_bos):
        tokenizer.bos_ids = [ids["bos_token"]]
    return tokenizer


def _convert(fields: dict[str, Any], kinds: list[int]) -> tuple[dict[str, Any], bool]:
    """Returns the tokenizer.json, and the default for add_bos_token. Adds llama.cpp's other defaults to `fields`."""
    model = fields.get("model")
    if model == "bert":
        return word_piece_spec(fields, kinds), True
    for key in ("normalizer.lowercase", "normalizer.strip_accents"):
        if fields.get(key):
            raise _UnsupportedError(f"tokenizer.ggml.{key} is not supported")
    if model == "t5":
        return unigram_spec(fields), False
    if model != "llama" and fields.get("metaspace.prepend_scheme", "never") != "never":
        raise _UnsupportedError("tokenizer.ggml.metaspace.prepend_scheme is not supported")
    if model == "gpt2":
        return _byte_level(fields)
    if model == "llama":
        fields |= {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | fields
        return _sentencepiece(fields, kinds), True
    if model == "gemma4":
        fields["add_bos_token"] = True  # early files say false, but the model needs it
        return _metaspace_bpe(fields, list(fields["merges"]), prefix=False), True
    raise _UnsupportedError(f"the tokenizer model {model!r} is not supported")


def _byte_level(fields: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    name = fields.get("pre") or "default"
    if (pre := PRE_TOKENIZERS.get(name)) is None:
        raise _UnsupportedError(f"the pre-tokenizer {name!r} is not supported")
    return byte_level_spec(pre.patterns, list(fields["merges"]), ignore_merges=pre.ignore_merges), pre.adds_bos


def _sentencepiece(fields: dict[str, Any], kinds: list[int]) -> dict[str, Any]:
    """SentencePiece merges the adjacent pair with the best score, which is BPE with merges sorted by score."""
    pieces: list[str] = fields["tokens"]
    scores: list[float] = fields.get("scores") or [0.0] * len(pieces)
    normal = {piece: score for piece, score, kind in zip(pieces, scores, kinds, strict=True) if kind == NORMAL}
    merges = [
        (piece[:cut], piece[cut:])
        # Runs of spaces share one score. SentencePiece merges the leftmost pair, so longer runs must come first.
        for piece in sorted(normal, key=lambda piece: (-normal[piece], -len(piece)))
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in normal and piece[cut:] in normal
    ]
    return _metaspace_bpe(fields, merges, prefix=fields.get("add_space_prefix", True))


def _metaspace_bpe(fields: dict[str, Any], merges: list[Any], *, prefix: bool) -> dict[str, Any]:
    """Returns BPE over characters, with `SPACE_MARK` for spaces and with byte fallback."""
    pieces: list[str] = fields["tokens"]
    unknown = fields.get("unknown_token_id")
    normalizers: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}]
    decoders: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "}]
    if prefix:
        normalizers.insert(0, {"type": "Prepend", "prepend": SPACE_MARK})
        decoders += [{"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": {
            "merges": merges,
            "byte_fallback": "<0x00>" in pieces,
            "unk_token": None if unknown is None else pieces[unknown],
        },
        "decoder": {"type": "Sequence", "decoders": decoders},
    }
