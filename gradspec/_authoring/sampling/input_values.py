"""Shapes and tensors to try for the arguments of forward."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from inspect import Parameter
from typing import Any

import attrs
import torch
from torch import nn

from gradspec._authoring.sampling import option_values
from gradspec._authoring.sampling.hints import attributes_read_by, distinct
from gradspec._authoring.sampling.interface import EXTRA, Guess, Interface, is_required, untyped
from gradspec._authoring.sampling.option_values import BATCH, COLUMNS, ROWS, TOKENS, Sizes, annotation_text
from gradspec._authoring.stand_ins import GIVEN_DATA
from gradspec._core import trees
from gradspec._spec.tensor_specs import TensorSpec, rand, randint, randmask, randn

Shape = tuple[int, ...]
_RANK_OF_LAYER = {"1d": 3, "2d": 4, "3d": 5}
# Networks that halve their input several times need these.
_LARGER_PLANES = ((12, 18), (16, 24), (32, 32), (64, 64))
_EDGES = 11
_GRAPH_ARGUMENT = r"edge_index|batch|ptr|type_vec|node_type"


@attrs.frozen
class FirstLayer:
    """What the first layer with weights says about the input of a module that has been built."""

    width: int | None = None
    rank: int | None = None
    is_embedding: bool = False

    @classmethod
    def of(cls, module: nn.Module) -> FirstLayer:
        for layer in module.modules():
            if isinstance(layer, nn.Embedding):
                return cls(layer.embedding_dim, is_embedding=True)
            if isinstance(layer, nn.Linear):
                return cls(layer.in_features or None, rank=3)
            if isinstance(layer, nn.modules.conv._ConvNd):
                return cls(layer.in_channels or None, rank=len(layer.kernel_size) + 2)
        return cls()


def specs_in(value: Any) -> list[TensorSpec]:
    return [leaf.value for leaf in trees.leaves(value) if isinstance(leaf.value, TensorSpec)]


def main_shape(guess: Guess) -> Shape:
    """Return the shape of the first tensor among the inputs."""
    leaves = [leaf.value for leaf in trees.leaves(guess.inputs)]
    return next((tuple(leaf.shape) for leaf in leaves if isinstance(leaf, (TensorSpec, torch.Tensor))), ())


def reshaped(value: Any, change: Callable[[Shape], Shape]) -> Any:
    """Give each spec in a value another shape. A spec that is used twice stays one."""
    made: dict[int, TensorSpec] = {}

    def changed(leaf: Any) -> Any:
        if not isinstance(leaf, TensorSpec) or change(leaf.shape) == leaf.shape:
            return leaf
        return made.setdefault(id(leaf), attrs.evolve(leaf, shape=change(leaf.shape)))

    return trees.map_leaves(changed, value)


def resized(value: Any, old: int, new: int) -> Any:
    """Replace one size by another on every axis of the specs in a value."""
    return reshaped(value, lambda shape: tuple(new if size == old else size for size in shape))


def with_batch(old: int, new: int) -> Callable[[Shape], Shape]:
    """Return a change for `reshaped` that replaces the size of the first axis."""
    return lambda shape: (new, *shape[1:]) if shape[:1] == (old,) else shape


def _set_values(interface: Interface, guess: Guess, pattern: re.Pattern[str]) -> Iterator[Any]:
    """Yield the values, given or default, of the options whose names match."""
    for name, parameter in interface.options(guess.init).items():
        if pattern.search(parameter.name):
            yield guess.init.get(name, parameter.default)


def _stated_planes(interface: Interface, guess: Guess) -> Iterator[Shape]:
    for size in _set_values(interface, guess, option_values.IMAGE_SIZE_NAME):
        if type(size) is int and size > 0:
            yield size, size
        elif isinstance(size, (tuple, list)) and len(size) > 1 and all(type(side) is int for side in size):
            yield tuple(size)


def _ranks(interface: Interface, layer: FirstLayer) -> list[int]:
    """Return the numbers of axes to try for the main input, the likeliest first."""
    named = re.search(r"[123]d", interface.kind.__name__.lower())
    stated = interface.hints.stated_rank(next(iter(interface.arguments), ""))
    hinted = [stated, _RANK_OF_LAYER[named[0]] if named else None, layer.rank, 3 if layer.is_embedding else None]
    # A graph's nodes, like the factors of a matrix product, are rows of features.
    is_graph = any(re.fullmatch(_GRAPH_ARGUMENT, name) for name in interface.arguments)
    if is_graph or (layer.rank is None and attributes_read_by(interface.kind) & {"mm", "t", "T"}):
        hinted.insert(0 if is_graph else 2, 2)
    return distinct([*filter(None, hinted), 4, 3, 2, 5, 1])


def _shapes_of_rank(rank: int, width: int, plane: Shape) -> list[Shape]:
    """Return the usual layouts with this many axes: channels first and last, and images as sequences."""
    batch = BATCH if plane[-1] <= COLUMNS else 2
    height, breadth = plane[-2:]
    volume = plane if len(plane) == 3 else (height if height == breadth else 2, height, breadth)
    area = height * breadth
    tokens = TOKENS if plane == (ROWS, COLUMNS) else area
    rows: dict[int, list[Shape]] = {
        1: [()],
        2: [(width,)],
        3: [(tokens, width), (width, tokens), (area, width), (area + 1, width)],
        4: [(width, height, breadth), (height, breadth, width)],
        5: [(width, *volume), (*volume, width), (volume[0], width, *volume[1:])],
    }
    return [(batch, *row) for row in rows.get(rank, ())]


def main_shapes(interface: Interface, guess: Guess, sizes: Sizes, layer: FirstLayer) -> list[Shape]:
    """Return the shapes to try for the main input, the likeliest first."""
    stated = [value for value in _set_values(interface, guess, option_values.INPUT_WIDTH_NAME) if type(value) is int]
    # A first layer with one channel more often works on a pooled input than on the input itself.
    first_width = None if layer.width == 1 else layer.width
    widths = distinct(width for width in [*stated, first_width, sizes.width, 3, 1, 2] if width and width > 0)
    planes = distinct([*_stated_planes(interface, guess), (ROWS, COLUMNS), *_LARGER_PLANES, (COLUMNS, COLUMNS)])
    ranks = _ranks(interface, layer)
    choices = [(rank, width, plane) for rank in ranks for width in widths for plane in planes]

    def unlikeliness(choice: tuple[int, int, Shape]) -> float:
        rank, width, plane = choice
        # Changing one thing is likelier to help than changing two, so each change has a price of its own.
        places = (0.3 * ranks.index(rank), 1.5 * widths.index(width), 1.5 * planes.index(plane))
        return sum(place + 2 for place in places if place)

    likely = sorted(choices, key=unlikeliness)
    shapes = distinct(shape for choice in likely for shape in _shapes_of_rank(*choice))
    scores = (BATCH, 2, ROWS * COLUMNS, ROWS * COLUMNS)  # Attention scores, to which a bias is added.
    return [*shapes[:24], scores, *shapes[24:64]]


def _masks(shape: Shape) -> list[TensorSpec]:
    batch, length = shape[0], shape[min(1, len(shape) - 1)]
    by_position = [shape[:2], (batch, 1, *shape[2:]), shape, shape[:-1], (batch, *shape[2:])]
    by_pair = [(batch, 1, length, length), (length, length), (batch, length, length)]
    if len(shape) > 3:
        by_position = [*by_position[1:], by_position[0]]
    weights = [rand(*each, low=0.1, high=0.9, requires_grad=False) for each in (*by_pair[:2], *by_position[:3])]
    return [*(randmask(*each) for each in distinct([*by_position, *by_pair]) if each), *weights]


def _tensors(name: str, shape: Shape, width: int) -> list[Any]:
    """Return tensors for an argument, given the shape of the main input."""
    batch = shape[0]
    has_gradient = not GIVEN_DATA.search(name)
    signed = randn(*shape, requires_grad=has_gradient)
    unit = rand(*shape, low=0.1, high=0.9, requires_grad=has_gradient)
    without_channels = (batch, *shape[2:])
    labels = [randint(*without_channels, high=3), randint(*(shape[:-1] or shape), high=3), randint(*shape, high=2)]
    tokens = shape[:2] if len(shape) in (2, 3) and shape[1] != width else (batch, TOKENS)
    rules: dict[str, Callable[[], list[Any]]] = {
        r"mask": lambda: _masks(shape),
        r"edge_index": lambda: [randint(2, _EDGES, high=batch)],
        r"edge_(attr|feat)": lambda: [randn(_EDGES, width)],
        r"edge_weight": lambda: [rand(_EDGES, low=0.1, high=0.9)],
        r"edge_type": lambda: [randint(_EDGES, high=2)],
        r"^(batch|index)(_[a-z])?$|type_vec|node_type": lambda: [randint(batch, high=2), signed],
        r"lengths?$|_lens$": lambda: [randint(batch, low=2, high=4)],
        r"target|label|^gt$|true": lambda: [
            unit,
            *labels,
            randint(batch, 1, *shape[2:], high=2),
            randint(batch, high=3),
        ],
        r"(^|_)ids?$|idx|ind(ex|ices)|^tokens?$|positions": lambda: [
            randint(*tokens, high=4),
            randint(batch, high=4),
            randint(tokens[1], 3, high=4),
            signed,
        ],
        r"time_?steps?$": lambda: [rand(batch, low=0.1, high=0.9, requires_grad=False), randint(batch, high=4), signed],
        r"^rois?$|boxes$": lambda: [torch.tensor([[0, 0.3, 0.6, 3.4, 2.7], [0, 1.2, 0.4, 4.6, 2.3]]), signed],
        r"encoder_hidden|^context|^memory$": lambda: [
            signed if len(shape) == 3 else randn(batch, TOKENS, width),
            signed,
        ],
        r"emb$|^cond|^t$|^pooled": lambda: [randn(batch, width), signed, randn(batch)],
        r"rope|rotary|freqs|position_emb|^(cos|sin)$": lambda: [
            randn(*tokens, width // 2),
            randn(tokens[1], width // 2),
        ],
        r"im(g|age)\d?$|rgb|prob|var$|sigma|std|depth|weights?$": lambda: [
            unit,
            signed,
            rand(batch, low=0.1, high=0.9),
        ],
    }
    for pattern, make in rules.items():
        if re.search(pattern, name):
            return make()
    return [signed, unit, rand(*shape, low=1.5, high=3.0), randint(*tokens, high=4), labels[0]]


def _sizes_for(parameter: Parameter, shape: Shape) -> list[Any]:
    """Return values for an argument that repeats the size of the input, such as `H`, `W` or `size`."""
    name = parameter.name.lower()
    plane = shape[-2:] if len(shape) > 3 else (ROWS, COLUMNS)
    if name in ("h", "height"):
        return [plane[0]]
    if name in ("w", "width"):
        return [plane[1]]
    if name in ("batch_size", "bs", "b", "bsz"):
        return [shape[0]]
    if re.search(r"(^|_)(size|shape|hw|resolution)$", name):
        return [plane, list(plane), plane[0]]
    if re.search(r"len(gth)?$|^n$|^num_", name):
        return [TOKENS, shape[0], 2]
    return []


def _is_object(annotation: str) -> bool:
    """Return whether an annotation names only classes that we cannot make, such as a cache or a generator."""
    return bool(annotation) and not re.search(
        r"tensor|any|list|tuple|sequence|dict|mapping|array|adj|index|\bt\b", annotation
    )


def values_for(interface: Interface, parameter: Parameter, shape: Shape, sizes: Sizes) -> list[Any]:
    """Return the values to try for an argument of forward, given the shape of the main input."""
    annotation = annotation_text(parameter)
    if option_values.is_flag(parameter):
        return [True, False]
    if option_values.takes_function(parameter):
        return option_values.values_for(interface, parameter, sizes)
    numbers = _sizes_for(parameter, shape)
    is_plain = re.search(r"\b(int|float|str|literal|size)\b", annotation) and "tensor" not in annotation
    if is_plain or option_values.stated_choices(interface, parameter):
        is_single = annotation in ("int", "optional[int]", "int | none")
        numbers = [value for value in numbers if isinstance(value, int) == is_single] or numbers
        return [*numbers, *option_values.values_for(interface, parameter, sizes)]
    if _is_object(annotation):
        return [None]
    tensors = _tensors(parameter.name, shape, sizes.width)
    pairs = [list(pair) for pair in zip(tensors, _tensors(parameter.name, shape, sizes.width), strict=True)]
    container = re.match(r"(?:optional\[)?(list|sequence|iterable|tuple|dict|mapping)", annotation)
    if container and container[1] in ("dict", "mapping"):
        return [dict(zip("ab", pair, strict=True)) for pair in pairs]
    if container:
        return [*map(tuple if container[1] == "tuple" else list, pairs), [tensors[0]]]
    return [*tensors, pairs[0]] if annotation else [*numbers, *tensors, pairs[0], None]


def parameter_named(interface: Interface, name: str) -> Parameter:
    """Return a parameter of forward. An item of `*args` or `**kwargs` is known only by its name."""
    return interface.arguments.get(name) or untyped("x" if name.startswith(EXTRA) or not name.isidentifier() else name)


def inputs_at(interface: Interface, guess: Guess, shape: Shape, sizes: Sizes) -> dict[str, Any]:
    """Return the likeliest value for each argument that the guess gives or, if it gives none, that forward needs."""
    required = [name for name, parameter in interface.arguments.items() if is_required(parameter)]
    names = guess.inputs or required or list(interface.arguments)[:1]
    return {name: values_for(interface, parameter_named(interface, name), shape, sizes)[0] for name in names}
