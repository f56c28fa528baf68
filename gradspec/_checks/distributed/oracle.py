"""Holds a data-parallel run to one reference for its outputs, gradients and state, and finds out which."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor, nn

from gradspec._backends import distributed
from gradspec._checks.distributed.references import SHARDS, WHOLE, Comparison, Run
from gradspec._checks.distributed.splits import Split
from gradspec._checks.distributed.training import DROPOUTS, LocalLayers, compare, names_of
from gradspec._checks.shared.batch_statistics import always_joins_rows
from gradspec._core.errors import CheckFailed, Inconclusive, explaining, listed, within
from gradspec._core.faults import Kind
from gradspec._core.tensors import same_values
from gradspec._core.tolerances import exact
from gradspec._engine import Fixed, Trial
from gradspec._engine.observation import EXTRA, GRADIENT, OUTPUT, Key

LOCAL_LAYERS = (
    *DROPOUTS,
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
)
_CUT_GRADIENT = "a collective that autograd does not know, such as dist.all_gather, sends no gradient back to its rank"
_STALE_PARAMETER = "does forward use a parameter that it keeps outside the module's own, such as in a list?"
_DROPPED_WRITE = "a parameter that forward writes must get one value on all ranks, and FSDP drops the write"


def _label(name: str) -> str:
    return f"parameter {name!r}"


def parameters_after(module: nn.Module, _gradients: dict[str, Tensor]) -> dict[str, Tensor]:
    """For `Variant.extras`, since forward may write to them."""
    distributed.reshard(module)
    return {_label(name): each for name, each in module.named_parameters()}


def _require_equal_parameters(trial: Trial, run: Run) -> None:
    hint = "the ranks drift apart: does forward set it from the rank's own rows?"
    for number, (first, second) in enumerate(run, 1):
        with within(f"after step {number}"), explaining(hint):
            trial.judge(second.seen, first.seen.only(EXTRA), Fixed(exact), ("rank 1", "rank 0"))


def _is_output(_run: Run, each: Comparison, key: Key) -> bool:
    """The first step is a warm-up: an initialisation that rank 0 sends to all is right, and equals no reference."""
    return each.step > 0 and key[0] == OUTPUT


def _is_gradient_or_state(run: Run, each: Comparison, key: Key) -> bool:
    """Rank 1's buffers may differ. Where that matters, its next output shows it."""
    if each.step > 0:
        return key[0] == GRADIENT or (each.rank == 0 and key[0] != OUTPUT)
    before = {(EXTRA, _label(name)): value for name, value in run[0][each.rank].before.items()}
    return each.rank == 0 and key in before and same_values(before[key], each.actual.parts[key].value)


def _drift(run: Run, step: int) -> str:
    first, second = (each.before for each in run[step])
    names = [repr(name) for name in first if name in second and not same_values(first[name], second[name])]
    return f"these buffers have drifted apart, and may need an all-reduce: {listed(names)}" if names else ""


class Oracle:
    def __init__(self, trial: Trial, split: Split, run: Run, module_has_sent: bool) -> None:
        self._trial = trial
        self._split = split
        self._run = run
        self._module_has_sent = module_has_sent

    def _compare(self, name: str, comparisons: list[Comparison], keep: Callable[[Run, Comparison, Key], bool]) -> None:
        for each in comparisons:
            hints = {Kind.WRONG_GRADIENT: _CUT_GRADIENT if self._module_has_sent else _STALE_PARAMETER}
            hints[Kind.WRONG_VALUE] = _drift(self._run, each.step) if each.step else _DROPPED_WRITE
            expected = each.expected.where(
                {key for key in each.expected.parts if keep(self._run, each, key)}.__contains__
            )
            with within(f"on rank {each.rank}, in step {each.step + 1}"):
                compare(self._trial, each.actual, expected, (f"rank {each.rank}", name), hints)

    def explanation(self) -> str:
        """The name of the reference. The outputs choose it, so that a cut gradient cannot pass as a local one."""
        _require_equal_parameters(self._trial, self._run)
        in_outputs: list[CheckFailed] = []
        in_the_rest: list[CheckFailed] = []
        for reference in (WHOLE, SHARDS) if self._module_has_sent else (SHARDS, WHOLE):
            failures = in_outputs
            try:
                comparisons = list(reference.comparisons(self._trial, self._split, self._run))
                self._compare(reference.name, comparisons, _is_output)
                failures = in_the_rest
                self._compare(reference.name, comparisons, _is_gradient_or_state)
                return reference.name
            except CheckFailed as failure:
                failures.append(failure)
        if self._module_has_sent and (names := names_of(self._trial.module, LOCAL_LAYERS)):
            raise LocalLayers(listed(names))
        if in_the_rest:
            raise in_the_rest[0]
        is_local = always_joins_rows(self._trial.module) or any(step.seen.drew for each in self._run for step in each)
        if self._module_has_sent and is_local:
            raise Inconclusive(
                "the ranks talk, but each has its own random draws or batch statistics: no reference fits"
            )
        in_outputs[0].details.append("the outputs are neither those of each shard alone nor those of the whole batch")
        raise in_outputs[0]
