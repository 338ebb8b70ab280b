"""Prompt lookup: drafts by copying what followed the same tokens before, in the request or in earlier replies."""

import bisect
import itertools
from array import array
from collections.abc import Sequence as Tokens
from functools import partial
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from stoker.engine.scheduling.sequence import Sequence
from stoker.engine.speculation.acceptance import AcceptanceRates
from stoker.engine.speculation.drafter import MAX_SALTS, Draft
from stoker.protocol.engine import Forget

_ORDERS = (1, 2, 4, 8)  # n-gram lengths
_MAX_ORDER = _ORDERS[-1]
_MIXER = 0x9E3779B1
_MAX_HISTORY_TOKENS = 1 << 17
_SURE_MATCH = 16  # The search ends at a match of this length.
_MAX_EDIT = 12  # A copy is picked up again after an edit of up to this many tokens.
_BUCKET_STARTS = (2, 3, 4, 6, 8, 12, 16, 32)  # Acceptance rates are kept by the length of the match.
_bucket = partial(bisect.bisect, _BUCKET_STARTS)
# An acceptance rate averages over about this many recent tokens.
_SHARED_WINDOW = 400
_OWN_WINDOW = 40
_COPYING_WINDOW = 8

_MIN_COPIED_SHARE = 0.5  # A sequence is copying while lookup predicts this share of its tokens.
_MIN_PROB = 0.005  # A draft ends once it is less likely than this to be accepted in full.


def context_hashes(tokens: Tokens[int]) -> list[int]:
    """Returns a hash for each n-gram that ends the tokens, shortest first."""
    hashes = []
    value = 0
    for order, token in enumerate(reversed(tokens[-_MAX_ORDER:]), 1):
        value = (value + token + 1) * _MIXER & 0xFFFFFFFF
        if order in _ORDERS:
            hashes.append(value)
    return hashes


class NgramIndex:
    """Maps n-grams to where they were last seen. Hashes can collide, so a hit must be checked against the tokens."""

    def __init__(self, capacity: int) -> None:
        bits = (2 * len(_ORDERS) * capacity).bit_length()
        self.tokens = array("I")
        self._shift = 32 - bits
        self._positions = np.zeros(1 << bits, np.int32)

    def append(self, token: int, hashes: list[int]) -> None:
        """`hashes` are those of the tokens so far."""
        for value in hashes:
            self._positions[value >> self._shift] = len(self.tokens)
        self.tokens.append(token)

    def extend(self, tokens: Tokens[int]) -> None:
        """Adds tokens that form no n-grams with the earlier ones."""
        start = len(self.tokens)
        self.tokens.extend(tokens)
        values = np.array(tokens, np.uint32)
        hashes = np.zeros(len(tokens), np.uint32)
        for order in range(1, min(_MAX_ORDER + 1, len(tokens))):
            hashes = (hashes[1:] + values[:-order] + 1) * np.uint32(_MIXER)
            if order in _ORDERS:
                self._positions[hashes >> self._shift] = np.arange(start + order, len(self.tokens))

    def candidates(self, hashes: list[int]) -> list[int]:
        """Returns the positions of tokens that may have followed such a context, longest n-gram first."""
        return [position for value in reversed(hashes) if (position := self._positions.item(value >> self._shift))]


class _Match(NamedTuple):
    length: int  # how many tokens before the position equal the sequence's last ones
    position: int
    source: Tokens[int]


