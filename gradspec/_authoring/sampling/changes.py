"""The single changes that are tried on a working sample: other options, other arguments and other shapes."""

from __future__ import annotations

import enum
import re
from collections.abc import Callable, Iterable, Iterator
from inspect import Parameter
from typing import Any

import attrs
from torch import nn

from gradspec._authoring.sampling import input_values, option_values
from gradspec._authoring.sampling.hints import attributes_read_by, distinct
from gradspec._authoring.sampling.input_values import Shape, main_shape, reshaped, resized, specs_in, with_batch
from gradspec._authoring.sampling.interface import Guess, Interface, is_required
from gradspec._authoring.sampling.option_values import COLUMNS, ROWS, TOKENS, Sizes, annotation_text, is_flag
from gradspec._core import trees

_DROP_RATE = 0.25
_LONGEST_VALUE = 24
_STEP_NAME = re.compile(r"stride|dilation")
_MASK_NAME = re.compile(r"mask")


class Validity(enum.IntEnum):
    """How sure it is that the library means to accept a change. It decides which crashes are findings.

    On nine packages, an accidental exception was a real bug for 6 of 9 flags and choices, for none of 33 changed
    integers, and for 1 of 10 values in place of None.
    """

    #: Our own invention, such as a word from a docstring or a layer. No crash is a finding.
    GUESSED = enum.auto()
    #: A number or a shape. Only a mistake such as a NameError is a finding.
    PLAUSIBLE = enum.auto()
    #: A flag, or a choice that the class itself lists. Any accidental crash is a finding.
    STATED = enum.auto()


class Aspect(enum.Enum):
    """What a change is about, where that needs a rule of its own."""

    OTHER = enum.auto()
    OUTPUT_WIDTH = enum.auto()
    MASK = enum.auto()
    SHAPE = enum.auto()
    BATCH_SIZE = enum.auto()
    LIST_LENGTH = enum.auto()


@attrs.frozen(eq=False)
class Change:
    """New values for some options and arguments. `labels` name them for a person, as in `bias=False`."""

    labels: tuple[str, ...]
    init: dict[str, Any] = attrs.Factory(dict)
    inputs: dict[str, Any] = attrs.Factory(dict)
    validity: Validity = Validity.PLAUSIBLE
    aspect: Aspect = Aspect.OTHER

    @property
    def name(self) -> str:
        return ", ".join(self.labels)

    @property
    def alters_shapes(self) -> bool:
        return self.aspect in (Aspect.SHAPE, Aspect.BATCH_SIZE, Aspect.LIST_LENGTH)

    def applied_to(self, guess: Guess) -> Guess:
        changed = guess.with_init(self.init)
        return changed.with_inputs(self.inputs) if self.inputs else changed

    def overlaps(self, other: Change) -> bool:
        return bool(self.init.keys() & other.init.keys() or self.inputs.keys() & other.inputs.keys())

    def __add__(self, other: Change) -> Change:
        validity = min(self.validity, other.validity)
        return Change(self.labels + other.labels, self.init | other.init, self.inputs | other.inputs, validity)

    def leading_to(self, guess: Guess, base: Guess) -> Change:
        """Return this change, widened by whatever else sets the guess apart from the base."""
        inputs = _differences(guess.inputs or {}, base.inputs or {})
        return attrs.evolve(self, init=_differences(guess.init, base.init), inputs=inputs)


def _differences(new: dict[str, Any], old: dict[str, Any]) -> dict[str, Any]:
    changed = {name: value for name, value in new.items() if name not in old or repr(value) != repr(old[name])}
    return changed | {name: Parameter.empty for name in old if name not in new}


def _label(name: str, value: Any) -> str:
    """Return a short text for a setting. It holds no colon, which would end the sample's name in a case's id."""
    name = name.rpartition(".")[2]
    if isinstance(value, enum.Enum):
        return f"{name}={value.name}"
    if isinstance(value, (type, nn.Module)):
        return f"{name}={getattr(value, '__name__', type(value).__name__)}"
    is_plain = all(isinstance(leaf.value, (str, int, float, type(None))) for leaf in trees.leaves(value))
    text = repr(value)
    return f"{name}={text}" if is_plain and len(text) <= _LONGEST_VALUE and ":" not in text else f"with {name}"


#: A value, and how sure it is. Of the settings in one list, the first that works is enough.
Setting = tuple[Any, Validity]


