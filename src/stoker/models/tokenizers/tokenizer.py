"""Encodes and decodes with byte-level, SentencePiece-style and WordPiece vocabularies.

To prevent control-token injection, the `tokenizers` library knows each control token only by a random marker. Text
becomes a control token only through `ControlTokens.mark`.
"""

import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

import msgspec
import tokenizers

from stoker.models.tokenizers.byte_level import BYTE_OF
from stoker.models.tokenizers.fim_markers import find_fim_markers
from stoker.models.tokenizers.windows import MIN_SHARED, WINDOW, Windows
from stoker.semaphore import SizeClassSemaphore
from stoker.system import release_freed_memory

# Some models do not flag their control tokens, so tokens of this shape count too.
_CONTROL_SHAPE = re.compile(r"<[|\uff5c].+[|\uff5c]>")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
SPACE_MARK = "\u2581"
TOKEN_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)  # an added token needs these
_LONE_CHARACTERS = "\u263a\n\0"  # these hardly ever merge with what follows
_tokenizing = SizeClassSemaphore(small=1 << 11, slots=2)  # characters


class ControlTokens:
    """Swaps the texts of control tokens for their markers, and back."""

    def __init__(self, texts: Iterable[str]) -> None:
        secret = secrets.token_hex(12)
        # Templates apply JSON, repr and HTML escaping, none of which changes a marker.
        self.markers = {text: f"[{secret}:{number}]" for number, text in enumerate(texts)}
        self._texts = list(self.markers)
        self._text_pattern = re.compile(_longest_of(sorted(self.markers)) or "(?!)")
        self._marker_pattern = re.compile(rf"\[{secret}:(\d+)\]")

    def find(self, text: str) -> list[str]:
        return self._text_pattern.findall(text)

    def mark(self, text: str) -> str:
        return self._text_pattern.sub(lambda match: self.markers[match[0]], text)

    def last_marker(self, marked: str) -> int:
        """Returns where the last marker begins, or 0 if there is none."""
        return max((match.start() for match in self._marker_pattern.finditer(marked)), default=0)

    def unmark(self, text: str) -> str:
        return self._marker_pattern.sub(lambda match: self._texts[int(match[1])], text)


