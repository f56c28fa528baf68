"""A module and its call as a repeatable function of its differentiable tensors, and the same for its backward.

The gradient checks evaluate these functions at many points. `values` always lists one tensor for each variable.
"""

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

#: The positions of the variables that require grad. None stands for all.
Live = Collection[int] | None
# As an output of `BackwardFunction`, a larger gradient is condensed, so that a few copies of it cost little.
_LARGEST_WHOLE_GRADIENT = 2**16


class GraphFunction(abc.ABC):
    """A function of tensors that autograd can differentiate, and that gives the same results each time."""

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
        """Runs the function once, and returns its leaves and its outputs, on the device and with their graph."""

    def forward(self, values: Sequence[Tensor], live: Live = None) -> GraphPass:
        """Runs the function, and returns a pass that backward can be run on."""
        return GraphPass(self, values, live)

    def evaluate(self, values: Sequence[Tensor]) -> list[Tensor]:
        """Returns detached copies of the outputs at that point."""
        return self.forward(values).outputs

    def evaluate_quickly(self, values: Sequence[Tensor]) -> list[Tensor]:
        """As `evaluate`, for a caller that is done with the outputs before the next evaluation."""
        return self.evaluate(values)

    def surroundings(self) -> contextlib.ExitStack:
        """Enters the contexts of forward and backward, and returns the stack that leaves them."""
        return surroundings(self.case, self.module, self.variant)

    def send(self, tensor: Tensor) -> Tensor:
        """Returns the tensor on the case's device."""
        return tensor if self.case.device.name == "cpu" else tensor.to(self.case.place)

    def fetch(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Returns detached copies that can be compared. A lazy device computes them only now, and may raise."""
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
        """Returns the outputs, with a graph that backward can run through."""
        if self._is_spent:
            self.leaves, self.results = self._trace()
            self._is_spent = False
        return self.results

    @functools.cached_property
    def outputs(self) -> list[Tensor]:
        """Detached copies of the results."""
        return self.function.fetch(self.results)

    def pull(self, cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Runs backward, and returns a gradient or None for each leaf. It gets copies, in case it writes to them."""
        copies = [None if cotangent is None else self.function.send(cotangent.clone()) for cotangent in cotangents]
        return self.pull_exactly(copies)

    def pull_exactly(self, cotangents: Sequence[Tensor | None], roots: Sequence[Tensor] = ()) -> list[Tensor | None]:
        """As `pull`, but backward gets these very tensors. `roots` replace the outputs as its starting point."""
        roots = roots or self.fresh_results()
        self._is_spent = not self.function.case.entry.backward.repeatable
        with must_work("backward"), self.function.surroundings():
            gradients = backward(roots, cotangents, self.leaves)
        given = [gradient for gradient in gradients if gradient is not None]
        if not self.function.case.computes_in_place:
            given = self.function.fetch(given)
        remaining = iter(given)
        return [None if gradient is None else _ordinary(next(remaining)) for gradient in gradients]


def _ordinary(gradient: Tensor) -> Tensor:
    """Returns a gradient as a dense tensor with memory of its own and no graph."""
    if is_lazy_zero(gradient):
        return torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
    return dense(gradient.detach() if gradient.requires_grad else gradient)


def _with_layers_on(place: torch.device, call: FunctionInput) -> FunctionInput:
    """Returns the call with the same tensors, and with copies of its layers on that device."""
    if not call_layers(call):
        return call
    return convert_layers(map_call(lambda tensor: tensor, call), place, None)


class ModuleFunction(GraphFunction):
    """A module's floating outputs as a function of its differentiable inputs, and then its trainable parameters.

    It takes the module over: its parameters end up holding the last values tried.
    """

    def __init__(self, case: Case, module: nn.Module, call: FunctionInput, evidence: Evidence) -> None:
        self.case = case
        self.module = module
        self.variant = PLAIN
        self.call = _with_layers_on(case.place, call)
        self.arguments = argument_names(module.forward, call)
        self._evidence = evidence
        self.inputs, self.parameters = self._variable_tensors()
        self.variables = [Variable("input", name) for name in self.inputs]
        self.variables += [Variable("parameter", case.prefix + name) for name in self.parameters]
        self.values = list(map(stored_values, self.inputs.values()))
        if case.computes_in_place:
            self.values = list(map(self.send, self.values))
        #: These two are known after the first run.
        self.output_names = []
        self.output_paths: list[tuple[str, ...]] = []
        #: Set once forward is known to leave its parameters alone; until then it gets copies.
        self.shares_parameters = False
        self._start = SavedState(module, trainable=False)
        self.start_from_here()

    def _variable_tensors(self) -> tuple[dict[str, Tensor], dict[str, nn.Parameter]]:
        """Returns the inputs and the parameters to differentiate, and records a waiver for those that cannot be."""
        inputs = {}
        parameters = {}
        left_out = []
        for name, tensor in named_tensors(self.module.forward, self.call).items():
            if tensor.requires_grad and has_stored_values(tensor):
                inputs[name] = tensor
            elif tensor.requires_grad:
                left_out.append(name)
        for name, parameter in self.module.named_parameters():
            is_trained = parameter.requires_grad and is_inexact(parameter.dtype)
            if is_trained and is_plain(parameter):
                parameters[name] = parameter
            elif is_trained:
                left_out.append(name)
        if left_out:
            reason = f"not checked, since tensors of their layout cannot be varied: {listed(left_out)}"
            self._evidence.waive(Waiver(rule="unusual_layout", reason=reason, tensors=left_out, leaves_unchecked=True))
        return inputs, parameters

    @property
    def parameter_values(self) -> dict[str, Tensor]:
        """The parameters' share of `values`, by name."""
        return dict(zip(self.parameters, self.values[len(self.inputs) :], strict=True))

    @property
    def _assigns_parameters(self) -> bool:
        """Whether a parameter may use a value's own memory, which spares a copy of the weights for each evaluation."""
        return self.shares_parameters and self.case.computes_in_place

    def start_from_here(self) -> None:
        """Makes the module's present state the one that each evaluation starts from."""
        weights = [parameter.detach() for parameter in self.parameters.values()]
        self.values[len(self.inputs) :] = weights if self.case.computes_in_place else self.fetch(weights)
        has_run = bool(self.output_names)
        if has_run:
            self._start = SavedState(self.module, trainable=False)

    def restart(self) -> None:
        """Puts the module's state and the random generators back to where each evaluation starts."""
        self._start.restore()
        reseed(self.case, self.case.seed)

    def _by_input(self, tensors: Sequence[Tensor]) -> dict[int, Tensor]:
        """Returns the first of these tensors under the ids of the inputs that they stand for."""
        return dict(zip(map(id, self.inputs.values()), tensors, strict=False))

    def _arguments(self, leaves: Sequence[Tensor]) -> FunctionInput:
        """Returns the call with these leaves as its differentiable inputs, and copies of the other tensors."""
        replacements = self._by_input(leaves)

        def argument(given: Tensor) -> Tensor:
            if id(given) in replacements:
                return with_stored_values(given, replacements[id(given)])
            return self.send(detached_copy(given))

        return map_call(argument, self.call)

    def _differentiable_outputs(self, result: Any, call: FunctionInput) -> list[Tensor]:
        """Returns the floating tensors of forward's result. The first run also names them."""
        result = masked(result, self.variant, call)
        if not self.output_names:
            self._evidence.waive_hidden_tensors(self.call, result)
            floating = [leaf for leaf in trees.tensor_leaves(result, "output") if is_inexact(leaf.value.dtype)]
            self.output_names = [leaf.label for leaf in floating]
            self.output_paths = [leaf.path for leaf in floating]
        return [dense(tensor) for tensor in trees.tensor_values(result) if is_inexact(tensor.dtype)]

    def trace(self, values: Sequence[Tensor], live: Live) -> tuple[list[Tensor], list[Tensor]]:
        self.restart()
        leaves = [self.send(value.detach()) for value in values[: len(self.inputs)]]
        for parameter, value in zip(self.parameters.values(), values[len(self.inputs) :], strict=True):
            parameter.data = value if self._assigns_parameters else self.send(value.clone())
            leaves.append(parameter)
        for position, leaf in enumerate(leaves):
            leaf.requires_grad = live is None or position in live
        call = self._arguments(leaves)
        with self.surroundings():
            return leaves, self._differentiable_outputs(forward(self.module, self.variant, call), call)

    def evaluate_quickly(self, values: Sequence[Tensor]) -> list[Tensor]:
        _, results = self.trace(values, None if self.steers_autograd else ())
        outputs = [result.detach() for result in results] if self.case.computes_in_place else self.fetch(results)
        self.release_values()
        return outputs

    def release_values(self) -> None:
        """Points the parameters back at the sample. They would keep the last values, as large as the module, alive."""
        if self._assigns_parameters:
            for parameter, value in zip(self.parameters.values(), self.values[len(self.inputs) :], strict=True):
                parameter.data = value

    def functional(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Calls the module with these very tensors as its variables. Call `restart` first.

        It is for forward mode and `torch.func`, which wrap the tensors.
        """
        inputs = self._by_input(tensors)
        call = map_call(lambda given: inputs.get(id(given), self.send(given.detach())).clone(), self.call)
        weights = dict(zip(map(id, self.parameters.values()), tensors[len(self.inputs) :], strict=True))
        places = tensor_places(self.module)
        named = {name: weights[id(tensor)] for name, tensor in places.items() if id(tensor) in weights}
        result = torch.func.functional_call(self.module, named, call.args, call.kwargs, tie_weights=False)
        return tuple(self._differentiable_outputs(result, call))


class BackwardFunction(GraphFunction):
    """Gradients as a function of the variables and the cotangents. Its first derivative is the inner one's second.

    Args:
        inner: The function whose backward this is.
        inner_values: The point at which it is taken.
        cotangents: By the position of their output.
        wrt: The positions of the inner variables whose gradients are its outputs.
        gapped: Whether backward gets the cotangents with gaps between their elements.
    """

    def __init__(
        self,
        inner: ModuleFunction,
        inner_values: list[Tensor],
        cotangents: dict[int, Tensor],
        wrt: list[int],
        gapped: bool,
    ) -> None:
        self.inner = inner
        self.inner_values = inner_values
        self.cotangents = cotangents
        self.wrt = wrt
        self.gapped = gapped
        self.case = inner.case
        self.module = inner.module
        self.variant = inner.variant
        self.variables = [inner.variables[variable] for variable in wrt]
        self.variables += [Variable("cotangent of", inner.output_names[output]) for output in cotangents]
        self.values = [*(inner_values[variable] for variable in wrt), *cotangents.values()]
        self.output_names = []
        #: For each gradient, the random weights with which its rows are summed, or None if it is kept whole.
        self._row_weights: list[Tensor | None] = []
        source = generator(self.case.seed, "rows")
        for variable in wrt:
            value = inner_values[variable]
            name = f"gradient of {inner.variables[variable]}"
            if value.numel() > _LARGEST_WHOLE_GRADIENT and value.dim() > 1:
                self._row_weights.append(self.send(noise_like(value.new_empty(len(value), device="cpu"), source)))
                self.output_names.append(f"summed rows of the {name}")
            else:
                self._row_weights.append(None)
                self.output_names.append(name)

    def condensed(self, gradients: Sequence[Tensor | None], leaves: Sequence[Tensor]) -> list[Tensor]:
        """Returns the gradients with zeros for None, and each large one as a random sum of its rows.

        That shows a wrong element as well as a random cotangent on the whole gradient would.
        """
        outputs = []
        for gradient, leaf, weights in zip(gradients, leaves, self._row_weights, strict=True):
            whole = torch.zeros_like(leaf) if gradient is None else dense(gradient)
            outputs.append(whole if weights is None else weights.to(whole.device) @ whole.flatten(1))
        return outputs

    def spread(self, cotangents: Sequence[Tensor]) -> list[Tensor]:
        """Returns what cotangents of the condensed gradients amount to for the whole ones."""
        whole = []
        for cotangent, weights, value in zip(cotangents, self._row_weights, self.values, strict=False):
            if weights is not None:
                cotangent = torch.outer(weights.conj(), self.send(cotangent)).view(value.shape)
            whole.append(cotangent)
        return whole

    def _gradients(self, values: Sequence[Tensor], create_graph: bool) -> tuple[list[Tensor], list[Tensor]]:
        """Runs the inner function and its backward, and returns the leaves and the condensed gradients."""
        inner_values = list(self.inner_values)
        for variable, value in zip(self.wrt, values, strict=False):
            inner_values[variable] = value
        inner_leaves, outputs = self.inner.trace(inner_values, self.wrt)
        leaves = [inner_leaves[variable] for variable in self.wrt]
        cotangents = [self.send(value.detach()).requires_grad_(create_graph) for value in values[len(leaves) :]]
        passed = list(map(with_gaps if self.gapped else torch.clone, cotangents))
        with must_work("backward with create_graph=True" if create_graph else "backward"), self.surroundings():
            gradients = backward([outputs[output] for output in self.cotangents], passed, leaves, create_graph)
            if create_graph:
                require_differentiable(gradient for gradient in gradients if gradient is not None)
            return leaves + cotangents, self.condensed(gradients, leaves)

    def trace(self, values: Sequence[Tensor], live: Live) -> tuple[list[Tensor], list[Tensor]]:
        return self._gradients(values, create_graph=True)

    def evaluate(self, values: Sequence[Tensor]) -> list[Tensor]:
        _, gradients = self._gradients(values, create_graph=False)
        outputs = self.fetch(gradients)
        self.inner.release_values()
        return outputs
