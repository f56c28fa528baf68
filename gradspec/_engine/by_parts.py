"""Checks a module that does not fit in memory: each submodule alone, and then the whole with most weights frozen."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from torch import nn

from gradspec._core.errors import CheckFailed, Inconclusive, NoResult, NotApplicable, NothingCompared, listed, within
from gradspec._core.faults import Kind
from gradspec._engine.designs import design_of
from gradspec._engine.locate import parts_of
from gradspec._engine.proving import CheckFunction
from gradspec._engine.subject.memory import COPIES_OF_FROZEN_WEIGHTS
from gradspec._engine.trial import Trial
from gradspec._engine.variants.variant import changing

# In the whole, the smallest parameters stay trainable up to this share of all elements. Biases and the weights of
# normalisations are well below it, and their gradients pass through all that lies between the submodules.
_SHARE_LEFT_TRAINABLE = 0.05


class _Walk:
    """Checks the submodules in the order of their calls, and divides those that are still too large."""

    def __init__(self, whole: Trial, proof: CheckFunction) -> None:
        self._whole = whole
        self._proof = proof
        self._designs: set[Hashable] = set()
        #: The paths of the submodules that passed, that repeat an earlier one, and that gave no verdict alone.
        self.passed: list[str] = []
        self.repeats: list[str] = []
        self.without_verdict: list[str] = []

    def through(self, trial: Trial, refusal: NoResult) -> None:
        """Checks the submodules of this trial's module. Raises `refusal` if it has none."""
        has_parts = False
        for part, _ in parts_of(trial):
            has_parts = True
            design = design_of(part.constructor.maker.module, part.call)
            if design in self._designs:
                self.repeats.append(part.case.path)
            else:
                self._designs.add(design)
                self._check(part)
        if not has_parts:
            raise refusal

    def _check(self, part: Trial) -> None:
        """Checks one submodule or, if it does not fit in memory either, its own submodules."""
        path = part.case.path
        try:
            if part.attempt() is None:
                raise NotApplicable("it does not run alone")
            with within(f"in {path!r}"):
                self._proof(part)
        except CheckFailed as failure:
            failure.part = failure.part or part
            raise
        except (NotApplicable, NothingCompared):
            self.without_verdict.append(path)
            return
        except NoResult as stop:
            if stop.kind is not Kind.OUT_OF_MEMORY:
                raise
            # A new exception, and the division outside this block: the frames of `stop` hold the memory.
            refusal = NoResult(f"{path!r} cannot be divided further: {stop}", stop.kind)
        else:
            self.passed.append(path)
            self._adopt_findings(part)
            return
        part.subject.settle_for_one_call(refusal)
        self.through(part, refusal)

    def _adopt_findings(self, part: Trial) -> None:
        """Adds the warnings and waivers of a submodule to those of the whole."""
        for warning in part.evidence.warnings:
            warning.circumstances.insert(0, f"in {part.case.path!r}")
            self._whole.warn(warning)
        for waiver in part.evidence.waivers:
            self._whole.evidence.waive(waiver)


def _large_parameters(module: nn.Module) -> list[str]:
    """Returns the names of the trainable parameters that are frozen in the check of the whole."""
    sizes = {name: parameter.numel() for name, parameter in module.named_parameters() if parameter.requires_grad}
    room = _SHARE_LEFT_TRAINABLE * sum(sizes.values())
    small = set()
    for name in sorted(sizes, key=sizes.__getitem__):
        room -= sizes[name]
        if room >= 0:
            small.add(name)
    return [name for name in sizes if name not in small]


def _check_whole_frozen(trial: Trial, proof: CheckFunction) -> list[str]:
    """Checks what forward does between the submodules, and returns the names of the parameters that were frozen.

    Without gradients for its large weights, the whole needs half the memory.
    """
    frozen: dict[str, None] = {}

    def freeze(module: nn.Module) -> None:
        for name in _large_parameters(module):
            module.get_parameter(name).requires_grad_(False)
            frozen[name] = None

    whole = Trial.of(trial.case, trial.variant | changing(freeze), trial.evidence)
    whole.weights.copies = COPIES_OF_FROZEN_WEIGHTS
    try:
        proof(whole)
    except CheckFailed as failure:
        failure.details.append("found with the large weights frozen to save memory; each submodule passed alone")
        raise
    return list(frozen)


def prove_by_parts(trial: Trial, proof: CheckFunction, refusal: NoResult, is_valid: Callable[[Trial], bool]) -> None:
    """Runs `proof` on the submodules and on the frozen whole, and records what that leaves unchecked.

    Args:
        trial: The case that does not fit in memory.
        proof: Runs the check on a trial.
        refusal: Says that the case does not fit. It is raised if no submodule can be checked.
        is_valid: Whether the check means anything for a submodule of this trial.

    Raises:
        Inconclusive: If the submodules pass, but what forward does between them cannot be checked.
    """
    trial.subject.settle_for_one_call(refusal)
    if not is_valid(trial):
        raise refusal
    walk = _Walk(trial, proof)
    walk.through(trial, refusal)
    if not walk.passed:
        raise refusal
    cause = str(refusal).partition(";")[0]
    summary = f"checked a submodule at a time, since {cause}: {listed(walk.passed)}"
    try:
        frozen = _check_whole_frozen(trial, proof)
    except (NoResult, NotApplicable, NothingCompared) as obstacle:
        if isinstance(obstacle, NoResult) and obstacle.kind is not Kind.OUT_OF_MEMORY:
            raise
        unchecked = "its submodules pass, but what forward does between them could not be checked"
        raise Inconclusive(f"{unchecked}: {obstacle}\n{summary}") from None

    trial.waive("by_parts", summary, tensors=[f"parameter {name!r}" for name in frozen], leaves_unchecked=True)
    trial.note("the whole was checked with its large weights frozen")
    if walk.repeats:
        reason = f"not checked alone, since they repeat an earlier one: {listed(walk.repeats)}"
        trial.waive("repeated_submodule", reason, leaves_unchecked=True)
    if walk.without_verdict:
        trial.note(f"not checked alone, since they show nothing that way: {listed(walk.without_verdict)}")
