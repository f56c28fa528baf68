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
from gradspec._backends.modes import uncompiled
from gradspec._backends.widening import ChangeBeforeQuantising
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, call_layers, map_call, named_layer_parameters, named_tensors, sent_to
from gradspec._core.dtypes import is_inexact
from gradspec._core.errors import must_work
from gradspec._core.rng import cotangent_for, derive_seed, seed_globals
from gradspec._core.tensors import dense, is_plain, overlaps, same_values, writable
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
from gradspec._engine.step.guards import CheckOnCpuFirst
from gradspec._engine.step.noise import NoisyResults
from gradspec._engine.variants import values
from gradspec._engine.variants.variant import NO_GRAD, PROBING, Variant, under
from gradspec._modules.saved_state import SavedState, preserving
from gradspec._numerics.function import Variable

#: By the name of their variable. None stands for a gradient that backward did not give.
Gradients = dict[str, Tensor | None]
# A larger gradient from torch's own backward is kept as it is, since nothing else holds it.
_LARGEST_COPIED = 2**16
# Enough for the outputs of most modules. Each is as large as its output.
_MOST_COTANGENTS_KEPT = 4


def reseed(case: Case, seed: int) -> None:
    """Seeds every generator from which the module may draw."""
    seed_globals(seed)
    case.device.seed(seed)


@contextmanager
def _replaying(case: Case, draws: Sequence[Draw]) -> Iterator[None]:
    """Plays recorded random numbers back. Raises OtherDraws if the module got others."""
    state = case.device.rng_state()
    with Replay(draws) as replay:
        yield
    # The generator has moved although recorded numbers are left, so a kernel bypassed the replay.
    if replay.unused and not torch.equal(state, case.device.rng_state()):
        raise OtherDraws


