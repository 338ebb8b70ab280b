"""Deciding what each step computes.

There are no phases. Each sequence has tokens known and tokens computed, and a step spends one budget closing the gaps.
The scheduler holds no tensors, only the runtime's opaque states.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

from stoker.engine.disk_cache import DiskCache
from stoker.engine.inlays import span_end
from stoker.engine.pacer import Pacer, Run
from stoker.engine.prefix_cache import PrefixCache
from stoker.engine.residency import Residency
from stoker.engine.sequence import Sequence
from stoker.runtimes.base import Runtime, Span

# Scoring a prompt or a draft needs a row of logits per token; this bounds their memory.
_LOGITS_BYTES = 24 << 20


class Work(NamedTuple):
    sequence: Sequence
    span: Span

    @property
    def run(self) -> Run:
        return self.sequence.computed, len(self.span.tokens)


class Scheduler(Residency):
    def __init__(
        self,
        runtime: Runtime,
        *,
        max_running: int = 32,
        step_tokens: int = 256,
        step_seconds: float | None = None,
        disk: DiskCache | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        super().__init__(runtime, PrefixCache(runtime, disk), min(max_running, runtime.capabilities.most_sequences))
        self.step_tokens = min(step_tokens, runtime.capabilities.longest_span)
        self._pacer = Pacer(step_seconds) if step_seconds else None
        self._clock = clock
        self._planned_at = 0.0
        self._passed_over: list[Sequence] = []
        self._short_first = False
        self._logit_rows = max(1, _LOGITS_BYTES // (4 * runtime.capabilities.vocab_size))

    def add(self, sequence: Sequence) -> None:
        sequence.expected_hit = self.cache.reach(sequence.branch, sequence.tokens, sequence.first_wanted)
        self.waiting.append(sequence)

    def plan(self) -> list[Work]:
        now = self._clock()
        for sequence in self._passed_over:
            sequence.waited += now - self._planned_at
        self.make_room()
        # Streams go first, so a long prompt slows them but never stops them.
        streams = [sequence for sequence in self.running if sequence.gap == 1]
        others = [sequence for sequence in self.running if sequence.gap > 1] + self.waiting
        plan = [Work(sequence, self._next_span(sequence, 1, 1)) for sequence in streams[: self.step_tokens]]
        served = self._plan_prefill(plan, others) if others else set()
        self._passed_over, self._planned_at = [sequence for sequence in others if sequence not in served], now
        return plan

    def observe(self, plan: list[Work], seconds: float) -> None:
        """The plan's step took so long. Its sequences have not advanced yet."""
        if self._pacer:
            self._pacer.observe([work.run for work in plan], seconds)

    def room_for_drafts(self, plan: list[Work]) -> int:
        """Drafts use arithmetic that would otherwise idle, so there are none beside a prefill."""
        streaming = all(work.sequence.gap == 1 for work in plan)
        return min(self.step_tokens, self._logit_rows) - len(plan) if streaming else 0

    def with_draft(self, work: Work, draft: list[int]) -> Work:
        """A draft may evict from the cache, but never preempts."""
        (sequence, span), draft = work, draft[: self.runtime.capabilities.longest_draft]
        if not draft or not self.cache.reserve(span.state, len(sequence.tokens) + len(draft)):
            return work
        tokens = span.tokens + draft
        return Work(
            sequence, span._replace(tokens=tokens, logit_rows=span.logit_rows + len(draft), tentative=len(draft))
        )

    def advance(self, sequence: Sequence, count: int, rejected: int) -> None:
        """The runtime has computed `count` more tokens, of which the last were a `rejected` draft."""
        sequence.computed += count - rejected
        sequence.furthest = max(sequence.furthest, sequence.computed)
        if rejected:
            self.runtime.truncate(sequence.state, sequence.computed)
        self.cache.publish(sequence.branch, sequence.tokens, sequence.state, sequence.computed)

    def _plan_prefill(self, plan: list[Work], candidates: list[Sequence]) -> set[Sequence]:
        """Add to the plan from the best rank that can make progress, and say who does."""
        # Within a rank, every other step lets short prompts overtake. So they are quick, and long ones never starve.
        short_first, self._short_first = self._short_first, not self._short_first
        candidates.sort(key=lambda s: (s.rank, short_first and s.gap > self.step_tokens, s.number))
        served: set[Sequence] = set()
        claimed: set[bytes] = set()
        admitting, rank, prefilled = True, None, 0
        for sequence in candidates:
            budget = self.step_tokens - sum(len(work.span.tokens) for work in plan)
            if self._pacer:
                position, alone = len(sequence.tokens) - sequence.gap, len(self.running) + len(self.waiting) == 1
                budget = min(budget, self._pacer.tokens(position, [work.run for work in plan], prefilled, alone=alone))
            if budget <= 0 or rank not in (None, sequence.rank):
                break
            if sequence.state is None:
                admitting = admitting and self.admit(sequence)
                plan[:] = [work for work in plan if work.sequence.state is not None]  # it may preempt and yet fail
                if not admitting:
                    self._short_first &= short_first  # nothing overtakes one that waits for room
                    continue
            served.add(sequence)
            if not self.catch_up(sequence):
                break
            if self._next_key(sequence) in claimed:
                continue  # it will find that block in the cache
            rows = self._logit_rows - sum(work.span.logit_rows for work in plan)
            plan.append(Work(sequence, span := self._next_span(sequence, budget, max(1, rows))))
            rank, prefilled = sequence.rank, prefilled + len(span.tokens)
            end = min(-(-(sequence.computed + len(span.tokens)) // self._block), len(sequence.tokens) // self._block)
            blocks = range(sequence.computed // self._block, end)
            claimed.update(self.cache.key(sequence.branch, sequence.tokens, index) for index in blocks)
        return served

    def _next_key(self, sequence: Sequence) -> bytes | None:
        """That of the block which it would compute next, if it could take that from the cache."""
        index = sequence.computed // self._block
        usable = index < sequence.first_wanted // self._block
        return self.cache.key(sequence.branch, sequence.tokens, index) if usable else None

    def _next_span(self, sequence: Sequence, budget: int, rows: int) -> Span:
        start, wanted = sequence.computed, sequence.first_wanted
        end = min(len(sequence.tokens), start + budget, max(start, wanted) + rows)
        if not self.runtime.capabilities.rewinds and end > start + 1:
            # Such a state can be cached only where a step ends, so steps end on landmarks, or else on blocks.
            boundary = min(end, len(sequence.tokens) - 1) // self._block * self._block
            end = min(stop for stop in (*sequence.branch.landmarks, boundary, end) if stop > start)
        if sequence.inlays:
            end = span_end(sequence.inlays, start, end)
        return Span(sequence.state, sequence.tokens[start:end], max(0, end - max(start, wanted)))