class _NgramMatcher:
    """Keeps the best match for the end of one sequence, at a bounded cost per token."""

    def __init__(self, tokens: list[int]) -> None:
        self.index = NgramIndex(len(tokens) + 4096)
        self.index.extend(tokens)
        self.hashes = context_hashes(tokens)
        self.acceptance = AcceptanceRates(_OWN_WINDOW)
        self.match: _Match | None = None
        self._broken: _Match | None = None  # This is the last long match that failed.
        self._since_broken = 0
        self._copied_share = 0.0

    @property
    def copying(self) -> bool:
        """Whether matches have predicted most recent tokens. Then a match goes on far longer than one in prose."""
        return self._copied_share > _MIN_COPIED_SHARE

    def append(self, token: int) -> None:
        if match := self.match:
            length, position, source = match
            self.match = _Match(length + 1, position + 1, source) if source[position] == token else None
            if not self.match and length >= _MAX_ORDER:
                self._broken = match
                self._since_broken = 0
        self._copied_share += ((self.match is not None) - self._copied_share) / _COPYING_WINDOW
        self._since_broken += 1
        self.index.append(token, self.hashes)
        self.hashes = context_hashes(self.index.tokens)
        if self.match and self.match.position == len(self.match.source):
            self.match = None

    def search(self, replies: NgramIndex) -> None:
        if self.match and self.match.length >= _SURE_MATCH:
            return
        if self._broken and self._since_broken <= _MAX_EDIT:
            _, start, source = self._broken
            for position in range(max(1, start), min(start + _MAX_EDIT, len(source))):
                self._consider(source, position, bonus=2)
        for index in (self.index, replies):
            for position in index.candidates(self.hashes):
                self._consider(index.tokens, position)

    def _consider(self, source: Tokens[int], position: int, bonus: int = 0) -> None:
        tokens = self.index.tokens
        length = 0
        limit = min(_SURE_MATCH, position, len(tokens))
        while length < limit and source[position - 1 - length] == tokens[-1 - length]:
            length += 1
        if length and length + bonus > (self.match.length if self.match else 0):
            self.match = _Match(length + bonus, position, source)


class _SaltHistory:
    """The recent replies and acceptance rates that the requests of one cache salt share."""

    def __init__(self) -> None:
        self.replies = NgramIndex(_MAX_HISTORY_TOKENS)
        self.acceptance = AcceptanceRates(_SHARED_WINDOW)

    def remember(self, reply: list[int]) -> None:
        if len(self.replies.tokens) + len(reply) > _MAX_HISTORY_TOKENS:
            recent = self.replies.tokens[-_MAX_HISTORY_TOKENS // 2 :]
            self.replies = NgramIndex(_MAX_HISTORY_TOKENS)
            self.replies.extend(recent)
        self.replies.extend(reply)


class LookupDrafter:
    """Each new token shows whether the match predicted it, so acceptance rates are measured even without drafting."""

    def __init__(self) -> None:
        self._histories = LRUCache[str, _SaltHistory](MAX_SALTS)
        self._matchers: dict[Sequence, _NgramMatcher] = {}

    def start(self, sequence: Sequence, limit: int) -> Draft:
        history = self._history(sequence)
        matcher = self._update_matcher(sequence, history)
        draft = Draft()
        if match := matcher.match:
            found = match.source[match.position : match.position + limit]
            # A match that runs into the sequence's own end is a repetition, so the draft cycles through it.
            tokens = itertools.cycle(found) if match.source is matcher.index.tokens else found
            all_accepted = 1.0
            for length, token in enumerate(itertools.islice(tokens, limit), match.length):
                bucket = _bucket(length)
                shared = history.acceptance.prob((bucket, matcher.copying), length / (length + 3))
                prob = matcher.acceptance.prob(bucket, shared)
                draft.tokens.append(token)
                draft.probs.append(prob)
                if (all_accepted := all_accepted * prob) < _MIN_PROB:
                    break
        return draft

    def extend(self, drafts: dict[Sequence, Draft]) -> None:
        """Its drafts are complete from the start."""

    def release(self, sequence: Sequence) -> None:
        if self._matchers.pop(sequence, None):
            self._history(sequence).remember(sequence.tokens[max(0, sequence.prompt_length - _MAX_ORDER) :])

    def forget(self, what: Forget) -> None:
        self._histories.pop(what.cache_salt, None)

    def _history(self, sequence: Sequence) -> _SaltHistory:
        salt = sequence.request.prefix_salt
        if salt not in self._histories:
            self._histories[salt] = _SaltHistory()
        return self._histories[salt]

    def _update_matcher(self, sequence: Sequence, history: _SaltHistory) -> _NgramMatcher:
        if (matcher := self._matchers.get(sequence)) is None:
            matcher = self._matchers[sequence] = _NgramMatcher(sequence.tokens)
        copying = matcher.copying
        for token in sequence.tokens[len(matcher.index.tokens) :]:
            if match := matcher.match:
                bucket, accepted = _bucket(match.length), match.source[match.position] == token
                history.acceptance.add((bucket, copying), accepted)
                matcher.acceptance.add(bucket, accepted)
            matcher.append(token)
        matcher.search(history.replies)
        return matcher
