"""Deciding what each step computes.

There are no phases. Each sequence has tokens known and tokens computed, and a step spends one budget closing the gaps.
The scheduler holds no tensors, only the runtime's opaque states.
"""

import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from stoker.engine.kv_cache.disk import DiskCache
from stoker.engine.kv_cache.prefix_cache import PrefixCache
from stoker.engine.multimodal import span_end
from stoker.engine.scheduling.sequence import Sequence
from stoker.engine.scheduling.token_budget import Run, TokenBudget
from stoker.runtimes.base import Runtime, Span


class Residency:
    def __init__(self, runtime: Runtime, cache: PrefixCache, max_running: int) -> None:
        self.runtime = runtime
        self.cache = cache
        self.max_running = max_running
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.preemptions = 0
        self.hits = Counter(memory=0, disk=0)  # prompt tokens by tier
        self._block = runtime.capabilities.block_tokens
        self._block_cost = runtime.cost(2 * self._block) - runtime.cost(self._block)
        self.total_blocks = runtime.capabilities.memory // self._block_cost

    def remove(self, sequence: Sequence) -> None:
        """What it computed stays in the cache."""
        if sequence.state is None:
            self.waiting.remove(sequence)
        else:
            self.running.remove(sequence)
            self._detach(sequence)

    def active_blocks(self) -> int:
        """The memory that eviction cannot free: what running sequences have published, and the rest of them."""
        own = sum(self.runtime.cost(len(s.tokens) - len(s.branch.pinned) * self._block) for s in self.running)
        return self.cache.pinned_blocks + -(-own // self._block_cost)

    def make_room(self) -> None:
        """Reserve for every known token, in order of precedence, at the cost of the cache and then of the last."""
        self.running.sort(key=Sequence.precedence)
        index = 0
        while index < len(self.running):
            if self._reserve(self.running[index]):
                index += 1
            else:
                self._preempt(self.running[-1])

    def admit(self, sequence: Sequence) -> bool:
        """Lower classes give way, if that is enough. Having waited long protects from this, but entitles to none."""
        lower = sorted((s for s in self.running if s.rank > sequence.priority), key=Sequence.precedence)
        if len(self.running) - len(lower) >= self.max_running:
            return False
        self._attach(sequence)
        self.running.append(sequence)
        if lower and self._shortage() > sum(self.runtime.cost(len(s.tokens)) // self._block_cost + 1 for s in lower):
            lower = []
        while lower and (len(self.running) > self.max_running or self._shortage() > 0):
            self._preempt(lower.pop())
        # Asking first spares the cache a fruitless eviction.
        if len(self.running) > self.max_running or self._shortage() > 0 or not self._reserve(sequence):
            self._detach(self.running.pop())
            return False
        self.waiting.remove(sequence)
        self._count_hit(sequence, "memory")
        sequence.stored = self.cache.reach_stored(sequence.branch, sequence.tokens, sequence.first_wanted)
        return True

    def catch_up(self, sequence: Sequence) -> bool:
        """Take from the cache what it has gained since. False if the sequence cannot compute in this step."""
        branch, tokens = sequence.branch, sequence.tokens
        if sequence.stored > sequence.computed:
            alone = all(other.gap > 1 for other in self.running if other is not sequence)
            sequence.computed, intact = self.cache.restore(branch, tokens, sequence.state, sequence.stored, alone)
            if intact and sequence.computed < sequence.stored:
                return False
            if not intact:
                self._reattach(sequence)
            self._count_hit(sequence, "transfer" if branch.received else "disk")
        elif self.cache.reach(branch, tokens, sequence.first_wanted) > sequence.computed:
            self._reattach(sequence)
            self._count_hit(sequence, "memory")
        branch.received = None
        return self.cache.reserve(sequence.state, len(tokens))

    def _shortage(self) -> int:
        """In blocks. A spare one for each other stream avoids thrashing."""
        others = len(self.running) - 1
        return self.active_blocks() + others - self.total_blocks if others else 0

    def _count_hit(self, sequence: Sequence, tier: str) -> None:
        """Finding its own work again, after a preemption, is no hit. Nor is having it done by another engine."""
        found = max(0, min(sequence.computed, sequence.prompt_length) - sequence.furthest)
        sequence.cached += found if tier != "transfer" else 0
        self.hits[tier] += found
        sequence.furthest = max(sequence.furthest, sequence.computed)
        sequence.started = True

    def _reserve(self, sequence: Sequence) -> bool:
        if self.cache.reserve(sequence.state, len(sequence.tokens)):
            return True
        if len(self.running) > 1:
            return False
        self.cache.shed(sequence.branch, sequence.state)
        if not self.runtime.reserve(sequence.state, len(sequence.tokens)):
            raise MemoryError("the runtime cannot hold one sequence within its own context")
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self.preemptions += 1
        self.remove(sequence)
        self.waiting.append(sequence)

    def _attach(self, sequence: Sequence) -> None:
        sequence.state, sequence.computed = self.cache.resume(sequence.branch, sequence.tokens, sequence.first_wanted)

    def _detach(self, sequence: Sequence) -> None:
        self.cache.release(sequence.branch)
        self.runtime.free(sequence.state)
        sequence.state, sequence.computed, sequence.stored = None, 0, 0

    def _reattach(self, sequence: Sequence) -> None:
        self._detach(sequence)
        self._attach(sequence)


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
        super().__init__(runtime, PrefixCache(runtime, disk), min(max_running, runtime.capabilities.max_sequences))
        self.step_tokens = min(step_tokens, runtime.capabilities.max_span_tokens)
        self._pacer = TokenBudget(step_seconds) if step_seconds else None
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
        (sequence, span), draft = work, draft[: self.runtime.capabilities.max_draft_tokens]
        if not draft or not self.cache.reserve(span.state, len(sequence.tokens) + len(draft)):
            return work
        tokens = span.tokens + draft
        return Work(
            sequence, span._replace(tokens=tokens, logit_rows=span.logit_rows + len(draft), num_draft_tokens=len(draft))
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
        if not self.runtime.capabilities.can_truncate and end > start + 1:
            # Such a state can be cached only where a step ends, so steps end on landmarks, or else on blocks.
            boundary = min(end, len(sequence.tokens) - 1) // self._block * self._block
            end = min(stop for stop in (*sequence.branch.landmarks, boundary, end) if stop > start)
        if sequence.inlays:
            end = span_end(sequence.inlays, start, end)
        return Span(sequence.state, sequence.tokens[start:end], max(0, end - max(start, wanted)))
