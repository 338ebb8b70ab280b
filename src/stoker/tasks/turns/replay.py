"""Tokenizes a conversation, reusing a session's stored ids for as long as they match the text.

A model often splits words differently from the tokenizer, and the prefix cache holds the model's ids.
"""

import hashlib

from stoker.models.tokenizers.tokenizer import Tokenizer
from stoker.sessions.records import Turn, tokens_of


class Replayer:
    def __init__(self, tokenizer: Tokenizer, path: list[Turn]) -> None:
        self._tokenizer = tokenizer
        self._path = path
        self.rendered: tuple[int, str] | None = None  # the length and digest of the prompt's text

    def encode(self, marked: str) -> list[int]:
        self.rendered = len(marked), hashlib.sha256(self._plain(marked)).hexdigest()
        depth, length = self._last_intact(marked)
        if not depth:
            return self._tokenizer.encode_marked(marked)
        tokens = tokens_of(self._path[:depth])
        prompt_tokens = self._path[depth - 1].content.prompt_tokens
        count, rest = self._match(tokens[prompt_tokens:], marked[length:])
        kept = tokens[: prompt_tokens + count]
        return kept + encode_after(self._tokenizer, kept[-1], rest)

    def _plain(self, marked: str) -> bytes:
        """Unmarks the text, because markers differ between processes (their lengths do not)."""
        return self._tokenizer.controls.unmark(marked).encode()

    def _last_intact(self, marked: str) -> tuple[int, int]:
        """Returns the depth and prompt length of the latest turn whose prompt the template has not rewritten."""
        prompts = sorted(
            (*turn.content.rendered, depth) for depth, turn in enumerate(self._path, 1) if turn.content.rendered
        )
        found = (0, 0)
        digest = hashlib.sha256()  # of the first `read` characters
        read = 0
        for length, expected, depth in prompts:
            longer = digest.copy()
            longer.update(self._plain(marked[read:length]))
            if length <= len(marked) and longer.hexdigest() == expected:
                found = max(found, (depth, length))
                digest, read = longer, length
        return found

    def _match(self, reply: list[int], marked: str) -> tuple[int, str]:
        """Returns how many reply tokens match the start of the text, and the rest of the text."""
        tokenizer = self._tokenizer
        data = marked.encode()
        ends = [0]
        for token in reply:
            piece = tokenizer.token_bytes(token)
            if token in tokenizer.control_ids:
                piece = tokenizer.controls.mark(piece.decode()).encode()
            elif tokenizer.adds_space and len(ends) == 1 and not data.startswith(piece):
                piece = piece.removeprefix(b" ")  # the reply's text dropped it too
            if not data.startswith(piece, ends[-1]):
                break
            ends.append(ends[-1] + len(piece))
        while not self._can_cut(data, ends[-1]):
            ends.pop()
        return len(ends) - 1, data[ends[-1] :].decode()

    def _can_cut(self, data: bytes, at: int) -> bool:
        """Returns False inside a character or a marker. Plain tokens can match the start of a marker."""
        if at < len(data) and data[at] & 0xC0 == 0x80:
            return False
        window = self._tokenizer.longest_token
        before = data[max(0, at - window) : at].decode(errors="ignore")
        after = data[at : at + window].decode(errors="ignore")
        return self._plain(before) + self._plain(after) == self._plain(before + after)


def encode_after(tokenizer: Tokenizer, previous: int, marked: str) -> list[int]:
    """Encodes text that follows a token. Alone, it could gain a space, or keep one that a control token strips."""
    if previous not in tokenizer.control_ids:
        return tokenizer.encode_continuation(marked)
    ids = tokenizer.encode_marked(tokenizer.controls.mark(tokenizer.token_bytes(previous).decode()) + marked)
    return ids[ids.index(previous) + 1 :]
