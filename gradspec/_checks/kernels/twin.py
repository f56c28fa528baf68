"""`twin`: a kernel against a plain module, at the sample, at other magnitudes and at other sizes."""

from __future__ import annotations

from torch import Tensor, nn

from gradspec._checks.registry import register_check
from gradspec._checks.shared.axes import varying_axes
from gradspec._checks.shared.facts import lacks_twin
from gradspec._checks.shared.twins import TwinComparison
from gradspec._core.calls import call_tensors, with_tensors
from gradspec._core.errors import CheckFailed, within
from gradspec._core.tensors import as_comparable, is_plain, same_values
from gradspec._engine import Trial
from gradspec._engine.observation import output_parts
from gradspec._engine.variants.axes import Axis, unrepeating
from gradspec._engine.variants.discrete import is_discrete
from gradspec._engine.variants.values import redrawn, rescaled
from gradspec._engine.variants.variant import INITIAL_WEIGHTS
from gradspec._modules.attributes import registered_tensors

#: Factors and shifts. Overflow needs about 100, and a misplaced epsilon about a hundredth.
_MAGNITUDES = {
    "times 10": (10, 0),
    "times 100": (100, 0),
    "times 0.01": (0.01, 0),
    "times 0.0001": (0.0001, 0),
    "plus 10": (1, 10),
    "plus 100": (1, 100),
    "minus 100": (1, -100),
}
#: Kernels work in blocks whose size is a power of two.
_SIZES = sorted({2**power + offset for power in range(1, 9) for offset in (-1, 0, 1)})
# Each size costs a lazy device a compilation.
_SIZES_IF_LAZY = (1, 33)


def _require_magnitudes(trial: Trial, comparison: TwinComparison) -> None:
    tensors = call_tensors(trial.call)
    # What needs no gradient is often a mask or a table.
    free = [each for each in tensors if each.requires_grad] or [each for each in tensors if not is_discrete(each)]
    for name, (factor, shift) in _MAGNITUDES.items():
        changed = {id(each): values for each in free if (values := rescaled(each, factor, shift)) is not None}
        if changed:
            with within(f"with the inputs {name}"):
                comparison.require(with_tensors(trial.call, [changed.get(id(each), each) for each in tensors]))


def _axis_name(trial: Trial, axis: Axis) -> str:
    at, (dim, *_) = next(iter(axis.places.items()))
    return f"axis {dim} of {list(trial.inputs())[at]!r}"


def _first_failure(trial: Trial, comparison: TwinComparison, axis: Axis) -> tuple[int, CheckFailed] | None:
    """The smallest size that fails, as far as bisection between the sizes tried can tell."""

    def failure_at(size: int) -> CheckFailed | None:
        try:
            comparison.require(unrepeating(trial.case, axis, size))
        except CheckFailed as failure:
            return failure
        return None

    passing = 0
    for size in _SIZES_IF_LAZY if trial.device.lazy else _SIZES:
        if (failure := failure_at(size)) is None:
            passing = size
            continue
        while size - passing > 1:
            middle = (passing + size) // 2
            if smaller := failure_at(middle):
                size = middle
                failure = smaller
            else:
                passing = middle
        return size, failure
    return None


def _require_sizes(trial: Trial, comparison: TwinComparison) -> None:
    # The twin shows which inputs share an axis, since the module may not run on the CPU, or not at every size.
    for axis in varying_axes(comparison.as_truth):
        if found := _first_failure(trial, comparison, axis):
            size, failure = found
            failure.details.append(f"the smallest size that shows it: {size}, along {_axis_name(trial, axis)}")
            with within(f"at size {size}"):
                raise failure


def _require_results_survive(trial: Trial, module: nn.Module) -> None:
    """A kernel that returns its workspace is right until it is called again."""
    first = trial.observe(module, keep_state=True)
    trial.observe(module, redrawn(trial.case, 1), keep_state=True)
    own = {each.data_ptr() for each in registered_tensors(module).values() if is_plain(each)}
    for key, (label, held_result) in output_parts(first.result).items():
        is_result = isinstance(held_result, Tensor) and is_plain(held_result) and held_result.data_ptr() not in own
        if is_result and not same_values(as_comparable(held_result), first.parts[key].value):
            raise CheckFailed(
                f"a later call overwrites the {label} of an earlier one (a shared workspace?)", tensor=label
            )


@register_check("twin", group="kernels", weights="moved", lacks=lacks_twin)
def check_twin(trial: Trial) -> None:
    """The module is as accurate as its plain twin, in every dtype and at other sizes and magnitudes.

    The truth is the twin in float64, and the allowance is three times the twin's own error in the same dtype. Inputs
    are also scaled and shifted, within their declared range. Along `batch_dim` and `dynamic_axes`, sizes around the
    powers of two up to 257 are tried. A result must survive the next call.

    Catches: a blocked kernel that drops what follows its first block of 16 rows.

    Message:

        at size 17: output is off by 2.8e-01 of its norm, and the twin's in float32 by 2.2e-08
        worst at [16, 1]: the module 0, the twin in float64 -0.8727
        wrong in rows 16 and later

    Fix: Correct the kernel; the pattern and the smallest size say where to look. If it is valid for some inputs only,
    give them as `rand(..., low=, high=)`.
    """
    comparison = TwinComparison(trial)
    try:
        comparison.require(trial.call, is_sample=True)
    except CheckFailed as failure:
        try:
            _require_sizes(trial, comparison)
        except CheckFailed as at_smallest_size:
            failure.details += at_smallest_size.details[-1:]
        raise
    if not trial.device.lazy:
        _require_results_survive(trial, trial.build())
    _require_magnitudes(trial, comparison)
    _require_sizes(trial, comparison)
    if trial.subject.weights.degenerate:
        with within("at the initial weights"):
            TwinComparison(trial.varied(INITIAL_WEIGHTS)).require(trial.call, is_sample=True)
