"""`jit_script`, `jit_trace` and `jit_autodiff`."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import nn

from gradspec._backends import torchscript
from gradspec._backends.flat_module import Flat, example_tensors, inner_of
from gradspec._checks.jit.side_by_side import (
    FIRST_CALL,
    NEW_VALUES,
    SECOND_CALL,
    SECOND_DERIVATIVES,
    THIRD_CALL,
    WITHOUT_GRADIENTS,
    Captured,
    SideBySide,
    Step,
    register_compiler_check,
    side_by_side,
)
from gradspec._checks.shared.facts import lacks_backward, lacks_module
from gradspec._checks.shared.leniency import report_explained
from gradspec._checks.shared.no_grad import DetachUnderNoGrad
from gradspec._core.calls import FunctionInput, call_tensors
from gradspec._core.errors import CheckFailed, NotApplicable, NoVerdict, Unsupported, must_work, within
from gradspec._core.faults import Kind
from gradspec._core.refusals import may_decline
from gradspec._core.user_code import users_frames
from gradspec._engine import Trial
from gradspec._engine.observation import OUTPUT, Observation
from gradspec._spec.declarations import Autodiff

# A branch that one input in ten takes is missed by this many with a chance under 2%.
_DRAWS_TO_FLIP_A_BRANCH = 40
_UNTIL_OPTIMISED = (FIRST_CALL, SECOND_CALL, THIRD_CALL, NEW_VALUES, Step("on the fifth call"))


class _Scripter:
    """Scripts a module, and can then stand any reloaded copy in its place."""

    side = "the script"
    claim = "supports_script"

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.warnings: list[str] = []

    def __call__(self, module: nn.Module, call: FunctionInput) -> Captured:
        self.module = torchscript.script(module)
        return self.captured(self.module)

    def captured(self, scripted: Any) -> Captured:
        return Captured(run=scripted, owner=scripted, order=2)

    def arguments(self, seen: Observation) -> FunctionInput:
        return seen.arguments

    def result(self, seen: Observation) -> Any:
        return seen.result


class _Tracer(_Scripter):
    """Traces a module, with its arguments and its result flattened to tensors."""

    side = "the trace"
    claim = "supports_trace"

    def __call__(self, module: nn.Module, call: FunctionInput) -> Captured:
        self.flat = Flat(module, call)
        with torchscript.noticing_frozen_values(self.warnings):
            self.module = torchscript.trace(self.flat, example_tensors(call, self.trial.case.place))
        return self.captured(self.module)

    def captured(self, scripted: Any) -> Captured:
        return Captured(run=self.flat.in_place_of(scripted), owner=inner_of(scripted), order=2, frozen=True)

    def arguments(self, seen: Observation) -> FunctionInput:
        return FunctionInput(*call_tensors(seen.arguments))

    def result(self, seen: Observation) -> Any:
        return tuple(part.value for part in seen.of_kind(OUTPUT).values())


def _require_reloads(trial: Trial, compiler: _Scripter, pair: SideBySide) -> None:
    """Fails unless the script still agrees with eager after saving to a buffer and to a file."""
    module = compiler.module
    for medium, reload in (("a buffer", torchscript.through_buffer), ("a file", torchscript.through_file)):
        try:
            with may_decline("saving"):
                module = reload(module)
        except Unsupported as refusal:
            if trial.entry.claim(compiler.claim):
                raise
            trial.waive("not_saved", f"compared, but not saved; {refusal}")
            return
        with within(f"saved to {medium} and loaded"):
            pair.replace(compiler.captured(module)).steps(FIRST_CALL)


def _behaves_like_eager(trial: Trial, compiler: _Scripter) -> None:
    """Compares a script or a trace with eager, over several calls and after reloading."""
    torchscript.require()
    pair = side_by_side(trial, compiler.side, compiler).steps(FIRST_CALL)
    assert pair.last is not None
    if misfit := torchscript.misfit(torchscript.output_type(compiler.module), compiler.result(pair.last)):
        raise CheckFailed(misfit, kind=Kind.WRONG_STRUCTURE)
    pair.steps(SECOND_CALL, THIRD_CALL, NEW_VALUES, SECOND_DERIVATIVES, WITHOUT_GRADIENTS)
    if compiler.warnings:
        pair.steps(*(NEW_VALUES._replace(draw=draw) for draw in range(2, _DRAWS_TO_FLIP_A_BRANCH)))
    _require_reloads(trial, compiler, pair)


@register_compiler_check("jit_script", claim="supports_script", lacks=lacks_module)
def check_jit_script(trial: Trial) -> None:
    """The scripted module gives eager's outputs, gradients to second order and buffers.

    Its declared output types must fit, and it must still agree after saving and loading. torch 2.16 has no TorchScript,
    so there the case is `unsupported`.

    Catches: a branch on `torch.jit.is_scripting()` that detaches.

    Message:

        gradient of input 'x' differs: worst at [2, 0], the script -2.074, eager -4.149

    Fix: Make the branches agree, or set `supports_script=False`.
    """
    _behaves_like_eager(trial, _Scripter(trial))


class _DetachingTracer(_Tracer):
    """Traces with `detach()` in place of `no_grad`, which a trace does not record."""

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial)
        self.mode = DetachUnderNoGrad(lambda tensor: tensor.requires_grad)

    def __call__(self, module: nn.Module, call: FunctionInput) -> Captured:
        with self.mode:
            return super().__call__(module, call)


def _report_dropped_no_grad(trial: Trial, failure: CheckFailed) -> None:
    """Raises the failure, and says so if the trace is right once `detach()` takes the place of `no_grad`."""
    tracer = _DetachingTracer(trial)
    try:
        _behaves_like_eager(trial, tracer)
    except (CheckFailed, NoVerdict):
        raise failure from None
    if not (source := tracer.mode.source):
        raise failure
    failure.locate(source=source)
    explanation = f"a trace does not record the no_grad at {source}; it would record detach()"
    report_explained(trial, failure, explanation, cause=f"no_grad at {source}")


@register_compiler_check("jit_trace", claim="supports_trace")
def check_jit_trace(trial: Trial) -> None:
    """The traced module gives eager's results, also on other values than it was traced with.

    It must still agree after saving and loading. If the tracer warns, 40 draws are tried; a frozen branch shows only if
    one of them flips it.

    Catches: a scale that is read with `.item()`, and becomes a constant of the trace.

    Message:

        on new input values: output differs: worst at [0, 1], the trace -1.311, eager -1

    Fix: Keep values in tensors, or set `supports_trace=False`.
    """
    try:
        _behaves_like_eager(trial, _Tracer(trial))
    except CheckFailed as failure:
        if failure.kind is not Kind.WRONG_GRADIENT or trial.entry.supports_trace:
            raise
        _report_dropped_no_grad(trial, failure)


def _optimised_by(compiler: _Scripter, trial: Trial, fuse: bool) -> torchscript.Placement:
    """Compares with eager until the executor has optimised the graph, and returns where its nodes lie."""
    with torchscript.keeping_subgraphs(fuse):
        pair = side_by_side(trial, compiler.side, compiler).steps(*_UNTIL_OPTIMISED)
        assert pair.last is not None
        call = compiler.arguments(pair.last)
        with must_work("reading the optimised graph"), torch.enable_grad():
            return torchscript.placement(torchscript.optimised_graph(compiler.module, call.args, call.kwargs))


def _optimised(trial: Trial, fuse: bool) -> torchscript.Placement:
    """Compares the executor's differentiable subgraphs with eager: of a script if it can, else of a trace."""
    compilers = [kind(trial) for kind in (_Scripter, _Tracer) if trial.entry.claim(kind.claim) is not False]
    if not compilers:
        raise NotApplicable("supports_script and supports_trace are False")
    for compiler in compilers[:-1]:
        with contextlib.suppress(Unsupported):
            return _optimised_by(compiler, trial, fuse)
    return _optimised_by(compilers[-1], trial, fuse)


