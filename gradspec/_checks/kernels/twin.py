"""`twin`: a kernel against a plain module, at the sample, at other magnitudes and at other sizes."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator

from torch import Tensor, nn

from gradspec._backends.modes import sparing_compilations
from gradspec._checks.registry import register_check
from gradspec._checks.shared.axes import affordable_size, undeclared_axes, varying_axes
from gradspec._checks.shared.facts import lacks_twin
from gradspec._checks.shared.inputs import require_new_values_noticed
from gradspec._checks.shared.twins import TwinComparison
from gradspec._core.calls import call_tensors, with_tensors
from gradspec._core.errors import CheckFailed, within
from gradspec._core.faults import Kind
from gradspec._core.tensors import as_comparable, is_plain, same_values
from gradspec._engine import Trial
from gradspec._engine.observation import output_parts
from gradspec._engine.variants.axes import Axis, unrepeating
from gradspec._engine.variants.discrete import is_discrete, is_mask
from gradspec._engine.variants.values import redrawn, rescaled
from gradspec._engine.variants.variant import INITIAL_WEIGHTS
from gradspec._modules.attributes import registered_tensors

#: Factors and shifts. An overflow shows at about 100, and a misplaced epsilon at about a hundredth.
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
#: For an axis that is not declared. Below 4, a split along it may broadcast in the twin where it should raise.
_FEWER_SIZES = (5, 8, 17, 31, 33, 65, 100, 129, 257)
#: Just past the usual limits of a block.
_LARGE_SIZES = (1025, 4097)
# Each size costs a lazy device a compilation.
_SIZES_IF_LAZY = (1, 33)


def _require_magnitudes(trial: Trial, comparison: TwinComparison) -> None:
    """Compare with the inputs scaled and shifted.

    Inputs that need no gradient are changed separately, since they may be tables that a kernel takes on trust.
    """
    tensors = call_tensors(trial.call)
    trained = [tensor for tensor in tensors if tensor.requires_grad]
    others = [tensor for tensor in tensors if not tensor.requires_grad and not is_discrete(tensor)]
    for chosen, (name, (factor, shift)) in itertools.product((trained, others), _MAGNITUDES.items()):
        changed = {}
        for tensor in chosen:
            if (values := rescaled(tensor, factor, shift)) is not None:
                changed[id(tensor)] = values
        if changed:
            noun = "inputs that need no gradient" if trained and chosen is others else "inputs"
            with within(f"with the {noun} {name}"):
                comparison.require(with_tensors(trial.call, [changed.get(id(tensor), tensor) for tensor in tensors]))


def _axis_name(trial: Trial, axis: Axis) -> str:
    position, (dim, *_) = next(iter(axis.places.items()))
    return f"axis {dim} of {list(trial.inputs())[position]!r}"


def _sizes_for(trial: Trial, comparison: TwinComparison, axis: Axis, is_declared: bool) -> list[int]:
    """Return the sizes to try along an axis, in ascending order."""
    if trial.device.lazy:
        return list(_SIZES_IF_LAZY)
    sizes = [*(_SIZES if is_declared else _FEWER_SIZES), *_LARGE_SIZES]
    has_indices = any(is_discrete(tensor) and not is_mask(tensor) for tensor in call_tensors(trial.call))
    if has_indices and not is_declared:
        sizes = [size for size in sizes if size > axis.size]  # An index or a length may point into the axis.
    affordable = affordable_size(comparison.as_truth, axis)
    if costly := [size for size in sizes if size > affordable]:
        reason = f"along {_axis_name(trial, axis)}, sizes from {costly[0]} on were too costly to try"
        trial.waive("size_too_costly", reason)
    return [size for size in sizes if size not in costly]


def _require_axis(trial: Trial, comparison: TwinComparison, axis: Axis, is_declared: bool) -> None:
    """Compare at other sizes along an axis. A failure names the smallest size that bisection finds."""

    def failure_at(size: int) -> CheckFailed | None:
        try:
            comparison.require(unrepeating(trial.case, axis, size))
        except CheckFailed as failure:
            if is_declared or failure.kind is not Kind.EXCEPTION:
                return failure
            reason = f"it rejects some sizes along {_axis_name(trial, axis)}, which is not declared"
            trial.waive("undeclared_axis", reason)
        return None

    sizes = _sizes_for(trial, comparison, axis, is_declared)
    if not sizes:
        return
    # Bisection stays above this size. Along an axis that is not declared, smaller sizes need not be valid.
    lower_bound = 0 if is_declared else sizes[0] - 1
    for passing, size in itertools.pairwise([lower_bound, *sizes]):
        if (failure := failure_at(size)) is None:
            continue
        while size - passing > 1:
            middle = (passing + size) // 2
            if smaller := failure_at(middle):
                size, failure = middle, smaller
            else:
                passing = middle
        failure.details.append(f"the smallest size that shows it: {size}, along {_axis_name(trial, axis)}")
        with within(f"at size {size}"):
            raise failure


def _require_sizes(trial: Trial, comparison: TwinComparison) -> None:
    """Compare along every axis. The twin decides which sizes are valid, and which inputs share an axis."""
    declared = varying_axes(comparison.as_truth)
    for axis in declared:
        _require_axis(trial, comparison, axis, is_declared=True)
    if not trial.device.lazy:
        for axis in undeclared_axes(comparison.as_truth, declared):
            _require_axis(trial, comparison, axis, is_declared=False)


def _require_results_survive(trial: Trial, module: nn.Module) -> None:
    """Fail if a second call overwrites the result of the first, as in a kernel that returns its workspace."""
    first = trial.observe(module, keep_state=True)
    trial.observe(module, redrawn(trial.case, 1, varies_all=True), keep_state=True)
    weights = {tensor.data_ptr() for tensor in registered_tensors(module).values() if is_plain(tensor)}
    for key, (label, result) in output_parts(first.result).items():
        is_own_result = isinstance(result, Tensor) and is_plain(result) and result.data_ptr() not in weights
        if is_own_result and not same_values(as_comparable(result), first.parts[key].value):
            raise CheckFailed(
                f"a later call overwrites the {label} of an earlier one (a shared workspace?)", tensor=label
            )


def _require_sample(trial: Trial, comparison: TwinComparison) -> None:
    """Compare at the sample. A failure also names the smallest size that shows one."""
    try:
        comparison.require(trial.call, is_sample=True)
    except CheckFailed as failure:
        try:
            _require_sizes(trial, comparison)
        except CheckFailed as at_smallest_size:
            failure.details += at_smallest_size.details[-1:]
        raise


@contextlib.contextmanager
def _comparing(trial: Trial) -> Iterator[TwinComparison]:
    """Yield a comparison with the twin, and trace a failure inside the block to its layer."""
    comparison = TwinComparison(trial)
    try:
        yield comparison
    except CheckFailed as failure:
        comparison.locate(failure)
        raise


@register_check("twin", group="kernels", weights="moved", lacks=lacks_twin)
def check_twin(trial: Trial) -> None:
    """The module is as accurate as its plain twin, in every dtype and at other sizes and magnitudes.

    The reference is the twin in float64, and the tolerance is three times the twin's own error in the same dtype.
    Indices and float8 results must be what the twin gives under rounding. Inputs are also scaled and shifted, within
    their declared range. Every axis along which the twin takes other sizes is tried around the powers of two up to 257,
    and at 1,025 and 4,097 where that is cheap. Rejecting a size is a bug only along `batch_dim` and `dynamic_axes`.
    Each call is also made without gradients. A result must survive the next call, and follow new values in the same
    tensors. In a model, a failure names the first layer that differs, even if the twin's layers have other names.

    Catches: a blocked kernel that drops what follows its first block of 16 rows.

    Message:

        at size 17: output is off by 2.8e-01 of its norm, and the twin's in float32 by 2.2e-08
        worst at [16, 1]: the module 0, the twin in float64 -0.8727
        wrong in rows 16 and later

    Fix: Correct the kernel; the pattern and the smallest size say where to look. If it is valid for some inputs only,
    give them as `rand(..., low=, high=)`.
    """
    with sparing_compilations(loads_compiler=True):
        with _comparing(trial) as comparison:
            _require_sample(trial, comparison)
            if not trial.device.lazy:
                _require_results_survive(trial, trial.build())
                require_new_values_noticed(trial)
            _require_magnitudes(trial, comparison)
            _require_sizes(trial, comparison)
        if trial.weights.degenerate:
            with within("at the initial weights"), _comparing(trial.varied(INITIAL_WEIGHTS)) as comparison:
                comparison.require(trial.call, is_sample=True)
