"""Tiny checkpoints whose tokenizers have each style's fill-in-the-middle markers, and a token for every byte."""

import json

from stoker.models.tokenizers.byte_level import BYTE_OF
from tests.checkpoints import write_tiny

DEEPSEEK = [f"<\uff5c{name}\uff5c>" for name in ("fim▁begin", "fim▁hole", "fim▁end", "begin▁of▁sentence")]
MARKERS = {
    "qwen": [f"<|{name}|>" for name in ("fim_prefix", "fim_suffix", "fim_middle", "repo_name", "file_sep", "fim_pad")],
    "starcoder": ["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<repo_name>", "<file_sep>"],
    "deepseek": DEEPSEEK,
    "codellama": ["▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"],
    "codestral": ["[PREFIX]", "[SUFFIX]", "[MIDDLE]"],
    "unknown": ["<left>", "<right>", "<gap>"],
}


def write_fim_model(folder, style):
    """Writes tokenizer.json directly, since the API of `tokenizers` for building one differs between versions."""
    markers = MARKERS[style]
    spec = _sentencepiece(markers) if style in ("codellama", "codestral") else _byte_level(markers)
    vocabulary = spec["model"]["vocab"]
    # As in the real files: Qwen's and DeepSeek's are not flagged as special, and CodeLlama's are ordinary pieces.
    special = dict.fromkeys(["<unk>", "<s>", "</s>"], True)
    special |= dict.fromkeys(markers if style != "codellama" else (), style not in ("qwen", "deepseek"))
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    spec["added_tokens"] = [
        {"id": vocabulary[text], "content": text, "special": flag, **flags} for text, flag in special.items()
    ]
    if bos := {"codellama": "<s>", "codestral": "<s>", "deepseek": DEEPSEEK[3]}.get(style):
        single = [{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        spec["post_processor"] = {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {bos: {"id": bos, "ids": [vocabulary[bos]], "tokens": [bos]}},
        }
    write_tiny(folder, vocab_size=len(vocabulary))
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", **spec}))
    return folder


def ids_of(folder, *parts):
    """Returns one id for a part that is in the vocabulary, and one for each character of any other part."""
    spec = json.loads((folder / "tokenizer.json").read_bytes())
    vocabulary = spec["model"]["vocab"] | {token["content"]: token["id"] for token in spec["added_tokens"]}
    spelled = {"\n": "Ċ", " ": "Ġ"} if "Ġ" in vocabulary else {" ": "▁"}
    pieces = (piece for part in parts for piece in ([part] if part in vocabulary else part))
    return [vocabulary[spelled.get(piece, piece)] for piece in pieces]


def _numbered(pieces):
    return {piece: token for token, piece in enumerate(["<unk>", "<s>", "</s>", *pieces])}


def _byte_level(markers):
    vocabulary = _numbered([*sorted(BYTE_OF), "~~", *markers])
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    model = {"type": "BPE", "vocab": vocabulary, "merges": [["~", "~"]]}  # GGUF needs at least one merge.
    return {"model": model, "pre_tokenizer": step, "decoder": step}


def _sentencepiece(markers):
    def replace(old, new):
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "\n", *map(chr, range(33, 127)), *markers]
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    return {
        "model": {"type": "BPE", "vocab": _numbered(pieces), "merges": [], "unk_token": "<unk>", "byte_fallback": True},
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace(" ", "▁")]},
        "decoder": {
            "type": "Sequence",
            "decoders": [replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}, strip],
        },
    }
