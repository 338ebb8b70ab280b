"""Thousands of states on llama.cpp's few sequence ids.

States are paths in a tree of pages, which only count cells. llama.cpp keeps a cell while some lane holds it, so the
tree needs a lane for each growing state and for each other leaf, and none for the states on the way there.
"""

from dataclasses import dataclass, field

from stoker.block_files import BLOCK_TOKENS
from stoker.runtimes.llamacpp.context import Context


def pages_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


@dataclass(slots=True, eq=False, repr=False)
class _Page:
    previous: "_Page | None"
    holders: set["Lane"]
    references: int = 1  # states that end here, and pages that follow it


@dataclass(slots=True, eq=False, repr=False)
class Lane:
    id: int
    pages: list[_Page] = field(default_factory=list)
    growing: bool = False


@dataclass(slots=True, eq=False)
class LaneState:
    last: _Page | None = None  # of its reserved room
    length: int = 0
    lane: Lane | None = None  # its own, once it has been reserved for
    snapshot: memoryview | None = None  # the partial state, while it has no lane
    complete: bool = True  # it lacks no partial state

    @property
    def holder(self) -> Lane:
        """A lane that has its tokens."""
        assert self.last
        return self.lane or next(iter(self.last.holders))


class LanePool:
    def __init__(self, context: Context, pages: int) -> None:
        self._context = context
        self.free_pages = pages
        self.scratch = context.lanes - 1  # empty between calls
        self._unused = [Lane(number) for number in reversed(range(self.scratch))]

    def prefix(self, state: LaneState, length: int) -> LaneState:
        if length == 0:
            return LaneState()
        last = state.holder.pages[pages_for(length) - 1]
        last.references += 1
        return LaneState(last, length)

    def grow(self, state: LaneState, length: int) -> bool:
        """Give the state a lane of its own with room for `length` tokens, or change nothing."""
        lane = state.lane or self._idle_lane(state)
        kept = len(lane.pages) if lane else state.length // BLOCK_TOKENS
        if pages_for(length) - kept > self.free_pages or not (lane or self._unused):
            return False
        if lane is None:
            lane = self._fork(state)
        elif state.lane is None:
            self._context.cut(lane.id, state.length)
        state.lane, lane.growing = lane, True
        for _ in range(kept, pages_for(length)):
            state.last = _Page(state.last, {lane})
            lane.pages.append(state.last)
            self.free_pages -= 1
        return True

    def shrink(self, state: LaneState, length: int) -> bool:
        """Shorten a state within its own lane. False if it has none, or if others need what would be lost."""
        lane = state.lane
        if not lane or not length or any(page.references > 1 for page in lane.pages[length // BLOCK_TOKENS :]):
            return False
        self._context.rewind(lane.id, length)
        self.free_pages += len(lane.pages) - pages_for(length)
        del lane.pages[pages_for(length) :]
        state.last, state.length = lane.pages[-1], length
        return True

    def release(self, state: LaneState) -> None:
        if state.lane:
            state.lane.growing = False
        self._let_go(state.last)
        state.last, state.length, state.lane, state.snapshot, state.complete = None, 0, None, None, True

    def _idle_lane(self, state: LaneState) -> Lane | None:
        """One that ends where the state does, and in which it can write without harm to others."""
        last = state.last
        if last is None or (state.length % BLOCK_TOKENS and last.references > 1):
            return None
        return next((lane for lane in last.holders if not lane.growing and lane.pages[-1] is last), None)

    def _fork(self, state: LaneState) -> Lane:
        """The state is left with its whole pages. The cells of a partial one will count as its own."""
        lane = self._unused.pop()
        if before := state.last:
            source = state.holder
            self._context.copy(source.id, lane.id, 0, state.length)
            lane.pages, lane.growing = source.pages[: state.length // BLOCK_TOKENS], True
            for page in lane.pages:
                page.holders.add(lane)
            state.last = lane.pages[-1] if lane.pages else None
            if state.last:
                state.last.references += 1
            self._let_go(before)
        return lane

    def _let_go(self, page: _Page | None) -> None:
        holders = list(page.holders) if page else []
        while page:
            page.references -= 1
            if page.references:
                break
            self.free_pages += 1
            page = page.previous
        for lane in holders:
            if not lane.growing:
                self._trim(lane)

    def _trim(self, lane: Lane) -> None:
        """Drop its dead pages, and all of them if another lane has the rest."""
        pages, before = lane.pages, len(lane.pages)
        while pages and not pages[-1].references:
            pages.pop()
        if not pages or len(pages[-1].holders) > 1:
            while pages:
                pages.pop().holders.remove(lane)
            self._unused.append(lane)
        if len(pages) < before:
            self._context.cut(lane.id, len(pages) * BLOCK_TOKENS)
