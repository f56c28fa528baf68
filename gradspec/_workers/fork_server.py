"""A process that has imported torch and run none of the user's code. Its forks are workers that start at once."""

from __future__ import annotations

import contextlib
import gc
import importlib
import mmap
import os
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Iterable, Sequence
from typing import NoReturn

from gradspec._workers.serving import die_with_parent, serve

_MESSAGE_SIZE = 4096
_IMPORT = b"import "
_STREAMS = 3


def _become_worker(streams: Sequence[int]) -> NoReturn:
    try:
        os.setsid()
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        serve()
    finally:
        os._exit(1)


def _fork() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About the idle threads of NumPy's BLAS, which handles a fork itself.
        return os.fork()


def _import_all(names: Iterable[str]) -> None:
    gc.disable()
    for name in names:
        with contextlib.suppress(Exception):  # A worker that needs it will say why it fails.
            importlib.import_module(name)
    gc.freeze()
    gc.enable()


def _serve_forks(connection: socket.socket, has_preloaded: mmap.mmap) -> NoReturn:
    """A message with streams asks for a worker. Another lists modules to import, or asks for a process's status."""
    try:
        die_with_parent()
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        while True:
            message, streams, _, _ = socket.recv_fds(connection, _MESSAGE_SIZE, _STREAMS)
            if not message:
                break
            if message.startswith(_IMPORT):
                count = len(sys.modules)
                _import_all(message.removeprefix(_IMPORT).decode().split())
                has_preloaded[0] |= len(sys.modules) > count
                continue
            if not streams:
                connection.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(int(message), 0)[1]))
                continue
            if (pid := _fork()) == 0:
                connection.close()
                _become_worker(streams)
            for stream in streams:
                os.close(stream)
            connection.send(b"%d" % pid)
    finally:
        os._exit(0)


class ForkServer:
    """Make it before any device, thread pool or compiler has started: none of them survives a fork."""

    def __init__(self) -> None:
        self._connection, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._lock = threading.Lock()
        self._has_preloaded = mmap.mmap(-1, 1)  # Shared memory, since a busy server answers no question.
        sys.stdout.flush()
        sys.stderr.flush()
        gc.freeze()  # Else the collector would write to every page that the forks share.
        if _fork() == 0:
            self._connection.close()
            _serve_forks(theirs, self._has_preloaded)
        theirs.close()

    def preload(self, modules: Iterable[str]) -> None:
        """Returns at once. Later forks wait for these modules, and then have them."""
        with self._lock:
            self._connection.send(_IMPORT + " ".join(modules).encode())

    def has_preloaded(self) -> bool:
        return bool(self._has_preloaded[0])

    def ask(self, message: bytes, streams: Sequence[int] = ()) -> int:
        with self._lock:
            socket.send_fds(self._connection, [message], streams)
            return int(self._connection.recv(_MESSAGE_SIZE))


class ForkedProcess:
    """What a worker needs of `subprocess.Popen`."""

    def __init__(self, server: ForkServer, log: int) -> None:
        self._server = server
        their_input, our_input = os.pipe()
        our_output, their_output = os.pipe()
        self.pid = server.ask(b"fork", [their_input, their_output, log])
        self._has_preloaded = server.has_preloaded()
        os.close(their_input)
        os.close(their_output)
        self.stdin = os.fdopen(our_input, "wb")
        self.stdout = os.fdopen(our_output, "rb")

    def is_outdated(self) -> bool:
        return self._server.has_preloaded() and not self._has_preloaded

    def kill(self) -> None:
        os.kill(self.pid, signal.SIGKILL)

    def wait(self) -> int:
        return self._server.ask(b"%d" % self.pid)
