"""A process that has imported torch and run none of the user's code. Its forks are workers that start at once."""

from __future__ import annotations

import gc
import os
import pickle
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NoReturn

from gradspec._workers.serving import die_with_parent, serve

_MESSAGE_SIZE = 65536
_STREAMS = 3


def _fork() -> int:
    gc.freeze()  # Else the collector would write to every page that the two processes share.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About the idle threads of NumPy's BLAS, which handles a fork itself.
        return os.fork()


def _fork_worker(variables: Mapping[str, str], *streams: int) -> int:
    if pid := _fork():
        return pid
    try:
        os.setsid()
        os.environ.update(variables)
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        serve()
    finally:
        os._exit(1)


def _serve_requests(connection: socket.socket) -> NoReturn:
    try:
        die_with_parent()
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        os.register_at_fork(after_in_child=connection.close)
        while True:
            message, streams, _, _ = socket.recv_fds(connection, _MESSAGE_SIZE, _STREAMS)
            function, args = pickle.loads(message)
            connection.send(pickle.dumps(function(*args, *streams)))
            for stream in streams:
                os.close(stream)
    finally:
        os._exit(0)


class ForkServer:
    #: That of this process, if it has one.
    running: ClassVar[ForkServer | None] = None

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._lock = threading.Lock()

    @classmethod
    def start(cls) -> None:
        """Call it before any device, thread pool or compiler has started: none of them survives a fork."""
        if sys.platform != "linux":
            return
        cls.running = None
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if _fork() == 0:
            ours.close()
            _serve_requests(theirs)
        theirs.close()
        cls.running = cls(ours)

    def call(self, function: Callable[..., Any], *args: Any, streams: Sequence[int] = ()) -> Any:
        """`function(*args, *streams)` in the server. Later forks have what it imports."""
        with self._lock:
            socket.send_fds(self._connection, [pickle.dumps((function, args))], streams)
            return pickle.loads(self._connection.recv(_MESSAGE_SIZE))


class ForkedProcess:
    """What a worker needs of `subprocess.Popen`."""

    def __init__(self, server: ForkServer, variables: Mapping[str, str], log: int) -> None:
        self._server = server
        their_input, our_input = os.pipe()
        our_output, their_output = os.pipe()
        self.pid = server.call(_fork_worker, variables, streams=[their_input, their_output, log])
        os.close(their_input)
        os.close(their_output)
        self.stdin = os.fdopen(our_input, "wb")
        self.stdout = os.fdopen(our_output, "rb")

    def kill(self) -> None:
        os.kill(self.pid, signal.SIGKILL)

    def wait(self) -> int:
        _, status = self._server.call(os.waitpid, self.pid, 0)
        return os.waitstatus_to_exitcode(status)
