"""Says which cases are taking long, so that a large model does not look like a hang."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

_SECONDS_BETWEEN_BEATS = 10.0


def to_standard_error(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


@contextmanager
def heartbeat(running: Callable[[], Iterable[str]], say: Callable[[str], object] = to_standard_error) -> Iterator[None]:
    """While the block runs, report every ten seconds each case that was already running at the previous beat.

    Args:
        running: Returns the names of the cases in progress.
        say: Gets each line.
    """
    ended = threading.Event()

    def beat() -> None:
        since: dict[str, float] = {}
        while not ended.wait(_SECONDS_BETWEEN_BEATS):
            now = time.monotonic()
            since = {name: since.get(name, now) for name in running()}
            for name, start in since.items():
                if start < now:
                    say(f"{name} has run for over {now - start:.0f} s")

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
