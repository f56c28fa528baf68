"""Samples that a class's author has shown: in its docstring, inside a larger model, or for a class in the same file."""

from __future__ import annotations

import contextlib
import doctest
import inspect
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import nn

from gradspec._authoring.entry_file import Draft, Sample
from gradspec._authoring.live.recorder import Recorder
from gradspec._authoring.portable import evaluated
from gradspec._authoring.sampling.attempts import built
from gradspec._authoring.sampling.interface import Guess, Interface, is_required
from gradspec._authoring.sampling.option_values import Sizes, first_options
from gradspec._backends.interception import listening
from gradspec._core.calls import invoke
from gradspec._core.rng import seed_globals
from gradspec._spec.short_form import materialize

# In elements of weights and inputs. An example of only a few numbers often sits on a special value.
_SMALLEST_EXAMPLE = 16
_LARGEST_EXAMPLE = 100_000
_MOST_TEACHERS = 3


@attrs.frozen
class Teacher:
    """A working sample of another class. `subject` is that class, in portable source."""

    subject: str
    sample: Sample
    #: Whether the other class has an instance of this one inside it. If not, the two only share a file.
    is_outer: bool


def teachers_of(draft: Draft, finished: Sequence[Draft]) -> list[Teacher]:
    """Return the finished drafts that contain the class, and then those from its file."""
    working = [other for other in finished if other.key != draft.key and other.inner_classes]
    outer = [
        Teacher(other.subject, other.inner_classes[draft.key], True)
        for other in working
        if draft.key in other.inner_classes
    ]
    siblings = [Teacher(other.subject, other.samples[0], False) for other in working if other.home == draft.home]
    return outer[:_MOST_TEACHERS] + siblings[:_MOST_TEACHERS]


def _recorded_samples(recorder: Recorder, kind: type[nn.Module]) -> list[Sample]:
    own = [draft for draft in recorder.drafts() if draft.key == (kind.__module__, kind.__name__)]
    return [sample for draft in own for sample in draft.samples]


def _guesses(interface: Interface, samples: Sequence[Sample]) -> Iterator[Guess]:
    for sample in sorted(samples, key=lambda sample: sample.size):
        for inputs in filter(None, (sample.inputs, *sample.fallbacks)):
            with contextlib.suppress(Exception):  # Its source may need something that only the example had.
                yield interface.guess_from(evaluated(sample.init), evaluated(inputs))


def documented_guesses(interface: Interface) -> list[Guess]:
    """Run the examples in the docstring of the class, and return the calls that they make."""
    kind = interface.kind
    top = kind.__module__.partition(".")[0]
    names: dict[str, Any] = {"torch": torch, "nn": nn, top: sys.modules[top], **vars(sys.modules[kind.__module__])}
    seed_globals(0)
    recorder = Recorder()
    with contextlib.suppress(ValueError):  # It may be indented unevenly.
        for statement in doctest.DocTestParser().get_examples(inspect.cleandoc(kind.__doc__ or "")):
            with listening(recorder), contextlib.suppress(Exception, SystemExit):
                exec(statement.source, names)
    samples = _recorded_samples(recorder, kind)
    return list(_guesses(interface, [s for s in samples if _SMALLEST_EXAMPLE <= s.size <= _LARGEST_EXAMPLE]))


def _watched_guesses(interface: Interface, teacher: Teacher) -> list[Guess]:
    """Run a larger model, and return the calls that its layers of this class receive."""
    assert teacher.sample.inputs is not None
    recorder = Recorder()
    with listening(recorder):
        model = built(evaluated(teacher.subject), evaluated(teacher.sample.init), torch.float32)
        invoke(model, materialize(evaluated(teacher.sample.inputs), "cpu", torch.float32, requires_grad=True))
    return list(_guesses(interface, _recorded_samples(recorder, interface.kind)))


def _borrowed_guesses(interface: Interface, teacher: Teacher) -> list[Guess]:
    """Take over the values that a class in the same file gives to parameters of the same names."""
    assert teacher.sample.inputs is not None
    theirs = Interface(evaluated(teacher.subject)).guess_from(
        evaluated(teacher.sample.init), evaluated(teacher.sample.inputs)
    )
    own_names = interface.options({})
    init = {name: value for name, value in theirs.init.items() if name.partition(".")[0] in own_names}
    inputs = {name: value for name, value in (theirs.inputs or {}).items() if name in interface.arguments}
    required = {name for name, parameter in interface.arguments.items() if is_required(parameter)}
    guess = Guess(first_options(interface, Sizes()) | init, inputs if inputs and required <= inputs.keys() else None)
    return [guess] if init or guess.inputs else []


def taught_guesses(interface: Interface, teachers: Sequence[Teacher]) -> list[Guess]:
    """Return the guesses that other classes suggest."""
    guesses = []
    for teacher in teachers:
        with contextlib.suppress(Exception):  # The class is then left with the other lessons.
            guesses += (
                _watched_guesses(interface, teacher) if teacher.is_outer else _borrowed_guesses(interface, teacher)
            )
    return guesses
