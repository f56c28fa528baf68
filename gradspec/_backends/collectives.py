"""Sees each collective before it is issued, whether it comes from Python, from DDP's reducer or from a DTensor."""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from gradspec._core import trees
from gradspec._core.dtypes import dtype_name
from gradspec._core.user_code import is_users_file

_POINT_TO_POINT = ("send", "recv", "recv_any_source")
# In these, the ranks may rightly give tensors of other sizes.
_UNEVEN = ("alltoall", "alltoall_base", "gather", "scatter", "barrier", "monitored_barrier")
_WRAPPERS = ("torch.distributed.fsdp", "torch.nn.parallel")


class Collective(NamedTuple):
    """One collective operation that a rank is about to issue."""

    #: The name, size, dtype and root, on which the ranks must agree.
    what: str
    #: The user's `file:number`, or nothing if a wrapper issues it.
    line: str = ""
    #: Whether every rank must issue it.
    is_joint: bool = True

    def __str__(self) -> str:
        return f"{self.what} at {self.line}" if self.line else f"{self.what}, by torch itself"


def _issuing_line() -> str:
    """Return `file:number` of the user's code that issues the collective, or "" if DDP, FSDP or gradspec does."""
    for frame, number in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").startswith((*_WRAPPERS, "gradspec._engine", "gradspec._checks")):
            break
        file = frame.f_code.co_filename
        if is_users_file(file) or file.startswith("<"):  # The second is code that was typed at a prompt.
            return f"{file}:{number}"
    return ""


def _described(name: str, arguments: dict[str, Any]) -> Collective:
    """Describe a call of a c10d operator by what all ranks must agree on: its name, size, dtype and root."""
    what = name
    if name not in _UNEVEN:
        tensors = trees.tensor_values(next(iter(arguments.values())))
        what += f" of {sum(tensor.numel() for tensor in tensors)} {dtype_name(tensors[0].dtype)} elements"
    if "root_rank" in arguments:
        what += f" with root {arguments['root_rank']}"
    return Collective(what, _issuing_line(), name not in _POINT_TO_POINT)


@contextmanager
def watching_collectives(before: Callable[[Collective], None]) -> Iterator[None]:
    """A context that calls `before` ahead of each collective in a group of several ranks.

    It registers kernels for c10d's operators alone, since a dispatch mode would change how every other operator runs.
    """

    def kernel(operator: Any, keys: Any, *args: Any) -> Any:
        arguments = dict(zip((formal.name for formal in operator._schema.arguments), args, strict=False))
        if dist.ProcessGroup.unbox(arguments["process_group"]).size() > 1:
            before(_described(operator.overloadpacket.__name__.strip("_"), arguments))
        return operator.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args)

    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::")]
    with torch.library._scoped_library("c10d", "IMPL") as library:
        for operator in map(torch._library.utils.lookup_op, names):
            if any(formal.name == "process_group" for formal in operator._schema.arguments):
                library.impl(operator, functools.partial(kernel, operator), "BackendSelect", with_keyset=True)
        yield
