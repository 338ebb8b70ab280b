"""Moves each strip of the weights to the NUMA node whose threads multiply it.

The weights are a shared mapping of a file, for which Linux ignores a memory policy. First touch does not place them
either, because verifying the file has already read it into the page cache. So the pages are moved, with move_pages(2).
"""

import ctypes
import itertools
import logging
import mmap
import os
import platform
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from stoker._kernels import STRIP_ROWS
from stoker.graph.graph import Graph
from stoker.graph.operations import Linear, Matrix
from stoker.models.tensors import QUANT_BLOCKS
from stoker.runtimes.native.thread_groups import ThreadGroup

log = logging.getLogger(__name__)

_SYS_MOVE_PAGES = {"x86_64": 279, "aarch64": 239}  # The C library has no function for it.
_MPOL_MF_MOVE = 2  # This leaves alone the pages that another process also maps.


def place_weights(graph: Graph, weights: NDArray[np.uint8], groups: Sequence[ThreadGroup]) -> None:
    placed = pages = 0
    try:
        for node, start, end in strips_by_node(graph, groups):
            nodes = move_pages(weights[start:end], node)
            placed, pages = placed + int(np.count_nonzero(nodes == node)), pages + len(nodes)
    except OSError as error:
        log.info("The weights cannot be placed by NUMA node: %s", error.strerror)
    else:
        log.info("%d of the weights' %d pages are on the NUMA nodes that read them", placed, pages)


def strips_by_node(graph: Graph, groups: Sequence[ThreadGroup]) -> Iterator[tuple[int, int, int]]:
    """Yields (node, first byte, end). The strips of a job are divided as `ThreadPool::run` divides them."""
    *_, threads = bounds = list(itertools.accumulate((group.threads for group in groups), initial=0))
    for matrices in _jobs(graph):
        *starts, strips = edges = list(itertools.accumulate((-(-m.rows // STRIP_ROWS) for m in matrices), initial=0))
        for matrix, start, end in zip(matrices, starts, edges[1:], strict=True):
            block = QUANT_BLOCKS[matrix.format]
            strip_bytes = STRIP_ROWS * matrix.columns // block.values * block.size
            cuts = (min(max(strips * bound // threads, start), end) - start for bound in bounds)
            for group, (first, last) in zip(groups, itertools.pairwise(cuts), strict=True):
                if group.node is not None and first < last:
                    yield group.node, matrix.offset + first * strip_bytes, matrix.offset + last * strip_bytes


def _jobs(graph: Graph) -> Iterable[tuple[Matrix, ...]]:
    """The matrices of a `Linear` form one row of strips. Every other matrix is divided by itself."""
    jobs: dict[int, tuple[Matrix, ...]] = {}  # by offset, since the embedding and an MTP head may repeat a matrix
    for operation in itertools.chain(*graph.sections):
        matrices = operation.weight_matrices
        jobs |= {job[0].offset: job for job in ([matrices] if isinstance(operation, Linear) else zip(matrices))}
    return jobs.values()


def move_pages(memory: NDArray[np.uint8], node: int) -> NDArray[np.int32]:
    """Moves the pages that begin in `memory`. Returns the node of each, or a negative number if it could not move."""
    first_bytes = memory[-memory.ctypes.data % mmap.PAGESIZE :: mmap.PAGESIZE]
    first_bytes.max(initial=0)  # Only a page that this process has touched can move.
    count = len(first_bytes)
    pages = first_bytes.ctypes.data + mmap.PAGESIZE * np.arange(count, dtype=np.int64)
    nodes, status = np.full(count, node, np.int32), np.full(count, -1, np.int32)
    number = _SYS_MOVE_PAGES.get(platform.machine(), -1)  # No call has the number -1, so it fails with ENOSYS.
    arguments = number, 0, count, pages.ctypes.data, nodes.ctypes.data, status.ctypes.data, _MPOL_MF_MOVE
    if ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, arguments)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return status
