"""Judges the gradients at one site: screen, close look, kinks, blame."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from gradspec._core.compare import Tolerance
from gradspec._core.errors import CheckFailed, Inconclusive, within
from gradspec._core.tensors import same_values
from gradspec._numerics import explain, jacobians, kinks
from gradspec._numerics.screen import Screen, Suspect
from gradspec._numerics.site import Reading, Site, norm
from gradspec._numerics.verdict import SIGNIFICANCE, USEFUL_BOUND, Outcome, Verdict, allowed_by_user, judge

# Below this, a difference is a constant typed with seven digits or a float32 step inside backward.
_NEGLIGIBLE = 1e-5
_MOST_MOVES = 2
_MOST_OTHERS_NAMED = 5


def examine(site: Site) -> list[str]:
    """Returns notes if every gradient is right. Raises CheckFailed or Inconclusive otherwise."""
    if not site.readings:
        raise Inconclusive("no output is finite; choose a sample inside the module's domain")
    if site.settings.exhaustive:
        jacobians.require_small(site)
    notes = _Examination(site, range(len(site.values)), _MOST_MOVES).run()
    if site.sets_outputs_aside:
        notes.append("output elements that are not finite were set aside")
    if site.settings.exhaustive:
        notes.append(jacobians.compare_every_entry(site))
    return notes


class _Examination:
    def __init__(self, site: Site, variables: Sequence[int], moves_left: int) -> None:
        self.site, self.variables, self.moves_left = site, variables, moves_left
        self.rough: set[int] = set()
        self.doubts: list[str] = []
        self.tainted: set[tuple[int, Reading]] = set()

    def run(self) -> list[str]:
        screen = Screen(self.site, self.variables)
        broken = [
            (variable, reading)
            for variable in screen.variables
            for reading in self.site.judged_readings(variable)
            if not math.isfinite(screen.sizes[reading][variable])
        ]
        for variable, reading in broken:
            self._judge_non_finite(variable, reading)
        if broken:
            screen = Screen(self.site, [at for at in self.variables if at not in self.rough])
        suspects = screen.suspects()
        for suspect in suspects:
            try:
                self._look_closely(screen, suspect)
            except CheckFailed as failure:
                failure.args = (f"{failure}{self._others(suspect, suspects)}",)
                raise
        notes = self._move_off() if self.rough else []
        if self.doubts:
            self._require_repeatable()
            raise Inconclusive(self.doubts[0])
        return notes

    def _others(self, first: Suspect, rest: Iterator[Suspect]) -> str:
        firm = [each for each in itertools.islice(rest, _MOST_OTHERS_NAMED) if each.firm or self._is_missing(each)]
        names = dict.fromkeys(
            str(self.site.program.variables[s.variable]) for s in firm if s.variable != first.variable
        )
        return f"\nalso wrong: {', '.join(names)}" if names else ""

    def _is_missing(self, suspect: Suspect) -> bool:
        site, (variable, reading) = self.site, (suspect.variable, suspect.reading)
        if reading.gradients[variable] is not None:
            return False
        slopes = site.slopes(reading, variable, site.random_direction(variable), 1e-6)
        return norm(slopes) > 1e-6 * reading.magnitude

    def _judge_non_finite(self, variable: int, reading: Reading) -> None:
        site, gradient = self.site, self.site.gradient(reading, variable)
        movable = site.movable[variable]
        bad = ~gradient.isfinite() if movable is None else ~gradient.isfinite() & movable
        reading.gradients[variable] = gradient.nan_to_num(0.0, 0.0, 0.0)
        if not bad.any():
            return
        if site.sets_outputs_aside:  # Zero times infinity, most likely: no fault, but no proof either.
            self.tainted.add((variable, reading))
            return
        is_nan = bool(gradient[bad].isnan().any())
        if not is_nan and judge(site, reading, variable, 0.0, reading.magnitude).outcome is Outcome.NOT_SMOOTH:
            self.rough.add(variable)
            return
        element = int((bad & gradient.isnan() if is_nan else bad).nonzero()[0])
        raise CheckFailed(
            f"{site.title(reading, variable)} is {'NaN' if is_nan else 'infinite'} where the output is finite: "
            f"first at {explain.element_label(site, variable, element)} = {site.vectors[variable][element]:.4g} "
            f"({int(bad.sum())} of {bad.numel()} elements)\n"
            "often a square root, logarithm or division in a branch that torch.where or a mask discards"
        )

    def _look_closely(self, screen: Screen, suspect: Suspect) -> None:
        site, variable, reading = self.site, suspect.variable, suspect.reading
        size = screen.sizes[reading][variable]
        verdict = judge(site, reading, variable, size, screen.loudness[reading])
        outcome = verdict.outcome
        # A point that was moved at random is on no tie.
        if outcome is Outcome.DIFFERS and self.moves_left == _MOST_MOVES:
            outcome = Outcome.NOT_SMOOTH if kinks.is_tie(site, reading, variable, verdict) else outcome
        if outcome is Outcome.AGREES:
            return
        if outcome is Outcome.DIFFERS and verdict.gap < site.settings.residue:
            outcome = Outcome.UNRESOLVED
        if (variable, reading) in self.tainted:
            self.doubts.append(
                f"{site.title(reading, variable)} is not finite, and neither is part of the output; "
                "choose a sample with finite outputs"
            )
        elif outcome is Outcome.DIFFERS:
            self._blame(reading, variable, verdict, size)
        elif outcome is Outcome.NOT_SMOOTH:
            self._judge_at_kink(screen, reading, variable, verdict)
            self.rough.add(variable)
        else:
            resolution = (verdict.gap + 3 * verdict.error) / size if size else math.inf
            reach = f"only to {resolution:.0e} of its size" if resolution < 1 else "no digit of it"
            self.doubts.append(
                f"{site.title(reading, variable)}: finite differences resolve {reach}, and a pass needs "
                f"{USEFUL_BOUND:.0e}; rounding drowns the effect. Use a sample with no large offset or saturation, "
                "compute in float64, or accept a looser bound with a tolerance() rule"
            )

    def _blame(self, reading: Reading, variable: int, verdict: Verdict, size: float) -> None:
        """Raises unless the difference is negligible both overall and in the worst element."""
        site, asked = self.site, self.site.settings.tolerance
        self._require_repeatable()
        reading = explain.guilty_output(site, reading, variable, verdict)
        worst = explain.worst_element(site, reading, variable, verdict)
        negligible = max(_NEGLIGIBLE, 1e3 * site.eps)
        typical = size / site.scales[variable] / math.sqrt(verdict.direction.numel())
        bounds = asked or Tolerance(negligible * typical, negligible)
        overall = allowed_by_user(site, verdict.direction, size) if asked else negligible * size
        element = max(bounds.atol + bounds.rtol * abs(worst.measured), SIGNIFICANCE * worst.error)
        if verdict.gap > (3 if asked else 1) * overall or abs(worst.claimed - worst.measured) > element:
            raise explain.fault(site, reading, variable, verdict, worst)

    def _judge_at_kink(self, screen: Screen, reading: Reading, variable: int, verdict: Verdict) -> None:
        """Moving off would hide a gradient that is wrong at just this point, so look here first."""
        site = self.site
        smooth = kinks.smooth_elements(site, reading, variable, verdict.step)
        if smooth.any() and not smooth.all():
            part = site.restricted(reading, smooth)
            size = site.size(part, variable)
            if math.isfinite(size):
                again = judge(site, part, variable, size, screen.loudness[reading])
                if again.outcome is Outcome.DIFFERS and not kinks.is_tie(site, part, variable, again):
                    self._blame(part, variable, again, size)
        kinks.require_plausible_gradient(site, reading, variable, verdict.step)
        kinks.require_slope_along_ties(site, reading, variable, verdict.step)

    def _move_off(self) -> list[str]:
        site, rough = self.site, sorted(self.rough)
        names = ", ".join(str(site.program.variables[at]) for at in rough[:3]) + (", ..." if rough[3:] else "")
        self._require_repeatable()
        values = next(kinks.points_nearby(site, rough), None) if self.moves_left else None
        if values is None:
            self.doubts.append(
                f"the function is not smooth in {names}, here or nearby; choose a sample away from its kinks and jumps"
            )
            return []
        with within("next to the sample, which is on a kink"):
            _Examination(Site(site.program, values, site.settings, site.source), rough, self.moves_left - 1).run()
        return [f"not smooth in {names} at the sample (a kink, tie or edge); proved next to it"]

    def _require_repeatable(self) -> None:
        site = self.site
        first, second = site.outputs_at(site.values), site.outputs_at(site.values)
        if first is not None and second is not None and all(map(same_values, first, second)):
            return
        for reading in site.readings:
            drift = (
                math.inf if first is None or second is None else norm(reading.change(first) - reading.change(second))
            )
            if not drift <= 1e3 * site.eps * reading.magnitude:
                raise Inconclusive(
                    "two calls from the same state and seeds give different outputs; keep state in the module, "
                    "and draw from the global generators or from one that is an attribute of it"
                )
