"""Weighs the tokens that drafts are expected to gain against their cost. Time is counted in steps without drafts."""

import heapq
import itertools
from collections.abc import Mapping
from typing import NamedTuple

from stoker.engine.scheduling.sequence import Sequence
from stoker.engine.speculation.drafter import Draft

# A draft slows every sequence in its step but speeds up only its own, so the other sequences' loss weighs more.
_OTHERS_WEIGHT = 1.5


class Plan(NamedTuple):
    counts: dict[Sequence, int]  # the draft tokens to verify
    throughput: float


class DraftSizer(NamedTuple):
    """Chooses the drafts' lengths for one step."""

    batch_size: int
    token_cost: float
    pass_cost: float
    budget: int  # for the tokens of all drafts
    at_least_one: bool

    def speedup(self, draft: Draft) -> float:
        """Returns the speed-up if all sequences had this draft at its best length, or 0 if it can have no token."""
        verifying = self.token_cost * self.batch_size
        drafted = zip(draft.probs, itertools.repeat(verifying))
        undrafted = itertools.repeat((draft.next_prob, verifying + self.pass_cost), draft.tokens_left)
        best = 0.0
        gain = tokens = duration = 1.0
        for prob, cost in itertools.chain(drafted, undrafted):
            gain *= prob
            tokens += gain
            duration += cost
            if tokens / duration <= best:
                break
            best = tokens / duration
        return best

    def plan(self, probs: Mapping[Sequence, list[float]], passes: int) -> Plan:
        """Adds the likeliest draft tokens while they raise the expected throughput. Drafting them takes `passes`."""
        heap = [(-own[0], index, sequence) for index, (sequence, own) in enumerate(probs.items()) if own]
        heapq.heapify(heap)
        counts: dict[Sequence, int] = {}
        tokens = 1 + _OTHERS_WEIGHT * (self.batch_size - 1)
        duration = 1 + passes * self.pass_cost
        budget = self.budget
        while heap and budget > 0:
            negated, index, sequence = heapq.heappop(heap)
            gain = -negated
            if gain / self.token_cost > tokens / duration or (self.at_least_one and sequence not in counts):
                count = counts[sequence] = counts.get(sequence, 0) + 1
                tokens += gain
                duration += self.token_cost
                budget -= 1
                if count < len(probs[sequence]):
                    heapq.heappush(heap, (-gain * probs[sequence][count], index, sequence))
        return Plan(counts, tokens / duration)

    def worth_extending(self, drafts: Mapping[Sequence, Draft], passes: int) -> dict[Sequence, Draft]:
        """Returns the drafts that should get a token in one more pass, or none if that would not pay."""
        if not any(draft.tokens_left for draft in drafts.values()):
            return {}
        longer = {
            s: [*draft.probs, draft.next_prob] if draft.tokens_left else draft.probs for s, draft in drafts.items()
        }
        extended = self.plan(longer, passes + 1)
        growing = {s: drafts[s] for s, count in extended.counts.items() if count > len(drafts[s].tokens)}
        if not growing or (self.at_least_one and not passes):
            return growing
        unchanged = self.plan({sequence: draft.probs for sequence, draft in drafts.items()}, passes)
        return growing if extended.throughput > unchanged.throughput else {}
