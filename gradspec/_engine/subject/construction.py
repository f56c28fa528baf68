"""Constructs a sample's module, and gives it a dtype and a mode."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import attrs
import torch
from torch import nn

from gradspec._backends.xla import unpatched
from gradspec._core.calls import FunctionInput, invoke, sent_to
from gradspec._core.errors import UsageError, entry_code, must_work
from gradspec._core.rng import derive_seed, seed_globals
from gradspec._modules.attributes import device_types, is_lazy
from gradspec._modules.casting import cast_module, make_complex
from gradspec._modules.cloning import CopyOf, copy_constructor_call
from gradspec._modules.constructors import constructor_parameters
from gradspec._modules.saved_state import preserving
from gradspec._modules.uninitialized_weights import constructed_with_values, fill_garbage
from gradspec._spec.samples import ModuleInput


def _awaits_first_call(module: nn.Module) -> bool:
    """A lazy module with no tensor to make still changes its class then."""
    return is_lazy(module) or any("_initialize_hook" in vars(each) for each in module.modules())


@attrs.frozen
class Constructor:
    maker: Any
    sample: ModuleInput
    dtype: torch.dtype
    training: bool
    seed: int
    #: Collects what is worth saying about the weights.
    remarks: dict[str, None] = attrs.Factory(dict)
    #: Collects the names of the weights that it leaves as `torch.empty` made them.
    unfilled: dict[str, None] = attrs.Factory(dict)
    #: A copy of an instance that is on such a device stays there. All else is built on the CPU.
    may_stay_on: str = "cpu"

    @property
    def is_instance(self) -> bool:
        """Whether there is no constructor, only a module to copy."""
        return isinstance(self.maker, CopyOf)

    def takes(self, name: str) -> bool:
        return name in constructor_parameters(self.maker)

    def construct(self, number: int = 0, call: FunctionInput | None = None, /, **overrides: Any) -> nn.Module:
        """The constructor's own result: no cast, no mode, no first call."""
        call = call or copy_constructor_call(self.sample.constructor_input)
        args = list(call.args)
        for given in (*args, *call.kwargs.values()):
            if isinstance(given, nn.Module) and not self.is_instance:
                self.remarks.update(dict.fromkeys(fill_garbage(given, self.seed)))
        for at, name in enumerate(list(constructor_parameters(self.maker))[: len(args)] if overrides else ()):
            if name in overrides:
                args[at] = overrides.pop(name)
        seed_globals(derive_seed(self.seed, "weights", number))
        module = unpatched(self.maker)(*args, **call.kwargs | overrides)
        if not isinstance(module, nn.Module):
            raise UsageError(f"the constructor returned a {type(module).__name__}, not an nn.Module")
        is_elsewhere = self.is_instance and device_types(module) - {self.may_stay_on}
        return module.cpu() if is_elsewhere else module

    def prepare(self, module: nn.Module) -> nn.Module:
        """An instance keeps its modes, and its mix of dtypes unless another dtype is asked for."""
        with must_work("casting the module"):
            if not self.is_instance or self.maker.dtype != self.dtype:
                cast_module(module, self.dtype)
            if not self.is_instance:
                module.train(self.training)
        return module

    def _constructed_with_values(self, number: int, overrides: dict[str, Any]) -> nn.Module:
        construct = functools.partial(self.construct, number, **overrides)
        if self.is_instance:
            module = construct()
            remarks = fill_garbage(module, self.seed)
        else:
            module, filled, remarks = constructed_with_values(construct, derive_seed(self.seed, number))
            self.unfilled.update(dict.fromkeys(filled))
        self.remarks.update(dict.fromkeys(remarks))
        return module

    def build(self, number: int = 0, materialize: bool = True, **overrides: Any) -> nn.Module:
        makes_complex = self.dtype.is_complex and self.takes("dtype")
        with entry_code("the constructor"):
            module = self._constructed_with_values(number, ({"dtype": self.dtype} if makes_complex else {}) | overrides)
        self.prepare(module)
        if self.sample.forward_input is None:
            return module
        if materialize and _awaits_first_call(module):
            with must_work("the first call of a lazy module"):
                self._call_quietly(module)
        if self.dtype.is_complex and not makes_complex and not self.is_instance and not self._accepts_call(module):
            make_complex(module, self.dtype)
        return module

    def _call_quietly(self, module: nn.Module) -> None:
        """In eval mode, which leaves running statistics alone."""
        assert self.sample.forward_input is not None
        modes = [(each, each.training) for each in module.modules()]
        place = torch.device(self.may_stay_on if self.may_stay_on in device_types(module) else "cpu")
        try:
            module.eval()
            with torch.no_grad():
                invoke(module, sent_to(place, self.sample.forward_input))
        finally:
            for each, training in modes:
                each.training = training

    def _accepts_call(self, module: nn.Module) -> bool:
        with contextlib.suppress(Exception), preserving(module):
            self._call_quietly(module)
            return True
        return False
