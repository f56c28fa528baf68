"""Varies a working sample, one change and then two at a time, and tells the crashes that are bugs from the others."""

from __future__ import annotations

import itertools
import re
from collections.abc import Hashable, Iterator

import attrs

from gradspec._authoring.sampling.attempts import Attempt, Runner, Stage
from gradspec._authoring.sampling.changes import Aspect, Change, Validity, changes_for
from gradspec._authoring.sampling.crashes import Cause
from gradspec._authoring.sampling.input_values import main_shape, reshaped
from gradspec._authoring.sampling.interface import Guess
from gradspec._authoring.sampling.option_values import COUNT_NAME, SIZE_PLANS, Sizes, first_options
from gradspec._authoring.sampling.repairs import Repairs
from gradspec._authoring.sampling.search import repaired

# Most harmless crashes come from an input that no longer fits the option, so a crash is reported only after a long
# search for one that does. Other changes get a short search, which is only there to reach their branches.
_REPAIRS_BEFORE_A_FINDING = 120
_REPAIRS_FOR_BRANCHES = 16
_MOST_PAIRS = 150
# A residual connection cannot change the width, and its authors seldom check that.
_RESIDUAL_MISMATCH = re.compile(r"must match the size of tensor|doesn't match the broadcast shape")
_WIDE_SIZES = SIZE_PLANS[3]
_ROOMY_SIDE = 32


@attrs.frozen(eq=False)
class Tried:
    """A change to the base sample, and the attempt that it gave."""

    change: Change
    attempt: Attempt


