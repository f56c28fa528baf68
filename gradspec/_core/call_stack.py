"""Room on the interpreter's own stack, for the deep calls that the compilers make."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

Value = TypeVar("Value")
# CPython rounds a block up to a power of two, so a frame of just over half a megabyte leaves as much again.
_SLOTS = 2**16


def with_room_to_call(function: Callable[[], Value]) -> Value:
    """`function()`, from a frame so large that the block which holds it also holds all frames below.

    From 3.11, CPython keeps frames in blocks of 16 kB, and maps and unmaps one whenever a call crosses an edge.
    A small compilation does so some hundred times.
    """
    return function()


with_room_to_call.__code__ = with_room_to_call.__code__.replace(co_stacksize=_SLOTS)
