"""`compile`, `inductor`, `aot_autograd`, `export`, `dynamic_shapes`, and compilers that users add."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from gradspec._backends import dynamo
from gradspec._backends.autograd import graph_nodes, is_custom, node_name
from gradspec._backends.capture import FLAT_PREFIX, Captured, Flat, example_tensors
from gradspec._backends.registry import CPU
from gradspec._checks.captures import EVERY_STEP, FIRST, NEW_VALUES, WITHOUT_GRADIENTS, Pair, Step, pair_up
from gradspec._checks.registry import Check, add, built_in, one_dtype, one_of_each_kind
from gradspec._core.calls import FunctionInput, copy_call
from gradspec._core.errors import CheckFailed, NotApplicable, Unsupported, UsageError, may_decline, unknown, within
from gradspec._harness.attributes import plain_values, put_plain_values, retie, ties
from gradspec._harness.batches import batch_axis, declared_axes
from gradspec._harness.trial import Trial

_STEPS = (FIRST, EVERY_STEP[1], NEW_VALUES, WITHOUT_GRADIENTS)
# Sizes that no other axis is likely to have, since dynamo ties equal sizes together.
_WARM_SIZES, _LATER_SIZES = (7, 11), (2, 10, 13)


def _compiled_pair(trial: Trial, backend: dynamo.Counting) -> Pair:
    def capture(module: nn.Module, _call: FunctionInput) -> Captured:
        return Captured(run=dynamo.compiled(module, backend), owner=module)

    return pair_up(trial, "compiled", capture)


def _require_graph_ran(trial: Trial, backend: dynamo.Counting) -> None:
    breaks = dynamo.graph_breaks()
    if breaks and trial.entry.fullgraph:
        raise CheckFailed("\n".join(["the entry asks for a full graph, but it breaks", *breaks[:3]]))
    if not backend.ran:
        raise Unsupported(f"no compiled graph ran: {breaks[0] if breaks else 'there is no operation to compile'}")
    if breaks:
        trial.note(f"the graph breaks: {'; '.join(breaks[:3])}")


def compiles_like_eager(trial: Trial, backend: dynamo.Backend) -> None:
    counting = dynamo.Counting(backend)
    with dynamo.fresh_compiler(backend):
        pair = _compiled_pair(trial, counting)
        for step in _STEPS:
            ran = counting.ran
            pair.step(step)
            if step is FIRST:
                _require_graph_ran(trial, counting)
            elif counting.ran == ran:
                trial.note(f"no compiled graph ran {step.circumstance}")


@built_in(dtypes=one_of_each_kind, claim="supports_compile", locates=True)
def check_compile(trial: Trial) -> None:
    compiles_like_eager(trial, "aot_eager")


@built_in(dtypes=one_dtype, claim="supports_compile", locates=True)
def check_inductor(trial: Trial) -> None:
    compiles_like_eager(trial, "inductor")


@built_in(dtypes=one_of_each_kind, claim="supports_compile", locates=True)
def check_aot_autograd(trial: Trial) -> None:
    made: list[str] = []

    def capture(module: nn.Module, call: FunctionInput) -> Captured:
        flat, values = Flat(module, call), plain_values(module)
        # It runs forward more than once to capture it, and a counter must not notice.
        module.register_forward_pre_hook(lambda *_: put_plain_values(module, values))
        return Captured(run=flat.in_place_of(dynamo.separate_graphs(flat, made)), owner=module, frozen=True)

    with dynamo.quiet():
        pair_up(trial, "AOTAutograd", capture).steps(_STEPS)
    if "backward" not in made:
        trial.note("there is no backward graph; compared outputs and buffers")


@built_in(dtypes=one_of_each_kind, claim="supports_export", locates=True)
def check_export(trial: Trial) -> None:
    nodes = graph_nodes(trial.observe(trial.build(), backward=False).raw_outputs())
    dropped = list(filter(is_custom, nodes))
    # An export is tied to the strides of a fused attention kernel, which has no second derivative.
    order = 0 if dropped else 1 if any(node_name(node).startswith("ScaledDotProduct") for node in nodes) else 2
    if dropped:
        trial.note(f"export drops the custom backward {node_name(dropped[0])}; compared outputs and buffers")
    made: list[Any] = []

    def using(flat: Flat, program: Any) -> Captured:
        module = program.module()
        if retie(module, ties(flat)):
            trial.note("loading the export unties shared parameters; they were tied again to compare gradients")
        return Captured(run=flat.in_place_of(module), owner=module, prefix=FLAT_PREFIX, order=order, frozen=True)

    def capture(module: nn.Module, call: FunctionInput) -> Captured:
        flat = Flat(module, call)
        made.extend((flat, dynamo.export(flat, example_tensors(call, trial.device.torch_device()))))
        return using(*made)

    with dynamo.quiet():
        pair = pair_up(trial, "the export", capture)
        try:  # Now, while its buffers are as they started.
            with may_decline("saving"):
                loaded: Captured | Unsupported = using(made[0], dynamo.reloaded(made[1]))
        except Unsupported as refusal:
            loaded = refusal
        pair.steps([step for step in EVERY_STEP if step is not EVERY_STEP[2]])
        if isinstance(loaded, Captured):
            pair.start.restore()
            with within("saved and loaded"):
                pair.replace("the export", loaded).steps([FIRST, NEW_VALUES])
        elif trial.entry.supports_export:
            raise loaded
        else:
            trial.note(f"compared, but not saved; {loaded}")


@built_in(dtypes=one_dtype, claim="supports_compile")
def check_dynamic_shapes(trial: Trial) -> None:
    if trial.entry.batch_dim is None and not trial.entry.dynamic_axes:
        raise NotApplicable("the entry declares neither batch_dim nor dynamic_axes")
    module = trial.build(device=CPU)
    axes = declared_axes(trial, module)
    with contextlib.suppress(*([NotApplicable] if axes else [])):
        batch, _ = batch_axis(trial, module)
        taken = {(at, each) for axis in axes for at, places in axis.places.items() for each in places}
        if not taken & {(at, places[0]) for at, places in batch.places.items()}:
            axes.append(batch)

    def resized(size: int) -> FunctionInput:
        call = trial.call
        for offset, axis in enumerate(axes):
            call = axis.resized(call, size + 7 * offset)
        return call

    counting = dynamo.Counting("aot_eager")
    with dynamo.fresh_compiler("aot_eager"):
        pair = _compiled_pair(trial, counting)
        for size in _WARM_SIZES:
            pair.step(Step(f"at size {size}", 0, 1), resized(size))
        _require_graph_ran(trial, counting)
        symbolic = counting.compiled
        for size in _LATER_SIZES:
            ran = counting.ran
            pair.step(Step(f"at size {size}", 0, 1), resized(size))
            if counting.compiled > symbolic or counting.ran == ran:
                raise CheckFailed(
                    f"it is compiled again at size {size}, after sizes {_WARM_SIZES[0]} and {_WARM_SIZES[1]} should "
                    "have given a symbolic graph\nforward branches or loops on the size, or makes a Python number of it"
                )


def _captures_like_eager(name: str, capture: Callable[..., Any], trial: Trial) -> None:
    def adapted(module: nn.Module, call: FunctionInput) -> Captured:
        call = copy_call(call)
        return Captured(run=capture(module, call.args, call.kwargs), owner=module)

    pair_up(trial, name, adapted).steps(_STEPS)


def register_compiler(
    name: str, *, backend: dynamo.Backend | None = None, capture: Callable[..., Any] | None = None, group: str = "jit"
) -> None:
    """Adds a check that holds a compiler to eager's outputs, gradients and buffers.

    `backend` is a `torch.compile` back end, by name or as a callable; it defaults to `name`. Any other
    compiler is a `capture(module, args, kwargs)` that returns a callable which uses the module's own tensors.
    """
    if capture is not None:
        if backend is not None or not callable(capture):
            raise UsageError(f"compiler {name!r}: give backend=, or a function as capture=, and not both")
        function = functools.partial(_captures_like_eager, name, capture)
    else:
        backend = name if backend is None else backend
        if not callable(backend) and backend not in dynamo.backend_names():
            raise UsageError(unknown("torch.compile back end", backend, dynamo.backend_names()))
        function = functools.partial(compiles_like_eager, backend=backend)
    add(Check(name, group, function, dtypes=one_of_each_kind, claim="supports_compile", locates=True))