@attrs.define(eq=False)
class Variation:
    """Collects the changes of one base sample that work, and those that crash.

    If the base has no inputs, only the constructor is varied.
    """

    runner: Runner
    base: Attempt
    sizes: Sizes
    working: list[Tried] = attrs.Factory(list)
    #: Crashes that are very likely bugs, one for each place and kind of exception.
    findings: dict[object, Tried] = attrs.Factory(dict)
    #: Accidental crashes for which the guess may be at fault.
    undecided: list[Tried] = attrs.Factory(list)
    #: Whether the time ran out before every single change was tried.
    is_cut_short: bool = False
    _rejected: list[Change] = attrs.Factory(list)
    _features: set[Hashable] = attrs.Factory(set)

    def run(self) -> Variation:
        """Try the single changes, and then pairs of them."""
        self._features |= self.base.features
        for alternatives in changes_for(self.runner.interface, self.base.guess, self.sizes, self.base.layer_classes):
            if self.runner.is_exhausted:
                self.is_cut_short = True
                break
            self._try_alternatives(alternatives)
        for pair in itertools.islice(self._pairs(), _MOST_PAIRS):
            if self.runner.is_exhausted:
                break
            self._try_pair(pair)
        return self

    def _attempt(self, change: Change) -> Attempt:
        return self.runner.measured(change.applied_to(self.base.guess))

    def _keep(self, change: Change, attempt: Attempt) -> None:
        self.working.append(Tried(change, attempt))
        self._features |= attempt.features

    def _try_alternatives(self, alternatives: list[Change]) -> None:
        failed = []
        for change in alternatives:
            attempt = self._attempt(change)
            if attempt.crash is None:
                return self._keep(change, attempt)
            failed.append(Tried(change, attempt))
        furthest = max(failed, key=lambda tried: tried.attempt.progress)
        self._examine(attrs.evolve(furthest, change=self._with_evidence(furthest)))
        return None

    def _has_working(self, aspect: Aspect) -> bool:
        return any(tried.change.aspect is aspect for tried in self.working)

    def _with_evidence(self, tried: Tried) -> Change:
        """Treat another batch size or list length as valid where the neighbouring ones show that it may vary."""
        change, attempt = tried.change, tried.attempt
        assert attempt.crash is not None
        if change.aspect is Aspect.LIST_LENGTH:
            # An IndexError on a short list says clearly enough what is wrong. A silent NaN does not.
            is_valid = attempt.crash.cause is Cause.NOT_FINITE and self._has_working(Aspect.LIST_LENGTH)
        elif change.aspect is Aspect.BATCH_SIZE and attempt.crash.cause is not Cause.NOT_FINITE:
            batch = main_shape(self.base.guess)[0]
            has_row_for_each = any(shape[:1] == (batch,) for shape in self.base.output_shapes)
            if main_shape(attempt.guess)[0] == 1:  # Training may rightly need statistics over several rows.
                is_batch_axis = attempt.stage is Stage.EVAL_MODE and self._has_working(Aspect.BATCH_SIZE)
            else:  # Eval mode has accepted this size.
                is_batch_axis = attempt.stage is Stage.TRAIN_MODE
            is_valid = has_row_for_each and is_batch_axis
        else:
            is_valid = False
        return attrs.evolve(change, validity=Validity.STATED) if is_valid else change

    def _pairs(self) -> Iterator[Change]:
        """Combine each change that opened new code with each other one, since options often matter only together."""
        singles = list(self.working)
        openers = [tried.change for tried in singles if self._opens_code(tried)]
        partners = [tried.change for tried in singles if tried.change.validity is Validity.STATED]
        partners += [change for change in openers if change not in partners]
        partners += [attrs.evolve(change, validity=Validity.GUESSED) for change in self._rejected]
        of_shapes = [opener for opener in openers if opener.alters_shapes]
        # Along the diagonals, so that the limit on pairs leaves no change without partners.
        places = sorted(itertools.product(range(len(openers)), range(len(partners))), key=sum)
        done: set[frozenset[str]] = set()
        for opener, partner in [
            *itertools.product(of_shapes, partners),
            *((openers[i], partners[j]) for i, j in places),
        ]:
            labels = frozenset(opener.labels + partner.labels)
            # Two changes of the inputs seldom fit each other.
            if opener.overlaps(partner) or (opener.alters_shapes and partner.inputs) or labels in done:
                continue
            done.add(labels)
            # Code that handles this rank shows that the library means to accept it.
            yield (attrs.evolve(opener, validity=Validity.STATED) if opener.alters_shapes else opener) + partner

    def _opens_code(self, tried: Tried) -> bool:
        """Return whether a change runs lines that the base does not. Merely skipping a branch opens nothing."""
        return bool(_lines_of(tried.attempt) - _lines_of(self.base))

    def _try_pair(self, pair: Change) -> None:
        attempt = self._attempt(pair)
        if attempt.crash is None:
            if attempt.features - self._features:
                self._keep(pair, attempt)
        elif self._would_be_finding(Tried(pair, attempt)):
            self._examine(Tried(pair, attempt))

    def _would_be_finding(self, tried: Tried) -> bool:
        """Return whether the crash is a new finding, unless it turns out that other inputs or sizes fit."""
        change, crash = tried.change, tried.attempt.crash
        assert crash is not None
        if crash.cause is Cause.REJECTED or _cause_of(tried.attempt) in self.findings:
            return False
        if crash.cause is Cause.MISTAKE:
            # A wrong word may leave a variable unset, and a wrong function may be called wrongly. Nothing that we
            # pass makes a name or an attribute go missing otherwise.
            has_word = any(isinstance(value, str) for value in (change.init | change.inputs).values())
            is_missing_name = crash.summary.startswith(("AttributeError", "NameError"))
            return change.validity >= Validity.PLAUSIBLE or (is_missing_name and not has_word)
        if change.aspect is Aspect.OUTPUT_WIDTH and _RESIDUAL_MISMATCH.search(crash.summary):
            return False
        return change.validity is Validity.STATED and not self._may_lack_argument(tried.attempt)

    def _may_lack_argument(self, attempt: Attempt) -> bool:
        """Return whether forward tripped over None while it used an optional argument that the guess leaves out.

        The option may need that argument in a form that we cannot guess, such as a dictionary with certain keys.
        """
        assert attempt.crash is not None
        if attempt.stage is Stage.CONSTRUCTOR or "NoneType" not in attempt.crash.summary:
            return False
        arguments = self.runner.interface.arguments
        unset = {name for name, parameter in arguments.items() if parameter.default is None}
        return bool((unset - set(attempt.guess.inputs or ())) & attempt.crash.words)

    def _examine(self, tried: Tried) -> None:
        """Search for inputs and further options that fit a change, and file its crash if there are none."""
        change, attempt = tried.change, tried.attempt
        assert attempt.crash is not None
        is_suspect = self._would_be_finding(tried)
        best = self._best_repair(tried, is_suspect)
        if best.crash is None:
            fitted = change.leading_to(best.guess, self.base.guess)
            if (confirmed := self._attempt(fitted)).crash is None:
                self._keep(fitted, confirmed)
            # Other options may avoid a mistake in the library, but they do not excuse it.
            is_suspect &= attempt.crash.cause is Cause.MISTAKE and repr(best.guess.init) != repr(attempt.guess.init)
            if not is_suspect:
                return
        elif best.progress > attempt.progress and attempt.crash.cause is not Cause.MISTAKE:
            # The guess lacked something. What it ran into afterwards may still be a mistake.
            tried = Tried(change.leading_to(best.guess, self.base.guess), best)
            is_suspect = best.crash.cause is Cause.MISTAKE and self._would_be_finding(tried)
        self._file(tried, is_suspect)

    def _file(self, tried: Tried, is_finding: bool) -> None:
        assert tried.attempt.crash is not None
        if is_finding:
            self.findings[_cause_of(tried.attempt)] = self._with_room(tried)
        elif tried.attempt.crash.cause is Cause.REJECTED:
            self._rejected.append(tried.change)
        elif not tried.change.alters_shapes and _cause_of(tried.attempt) not in self.findings:
            self.undecided.append(tried)

    def _best_repair(self, tried: Tried, is_suspect: bool) -> Attempt:
        change, attempt = tried.change, tried.attempt
        if not is_suspect and (change.inputs or change.validity is Validity.GUESSED):
            return attempt
        interface = self.runner.interface
        fixed = {*change.init, *change.inputs}
        keeps_shapes = bool(change.inputs) and main_shape(attempt.guess) != main_shape(self.base.guess)
        # Other sizes would undo a change of shape or width. A single head or layer would only hide a bug.
        if keeps_shapes or change.aspect is Aspect.OUTPUT_WIDTH:
            fixed |= set(self.base.guess.init)
        elif is_suspect:
            fixed |= set(filter(COUNT_NAME.search, self.base.guess.init))
        has_inputs = self.base.guess.inputs is not None
        repairs = Repairs(interface, self.sizes, frozenset(fixed), keeps_shapes, False, chooses_inputs=has_inputs)
        most_attempts = _REPAIRS_BEFORE_A_FINDING if is_suspect else _REPAIRS_FOR_BRANCHES
        best = repaired(self.runner, attempt, repairs, most_attempts, finishes=is_suspect)
        assert attempt.crash is not None
        may_need_width = attempt.crash.cause is Cause.ACCIDENT and change.aspect is Aspect.OTHER and not change.inputs
        if best.crash is None or not is_suspect or not may_need_width or not has_inputs:
            return best
        wide = self.runner.attempt(self._widened(attempt.guess))
        wide = repaired(self.runner, wide, attrs.evolve(repairs, sizes=_WIDE_SIZES), most_attempts, finishes=True)
        return wide if wide.works else best

    def _widened(self, guess: Guess) -> Guess:
        """Return the guess with wide layers, for options that split the channels into more groups than it has."""
        narrow = first_options(self.runner.interface, self.sizes)
        wide = first_options(self.runner.interface, _WIDE_SIZES)
        guessed = [name for name, value in narrow.items() if repr(guess.init.get(name)) == repr(value)]
        return Guess(guess.init).with_init({name: wide[name] for name in guessed if name in wide})

    def _with_room(self, tried: Tried) -> Tried:
        """Show a crash on an image that is large enough for the fixed code to run, if it crashes there too."""
        guess = tried.attempt.guess
        if tried.attempt.stage is Stage.CONSTRUCTOR or len(shape := main_shape(guess)) != 4 or shape[-1] >= _ROOMY_SIDE:
            return tried
        roomy = (*shape[:2], _ROOMY_SIDE, _ROOMY_SIDE)
        inputs = reshaped(guess.inputs, lambda old: roomy if old == shape else old)
        attempt = self.runner.attempt(guess.with_inputs(inputs))
        if attempt.crash is None or _cause_of(attempt) != _cause_of(tried.attempt):
            return tried
        is_valid_input = self.runner.attempt(self.base.guess.with_inputs(inputs)).works
        return Tried(tried.change, attempt) if is_valid_input else tried


def _lines_of(attempt: Attempt) -> set[tuple[str, int]]:
    return {(file, line) for file, _, line in attempt.arcs if line > 0}


def _cause_of(attempt: Attempt) -> tuple[object, ...]:
    """Return a key that is equal for crashes with one cause: the innermost line, and the kind of exception."""
    assert attempt.crash is not None
    return attempt.crash.trail[-1:], attempt.crash.summary.partition(":")[0]
