"""`jit_script`, `jit_trace` and `jit_autodiff`."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import attrs
import torch
from torch import nn

from gradspec._backends import torchscript
from gradspec._backends.capture import FLAT_PREFIX, Captured, Flat, example_tensors
from gradspec._checks.captures import EVERY_STEP, FIRST, NEW_VALUES, Pair, Step, pair_up
from gradspec._checks.registry import built_in, one_of_each_kind
from gradspec._core.calls import FunctionInput, call_tensors
from gradspec._core.errors import CheckFailed, NotApplicable, Unsupported, may_decline, must_work, within
from gradspec._harness.trial import Trial
from gradspec._spec.declarations import Autodiff

_DRAWS_TO_FLIP_A_BRANCH = 40
_UNTIL_OPTIMISED = (*EVERY_STEP[:4], Step("on the fifth call", 0, 1))


@attrs.define
class _Scripting:
    """Captures a module, and can then stand any reloaded copy in its place."""

    trial: Trial
    traces: bool
    module: Any = None
    flat: Flat | None = None
    warnings: list[str] = attrs.Factory(list)

    def __call__(self, module: nn.Module, call: FunctionInput) -> Captured:
        if not self.traces:
            return self.using(torchscript.script(module))
        self.flat = Flat(module, call)
        with torchscript.noticing_frozen_values(self.warnings):
            return self.using(torchscript.trace(self.flat, example_tensors(call, self.trial.device.torch_device())))

    def using(self, scripted: Any) -> Captured:
        self.module = scripted
        if self.flat is None:
            return Captured(run=scripted, owner=scripted, order=2)
        return Captured(run=self.flat.in_place_of(scripted), owner=scripted, prefix=FLAT_PREFIX, order=2, frozen=True)

    @property
    def side(self) -> str:
        return "the trace" if self.traces else "the script"

    def arguments(self, passed: FunctionInput) -> FunctionInput:
        return FunctionInput(*call_tensors(passed)) if self.traces else passed


def _require_declared_types(capture: _Scripting, pair: Pair) -> None:
    assert pair.last is not None
    outputs = tuple(part.value for part in pair.last.of_kind("output").values())
    if found := torchscript.misfit(
        torchscript.output_type(capture.module), outputs if capture.traces else pair.last.result
    ):
        raise CheckFailed(found)


def _behaves_like_eager(trial: Trial, traces: bool, claim: bool | None) -> None:
    torchscript.require()
    capture = _Scripting(trial, traces)
    pair = pair_up(trial, capture.side, capture).steps(EVERY_STEP[:1])
    _require_declared_types(capture, pair)
    pair.steps(EVERY_STEP[1:])
    if capture.warnings:
        pair.steps([NEW_VALUES._replace(draw=draw) for draw in range(2, _DRAWS_TO_FLIP_A_BRANCH)])
    for medium, reload in (("a buffer", torchscript.through_buffer), ("a file", torchscript.through_file)):
        try:
            with may_decline("saving"):
                loaded = reload(capture.module)
        except Unsupported as refusal:
            if claim:
                raise
            trial.note(f"compared, but not saved; {refusal}")
            return
        with within(f"saved to {medium} and loaded"):
            pair = pair.replace(capture.side, capture.using(loaded)).steps([FIRST])


@built_in(dtypes=one_of_each_kind, claim="supports_script", locates=True)
def check_jit_script(trial: Trial) -> None:
    _behaves_like_eager(trial, False, trial.entry.supports_script)


@built_in(dtypes=one_of_each_kind, claim="supports_trace", locates=True)
def check_jit_trace(trial: Trial) -> None:
    _behaves_like_eager(trial, True, trial.entry.supports_trace)


def misplaced_nodes(found: torchscript.Placement, declared: Autodiff) -> list[str]:
    def place(kind: str) -> str:
        if kind in found.fused | found.differentiated:
            return "it is in a fusion group" if kind in found.fused else "it is in one, but not fused"
        return "it is outside any" if kind in found.outside else "the graph has no such node"

    listed, inside = (*declared.nonfusible, *declared.fusible), found.differentiated | found.fused
    if not declared.differentiated:
        unexpected = [kind for kind in listed or sorted(inside) if kind in inside]
        return [f"unexpected: {kind} is in a differentiable subgraph" for kind in unexpected]
    lines = [] if found.subgraphs else ["missing: the graph has no differentiable subgraph"]
    for kind in declared.nonfusible:
        if kind in found.fused:
            lines.append(f"wrongly fused: {kind} is in a fusion group")
        elif kind not in found.differentiated:
            lines.append(f"missing: {kind} must be in a differentiable subgraph; {place(kind)}")
    for kind in declared.fusible:
        if kind not in found.fused:
            lines.append(f"missing: {kind} must be fused inside a differentiable subgraph; {place(kind)}")
    return lines


def _optimised(trial: Trial, fuse: bool) -> torchscript.Placement:
    """Compares the executor's differentiable subgraphs with eager: of a script if it can, else of a trace."""
    ways = [
        traces
        for traces, claim in ((False, trial.entry.supports_script), (True, trial.entry.supports_trace))
        if claim is not False
    ]
    if not ways:
        raise NotApplicable("supports_script and supports_trace are False")
    for traces in ways:
        capture = _Scripting(trial, traces)
        with contextlib.suppress(*([] if traces is ways[-1] else [Unsupported])), torchscript.keeping_subgraphs(fuse):
            pair = pair_up(trial, capture.side, capture).steps(_UNTIL_OPTIMISED)
            assert pair.last is not None
            call = capture.arguments(pair.last.arguments)
            with must_work("reading the optimised graph"), torch.enable_grad():
                return torchscript.placement(torchscript.optimised_graph(capture.module, call.args, call.kwargs))
    raise AssertionError("the last way returns or raises")


