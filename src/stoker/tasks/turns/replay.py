"""A conversation's text as token ids, reusing the ids that a session stored wherever the text still begins with them.

A model often splits its words otherwise than the tokenizer would, and only its own ids are in the cache.
"""

import hashlib

from stoker.models.tokenizers.tokenizer import Tokenizer
from stoker.sessions.records import Turn, tokens_of


class Replayer:
    def __init__(self, tokenizer: Tokenizer, path: list[Turn]) -> None:
        self._tokenizer = tokenizer
        self._path = path
        self.rendered: tuple[int, str] | None = None  # what the next turn will know this prompt by

    def encode(self, marked: str) -> list[int]:
        self.rendered = len(marked), hashlib.sha256(self._plain(marked)).hexdigest()
        depth, length = self._last_intact(marked)
        if not depth:
            return self._tokenizer.encode_marked(marked)
        tokens, prompt_tokens = tokens_of(self._path[:depth]), self._path[depth - 1].content.prompt_tokens
        count, rest = self._match(tokens[prompt_tokens:], marked[length:])
        kept = tokens[: prompt_tokens + count]
        return kept + encode_after(self._tokenizer, kept[-1], rest)

    def _plain(self, marked: str) -> bytes:
        """Markers are secret and differ between processes, though their lengths do not."""
        return self._tokenizer.controls.unmark(marked).encode()

    def _last_intact(self, marked: str) -> tuple[int, int]:
        """The depth of the latest turn whose prompt the template has not rewritten, and that prompt's length."""
        prompts = sorted(
            (*turn.content.rendered, depth) for depth, turn in enumerate(self._path, 1) if turn.content.rendered
        )
        found, digest, read = (0, 0), hashlib.sha256(), 0
        for length, expected, depth in prompts:
            longer = digest.copy()
            longer.update(self._plain(marked[read:length]))
            if length <= len(marked) and longer.hexdigest() == expected:
                found, digest, read = max(found, (depth, length)), longer, length
        return found

    def _match(self, reply: list[int], marked: str) -> tuple[int, str]:
        """How many of the reply's tokens spell the start of this text, and the text that follows them."""
        tokenizer, data, ends = self._tokenizer, marked.encode(), [0]
        for token in reply:
            piece = tokenizer.token_bytes(token)
            if token in tokenizer.control_ids:
                piece = tokenizer.controls.mark(piece.decode()).encode()
            elif tokenizer.adds_space and len(ends) == 1 and not data.startswith(piece):
                piece = piece.removeprefix(b" ")  # as the reply's reader saw it
            if not data.startswith(piece, ends[-1]):
                break
            ends.append(ends[-1] + len(piece))
        while not self._can_cut(data, ends[-1]):
            ends.pop()
        return len(ends) - 1, data[ends[-1] :].decode()

    def _can_cut(self, data: bytes, at: int) -> bool:
        """Not inside a character, nor inside a marker, whose first characters plain tokens can spell."""
        if at < len(data) and data[at] & 0xC0 == 0x80:
            return False
        reach = self._tokenizer.longest_token
        before, after = (
            part.decode(errors="ignore") for part in (data[max(0, at - reach) : at], data[at : at + reach])
        )
        return self._plain(before) + self._plain(after) == self._plain(before + after)


def encode_after(tokenizer: Tokenizer, previous: int, marked: str) -> list[int]:
    """Text that follows a token. On its own it could gain a space, or keep one that a control token swallows."""
    if previous not in tokenizer.control_ids:
        return tokenizer.encode_continuation(marked)
    ids = tokenizer.encode_marked(tokenizer.controls.mark(tokenizer.token_bytes(previous).decode()) + marked)
    return ids[ids.index(previous) + 1 :]
