"""Runs a check at the initial weights, at perturbed ones or at both, and insists that it compares something."""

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
    return bool(trial.variant.moved) or not trial.weights.degenerate


def at_latest_weights(trial: Trial) -> Trial:
    """After `prove` has raised, returns the trial at the weights of the pass that did."""
    return trial if trial.weights.moves is None else trial.varied(MOVED_WEIGHTS)


def _run_at_both(trial: Trial, check: CheckFunction) -> None:
    """Runs the check at the initial weights and then, if any of them is degenerate, at perturbed ones."""
    undecided = ""
    try:
        check(trial.varied(INITIAL_WEIGHTS))
    except Inconclusive as reason:
        if has_final_weights(trial):
            raise
        undecided = str(reason).partition("\n")[0] or "no reason was given"
    if has_final_weights(trial):
        return
    with within("with zero, constant and tiny parameters moved"):
        check(trial.varied(MOVED_WEIGHTS))
    if undecided:
        # Zero weights put many a module on a kink or a tie, which the first step of training leaves.
        reason_text = f"undecided at the initial weights, and passed at perturbed ones: {undecided}"
        trial.waive("undecided_at_initial_weights", reason_text, tensors=trial.weights.degenerate or ())


def _record_weights(trial: Trial) -> None:
    """Records which weights were replaced or left alone. Raises Inconclusive if some could hide a bug."""
    moves = trial.weights.moves
    if moves is not None and moves.stuck:
        raise Inconclusive(
            f"the initial values of {listed(moves.stuck)} may hide a bug, and every perturbation that was tried "
            "makes forward raise or return what is not finite; construct the module with other values"
        )
    if moves is not None and moves.switches:
        reason = f"not moved, since forward branches on it: {listed(moves.switches)}"
        trial.waive("switch_not_perturbed", reason, tensors=moves.switches)
    for remark, replaced in trial.weights.remarks.items():
        if replaced:
            trial.waive("uninitialized_weights_filled", remark, tensors=replaced)
        else:
            trial.note(remark)


def _require_evidence(trial: Trial) -> None:
    """Raises NothingCompared unless the check has compared something finite and not zero."""
    evidence = trial.evidence
    always_zero = [name for name, has_slope in evidence.has_slope.items() if not has_slope]
    if always_zero:
        trial.note(f"zero at every point tried: the gradient of {listed(always_zero, len(always_zero))}")
    if evidence.is_informative:
        return
    if evidence.has_compared:
        cause = "nothing was verified: all that was compared is zero, empty or not finite; choose another sample"
    else:
        cause = "nothing was verified: the check called neither trial.compare() nor trial.proved()"
    raise NothingCompared("\n".join([cause, *evidence.notes]))


def prove(trial: Trial, check: CheckFunction, choice: WeightChoice) -> None:
    """Runs the check at the chosen weights. It returns only if the check has made a finite, informative comparison."""
    if choice == "both":
        _run_at_both(trial, check)
    elif choice == "moved":
        check(trial.varied(MOVED_WEIGHTS))
    else:
        check(trial)
    _record_weights(trial)
    _require_evidence(trial)
