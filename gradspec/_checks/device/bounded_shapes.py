"""`bounded_shapes`: XLA's dynamic sizes with an upper bound."""

from __future__ import annotations

import torch
from torch import Tensor

from gradspec._backends import xla
from gradspec._backends.autograd import backward
from gradspec._checks.registry import register_check
from gradspec._checks.shared.axes import batch_axis
from gradspec._checks.shared.facts import lacks_batch_dim
from gradspec._checks.shared.inputs import is_inplace
from gradspec._checks.shared.on_device import STEPPING, Salt, optimizer_step
from gradspec._core.calls import invoke, map_call, sent_to
from gradspec._core.dtypes import is_inexact
from gradspec._core.errors import CheckFailed, NotApplicable, must_work, within
from gradspec._core.faults import Kind
from gradspec._core.refusals import ANY_EXCEPTION, may_decline
from gradspec._core.rng import cotangent_for, generator
from gradspec._engine import Trial
from gradspec._engine.observation import EXTRA, GRADIENT, OUTPUT, Key, Observation, Part, gradient_key, output_parts
from gradspec._engine.variants.axes import picked_leaf
from gradspec._engine.variants.variant import FORWARD_ONLY, Variant

_BOUND = 8
_COUNTS = (3, 5, 2, 6, 4)
_WARM_UP = 2


class _MaskedBatch:
    """A batch from which a mask picks rows on the device, so that their number is dynamic there."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.axis, self.output_axes = batch_axis(trial)
        self.call = self.axis.resized(trial.call, _BOUND)
        self.whole = trial.on_cpu.step(FORWARD_ONLY, Variant(call=self.call))
        self.salt = Salt(trial.case.place)

    def on_cpu(self, rows: Tensor) -> Observation:
        call = self.axis.select(self.call, rows.tolist())
        return self.trial.on_cpu.step(STEPPING, Variant(call=call)).only(OUTPUT, GRADIENT, EXTRA)

    def _cotangent(self, key: Key, output: Tensor, rows: Tensor, dynamic_rows: Tensor) -> Tensor:
        """The CPU's cotangent, with a dynamic size wherever the output has one."""
        cotangent = cotangent_for(output, self.trial.seed, key)
        if (axis := self.output_axes.get(key)) is None:
            return cotangent.to(self.trial.case.place)
        padded = torch.zeros_like(self.whole.parts[key].value).index_copy_(axis, rows, cotangent)
        return padded.to(self.trial.case.place).index_select(axis, dynamic_rows)

    def on_device(self, rows: Tensor, expected: Observation) -> dict[Key, Tensor]:
        """Forward, backward and an optimizer step."""
        trial = self.trial
        module = trial.build()
        dynamic_rows = torch.nonzero(
            self.salt.added(torch.zeros(_BOUND).index_fill_(0, rows, 1.0).to(trial.case.place))
        ).squeeze(1)
        call = self.axis.on(
            sent_to(trial.case.place, self.call), lambda tensor, at: picked_leaf(tensor, at, dynamic_rows)
        )
        named = trial.inputs(call)
        inputs = {gradient_key("input", name): each for name, each in named.items() if each.requires_grad}
        weights = {name: each for name, each in module.named_parameters() if each.requires_grad}
        result = invoke(module, map_call(torch.clone, call) if is_inplace(trial) else call)
        found = {key: part.value for key, part in output_parts(result).items() if isinstance(part.value, Tensor)}
        floating = [key for key, output in found.items() if is_inexact(output.dtype)]
        cotangents = [self._cotangent(key, expected.parts[key].value, rows, dynamic_rows) for key in floating]
        gradients = backward([found[key] for key in floating], cotangents, [*weights.values(), *inputs.values()])
        by_weight = {name: each for name, each in zip(weights, gradients, strict=False) if each is not None}
        found |= {(EXTRA, label): each for label, each in optimizer_step(module, by_weight).items()}
        found |= {key: each for key, each in zip(inputs, gradients[len(weights) :], strict=True) if each is not None}
        absent = {key: torch.zeros_like(expected.parts[key].value) for key in inputs if key not in found}
        return dict(zip(found, trial.device.fetch(list(found.values())), strict=True)) | absent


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
            refusals = () if step else ANY_EXCEPTION
            with may_decline("XLA's dynamic shapes", refusals), must_work("a step"), xla.symbolic_sizes():
                found = batch.on_device(rows, expected)
            actual = Observation({key: Part(expected.parts[key].label, each) for key, each in found.items()})
            trial.compare(actual, expected.where(found.__contains__), (trial.device.name, "cpu"))
        if step >= _WARM_UP and trial.device.compile_count() != compilations:
            raise CheckFailed(
                f"a new graph is compiled for {count} of {_BOUND} rows, after two steps of warm-up",
                "the size is read in Python or by an operation that runs on the CPU, "
                "or XLA_EXPERIMENTAL lacks nonzero:masked_select",
                kind=Kind.RECOMPILATION,
            )
