"""The one place that runs a module forward and backward, and makes an observation of it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor, nn

from gradspec._backends import autograd
from gradspec._backends.draws import Draw, OtherDraws, Record, Replay, math_attention
from gradspec._backends.widening import ChangeBeforeQuantising
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, map_call, named_tensors, sent_to
from gradspec._core.dtypes import is_inexact
from gradspec._core.errors import must_work
from gradspec._core.rng import cotangent_for, derive_seed, seed_globals
from gradspec._core.tensors import dense, is_plain, same_values, writable
from gradspec._engine.case import Case
from gradspec._engine.observation import (
    BUFFER,
    EXTRA,
    GRADIENT,
    SECOND_ORDER,
    WRITTEN,
    Key,
    Observation,
    Part,
    Parts,
    Perturbation,
    output_parts,
)
from gradspec._engine.variants import values
from gradspec._engine.variants.variant import NO_GRAD, Variant, under
from gradspec._modules.saved_state import SavedState, preserving
from gradspec._numerics.function import Variable

Gradients = dict[str, Tensor | None]
# A larger gradient from torch's own backward is kept as it is, since nothing else holds it.
_LARGEST_COPIED = 2**16


def reseed(case: Case, seed: int) -> None:
    seed_globals(seed)
    case.device.seed(seed)


@contextmanager
def _replaying(case: Case, draws: Sequence[Draw]) -> Iterator[None]:
    state = case.device.rng_state()
    with Replay(draws) as replay:
        yield
    if replay.unused and not torch.equal(state, case.device.rng_state()):  # A kernel has drawn out of sight.
        raise OtherDraws


def surroundings(case: Case, module: nn.Module, variant: Variant) -> contextlib.ExitStack:
    """The contexts of forward and backward, already entered."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(variant.order != 0))
        stack.enter_context(case.device.kernels_for(module))
        if variant.order == 2:
            stack.enter_context(math_attention())
        if variant.draws:
            stack.enter_context(_replaying(case, variant.draws))
        for context in variant.contexts:
            stack.enter_context(context())
        return stack.pop_all()


def forward(module: nn.Module, variant: Variant, call: FunctionInput) -> Any:
    with must_work("forward"):
        return variant.run(module, call)


def masked(result: Any, variant: Variant, call: FunctionInput) -> Any:
    return result if variant.masks_result is None else variant.masks_result(result, call)


def _gradient_parts(kind: str, gradients: Gradients, leaves: dict[str, Tensor]) -> Parts:
    def or_zero(name: str, gradient: Tensor | None) -> Tensor:
        return torch.zeros_like(dense(leaves[name].detach())) if gradient is None else gradient

    return {(kind, name): Part(f"{kind} of {name}", or_zero(name, each)) for name, each in gradients.items()}


