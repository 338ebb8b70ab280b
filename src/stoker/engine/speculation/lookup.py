"""Drafting by copying what followed the same tokens before: in the request itself, or in earlier replies."""

import bisect
import itertools
from collections.abc import Iterator
from collections.abc import Sequence as Tokens
from typing import NamedTuple

from stoker.engine.scheduling.sequence import Sequence
from stoker.engine.speculation.ngrams import LONGEST_ORDER, NgramIndex, context_hashes
from stoker.wire.control import Forget

_REMEMBERED_TOKENS = 1 << 17
_MOST_TENANTS = 8
_SURE_MATCH = 16  # nothing better is looked for beyond this
_EDIT_REACH = 12  # how far an edit may go, in the source and in the copy, for the copy to be picked up again
_GRADE_STARTS = (2, 3, 4, 6, 8, 12, 16, 32)  # matches are graded by their length
_SHARED_MEMORY, _OWN_MEMORY = 400, 40  # in outcomes
_PRIOR_WEIGHT = 4


class _Match(NamedTuple):
    length: int  # how many tokens before the position equal the sequence's last ones
    position: int
    source: Tokens[int]


def _grade(length: int) -> int:
    return bisect.bisect(_GRADE_STARTS, length)


class _Record:
    """How often a match of each grade has lately foretold the next token."""

    def __init__(self, memory: int) -> None:
        self._decay = 1 - 1 / memory
        self._hits = [0.0] * (len(_GRADE_STARTS) + 1)
        self._trials = [0.0] * (len(_GRADE_STARTS) + 1)

    def add(self, grade: int, hit: bool) -> None:
        self._hits[grade] = self._hits[grade] * self._decay + hit
        self._trials[grade] = self._trials[grade] * self._decay + 1

    def chance(self, grade: int, prior: float) -> float:
        return (self._hits[grade] + _PRIOR_WEIGHT * prior) / (self._trials[grade] + _PRIOR_WEIGHT)


class _Follower:
    """Keeps the best match for the end of one sequence, at a bounded cost per token."""

    def __init__(self, tokens: list[int]) -> None:
        self.index = NgramIndex(len(tokens) + 4096)
        self.index.extend(tokens)
        self.hashes = context_hashes(tokens)
        self.record = _Record(_OWN_MEMORY)
        self.match: _Match | None = None
        self._broken: _Match | None = None  # where a long copy was last left, and how many tokens ago
        self._since_broken = 0

    def append(self, token: int) -> None:
        if match := self.match:
            length, position, source = match
            self.match = _Match(length + 1, position + 1, source) if source[position] == token else None
            if not self.match and length >= LONGEST_ORDER:
                self._broken, self._since_broken = match, 0
        self._since_broken += 1
        self.index.append(token, self.hashes)
        self.hashes = context_hashes(self.index.tokens)
        if self.match and self.match.position == len(self.match.source):
            self.match = None

    def search(self, replies: NgramIndex) -> None:
        if self.match and self.match.length >= _SURE_MATCH:
            return
        if self._broken and self._since_broken <= _EDIT_REACH:
            _, start, source = self._broken
            for position in range(max(1, start), min(start + _EDIT_REACH, len(source))):
                self._consider(source, position, bonus=2)
        for index in (self.index, replies):
            for position in index.candidates(self.hashes):
                self._consider(index.tokens, position)

    def _consider(self, source: Tokens[int], position: int, bonus: int = 0) -> None:
        tokens, length = self.index.tokens, 0
        reach = min(_SURE_MATCH, position, len(tokens))
        while length < reach and source[position - 1 - length] == tokens[-1 - length]:
            length += 1
        if length and length + bonus > (self.match.length if self.match else 0):
            self.match = _Match(length + bonus, position, source)


class _Tenant:
    """What the requests of one cache salt learn from each other."""

    def __init__(self) -> None:
        self.replies = NgramIndex(_REMEMBERED_TOKENS)
        self.record = _Record(_SHARED_MEMORY)

    def remember(self, reply: list[int]) -> None:
        if len(self.replies.tokens) + len(reply) > _REMEMBERED_TOKENS:
            recent, self.replies = self.replies.tokens[-_REMEMBERED_TOKENS // 2 :], NgramIndex(_REMEMBERED_TOKENS)
            self.replies.extend(recent)
        self.replies.extend(reply)


class LookupDrafter:
    """Every token shows whether the match would have foretold it, so chances are measured without drafting."""

    def __init__(self) -> None:
        self._tenants: dict[str, _Tenant] = {}  # by salt, least recently used first
        self._followers: dict[Sequence, _Follower] = {}

    def chances(self, sequence: Sequence) -> Iterator[float]:
        tenant = self._tenant(sequence)
        follower = self._follow(sequence, tenant)
        if follower.match:
            for length in itertools.count(follower.match.length):
                grade = _grade(length)
                yield follower.record.chance(grade, tenant.record.chance(grade, length / (length + 3)))

    def draft(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        drafts = {}
        for sequence, count in counts.items():
            follower = self._followers[sequence]
            if match := follower.match:
                found = match.source[match.position : match.position + count]
                # A match that runs into the sequence's own end is a repetition, and goes round again.
                repeats = match.source is follower.index.tokens
                drafts[sequence] = list(itertools.islice(itertools.cycle(found) if repeats else found, count))
        return drafts

    def release(self, sequence: Sequence) -> None:
        if self._followers.pop(sequence, None):
            self._tenant(sequence).remember(sequence.tokens[max(0, sequence.prompt_length - LONGEST_ORDER) :])

    def forget(self, what: Forget) -> None:
        self._tenants.pop(what.cache_salt, None)

    def _tenant(self, sequence: Sequence) -> _Tenant:
        salt = sequence.branch.salt
        tenant = self._tenants[salt] = self._tenants.pop(salt) if salt in self._tenants else _Tenant()
        if len(self._tenants) > _MOST_TENANTS:
            del self._tenants[next(iter(self._tenants))]
        return tenant

    def _follow(self, sequence: Sequence, tenant: _Tenant) -> _Follower:
        if (follower := self._followers.get(sequence)) is None:
            follower = self._followers[sequence] = _Follower(sequence.tokens)
        for token in sequence.tokens[len(follower.index.tokens) :]:
            if match := follower.match:
                for record in (tenant.record, follower.record):
                    record.add(_grade(match.length), match.source[match.position] == token)
            follower.append(token)
        follower.search(tenant.replies)
        return follower
