"""Makes a case of a plain function and its inputs, and runs a check on it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradspec._backends.modes import sparing_compilations
from gradspec._backends.registry import known_devices, require_device, running_on, split_index
from gradspec._core.calls import FunctionInput, call_tensors
from gradspec._core.errors import UsageError
from gradspec._core.function_module import FunctionModule
from gradspec._core.tolerances import Tolerance
from gradspec._engine import Trial
from gradspec._engine.case import Case
from gradspec._frontends.compat.closures import closed_over, in_place_entry, putting_back
from gradspec._modules.instances import instance_entry
from gradspec._spec.entry import ModuleInfo

Function = Callable[..., Any]


def bounds_of(atol: float | None, rtol: float | None) -> Tolerance | None:
    """Return the tolerance that the caller asked for, or None if it is left to be derived."""
    for bound in (atol, rtol):
        if bound is not None and not (isinstance(bound, (int, float)) and bound >= 0):
            raise UsageError(f"atol and rtol must be numbers, 0 or more, not {atol!r} and {rtol!r}")
    return None if atol is None and rtol is None else Tolerance(atol or 0.0, rtol or 0.0)


def _trial(
    entry: ModuleInfo, tensors: Iterable[Tensor], device: str | None, training: bool, bounds: Tolerance | None
) -> Trial:
    places = [tensor.device for tensor in tensors if tensor.device.type in known_devices().keys() - {"cpu"}]
    name, index = split_index(device or next(iter(places), "cpu"))
    chosen = require_device(name)
    return Trial.of(
        Case.of_instance(
            entry,
            training,
            device=chosen,
            device_index=index,
            seed=0,
            tolerance=bounds,
            is_tolerance_strict=bounds is not None,
        )
    )


def function_trial(
    func: Function, call: FunctionInput, device: str | None = None, bounds: Tolerance | None = None, **options: Any
) -> Trial:
    if not callable(func):
        raise UsageError(f"func must be callable, not {func!r:.80}")
    module = func if isinstance(func, nn.Module) else FunctionModule(func)
    return _trial(instance_entry(module, call, **options), call_tensors(call), device, module.training, bounds)


@contextmanager
def differentiable_trial(
    func: Function, call: FunctionInput, bounds: Tolerance | None = None, target: Sequence[Tensor] = (), **options: Any
) -> Iterator[Trial]:
    """Yield a running trial for checking the gradients of `func`.

    It varies copies of the inputs. A `target`, or inputs that `func` closes over, are varied in place and restored.
    """
    if not target and not any(tensor.requires_grad for tensor in call_tensors(call)):
        raise UsageError("no input requires grad, so there is no gradient to check")
    in_place = target or (closed_over(func, call) if callable(func) and not isinstance(func, nn.Module) else [])
    with putting_back(in_place):
        if in_place:
            trial = _trial(in_place_entry(func, call, in_place, **options), in_place, None, True, bounds)
        else:
            trial = function_trial(func, call, bounds=bounds, **options)
        with running(trial):
            yield trial


@contextmanager
def running(trial: Trial) -> Iterator[None]:
    # In this order, since inference_mode resets what a device may set.
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        running_on(trial.device, trial.case.device_index),
        sparing_compilations(),
    ):
        yield
