"""The memory and the CPU time that Linux's control groups allow this process, as in a container or under Slurm."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIPS = Path("/proc/self/cgroup")
_HIERARCHY = Path("/sys/fs/cgroup")


def _words(path: Path) -> list[str]:
    """Return the words of a file, or none if it cannot be read."""
    try:
        return path.read_text().split()
    except OSError:
        return []


def _group_folders(controller: str) -> Iterator[Path]:
    """Yield the folder of each group that holds this process, and of its ancestors, whose limits apply too."""
    for membership in _words(_MEMBERSHIPS):
        _, _, rest = membership.partition(":")
        controllers, _, group = rest.partition(":")
        # Version 2 has one hierarchy and names no controller. Version 1 has a hierarchy for each.
        if controllers and controller not in controllers.split(","):
            continue
        root = _HIERARCHY / controller if controllers else _HIERARCHY
        relative = Path(group.lstrip("/"))
        for folder in (relative, *relative.parents):
            yield root / folder


def memory_limit() -> float:
    """Return the lowest memory limit in bytes, or infinity if there is none."""
    limits = [math.inf]
    for folder in _group_folders("memory"):
        words = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        if words and words[0].isdigit():
            limits.append(int(words[0]))
    return min(limits)


def usable_cores() -> int:
    """Return the number of cores that this process may run on, or its CPU quota rounded up if that is lower."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for folder in _group_folders("cpu"):
        words = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(words) == 2 and all(word.isdigit() for word in words):
            quota, period = map(int, words)
            counts.append(math.ceil(quota / period))
    return min(counts)
