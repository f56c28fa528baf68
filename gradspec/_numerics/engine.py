"""Compares backward with finite differences at one point.

The outputs are projected on random cotangents (`point`). A fast screen clears most variables in groups (`screen`). Each
remaining suspect is measured over a range of steps (`slope_test`), and is then right, wrong (`explain`), on a kink
(`kinks`), or undecided.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import attrs

from gradspec._core import tolerances
from gradspec._core.errors import CheckFailed, Inconclusive, NothingCompared, NotRepeatable, listed, within
from gradspec._core.faults import Kind
from gradspec._core.tensors import same_values
from gradspec._core.tolerances import Tolerance, useful_bound
from gradspec._core.waivers import Waiver
from gradspec._numerics import explain, jacobians, kinks
from gradspec._numerics.point import Point, Projection, norm
from gradspec._numerics.screen import Screen, Suspect
from gradspec._numerics.slope_test import Agreement, SlopeTest, allowed_by_user, compare_slope

# A random move leaves a kink almost surely. The second one is for the rare move that lands on another.
_MOST_MOVES = 2
_MOST_OTHERS_NAMED = 5
# After the first wrong gradient, this many more suspects are screened. Each costs a few evaluations.
_MOST_OTHERS_SCREENED = 64
# Large enough to rise above rounding, and small enough to stay on one side of most kinks.
_STEP_TO_SEE_AN_EFFECT = 1e-6
_SMOOTH_NEARBY = "choose a sample away from its kinks and jumps"


@attrs.define
class Proof:
    """What finite differences showed about gradients that are right."""

    notes: list[str] = attrs.Factory(list)
    waivers: list[Waiver] = attrs.Factory(list)
    #: The share of a gradient by which backward may still be off.
    resolution: float = 0.0
    #: For each variable that was judged, whether its gradient is other than zero.
    has_slope: dict[int, bool] = attrs.Factory(dict)


def examine(point: Point) -> Proof:
    """Compares every gradient with finite differences. Raises CheckFailed or Inconclusive unless all are right."""
    if not point.projections:
        raise NothingCompared("no output is finite; choose a sample inside the module's domain")
    if point.options.exhaustive:
        jacobians.require_small(point)
    proof = Proof()
    try:
        _Examination(point, range(len(point.values)), _MOST_MOVES, proof).run()
    except CheckFailed as failure:
        if failure.suggestion:
            _examine_the_rest(point, failure)
        raise
    if point.sets_outputs_aside:
        outputs = zip(point.function.output_names, point.outputs, strict=True)
        names = tuple(name for name, output in outputs if not output.isfinite().all())
        reason = "output elements that are not finite were set aside"
        proof.waivers.append(Waiver(rule="output_not_finite", reason=reason, tensors=names))
    if point.options.exhaustive:
        proof.notes.append(jacobians.compare_every_entry(point))
    return proof


def _examine_the_rest(point: Point, failure: CheckFailed) -> None:
    """Extends a failure whose gradient looks intended: suggests one declaration for all such, and checks the others."""
    variables = range(len(point.values))
    intended = {variable for variable in variables if point.gradient_label(variable) == failure.tensor}
    for suspect in Screen(point, [variable for variable in variables if variable not in intended]).suspects():
        has_effect = point.size(suspect.projection, suspect.variable) > 0 or _has_effect(point, suspect)
        if has_effect and explain.looks_intended(point, suspect.projection, suspect.variable):
            intended.add(suspect.variable)
    failure.suggestion = explain.declaration(point, sorted(intended))
    if not (rest := [variable for variable in variables if variable not in intended]):
        return
    try:
        _Examination(point, rest, _MOST_MOVES, Proof()).run()
        failure.details.append(
            f"every other gradient is right: {listed(point.function.variables[variable] for variable in rest)}"
        )
    except CheckFailed as other:
        failure.details.append(f"that would not explain this: {other.summary}")
    except Inconclusive as doubt:
        failure.details.append(f"of the other gradients, {doubt}")


def _has_effect(point: Point, suspect: Suspect) -> bool:
    """Whether a small change of the variable moves the outputs by more than rounding."""
    direction = point.random_direction(suspect.variable)
    slopes = point.slopes(suspect.projection, suspect.variable, direction, _STEP_TO_SEE_AN_EFFECT)
    return norm(slopes) > tolerances.OTHER_ALGORITHM_BOUND * suspect.projection.magnitude


class _Examination:
    """Checks some variables at one point. At a kink it moves to a point nearby, at most `moves_left` times."""

    def __init__(self, point: Point, variables: Sequence[int], moves_left: int, proof: Proof) -> None:
        self.point = point
        self.variables = variables
        self.moves_left = moves_left
        self.proof = proof
        #: The variables that are on a kink here.
        self.not_smooth: set[int] = set()
        #: The reasons why some gradient could be neither passed nor failed.
        self.doubts: list[str] = []
        #: Gradients that are not finite beside outputs that are not finite either.
        self.contaminated: set[tuple[int, Projection]] = set()

    def run(self) -> None:
        """Screens the variables, and looks closely at each that the screen does not clear."""
        screen = Screen(self.point, self.variables)
        not_finite = [
            (variable, projection)
            for variable in screen.variables
            for projection in self.point.projections_for(variable)
            if not math.isfinite(screen.sizes[projection][variable])
        ]
        for variable, projection in not_finite:
            self._judge_non_finite(variable, projection)
        if not_finite:  # Those gradients are now zero where they were not finite, so the sizes have changed.
            screen = Screen(self.point, [variable for variable in self.variables if variable not in self.not_smooth])
        screen.may_leave_kinks = self.moves_left > 0
        suspects = screen.suspects()
        for suspect in suspects:
            try:
                self._look_closely(screen, suspect)
            except CheckFailed as failure:
                self._name_other_wrong_variables(failure, suspect, suspects)
                raise
            screen.seeks_faults_only = bool(self.doubts)
        self._record_gap(screen.largest_accepted_gap)
        for variable in screen.variables:
            has_slope = any(screen.sizes[projection][variable] for projection in self.point.projections_for(variable))
            self.proof.has_slope[variable] = has_slope or self.proof.has_slope.get(variable, False)
        self.not_smooth |= screen.beside_kink
        if self.not_smooth:
            self._examine_nearby()
        if self.doubts:
            self._require_repeatable()
            raise Inconclusive(self.doubts[0])

    def _record_gap(self, relative_gap: float) -> None:
        self.proof.resolution = max(self.proof.resolution, relative_gap)

    def _name_other_wrong_variables(self, failure: CheckFailed, first: Suspect, rest: Iterator[Suspect]) -> None:
        """Adds to the failure the other variables whose gradient is clearly wrong."""
        most = _MOST_OTHERS_NAMED if self.point.options.is_costly else _MOST_OTHERS_SCREENED
        suspects = itertools.islice(rest, most)
        wrong = [suspect.variable for suspect in suspects if suspect.is_clear_cut or self._is_missing(suspect)]
        variables = list(dict.fromkeys([first.variable, *wrong]))
        failure.tensors = tuple(map(self.point.gradient_label, variables))
        if others := [self.point.function.variables[variable] for variable in variables[1:]]:
            failure.details.append(f"also wrong: {listed(others, _MOST_OTHERS_NAMED)}")

    def _is_missing(self, suspect: Suspect) -> bool:
        return suspect.projection.gradients[suspect.variable] is None and _has_effect(self.point, suspect)

    def _judge_non_finite(self, variable: int, projection: Projection) -> None:
        """Fails for a gradient that is NaN or infinite, unless the output is too or the slope is vertical."""
        point = self.point
        gradient = point.gradient(projection, variable)
        movable = point.movable[variable]
        bad = ~gradient.isfinite()
        if movable is not None:  # An element that is infinite itself may have an infinite gradient.
            bad = gradient.isnan() | (gradient.isinf() & movable)
        projection.gradients[variable] = gradient.nan_to_num(0.0, 0.0, 0.0)
        if not bad.any():
            return
        if point.sets_outputs_aside:  # Zero times infinity, most likely: no bug, but no pass either.
            self.contaminated.add((variable, projection))
            return
        is_nan = bool(gradient[bad].isnan().any())
        if not is_nan:
            test = compare_slope(point, projection, variable, 0.0, projection.magnitude)
            if test.agreement is Agreement.NOT_SMOOTH:
                self.not_smooth.add(variable)
                return
        element = int((bad & gradient.isnan() if is_nan else bad).nonzero()[0])
        raise CheckFailed(
            f"{point.title(projection, variable)} is {'NaN' if is_nan else 'infinite'} where the output is finite: "
            f"first at {explain.element_label(point, variable, element)} = {point.vectors[variable][element]:.4g} "
            f"({int(bad.sum())} of {bad.numel()} elements)",
            "often a square root, logarithm or division in a branch that torch.where or a mask discards",
            kind=Kind.NOT_FINITE,
            tensor=point.gradient_label(variable),
        )

    def _agreement(self, test: SlopeTest, suspect: Suspect) -> Agreement:
        """Returns the test's result, except that a tie or a gap within the residue does not count as a difference."""
        if test.agreement is not Agreement.DIFFERS:
            return test.agreement
        is_at_sample = self.moves_left == _MOST_MOVES  # A point that was moved at random is on no tie.
        if is_at_sample and kinks.is_tie(self.point, suspect.projection, suspect.variable, test):
            return Agreement.NOT_SMOOTH
        return Agreement.UNRESOLVED if test.gap < self.point.options.residue else Agreement.DIFFERS

    def _look_closely(self, screen: Screen, suspect: Suspect) -> None:
        """Measures one suspect's slope over all steps, and passes it, fails it, or records a kink or a doubt."""
        variable = suspect.variable
        projection = suspect.projection
        size = screen.sizes[projection][variable]
        test = compare_slope(self.point, projection, variable, size, screen.scales[projection])
        agreement = self._agreement(test, suspect)
        title = self.point.title(projection, variable)
        if agreement is Agreement.AGREES:
            self._record_gap(test.resolution(size) if size else 0.0)
        elif (variable, projection) in self.contaminated:
            self.doubts.append(
                f"{title} is not finite, and neither is part of the output; choose a sample with finite outputs"
            )
        elif agreement is Agreement.DIFFERS:
            self._fail_unless_negligible(projection, variable, test, size)
        elif agreement is Agreement.NOT_SMOOTH:
            self._judge_at_kink(screen, projection, variable, test)
            self.not_smooth.add(variable)
        else:
            resolution = test.resolution(size)
            reach = f"only to {resolution:.0e} of its size" if resolution < 1 else "no digit of it"
            self.doubts.append(
                f"{title}: finite differences resolve {reach}, and a pass needs "
                f"{useful_bound(self.point.eps):.0e}; "
                "rounding drowns the effect. Use a sample with no large offset or saturation, "
                "compute in float64, or accept a looser bound with a tolerance() rule"
            )

    def _fail_unless_negligible(self, projection: Projection, variable: int, test: SlopeTest, size: float) -> None:
        """Raises the failure, unless the difference is negligible both overall and in the worst element."""
        point = self.point
        self._require_repeatable()
        projection = explain.worst_output(point, projection, variable, test)
        worst = explain.worst_element(point, projection, variable, test)
        negligible = max(tolerances.NEGLIGIBLE_GAP, tolerances.RESIDUE_IN_EPS * point.eps)
        if point.options.is_strict:
            negligible = 0.0
        # A gap that is tiny overall may still be all of one small element, so both must be negligible.
        typical_element = size / point.scales[variable] / math.sqrt(test.direction.numel())
        bounds = Tolerance(negligible * typical_element, negligible).widened(point.options.tolerance)
        overall = max(negligible * size, tolerances.CONFIDENCE * allowed_by_user(point, test.direction, size))
        for_element = max(bounds.atol + bounds.rtol * abs(worst.measured), tolerances.SIGNIFICANCE * worst.error)
        if test.gap <= overall and abs(worst.claimed - worst.measured) <= for_element:
            self._record_gap(test.resolution(size))
            return
        failure = explain.failure_for(point, projection, variable, test, worst)
        failure.allowance_used = test.gap / overall if overall else math.inf
        raise failure

    def _judge_at_kink(self, screen: Screen, projection: Projection, variable: int, test: SlopeTest) -> None:
        """Checks what can be checked on a kink. Moving off it would hide a gradient that is wrong just there."""
        point = self.point
        smooth = kinks.smooth_elements(point, projection, variable, test.step)
        if smooth.any() and not smooth.all():
            part = point.restricted(projection, smooth)
            size = point.size(part, variable)
            if math.isfinite(size):
                again = compare_slope(point, part, variable, size, screen.scales[projection])
                if again.agreement is Agreement.DIFFERS and not kinks.is_tie(point, part, variable, again):
                    self._fail_unless_negligible(part, variable, again, size)
        kinks.require_plausible_gradient(point, projection, variable, test.step)
        kinks.require_slope_along_ties(point, projection, variable, test.step)

    def _examine_nearby(self) -> None:
        """Checks the variables that are on a kink at a random point close by."""
        point = self.point
        variables = sorted(self.not_smooth)
        names = listed((point.function.variables[variable] for variable in variables), 3)
        self._require_repeatable()
        values = next(kinks.points_nearby(point, variables), None) if self.moves_left else None
        if values is None:
            self.doubts.append(f"the function is not smooth in {names}, here or nearby; {_SMOOTH_NEARBY}")
            return
        is_first_move = self.moves_left == _MOST_MOVES
        with within("next to the sample, which is on a kink" if is_first_move else ""):
            nearby = Point(point.function, values, point.options, point.source)
            _Examination(nearby, variables, self.moves_left - 1, self.proof).run()
        if is_first_move:
            reason = f"not smooth in {names} at the sample (a kink, tie or edge); checked next to it"
            labels = tuple(map(point.gradient_label, variables))
            self.proof.waivers.append(Waiver(rule="kink", reason=reason, tensors=labels))

    def _require_repeatable(self) -> None:
        """Raises NotRepeatable if two calls differ by more than rounding. Finite differences then mean nothing."""
        point = self.point
        first = point.outputs_at(point.values)
        second = point.outputs_at(point.values)
        if first is not None and second is not None:
            if all(map(same_values, first, second)):
                return
            rounding = tolerances.RESIDUE_IN_EPS * point.eps
            if all(
                norm(projection.change(first) - projection.change(second)) <= rounding * projection.magnitude
                for projection in point.projections
            ):
                return
        raise NotRepeatable(
            "two calls from the same state and seeds give different outputs; keep state in the module, "
            "and draw from the global generators or from one that is an attribute of it"
        )
