"""The cores, instruction set and memory that this process may use."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from stoker.errors import ModelError

_ROOT = Path("/")


def default_threads(root: Path = _ROOT) -> int:
    """Returns the physical cores that affinity allows, capped by the cgroup's CPU quota."""
    cores = _allowed_cores(root)
    for folder in _cgroup_folders(root, "cpu"):
        limit = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(limit) == 2 and limit[0].isdigit():
            cores = min(cores, int(limit[0]) // int(limit[1]))
    return max(1, cores)


def chosen_isa() -> str:
    """Returns the instruction set of the native kernels: STOKER_ISA, or else the best that this processor runs."""
    from stoker._kernels import supported_isas

    supported = supported_isas()
    isa = os.environ.get("STOKER_ISA", "").lower() or supported[0]
    if isa not in supported:
        raise ModelError(f"STOKER_ISA is {isa!r}, but this processor runs only {', '.join(supported)}")
    return isa


def available_memory(root: Path = _ROOT) -> int:
    """Returns the bytes that can be allocated without swapping or exceeding the cgroup's limit."""
    available = psutil.virtual_memory().available
    for folder in _cgroup_folders(root, "memory"):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _words(folder / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=False))
            # The file cache is reclaimable, so only anonymous memory counts as used.
            available = min(available, int(limit[0]) - int(stat.get("anon") or stat.get("total_rss") or 0))
    return max(0, available)


def _allowed_cores(root: Path) -> int:
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({tuple(_words(root / topology.format(cpu))) or cpu for cpu in os.sched_getaffinity(0)})


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """Yields the process's cgroup and its ancestors, under cgroup v1 or v2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / level for level in (group, *group.parents))


def _words(file: Path) -> list[str]:
    return _read(file).split()


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
