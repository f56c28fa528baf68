"""Constructs a sample's module, and gives it a dtype and a mode."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import attrs
import torch
from torch import nn

from gradspec._backends.registry import known_devices
from gradspec._backends.xla import unpatched
from gradspec._core.calls import FunctionInput, invoke, sent_to
from gradspec._core.errors import UsageError, entry_code, must_work
from gradspec._core.rng import derive_seed, seed_globals
from gradspec._modules.attributes import device_types, is_lazy
from gradspec._modules.casting import cast_module, make_complex
from gradspec._modules.cloning import CopyOf, copy_constructor_call
from gradspec._modules.constructors import constructor_parameters
from gradspec._modules.saved_state import preserving
from gradspec._modules.uninitialized_weights import Remarks, constructed_with_values, fill_garbage
from gradspec._spec.samples import ModuleInput


def _awaits_first_call(module: nn.Module) -> bool:
    """Whether the module is lazy. One with no tensor to make still changes its class at the first call."""
    return any("_initialize_hook" in vars(layer) for layer in module.modules()) or is_lazy(module)


@attrs.frozen
class Constructor:
    """Makes the module of one sample, with the same weights every time."""

    #: The class, or a function that returns a module.
    maker: Any
    sample: ModuleInput
    dtype: torch.dtype
    training: bool
    seed: int
    #: Collects what is worth saying about the weights.
    remarks: Remarks = attrs.Factory(dict)
    #: Collects the names of the weights that the constructor leaves as `torch.empty` made them.
    unfilled: dict[str, None] = attrs.Factory(dict)
    #: A module that is made on this type of device stays there. One on another device is moved to the CPU.
    may_stay_on: str = "cpu"
    #: Whether the arguments are known to be valid, so that an exception is the module's bug and not the entry's.
    has_valid_arguments: bool = False
    #: Collects the types of the accelerators on which the maker puts its weights.
    _accelerators: set[str] = attrs.Factory(set)

    @property
    def is_instance(self) -> bool:
        """Whether there is no constructor, only a module to copy."""
        return isinstance(self.maker, CopyOf)

    def takes(self, name: str) -> bool:
        """Whether the constructor has a parameter of that name."""
        return name in constructor_parameters(self.maker)

    def _arguments(self, call: FunctionInput | None, overrides: dict[str, Any]) -> FunctionInput:
        """Returns the constructor's arguments, with each override at the position or under the keyword that it has."""
        call = call or copy_constructor_call(self.sample.constructor_input)
        for given in (*call.args, *call.kwargs.values()):
            if isinstance(given, nn.Module) and not self.is_instance:
                self.remarks.update(fill_garbage(given, self.seed))
        if not overrides:
            return call
        args = list(call.args)
        keywords = dict(overrides)
        for position, name in enumerate(list(constructor_parameters(self.maker))[: len(args)]):
            if name in keywords:
                args[position] = keywords.pop(name)
        return FunctionInput(*args, **call.kwargs | keywords)

    def _make(self, number: int, arguments: FunctionInput) -> nn.Module:
        """Seeds the generators, and calls the maker."""
        seed = derive_seed(self.seed, "weights", number)
        seed_globals(seed)
        for name in self._accelerators & known_devices().keys():
            known_devices()[name].seed(seed)
        module = invoke(unpatched(self.maker), arguments)
        if not isinstance(module, nn.Module):
            raise UsageError(f"the constructor returned a {type(module).__name__}, not an nn.Module")
        return module

    def construct(self, number: int = 0, call: FunctionInput | None = None, /, **overrides: Any) -> nn.Module:
        """Returns the constructor's own result: no cast, no mode, no first call. Each `number` gives other weights."""
        module = self._make(number, self._arguments(call, overrides))
        places = device_types(module)
        if self.is_instance:
            return module.cpu() if places - {self.may_stay_on} else module
        accelerators = places - {"cpu", "meta"}
        if accelerators - self._accelerators:
            # The weights may have come from a generator that was not seeded. Seeding every device could start it.
            self._accelerators.update(accelerators)
            module = self._make(number, self._arguments(call, overrides))
        return module.cpu() if accelerators - {self.may_stay_on} else module

    def prepare(self, module: nn.Module) -> nn.Module:
        """Casts the module and sets its mode. An instance keeps its modes, and its dtypes unless another is wanted."""
        with must_work("casting the module"):
            if not self.is_instance or self.maker.dtype != self.dtype:
                cast_module(module, self.dtype)
            if not self.is_instance:
                module.train(self.training)
        return module

    def _constructed_with_values(self, number: int, overrides: dict[str, Any]) -> nn.Module:
        """Constructs the module, and fills the weights that hold uninitialised memory."""
        construct = functools.partial(self.construct, number, **overrides)
        if self.is_instance:
            module = construct()
            remarks = fill_garbage(module, self.seed)
        else:
            module, filled, remarks = constructed_with_values(construct, derive_seed(self.seed, number))
            self.unfilled.update(dict.fromkeys(filled))
        self.remarks.update(remarks)
        return module

    def build(self, number: int = 0, materialize: bool = True, **overrides: Any) -> nn.Module:
        """Returns the module in the case's dtype and mode. With `materialize`, a lazy one has had its first call."""
        is_made_complex = self.dtype.is_complex and self.takes("dtype")
        if is_made_complex:
            overrides = {"dtype": self.dtype} | overrides
        reporting = must_work if self.has_valid_arguments else entry_code
        with reporting("the constructor"):
            module = self._constructed_with_values(number, overrides)
        self.prepare(module)
        if self.sample.forward_input is None:
            return module
        if materialize and _awaits_first_call(module):
            with must_work("the first call of a lazy module"):
                self._call_quietly(module)
        may_need_complex_weights = self.dtype.is_complex and not is_made_complex and not self.is_instance
        if may_need_complex_weights and not self._accepts_call(module):
            make_complex(module, self.dtype)
        return module

    def _call_quietly(self, module: nn.Module) -> None:
        """Calls the module on the sample in eval mode, which leaves running statistics alone."""
        assert self.sample.forward_input is not None
        modes = [(layer, layer.training) for layer in module.modules()]
        place = torch.device(self.may_stay_on if self.may_stay_on in device_types(module) else "cpu")
        try:
            module.eval()
            with torch.no_grad():
                invoke(module, sent_to(place, self.sample.forward_input))
        finally:
            for layer, training in modes:
                layer.training = training

    def _accepts_call(self, module: nn.Module) -> bool:
        """Whether the module runs on the sample as it is."""
        with contextlib.suppress(Exception), preserving(module):
            self._call_quietly(module)
            return True
        return False
