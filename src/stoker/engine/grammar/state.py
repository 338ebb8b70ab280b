"""Tracks a sequence's grammar, thinking budget and stop strings, token by token."""

import codecs
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from stoker.errors import RequestError
from stoker.protocol.compilation import MAX_REASON_LENGTH
from stoker.protocol.request import Grammar, ReasoningMarkers
from stoker.runtimes.sampling import Bitmask

if TYPE_CHECKING:  # Most engines never need llguidance.
    from llguidance import LLMatcher

    from stoker.engine.vocabulary import Vocabulary

_SLOW_SECONDS = 0.02  # of CPU time for one token


class ReasoningBudget:
    """Unless the prompt opened the reasoning, the reply must begin with the opening marker. A later one is text."""

    def __init__(self, tokens: int, markers: ReasoningMarkers) -> None:
        self._left = tokens
        self._opening = b"" if markers.opened else markers.open.encode().strip()  # the part that is still expected
        self._started = markers.opened
        self._close = markers.close.encode().strip()
        self._closing = list(markers.closing_ids)
        self._tail = b""
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    @property
    def forced(self) -> list[int]:
        """The tokens that must come next. There are none in the middle of a UTF-8 character."""
        return self._closing if self._left <= 0 and not self._opening and not self._characters.getstate()[0] else []

    def accept(self, token: int, data: bytes) -> None:
        if self._opening:
            data = data if self._started else data.lstrip()
            self._started |= bool(data)
            if not self._opening.startswith(data[: len(self._opening)]):
                self.drop()
            self._opening = self._opening[len(data) :]
        elif self.forced[:1] == [token]:
            del self._closing[0]
        elif self._closing:
            self._left -= 1
            self._characters.decode(data)
            self._tail = self._tail[-len(self._close) :] + data
            if self._close in self._tail:
                self.drop()

    def drop(self) -> None:
        self._opening = b""
        self._closing = []


class GrammarError(Exception):
    """The matcher has failed, usually because the grammar is too complex."""


def grammar_refusal(grammar: Grammar | None, error: Exception) -> RequestError:
    reason = " ".join(str(error).split())[:MAX_REASON_LENGTH]
    field = grammar.kind if grammar else None
    return RequestError(f"The grammar cannot be enforced: {reason}", param=field, code="invalid_grammar")


class GrammarThread:
    """Does the work of one request's grammar, so that a slow grammar delays only its own request.

    The choices need no more than one thread, since copies of a matcher share a lexer, and take turns at it.
    """

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "stoker-grammar")
        self._last: Future[None] | None = None
        self.slow = False  # True once a mask has taken more than `_SLOW_SECONDS`.

    def submit(self, job: Callable[[], None]) -> Future[None]:
        self._last = self._executor.submit(job)
        return self._last

    @property
    def usable_inline(self) -> bool:
        """True if the engine's own thread can use a matcher now without a long wait."""
        return not self.slow and (self._last is None or self._last.done())


class GrammarState:
    """The state depends only on the output tokens, so drafting and resuming cannot change it."""

    def __init__(
        self,
        vocabulary: "Vocabulary",
        thread: GrammarThread,
        start: "CompiledGrammar | None",
        budget: ReasoningBudget | None,
    ) -> None:
        self._vocabulary = vocabulary
        self._thread = thread
        self._start = start
        self._matcher = start.matcher if start else None
        self._budget = budget
        self._advancing: Future[None] | None = None
        self._abandoned = False
        self.error: GrammarError | None = None
        self.complete = False  # The grammar is satisfied, and allows no further token.
        self.allowed: Bitmask | None = None  # for the next token, or None if every token is allowed

    def replay(self, tokens: list[int]) -> None:
        """Takes the output so far, and computes the first mask. Call this once, on the grammar's thread."""
        for token in tokens:
            self._closing()  # This call can drop the budget, as it did when the token was first generated.
            self._accept(token)
        self._update_mask()

    def advance(self, token: int, *, last: bool = False, alone: bool = False) -> None:
        """Starts to take the token and, unless it is the last, to compute the next mask. Call `wait` next.

        A sequence that is `alone` in the engine can delay no other, so it saves the switch of threads.
        """

        def job() -> None:
            if self._abandoned:
                return
            started = time.thread_time()
            try:
                self._accept(token)
                if not self.complete and not last:
                    self._update_mask()
            except GrammarError as error:
                self.error = error.with_traceback(None)
            self._thread.slow |= time.thread_time() - started > _SLOW_SECONDS

        if self._matcher and not (alone and self._thread.usable_inline):
            self._advancing = self._thread.submit(job)
        else:
            job()

    def wait(self, deadline: float | None = None) -> bool:
        """Returns whether `advance` has finished by this `time.monotonic`."""
        try:
            if self._advancing:
                self._advancing.result(None if deadline is None else deadline - time.monotonic())
        except TimeoutError:
            return False
        return True

    def abandon(self) -> None:
        """Drops work that has not started."""
        self._abandoned = True

    def forced(self) -> list[int]:
        """Returns the next tokens for which there is no choice, if they can be found quickly."""
        if self._matcher and not self._thread.usable_inline:
            return []
        return self._closing() or (self._matcher.compute_ff_tokens() if self._matcher else [])

    def valid_prefix(self, draft: list[int]) -> list[int]:
        """Returns the part of the draft that the grammar allows, if that can be found quickly."""
        return [] if self._matcher and not self._thread.usable_inline else self._valid_prefix(draft)

    def _valid_prefix(self, tokens: list[int]) -> list[int]:
        return tokens[: self._matcher.validate_tokens(tokens)] if self._matcher and tokens else tokens

    def _accept(self, token: int) -> None:
        if self._budget:
            self._budget.accept(token, self._vocabulary.tokens[token])
        if self._start:
            self._matcher = self._start.matcher.deep_copy()
            self._start = None
        if self._matcher:
            self._matcher.consume_token(token)
            _check(self._matcher)
            self.complete = self._matcher.is_stopped()

    def _update_mask(self) -> None:
        if closing := self._closing():
            self.allowed = self._vocabulary.only(closing[0])
        elif self._start:
            self.allowed = self._start.allowed
        else:
            self.allowed = compute_mask(self._matcher, self._vocabulary.size) if self._matcher else None

    def _closing(self) -> list[int]:
        closing = list(self._budget.forced) if self._budget else []
        if self._budget and self._valid_prefix(closing) != closing:
            self._budget.drop()  # According to the grammar, the reasoning has already ended.
            return []
        return closing


class CompiledGrammar(NamedTuple):
    """A compiled grammar before its first token. Each choice copies the matcher when it takes that token."""

    matcher: "LLMatcher"
    allowed: Bitmask


def compute_mask(matcher: "LLMatcher", size: int) -> Bitmask:
    """The mask may have bits beyond the model's `size` tokens, which mean nothing."""
    mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
    _check(matcher)
    if not (mask[: size // 8].any() or mask[size // 8] % (1 << size % 8)):
        raise GrammarError("no token of this model can continue it")
    return mask


def _check(matcher: "LLMatcher") -> None:
    if matcher.is_error():
        raise GrammarError(matcher.get_error())