def _numbers_near(interface: Interface, parameter: Parameter, current: int | float) -> Iterator[Setting]:
    name = parameter.name
    is_fraction = isinstance(current, float) or "float" in annotation_text(parameter)
    if not is_fraction:
        yield from ((value, Validity.STATED) for value in interface.hints.documented_range(name))
    if option_values.DROP_RATE_NAME.search(name) and current == 0:
        yield _DROP_RATE, Validity.PLAUSIBLE
        return
    if is_fraction and current == 0:
        yield 0.5, Validity.PLAUSIBLE
    elif current == 0 or (
        current == 1 and not is_fraction and (_STEP_NAME.search(name) or option_values.COUNT_NAME.search(name))
    ):
        yield 2, Validity.PLAUSIBLE
    for value in interface.hints.compared_values(name):
        if type(value) in (int, float):
            yield value, Validity.PLAUSIBLE
    if name == "p" and 0 < current < 1:  # The probability with which an augmentation is applied at all.
        yield 1.0, Validity.GUESSED


def _settings_of(interface: Interface, parameter: Parameter, current: Any, sizes: Sizes) -> list[list[Setting]]:
    """Return other values for a flag, a choice or a number, and None if the parameter takes it."""
    if is_flag(parameter):
        return [[(value, Validity.STATED)] for value in (True, False)]
    settings = [(choice, Validity.STATED) for choice in option_values.stated_choices(interface, parameter)]
    if isinstance(current, str) or (current is None and "str" in annotation_text(parameter)):
        settings += [(word, Validity.GUESSED) for word in interface.hints.mentioned_words(parameter.name)]
    if type(current) in (int, float):
        settings += _numbers_near(interface, parameter, current)
    takes_none = re.search(r"optional|none", annotation_text(parameter))
    if takes_none or None in interface.hints.compared_values(parameter.name):
        settings.append((None, Validity.PLAUSIBLE))
    surest = {repr(value): (value, validity) for value, validity in reversed(settings)}
    return [[setting] for setting in reversed(surest.values())]


def _validity_of_guess(value: Any) -> Validity:
    return Validity.PLAUSIBLE if type(value) in (int, float) else Validity.GUESSED


def _is_same(value: Any, current: Any) -> bool:
    if isinstance(value, enum.Enum) != isinstance(current, enum.Enum):
        return bool(getattr(value, "value", value) == getattr(current, "value", current))
    are_numbers = type(value) in (int, float) and type(current) in (int, float)
    return value == current if are_numbers else repr(value) == repr(current)


def _is_large_default(parameter: Parameter) -> bool:
    """Return whether the default is a size that the search has replaced to keep the sample small."""
    is_small = parameter.default is None or (type(parameter.default) is int and parameter.default <= 3)
    return bool(option_values.SIZE_NAME.search(parameter.name)) and not is_small


def _option_changes(interface: Interface, base: Guess, sizes: Sizes, layers: Iterable[type]) -> Iterator[list[Change]]:
    # A config serves a whole model, so only the fields that these layers read are options of this module.
    fields_read = frozenset().union(*map(attributes_read_by, layers))
    for name, parameter in interface.options(base.init).items():
        if option_values.is_left_alone(parameter) or ("." in name and parameter.name not in fields_read):
            continue
        current = base.init.get(name, parameter.default)
        if current is None and option_values.OUTPUT_WIDTH_NAME.search(parameter.name):
            # Twice the input's width stays divisible by whatever divides that.
            width = 2 * sizes.width
            yield [Change((_label(name, width),), {name: width}, validity=Validity.STATED, aspect=Aspect.OUTPUT_WIDTH)]
            continue
        groups = _settings_of(interface, parameter, current, sizes)
        if current is None and not is_flag(parameter) and not interface.config_classes(parameter):
            values = option_values.values_for(interface, parameter, sizes)[:3]
            groups.append([(value, _validity_of_guess(value)) for value in values])
        elif name in base.init and not is_required(parameter) and not _is_large_default(parameter):
            groups.append([(parameter.default, Validity.PLAUSIBLE)])
        for group in groups:
            others = [(value, validity) for value, validity in group if not _is_same(value, current)]
            yield [Change((_label(name, value),), {name: value}, validity=validity) for value, validity in others]


def _argument_changes(interface: Interface, base: Guess, sizes: Sizes) -> Iterator[list[Change]]:
    given = base.inputs or {}
    shape = main_shape(base) or (option_values.BATCH,)
    for name, parameter in interface.arguments.items():
        current = given.get(name, parameter.default)
        if option_values.is_left_alone(parameter) or (specs_in(current) and is_required(parameter)):
            continue
        groups = _settings_of(interface, parameter, current, sizes)
        if current is None and not is_flag(parameter):
            values = input_values.values_for(interface, parameter, shape, sizes)
            groups.append([(value, Validity.GUESSED) for value in values])
        aspect = Aspect.MASK if _MASK_NAME.search(name) else Aspect.OTHER
        for group in groups:
            others = [(value, validity) for value, validity in group if not _is_same(value, current)]
            yield [Change((_label(name, value),), {}, {name: value}, validity, aspect) for value, validity in others]


