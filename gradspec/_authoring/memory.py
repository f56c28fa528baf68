"""A limit on the memory that a stretch of code may take."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

# The stacks of threads count too, and OpenMP ends the process if it cannot start one.
_BYTES_FOR_THREADS = (os.cpu_count() or 1) * 2**24


@contextmanager
def memory_limit(more_bytes: int) -> Iterator[None]:
    """Make an allocation raise if it grows the process by more than this. Outside Linux there is no limit."""
    if not psutil.LINUX:
        yield
        return
    process = psutil.Process()
    wanted = process.memory_info().data + more_bytes + _BYTES_FOR_THREADS
    soft, hard = process.rlimit(psutil.RLIMIT_DATA)
    if soft != psutil.RLIM_INFINITY:
        wanted = min(soft, wanted)
    process.rlimit(psutil.RLIMIT_DATA, (wanted, hard))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_DATA, (soft, hard))
