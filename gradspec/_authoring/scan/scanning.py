"""Writes an entry for each class of a target: finds a first sample, learns from other classes, and varies it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import attrs
import torch

from gradspec._authoring.entry_file import Draft
from gradspec._authoring.portable import evaluated
from gradspec._authoring.rehearsal import rehearsed, without_cpu
from gradspec._authoring.sampling.attempts import MOST_WEIGHTS, MOST_WEIGHTS_AT_ALL, Attempt, Runner, Stage
from gradspec._authoring.sampling.crashes import Cause
from gradspec._authoring.sampling.interface import Config, Guess, Interface
from gradspec._authoring.sampling.option_values import SIZE_PLANS, Sizes, stated_choices
from gradspec._authoring.sampling.search import Found, search
from gradspec._authoring.sampling.varied_samples import sample_of, varied_samples
from gradspec._authoring.scan.discovery import Contents
from gradspec._authoring.scan.lessons import Teacher, documented_guesses, taught_guesses, teachers_of
from gradspec._core import trees

_CPU_SECONDS = 10
# Wall time, after which a worker is ended. It leaves room for a busy machine above the limits on CPU time.
SECONDS_FOR_A_SEARCH = 90
_SECONDS_FOR_VARIATION = 400


@attrs.frozen
class Scanned:
    """A class on its way to an entry. The draft has a `problem` until its sample works."""

    draft: Draft
    sizes: Sizes = attrs.Factory(Sizes)
    #: Whether the sample shows a crash that is the library's fault.
    crashes: bool = False
    #: Whether the constructor works, so that its options can be varied even if no inputs were found.
    is_built: bool = False
    weights: int = 0
    teachers: Sequence[Teacher] = ()
    #: False once the class has ended a worker or hung, which it would only do again.
    is_searchable: bool = True


def _has_only_sure_values(interface: Interface, guess: Guess) -> bool:
    """Return whether the options hold only numbers, flags and stated choices, and no word or layer that we made up."""
    for name, parameter in interface.options(guess.init).items():
        value = guess.init.get(name)
        is_plain = all(isinstance(leaf.value, (int, float, Config, type(None))) for leaf in trees.leaves(value))
        if not is_plain and repr(value) not in map(repr, stated_choices(interface, parameter)):
            return False
    return True


def _is_library_at_fault(interface: Interface, attempt: Attempt) -> bool:
    """Return whether a crash is a finding although no sample of the class works."""
    if attempt.crash is None or not _has_only_sure_values(interface, attempt.guess):
        return False
    # Eval mode is a neighbour that works, unless training asks for more arguments, such as targets.
    only_in_training = attempt.stage is Stage.TRAIN_MODE and "None" not in attempt.crash.summary
    return attempt.crash.cause is Cause.MISTAKE or (attempt.crash.cause is Cause.ACCIDENT and only_in_training)


def _searched(interface: Interface, seeds: Sequence[Guess], plans: Sequence[Sizes]) -> Found:
    found = search(Runner(interface, _CPU_SECONDS), seeds, plans)
    if found.best.crash is not None and found.best.crash.is_too_large:
        return search(Runner(interface, 2 * _CPU_SECONDS, most_weights=MOST_WEIGHTS_AT_ALL), seeds, plans)
    return found


def with_first_sample(scanned: Scanned) -> Scanned:
    """Search for a sample that works. An example or a lesson comes first, since its author knew the valid ranges."""
    interface = Interface(evaluated(scanned.draft.subject))
    seeds = taught_guesses(interface, scanned.teachers) if scanned.teachers else documented_guesses(interface)
    if scanned.teachers and not seeds:
        return scanned
    # A class gets teachers only after the plans have failed.
    found = _searched(interface, seeds, () if scanned.teachers else SIZE_PLANS)
    crashes = not found.best.works and _is_library_at_fault(interface, found.at_defaults)
    attempt = found.at_defaults if crashes else found.best
    if scanned.teachers and not attempt.works:
        return scanned
    problem = attempt.crash.summary if attempt.crash else "" if attempt.works else "no inputs were found in time"
    samples = [sample_of(interface, attempt.guess)] if attempt.guess.inputs is not None or crashes else []
    draft = attrs.evolve(scanned.draft, samples=samples or scanned.draft.samples, problem=problem)
    is_built = bool(samples) and attempt.stage > Stage.CONSTRUCTOR
    return Scanned(draft, found.sizes, crashes, is_built, attempt.weights)


def _with_quick_checks_only(draft: Draft) -> Draft:
    """Spare a large module the costly checks, which would take longer than those of a whole package of small ones."""
    samples = [attrs.evolve(sample, options=sample.options | {"quick": True}) for sample in draft.samples]
    remark = f"it could not be made smaller than {MOST_WEIGHTS:,} weights, so only forward is checked (quick=True)"
    options = draft.options | {"dtypes": "float32"}
    return attrs.evolve(draft, samples=samples, options=options, remarks=[*draft.remarks, remark])


def with_all_samples(scanned: Scanned) -> Scanned:
    """Vary a sample that works. A class that has none gets an entry only if there is a crash to show."""
    draft = scanned.draft
    if not draft.problem:
        draft = rehearsed(draft, scanned.sizes)
        return attrs.evolve(scanned, draft=_with_quick_checks_only(draft) if scanned.weights > MOST_WEIGHTS else draft)
    (sample,) = draft.samples
    crashing = [attrs.evolve(sample, options={"quick": True})] if scanned.crashes else []
    if scanned.is_built:
        interface = Interface(evaluated(draft.subject))
        constructor_only = attrs.evolve(interface.guess_from(*[evaluated(sample.init)] * 2), inputs=None)
        crashing += varied_samples(interface, [constructor_only], scanned.sizes, torch.float32).crashing
    if not crashing:
        return scanned
    remarks = [] if scanned.crashes else [f"no sample works, so only the constructor was tried: {draft.problem}"]
    draft = attrs.evolve(draft, samples=crashing, options={"lenient": True}, problem="", remarks=remarks)
    return attrs.evolve(scanned, draft=draft)


#: Applies a function to each item in the sandbox, within the seconds given. It is given a title for its progress.
Stepper = Callable[[Callable[[Scanned], Scanned], Sequence[Scanned], str, float], list[Scanned]]


@attrs.frozen
class Accelerator:
    """Where the classes that do not work on the CPU are tried again."""

    name: str
    run_step: Stepper


def _found_on(accelerator: Accelerator, drafts: Sequence[Draft]) -> list[Draft]:
    """Return the finished drafts of those classes that work on the accelerator."""
    untried = [Scanned(draft) for draft in drafts]
    searched = accelerator.run_step(with_first_sample, untried, f"classes on {accelerator.name}", SECONDS_FOR_A_SEARCH)
    working = [scanned for scanned in searched if not scanned.draft.problem]
    varied = accelerator.run_step(with_all_samples, working, f"entries on {accelerator.name}", _SECONDS_FOR_VARIATION)
    return [scanned.draft for scanned in varied if not scanned.draft.problem]


def scanned_drafts(contents: Contents, run_step: Stepper, accelerator: Accelerator | None = None) -> list[Draft]:
    """Return the finished draft of each class of the target."""
    state = {draft.key: Scanned(draft) for draft in (*contents.drafts, *contents.outer)}

    def advance(function: Callable[[Scanned], Scanned], title: str, seconds: float, chosen: Sequence[Scanned]) -> None:
        for scanned in run_step(function, chosen, title, seconds):
            state[scanned.draft.key] = scanned

    def current(drafts: Sequence[Draft], has_problem: bool) -> list[Scanned]:
        chosen = [state[draft.key] for draft in drafts if draft.samples]
        return [scanned for scanned in chosen if bool(scanned.draft.problem) == has_problem]

    find = functools.partial(advance, with_first_sample, "classes", SECONDS_FOR_A_SEARCH)
    vary = functools.partial(advance, with_all_samples, "entries", _SECONDS_FOR_VARIATION)
    find(current(contents.drafts, has_problem=True))
    unsolved = [scanned.draft for scanned in current(contents.drafts, has_problem=True)]
    outer = contents.outer if unsolved else []
    find(current(outer, has_problem=True))
    vary(current([*contents.drafts, *outer], has_problem=False))

    finished = [scanned.draft for scanned in state.values()]
    pupils = [attrs.evolve(state[draft.key], teachers=teachers_of(draft, finished)) for draft in unsolved]
    find([pupil for pupil in pupils if pupil.teachers and pupil.is_searchable])
    remaining = [state[draft.key] for draft in unsolved]
    if accelerator is not None:
        failing = {scanned.draft.key: scanned.draft.problem for scanned in remaining if scanned.draft.problem}
        for draft in _found_on(accelerator, [draft for draft in contents.drafts if draft.key in failing]):
            state[draft.key] = Scanned(without_cpu(draft, accelerator.name, failing[draft.key]))
        remaining = [scanned for scanned in remaining if state[scanned.draft.key] is scanned]
    vary([scanned for scanned in remaining if not scanned.draft.problem or scanned.crashes or scanned.is_built])
    return [state[draft.key].draft for draft in contents.drafts]
