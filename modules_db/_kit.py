"""What the families share: a maker of tiny tensors, and a short way to write an entry."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import attrs
import torch
from torch import Tensor

import gradspec
from gradspec import ErrorModuleInput, FunctionInput, ModuleInfo, ModuleInput, make_tensor
from modules_db._options import AsSampled, options_of
from modules_db.faults import KNOWN_FAULTS

call = FunctionInput
FULL = gradspec.floating_types()
REAL = gradspec.floating_types_and(torch.bfloat16, torch.float16)
NO_FLOAT16 = gradspec.floating_types_and(torch.bfloat16)
REAL_AND_COMPLEX = (*REAL, torch.complex64)
Reference = Callable[..., Any]


@attrs.frozen
class Maker:
    """`t(2, 3)` is a differentiable tensor with values from -2 to 2."""

    device: Any
    dtype: torch.dtype
    requires_grad: bool
    training: bool

    def __call__(self, *shape: int, low: float = -2, high: float = 2) -> Tensor:
        return make_tensor(
            shape, device=self.device, dtype=self.dtype, low=low, high=high, requires_grad=self.requires_grad
        )

    def fixed(self, *shape: int, low: float = -2, high: float = 2) -> Tensor:
        return self(*shape, low=low, high=high).detach()

    def of(self, values: Tensor) -> Tensor:
        return values.detach().to(self.device, self.dtype).requires_grad_(self.requires_grad)

    def ints(self, high: int, *shape: int) -> Tensor:
        return make_tensor(shape, device=self.device, dtype=torch.int64, low=0, high=high)

    def exactly(self, values: Any) -> Tensor:
        return torch.tensor(values, device=self.device)

    def signs(self, *shape: int) -> Tensor:
        """Both signs, in turn."""
        return (1 - 2 * (torch.arange(torch.Size(shape).numel()) % 2)).view(shape).to(self.device, self.dtype)


@attrs.frozen
class Sample:
    """`is_random`: it draws numbers that the reference cannot follow."""

    init: FunctionInput
    inputs: FunctionInput
    is_random: bool = False
    custom_gradients: tuple[gradspec.CustomGradient, ...] = ()
    autodiff: gradspec.Autodiff | None = None


def sample(init: FunctionInput, *args: Any, **kwargs: Any) -> Sample:
    return Sample(init, call(*args, **kwargs))


Samples = Callable[[Maker], dict[str, Sample]]
Errors = Callable[[Maker], Iterable[ErrorModuleInput]]


def refuses(desc: str, init: FunctionInput, inputs: FunctionInput | None, kind: Any, pattern: str) -> ErrorModuleInput:
    """With no forward inputs, it is the constructor that must raise."""
    stage = gradspec.ModuleErrorEnum.FORWARD_ERROR if inputs else gradspec.ModuleErrorEnum.CONSTRUCTION_ERROR
    return ErrorModuleInput(ModuleInput(init, inputs, desc), error_on=stage, error_type=kind, error_regex=pattern)


def takes(module_cls: Any, option: str) -> bool:
    return option in inspect.signature(module_cls.__init__).parameters


def _as_sampled(
    reference: Reference, options: dict[str, Any], module: torch.nn.Module, _params: Any, /, *args: Any, **kwargs: Any
) -> Any:
    return reference(AsSampled(module, options), *args, **kwargs)


def _reference_for(made: Sample, module_cls: Any, reference: Reference, training: bool) -> Reference | None:
    if made.is_random and training:
        return None
    return functools.partial(_as_sampled, reference, options_of(module_cls, made.init))


def _inputs(
    module_cls: Any,
    samples: Samples,
    reference: Reference,
    _entry: ModuleInfo,
    device: Any,
    dtype: torch.dtype,
    requires_grad: bool,
    training: bool = True,
    **_: Any,
) -> list[ModuleInput]:
    return [
        ModuleInput(
            each.init,
            each.inputs,
            name,
            _reference_for(each, module_cls, reference, training),
            batched="no_batch" not in name,
            autodiff=each.autodiff,
            custom_gradients=each.custom_gradients,
        )
        for name, each in samples(Maker(device, dtype, requires_grad, training)).items()
    ]


def _error_inputs(
    errors: Errors,
    _entry: ModuleInfo,
    device: Any,
    dtype: torch.dtype,
    requires_grad: bool,
    training: bool = True,
    **_: Any,
) -> list[ErrorModuleInput]:
    return list(errors(Maker(device, dtype, requires_grad, training)))


def entry(
    module_cls: Any, reference: Reference, samples: Samples, errors: Errors | None = None, **options: Any
) -> ModuleInfo:
    """`reference(module, *args, **kwargs)`. A sample with `no_batch` in its name lacks the axis `batch_dim`."""
    # Each dtype costs XLA a compilation for each sample and check.
    options = {"dtypes": REAL, "device_dtypes": {"xla": torch.float32}, "batch_dim": 0, **options}
    options.setdefault("train_and_eval_differ", False)
    options["module_inputs_func"] = functools.partial(_inputs, module_cls, samples, reference)
    options["module_error_inputs_func"] = errors and functools.partial(_error_inputs, errors)
    name = ModuleInfo(module_cls, **options).name
    own = options.pop("skips", ())
    return ModuleInfo(module_cls, skips=[*own, *(rule for rule in KNOWN_FAULTS if name in rule.entry)], **options)
