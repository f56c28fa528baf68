"""Searches for a guess with which a class works. It always goes on from the attempt that got furthest."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from inspect import Parameter

import attrs

from gradspec._authoring.sampling.attempts import Attempt, Runner
from gradspec._authoring.sampling.hints import attributes_read_by
from gradspec._authoring.sampling.interface import Guess, is_required
from gradspec._authoring.sampling.option_values import SIZE_PLANS, Sizes, first_options
from gradspec._authoring.sampling.repairs import Repairs

_ATTEMPTS_FOR_A_PLAN = 250
# A sample whose gradient is zero is kept if this many more attempts find no better one.
_ATTEMPTS_FOR_A_SLOPE = 25
_MOST_SEEDS_REPAIRED = 3
# A message that quotes the shape differs for every guess. Without a limit, such attempts would share out all turns.
_MOST_EQUALLY_FAR = 12


def attempts_from(runner: Runner, start: Attempt, repairs: Repairs) -> Iterator[Attempt]:
    """Yield new attempts, each a repair of the furthest one so far that has repairs left."""
    open_attempts = [(start, repairs.of(start))]
    seen = {start}
    failures = {(start.progress, start.crash and start.crash.summary)}
    while open_attempts:
        furthest = max(open_attempts, key=lambda pair: pair[0].progress)
        open_attempts.remove(furthest)
        guess = next(furthest[1], None)
        if guess is None:
            continue
        open_attempts.append(furthest)  # At the end, so that attempts which got equally far take turns.
        attempt = runner.attempt(guess)
        if attempt in seen:
            continue
        seen.add(attempt)
        yield attempt
        # An attempt that fails like an earlier one has the same repairs, and would only crowd out the others.
        failure = (attempt.progress, attempt.crash and attempt.crash.summary)
        equally_far = sum(progress == attempt.progress for progress, _ in failures)
        if failure not in failures and equally_far < _MOST_EQUALLY_FAR:
            failures.add(failure)
            open_attempts.append((attempt, repairs.of(attempt)))


def repaired(runner: Runner, start: Attempt, repairs: Repairs, most_attempts: int, finishes: bool = False) -> Attempt:
    """Return the first attempt that works, or else the one that got furthest. That may be `start`.

    With `finishes`, the search goes on when the runner's time is up, since a finding depends on its answer.
    """
    furthest = start
    for attempt in () if start.works else itertools.islice(attempts_from(runner, start, repairs), most_attempts):
        # Without inputs to try, a module that can be built is all that was asked for.
        if attempt.works or (attempt.crash is None and not repairs.chooses_inputs):
            return attempt
        if attempt.progress > furthest.progress:
            furthest = attempt
        if runner.is_exhausted and (not finishes or runner.is_overdue):
            break
    return furthest


def _simplified(runner: Runner, working: Attempt, start: Guess) -> Attempt:
    """Undo each change since the start, and drop each optional argument, that the guess works without."""
    optional = [name for name, parameter in runner.interface.arguments.items() if not is_required(parameter)]
    for name in list(working.guess.inputs or ())[1:]:
        simpler = runner.attempt(working.guess.with_inputs({name: Parameter.empty})) if name in optional else working
        working = simpler if simpler.works else working
    for name in {**start.init, **working.guess.init}:
        simpler = runner.attempt(working.guess.with_init({name: start.init.get(name, Parameter.empty)}))
        working = simpler if simpler.works else working
    return working


def _always_applied(runner: Runner, working: Attempt) -> Attempt:
    """Set the probability `p` of an augmentation to 1, so that no draw leaves the input as it is."""
    interface = runner.interface
    option = interface.options(working.guess.init).get("p")
    names = [interface.kind.__name__, *attributes_read_by(interface.kind)]
    if option is None or not isinstance(option.default, float) or any("drop" in name.lower() for name in names):
        return working
    if not 0 < working.guess.init.get("p", option.default) < 1:
        return working
    certain = runner.attempt(working.guess.with_init({"p": 1.0}))
    return certain if certain.works and not certain.is_flat else working


def _with_slope(runner: Runner, working: Attempt, repairs: Repairs) -> Attempt:
    """Look near a working attempt for one whose gradient is not zero."""
    if not working.is_flat:
        return working
    nearby = itertools.islice(attempts_from(runner, working, repairs), _ATTEMPTS_FOR_A_SLOPE)
    return next((attempt for attempt in nearby if attempt.works and not attempt.is_flat), working)


@attrs.frozen
class Found:
    """The end of a search."""

    #: The attempt that works, or else the one that got furthest.
    best: Attempt
    sizes: Sizes
    #: The furthest attempt that changed no flag or choice, and so shows what the class does at its defaults.
    at_defaults: Attempt


def search(runner: Runner, seeds: Sequence[Guess] = (), plans: Sequence[Sizes] = SIZE_PLANS) -> Found:
    """Take a seed that works. Otherwise search from a first guess for each plan, and then from the seeds."""
    interface = runner.interface
    working_seed = next((seed for seed in seeds if runner.attempt(seed).works), None)
    starts = [] if working_seed is None else [(working_seed, Sizes())]
    starts += [(Guess(first_options(interface, sizes)), sizes) for sizes in plans]
    starts += [(seed, Sizes()) for seed in seeds[:_MOST_SEEDS_REPAIRED]]
    failed: list[tuple[Attempt, Sizes]] = []
    for guess, sizes in starts:
        repairs = Repairs(interface, sizes, flips_flags=False)
        best = repaired(runner, runner.attempt(guess), repairs, _ATTEMPTS_FOR_A_PLAN)
        if best.works:
            best = _always_applied(runner, _simplified(runner, best, guess))
            best = _with_slope(runner, best, repairs)
            return Found(best, sizes, best)
        failed.append((best, sizes))
        if runner.is_exhausted:
            break
    at_defaults, sizes = max(failed, key=lambda pair: pair[0].stage)
    best = repaired(runner, at_defaults, Repairs(interface, sizes), _ATTEMPTS_FOR_A_PLAN)
    return Found(best, sizes, at_defaults)