def _optimised_as_far_as_it_goes(trial: Trial, declared: Autodiff | None) -> torchscript.Placement:
    """Compares the optimised graphs with fusion, and without it if only the forced fusion fails.

    Fusion on a CPU without LLVM is a debugging mode with bugs of its own, which users never meet. Where torch fuses
    by default, nothing is excused.
    """
    try:
        return _optimised(trial, fuse=True)
    except CheckFailed as failure:
        is_forced = trial.device.name == "cpu" and not torch._C._llvm_enabled()
        is_in_users_code = failure.__cause__ is not None and users_frames(failure.__cause__)
        if not is_forced or is_in_users_code or (declared is not None and declared.fusible):
            raise
        found = _optimised(trial, fuse=False)
        reason = f"compared without fusion; forced on for the CPU, it fails {failure.headline}"
        trial.waive("forced_fusion", reason, tensors=failure.tensors, leaves_unchecked=True)
        return found


def _require_graphs_on_their_own(trial: Trial) -> None:
    """Runs the symbolic forward and backward graphs outside the executor, and compares them with eager."""

    def capture(module: nn.Module, call: FunctionInput) -> Captured:
        flat = Flat(module, call)
        traced = torchscript.trace(flat, example_tensors(call, trial.case.place))
        return Captured(run=flat.in_place_of(torchscript.differentiated(traced)), owner=module, frozen=True)

    try:
        with within("with the forward and backward graphs run on their own"):
            side_by_side(trial, "the symbolic gradient", capture).steps(FIRST_CALL)
    except Unsupported:
        reason = "only parts of the graph have a symbolic derivative; compared inside the executor"
        trial.waive("partly_symbolic", reason)


@register_compiler_check("jit_autodiff", lacks=lacks_backward)
def check_jit_autodiff(trial: Trial) -> None:
    """TorchScript's own derivatives and fusion groups give eager's results.

    The symbolic forward and backward graphs are also run on their own, on the sample's values. An `Autodiff` record
    says which nodes must be in them. Fusion is forced on for the CPU; a module that fails only then, and declares no
    fusible node, is compared without it and passes with a waiver.

    Catches: TorchScript's derivative of a complex tanh, which lacks a conjugate.

    Message:

        on the second call: gradient of input 'input' differs: worst at [2, 4], the script 3.317-4.022j, eager
        -5.199+0.3827j

    Fix: The bug is usually torch's: avoid the operation in scripts, or expect the failure.
    """
    torchscript.require()
    declared = trial.sample.autodiff or trial.entry.autodiff
    try:
        found = _optimised_as_far_as_it_goes(trial, declared)
    except Unsupported as refusal:
        if declared is None or not declared.differentiated:
            raise
        raise CheckFailed(f"the entry declares autodiff, but {refusal}", kind=Kind.BROKEN_CLAIM) from refusal.__cause__
    if declared is not None and (lines := torchscript.misplaced_nodes(found, declared)):
        raise CheckFailed("the optimised graph is not as declared", *lines, kind=Kind.BROKEN_CLAIM)
    if not found.subgraphs and declared is None:
        raise Unsupported("TorchScript differentiates no part of it symbolically")
    if found.subgraphs and trial.entry.supports_trace is not False:
        _require_graphs_on_their_own(trial)
