"""Converts the WordPiece and Unigram vocabularies of GGUF encoders, and the special tokens around a text."""

import base64
from typing import Any

import numpy as np

from stoker.models.tokenizers.tokenizer import SPACE_MARK

_CONTROL_KINDS = (2, 3)  # the token types "unknown" and "control"


def word_piece_spec(fields: dict[str, Any], kinds: list[int]) -> dict[str, Any]:
    """Restores the pieces in `fields`, since GGUF marks those that start a word instead of those that continue one."""
    defaults = {"bos_token_id": fields.get("cls_token_id", 101), "seperator_token_id": 102, "unknown_token_id": 100}
    fields |= defaults | fields
    fields |= {"eos_token_id": fields["seperator_token_id"], "add_bos_token": True, "add_eos_token": True}
    fields["add_sep_token"] = False
    fields["tokens"] = pieces = [
        piece if kind in _CONTROL_KINDS else piece[1:] if piece.startswith(SPACE_MARK) and piece[1:] else f"##{piece}"
        for piece, kind in zip(fields["tokens"], kinds, strict=True)
    ]
    lower_case = fields.get("normalizer.lowercase", True)
    case = {"lowercase": lower_case, "strip_accents": fields.get("normalizer.strip_accents", lower_case)}
    return {
        "normalizer": {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True, **case},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "unk_token": pieces[fields["unknown_token_id"]],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": False},
    }


def unigram_spec(fields: dict[str, Any]) -> dict[str, Any]:
    fields |= {"unknown_token_id": 2, "eos_token_id": 1, "add_eos_token": True, "add_sep_token": True} | fields
    normalizers: list[dict[str, Any]] = [{"type": "NFC"}] if fields.get("normalizer.nfc") else []
    if charsmap := bytes(value & 0xFF for value in fields.get("precompiled_charsmap", ())):
        if not _is_valid_charsmap(charsmap):
            raise ValueError("tokenizer.ggml.precompiled_charsmap is damaged")
        normalizers.append({"type": "Precompiled", "precompiled_charsmap": base64.b64encode(charsmap).decode()})
    if fields.get("remove_extra_whitespaces"):
        normalizers.append({"type": "Replace", "pattern": {"Regex": r"\A +| +(?= )| \z"}, "content": ""})
    scheme = "always" if fields.get("add_space_prefix") else "never"
    metaspace = {"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": scheme}
    vocabulary = list(zip(fields["tokens"], fields["scores"], strict=True))
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": metaspace,
        "model": {"type": "Unigram", "unk_id": fields["unknown_token_id"], "vocab": vocabulary},
        "decoder": metaspace,
    }


def _is_valid_charsmap(charsmap: bytes) -> bool:
    """It holds a size, a double-array trie and UTF-8 text. `tokenizers` panics if the trie points outside them."""
    size = int.from_bytes(charsmap[:4], "little")
    text = charsmap[4 + size :]
    if not size or size % 1024 or not text or text.decode(errors="ignore").encode() != text:
        return False
    units = np.frombuffer(charsmap, "<u4", size // 4, 4).astype(np.int64)
    children = np.arange(len(units)) ^ (units >> 10 << ((units & 512) >> 6))
    is_node = units < 1 << 31
    if not is_node[0] or children[is_node].max() >= len(units):
        return False
    starts = units[children[is_node & (units & 256 > 0)]] & 0x7FFFFFFF  # of the leaves' replacements
    return all(start < len(text) and text[start] & 0xC0 != 0x80 for start in set(starts.tolist()))


def special_tokens_spec(fields: dict[str, Any], *, adds_bos: bool) -> dict[str, Any]:
    """Returns the post-processor, which only embedding and reranking use."""
    adds = {"bos": adds_bos, "eos": False, "sep": fields.get("pre") == "roberta-bpe"}
    ids = {name: fields.get(f"{name}_token_id", -1) for name in ("bos", "eos")}
    ids["sep"] = fields.get("seperator_token_id", ids["eos"])
    added = [name for name in adds if fields.get(f"add_{name}_token", adds[name])]
    tokens = {name: ids[name] for name in added if 0 <= ids[name] < len(fields["tokens"])}

    def segment(token_type: int, *names: str) -> list[dict[str, Any]]:
        return [
            {"SpecialToken" if name in tokens else "Sequence": {"id": name, "type_id": token_type}}
            for name in names
            if name in (*tokens, "A", "B")
        ]

    single = segment(0, "bos", "A", "eos")
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": single + segment(int(fields.get("model") == "bert"), "sep", "B", "eos"),
        "special_tokens": {name: {"id": name, "ids": [token], "tokens": [name]} for name, token in tokens.items()},
    }
