"""Holds a data-parallel run to one reference for its outputs, gradients and state, and finds out which."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor, nn

from gradspec._backends import distributed
from gradspec._checks.distributed.references import SHARDS, WHOLE, Comparison, Reference, Run
from gradspec._checks.distributed.splits import Split
from gradspec._checks.distributed.training import DROPOUTS, LocalLayers, compare, names_of
from gradspec._checks.shared.batch_statistics import always_joins_rows
from gradspec._core.errors import CheckFailed, Inconclusive, explaining, listed, within
from gradspec._core.faults import Kind
from gradspec._core.tensors import same_values
from gradspec._core.tolerances import exact
from gradspec._engine import Fixed, Trial
from gradspec._engine.observation import BUFFER, EXTRA, GRADIENT, OUTPUT, Observation

LOCAL_LAYERS = (
    *DROPOUTS,
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
)
_CUT_GRADIENT = "a collective that autograd does not know, such as dist.all_gather, sends no gradient back to its rank"
_STALE_PARAMETER = "does forward use a parameter that it keeps outside the module's own, such as in a list?"
_DROPPED_WRITE = "a parameter that forward writes must get one value on all ranks, and FSDP drops the write"


class _Misfit(NamedTuple):
    failure: CheckFailed
    outputs_fit: bool


def _label(name: str) -> str:
    return f"parameter {name!r}"


def parameters_after(module: nn.Module, _gradients: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the parameters after a step, for `Variant.extras`. Forward may have written to them."""
    distributed.reshard(module)
    return {_label(name): parameter for name, parameter in module.named_parameters()}


def _require_equal_parameters(trial: Trial, run: Run) -> None:
    """Fails unless both ranks have exactly the same parameters after every step."""
    hint = "the ranks drift apart: does forward set it from the rank's own rows?"
    for number, (first, second) in enumerate(run, 1):
        with within(f"after step {number}"), explaining(hint):
            trial.judge(second.seen, first.seen.only(EXTRA), Fixed(exact), ("rank 1", "rank 0"))


def _outputs(comparison: Comparison) -> Observation:
    """Returns the expected outputs of a step.

    The first step is a warm-up and has none: an initialisation that rank 0 sends to all is right, and equals no
    reference.
    """
    return comparison.expected.only(OUTPUT) if comparison.step else comparison.expected.only()


def _gradients_and_state(run: Run, comparison: Comparison) -> Observation:
    """Returns the expected gradients, buffers and parameters of a step."""
    if comparison.rank:  # Its buffers may differ. Where that matters, its next output shows it.
        return comparison.expected.only(GRADIENT) if comparison.step else comparison.expected.only()
    if comparison.step:
        return comparison.expected.only(GRADIENT, BUFFER, EXTRA)
    # Even in the warm-up, a parameter that stays as it was must do so in the reference.
    before = {_label(name): value for name, value in run[0][0].before.items()}
    after = comparison.actual.tensors(EXTRA)
    unwritten = [label for label in before.keys() & after if same_values(before[label], after[label])]
    return comparison.expected.where(lambda key: key[0] == EXTRA and key[1] in unwritten)


def _drift(run: Run, step: int) -> str:
    """Returns a hint that names the buffers which differ between the ranks before this step."""
    first, second = (rank_step.before for rank_step in run[step])
    names = [repr(name) for name in first if name in second and not same_values(first[name], second[name])]
    return f"these buffers have drifted apart, and may need an all-reduce: {listed(names)}" if names else ""


class Oracle(NamedTuple):
    """Finds the reference that explains a data-parallel run."""

    trial: Trial
    split: Split
    run: Run
    module_has_sent: bool

    def _compare(self, comparison: Comparison, expected: Observation, reference: Reference) -> None:
        """Compares one rank's step with the reference, and adds the likely cause to a failure."""
        hints = {
            Kind.WRONG_GRADIENT: _CUT_GRADIENT if self.module_has_sent else _STALE_PARAMETER,
            Kind.WRONG_VALUE: _drift(self.run, comparison.step) if comparison.step else _DROPPED_WRITE,
        }
        with within(f"on rank {comparison.rank}, in step {comparison.step + 1}"):
            compare(self.trial, comparison.actual, expected, (f"rank {comparison.rank}", reference.name), hints)

    def _misfit(self, reference: Reference) -> _Misfit | None:
        """Returns how the reference fails to explain the run, or None if it does explain it."""
        outputs_fit = False
        try:
            comparisons = list(reference.comparisons(self.trial, self.split, self.run))
            for comparison in comparisons:
                self._compare(comparison, _outputs(comparison), reference)
            outputs_fit = True
            for comparison in comparisons:
                self._compare(comparison, _gradients_and_state(self.run, comparison), reference)
        except CheckFailed as failure:
            return _Misfit(failure, outputs_fit)
        return None

    def explanation(self) -> str:
        """Returns the name of the reference that explains the run, or raises.

        The outputs choose the reference, so that a cut gradient cannot pass as a local one.
        """
        _require_equal_parameters(self.trial, self.run)
        misfits = []
        likeliest_first = (WHOLE, SHARDS) if self.module_has_sent else (SHARDS, WHOLE)
        for reference in likeliest_first:
            if (misfit := self._misfit(reference)) is None:
                return reference.name
            misfits.append(misfit)
        if self.module_has_sent and (names := names_of(self.trial.module, LOCAL_LAYERS)):
            raise LocalLayers(listed(names))
        failure, outputs_fit = max(misfits, key=lambda misfit: misfit.outputs_fit)
        if outputs_fit:
            raise failure
        is_random = any(step.seen.drew for steps in self.run for step in steps)
        if self.module_has_sent and (is_random or always_joins_rows(self.trial.module)):
            raise Inconclusive("no reference fits ranks that talk, and have random draws or statistics of their own")
        failure.details.append("the outputs are neither those of each shard alone nor those of the whole batch")
        raise failure
