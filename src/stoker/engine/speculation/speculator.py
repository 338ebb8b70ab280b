"""Asking a drafter for as many tokens as pay, and measuring what they cost."""

import itertools
import time
from collections.abc import Callable

from stoker.engine.scheduling.sequence import Sequence
from stoker.engine.speculation.drafter import Drafter
from stoker.engine.speculation.sizing import DraftCost, size_drafts

_LONGEST_DRAFT = 32


class Speculator:
    def __init__(self, drafter: Drafter, *, insist: bool, clock: Callable[[], float] = time.perf_counter) -> None:
        """With `insist`, a stream gets at least one drafted token whenever the drafter has one."""
        self.drafter = drafter
        self._insist = insist
        self._clock = clock
        self._costs: dict[int, DraftCost] = {}
        self._streams: list[Sequence] = []
        self._started = 0.0
        self._previous: tuple[int, float] | None = None

    def propose(self, streams: list[Sequence], most: int) -> dict[Sequence, list[int]]:
        """Drafts, of `most` tokens in all, for a step in which each of the streams computes its last token."""
        if streams != self._streams:
            self._streams, self._previous = streams, None
        forced = {stream: tokens for stream in streams if stream.guide and (tokens := stream.guide.forced())}
        chances = {
            stream: itertools.islice(
                itertools.repeat(1.0, len(forced[stream])) if stream in forced else self.drafter.chances(stream),
                min(stream.remaining - 1, _LONGEST_DRAFT),
            )
            for stream in streams
            if stream.remaining > 1
        }
        counts = size_drafts(chances, len(streams), self._cost().per_token, most=most, at_least_one=self._insist)
        self._started = self._clock()
        drafts = self.drafter.draft({stream: count for stream, count in counts.items() if stream not in forced})
        drafts = {stream: stream.guide.valid_part(draft) if stream.guide else draft for stream, draft in drafts.items()}
        return drafts | {stream: tokens[: counts.get(stream, 0)] for stream, tokens in forced.items()}

    def observe(self, drafted: int) -> None:
        """The step that was proposed for has run, with so many drafted tokens."""
        step = (drafted, self._clock() - self._started)
        if self._previous:
            self._cost().observe(self._previous, step)
        self._previous = step

    def _cost(self) -> DraftCost:
        scale = len(self._streams).bit_length()
        if scale not in self._costs:
            self._costs[scale] = DraftCost(1 << scale - 1)
        return self._costs[scale]
