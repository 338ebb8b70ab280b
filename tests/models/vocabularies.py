"""A small SentencePiece vocabulary, as a GGUF file would hold it."""

PIECES = ["▁", "h", "i", "o", "w", "l", "<", "s", ">", "▁h", "▁hi", "wl", "ow", "▁o", "▁owl", "<s"]


def sentencepiece_metadata(**overrides):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *PIECES]
    fields = {
        "model": "llama",
        "tokens": tokens,
        "token_type": [2, 3, 3] + [6] * 256 + [1] * len(PIECES),
        "scores": [-float(rank) for rank in range(len(tokens))],
    }
    return {f"tokenizer.ggml.{key}": value for key, value in (fields | overrides).items()}
