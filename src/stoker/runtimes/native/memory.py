"""Maps the host's memory, for weights and KV storage."""

import mmap
from contextlib import suppress


def anonymous_memory(size: int) -> mmap.mmap:
    """Returns zeroed memory that becomes resident only when it is written."""
    return prefer_huge_pages(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))


def prefer_huge_pages(memory: mmap.mmap) -> mmap.mmap:
    with suppress(AttributeError, OSError):  # fewer TLB misses, where the system supports it
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
