"""`bounded_shapes`: XLA's dynamic sizes with an upper bound."""

from __future__ import annotations

import torch
from torch import Tensor

from gradspec._backends import xla
from gradspec._checks.registry import register_check
from gradspec._checks.shared.axes import batch_axis
from gradspec._checks.shared.facts import lacks_batch_dim
from gradspec._checks.shared.inputs import is_inplace
from gradspec._checks.shared.on_device import STEPPING, Salt
from gradspec._core.calls import sent_to
from gradspec._core.errors import CheckFailed, NotApplicable, must_work, within
from gradspec._core.faults import Kind
from gradspec._core.refusals import ANY_EXCEPTION, may_decline
from gradspec._core.rng import cotangent_for, generator
from gradspec._engine import Trial
from gradspec._engine.observation import EXTRA, GRADIENT, OUTPUT, Key, Observation
from gradspec._engine.variants.axes import picked_leaf
from gradspec._engine.variants.variant import FORWARD_ONLY, Variant

_BOUND = 8
#: How many rows each step picks. They go up and down, and none repeats.
_COUNTS = (3, 5, 2, 6, 4)
# The first steps compile the graph, and may compile another for what the first one set up.
_WARM_UP = 2


class _MaskedBatch:
    """A batch from which a mask picks rows on the device, so that their number is dynamic there."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._axis, self._output_axes = batch_axis(trial)
        self._call = self._axis.resized(trial.call, _BOUND)
        self._salt = Salt(trial.case.place)
        #: The CPU's forward on all rows.
        self.whole = trial.on_cpu.step(FORWARD_ONLY, Variant(call=self._call))

    def on_cpu(self, rows: Tensor) -> Observation:
        """Runs forward, backward and an optimizer step on these rows, at an ordinary size."""
        call = self._axis.select(self._call, rows.tolist())
        return self._trial.on_cpu.step(STEPPING, Variant(call=call)).only(OUTPUT, GRADIENT, EXTRA)

    def on_device(self, rows: Tensor, expected: Observation) -> Observation:
        """Does the same on the device, where `nonzero` finds the rows."""
        trial = self._trial
        place = trial.case.place
        module = trial.build()
        mask = torch.zeros(_BOUND).index_fill_(0, rows, 1.0).to(place)
        dynamic_rows = torch.nonzero(self._salt.added(mask)).squeeze(1)

        def cotangent(key: Key) -> Tensor:
            """Returns the CPU's cotangent, with a dynamic size wherever the output has one."""
            on_cpu = cotangent_for(expected.parts[key].value, trial.seed, key)
            axis = self._output_axes.get(key)
            if axis is None:
                return on_cpu.to(place)
            padded = torch.zeros_like(self.whole.parts[key].value).index_copy_(axis, rows, on_cpu)
            return padded.to(place).index_select(axis, dynamic_rows)

        dynamic = Variant(
            call=self._axis.on(sent_to(place, self._call), lambda tensor, dim: picked_leaf(tensor, dim, dynamic_rows)),
            is_call_ready=True,
            input_layout=torch.clone if is_inplace(trial) else lambda tensor: tensor,
            make_cotangent=cotangent,
        )
        return trial.advance(module, STEPPING, dynamic)


@register_check(
    "bounded_shapes",
    group="device",
    devices="xla",
    dtypes="one",
    weights="moved",
    claim="supports_bounded_shapes",
    lacks=lacks_batch_dim,
    slow=True,
)
def check_bounded_shapes(trial: Trial) -> None:
    """Under XLA's bounded dynamic shapes, any number of rows gives the CPU's results with one graph.

    The rows are picked by `nonzero`, for five counts, with backward and an optimizer step. It needs `batch_dim`.

    Catches: torch_xla's mean of `mse_loss`, which divides by the bound and not by the count.

    Message:

        for 3 of 8 rows: output differs: xla 0.4776, cpu 1.274 (allowed 2.1e-05; 1 of 1 elements)

    Fix: Avoid reading the size in Python, and operations that fall back to the CPU; or set
    `supports_bounded_shapes=False`.
    """
    batch = _MaskedBatch(trial)
    if batch.whole.drew:
        raise NotApplicable("the module draws random numbers, which cannot be replayed at a dynamic size")
    for step, count in enumerate(_COUNTS):
        rows = torch.randperm(_BOUND, generator=generator(trial.seed, step))[:count].sort().values
        expected = batch.on_cpu(rows)
        compilations = trial.device.compile_count()
        with within(f"for {count} of {_BOUND} rows"):
            refusals = () if step else ANY_EXCEPTION  # Once one count has worked, an exception is a bug.
            with may_decline("XLA's dynamic shapes", refusals), must_work("a step"), xla.symbolic_sizes():
                actual = batch.on_device(rows, expected)
            trial.compare(actual, expected, (trial.device.name, "cpu"))
        if step >= _WARM_UP and trial.device.compile_count() != compilations:
            raise CheckFailed(
                f"a new graph is compiled for {count} of {_BOUND} rows, after two steps of warm-up",
                "the size is read in Python or by an operation that runs on the CPU, "
                "or XLA_EXPERIMENTAL lacks nonzero:masked_select",
                kind=Kind.RECOMPILATION,
            )
