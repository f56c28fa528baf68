"""Runs a module once, and records its outputs, gradients and buffers on the CPU."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import attrs
import numpy as np
import torch
from torch import Tensor, nn

from gradspec._backends.autograd import backward
from gradspec._backends.devices import Device
from gradspec._backends.draws import math_attention
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, map_call, named_tensors
from gradspec._core.dtypes import is_inexact
from gradspec._core.errors import must_work
from gradspec._core.rng import derive_seed, seed_globals
from gradspec._core.tensors import copy_tensor, dense, from_real_vector, is_plain, writable
from gradspec._numerics.program import Variable

Layout = Callable[[Tensor], Tensor]
Key = tuple[str, ...]
OUTPUT, GRADIENT, SECOND_ORDER, BUFFER = "output", "gradient", "second-order gradient", "buffer"


class Part(NamedTuple):
    label: str
    value: Any


@attrs.frozen(kw_only=True)
class Manner:
    """How to run a module. `order` is the highest derivative; at 0, gradients are off."""

    order: int = 1
    #: False leaves gradients on, but runs forward alone.
    backward: bool = True
    run: Callable[..., Any] | None = None
    input_layout: Layout | None = None
    cotangent_layout: Layout | None = None
    forward_context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    #: Gets the parameters' gradients on the device, and returns more tensors to record.
    afterwards: Callable[[dict[str, Tensor]], Mapping[str, Tensor]] | None = None
    #: What a wrapper puts in front of the names of parameters and buffers.
    prefix: str = ""
    replica: int = 0
    plain_attention: bool = False


@attrs.define(eq=False)
class Observation:
    """A key starts with the kind of the part. A gradient that backward did not give is zero, and in `missing`."""

    parts: dict[Key, Part]
    missing: set[str]
    #: What forward returned and was given, on the device and with their graph.
    result: Any
    arguments: FunctionInput
    leaves: dict[str, Tensor]
    #: Whether forward drew random numbers, and the draws themselves if they were recorded.
    drew: bool
    draws: list[Tensor] = attrs.Factory(list)
    #: Runs it again from the same state, with inputs and parameters moved by a relative amount.
    shaken: Callable[[float, int], Observation] | None = None

    def of_kind(self, *kinds: str) -> dict[Key, Part]:
        return {key: part for key, part in self.parts.items() if key[0] in kinds}

    def tensors(self, *kinds: str) -> dict[str, Tensor]:
        return {label: value for label, value in self.of_kind(*kinds).values() if isinstance(value, Tensor)}

    def raw_outputs(self) -> list[Tensor]:
        return trees.tensors(self.result)

    def only(self, *kinds: str) -> Observation:
        return attrs.evolve(self, parts=self.of_kind(*kinds))


@functools.lru_cache(maxsize=256)
def _weights(seed: int, name: Key, count: int) -> Tensor:
    # From NumPy, out of sight of what records torch's draws. In 128ths, which are exact in every dtype.
    steps = np.random.default_rng(derive_seed(seed, name)).integers(-128, 128, count)
    return torch.from_numpy((steps + np.where(steps < 0, -64, 64)) / 128)


def cotangent_for(output: Tensor, seed: int, name: Key) -> Tensor:
    """On the CPU. It depends on the name and the shape alone."""
    count = output.numel() * (1 + output.is_complex())
    make = _weights if count < 10_000 else _weights.__wrapped__
    return from_real_vector(make(seed, name, count).clone(), output)


def _send(tensor: Tensor, place: torch.device) -> Tensor:
    twin = copy_tensor(tensor)
    return twin if twin.device == place else twin.detach().to(place).requires_grad_(tensor.requires_grad)


def _pull(
    outputs: dict[Key, Tensor], leaves: dict[str, Tensor], seed: int, manner: Manner, keep: bool
) -> tuple[dict[str, Tensor | None], dict[str, Tensor]]:
    if not leaves:
        return {}, {}
    live = {key: dense(each) for key, each in outputs.items() if is_inexact(each.dtype) and each.requires_grad}
    seeds = {key: cotangent_for(each, seed, key).to(each.device).requires_grad_(keep) for key, each in live.items()}
    arrange = manner.cotangent_layout or (lambda tensor: tensor.clone() if keep else tensor)
    found = backward(list(live.values()), [arrange(each) for each in seeds.values()], list(leaves.values()), keep)
    named = {f"the cotangent of {'.'.join(key)}": each for key, each in seeds.items()}
    return dict(zip(leaves, found, strict=True)), named


def observe(
    module: nn.Module, call: FunctionInput, signature: Callable[..., Any], device: Device, seed: int, manner: Manner
) -> Observation:
    """Changes the module's state as any call would. `signature` gives the inputs their names."""
    call = map_call(lambda tensor: _send(tensor, device.torch_device(manner.replica)), call)
    inputs = {str(Variable("input", name)): each for name, each in named_tensors(signature, call).items()}
    parameters = {name.removeprefix(manner.prefix): each for name, each in module.named_parameters()}
    leaves = {**inputs, **{str(Variable("parameter", name)): each for name, each in parameters.items()}}
    leaves = {name: each for name, each in leaves.items() if each.requires_grad and manner.order and manner.backward}
    seed_globals(seed)
    device.seed(seed)
    before = device.rng_state()
    attention = math_attention() if manner.order > 1 or manner.plain_attention else contextlib.nullcontext()
    with torch.set_grad_enabled(manner.order > 0), attention:
        arrange = manner.input_layout or writable
        passed = map_call(lambda tensor: arrange(tensor) if is_plain(tensor) else tensor, call)
        with must_work("forward"), manner.forward_context():
            result = (manner.run or module)(*passed.args, **passed.kwargs)
        drew = not torch.equal(before, device.rng_state())
        parts = {(OUTPUT, *leaf.path): Part(leaf.label, leaf.value) for leaf in trees.leaves(result, OUTPUT)}
        outputs = {key: part.value for key, part in parts.items() if isinstance(part.value, Tensor)}
        with must_work("backward"):
            gradients, cotangents = _pull(outputs, leaves, seed, manner, keep=manner.order > 1)
        parts |= _gradient_parts(GRADIENT, gradients, leaves)
        if manner.order > 1:
            slopes: dict[Key, Tensor] = {(name,): each for name, each in gradients.items() if each is not None}
            with must_work("the backward of backward"):
                second, _ = _pull(slopes, leaves | cotangents, seed, manner, keep=False)
            parts |= _gradient_parts(SECOND_ORDER, second, leaves | cotangents)
    for name, buffer in module.named_buffers(remove_duplicate=False):
        parts[BUFFER, name.removeprefix(manner.prefix)] = Part(f"buffer '{name.removeprefix(manner.prefix)}'", buffer)
    if manner.afterwards is not None:
        given = {name: gradients.get(str(Variable("parameter", name))) for name in parameters}
        added = manner.afterwards({name: each.detach() for name, each in given.items() if each is not None})
        parts |= {("afterwards", label): Part(label, each) for label, each in added.items()}
    missing = {name for name, each in gradients.items() if each is None}
    return Observation(_fetched(parts, device), missing, result, passed, leaves, drew)


def _gradient_parts(kind: str, gradients: dict[str, Tensor | None], leaves: dict[str, Tensor]) -> dict[Key, Part]:
    def zero(name: str) -> Tensor:
        return torch.zeros(dense(leaves[name].detach()).shape, dtype=leaves[name].dtype)

    return {
        (kind, name): Part(f"{kind} of {name}", zero(name) if each is None else each)
        for name, each in gradients.items()
    }


def _fetched(parts: dict[Key, Part], device: Device) -> dict[Key, Part]:
    keys = [key for key, part in parts.items() if isinstance(part.value, Tensor)]
    with must_work("computing the results"):
        values = device.fetch([parts[key].value for key in keys])
    return parts | {key: Part(parts[key].label, dense(value)) for key, value in zip(keys, values, strict=True)}
