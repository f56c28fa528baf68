"""A limit on the memory that a stretch of code may take."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# The stacks of threads count too, and OpenMP ends the process if it cannot start one.
_BYTES_FOR_A_THREAD = 2**24


@contextmanager
def memory_limit(more_bytes: int) -> Iterator[None]:
    """On Linux, an allocation raises if it takes the process this far beyond what it holds now."""
    if sys.platform != "linux":
        yield
        return
    import resource

    held = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    wanted = held + more_bytes + (os.cpu_count() or 1) * _BYTES_FOR_A_THREAD
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (wanted if soft == resource.RLIM_INFINITY else min(soft, wanted), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