class Tokenizer:
    """Built from the contents of a tokenizer.json, which it modifies and partly empties to save memory. Thread-safe."""

    def __init__(
        self,
        spec: dict[str, Any],
        named_tokens: dict[str, str],
        chat_template: str | None,
        fim_ids: Mapping[str, int] | None = None,
    ) -> None:
        self.named_tokens = named_tokens  # template variables such as bos_token and eos_token
        self.chat_template = chat_template

        added = [token for token in spec.get("added_tokens") or [] if token["content"]]
        pieces = model_pieces(spec["model"]["vocab"])
        pieces |= {token["id"]: token["content"] for token in added}
        self.fim = find_fim_markers(pieces, fim_ids or {})
        if self.fim:  # some vocabularies list these as ordinary tokens
            added = spec["added_tokens"] = _with_controls(added, {one: pieces[one] for one in self.fim.ends})
        self._added_ids = frozenset(token["id"] for token in added)
        controls = [token for token in added if token.get("special") or _CONTROL_SHAPE.fullmatch(token["content"])]
        self.control_ids = frozenset(token["id"] for token in controls)
        self.controls = ControlTokens(token["content"] for token in controls)
        self.longest_token = max(map(len, [*pieces.values(), *self.controls.markers.values()]))
        # The library renumbers added tokens from the vocabulary's size on, so only the file is right about those ids.
        self._vocab_size = len(spec["model"]["vocab"])
        self._pieces = {one: pieces[one] for one in pieces if one >= self._vocab_size or one in self._added_ids}
        del pieces  # This frees the memory before the library builds its own copy.
        self._bytes: dict[int, bytes] = {}

        decoders = list(_steps(spec.get("decoder")))
        self._byte_level = any(step["type"] == "ByteLevel" for step in decoders)
        is_word_piece = "max_input_chars_per_word" in spec["model"]  # old files do not name the model's type
        self._subword_prefix = spec["model"].get("continuing_subword_prefix") if is_word_piece else None
        spaced = any(step["type"] in ("Metaspace", "Replace") for step in decoders)
        if not (self._byte_level or spaced or self._subword_prefix):
            raise ValueError("only byte-level, SentencePiece-style and WordPiece tokenizers are supported")
        # WordPiece needs a whole word among the shared tokens, and a unigram model's choice depends on all of a word.
        self._shared_in_word: int | None = MIN_SHARED if "merges" in spec["model"] else None
        if is_word_piece:
            self._shared_in_word = 2 * spec["model"]["max_input_chars_per_word"]
        # SentencePiece writes a space before the first word, which is not part of the text.
        self.adds_space = bool(self._subword_prefix) or any(map(_strips_space, decoders))

        _rename(spec, self.controls.markers)
        self._backend = _build_backend(spec)
        # Before version 1.0, only the batch calls let other threads run, and the fast one skips offsets.
        self._backend_encode = getattr(self._backend, "encode_batch_fast", self._backend.encode_batch)
        with_special: list[int] = self._backend.encode("a", add_special_tokens=True).ids
        self.bos_ids = with_special[:1] if with_special and with_special[:1] != self.encode_marked("a")[:1] else []

    def encode(self, text: str) -> list[int]:
        """Parses control tokens, and adds no BOS."""
        return _first(self.encode_parts(text))

    def encode_marked(self, text: str) -> list[int]:
        """Only markers become control tokens."""
        return _first(self.encode_parts(text, marked=True))

    def encode_up_to(self, text: str, limit: int, name: str, *, marked: bool = False) -> list[int]:
        """Returns all the ids, or the first `limit` + 1 without tokenizing the rest."""
        return _first(self.encode_parts(text, name, marked=marked), limit + 1)

    def encode_parts(self, text: str, name: str = "prompt", *, marked: bool = False) -> Iterator[list[int]]:
        """Yields the ids a window at a time. `name` is the field to name in errors."""

        def encode(window: str) -> list[int]:
            with _tokenizing.slot(len(text)):
                return self._encode_window(window if marked else self.controls.mark(window))

        return iter([encode(text)] if len(text) <= WINDOW else Windows(text, encode, self._shared_in_word, name))

    def encode_batch(self, texts: list[str], limit: int = WINDOW, name: str = "prompt") -> list[list[int]]:
        """Like `encode_up_to` for each text. Short texts are encoded in parallel."""
        if (size := sum(map(len, texts))) > WINDOW:
            return [self.encode_up_to(text, limit, name) for text in texts]
        with _tokenizing.slot(size):
            encodings = self._backend_encode(list(map(self.controls.mark, texts)), add_special_tokens=False)
            return [one.ids[: limit + 1] for one in encodings]

    def special_ids_around(self, texts: int) -> tuple[list[list[int]], int | None]:
        """Returns the ids that the model expects before, between and after one or two texts.

        Also returns how many of the ids between them have token type 0, or None if there is no type 1.
        """
        samples = ["a", "b"][:texts]
        whole = self._backend.encode_batch([tuple(samples) if texts == 2 else samples[0]], add_special_tokens=True)[0]
        parts = []
        at = first_end = 0
        for ids in self.encode_batch(samples):
            start = next(i for i in range(at, len(whole.ids)) if whole.ids[i : i + len(ids)] == ids)
            parts.append(whole.ids[at:start])
            at = start + len(ids)
            first_end = first_end or at
        in_first_segment = whole.type_ids.index(1) - first_end if 1 in whole.type_ids else None
        return [*parts, whole.ids[at:]], in_first_segment

    def encode_continuation(self, text: str) -> list[int]:
        """Like `encode_marked`, without the space that SentencePiece writes before a text."""
        for lead in _LONE_CHARACTERS if self.adds_space else ():
            head, ids = self.encode_marked(lead), self.encode_marked(lead + text)
            if ids[: len(head)] == head:
                return ids[len(head) :]
        return self.encode_marked(text)

    def with_bos(self, ids: list[int]) -> list[int]:
        """Prepends BOS, if this tokenizer uses one and `ids` lacks it."""
        return ids if ids[:1] == self.bos_ids else self.bos_ids + ids

    def token_bytes(self, token: int) -> bytes:
        """Returns a control token's text, and no bytes for an id that only pads the vocabulary."""
        if (known := self._bytes.get(token)) is None:
            known = self._bytes[token] = self._decode_token(token)
        return known

    def all_token_bytes(self, count: int) -> list[bytes]:
        """Like `token_bytes` for the first `count` ids, without caching them."""
        return [self._decode_token(token) for token in range(count)]

    def decode(self, ids: Iterable[int]) -> str:
        data = bytearray()
        for piece in self.decode_pieces(ids):  # `join` would take 80 bytes for each piece.
            data += piece
        return data.decode(errors="replace")

    def decode_pieces(self, ids: Iterable[int]) -> Iterator[bytes]:
        """Yields each token's bytes, without the space that SentencePiece adds before a text."""
        strip = self.adds_space
        for token in ids:
            data = self.token_bytes(token)
            if strip and token not in self.control_ids:
                data = data.removeprefix(b" ")
                strip = False
            yield data

    def _encode_window(self, marked: str) -> list[int]:
        ids: list[int] = self._backend_encode([marked], add_special_tokens=False)[0].ids
        return ids

    def _decode_token(self, token: int) -> bytes:
        piece = self._pieces.get(token, "")
        if not piece and 0 <= token < self._vocab_size:
            piece = self._backend.id_to_token(token) or ""
        if token in self.control_ids or (self._byte_level and token in self._added_ids):
            return piece.encode()
        if self._byte_level:
            return bytes(map(BYTE_OF.__getitem__, piece)) if BYTE_OF.keys() >= set(piece) else piece.encode()
        if prefix := self._subword_prefix:
            return (piece.removeprefix(prefix) if piece.startswith(prefix) else f" {piece}").encode()
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace(SPACE_MARK, " ").encode()


