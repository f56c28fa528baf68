"""Gradients that an entry declares not to be the derivative."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from gradspec._core.calls import invoke, sent_to
from gradspec._core.errors import UsageError, entry_code, explaining, unknown
from gradspec._core.rng import cotangent_for
from gradspec._engine import Fixed, ModuleFunction, Trial
from gradspec._engine.observation import GRADIENT, observed
from gradspec._spec.declarations import CustomGradient

Pairs = frozenset[tuple[int, int]]


def _covered(declared: CustomGradient, function: ModuleFunction) -> tuple[list[int], list[int]]:
    """Returns the positions of the variables and of the outputs that a declaration covers."""
    names = [variable.name for variable in function.variables]
    variables = [index for index, name in enumerate(names) if declared.covers_variable(name, function.arguments)]
    labelled = enumerate(zip(function.output_paths, function.output_names, strict=True))
    outputs = [index for index, (path, label) in labelled if declared.covers_output(path, label)]
    known = [*function.arguments, *(function.case.prefix + name for name, _ in function.module.named_parameters())]
    if not variables and not any(declared.covers_variable(name, function.arguments) for name in known):
        raise UsageError(f"CustomGradient: {unknown('input or parameter', declared.wrt, known)}")
    if not outputs:
        raise UsageError(f"CustomGradient: {unknown('output', declared.output, function.output_names)}")
    return variables, outputs


def exempt_pairs(trial: Trial, function: ModuleFunction) -> Pairs:
    """Returns the (variable, output) pairs whose gradient is declared not to be the derivative."""
    pairs: set[tuple[int, int]] = set()
    for declared in trial.case.custom_gradients:
        variables, outputs = _covered(declared, function)
        pairs |= {(variable, output) for variable in variables for output in outputs}
        if variables and declared.reference is None:
            tensors = [f"gradient of {function.variables[variable]}" for variable in variables]
            trial.waive("declared_gradient", f"not checked, as declared: {declared.reason}", tensors=tensors)
    return frozenset(pairs)


def undeclared(function: ModuleFunction, exempt: Pairs) -> tuple[list[int], list[int]]:
    """Returns variables and outputs with no exempt pair between them.

    It first drops the outputs that are exempt for every variable, and then the variables that are exempt for any other
    output.
    """
    variables = range(len(function.variables))
    outputs = [
        output
        for output in range(len(function.output_names))
        if not all((variable, output) in exempt for variable in variables)
    ]
    return [variable for variable in variables if not any((variable, output) in exempt for output in outputs)], outputs


def leaves_submodules_checkable(trial: Trial) -> bool:
    """Whether submodules can be checked alone, which needs all declarations to be for parameters.

    A declaration for an input or an output has no counterpart in a submodule, which would then be reported.
    """
    if not trial.case.custom_gradients:
        return True
    names = [trial.case.prefix + name for name, _ in trial.probing.module.named_parameters()]
    return all(
        declared.wrt is not None and any(declared.covers_variable(name, []) for name in names)
        for declared in trial.case.custom_gradients
    )


def _alone(tensors: Sequence[Tensor]) -> object:
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


def require_declared_references(trial: Trial, function: ModuleFunction) -> bool:
    """Compares backward with each declaration's reference. Returns whether there was any."""
    has_compared = False
    for declared in trial.case.custom_gradients:
        variables, outputs = _covered(declared, function)
        if declared.reference is None or not variables:
            continue
        forward = function.forward(function.values)
        cotangents = {
            output: cotangent_for(forward.outputs[output], trial.seed, (str(output),)).to(
                forward.outputs[output].device
            )
            for output in outputs
        }
        found = forward.pull([cotangents.get(output) for output in range(len(forward.outputs))])
        got = []
        for variable in variables:
            gradient = found[variable]
            got.append(torch.zeros_like(function.values[variable]) if gradient is None else gradient)
        function.restart()
        with entry_code("the reference of a CustomGradient"):
            reference = functools.partial(declared.reference, function.module, _alone(list(cotangents.values())))
            wanted = invoke(reference, sent_to(function.values[0].device, function.call))
        label = f"the gradient of {', '.join(str(function.variables[variable]) for variable in variables)}"
        actual, expected = (observed(label, side, GRADIENT) for side in (_alone(got), wanted))
        with explaining(f"declared: {declared.reason}"):
            trial.judge(
                actual, expected, Fixed(at_least=trial.case.tolerance), ("backward", "declared"), exact_dtype=False
            )
        has_compared = True
    return has_compared
