"""Divides the CPU backend's threads among NUMA nodes, or between performance and efficiency cores."""

import itertools
from typing import NamedTuple

from stoker.hardware import Cores


class ThreadGroup(NamedTuple):
    threads: int
    cpus: tuple[int, ...] = ()  # The threads stay on these, if there are any.
    node: int | None = None


def by_node(threads: int, nodes: dict[int, Cores]) -> list[ThreadGroup]:
    """Gives each node threads in proportion to its cores. Returns no groups if the system should place the threads.

    With at most half the cores, an engine may share the machine with others. Confining them could overload a node.
    """
    *starts, cores = itertools.accumulate((node.physical for node in nodes.values()), initial=0)
    if len(nodes) < 2 or 2 * threads <= cores:
        return []
    groups = (
        ThreadGroup(threads * (start + node.physical) // cores - threads * start // cores, node.cpus, number)
        for start, (number, node) in zip(starts, nodes.items(), strict=True)
    )
    return [group for group in groups if group.threads]


def by_kind(threads: int, kinds: tuple[Cores, Cores] | None) -> list[ThreadGroup]:
    """Returns the groups for performance and for efficiency cores, or none if the threads do not need both."""
    if kinds is None or threads <= kinds[0].physical:
        return []
    performance, efficiency = kinds
    return [
        ThreadGroup(performance.physical, performance.cpus),
        ThreadGroup(threads - performance.physical, efficiency.cpus),
    ]
