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
    """Fork this process, and return what `os.fork` does."""
    gc.freeze()  # Else the collector would write to every page that the two processes share.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About the idle threads of NumPy's BLAS, which handles a fork itself.
        return os.fork()


def _fork_worker(variables: Mapping[str, str], *streams: int) -> int:
    """In the server: fork a worker with these variables and standard streams, and return its process id."""
    if pid := _fork():
        return pid
    try:
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.environ.update(variables)
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        serve()
    finally:
        os._exit(1)


def _serve_requests(connection: socket.socket) -> NoReturn:
    """The server's loop: call each function that arrives, and send back its result."""
    try:
        die_with_parent()
        # A signal to the whole process group is for the command to handle, which needs the server to end its workers.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.register_at_fork(after_in_child=connection.close)
        while True:
            message, streams, _, _ = socket.recv_fds(connection, _MESSAGE_SIZE, _STREAMS)
            number, function, args = pickle.loads(message)
            connection.send(pickle.dumps((number, function(*args, *streams))))
            for stream in streams:
                os.close(stream)
    finally:
        os._exit(0)


class ForkServer:
    """The command's end of the connection to the server."""

    #: The server of this process, if it has one.
    running: ClassVar[ForkServer | None] = None

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._lock = threading.Lock()
        self._request_count = 0

    @classmethod
    def start(cls) -> None:
        """Fork the server. Call this before any device, thread pool or compiler has started: none survives a fork."""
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
        """Return `function(*args, *streams)`, called in the server. Later forks have what it imports."""
        with self._lock:
            self._request_count += 1
            socket.send_fds(self._connection, [pickle.dumps((self._request_count, function, args))], streams)
            while True:  # An interrupted call leaves its answer behind, so earlier answers may come first.
                number, answer = pickle.loads(self._connection.recv(_MESSAGE_SIZE))
                if number == self._request_count:
                    return answer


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
        """Wait for the process to end, and return its exit status, which is negative for a signal."""
        try:
            _, status = self._server.call(os.waitpid, self.pid, 0)
        except (EOFError, OSError):  # The server has been killed, and its workers with it.
            return -signal.SIGKILL
        return os.waitstatus_to_exitcode(status)
