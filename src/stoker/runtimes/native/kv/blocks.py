"""Paged storage for keys and values.

A page points to the one before it, so a state is just its last page: sharing a prefix of any length is one reference.
"""

import contextlib
import heapq
import itertools
import mmap
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker._kernels import BLOCK_TOKENS


def pages_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def prefer_huge_pages(memory: mmap.mmap) -> None:
    """Streaming through memory is faster with fewer address translations."""
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)


@dataclass(slots=True, eq=False, repr=False)
class _Page:
    index: int
    previous: "_Page | None"
    references: int = 1  # states that end here, and pages that follow it


class PagedState:
    """Only a state that grows lists its pages; the cache's many states cost a few bytes each."""

    __slots__ = ("last", "length", "pages", "slot", "table")

    def __init__(self, last: _Page | None = None, length: int = 0) -> None:
        self.last = last
        self.length = length
        self.pages: list[_Page] = []
        self.table: NDArray[np.int32] = _NO_PAGES
        self.slot: Any = None  # for a runtime that keeps more than pages

    def listed(self) -> list[_Page]:
        if self.last and not self.pages:
            page: _Page | None = self.last
            while page:
                self.pages.append(page)
                page = page.previous
            self.pages.reverse()
            self.table = np.array([page.index for page in self.pages], np.int32)
        return self.pages


_NO_PAGES = np.zeros(0, np.int32)


class PagePool:
    def __init__(self, count: int, block_bytes: int) -> None:
        # Anonymous memory becomes resident only when written, and the lowest free page is always used first.
        memory = mmap.mmap(-1, count * block_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        prefer_huge_pages(memory)
        self._mapping = memory
        self.memory = np.frombuffer(memory, np.uint8).reshape(count, block_bytes)
        self._free = list(range(count))

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def new_state(self) -> PagedState:
        return PagedState()

    def resumable(self, state: PagedState, limit: int) -> int:
        return min(limit, state.length)

    def cost(self, tokens: int) -> int:
        return pages_for(tokens) * int(self.memory.shape[1])

    def share(self, state: PagedState, length: int, *, snapshot: bool = True) -> PagedState:
        if length == 0:
            return PagedState()
        whole = length == state.length and not state.pages
        last = state.last if whole else state.listed()[pages_for(length) - 1]
        assert last
        last.references += 1
        return PagedState(last, length)

    def truncate(self, state: PagedState, length: int) -> None:
        self._keep_pages(state, pages_for(length))
        state.length = length

    def free(self, state: PagedState) -> None:
        self._release(state.last)
        state.last, state.length, state.pages, state.table = None, 0, [], _NO_PAGES

    def reserve(self, state: PagedState, length: int) -> bool:
        if length <= state.length:
            return True
        pages, writing = state.listed(), state.length // BLOCK_TOKENS
        shared, needed = self._shared_page(state), self._pages_needed(state, length)
        if needed <= 0:
            return True
        if needed > len(self._free):
            return False
        indices = [heapq.heappop(self._free) for _ in range(needed)]
        if shared:
            self.memory[indices[0]] = self.memory[shared.index]
            self._keep_pages(state, writing)
        for index in indices:
            state.last = _Page(index, state.last)
            pages.append(state.last)
        state.table = np.concatenate([state.table, np.array(indices, np.int32)])
        return True

    def export_state(self, state: PagedState, start: int) -> bytes:
        page, pages = state.last, []
        for _ in range(start // BLOCK_TOKENS, pages_for(state.length)):
            assert page
            pages.append(self.memory[page.index].data)
            page = page.previous
        return b"".join(reversed(pages))

    def import_state(self, state: PagedState, length: int, data: bytes | memoryview) -> None:
        indices = state.table[state.length // BLOCK_TOKENS : pages_for(length)]
        self.memory[indices] = np.frombuffer(data, np.uint8).reshape(len(indices), self.memory.shape[1])
        state.length = length

    def _shared_page(self, state: PagedState) -> _Page | None:
        """A page that is partly filled and shared is copied before it is written."""
        pages, writing = state.listed(), state.length // BLOCK_TOKENS
        return pages[writing] if writing < len(pages) and pages[writing].references > 1 else None

    def _pages_needed(self, state: PagedState, length: int) -> int:
        kept = state.length // BLOCK_TOKENS if self._shared_page(state) else len(state.listed())
        return max(0, pages_for(length) - kept)

    def _set_aside(self, count: int) -> list[int]:
        """Free pages whose share of the memory is to be spent elsewhere. They are given back to the system."""
        self._free.sort()  # a sorted list is a heap, and the highest pages are the least likely to have been touched
        indices, block_bytes = self._free[-count:], self.memory.shape[1]
        del self._free[-count:]
        for _, run in itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0]):
            neighbours = [index for _, index in run]
            start = -(-neighbours[0] * block_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
            if (length := (neighbours[-1] + 1) * block_bytes // mmap.PAGESIZE * mmap.PAGESIZE - start) > 0:
                self._mapping.madvise(mmap.MADV_DONTNEED, start, length)
        return indices

    def _take_back(self, indices: list[int]) -> None:
        for index in indices:
            heapq.heappush(self._free, index)

    def _keep_pages(self, state: PagedState, count: int) -> None:
        pages, dropped = state.listed(), state.last
        del pages[count:]
        state.table = state.table[:count]
        state.last = pages[-1] if pages else None
        if state.last:
            state.last.references += 1
        self._release(dropped)

    def _release(self, page: _Page | None) -> None:
        while page:
            page.references -= 1
            if page.references:
                return
            heapq.heappush(self._free, page.index)
            page = page.previous
