"""Records a small fingerprint of what goes into and out of each submodule, forward and backward."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor, nn

from gradspec._core import trees
from gradspec._core.dtypes import is_inexact
from gradspec._core.tensors import as_real_vector, is_plain

# The distance between two fingerprints estimates that between the tensors to about 1 / sqrt(2 * bins), here 18%.
# That is plenty to tell rounding from a wrong formula, which lie orders of magnitude apart.
_BINS = 16
# A recurrent cell may be called many thousand times. A bug shows in the first calls too.
_MOST_CALLS = 2000
_MOST_TENSORS_OF_A_CALL = 4


@attrs.frozen
class Fingerprint:
    """A count sketch of a tensor: its elements get fixed random signs, and are summed into a few bins."""

    size: int
    #: The norm does not depend on the order of the elements, and the bins do.
    norm: float
    bins: tuple[float, ...] = attrs.field(converter=tuple)

    @classmethod
    def of(cls, tensor: Tensor) -> Fingerprint:
        # NumPy does the work, out of sight of the torch modes under which the module may be running.
        values = as_real_vector(tensor.detach().cpu()).resolve_neg().numpy()
        values = np.nan_to_num(values, nan=math.pi, posinf=math.e, neginf=-math.e)  # Masks hold infinities.
        signed = np.zeros(math.ceil(len(values) / _BINS) * _BINS)
        signed[: len(values)] = values * np.where(np.random.RandomState(0).rand(len(values)) < 0.5, -1, 1)
        return cls(len(values), float(np.linalg.norm(values)), signed.reshape(-1, _BINS).sum(0).tolist())

    def distance(self, other: Fingerprint) -> float:
        """Estimate the norm of the two tensors' difference, as a share of the larger one's norm."""
        if self.size != other.size:
            return math.inf
        return math.dist(self.bins, other.bins) / (max(self.norm, other.norm) or 1.0)


@attrs.define(eq=False)
class LayerCall:
    """One call of a submodule. Only floating-point tensors are recorded."""

    path: str
    class_name: str
    inputs: list[Fingerprint]
    outputs: list[Fingerprint] = attrs.Factory(list)
    #: By the position of the tensor. One that got no gradient is absent.
    input_gradients: dict[int, Fingerprint] = attrs.Factory(dict)
    output_gradients: dict[int, Fingerprint] = attrs.Factory(dict)
    #: A trace lists calls as they end, so the calls inside this one are those from this position up to its own.
    first_inner: int = 0

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> LayerCall:
        """Undo `attrs.asdict` and a round trip through JSON."""
        converted: dict[str, Any] = {}
        for name in ("inputs", "outputs"):
            converted[name] = [Fingerprint(**fingerprint) for fingerprint in fields[name]]
        for name in ("input_gradients", "output_gradients"):
            converted[name] = {int(index): Fingerprint(**fingerprint) for index, fingerprint in fields[name].items()}
        return cls(**fields | converted)


def _recordable(value: Any) -> list[Tensor]:
    tensors = [tensor for tensor in trees.tensors(value) if is_plain(tensor) and is_inexact(tensor.dtype)]
    return [tensor for tensor in tensors if tensor.numel() and not tensor.is_meta][:_MOST_TENSORS_OF_A_CALL]


def _store_gradient(gradients: dict[int, Fingerprint], position: int, gradient: Tensor | None) -> None:
    if gradient is not None and is_plain(gradient):
        gradients[position] = Fingerprint.of(gradient)


def _watch(tensors: list[Tensor], gradients: dict[int, Fingerprint]) -> list[Fingerprint]:
    """Return the fingerprints of the tensors, and have backward store those of their gradients."""
    for position, tensor in enumerate(tensors):
        if tensor.grad_fn is not None:  # A hook on a leaf, such as a parameter, would outlive the step.
            tensor.register_hook(functools.partial(_store_gradient, gradients, position))
    return [Fingerprint.of(tensor) for tensor in tensors]


class _Tracer:
    def __init__(self) -> None:
        self.finished: list[LayerCall] = []
        self._running: list[LayerCall] = []

    def before(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if len(self.finished) >= _MOST_CALLS:
            return None
        # With a view of its own, a layer's input gets only this layer's gradient, and not that of a skip connection.
        views = {
            id(value): value.view_as(value)
            for value in (*args, *kwargs.values())
            if type(value) is Tensor and is_plain(value) and value.requires_grad
        }
        args = tuple(views.get(id(value), value) for value in args)
        kwargs = {name: views.get(id(value), value) for name, value in kwargs.items()}
        call = LayerCall(path, type(module).__name__, [], first_inner=len(self.finished))
        call.inputs = _watch(_recordable((args, kwargs)), call.input_gradients)
        self._running.append(call)
        return args, kwargs

    def after(self, path: str, _module: nn.Module, _args: Any, result: Any) -> None:
        if self._running and self._running[-1].path == path:
            call = self._running.pop()
            call.outputs = _watch(_recordable(result), call.output_gradients)
            self.finished.append(call)


@contextlib.contextmanager
def tracing_layers(module: nn.Module) -> Iterator[list[LayerCall]]:
    """Record the calls of a module and its submodules inside the block, in the order in which they end."""
    tracer = _Tracer()
    with contextlib.ExitStack() as hooks:
        for path, layer in module.named_modules():
            if not isinstance(layer, torch.jit.ScriptModule):  # Those take no hooks.
                before = functools.partial(tracer.before, path)
                hooks.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
                hooks.enter_context(layer.register_forward_hook(functools.partial(tracer.after, path)))
        yield tracer.finished
