"""`compile`, `aot_autograd` and `dynamic_shapes`."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from torch import nn

from gradspec._backends import dynamo
from gradspec._backends.flat_module import Flat
from gradspec._checks.jit.side_by_side import USUAL_STEPS, Captured, Step, register_compiler_check, side_by_side
from gradspec._checks.jit.torch_compile import (
    compiled_beside_eager,
    compiled_with,
    compiles_like_eager,
    require_graph_ran,
)
from gradspec._checks.shared.axes import varying_axes
from gradspec._checks.shared.operator_search import name_operator
from gradspec._core.calls import FunctionInput
from gradspec._core.errors import CheckFailed, NotApplicable, Unsupported
from gradspec._core.faults import Kind
from gradspec._engine import Trial
from gradspec._engine.variants.axes import Axis, resized_apart
from gradspec._modules.attributes import plain_values, put_plain_values, tensor_places
from gradspec._modules.saved_state import SavedState

# Sizes that no other axis is likely to have, since dynamo ties equal sizes together.
_WARM_UP_SIZES = (7, 11)
_LATER_SIZES = (2, 10, 13)
_register = functools.partial(register_compiler_check, claim="supports_compile")


@_register("compile", diagnose=functools.partial(name_operator, compiled_with("aot_eager")))
def check_compile(trial: Trial) -> None:
    """`torch.compile` with `aot_eager` gives eager's outputs, gradients and buffers.

    A graph must really have run. Graph breaks are noted, and fail with `fullgraph=True`. Bugs of generated code are
    for `inductor`.

    Catches: a clamp that is left out while `torch.compiler.is_compiling()`.

    Message:

        output differs: worst at [2, 0], compiled -1.405, eager 0 (allowed 1.2e-05; 6 of 20 elements)

    Fix: Make the branches agree. If the message names an operator, `gradspec repro` writes the bug report.
    `supports_compile=False` opts out.
    """
    compiles_like_eager(trial, "aot_eager")


@_register("aot_autograd")
def check_aot_autograd(trial: Trial) -> None:
    """The forward and backward graphs of AOTAutograd, each run on its own, give eager's results.

    It cannot take tensors that are not inputs, parameters or buffers.

    Catches: torch's decomposition of a GRU, which leaves out the dropout between layers.

    Message:

        output[0] differs: worst at [3, 1], AOTAutograd 0.01674, eager 0.2643 (allowed 4.5e-06; 12 of 12 elements)

    Fix: The bug is usually in a decomposition: report it with `gradspec repro`, and expect the failure.
    """
    graphs: list[str] = []

    def capture(module: nn.Module, call: FunctionInput) -> Captured:
        flat = Flat(module, call)
        values = plain_values(module)
        start = SavedState(module)

        def restart(*_: object) -> None:
            put_plain_values(module, values)
            start.restore_hooks()

        # It runs forward more than once to capture it, and a counter must not notice.
        flat.register_forward_pre_hook(restart)
        return Captured(
            run=flat.in_place_of(dynamo.separate_graphs(flat, tensor_places(flat), graphs)), owner=module, frozen=True
        )

    with dynamo.quiet():
        side_by_side(trial, "AOTAutograd", capture).steps(*USUAL_STEPS)
    if "backward" not in graphs:
        trial.note("there is no backward graph; compared outputs and buffers")


def _require_one_graph(trial: Trial, axes: Sequence[Axis], starts_symbolic: bool) -> None:
    """Compares with eager at several sizes, and fails if a later size is compiled again."""

    def step_at(size: int) -> None:
        pair.step(Step(f"at size {size}"), resized_apart(trial.call, axes, size))

    counting = dynamo.Counting("aot_eager")
    with dynamo.fresh_compiler("aot_eager"):
        pair = compiled_beside_eager(trial, counting, dynamic=axes if starts_symbolic else ())
        for size in _WARM_UP_SIZES:
            step_at(size)
        require_graph_ran(trial, counting)
        symbolic = counting.compiled
        for size in _LATER_SIZES:
            ran = counting.ran
            step_at(size)
            if counting.compiled > symbolic or counting.ran == ran:
                compiled = counting.compiled
                step_at(size)
                if counting.compiled > compiled:
                    raise Unsupported("it is compiled again on every call, whatever the size")
                raise CheckFailed(
                    f"it is compiled again at size {size}, after sizes {_WARM_UP_SIZES[0]} and {_WARM_UP_SIZES[1]} "
                    "should have given a symbolic graph",
                    "forward branches or loops on the size, or makes a Python number of it",
                    kind=Kind.RECOMPILATION,
                )


@_register("dynamic_shapes", dtypes="one", locate=False)
def check_dynamic_shapes(trial: Trial) -> None:
    """Compiled for symbolic sizes, the module is right at five sizes and is not compiled again.

    It needs `batch_dim` or `dynamic_axes`.

    Catches: a Python loop over the batch.

    Message:

        it is compiled again at size 2, after sizes 7 and 11 should have given a symbolic graph
        forward branches or loops on the size, or makes a Python number of it

    Fix: Use tensor operations in place of the loop or branch, or do not declare that axis.
    """
    if trial.entry.batch_dim is None and not trial.entry.dynamic_axes:
        raise NotApplicable("the entry declares neither batch_dim nor dynamic_axes")
    if not (axes := varying_axes(trial)):
        raise NotApplicable("the sample has no batch axis")
    try:
        _require_one_graph(trial, axes, starts_symbolic=True)
    except Unsupported as refusal:
        if refusal.__cause__ is None:
            raise
        # If dynamo takes the module at a fixed size, then raising for a symbolic one is a bug.
        _require_one_graph(trial, axes, starts_symbolic=False)


@_register(
    "inductor", group="thorough", dtypes="one", diagnose=functools.partial(name_operator, compiled_with("inductor"))
)
def check_inductor(trial: Trial) -> None:
    """`torch.compile` with its real code generator gives eager's results.

    It is `compile` with Inductor and the sample's strides, and needs a C++ compiler. What `compile` declines is
    `unsupported`; any other exception of Inductor or its code fails.

    Catches: a clamp that is left out while `torch.compiler.is_compiling()`, or wrong generated code.

    Message:

        output differs: worst at [2, 0], compiled -1.405, eager 0 (allowed 1.2e-05; 6 of 20 elements)

    Fix: If the message names an operator, report it with `gradspec repro`, and expect the failure.
    """
    try:
        compiles_like_eager(trial, "inductor")
    except Unsupported as refusal:
        if refusal.__cause__ is None:
            raise
        dynamo.require_working_inductor(trial.case.place)
        compiles_like_eager(trial, "aot_eager")
        compiles_like_eager(trial, "inductor", refusals=())
