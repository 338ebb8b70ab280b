"""Ends a code suggestion at a line that is indented too little, or that starts after a time limit."""

import time
from collections import defaultdict
from typing import TYPE_CHECKING

from msgspec import Struct, field
from msgspec.structs import replace

from stoker.generation.frames import Delta, Frame
from stoker.text.utf8 import Utf8Stream

if TYPE_CHECKING:
    from stoker.models.tokenizers.tokenizer import Tokenizer


class LineLimits(Struct, frozen=True):
    min_indent: int = 0  # spaces and tabs that each line after the first must open with
    seconds: float | None = None  # from the first token; the next line break after that ends the choice


class _LineState(Struct):
    text: Utf8Stream = field(default_factory=Utf8Stream)
    indent: int | None = None  # None once the line has more than indentation
    held_bytes: int = 0  # how far the text lags the tokens
    finished: bool = False


class LineLimiter:
    """A frame transform that ends choices as `length`. Closing the completion after its last frame stops the engine."""

    def __init__(self, limits: LineLimits, tokenizer: "Tokenizer", choices: int) -> None:
        self._limits = limits
        self._tokenizer = tokenizer
        self._states: defaultdict[int, _LineState] = defaultdict(_LineState)
        self._running = choices
        self._first_token_at: float | None = None
        self._tokens = 0
        self.timed_out = False

    def __call__(self, frame: Frame) -> Frame:
        if self._limits == LineLimits():
            return frame
        late = False
        if frame.choices and self._limits.seconds is not None:
            self._first_token_at = self._first_token_at or time.monotonic()
            late = time.monotonic() - self._first_token_at >= self._limits.seconds
        deltas = [self._limit(delta, late) for delta in frame.choices if not self._states[delta.index].finished]
        self._tokens += sum(len(delta.token_ids) for delta in deltas)
        self._running -= sum(delta.finish_reason is not None for delta in deltas)
        usage = replace(frame.usage, completion_tokens=self._tokens)
        return replace(frame, choices=deltas, usage=usage, last=not self._running)

    def _limit(self, delta: Delta, late: bool) -> Delta:
        state = self._states[delta.index]
        cut = self._find_cut(state, delta.data, late)
        state.finished = cut is not None or delta.finish_reason is not None
        if cut is None:
            state.text.feed(delta.data)
            state.held_bytes += sum(map(self._size, delta.token_ids)) - len(delta.data)
            return delta

        # Count tokens up to the one that broke the limit.
        kept = 0
        size = state.held_bytes
        while kept < len(delta.token_ids) and size <= cut:
            size += self._size(delta.token_ids[kept])
            kept += 1
        data = delta.data[:cut]
        return Delta(
            index=delta.index,
            token_ids=delta.token_ids[:kept],
            data=data,
            text=state.text.feed(data, final=True),
            logprobs=delta.logprobs[:kept],
            finish_reason="length",
        )

    def _find_cut(self, state: _LineState, data: bytes, late: bool) -> int | None:
        """Returns the position of the byte that ends the choice."""
        for position, byte in enumerate(data):
            if state.indent is not None:
                if byte in b" \t":
                    state.indent += 1
                    continue
                if state.indent < self._limits.min_indent:
                    return position
            if late and byte == ord("\n"):
                self.timed_out = True
                return position
            state.indent = 0 if byte == ord("\n") else None
        return None

    def _size(self, token: int) -> int:
        return 0 if token in self._tokenizer.control_ids else len(self._tokenizer.token_bytes(token))