@attrs.frozen
class _Step:
    case: Case
    module: nn.Module
    variant: Variant
    #: Gives the inputs their names, which wrappers and compiled modules hide.
    signature: Callable[..., Any]

    @property
    def seed(self) -> int:
        return self.case.seed if self.variant.seed is None else self.variant.seed

    def varied(self, variant: Variant) -> _Step:
        return attrs.evolve(self, variant=self.variant | variant)

    def perturbed(self, start: SavedState, perturbation: Perturbation) -> Observation:
        source = np.random.default_rng(derive_seed(self.seed, abs(perturbation.size), perturbation.number))
        perturb = functools.partial(values.perturbed, size=perturbation.size, source=source)
        noise = functools.partial(values.with_noise, size=perturbation.in_backward, source=source)
        with preserving(self.module), autograd.changing_saturated_outputs(perturb):
            start.restore()
            for parameter in self.module.parameters():
                parameter.data.copy_(perturb(parameter).detach())
            call = map_call(lambda tensor: values.keeping_units(tensor, perturb), self._call(torch.device("cpu")))
            variant = Variant(call=call, backward_noise=noise if perturbation.in_backward else None)
            if share := perturbation.before_quantising:
                variant |= under(lambda: ChangeBeforeQuantising(lambda tensor: tensor * (1 + share)))
            return self.varied(variant).take()

    def _call(self, place: torch.device) -> FunctionInput:
        return sent_to(place, self.variant.call or self.case.call, self.variant.dtype)

    def _leaves(self, call: FunctionInput) -> dict[str, Tensor]:
        named = {Variable("input", name): each for name, each in named_tensors(self.signature, call).items()}
        named |= {Variable("parameter", name): each for name, each in self.module.named_parameters()}
        return {str(variable): each for variable, each in named.items() if each.requires_grad}

    def take(self) -> Observation:
        """Changes the module's state as any call would."""
        variant = self.variant if self.case.entry.differentiable else self.variant | NO_GRAD
        call = self._call(self.case.place)
        leaves = self._leaves(call) if variant.order else {}
        layout = variant.input_layout or writable
        record = Record()
        reseed(self.case, self.seed)
        generator_state = self.case.device.rng_state()
        with (
            record if variant.records_draws else contextlib.nullcontext(),
            surroundings(self.case, self.module, variant),
        ):
            passed = map_call(lambda tensor: layout(tensor) if is_plain(tensor) else tensor, call)
            result = forward(self.module, variant, passed)
            drew = not torch.equal(generator_state, self.case.device.rng_state())
            parts = output_parts(masked(result, variant, passed))
            gradients = self._differentiate(parts, leaves)
        for name, buffer in self.module.named_buffers(remove_duplicate=False):
            parts[BUFFER, name] = Part(f"buffer '{name}'", buffer)
        parts |= self._extra_parts(gradients) | self._written_inputs(call, passed)
        missing = {name for name, each in gradients.items() if each is None}
        return Observation(self._copied(parts, result), missing, result, passed, leaves, drew, record.tape)

    def _differentiate(self, parts: Parts, leaves: dict[str, Tensor]) -> Gradients:
        """Adds the gradients to `parts`, and returns those of first order."""
        outputs = {key: part.value for key, part in parts.items() if isinstance(part.value, Tensor)}
        with must_work("backward"):
            gradients, cotangents = self._pull(outputs, leaves, create_graph=self.variant.order == 2)
        parts |= _gradient_parts(GRADIENT, gradients, leaves)
        if self.variant.order == 2:
            given: dict[Key, Tensor] = {(name,): each for name, each in gradients.items() if each is not None}
            with must_work("the backward of backward"):
                autograd.require_differentiable(given.values())
                second, _ = self._pull(given, leaves | cotangents, create_graph=False)
            parts |= _gradient_parts(SECOND_ORDER, second, leaves | cotangents)
        return gradients

    def _cotangent(self, key: Key, output: Tensor) -> Tensor:
        given = (self.variant.cotangents or {}).get(key)
        if given is None or given.shape != output.shape:
            return cotangent_for(output, self.seed, key).to(output.device)
        return given.to(output.device, output.dtype, copy=True)

    def _pull(
        self, outputs: dict[Key, Tensor], leaves: dict[str, Tensor], create_graph: bool
    ) -> tuple[Gradients, dict[str, Tensor]]:
        """The gradients under random cotangents, and those cotangents."""
        if not leaves:
            return {}, {}
        variant = self.variant
        roots = {key: dense(each) for key, each in outputs.items() if is_inexact(each.dtype) and each.requires_grad}
        cotangents = {
            f"the cotangent of {'.'.join(key)}": self._cotangent(key, root).requires_grad_(create_graph)
            for key, root in roots.items()
        }
        if variant.backward_noise is not None:
            autograd.change_gradients(roots.values(), variant.backward_noise)
            autograd.change_saved_statistics(roots.values(), variant.backward_noise)
        passed = list(cotangents.values())
        if variant.cotangent_layout or create_graph:
            passed = list(map(variant.cotangent_layout or torch.clone, passed))
        if variant.accumulates:
            self.module.zero_grad()
            torch.autograd.backward(list(roots.values()), passed)
            return {name: leaf.grad for name, leaf in leaves.items()}, cotangents
        found = autograd.backward(list(roots.values()), passed, list(leaves.values()), create_graph)
        return dict(zip(leaves, found, strict=True)), cotangents

    def _extra_parts(self, gradients: Gradients) -> Parts:
        if self.variant.extras is None:
            return {}
        found = {name: gradients.get(str(Variable("parameter", name))) for name, _ in self.module.named_parameters()}
        added = self.variant.extras(
            self.module, {name: each.detach() for name, each in found.items() if each is not None}
        )
        return {(EXTRA, label): Part(label, each) for label, each in added.items()}

    def _written_inputs(self, given: FunctionInput, passed: FunctionInput) -> Parts:
        """A kernel for inference often leaves its result in an argument."""
        if self.case.entry.differentiable:
            return {}
        before, after = (named_tensors(self.signature, call) for call in (given, passed))
        written = [name for name in before if name in after and not same_values(after[name], before[name])]
        return {(WRITTEN, name): Part(f"input {name!r} afterwards", after[name]) for name in written}

    def _copied(self, parts: Parts, result: Any) -> Parts:
        if self.variant.stays_pending:
            return parts
        tensors = {key: part.value for key, part in parts.items() if isinstance(part.value, Tensor)}
        large = [
            key
            for key, each in tensors.items()
            if key[0] == GRADIENT and each.numel() > _LARGEST_COPIED and is_plain(each)
        ]
        is_plain_backward = self.variant.order == 1 and not self.variant.accumulates and self.case.computes_in_place
        if large and is_plain_backward and not autograd.has_handwritten_backward(trees.tensors(result)):
            tensors = {key: each for key, each in tensors.items() if key not in large}
        with must_work("computing the results"):
            copies = self.case.copies_of(list(tensors.values()))
        return parts | {key: Part(parts[key].label, dense(copy)) for key, copy in zip(tensors, copies, strict=True)}


def step(
    case: Case, module: nn.Module, variant: Variant, signature: Callable[..., Any], start: SavedState | None
) -> Observation:
    """The module keeps what the call does to it. With its state from before as `start`, rounding can be measured."""
    taken = _Step(case, module, variant, signature)
    seen = taken.take()
    if start is None:
        return seen
    if variant.records_draws and seen.drew and case.device.name != "cpu":
        start.restore()
        taken = taken.varied(under(math_attention))  # A fused attention kernel draws out of sight.
        seen = taken.take()
    unrecorded = taken.varied(Variant(records_draws=False))
    return attrs.evolve(seen, rerun=functools.partial(unrecorded.perturbed, start))
