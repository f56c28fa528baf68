"""Finds the line of the user's code at which a CPU tensor began."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from gradspec._backends.modes import OperatorMode
from gradspec._core import trees
from gradspec._core.tensors import is_plain
from gradspec._core.user_code import users_line


class TraceCpuTensors(OperatorMode):
    """Follows each CPU tensor back to the first CPU tensor that it was computed from."""

    def __init__(self) -> None:
        super().__init__()
        #: By the id of each result: the result, which keeps that id in use, and the tensor that it goes back to.
        self._roots: dict[int, tuple[Tensor, Tensor]] = {}
        self._lines: dict[int, str] = {}
        #: The ids of the roots that are copies of tensors on a device.
        self._transfers: set[int] = set()
        #: The CPU tensor that was made last.
        self.latest: Tensor | None = None

    def root_of(self, tensor: Tensor) -> Tensor:
        """Return the first CPU tensor that this one was computed from. That may be the tensor itself."""
        return self._roots[id(tensor)][1] if id(tensor) in self._roots else tensor

    def line_of(self, tensor: Tensor) -> str:
        """Return `file:number` of the line that made the tensor's root, or "" if that was before the trace."""
        return self._lines.get(id(self.root_of(tensor)), "")

    @property
    def has_transfers(self) -> bool:
        """Whether the module copied a tensor from its device to the CPU."""
        return bool(self._transfers)

    def dispatch(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        made = [tensor for tensor in trees.tensors(result) if tensor.is_cpu and id(tensor) not in self._roots]
        if not made:
            return result
        # `torch.tensor` and `from_numpy` show their new tensor only as the argument of `lift_fresh`.
        given = [] if func.overloadpacket.__name__ == "lift_fresh" else trees.tensors((args, kwargs))
        # A tensor with no dimensions mixes with any device, so another operand is the more likely cause.
        sources = sorted((tensor for tensor in given if tensor.is_cpu), key=lambda tensor: tensor.dim() == 0)
        for tensor in made:
            self.latest = tensor
            self._roots[id(tensor)] = tensor, self.root_of(sources[0]) if sources else tensor
            if not sources:
                self._lines[id(tensor)] = users_line()
            if given and not sources and is_plain(tensor) and tensor.is_floating_point():
                self._transfers.add(id(tensor))
        return result
