"""Runs a check at the initial weights, at moved ones or at both, and insists that it proves something."""

from __future__ import annotations

from typing import Literal

from gradspec._core.errors import Inconclusive, NothingCompared, listed, within
from gradspec._harness.locate import CheckFunction
from gradspec._harness.trial import Trial

WeightChoice = Literal["initial", "moved", "both"]


def _at_both(trial: Trial, check: CheckFunction) -> None:
    weights = trial.weights
    weights.will_move = True
    doubt = None
    try:
        check(trial)
    except Inconclusive as error:
        if not weights.names:
            raise
        doubt = error
    if not weights.names:
        return
    weights.will_move = False
    weights.are_moved = True
    with within("with zero, constant and tiny parameters moved"):
        check(trial)
    if doubt is not None:
        trial.note("undecided at the initial weights; proved with them moved")


def prove(trial: Trial, check: CheckFunction, choice: WeightChoice) -> None:
    """Returns only if the check has made a finite, informative comparison."""
    if choice == "both":
        _at_both(trial, check)
    else:
        trial.weights.are_moved = choice == "moved"
        check(trial)
    if (moves := trial.weights.moves) is not None and moves.stuck:
        raise Inconclusive(
            f"the initial values of {listed(moves.stuck)} may hide a fault, and every move that was tried makes "
            "forward raise or return what is not finite; construct the module with other values"
        )
    for remark in trial.weights.remarks:
        trial.note(remark)
    if zero := [name for name, has_slope in trial.evidence.has_slope.items() if not has_slope]:
        trial.note(f"zero at every point tried: the gradient of {listed(zero, len(zero))}")
    if not trial.evidence.is_informative:
        cause = "nothing was proved: all that was compared is zero, empty or not finite; choose another sample"
        if not trial.evidence.has_compared:
            cause = "nothing was proved: the check called neither trial.compare() nor trial.proved()"
        raise NothingCompared("\n".join([cause, *trial.notes]))