def _shape_change(label: str, base: Guess, inputs: Any, aspect: Aspect = Aspect.SHAPE) -> Change:
    return Change((label,), {}, _differences(inputs, base.inputs or {}), Validity.GUESSED, aspect)


def _rank_changes(base: Guess) -> Iterator[list[Change]]:
    """Take an axis away from, or add one to, each input that has the shape of the main one."""
    shape = main_shape(base)

    def with_shapes(new_shapes: list[Shape]) -> list[Change]:
        return [
            _shape_change(f"{len(new)}-D input", base, reshaped(base.inputs, _replacing(shape, new)))
            for new in distinct(new_shapes)
        ]

    if len(shape) > 2:
        yield with_shapes([(shape[0], *shape[2:]), (*shape[:2], *shape[3:]), (shape[0], TOKENS, shape[1])])
    if len(shape) > 3:
        yield with_shapes([shape[:2], (shape[0], shape[-1])])
    if len(shape) in (2, 3):  # Layers that take sequences often take images too.
        yield with_shapes([(shape[0], shape[-1], ROWS, COLUMNS)])
    if 1 < len(shape) < 5:
        yield with_shapes([(shape[0], 2, *shape[1:]), (*shape[:2], 2, *shape[2:]), (*shape, 2)])


def _replacing(old: Shape, new: Shape) -> Callable[[Shape], Shape]:
    return lambda shape: new if shape == old else shape


def _size_changes(base: Guess) -> Iterator[list[Change]]:
    shape = main_shape(base)
    if len(shape) < 2:
        return
    # Twice the batch stays even if it was, as losses on pairs of views need.
    for batch in (2 * shape[0], 1):
        on_first_axis = reshaped(base.inputs, with_batch(shape[0], batch))
        forms = [on_first_axis, resized(base.inputs, shape[0], batch)]
        yield [_shape_change(f"batch of {batch}", base, inputs, Aspect.BATCH_SIZE) for inputs in forms]
    if len(shape) > 3:
        larger = [(*shape[:2], *(size | 1 for size in shape[2:])), (shape[0], *(s | 1 for s in shape[1:-1]), shape[-1])]
        yield [_shape_change("odd sizes", base, reshaped(base.inputs, _replacing(shape, new))) for new in larger]
    if len(shape) > 3 and shape[-1] == shape[-2]:
        wider = (*shape[:-1], 2 * shape[-1])
        yield [_shape_change("non-square", base, reshaped(base.inputs, _replacing(shape, wider)))]


def _length_changes(base: Guess) -> Iterator[list[Change]]:
    """Change the lengths of all lists of tensors together."""
    lists = {name: value for name, value in (base.inputs or {}).items() if isinstance(value, list) and specs_in(value)}
    if lists:
        longer = {name: [*value, trees.map_leaves(_other_spec, value[-1])] for name, value in lists.items()}
        yield [Change(("longer lists",), {}, longer, Validity.GUESSED, Aspect.LIST_LENGTH)]
        shortest = {name: value[:1] for name, value in lists.items() if len(value) > 1}
        yield [Change(("lists of 1",), {}, shortest, Validity.GUESSED, Aspect.LIST_LENGTH)]


def _other_spec(leaf: Any) -> Any:
    return attrs.evolve(leaf) if specs_in(leaf) else leaf


def changes_for(interface: Interface, base: Guess, sizes: Sizes, layers: Iterable[type]) -> list[list[Change]]:
    """Return the changes to try. Each inner list holds alternatives, of which the first that works is enough.

    Flags and stated choices come first, since they find the most bugs and the time may run out. `layers` are the
    classes of the module and its submodules.
    """
    groups = list(_option_changes(interface, base, sizes, layers))
    if base.inputs is not None:
        groups += [*_argument_changes(interface, base, sizes), *_size_changes(base), *_rank_changes(base)]
        groups += _length_changes(base)
    groups = [[change for change in group if change.init or change.inputs] for group in groups]
    by_values: dict[str, list[Change]] = {}
    for group in filter(None, groups):
        by_values.setdefault(repr([(change.init, change.inputs) for change in group]), group)
    return sorted(by_values.values(), key=lambda group: group[0].validity is not Validity.STATED)
