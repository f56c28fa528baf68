"""Ends the command without waiting for torch to unregister each of its operators, which takes 0.4 s."""

from __future__ import annotations

import ctypes


def skip_native_teardown() -> None:
    """Of the libraries loaded so far. Python still shuts down in full, and the exit status stays.

    C runs its exit handlers from the last to the first, so these two end the process before the earlier ones run.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # Only glibc has it.
        libc.on_exit(libc._exit, None)
        libc.__cxa_atexit(libc.fflush, None, None)
