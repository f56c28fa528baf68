"""A case: one sample of one entry, on one device, in one dtype and mode. A verdict depends on nothing else."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from gradspec._backends.devices import Device
from gradspec._core.calls import FunctionInput
from gradspec._core.errors import NotApplicable
from gradspec._core.tolerances import Tolerance
from gradspec._spec.declarations import CustomGradient
from gradspec._spec.entry import ModuleInfo, call_sample_function
from gradspec._spec.samples import ErrorModuleInput, ModuleInput


def _no_samples(**_: Any) -> Mapping[str, Any]:
    return {}


@attrs.frozen(kw_only=True, eq=False)
class Case:
    """Everything that decides a check's verdict."""

    entry: ModuleInfo
    sample: ModuleInput
    device: Device
    dtype: torch.dtype
    training: bool
    #: Seeds the module's random numbers, the cotangents, and whatever else the check draws.
    seed: int
    #: The same for all checks of the sample. See `weights_seed`.
    sample_seed: int | None = None
    #: If the module is a submodule of a larger one: what goes in front of its parameters' names there.
    prefix: str = ""
    #: Whether the entry holds a module that another case has built, and none of the user's own.
    is_internal_copy: bool = False
    #: Which of several devices of one type.
    device_index: int = 0
    #: From the user's rules.
    tolerance: Tolerance | None = None
    #: Whether that replaces the usual bounds on gradients, as the arguments of gradcheck do.
    is_tolerance_strict: bool = False
    sample_name: str = "default"
    #: Makes all samples of the test again, by name. It takes another `draw` of their values, `seed` or `dtype`.
    samples: Callable[..., Mapping[str, Any]] = _no_samples
    #: Which of a check's several cases on one sample, such as the name of a law.
    part: str | None = None
    #: For the check `errors`: what the sample must raise.
    error: ErrorModuleInput | None = None
    #: The folder of `--against`.
    snapshots: str | None = None
    #: Whether an operator that a device runs on the CPU is a failure.
    forbid_fallback: bool = False
    #: Whether the user has called `torch.set_default_device`. The case's device is then the default inside each step.
    sets_default_device: bool = False
    #: The random cotangents that recent steps have used. Most steps of a check need the same ones.
    recent_cotangents: dict[Any, Tensor] = attrs.field(factory=dict, init=False, repr=False)

    @classmethod
    def of_instance(cls, entry: ModuleInfo, training: bool, **fields: Any) -> Case:
        """Returns the case of an entry with one sample and one dtype."""
        (sample,) = call_sample_function(entry.module_inputs_func, entry, entry.dtypes[0], training)
        return cls(entry=entry, sample=sample, dtype=entry.dtypes[0], training=training, **fields)

    @property
    def weights_seed(self) -> int:
        """The seed of the weights and their perturbation. Checks of one sample share it, and so can share that work."""
        return self.seed if self.sample_seed is None else self.sample_seed

    @property
    def call(self) -> FunctionInput:
        """The sample's forward arguments. Without any, the case ends as skipped."""
        if self.sample.forward_input is None:
            raise NotApplicable("the sample has no forward input")
        return self.sample.forward_input

    @property
    def path(self) -> str:
        """The module's name in the larger one. It is empty for the entry's own module."""
        return self.prefix.removesuffix(".")

    @property
    def place(self) -> torch.device:
        """Where the case's tensors go."""
        return self.device.torch_device(self.device_index)

    @property
    def custom_gradients(self) -> tuple[CustomGradient, ...]:
        """What the entry and the sample declare."""
        return self.entry.custom_gradients + self.sample.custom_gradients

    @property
    def computes_in_place(self) -> bool:
        """Whether results are compared on the device. On a lazy one that would compile, and it needs float64."""
        return not self.device.lazy and torch.float64 not in self.device.missing_dtypes

    def copies_of(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Returns detached copies, on the device where they can be compared."""
        if self.computes_in_place:
            return [tensor.detach().clone() for tensor in tensors]
        return self.device.fetch(tensors)
