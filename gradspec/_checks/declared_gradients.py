"""Gradients with another source of truth than finite differences: declarations and references."""

from __future__ import annotations

from torch import Tensor

from gradspec._backends.registry import CPU
from gradspec._core.calls import copy_call
from gradspec._core.compare import differences
from gradspec._core.errors import CheckFailed, UsageError, entry_code, unknown, within
from gradspec._harness.observation import GRADIENT, cotangent_for
from gradspec._harness.programs import ModuleProgram
from gradspec._harness.trial import Trial, declarations
from gradspec._spec.declarations import CustomGradient
from gradspec._spec.samples import reference_call

Pairs = frozenset[tuple[int, int]]


def _covered(declared: CustomGradient, program: ModuleProgram) -> tuple[list[int], list[int]]:
    names = [variable.name for variable in program.variables]
    variables = [at for at, name in enumerate(names) if declared.covers_variable(name, program.arguments)]
    labelled = enumerate(zip(program.output_paths, program.output_names, strict=True))
    outputs = [at for at, (path, label) in labelled if declared.covers_output(path, label)]
    known = [*program.arguments, *(name for name, _ in program.module.named_parameters())]
    if not variables and not any(declared.covers_variable(name, program.arguments) for name in known):
        raise UsageError(f"CustomGradient: {unknown('input or parameter', declared.wrt, known)}")
    if not outputs:
        raise UsageError(f"CustomGradient: {unknown('output', declared.output, program.output_names)}")
    return variables, outputs


def exempt_pairs(trial: Trial, program: ModuleProgram) -> Pairs:
    """The (variable, output) pairs whose gradient is declared not to be the derivative."""
    pairs: set[tuple[int, int]] = set()
    for declared in declarations(trial):
        variables, outputs = _covered(declared, program)
        pairs |= {(variable, output) for variable in variables for output in outputs}
        if variables and declared.reference is None:
            trial.note(f"not checked, as declared: {declared.reason}")
    return frozenset(pairs)


def undeclared(program: ModuleProgram, exempt: Pairs) -> tuple[list[int], list[int]]:
    """Variables and outputs with no exempt pair between them. Whole outputs go first, then variables."""
    variables = range(len(program.variables))
    outputs = [at for at in range(len(program.output_names)) if not all((each, at) in exempt for each in variables)]
    return [at for at in variables if not any((at, each) in exempt for each in outputs)], outputs


def require_declared_references(trial: Trial, program: ModuleProgram) -> bool:
    """Holds backward to each declaration's reference. Returns whether there was any."""
    compared = False
    for declared in declarations(trial):
        variables, outputs = _covered(declared, program)
        if declared.reference is None or not variables:
            continue
        forward = program.forward(program.values)
        seeds = {at: cotangent_for(forward.outputs[at], trial.seed, (str(at),)) for at in outputs}
        found = forward.pull([seeds.get(at) for at in range(len(forward.outputs))])
        got = [program.values[at] * 0 if found[at] is None else found[at] for at in variables]
        program.restart()
        call, cotangent = copy_call(program.call), tuple(seeds.values())
        with entry_code("the reference of a CustomGradient"):
            wanted = declared.reference(program.module, _alone(cotangent), *call.args, **call.kwargs)
        label = f"the gradient of {', '.join(str(program.variables[at]) for at in variables)}"
        for line in differences(_alone(tuple(got)), wanted, label, sides=("backward", "declared"), exact_dtype=False):
            raise CheckFailed(f"{line}\ndeclared: {declared.reason}")
        compared = True
    return compared


def _alone(tensors: tuple[Tensor | None, ...]) -> object:
    return tensors[0] if len(tensors) == 1 else tensors


def agrees_with_reference(trial: Trial) -> bool:
    """A second opinion from autograd on the sample's reference. False if it has none to give."""
    if trial.sample.reference_fn is None or declarations(trial):
        return False
    module = trial.build(device=CPU)
    try:
        expected = trial.observe(module, device=CPU, run=reference_call(trial.sample, module)).only(GRADIENT)
    except CheckFailed:
        return False
    if expected.missing or not all(each.isfinite().all() for each in expected.tensors(GRADIENT).values()):
        return False
    with within("against the gradient of the reference"):
        trial.compare(trial.observe(trial.build()), expected, ("backward", "reference"))
    return True
