"""One of the two ranks. Before each collective it tells the other, so that a mismatch raises and does not hang."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

from gradspec._backends import distributed
from gradspec._backends.collectives import Collective, watching_collectives
from gradspec._core.errors import CheckFailed
from gradspec._core.faults import Kind

# Both ranks do like work, so a rank may lag by this many times the other's own time, at any speed.
_LAG = 4
_RAISED = "raised"
_EXCHANGE_OF_SIZES = re.compile(rf"\w*allgather\w* of {distributed.RANKS} int|allreduce of 1 int")


class Abandoned(BaseException):
    """The other rank has raised, and reports why. No `except Exception` in the module may swallow this."""


def lay_pipes(folder: Path) -> None:
    for number in range(distributed.RANKS):
        os.mkfifo(folder / f"to{number}")


def last_collectives(folder: Path) -> list[str]:
    """Returns a line on the last collective of each rank that did not finish `together`.

    They come from files, which outlast a rank that hangs or aborts.
    """
    return [f"last collective of rank {path.name[-1]}: {path.read_text()}" for path in sorted(folder.glob("last?"))]


class Rank:
    """One rank's view of the run: its process group, and the pipes to the other rank."""

    def __init__(self, number: int, device: str, folder: Path, patience: float) -> None:
        self.number = number
        self.folder = folder
        #: Whether the module's own code has issued a collective, and whether anything has.
        self.module_has_sent = False
        self.has_sent = False
        #: Whether the module's own code has gathered or summed one integer from each rank, such as its number of rows.
        self.module_exchanges_sizes = False
        self._device = device
        self._patience = patience
        self._inbox = Connection(os.open(folder / f"to{number}", os.O_RDWR))
        self._outbox = Connection(os.open(folder / f"to{1 - number}", os.O_RDWR))
        self._whereabouts = folder / f"last{number}"
        self._last = "none"
        self._last_met = time.monotonic()

    def _exchange(self, what: str, seconds: float | None) -> str:
        """Sends a message to the other rank, and returns its message. Fails if none comes in time."""
        self._outbox.send(what)
        if not self._inbox.poll(seconds):
            raise CheckFailed(f"rank {self.number} waits for the other in vain", kind=Kind.TIMEOUT)
        if (theirs := self._inbox.recv()) == _RAISED:
            raise Abandoned
        self._last_met = time.monotonic()
        return theirs

    def _agree(self, what: str) -> None:
        """Fails unless the other rank is about to do the same thing."""
        if self._exchange(what, self._patience + _LAG * (time.monotonic() - self._last_met)) != what:
            raise CheckFailed(
                "the ranks' collectives do not match, so a real run would hang or abort",
                "does a branch or a size depend on the rank's own rows?",
            )

    def _before(self, collective: Collective) -> None:
        """Records a collective that is about to be issued, and makes sure that the other rank issues it too."""
        self.has_sent = True
        self.module_has_sent |= bool(collective.line)
        self.module_exchanges_sizes |= bool(collective.line and _EXCHANGE_OF_SIZES.match(collective.what))
        self._last = str(collective)
        self._whereabouts.write_text(self._last)
        if collective.is_joint:
            self._agree(collective.what)

    def end_step(self) -> None:
        self._whereabouts.write_text(f"{self._last}; then it ended the step")
        self._agree("the end of a step")

    def _join(self, store: str, number: int, size: int) -> None:
        distributed.join_group(self._device, self.folder / store, number, size, self._patience)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Runs the block in a process group of one, since a collective raises where there is no group."""
        try:
            self._join(f"before{self.number}", 0, 1)
            yield
        except CheckFailed as failure:
            if distributed.is_broken_wait(failure):
                if self._inbox.poll() and self._inbox.recv() == _RAISED:
                    raise Abandoned from None
                failure.kind = Kind.TIMEOUT
            raise
        finally:
            self._outbox.send(_RAISED)
            distributed.leave_group()

    @contextmanager
    def together(self) -> Iterator[None]:
        """Runs the block in a group with the other rank. Use it once, inside `alone`."""
        self._exchange("ready", None)  # A slow start is no hang.
        self._join("together", self.number, distributed.RANKS)
        self._whereabouts.write_text(self._last)
        self._agree("joined")
        with watching_collectives(self._before):
            yield
        self.end_step()
        self._whereabouts.unlink()
        self._join(f"after{self.number}", 0, 1)