def surroundings(case: Case, module: nn.Module, variant: Variant) -> contextlib.ExitStack:
    """Enters the contexts of forward and backward, and returns the stack that leaves them."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(variant.order != 0))
        stack.enter_context(case.device.kernels_for(module))
        if case.sets_default_device:
            stack.enter_context(case.place)
        if variant.is_probe and case.device.asserts_asynchronously:
            stack.enter_context(CheckOnCpuFirst())
        if variant.order == 2:
            stack.enter_context(math_attention())
        if variant.draws:
            stack.enter_context(_replaying(case, variant.draws))
        for context in variant.contexts:
            stack.enter_context(context())
        return stack.pop_all()


def forward(module: nn.Module, variant: Variant, call: FunctionInput) -> Any:
    """Calls the module. An exception becomes a CheckFailed."""
    with must_work("forward"):
        return variant.run(module, call)


def masked(result: Any, variant: Variant, call: FunctionInput) -> Any:
    """Returns the result with zero wherever the variant says that any value is right."""
    return result if variant.masks_result is None else variant.masks_result(result, call)


def _gradient_parts(kind: str, gradients: Gradients, leaves: dict[str, Tensor]) -> Parts:
    """Returns a part for each gradient. A missing one gets zeros, so that it has the shape of its variable."""
    parts: Parts = {}
    for name, gradient in gradients.items():
        if gradient is None:
            gradient = torch.zeros_like(dense(leaves[name].detach()))
        parts[kind, name] = Part(f"{kind} of {name}", gradient)
    return parts


@attrs.frozen
class _Step:
    """One forward and backward of a module under a variant."""

    case: Case
    module: nn.Module
    variant: Variant
    #: Gives the inputs their names, which wrappers and compiled modules hide.
    signature: Callable[..., Any]

    @property
    def seed(self) -> int:
        """Seeds the module's random numbers and the cotangents."""
        return self.case.seed if self.variant.seed is None else self.variant.seed

    def varied(self, variant: Variant) -> _Step:
        """Returns the same step with a further variant."""
        return _Step(self.case, self.module, self.variant | variant, self.signature)

    def rerun(self, start: SavedState, perturbation: Perturbation) -> Observation:
        """Takes the step again from the state `start`, with noise. The module's present state is kept."""
        source = np.random.default_rng(derive_seed(self.seed, abs(perturbation.size), perturbation.number))
        perturb = functools.partial(values.perturbed, size=perturbation.size, source=source)
        with preserving(self.module), autograd.changing_saturated_outputs(perturb):
            start.restore()
            if perturbation.size:
                for parameter in self.module.parameters():
                    if is_plain(parameter) and not overlaps(parameter):
                        parameter.data.copy_(values.with_noise(parameter.detach(), perturbation.size, source))
            call = map_call(lambda tensor: values.sparing_ones(tensor, perturb), self._call(torch.device("cpu")))
            variant = Variant(call=call, records_draws=False) | PROBING | _noise_inside(perturbation, source)
            return self.varied(variant).take()

    def _call(self, place: torch.device) -> FunctionInput:
        """Returns the arguments as new leaves on that device."""
        call = self.variant.call or self.case.call
        if not self.variant.is_call_ready:
            call = sent_to(place, call, self.variant.dtype)
        if not self.module.training:
            for layer in call_layers(call):
                layer.eval()
        return call

    def _leaves(self, call: FunctionInput, passed: FunctionInput) -> dict[str, Tensor]:
        """Returns the tensors to differentiate, by name.

        Inputs come from `call`. The parameters of layers among the arguments come from `passed`, the copy that forward
        receives.
        """
        inputs = named_tensors(self.signature, call) | named_layer_parameters(self.signature, passed)
        named = {Variable("input", name): tensor for name, tensor in inputs.items()}
        named |= {Variable("parameter", name): tensor for name, tensor in self.module.named_parameters()}
        return {str(variable): tensor for variable, tensor in named.items() if tensor.requires_grad}

    def take(self) -> Observation:
        """Runs forward and backward. It changes the module's state as any call would."""
        variant = self.variant if self.case.entry.differentiable else self.variant | NO_GRAD
        call = self._call(self.case.place)
        layout = variant.input_layout or writable
        record = Record() if variant.records_draws else None
        reseed(self.case, self.seed)
        generator_state = self.case.device.rng_state()
        with record or contextlib.nullcontext(), surroundings(self.case, self.module, variant):
            passed = map_call(lambda tensor: layout(tensor) if is_plain(tensor) else tensor, call)
            leaves = self._leaves(call, passed) if variant.order else {}
            result = forward(self.module, variant, passed)
            drew = not torch.equal(generator_state, self.case.device.rng_state())
            parts = output_parts(masked(result, variant, passed))
            gradients = self._differentiate(parts, leaves)
        for name, buffer in self.module.named_buffers(remove_duplicate=False):
            parts[BUFFER, name] = Part(f"buffer '{name}'", buffer)
        parts |= self._extra_parts(gradients) | self._written_inputs(call, passed)
        missing = {name for name, gradient in gradients.items() if gradient is None}
        draws = record.tape if record else []
        return Observation(self._copied(parts, result), missing, result, passed, leaves, drew, draws)

    def _differentiate(self, parts: Parts, leaves: dict[str, Tensor]) -> Gradients:
        """Adds the gradients to `parts`, and returns those of first order."""
        outputs = {key: part.value for key, part in parts.items() if isinstance(part.value, Tensor)}
        with must_work("backward"):
            gradients, cotangents = self._backward(outputs, leaves, create_graph=self.variant.order == 2)
        parts |= _gradient_parts(GRADIENT, gradients, leaves)
        if self.variant.order == 2:
            given: dict[Key, Tensor] = {(name,): tensor for name, tensor in gradients.items() if tensor is not None}
            with must_work("the backward of backward"):
                autograd.require_differentiable(given.values())
                second, _ = self._backward(given, leaves | cotangents, create_graph=False)
            parts |= _gradient_parts(SECOND_ORDER, second, leaves | cotangents)
        return gradients

    def _random_cotangent(self, key: Key, output: Tensor) -> Tensor:
        """Returns the random cotangent of this output on the CPU. Other steps share it, so copy it before use."""
        recent = self.case.recent_cotangents
        name = (self.seed, key, output.shape, output.is_complex())
        if name in recent:
            return recent[name]
        dtype = np.complex64 if output.is_complex() else np.float32  # They hold its values exactly.
        # The template comes from NumPy, so that a context which traces operators does not see it.
        cotangent = cotangent_for(torch.from_numpy(np.empty(output.shape, dtype)), self.seed, key)
        if not self.variant.contexts:  # A context may have altered the cotangent, which must not be cached then.
            if len(recent) >= _MOST_COTANGENTS_KEPT:
                del recent[next(iter(recent))]
            recent[name] = cotangent
        return cotangent

    def _cotangent(self, key: Key, output: Tensor) -> Tensor:
        """Returns the variant's cotangent for this output, or else a random one."""
        if self.variant.make_cotangent is not None:
            return self.variant.make_cotangent(key)
        given = (self.variant.cotangents or {}).get(key)
        if given is None or given.shape != output.shape:
            given = self._random_cotangent(key, output)
        return given.to(output.dtype, copy=True).to(output.device)

    def _backward(
        self, outputs: dict[Key, Tensor], leaves: dict[str, Tensor], create_graph: bool
    ) -> tuple[Gradients, dict[str, Tensor]]:
        """Returns the gradients of the leaves, and the cotangents that gave them."""
        if not leaves:
            return {}, {}
        variant = self.variant
        roots = {
            key: dense(output) for key, output in outputs.items() if is_inexact(output.dtype) and output.requires_grad
        }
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
        """Returns the further tensors that the variant wants observed."""
        if self.variant.extras is None:
            return {}
        by_parameter = {}
        for name, _ in self.module.named_parameters():
            gradient = gradients.get(str(Variable("parameter", name)))
            if gradient is not None:
                by_parameter[name] = gradient.detach()
        extras = self.variant.extras(self.module, by_parameter)
        return {(EXTRA, label): Part(label, tensor) for label, tensor in extras.items()}

    def _written_inputs(self, given: FunctionInput, passed: FunctionInput) -> Parts:
        """Returns the inputs that an inference-only module wrote to. Such a kernel often leaves its result there."""
        if self.case.entry.differentiable:
            return {}
        before = named_tensors(self.signature, given)
        after = named_tensors(self.signature, passed)
        written = [name for name in before if name in after and not same_values(after[name], before[name])]
        return {(WRITTEN, name): Part(f"input {name!r} afterwards", after[name]) for name in written}

    def _uncopied_gradients(self, tensors: dict[Key, Tensor], result: Any) -> set[Key]:
        """Returns the keys of the large gradients that need no copy.

        There are none if a backward is written by hand, since it might reuse their memory.
        """
        if self.variant.order != 1 or self.variant.accumulates or not self.case.computes_in_place:
            return set()
        gradients = {key: tensor for key, tensor in tensors.items() if key[0] == GRADIENT and is_plain(tensor)}
        large = {key for key, gradient in gradients.items() if gradient.numel() > _LARGEST_COPIED}
        if large and autograd.has_handwritten_backward(trees.tensors(result)):
            return set()
        return large

    def _copied(self, parts: Parts, result: Any) -> Parts:
        """Returns the parts with detached copies of their tensors, which later steps cannot change."""
        if self.variant.stays_pending:
            return parts
        tensors = {key: part.value for key, part in parts.items() if isinstance(part.value, Tensor)}
        for key in self._uncopied_gradients(tensors, result):
            del tensors[key]
        with must_work("computing the results"):
            copies = self.case.copies_of(list(tensors.values()))
        return parts | {key: Part(parts[key].label, dense(copy)) for key, copy in zip(tensors, copies, strict=True)}


