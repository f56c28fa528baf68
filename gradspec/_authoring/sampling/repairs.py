"""The changes that may make a failed guess work, the likeliest first."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator
from inspect import Parameter
from typing import Any

import attrs
import torch
from torch import nn

from gradspec._authoring.sampling import input_values, option_values
from gradspec._authoring.sampling.attempts import Attempt, Stage
from gradspec._authoring.sampling.crashes import Cause, Crash
from gradspec._authoring.sampling.hints import distinct, quoted_words
from gradspec._authoring.sampling.input_values import (
    Shape,
    main_shape,
    parameter_named,
    reshaped,
    resized,
    specs_in,
    with_batch,
)
from gradspec._authoring.sampling.interface import EXTRA, Config, Guess, Interface, is_required, untyped
from gradspec._authoring.sampling.option_values import Sizes

_LARGEST_SIZE = 1024
_MOST_NUMBERS = 8
# Later shapes are unlikely for an input other than the main one.
_SHAPES_FOR_OTHER_INPUTS = 12
# One for each usual layout of each rank.
_LIKELY_SHAPES = 11
_MENTIONS_INTEGERS = re.compile(r"Long|LongTensor|int64|integer|indices|[Bb]ool")
_WANTS_SEQUENCE = re.compile(r"not iterable|has no len|not subscriptable|cannot unpack")
_MENTIONS_NONE = re.compile(r"None|required|must (be|specify|provide|pass)|provided|specified|missing")


def _interleaved(sources: Iterable[Iterable[Guess]]) -> Iterator[Guess]:
    """Take one guess from each source in turn, so that a long source does not use up the attempts."""
    rounds = itertools.zip_longest(*sources)
    return (guess for guesses in rounds for guess in guesses if guess is not None)


def _numbers_in(message: str) -> list[int]:
    """Return the sizes that a message mentions, without the numbers of axes."""
    message = re.sub(r"(at|in) (non-singleton )?dim(ension)? -?\d|mat[12]|tensor number \d", "", message)
    numbers = distinct(map(int, re.findall(r"(?<![\d.])\d{1,9}(?!\.?\d)", message)))
    return [number for number in numbers if 0 < number <= _LARGEST_SIZE][:_MOST_NUMBERS]


def _other_layouts(shape: Shape) -> list[Shape]:
    """Return the shape with a spatial axis more or less, and with its channels at the other end."""
    if not 2 < len(shape) < 5:
        return []
    batch, first, *middle, last = shape
    with_axis = [(batch, 2, first, *middle, last), (batch, first, 2, *middle, last)]
    return [*with_axis, (batch, last, first, *middle), (batch, *middle, last, first), (batch, first, *middle[1:], last)]


def _is_discrete(value: Any) -> bool:
    """Return whether an argument holds a spec of integers or of a mask."""
    return any(spec.kind in ("integer", "mask") for spec in specs_in(value))


def _with_length(sequence: Any, length: int) -> Any:
    return type(sequence)([*sequence, *[sequence[-1]] * length][:length])


@attrs.frozen
class Repairs:
    """Proposes guesses near a failed one. It never changes the options and arguments that are `fixed`."""

    interface: Interface
    sizes: Sizes
    fixed: frozenset[str] = frozenset()
    #: Whether the shapes of the inputs are what is being tried, and so must stay.
    keeps_shapes: bool = False
    #: Whether flags that the error does not name may be flipped too.
    flips_flags: bool = True
    #: False if only the constructor has to work.
    chooses_inputs: bool = True

    def of(self, attempt: Attempt) -> Iterator[Guess]:
        """Yield the guesses to try after this attempt."""
        guess = attempt.guess
        crash = attempt.crash or Crash(Cause.REJECTED, "")
        shapes = input_values.main_shapes(self.interface, guess, self.sizes, attempt.first_layer)
        if attempt.stage is Stage.BUILT:
            yield from self._other_main_shapes(guess, shapes[:1])
            return
        if attempt.stage > Stage.BUILT:
            if _MENTIONS_NONE.search(crash.summary) or self.keeps_shapes:
                yield from self._added_inputs(guess, crash)
            if not self.keeps_shapes:
                yield from self._other_inputs(attempt, crash, shapes)
                yield from self._added_inputs(guess, crash)
        yield from self._other_options(guess, crash)

    def _free(self, names: Iterable[str]) -> list[str]:
        return [name for name in dict.fromkeys(names) if name not in self.fixed]

    # Inputs

    def _values(self, name: str, shape: Shape) -> list[Any]:
        parameter = parameter_named(self.interface, name)
        return input_values.values_for(self.interface, parameter, shape or (option_values.BATCH,), self.sizes)

    def _added_inputs(self, guess: Guess, crash: Crash) -> Iterator[Guess]:
        """Give an optional argument that the error asks for."""
        given = guess.inputs or {}
        unset = [name for name, each in self.interface.arguments.items() if each.default is None and name not in given]
        named = [name for name in unset if name in crash.words]
        wanted = [*named, *unset] if _MENTIONS_NONE.search(crash.summary) else named
        if self.interface.takes_other_arguments and "required positional" in crash.summary:
            missing = re.findall(r"'(\w+)'", crash.summary)[0]
            for value in self._values(missing, main_shape(guess))[:2]:
                yield guess.with_inputs({f"{EXTRA}{len(given)}": value})
        yield from _interleaved(
            [guess.with_inputs({name: value}) for value in self._values(name, main_shape(guess))[:3]]
            for name in self._free(wanted)
        )

    def _other_inputs(self, attempt: Attempt, crash: Crash, shapes: list[Shape]) -> Iterator[Guess]:
        guess = attempt.guess
        names = self._free(guess.inputs or ())
        suspects = [name for name in reversed(names) if name in crash.words]
        if attempt.stage is Stage.TRAIN_MODE and (shape := main_shape(guess)):
            # Eval mode has accepted the layout, so the batch is the likeliest misfit.
            batches = [size for size in distinct([*_numbers_in(crash.summary), 2, 4, 16]) if size > 1]
            yield from (guess.with_inputs(reshaped(guess.inputs, with_batch(shape[0], size))) for size in batches)
        if attempt.stage >= Stage.OUTPUT:
            yield from self._other_ranges(guess)
        if _MENTIONS_INTEGERS.search(crash.summary):
            yield from _interleaved(self._other_kinds(guess, name) for name in distinct([*suspects, *names]))
        if self.fixed:  # The inputs worked before an option changed, so their sizes are likely to be right.
            yield from self._other_main_shapes(guess, _other_layouts(main_shape(guess)))
        yield from self._other_main_shapes(guess, shapes[:_LIKELY_SHAPES])
        yield from self._other_values_together(guess)
        one_at_a_time = [self._other_values(guess, name, shapes) for name in distinct([*suspects, *reversed(names)])]
        sources = [self._resized_inputs(guess, crash, suspects), self._other_main_shapes(guess, shapes)]
        yield from _interleaved([*sources, *one_at_a_time])

    def _other_main_shapes(self, guess: Guess, shapes: list[Shape]) -> Iterator[Guess]:
        """Change the shapes of all inputs. One that a repair has made discrete, such as a target, first stays so."""
        for shape in shapes:
            likeliest = input_values.inputs_at(self.interface, guess, shape, self.sizes)
            inputs = {name: likeliest[name] for name in self._free(likeliest)}
            kept_discrete = {
                name: next(filter(_is_discrete, self._values(name, shape)), value)
                for name, value in inputs.items()
                if _is_discrete((guess.inputs or {}).get(name)) and not _is_discrete(value)
            }
            if kept_discrete:
                yield guess.with_inputs(inputs | kept_discrete)
            yield guess.with_inputs(inputs)

    def _other_ranges(self, guess: Guess) -> Iterator[Guess]:
        """Move all inputs into the domain of a logarithm or a root at once."""
        for position in (1, 2):
            values = {name: self._values(name, main_shape(guess)) for name in self._free(guess.inputs or ())}
            yield guess.with_inputs({name: each[position] for name, each in values.items() if each[position:]})

    def _other_values_together(self, guess: Guess) -> Iterator[Guess]:
        """Change arguments together whose names end alike, such as `img_ids` and `txt_ids`. They must often agree."""
        by_ending: dict[str, list[str]] = {}
        for name in self._free(guess.inputs or ()):
            by_ending.setdefault(name.rpartition("_")[2].rstrip("0123456789"), []).append(name)
        for names in by_ending.values():
            if len(names) > 1:
                for values in zip(*(self._values(name, main_shape(guess)) for name in names), strict=False):
                    yield guess.with_inputs(dict(zip(names, values, strict=True)))

    def _other_kinds(self, guess: Guess, name: str) -> Iterator[Guess]:
        """Give one argument integers or a mask in place of floating-point values."""
        discrete = filter(_is_discrete, self._values(name, main_shape(guess)))
        return (guess.with_inputs({name: value}) for value in discrete)

    def _other_values(self, guess: Guess, name: str, shapes: list[Shape]) -> Iterator[Guess]:
        """Change one argument: its kind of value first, and then its shape."""
        assert guess.inputs is not None
        shape = main_shape(guess)
        values = self._values(name, shape)
        if len(guess.inputs) > 1 and shape:
            with_same_batch = [(shape[0], *other[1:]) for other in shapes[:_SHAPES_FOR_OTHER_INPUTS]]
            widths = [value for value in guess.init.values() if type(value) is int and 1 < value <= _LARGEST_SIZE]
            rows = [(shape[0], width) for width in distinct([self.sizes.width, *widths])[:_MOST_NUMBERS]]
            smaller = [*rows, shape[:1], (*shape[:2], *(size // 2 or 1 for size in shape[2:]))]
            larger = [(*shape[:2], *(size * 2 for size in shape[2:])), shape[1:] or shape]
            values += [self._values(name, other)[0] for other in distinct([*smaller, *larger, *with_same_batch])]
        return (guess.with_inputs({name: value}) for value in values)

    def _resized_inputs(self, guess: Guess, crash: Crash, suspects: list[str]) -> Iterator[Guess]:
        """Use the numbers of the message, which often gives the size that was expected beside the one that came."""
        inputs = guess.inputs or {}
        numbers = _numbers_in(crash.summary)
        present = distinct(size for spec in specs_in(inputs) for size in spec.shape[1:] or spec.shape)
        olds = [size for size in present if size in numbers] or [size for size in present if size == self.sizes.width]
        for old, new in itertools.product(olds, reversed(numbers)):
            # A size of 1 makes most mismatches go away by broadcasting, and leaves a sample that checks little.
            if old == new or (new == 1 and crash.cause is not Cause.REJECTED):
                continue
            yield guess.with_inputs(resized(inputs, old, new))
            for name in distinct([*suspects, *inputs]) if len(inputs) > 1 else ():
                yield guess.with_inputs({name: resized(inputs[name], old, new)})

    # Options

    def _other_options(self, guess: Guess, crash: Crash) -> Iterator[Guess]:
        options = self.interface.options(guess.init)
        if self.interface.takes_other_options:
            options |= {name: untyped(name, None) for name in crash.inner_options if name not in options}
        free = [name for name in self._free(options) if not option_values.is_left_alone(options[name])]
        named = [name for name in free if options[name].name in crash.words or name in crash.inner_options]
        unset = [name for name in free if guess.init.get(name, options[name].default) is None]
        if not _MENTIONS_NONE.search(crash.summary):
            unset = [name for name in unset if option_values.SIZE_NAME.search(name)]
        in_message = [name for name in named if re.search(rf"\b{options[name].name}\b", crash.summary)]
        guessed = [name for name in free if name in guess.init]

        def changes_of(names: list[str]) -> Iterator[Guess]:
            return _interleaved(self._other_settings(guess, name, options[name], crash) for name in names)

        yield from changes_of(distinct([*in_message, *(name for name in named if name in unset or name in guessed)]))
        yield from self._other_lengths(guess, options)
        yield from self._other_configs(guess)
        yield from changes_of(distinct([*guessed, *unset]))
        if self.flips_flags:
            flags = [name for name in free if option_values.is_flag(options[name])]
            yield from changes_of(distinct([*named, *flags]))

    def _other_settings(self, guess: Guess, name: str, parameter: Parameter, crash: Crash) -> Iterator[Guess]:
        current = guess.init.get(name, parameter.default)
        equal_widths = attrs.evolve(self.sizes, output_width=self.sizes.width)
        values = option_values.values_for(self.interface, parameter, equal_widths)
        if isinstance(current, str) or parameter.name in crash.words:
            words = quoted_words(crash.summary) + re.findall(r"[\[{(, ](\w+)(?=[,\]})])", crash.summary)
            values += [word for word in words if not word.isdigit()] if isinstance(current, str) else []
            values += quoted_words(crash.summary) if is_required(parameter) else []
        if type(current) is int:
            values += _numbers_in(crash.summary) if parameter.name in crash.words else []
            values += [current * 2, *self.interface.hints.compared_values(parameter.name)]
        if _WANTS_SEQUENCE.search(crash.summary) and not isinstance(current, (list, tuple)):
            values = [[values[0], values[0]], ["a", "b"], *values]
        if "'int' object has no attribute" in crash.summary and is_required(parameter):
            values += option_values.plain_layers(self.sizes.width)
        if "not callable" in crash.summary:
            values = [torch.sigmoid, nn.Identity, *values]
        if is_required(parameter) and not option_values.annotation_text(parameter):
            values += [[current, current], None]
        if not is_required(parameter) and name in guess.init:
            values.insert(1, Parameter.empty)
        return (guess.with_init({name: value}) for value in distinct(values))

    def _other_lengths(self, guess: Guess, options: dict[str, Parameter]) -> Iterator[Guess]:
        """Change the lengths of the guessed sequences together, since they count the same stages or axes."""
        guessed = [name for name in self._free(options) if name in guess.init and is_required(options[name])]
        sequences = [name for name in guessed if isinstance(guess.init[name], (tuple, list)) and guess.init[name]]
        spatial = [name for name in sequences if option_values.SPATIAL_NAME.search(name)]
        by_stage = [name for name in sequences if name not in spatial]
        for names, length in [(by_stage, 4), (by_stage, 3), (spatial, 3), (by_stage, 5), (by_stage, 1), (spatial, 2)]:
            yield guess.with_init({name: _with_length(guess.init[name], length) for name in names})

    def _other_configs(self, guess: Guess) -> Iterator[Guess]:
        for name, parameter in self.interface.options({}).items():
            if not isinstance(guess.init.get(name), Config) or any(key.startswith(f"{name}.") for key in self.fixed):
                continue
            without_fields = {key: Parameter.empty for key in guess.init if key.startswith(f"{name}.")}
            for kind in self.interface.config_classes(parameter):
                yield guess.with_init(
                    without_fields | option_values.config_options(self.interface, name, kind, self.sizes)
                )
