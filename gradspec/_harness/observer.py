"""Runs a module forward and backward under given conditions, and makes an observation of it."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor, nn

from gradspec._backends.autograd import backward, change_gradients, changing_saturated_outputs, require_differentiable
from gradspec._backends.devices import Device
from gradspec._backends.draws import Draw, OtherDraws, Record, Replay, math_attention
from gradspec._core.calls import FunctionInput, invoke, map_call, named_tensors
from gradspec._core.dtypes import is_inexact
from gradspec._core.errors import must_work
from gradspec._core.rng import derive_seed, seed_globals
from gradspec._core.tensors import dense, detached_copy, from_real_vector, is_plain, writable
from gradspec._harness import variation
from gradspec._harness.observation import (
    BUFFER,
    EXTRA,
    GRADIENT,
    SECOND_ORDER,
    Key,
    Observation,
    Part,
    Parts,
    Perturbation,
    output_parts,
)
from gradspec._modules.saved_state import SavedState, preserving
from gradspec._numerics.function import Variable

Layout = Callable[[Tensor], Tensor]
Context = Callable[[], AbstractContextManager[Any]]
Extras = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]
Gradients = dict[str, Tensor | None]
# Cotangents are multiples of 1/128 from 0.5 to 1.5 in size, which every dtype holds exactly.
_COTANGENT_STEPS = 128
_LARGEST_SMALL_COTANGENT = 10_000


@attrs.frozen(kw_only=True)
class Conditions:
    """How every observation of a trial is made."""

    #: Which of several devices of one type.
    replica: int = 0
    input_layout: Layout = writable
    cotangent_layout: Layout | None = None
    #: By the key of their output. The others are random.
    cotangents: Mapping[Key, Tensor] = attrs.Factory(dict)
    #: Each surrounds forward and backward.
    contexts: tuple[Context, ...] = ()
    records_draws: bool = False
    #: An observation whose random draws are played back.
    replayed: Observation | None = None
    #: Gets the parameters' gradients on the device, and returns more tensors to observe.
    extras: Extras | None = None


def _cotangent_values(seed: int, name: Key, count: int) -> Tensor:
    # From NumPy, out of sight of what records torch's draws.
    steps = np.random.default_rng(derive_seed(seed, name)).integers(-_COTANGENT_STEPS, _COTANGENT_STEPS, count)
    return torch.from_numpy(steps / _COTANGENT_STEPS + np.where(steps < 0, -0.5, 0.5))


_small_cotangent = functools.lru_cache(maxsize=256)(_cotangent_values)
# The sides of one comparison ask for the same one in turn.
_large_cotangent = functools.lru_cache(maxsize=1)(_cotangent_values)


def cotangent_for(output: Tensor, seed: int, name: Key) -> Tensor:
    """On the CPU. It depends on the name and the shape alone."""
    count = output.numel() * (1 + output.is_complex())
    make = _small_cotangent if count < _LARGEST_SMALL_COTANGENT else _large_cotangent
    return from_real_vector(make(seed, name, count).clone(), output)


def sent_to(place: torch.device, call: FunctionInput) -> FunctionInput:
    """A copy of the call whose tensors are leaves on that device."""

    def send(tensor: Tensor) -> Tensor:
        return detached_copy(tensor).to(place).requires_grad_(tensor.requires_grad)

    return map_call(send, call)


def _gradient_parts(kind: str, gradients: Gradients, leaves: dict[str, Tensor]) -> Parts:
    def zero(name: str) -> Tensor:
        return torch.zeros(dense(leaves[name].detach()).shape, dtype=leaves[name].dtype)

    return {
        (kind, name): Part(f"{kind} of {name}", zero(name) if each is None else each)
        for name, each in gradients.items()
    }


@attrs.frozen(kw_only=True)
class Observer:
    """`order` is the highest derivative. At 0, gradients are off; at None they are on, but backward does not run."""

    module: nn.Module
    run: Callable[..., Any] | None
    #: Gives the inputs their names, which wrappers and compiled modules hide.
    signature: Callable[..., Any]
    device: Device
    seed: int
    order: int | None
    conditions: Conditions
    #: Applied to each gradient inside backward.
    backward_noise: Layout | None = None

    def observe(self, call: FunctionInput, keep_state: bool) -> Observation:
        if keep_state and (self.device.lazy or self.run is not None):
            return self._once(call)
        start = SavedState(self.module)
        try:
            observer = self
            seen = observer._recorded(call)
            if self.conditions.records_draws and seen.drew and self.device.name != "cpu":
                start.restore()
                observer = self._under(math_attention)  # A fused attention kernel draws out of sight.
                seen = observer._recorded(call)
            return attrs.evolve(seen, rerun=functools.partial(observer._perturbed, start, call))
        finally:
            if not keep_state:
                start.restore()

    def _under(self, context: Context) -> Observer:
        contexts = (*self.conditions.contexts, context)
        return attrs.evolve(self, conditions=attrs.evolve(self.conditions, contexts=contexts))

    def _recorded(self, call: FunctionInput) -> Observation:
        if not self.conditions.records_draws:
            return self._once(call)
        record = Record()
        return attrs.evolve(self._once(call, record), draws=record.tape)

    def _perturbed(self, start: SavedState, call: FunctionInput, perturbation: Perturbation) -> Observation:
        source = np.random.default_rng(derive_seed(self.seed, abs(perturbation.size), perturbation.number))
        perturb = functools.partial(variation.perturbed, size=perturbation.size, source=source)
        with preserving(self.module), changing_saturated_outputs(perturb):
            start.restore()
            for parameter in self.module.parameters():
                parameter.data.copy_(perturb(parameter).detach())
            noise = functools.partial(variation.with_noise, size=perturbation.in_backward, source=source)
            observer = attrs.evolve(self, backward_noise=noise if perturbation.in_backward else None)
            return observer._once(map_call(lambda tensor: variation.keeping_units(tensor, perturb), call))

    @contextmanager
    def _replaying(self, draws: list[Draw]) -> Iterator[None]:
        state = self.device.rng_state()
        with Replay(draws) as replay:
            yield
        if replay.unused and not torch.equal(state, self.device.rng_state()):  # A kernel has drawn out of sight.
            raise OtherDraws

    def _contexts(self) -> Iterator[AbstractContextManager[Any]]:
        replayed = self.conditions.replayed
        yield torch.set_grad_enabled(self.order != 0)
        yield self.device.kernels_for(self.module)
        if self.order == 2 or (replayed is not None and replayed.drew):
            yield math_attention()
        if replayed is not None and replayed.draws:
            yield self._replaying(replayed.draws)
        yield from (context() for context in self.conditions.contexts)

    def _leaves(self, call: FunctionInput) -> dict[str, Tensor]:
        if not self.order:
            return {}
        named = {Variable("input", name): each for name, each in named_tensors(self.signature, call).items()}
        named |= {Variable("parameter", name): each for name, each in self.module.named_parameters()}
        return {str(variable): each for variable, each in named.items() if each.requires_grad}

    def _once(self, call: FunctionInput, *outer_contexts: AbstractContextManager[Any]) -> Observation:
        """Changes the module's state as any call would."""
        call = sent_to(self.device.torch_device(self.conditions.replica), call)
        leaves = self._leaves(call)
        seed_globals(self.seed)
        self.device.seed(self.seed)
        generator_state = self.device.rng_state()
        with contextlib.ExitStack() as stack:
            for context in itertools.chain(outer_contexts, self._contexts()):
                stack.enter_context(context)
            passed = map_call(lambda tensor: self.conditions.input_layout(tensor) if is_plain(tensor) else tensor, call)
            with must_work("forward"):
                result = invoke(self.module if self.run is None else self.run, passed)
            drew = not torch.equal(generator_state, self.device.rng_state())
            parts = output_parts(result)
            gradients = self._differentiate(parts, leaves)
        for name, buffer in self.module.named_buffers(remove_duplicate=False):
            parts[BUFFER, name] = Part(f"buffer '{name}'", buffer)
        parts |= self._extra_parts(gradients)
        missing = {name for name, each in gradients.items() if each is None}
        return Observation(self._fetched(parts), missing, result, passed, leaves, drew)

    def _differentiate(self, parts: Parts, leaves: dict[str, Tensor]) -> Gradients:
        """Adds the gradients to `parts`, and returns those of first order."""
        outputs = {key: part.value for key, part in parts.items() if isinstance(part.value, Tensor)}
        with must_work("backward"):
            gradients, cotangents = self._pull(outputs, leaves, create_graph=self.order == 2)
        parts |= _gradient_parts(GRADIENT, gradients, leaves)
        if self.order == 2:
            given: dict[Key, Tensor] = {(name,): each for name, each in gradients.items() if each is not None}
            with must_work("the backward of backward"):
                require_differentiable(given.values())
                second, _ = self._pull(given, leaves | cotangents, create_graph=False)
            parts |= _gradient_parts(SECOND_ORDER, second, leaves | cotangents)
        return gradients

    def _cotangent(self, key: Key, output: Tensor) -> Tensor:
        given = self.conditions.cotangents.get(key)
        if given is None or given.shape != output.shape:
            return cotangent_for(output, self.seed, key)
        return given.to(output.dtype, copy=True)

    def _pull(
        self, outputs: dict[Key, Tensor], leaves: dict[str, Tensor], create_graph: bool
    ) -> tuple[Gradients, dict[str, Tensor]]:
        """The gradients under random cotangents, and those cotangents."""
        if not leaves:
            return {}, {}
        roots = {key: dense(each) for key, each in outputs.items() if is_inexact(each.dtype) and each.requires_grad}
        cotangents = {
            f"the cotangent of {'.'.join(key)}": self._cotangent(key, root).to(root.device).requires_grad_(create_graph)
            for key, root in roots.items()
        }
        if self.backward_noise is not None:
            change_gradients(roots.values(), self.backward_noise)
        passed = list(cotangents.values())
        if self.conditions.cotangent_layout or create_graph:
            passed = list(map(self.conditions.cotangent_layout or torch.clone, passed))
        found = backward(list(roots.values()), passed, list(leaves.values()), create_graph)
        return dict(zip(leaves, found, strict=True)), cotangents

    def _extra_parts(self, gradients: Gradients) -> Parts:
        if self.conditions.extras is None:
            return {}
        found = {name: gradients.get(str(Variable("parameter", name))) for name, _ in self.module.named_parameters()}
        added = self.conditions.extras({name: each.detach() for name, each in found.items() if each is not None})
        return {(EXTRA, label): Part(label, each) for label, each in added.items()}

    def _fetched(self, parts: Parts) -> Parts:
        keys = [key for key, part in parts.items() if isinstance(part.value, Tensor)]
        with must_work("computing the results"):
            values = self.device.fetch([parts[key].value for key in keys])
        return parts | {key: Part(parts[key].label, dense(value)) for key, value in zip(keys, values, strict=True)}
