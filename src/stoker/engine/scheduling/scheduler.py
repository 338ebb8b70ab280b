"""Decides which sequences hold KV memory, and spends each step's token budget on their uncomputed tokens."""

import math
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from stoker.engine.kv_cache.disk import DiskCache
from stoker.engine.kv_cache.prefix_cache import PrefixCache
from stoker.engine.multimodal import chunk_end
from stoker.engine.scheduling.sequence import Sequence
from stoker.engine.scheduling.token_budget import Chunk, TokenBudget
from stoker.runtimes.base import Runtime, Span


class Scheduled(NamedTuple):
    sequence: Sequence
    span: Span

    @property
    def chunk(self) -> Chunk:
        return self.sequence.computed, len(self.span.tokens)


class ScheduledEncoder(NamedTuple):
    """A step's part of one sequence's `EncoderPass`."""

    sequence: Sequence
    tokens: int


class Scheduler:
    def __init__(
        self,
        runtime: Runtime,
        *,
        max_running: int = 32,
        step_tokens: int | None = None,
        step_seconds: float | None = None,
        disk: DiskCache | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        capabilities = runtime.capabilities
        self.runtime = runtime
        self.cache = PrefixCache(runtime, disk)
        self.max_running = min(max_running, capabilities.max_sequences)
        self.step_tokens = min(step_tokens or capabilities.step_tokens, capabilities.max_span_tokens)
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.scheduled_encoder: ScheduledEncoder | None = None  # `schedule` sets this, beside the batch.
        self.preemptions = 0
        self.hits = Counter(memory=0, disk=0)  # prompt tokens, by the tier that had them
        self._block = capabilities.block_tokens
        self._audio_positions = capabilities.speech.audio_positions if capabilities.speech else 0
        self._block_cost = runtime.cost(2 * self._block) - runtime.cost(self._block)
        self.total_blocks = capabilities.memory // self._block_cost
        self._max_logit_rows = max(1, capabilities.logits_bytes // (4 * capabilities.vocab_size))
        self._token_budget = TokenBudget(step_seconds) if step_seconds else None
        self._encoder_budget = TokenBudget(step_seconds) if step_seconds else None  # Its tokens have another speed.
        self._clock = clock
        self._scheduled_at = 0.0
        self._passed_over: list[Sequence] = []  # These age until the next step.
        self._short_first = False

    def add(self, sequence: Sequence) -> None:
        last = self.waiting[-1] if self.waiting else None
        if last and last.cache_handle.keys is sequence.cache_handle.keys:  # These are choices of one prompt.
            sequence.expected_hit = last.expected_hit
        else:
            sequence.expected_hit = self._match_prefix(sequence)
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Takes a sequence off its queue. Its blocks stay in the prefix cache."""
        if sequence.state is None:
            self.waiting.remove(sequence)
        else:
            self.running.remove(sequence)
            self._detach(sequence)
            sequence.encoder_pass = None

    def schedule(self) -> list[Scheduled]:
        now = self._clock()
        for sequence in self._passed_over:
            sequence.waited += now - self._scheduled_at
        self._reserve_running()
        self.scheduled_encoder = None
        # Decoding sequences go first, so a long prompt slows them but never stops them.
        decoding = [
            sequence for sequence in self.running if sequence.num_uncomputed == 1 and not sequence.awaits_grammar
        ]
        prefilling = [sequence for sequence in self.running if sequence.num_uncomputed > 1]
        prefilling += [sequence for sequence in self.waiting if not sequence.awaits_grammar]
        batch = [Scheduled(sequence, self._next_span(sequence, 1, 1)) for sequence in decoding[: self.step_tokens]]
        served = self._schedule_prefill(batch, prefilling) if prefilling else set()
        self._passed_over = [sequence for sequence in prefilling if sequence not in served]
        self._scheduled_at = now
        return batch

    def observe(self, batch: list[Scheduled], seconds: float) -> None:
        """Records a step's duration. Call this before `advance`."""
        if self._token_budget:
            self._token_budget.observe([scheduled.chunk for scheduled in batch], seconds)

    def observe_encoder(self, tokens: int, seconds: float) -> None:
        if self._encoder_budget:
            self._encoder_budget.observe([(0, tokens)], seconds)

    def draft_budget(self, batch: list[Scheduled]) -> int:
        """Drafts use compute that a decode step leaves idle, so a step with prefill has none."""
        only_decoding = all(sequence.num_uncomputed == 1 for sequence, _ in batch)
        return min(self.step_tokens, self._max_logit_rows) - len(batch) if only_decoding else 0

    def with_draft(self, scheduled: Scheduled, draft: list[int]) -> Scheduled:
        """A draft may evict cached blocks, but never preempts a sequence."""
        sequence, span = scheduled
        draft = draft[: self.runtime.capabilities.max_draft_tokens]
        if not draft or not self.cache.reserve(span.state, len(sequence.tokens) + len(draft)):
            return scheduled
        return Scheduled(
            sequence,
            span._replace(
                tokens=span.tokens + draft, logit_rows=span.logit_rows + len(draft), num_draft_tokens=len(draft)
            ),
        )

    def advance(self, sequence: Sequence, count: int, rejected: int) -> None:
        """Records that `count` more tokens were computed, of which the last `rejected` were wrong draft tokens."""
        sequence.computed += count - rejected
        sequence.max_computed = max(sequence.max_computed, sequence.computed)
        if not sequence.in_audio:
            sequence.encoder_pass = None
        if rejected:
            self.runtime.truncate(sequence.state, sequence.computed)
        self.cache.publish(sequence.cache_handle, sequence.state, sequence.computed)

    def active_blocks(self) -> int:
        """Counts the blocks that eviction cannot free: the running sequences' pinned and unpublished ones."""
        unpublished = (len(s.tokens) - len(s.cache_handle.pinned) * self._block for s in self.running)
        return self.cache.pinned_blocks + math.ceil(sum(map(self.runtime.cost, unpublished)) / self._block_cost)

    # Chunked prefill

    def _schedule_prefill(self, batch: list[Scheduled], candidates: list[Sequence]) -> set[Sequence]:
        """Adds chunks from the highest priority that can progress. Returns the sequences served; the others age."""
        # Every other step puts short prompts first within a priority. So they are quick, and long ones never starve.
        short_first = self._short_first
        self._short_first = not short_first
        candidates.sort(key=lambda s: (s.aged_priority, short_first and s.num_uncomputed > self.step_tokens, s.arrival))
        served: set[Sequence] = set()
        computing: set[bytes] = set()  # the keys of the blocks that this step computes
        admitting = True
        priority = None
        prefilled = 0
        for sequence in candidates:
            budget = self._prefill_budget(sequence, batch, prefilled)
            if budget <= 0 or priority not in (None, sequence.aged_priority):
                break
            if sequence.state is None:
                if self.scheduled_encoder and self._match_prefix(sequence) < self._audio_positions:
                    continue  # Its KV memory would lie idle, and might evict a window that is about to be sent again.
                admitting = admitting and self._admit(sequence)
                batch[:] = [one for one in batch if one.sequence.state is not None]  # Even a failure may preempt.
                if not admitting:
                    self._short_first = False  # No short prompt may pass one that waits for memory.
                    continue
            served.add(sequence)
            if not self._load_cached(sequence):
                break
            if self._next_key(sequence) in computing:
                continue  # It will find that block in the cache at the next step.
            if sequence.awaits_encoder:
                if self.scheduled_encoder:
                    served.remove(sequence)
                else:
                    self.scheduled_encoder = ScheduledEncoder(sequence, self._encoder_tokens(sequence))
                    priority = sequence.aged_priority
                continue
            logit_rows = self._max_logit_rows - sum(span.logit_rows for _, span in batch)
            span = self._next_span(sequence, budget, max(1, logit_rows))
            batch.append(Scheduled(sequence, span))
            priority = sequence.aged_priority
            prefilled += len(span.tokens)
            end = min(
                math.ceil((sequence.computed + len(span.tokens)) / self._block), len(sequence.tokens) // self._block
            )
            blocks = range(sequence.computed // self._block, end)
            computing.update(self.cache.key(sequence.cache_handle, index) for index in blocks)
            if 0 < sequence.cache_handle.partial_end - sequence.computed <= len(span.tokens):
                computing.add(self.cache.partial_key(sequence.cache_handle))
        return served

    def _prefill_budget(self, sequence: Sequence, batch: list[Scheduled], prefilled: int) -> int:
        budget = self.step_tokens - sum(len(span.tokens) for _, span in batch)
        if self._token_budget is None:
            return budget
        position = len(sequence.tokens) - sequence.num_uncomputed
        alone = not batch and self._delays_no_other(sequence, position // self._block)
        chunks, background = [one.chunk for one in batch], sequence.request.priority == "background"
        return min(budget, self._token_budget.tokens(position, chunks, prefilled, alone=alone, background=background))

    def _encoder_tokens(self, sequence: Sequence) -> int:
        if self._encoder_budget is None:
            return self.step_tokens
        alone, background = len(self.running) + len(self.waiting) == 1, sequence.request.priority == "background"
        return min(self.step_tokens, self._encoder_budget.tokens(0, [], 0, alone=alone, background=background))

    def _delays_no_other(self, sequence: Sequence, index: int) -> bool:
        """Returns whether all other sequences need this one's block `index` too, as the choices of a request do."""

        def key(one: Sequence) -> bytes | None:
            needed = one.computed // self._block <= index < one.logits_start // self._block
            return self.cache.key(one.cache_handle, index) if needed else None

        own = key(sequence)
        return all(own and key(other) == own for other in (*self.running, *self.waiting) if other is not sequence)

    def _next_key(self, sequence: Sequence) -> bytes | None:
        """Returns the key of the sequence's next block, or None if that block must be computed for its logits."""
        handle, index = sequence.cache_handle, sequence.computed // self._block
        if index < sequence.logits_start // self._block:
            return self.cache.key(handle, index)
        return (
            self.cache.partial_key(handle) if sequence.computed < handle.partial_end <= sequence.logits_start else None
        )

    def _next_span(self, sequence: Sequence, budget: int, logit_rows: int) -> Span:
        start = sequence.computed
        logits_start = max(start, sequence.logits_start)
        end = min(len(sequence.tokens), start + budget, logits_start + logit_rows)
        if not self.runtime.capabilities.can_truncate and end > start + 1:
            # A snapshot can be taken only where a step ends, so end at a snapshot position or a block boundary.
            boundary = min(end, len(sequence.tokens) - 1) // self._block * self._block
            end = min(stop for stop in (*sequence.cache_handle.snapshot_at, boundary, end) if stop > start)
        if sequence.placeholder_ranges:
            end = chunk_end(sequence.placeholder_ranges, start, end)
        return Span(sequence.state, sequence.tokens[start:end], max(0, end - logits_start), adapter=sequence.adapter)

    # Admission and preemption

    def _reserve_running(self) -> None:
        """Reserves KV for every known token. It evicts cached blocks first, and then preempts from the back."""
        self.running.sort(key=Sequence.sort_key)
        index = 0
        while index < len(self.running):
            if self._reserve(self.running[index]):
                index += 1
            else:
                self._preempt(self.running[-1])

    def _admit(self, sequence: Sequence) -> bool:
        """Starts a waiting sequence, and preempts sequences of lower priority if that frees enough KV.

        Aging protects a sequence from preemption, but does not let it preempt others.
        """
        lower = sorted((s for s in self.running if s.aged_priority > sequence.priority), key=Sequence.sort_key)
        if len(self.running) - len(lower) >= self.max_running:
            return False
        self._attach(sequence)
        self.running.append(sequence)
        if lower and self._shortage() > sum(self.runtime.cost(len(s.tokens)) // self._block_cost + 1 for s in lower):
            lower = []
        while lower and (len(self.running) > self.max_running or self._shortage() > 0):
            self._preempt(lower.pop())
        # The shortage is checked first, because a reservation that fails would evict blocks in vain.
        if len(self.running) > self.max_running or self._shortage() > 0 or not self._reserve(sequence):
            self._detach(self.running.pop())
            return False
        self.waiting.remove(sequence)
        sequence.admitted_at = sequence.admitted_at or time.perf_counter()
        sequence.start()
        self._count_hit(sequence, "memory")
        self.cache.offload_pinned(sequence.cache_handle)
        if sequence.computed % self._block == 0:
            sequence.restore_target = self.cache.match_stored(sequence.cache_handle, sequence.logits_start)
        return True

    def _shortage(self) -> int:
        """Counts the missing KV blocks. One spare block for each other sequence prevents thrashing."""
        others = len(self.running) - 1
        return self.active_blocks() + others - self.total_blocks if others else 0

    def _reserve(self, sequence: Sequence) -> bool:
        if self.cache.reserve(sequence.state, len(sequence.tokens)):
            return True
        if len(self.running) > 1:
            return False
        self.cache.dedup_blocks(sequence.cache_handle, sequence.state)
        if not self.runtime.reserve(sequence.state, len(sequence.tokens)):
            raise MemoryError("the runtime cannot hold one sequence within its own context")
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self.preemptions += 1
        self.remove(sequence)
        self.waiting.append(sequence)

    # Prefix cache hits

    def _match_prefix(self, sequence: Sequence) -> int:
        return self.cache.match_prefix(sequence.cache_handle, sequence.logits_start)

    def _load_cached(self, sequence: Sequence) -> bool:
        """Takes any longer prefix that the cache now has. Returns False if the sequence cannot compute this step."""
        handle = sequence.cache_handle
        if sequence.restore_target > sequence.computed:
            alone = all(other.num_uncomputed > 1 for other in self.running if other is not sequence)
            sequence.computed, intact = self.cache.restore(handle, sequence.state, sequence.restore_target, alone)
            if intact and sequence.computed < sequence.restore_target:
                return False
            if not intact:
                self._reattach(sequence)
            self._count_hit(sequence, "transfer" if handle.received else "disk")
        elif self._match_prefix(sequence) > sequence.computed:
            self._reattach(sequence)
            self._count_hit(sequence, "memory")
        handle.received = None
        return self.cache.reserve(sequence.state, len(sequence.tokens))

    def _count_hit(self, sequence: Sequence, tier: str) -> None:
        """A preempted sequence's own blocks are not a hit. Transferred blocks are, but do not count as `cached`."""
        found = max(0, min(sequence.computed, sequence.prompt_length) - sequence.max_computed)
        sequence.cached += found if tier != "transfer" else 0
        self.hits[tier] += found
        sequence.max_computed = max(sequence.max_computed, sequence.computed)

    def _attach(self, sequence: Sequence) -> None:
        sequence.state, sequence.computed = self.cache.acquire(sequence.cache_handle, sequence.logits_start)

    def _detach(self, sequence: Sequence) -> None:
        self.cache.release(sequence.cache_handle)
        self.runtime.free(sequence.state)
        sequence.state = None
        sequence.input_embeds = []
        sequence.computed = sequence.restore_target = 0

    def _reattach(self, sequence: Sequence) -> None:
        self._detach(sequence)
        self._attach(sequence)