def join_templates(named: Mapping[str, str]) -> str | None:
    """Returns one chat template, which takes the one named `tool_use` if there are tools, and otherwise `default`."""
    default, tool_use = named.get("default"), named.get("tool_use")
    if not (default and tool_use):
        return default or tool_use or None
    # Jinja drops a template's last line break, and trims the white space around a tag.
    default, tool_use = (source.removesuffix("\n") + "{{ '' }}" for source in (default, tool_use))
    return f"{{% if tools %}}\n{tool_use}{{% else %}}\n{default}{{% endif %}}"


def model_pieces(vocabulary: Any) -> dict[int, str]:
    if isinstance(vocabulary, dict):
        return {token: piece for piece, token in vocabulary.items()}
    return {token: piece for token, (piece, _score) in enumerate(vocabulary)}  # a unigram model


def _build_backend(spec: dict[str, Any]) -> Any:
    text = msgspec.json.encode(spec | {"truncation": None, "padding": None}).decode()
    # The Python objects, which can exceed 100 MB, are freed before the library builds its own copy.
    spec["model"].clear()
    release_freed_memory()
    backend: Any = tokenizers.Tokenizer.from_str(text)
    # Version 1.0 added this step. Earlier versions stay supported because transformers requires them.
    return backend.compile() if hasattr(backend, "compile") else backend


def _first(parts: Iterable[list[int]], count: int | None = None) -> list[int]:
    ids: list[int] = []
    for part in parts:
        ids += part
        if count is not None and len(ids) >= count:
            return ids[:count]
    return ids


def _longest_of(texts: list[str]) -> str:
    """Returns a pattern for the longest of some sorted texts. As a trie, it is fast however many there are."""
    if len(texts) == 1:
        return re.escape(texts[0])
    groups = groupby(filter(None, texts), lambda text: text[0])
    branches = "|".join(re.escape(first) + _longest_of([text[1:] for text in group]) for first, group in groups)
    return branches and f"(?:{branches}{'|' if '' in texts else ''})"


def _with_controls(added: list[dict[str, Any]], controls: dict[int, str]) -> list[dict[str, Any]]:
    by_id = {token["id"]: token for token in added}
    for token, text in controls.items():
        by_id[token] = by_id.get(token, {"id": token, "content": text, **TOKEN_FLAGS}) | {"special": True}
    return [by_id[token] for token in sorted(by_id)]


def _steps(decoder: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if decoder:
        yield decoder
        for inner in decoder.get("decoders", ()):
            yield from _steps(inner)


def _strips_space(step: dict[str, Any]) -> bool:
    if step["type"] == "Metaspace":
        return step.get("prepend_scheme") != "never" and step.get("add_prefix_space") is not False
    return step["type"] == "Strip" and bool(step.get("start"))


def _rename(spec: dict[str, Any], names: dict[str, str]) -> None:
    """Renames tokens, keeping their ids, and drops the merges that use or produce their old texts."""
    model = spec["model"]
    for token in spec.get("added_tokens") or []:
        if token["content"] in names:
            # A marker that failed to match, after normalizing or beside a letter, would enter the prompt as text.
            token |= {"content": names[token["content"]], "normalized": False, "single_word": False}
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    vocabulary = model["vocab"]
    if not isinstance(vocabulary, dict):
        model["vocab"] = [(names.get(piece, piece), score) for piece, score in vocabulary]
    elif renamed := names.keys() & vocabulary.keys():
        for text in renamed:
            vocabulary[names[text]] = vocabulary.pop(text)
        if "merges" in model:
            model["merges"] = _merges_without(model["merges"], renamed)


def _merges_without(merges: list[Any], texts: set[str]) -> list[Any]:
    """Returns the merges as lines if that is unambiguous, since the library parses those in far less memory."""
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in merges)
    kept = [
        merge for merge, (one, other) in zip(merges, pairs, strict=True) if texts.isdisjoint((one, other, one + other))
    ]
    lines = [merge if isinstance(merge, str) else " ".join(merge) for merge in kept]
    return lines if all(line.count(" ") == 1 and not line.startswith("#version") for line in lines) else kept
