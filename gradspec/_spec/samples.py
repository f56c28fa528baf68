"""Samples: what to construct a module with, and what to call it with."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from gradspec._core import trees
from gradspec._core.calls import FunctionInput, copy_call
from gradspec._core.errors import UsageError
from gradspec._spec import declarations
from gradspec._spec import validation as v
from gradspec._spec.declarations import Autodiff, CustomGradient

_QUICK_CHECKS = ("forward", "unused", "snapshot")


@attrs.frozen
class _Reference:
    """Calls a user's `fn(module, params, *args, **kwargs)` on copies of the inputs."""

    function: Callable[..., Any]

    def __call__(self, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        call = copy_call(FunctionInput(*args, **kwargs))
        return self.function(module, list(module.parameters()), *call.args, **call.kwargs)


def _as_reference(function: Any) -> Any:
    return _Reference(function) if callable(function) and not isinstance(function, _Reference) else function


@attrs.define(eq=False)
class ModuleInput:
    """One sample: what to construct a module with, and what to call it with.

    Args:
        constructor_input: The constructor's arguments.
        forward_input: The arguments of forward.
        desc: The sample's name. Without one it is `default`, with `#2`, `#3` on repeats.
        reference_fn: Written `fn(module, params, *args, **kwargs)`. The attribute is called without `params`.
        batched: False for a sample without the entry's batch axis.
        autodiff: Replaces the entry's declaration.
        custom_gradients: Are added to the entry's.
        quick: True for a sample that gets only the checks `forward`, `unused` and `snapshot`. It suits one that runs
            the same code as another sample, or that is there to show a crash.

    Examples:
        >>> sample = ModuleInput(FunctionInput(3, 2, bias=False), FunctionInput(randn(4, 3)), desc="no_bias")
        >>> run(ModuleInfo(nn.Linear, samples=[sample]), checks="grad", devices="cpu").results[0].sample
        'no_bias'
    """

    constructor_input: FunctionInput = attrs.field(
        validator=v.must_be("a FunctionInput", lambda value: isinstance(value, FunctionInput))
    )
    forward_input: FunctionInput | None = attrs.field(
        default=None, validator=v.must_be("a FunctionInput", lambda value: isinstance(value, FunctionInput | None))
    )
    desc: str = attrs.field(default="", validator=v.must_be("text", lambda value: isinstance(value, str)))
    reference_fn: Callable[..., Any] | None = attrs.field(
        default=None, converter=_as_reference, validator=v.optional_callable
    )
    batched: bool = attrs.field(default=True, kw_only=True, validator=v.boolean)
    autodiff: Autodiff | None = attrs.field(default=None, kw_only=True, validator=declarations.optional_autodiff)
    custom_gradients: tuple[CustomGradient, ...] = attrs.field(
        default=(), kw_only=True, converter=v.as_tuple, validator=declarations.custom_gradients
    )
    quick: bool = attrs.field(default=False, kw_only=True, validator=v.boolean)

    def __attrs_post_init__(self) -> None:
        for call in filter(None, (self.constructor_input, self.forward_input)):
            trees.require_sane((call.args, call.kwargs))


def gets_check(sample: object, check: str) -> bool:
    """Return whether the check of this name runs on the sample."""
    return check in _QUICK_CHECKS or not getattr(sample, "quick", False)


def reference_call(sample: ModuleInput, module: torch.nn.Module) -> Callable[..., Any]:
    """The sample's reference on the very tensors that it is given, so that autograd can follow it."""
    reference = sample.reference_fn
    assert isinstance(reference, _Reference)
    return lambda *args, **kwargs: reference.function(module, list(module.parameters()), *args, **kwargs)


class ModuleErrorEnum(enum.Enum):
    """Where an `ErrorModuleInput` must raise: `CONSTRUCTION_ERROR` or `FORWARD_ERROR`.

    Examples:
        >>> ModuleErrorEnum("forward") is ModuleErrorEnum.FORWARD_ERROR
        True
    """

    CONSTRUCTION_ERROR = "construction"
    FORWARD_ERROR = "forward"


def _as_stage(given: Any) -> ModuleErrorEnum:
    for stage in ModuleErrorEnum:
        if getattr(given, "name", given) in (stage.name, stage.value):
            return stage
    raise UsageError(f"error_on must be 'construction' or 'forward', not {given!r}")


@attrs.frozen(eq=False)
class ErrorModuleInput:
    """A bad sample, and the exception that it must raise. The check `errors` tries it.

    Args:
        module_error_input: The sample.
        error_on: `"construction"`, `"forward"` or a `ModuleErrorEnum`.
        error_type: The exception's class.
        error_regex: A pattern that its message must hold.

    Examples:
        >>> def bad_inputs(module_info, device, dtype, requires_grad, **kwargs):
        ...     return [ErrorModuleInput(ModuleInput(FunctionInput(p=2)), error_type=ValueError, error_regex="between")]
        >>> entry = ModuleInfo(nn.Dropout, inputs=randn(3), module_error_inputs_func=bad_inputs)
        >>> run(entry, checks="errors", devices="cpu").ok
        True
    """

    module_error_input: ModuleInput = attrs.field(
        validator=v.must_be("a ModuleInput", lambda value: isinstance(value, ModuleInput))
    )
    error_on: ModuleErrorEnum = attrs.field(
        default=ModuleErrorEnum.CONSTRUCTION_ERROR, kw_only=True, converter=_as_stage
    )
    error_type: type[BaseException] = attrs.field(
        default=RuntimeError, kw_only=True, validator=v.must_be("an exception class", v.is_exception_type)
    )
    error_regex: str = attrs.field(default="", kw_only=True, validator=v.pattern)

    @property
    def desc(self) -> str:
        return self.module_error_input.desc


def sample_names(descriptions: Sequence[str]) -> list[str]:
    """A distinct name for each sample: its `desc` or "default", with `#2`, `#3` on repeats."""
    seen: Counter[str] = Counter()
    names: dict[str, None] = {}
    for description in descriptions:
        name = base = description or "default"
        while name in names:
            seen[base] += 1
            name = f"{base}#{seen[base] + 1}"
        names[name] = None
    return list(names)


def no_batch_dim_reference_fn(
    module: torch.nn.Module,
    _params: Sequence[Tensor],
    /,
    *args: Any,
    batch_first: bool = True,
    kwargs_to_batchify: dict[str, int] | None = None,
    is_criterion: bool = False,
    **kwargs: Any,
) -> Any:
    """A reference for a sample without a batch axis: the module's own result on a batch of one.

    Args:
        module: The module.
        _params: Its parameters, which every reference is given.
        *args: The sample's arguments.
        batch_first: Whether the batch axis is the first or the second.
        kwargs_to_batchify: The batch axis of each keyword argument that needs one.
        is_criterion: Whether the result is a loss, which stays as it is once reduced.
        **kwargs: The sample's keywords.

    Examples:
        >>> entry = ModuleInfo(nn.Conv1d, init=(2, 3, 2), inputs=randn(2, 5), reference_fn=no_batch_dim_reference_fn)
        >>> run(entry, checks="forward", devices="cpu").ok
        True
    """
    axis = 0 if batch_first else 1

    def batched(value: Any, at: int) -> Any:
        return trees.map_tensors(lambda tensor: tensor.unsqueeze(at), value)

    axes = kwargs_to_batchify or {}
    result = module(
        *batched(args, axis),
        **{key: batched(value, axes[key]) if key in axes else value for key, value in kwargs.items()},
    )
    if is_criterion and getattr(module, "reduction", "mean") != "none":
        return result
    return trees.map_tensors(lambda tensor: tensor.squeeze(axis) if tensor.dim() else tensor, result)