def _noise_inside(perturbation: Perturbation, source: np.random.Generator) -> Variant:
    """Returns the variant that adds the perturbation's noise inside forward and backward."""
    variant = Variant()
    if perturbation.in_backward:
        noise = functools.partial(values.with_noise, size=perturbation.in_backward, source=source)
        variant |= Variant(backward_noise=noise)
    if perturbation.before_quantising:
        factor = 1 + perturbation.before_quantising
        variant |= under(lambda: ChangeBeforeQuantising(lambda tensor: tensor * factor))
    if perturbation.in_results:
        variant |= under(uncompiled, lambda: NoisyResults(perturbation.in_results, perturbation.results_of, source))
    return variant


def step(
    case: Case, module: nn.Module, variant: Variant, signature: Callable[..., Any], start: SavedState | None
) -> Observation:
    """Runs forward and backward under the variant. The module keeps what the call does to it.

    `start` is the module's state from before. With it, the observation can be run again to measure its rounding.
    """
    planned = _Step(case, module, variant, signature)
    seen = planned.take()
    if start is None:
        return seen
    if variant.records_draws and seen.drew and case.device.name != "cpu":
        start.restore()
        # The random numbers of a fused attention kernel cannot be recorded.
        planned = planned.varied(under(math_attention))
        seen = planned.take()
    return attrs.evolve(seen, rerun=functools.partial(planned.rerun, start))
