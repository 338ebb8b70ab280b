"""llama.cpp's own tokenizer, for the rarer vocabularies. Importing this needs the llamacpp extra."""

import ctypes
import re
from pathlib import Path
from typing import Any

from stoker.errors import RequestError
from stoker.models.formats.gguf.llamacpp import api, load_model, take_error
from stoker.models.tokenizers.tokenizer import Tokenizer

# llama.cpp splits text with regular expressions that recurse for each character of a match, until the stack overflows.
_MAX_RUN = 4096
_LONG_RUN = re.compile(rf"(?<!\S)\S{{{_MAX_RUN + 1}}}|(?<!\s)\s{{{_MAX_RUN + 1}}}")


class LlamaVocabulary:
    def __init__(self, file: Path) -> None:
        if not (model := load_model(self, file, vocab_only=True)):
            raise ValueError(f"llama.cpp cannot read it: {take_error()}")
        self._handle = api.llama_model_get_vocab(model)
        if (kind := api.llama_vocab_type(self._handle)) == api.LLAMA_VOCAB_TYPE_NONE:
            raise ValueError("its tokens have no text")
        self._recurses = kind == api.LLAMA_VOCAB_TYPE_BPE
        self.size: int = api.llama_vocab_n_tokens(self._handle)

    def fields(self) -> dict[str, int]:
        """Returns the BOS and EOS settings, including llama.cpp's defaults for this kind of vocabulary."""
        return {
            "add_bos_token": api.llama_vocab_get_add_bos(self._handle),
            "bos_token_id": api.llama_vocab_bos(self._handle),
            "eos_token_id": api.llama_vocab_eos(self._handle),
        }

    def encode(self, text: str) -> list[int]:
        if self._recurses and _LONG_RUN.search(text):
            message = f"this model's tokenizer cannot take a word or a run of white space of over {_MAX_RUN} characters"
            raise RequestError(message, param="prompt")
        data = text.encode()
        capacity = len(data) + 4
        while True:
            ids = (api.llama_token * capacity)()
            if (count := api.llama_tokenize(self._handle, data, len(data), ids, capacity, False, False)) >= 0:
                return list(ids[:count])
            capacity = -count

    def token_bytes(self, token: int) -> bytes:
        size = -api.llama_token_to_piece(self._handle, token, None, 0, 0, True)
        piece = ctypes.create_string_buffer(size)
        api.llama_token_to_piece(self._handle, token, piece, size, 0, True)
        return piece.raw


class LlamaCppTokenizer(Tokenizer):
    """Encodes with llama.cpp. The tokenizer.json that it is given only lists the tokens."""

    def __init__(self, vocabulary: LlamaVocabulary, *description: Any) -> None:
        self._vocabulary = vocabulary
        self._marked: dict[str, int] = {}
        self._marker = re.compile("((?!))")
        super().__init__(*description)
        self._shared_in_word = None  # The vocabulary may be of any kind.
        self._marked = {self.controls.markers[self._pieces[token]]: token for token in self.control_ids}
        self._marker = re.compile(f"({'|'.join(map(re.escape, self._marked)) or '(?!)'})")
        self.adds_space = b"".join(map(self.token_bytes, self.encode_marked("a"))) == b" a"

    def _encode_window(self, marked: str) -> list[int]:
        ids = []
        for index, part in enumerate(self._marker.split(marked)):
            ids += [self._marked[part]] if index % 2 else self._encode_plain(part)
        return ids

    def _encode_plain(self, text: str) -> list[int]:
        """llama.cpp finds user-defined tokens in any text, but some of them are control tokens here."""
        ids = []
        for token in self._vocabulary.encode(text):
            if token in self.control_ids and len(piece := self._pieces[token]) > 1 and piece in text:
                ids += self._vocabulary.encode(piece[0]) + self._vocabulary.encode(piece[1:])
            else:
                ids.append(token)
        return ids

    def _decode_token(self, token: int) -> bytes:
        if token in self.control_ids:
            return self._pieces[token].encode()
        return self._vocabulary.token_bytes(token) if 0 <= token < self._vocabulary.size else b""
