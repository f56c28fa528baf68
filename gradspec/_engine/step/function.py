"""A module and its call as a repeatable function of its differentiable tensors, and the same for its backward."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradspec._backends.autograd import backward, is_lazy_zero, require_differentiable
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, argument_names, call_layers, convert_layers, map_call, named_tensors
from gradspec._core.dtypes import is_inexact
from gradspec._core.errors import listed, must_work
from gradspec._core.layouts import has_stored_values, stored_values, with_stored_values
from gradspec._core.rng import generator, noise_like
from gradspec._core.tensors import dense, detached_copy, is_plain, with_gaps
from gradspec._core.waivers import Waiver
from gradspec._engine.case import Case
from gradspec._engine.evidence import Evidence
from gradspec._engine.step.step import forward, masked, reseed, surroundings
from gradspec._engine.variants.variant import PLAIN, Variant
from gradspec._modules.attributes import tensor_places
from gradspec._modules.saved_state import SavedState
from gradspec._numerics.function import Variable

Live = Collection[int] | None
_LARGEST_WHOLE_GRADIENT = 2**16


class GraphFunction(abc.ABC):
    variables: list[Variable]
    output_names: list[str]
    #: The point that the sample is at.
    values: list[Tensor]
    case: Case
    module: nn.Module
    variant: Variant
    #: Whether forward may ask what requires grad, or may install hooks. If not, it needs no graph to give its values.
    steers_autograd = True

    @abc.abstractmethod
    def trace(self, values: Sequence[Tensor], live: Live) -> tuple[list[Tensor], list[Tensor]]:
        """The leaves and the outputs of one run, on the device."""

    def forward(self, values: Sequence[Tensor], live: Live = None) -> GraphPass:
        return GraphPass(self, values, live)

    def evaluate(self, values: Sequence[Tensor]) -> list[Tensor]:
        return self.forward(values).outputs

    def evaluate_quickly(self, values: Sequence[Tensor]) -> list[Tensor]:
        return self.evaluate(values)

    def surroundings(self) -> contextlib.ExitStack:
        return surroundings(self.case, self.module, self.variant)

    def send(self, tensor: Tensor) -> Tensor:
        return tensor if self.case.device.name == "cpu" else tensor.to(self.case.place)

    def fetch(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        with must_work("computing the results"):
            return self.case.copies_of(tensors)


class GraphPass:
    """One run of forward with its graph. If backward can run only once, forward runs again for each further one."""

    def __init__(self, function: GraphFunction, values: Sequence[Tensor], live: Live) -> None:
        self.function = function
        self._trace = functools.partial(function.trace, values, live)
        self.leaves, self.results = self._trace()
        self._is_spent = False

    def fresh_results(self) -> list[Tensor]:
        """The outputs, with a graph that backward can run through."""
        if self._is_spent:
            self.leaves, self.results = self._trace()
            self._is_spent = False
        return self.results

    @functools.cached_property
    def outputs(self) -> list[Tensor]:
        return self.function.fetch(self.results)

    def pull(self, cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Backward gets copies, in case it writes to them."""
        return self.pull_exactly([None if each is None else self.function.send(each.clone()) for each in cotangents])

    def pull_exactly(self, cotangents: Sequence[Tensor | None], roots: Sequence[Tensor] = ()) -> list[Tensor | None]:
        roots = roots or self.fresh_results()
        self._is_spent = not self.function.case.entry.backward.repeatable
        with must_work("backward"), self.function.surroundings():
            found = backward(roots, cotangents, self.leaves)
        given = [each for each in found if each is not None]
        fetched = iter(given if self.function.case.computes_in_place else self.function.fetch(given))
        return [None if each is None else _own(next(fetched)) for each in found]


def _own(gradient: Tensor) -> Tensor:
    if is_lazy_zero(gradient):
        return torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
    return dense(gradient.detach() if gradient.requires_grad else gradient)


def _with_layers_on(place: torch.device, call: FunctionInput) -> FunctionInput:
    """Returns the call with the same tensors, and with copies of its layers on that device."""
    if not call_layers(call):
        return call
    return convert_layers(map_call(lambda tensor: tensor, call), place, None)


