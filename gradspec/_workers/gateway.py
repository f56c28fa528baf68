"""A worker on another machine. An execnet gateway leads to a relay there, which has a local worker of its own."""

from __future__ import annotations

import contextlib
import pickle
import queue
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from gradspec._core.errors import UsageError, summarize
from gradspec._workers.post_mortem import Crashed
from gradspec._workers.worker import LocalWorker

_RELAY = "from gradspec._workers.gateway import relay; relay(channel)"


def relay(channel: Any) -> None:
    """At the far end of a gateway: pass requests to a local worker, until the channel closes."""
    worker = LocalWorker(channel.receive())
    requests: queue.SimpleQueue[tuple[bytes, float] | None] = queue.SimpleQueue()

    def receive(request: tuple[bytes, float] | None) -> None:
        if request is None:
            worker.close()
        requests.put(request)

    channel.setcallback(receive, endmarker=None)
    while (request := requests.get()) is not None:
        try:
            answer = worker.exchange(*request)
        except Crashed as crash:
            answer = pickle.dumps((False, crash))
        if not channel.isclosed():
            channel.send(answer)


def open_gateways(spec: str) -> list[Any]:
    """Open the gateways of a spec. `3*popen` is three gateways, as in pytest-xdist."""
    try:
        import execnet
    except ImportError:
        raise UsageError("--tx needs execnet, which comes with the extra 'xdist'") from None
    count, star, rest = spec.partition("*")
    specs = [rest] * int(count) if star and count.isdecimal() else [spec]
    try:
        return [execnet.Group().makegateway(single) for single in specs]
    except Exception as error:
        raise UsageError(f"the workers did not start: {spec}: {summarize(error)}") from None


class RemoteWorker:
    """A worker behind a gateway, with the methods of LocalWorker."""

    def __init__(self, variables: Mapping[str, str], gateway: Any) -> None:
        self._gateway = gateway
        with self._connected():
            self._channel = gateway.remote_exec(_RELAY)
            self._channel.send(dict(variables))

    @contextmanager
    def _connected(self) -> Iterator[None]:
        """A context that turns a lost connection into Crashed."""
        import execnet

        try:
            yield
        except (EOFError, OSError, execnet.RemoteError) as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise Crashed(f"the connection to {self._gateway.spec} was lost: {cause}") from None

    def exchange(self, request: bytes, timeout: float) -> bytes:
        with self._connected():
            self._channel.send((request, timeout))
            return self._channel.receive()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._channel.close()
