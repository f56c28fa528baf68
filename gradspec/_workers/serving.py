"""The loop inside a worker: read a request, call its function, write the answer."""

from __future__ import annotations

import ctypes
import faulthandler
import os
import pickle
import platform
import signal
import sys

from gradspec._core.errors import UsageError, describe

_SET_PARENT_DEATH_SIGNAL = 1
# The numbers of these two options of `mallopt` are those of <malloc.h>.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_LARGEST_REUSED_BLOCK = 64 * 2**20
_MOST_FREE_BYTES_KEPT = 256 * 2**20
_is_serving = False


def is_worker() -> bool:
    """Whether this process is one of gradspec's workers, and not the user's own."""
    return _is_serving


def die_with_parent() -> None:
    """Have Linux kill this process when its parent ends, so that one stuck in native code is not left behind."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def reuse_freed_memory() -> None:
    """Have glibc keep freed blocks of moderate size, which it would hand back and fault in again, page by page.

    Dynamo fills a new block of 32 MB in each compilation. Reuse made the default checks on torch.nn 7% faster.
    """
    if platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        library.mallopt(_MMAP_THRESHOLD, _LARGEST_REUSED_BLOCK)
        library.mallopt(_TRIM_THRESHOLD, _MOST_FREE_BYTES_KEPT)


def _answer(request: bytes) -> bytes:
    """Make the pickled call. Return a pickled pair: True and the result, or False and a UsageError."""
    try:
        function, args = pickle.loads(request)
        return pickle.dumps((True, function(*args)))
    except Exception as error:
        return pickle.dumps((False, UsageError(str(error) if isinstance(error, UsageError) else describe(error))))


def serve() -> None:
    """Answer requests until standard input closes. Requests and answers are pickles on standard input and output."""
    global _is_serving
    _is_serving = True
    die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what an interrupt means.
    requests = os.fdopen(os.dup(0), "rb")
    answers = os.fdopen(os.dup(1), "wb")
    log = os.dup(2)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log, 1)  # What a module prints must not get into the answers.
    if hasattr(os, "register_at_fork"):  # A child that held the pipe open would hide this process's death.
        os.register_at_fork(after_in_child=answers.close)
    faulthandler.enable(log)
    while requests.peek(1):
        request, timeout = pickle.load(requests)
        # It fires from a thread of its own that needs no interpreter lock, so it also ends native code.
        faulthandler.dump_traceback_later(timeout, exit=True, file=log)
        answer = _answer(request)
        faulthandler.cancel_dump_traceback_later()
        pickle.dump(answer, answers)
        answers.flush()