class ModuleFunction(GraphFunction):
    """Takes the module over: its parameters end up holding the last values tried."""

    def __init__(self, case: Case, module: nn.Module, call: FunctionInput, evidence: Evidence) -> None:
        self.case = case
        self.module = module
        self.variant = PLAIN
        self.call = _with_layers_on(case.place, call)
        self.arguments = argument_names(module.forward, call)
        self._evidence = evidence
        inputs = {name: each for name, each in named_tensors(module.forward, call).items() if each.requires_grad}
        parameters = {
            name: each for name, each in module.named_parameters() if each.requires_grad and is_inexact(each.dtype)
        }
        self.inputs = {name: each for name, each in inputs.items() if has_stored_values(each)}
        self.parameters = {name: each for name, each in parameters.items() if is_plain(each)}
        if left_out := [name for name in (*inputs, *parameters) if name not in {**self.inputs, **self.parameters}]:
            reason = f"not checked, since tensors of their layout cannot be varied: {listed(left_out)}"
            evidence.waive(Waiver(rule="unusual_layout", reason=reason, tensors=left_out, leaves_unchecked=True))
        self.variables = [Variable("input", name) for name in self.inputs]
        self.variables += [Variable("parameter", case.prefix + name) for name in self.parameters]
        self.values = list(map(stored_values, self.inputs.values()))
        if case.computes_in_place:
            self.values = list(map(self.send, self.values))
        self.output_names = []
        self.output_paths: list[tuple[str, ...]] = []
        #: Set once forward is known to leave its parameters alone; until then it gets copies.
        self.shares_parameters = False
        self._start = SavedState(module, trainable=False)
        self.start_from_here()

    @property
    def parameter_values(self) -> dict[str, Tensor]:
        return dict(zip(self.parameters, self.values[len(self.inputs) :], strict=True))

    def start_from_here(self) -> None:
        """Makes the module's present state the one that each evaluation starts from."""
        weights = [each.detach() for each in self.parameters.values()]
        self.values[len(self.inputs) :] = weights if self.case.computes_in_place else self.fetch(weights)
        if self.output_names:
            self._start = SavedState(self.module, trainable=False)

    def restart(self) -> None:
        self._start.restore()
        reseed(self.case, self.case.seed)

    def _arguments(self, leaves: Sequence[Tensor]) -> FunctionInput:
        chosen = {id(given): leaf for given, leaf in zip(self.inputs.values(), leaves, strict=False)}

        def argument(given: Tensor) -> Tensor:
            leaf = chosen.get(id(given))
            return self.send(detached_copy(given)) if leaf is None else with_stored_values(given, leaf)

        return map_call(argument, self.call)

    def _differentiable_outputs(self, result: Any, call: FunctionInput) -> list[Tensor]:
        result = masked(result, self.variant, call)
        if not self.output_names:
            self._name_outputs(result)
        return [dense(tensor) for tensor in trees.tensor_values(result) if is_inexact(tensor.dtype)]

    def _name_outputs(self, result: Any) -> None:
        self._evidence.waive_hidden_tensors(self.call, result)
        found = [leaf for leaf in trees.tensor_leaves(result, "output") if is_inexact(leaf.value.dtype)]
        self.output_names = [leaf.label for leaf in found]
        self.output_paths = [leaf.path for leaf in found]

    def trace(self, values: Sequence[Tensor], live: Live) -> tuple[list[Tensor], list[Tensor]]:
        self.restart()
        assign = self.shares_parameters and self.case.computes_in_place
        leaves = [self.send(value.detach()) for value in values[: len(self.inputs)]]
        for parameter, value in zip(self.parameters.values(), values[len(leaves) :], strict=True):
            parameter.data = value if assign else self.send(value.clone())
            leaves.append(parameter)
        for at, leaf in enumerate(leaves):
            leaf.requires_grad = live is None or at in live
        call = self._arguments(leaves)
        with self.surroundings():
            return leaves, self._differentiable_outputs(forward(self.module, self.variant, call), call)

    def evaluate_quickly(self, values: Sequence[Tensor]) -> list[Tensor]:
        _, outputs = self.trace(values, None if self.steers_autograd else ())
        found = [output.detach() for output in outputs] if self.case.computes_in_place else self.fetch(outputs)
        self.release_values()
        return found

    def release_values(self) -> None:
        """The parameters would keep the last values tried, which are as large as the module."""
        for parameter, value in zip(self.parameters.values(), self.values[len(self.inputs) :], strict=True):
            if self.shares_parameters and self.case.computes_in_place:
                parameter.data = value

    def functional(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """For forward mode and `torch.func`, which wrap the tensors. Call `restart` first."""
        chosen = {id(given): each for given, each in zip(self.inputs.values(), tensors, strict=False)}
        call = map_call(lambda given: chosen.get(id(given), self.send(given.detach())).clone(), self.call)
        weights = dict(zip(map(id, self.parameters.values()), tensors[len(self.inputs) :], strict=True))
        named = {name: weights[id(each)] for name, each in tensor_places(self.module).items() if id(each) in weights}
        result = torch.func.functional_call(self.module, named, call.args, call.kwargs, tie_weights=False)
        return tuple(self._differentiable_outputs(result, call))


class BackwardFunction(GraphFunction):
    """Gradients as a function of the variables and the cotangents. Its first order is the inner one's second."""

    def __init__(
        self,
        inner: ModuleFunction,
        inner_values: list[Tensor],
        cotangents: dict[int, Tensor],
        wrt: list[int],
        gapped: bool,
    ) -> None:
        self.inner = inner
        self.case = inner.case
        self.module = inner.module
        self.variant = inner.variant
        #: Whether the cotangents have gaps between their elements.
        self.gapped = gapped
        self.cotangents = cotangents
        self.wrt = wrt
        self.variables = [inner.variables[at] for at in wrt]
        self.variables += [Variable("cotangent of", inner.output_names[at]) for at in cotangents]
        source = generator(self.case.seed, "rows")
        #: For each large gradient, the random weights with which its rows are summed.
        self._row_weights = {
            at: self.send(noise_like(value.new_empty(len(value), device="cpu"), source))
            for at in wrt
            if (value := inner_values[at]).numel() > _LARGEST_WHOLE_GRADIENT and value.dim() > 1
        }
        self.output_names = [
            f"{'summed rows of the ' * (at in self._row_weights)}gradient of {inner.variables[at]}" for at in wrt
        ]
        self.values = [*(inner_values[at] for at in wrt), *cotangents.values()]
        self.inner_values = inner_values

    def condensed(self, gradients: Sequence[Tensor | None], leaves: Sequence[Tensor]) -> list[Tensor]:
        """A random sum of a large gradient's rows shows a wrong element as well as a random cotangent on all would."""
        whole = (
            torch.zeros_like(leaf) if each is None else dense(each)
            for each, leaf in zip(gradients, leaves, strict=True)
        )
        weights = map(self._row_weights.get, self.wrt)
        return [
            each if by is None else by.to(each.device) @ each.flatten(1)
            for each, by in zip(whole, weights, strict=True)
        ]

    def spread(self, cotangents: Sequence[Tensor]) -> list[Tensor]:
        """What cotangents of the condensed gradients amount to for the whole ones."""
        triples = zip(cotangents, map(self._row_weights.get, self.wrt), self.values, strict=False)
        return [
            each if by is None else torch.outer(by.conj(), self.send(each)).view(like.shape)
            for each, by, like in triples
        ]

    def _gradients(self, values: Sequence[Tensor], create_graph: bool) -> tuple[list[Tensor], list[Tensor]]:
        inner_values = list(self.inner_values)
        for at, value in zip(self.wrt, values, strict=False):
            inner_values[at] = value
        everything, outputs = self.inner.trace(inner_values, self.wrt)
        leaves = [everything[at] for at in self.wrt]
        seeds = [self.send(value.detach()).requires_grad_(create_graph) for value in values[len(leaves) :]]
        arranged = [with_gaps(seed) if self.gapped else seed.clone() for seed in seeds]
        with must_work("backward with create_graph=True" if create_graph else "backward"), self.surroundings():
            found = backward([outputs[at] for at in self.cotangents], arranged, leaves, create_graph)
            if create_graph:
                require_differentiable(each for each in found if each is not None)
            return leaves + seeds, self.condensed(found, leaves)

    def trace(self, values: Sequence[Tensor], live: Live) -> tuple[list[Tensor], list[Tensor]]:
        return self._gradients(values, create_graph=True)

    def evaluate(self, values: Sequence[Tensor]) -> list[Tensor]:
        found = self.fetch(self._gradients(values, create_graph=False)[1])
        self.inner.release_values()
        return found
