"""Which sequences hold a state: admitting them, finding their prefixes, and preempting them when memory runs out."""

from collections import Counter

from stoker.engine.prefix_cache import PrefixCache
from stoker.engine.sequence import Sequence
from stoker.runtimes.base import Runtime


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
