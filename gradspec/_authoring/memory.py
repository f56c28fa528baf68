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
    """On Linux, an allocation raises if it takes the process this far beyond what it holds now."""
    if not psutil.LINUX:
        yield
        return
    process = psutil.Process()
    wanted = process.memory_info().data + more_bytes + _BYTES_FOR_THREADS
    soft, hard = process.rlimit(psutil.RLIMIT_DATA)
    process.rlimit(psutil.RLIMIT_DATA, (wanted if soft == psutil.RLIM_INFINITY else min(soft, wanted), hard))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_DATA, (soft, hard))
