"""Runs a check at the initial weights, at moved ones or at both, and insists that it proves something."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from gradspec._core.errors import Inconclusive, NothingCompared, listed, within
from gradspec._engine.trial import Trial
from gradspec._engine.variants.variant import INITIAL_WEIGHTS, MOVED_WEIGHTS

CheckFunction = Callable[[Trial], None]
WeightChoice = Literal["initial", "moved", "both"]


def has_final_weights(trial: Trial) -> bool:
    """For a check that runs at both: whether no further pass follows. Ask once a module has been built."""
    return bool(trial.variant.moved) or not trial.subject.weights.degenerate


def at_latest_weights(trial: Trial) -> Trial:
    """After `prove` has raised: the trial of the pass that did."""
    return trial if trial.subject.weights.moves is None else trial.varied(MOVED_WEIGHTS)


def _at_both(trial: Trial, check: CheckFunction) -> None:
    is_undecided = False
    try:
        check(trial.varied(INITIAL_WEIGHTS))
    except Inconclusive:
        if has_final_weights(trial):
            raise
        is_undecided = True
    if not has_final_weights(trial):
        with within("with zero, constant and tiny parameters moved"):
            check(trial.varied(MOVED_WEIGHTS))
    if is_undecided:
        trial.note("undecided at the initial weights; proved with them moved")


def prove(trial: Trial, check: CheckFunction, choice: WeightChoice) -> None:
    """Returns only if the check has made a finite, informative comparison."""
    if choice == "both":
        _at_both(trial, check)
    else:
        check(trial.varied(MOVED_WEIGHTS) if choice == "moved" else trial)
    weights = trial.subject.weights
    evidence = trial.evidence
    if weights.moves is not None and weights.moves.stuck:
        raise Inconclusive(
            f"the initial values of {listed(weights.moves.stuck)} may hide a fault, and every move that was tried "
            "makes forward raise or return what is not finite; construct the module with other values"
        )
    if weights.moves is not None and weights.moves.switches:
        trial.note(f"not moved, since forward branches on it: {listed(weights.moves.switches)}")
    for remark in weights.remarks:
        trial.note(remark)
    if zero := [name for name, has_slope in evidence.has_slope.items() if not has_slope]:
        trial.note(f"zero at every point tried: the gradient of {listed(zero, len(zero))}")
    if not evidence.is_informative:
        cause = "nothing was proved: all that was compared is zero, empty or not finite; choose another sample"
        if not evidence.has_compared:
            cause = "nothing was proved: the check called neither trial.compare() nor trial.proved()"
        raise NothingCompared("\n".join([cause, *evidence.notes]))
