"""A worker on another machine. An execnet gateway leads to a relay there, which has a local worker of its own."""

from __future__ import annotations

import contextlib
import queue
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from gradspec._core.errors import UsageError, summarize
from gradspec._core.faults import Kind
from gradspec._workers.post_mortem import Crashed
from gradspec._workers.worker import LocalWorker, Worker

_RELAY = "from gradspec._workers.gateway import relay; relay(channel)"


def relay(channel: Any) -> None:
    """Runs at the far end, until the channel closes."""
    worker = LocalWorker(channel.receive())
    requests: queue.SimpleQueue[tuple[bytes, float] | None] = queue.SimpleQueue()

    def receive(request: tuple[bytes, float] | None) -> None:
        if request is None:
            worker.close()
        requests.put(request)

    channel.setcallback(receive, endmarker=None)
    while (request := requests.get()) is not None:
        try:
            answer: bytes | tuple[str, str] = worker.exchange(*request)
        except Crashed as crash:
            answer = crash.message, crash.kind.value
        if not channel.isclosed():
            channel.send(answer)


def open_gateway(spec: str) -> Any:
    import execnet

    try:
        return execnet.Group().makegateway(spec)
    except Exception as error:
        raise UsageError(f"the workers did not start: {spec}: {summarize(error)}") from None


def expand_specs(specs: Iterable[str]) -> list[str]:
    """`3*popen` is three gateways, as in pytest-xdist."""
    expanded = []
    for spec in specs:
        count, star, rest = spec.partition("*")
        expanded += [rest] * int(count) if star and count.isdecimal() else [spec]
    return expanded


class RemoteWorker(Worker):
    def __init__(self, environment: Mapping[str, str], gateway: Any) -> None:
        self._gateway = gateway
        with self._connected():
            self._channel = gateway.remote_exec(_RELAY)
            self._channel.send(dict(environment))

    @contextmanager
    def _connected(self) -> Iterator[None]:
        import execnet

        try:
            yield
        except (EOFError, OSError, execnet.RemoteError) as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise Crashed(f"the connection to {self._gateway.spec} was lost: {cause}") from None

    def exchange(self, request: bytes, timeout: float) -> bytes:
        with self._connected():
            self._channel.send((request, timeout))
            answer = self._channel.receive()
        if isinstance(answer, bytes):
            return answer
        self.close()
        raise Crashed(answer[0], Kind(answer[1]))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._channel.close()