def _optimised_as_far_as_it_goes(trial: Trial, declared: Autodiff | None) -> torchscript.Placement:
    """Fusion without LLVM is a debugging mode with faults of its own, which users never meet."""
    try:
        return _optimised(trial, fuse=True)
    except CheckFailed as failure:
        if trial.device.name != "cpu" or (declared is not None and declared.fusible):
            raise
        found, cause = _optimised(trial, fuse=False), str(failure).partition("\n")[0]
        trial.note(f"compared without fusion; forced on for the CPU, it fails {cause}")
        return found


def _standalone(trial: Trial, module: nn.Module, call: FunctionInput) -> Captured:
    flat = Flat(module, call)
    traced = torchscript.trace(flat, example_tensors(call, trial.device.torch_device()))
    return Captured(run=flat.in_place_of(torchscript.differentiated(traced)), owner=module, frozen=True)


@built_in(dtypes=one_of_each_kind, locates=True)
def check_jit_autodiff(trial: Trial) -> None:
    torchscript.require()
    declared = trial.sample.autodiff or trial.entry.autodiff
    try:
        found = _optimised_as_far_as_it_goes(trial, declared)
    except Unsupported as refusal:
        if declared is not None and declared.differentiated:
            raise CheckFailed(f"the entry declares autodiff, but {refusal}") from refusal.__cause__
        raise
    if declared is not None and (lines := misplaced_nodes(found, declared)):
        raise CheckFailed("\n".join(["the optimised graph is not as declared", *lines]))
    if not found.subgraphs and declared is None:
        raise Unsupported("TorchScript differentiates no part of it symbolically")
    if not found.subgraphs or trial.entry.supports_trace is False:
        return
    try:
        with within("with the forward and backward graphs run on their own"):
            pair_up(trial, "the symbolic gradient", functools.partial(_standalone, trial)).steps([FIRST])
    except Unsupported:
        trial.note("only parts of the graph have a symbolic derivative; compared inside the executor")
