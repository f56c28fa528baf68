"""Small values to try for a parameter, from its name and its annotation, the likeliest first."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import inspect
import re
import typing
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from gradspec._authoring.stand_ins import GIVEN_DATA
from gradspec._core.signatures import signature_of
from gradspec._spec.tensor_specs import rand, randint, randmask, randn

Shape = tuple[int, ...]
# No two of these are equal, so that an axis taken for another shows.
BATCH, TOKENS, ROWS, COLUMNS, CLASSES, WIDTH = 5, 7, 4, 6, 9, 8
_SIZE = r"dim|chan|chs?$|feat|size|width|hidden|embed|planes|^d_"
#: A number with such a name is made small even if it has a default.
SHRINKABLE = re.compile(rf"{_SIZE}|heads?$|groups$|depth|layers$|classes")
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def parameters_of(method: Any) -> dict[str, inspect.Parameter]:
    """The named ones after `self`, with annotations that were text evaluated where they can be."""
    signature = signature_of(method)
    with contextlib.suppress(Exception):
        signature = inspect.signature(method, eval_str=True)
    return {name: each for name, each in list(signature.parameters.items())[1:] if each.kind not in _VARIADIC}


def shapes(width: int) -> list[Shape]:
    plane = (ROWS, COLUMNS)
    usual = [(width, *plane), (TOKENS, width), (3, *plane), (*plane, width), (width,), (width, TOKENS)]
    rare = [(width, 2, *plane), (1, *plane), (3, 2, *plane), (), (ROWS * COLUMNS, width), (1, 2, *plane)]
    even_batch = [(width, *plane), (width, 12, 18), (3, 16, 24), (3, 32, 48), (width, 32, 48)]
    square = [(BATCH, width, COLUMNS, COLUMNS), (BATCH, 2, ROWS * COLUMNS, ROWS * COLUMNS)]
    return [*((BATCH, *row) for row in (*usual, *rare)), *((2, *row) for row in even_batch), *square]


def _by_name(name: str, width: int, out: int) -> list[Any]:
    rules: dict[str, list[Any]] = {
        r"^(is|use|has|with)_|bias$|affine$": [True, False],
        r"head_(dim|size|chan)|(dim|d|size)_(per_)?head|^d_[kv]+$": [width // 2, width],
        r"heads?$|groups$|cardinality|radix|experts": [2, 1],
        r"depth$|layers$|blocks$|stride|dilation|padding|^(dim|axis)es$|_idx$": [1, 2],
        r"(img|image|feat|input|grid|orig|sample)_(size|shape)|resolution": [(ROWS, COLUMNS), ROWS, 16],
        r"kernel|^k$|^ks": [3, 1, 2],
        r"window|^win_": [3, (ROWS, COLUMNS), 2],
        r"patch|block_size|output_size|factor$|ratio$|mult|reduction": [2, 1, 3],
        r"^height$": [ROWS],
        r"eps": [1e-5],
        r"^p$|prob|drop|rate$|alpha|beta|momentum|thresh": [0.25],
        r"sigma|std|scale|gamma|temp(erature)?$|max_val": [1.5, 0.5],
        r"classes|labels|vocab|num_embed|tokens": [CLASSES, width],
        r"act(ivation)?(_fn|_layer)?$": ["gelu", nn.GELU, nn.GELU()],
        r"^(backbone|base|model|module|fn|net|layer|block|encoder)$": _layers(width),
        r"out|hidden|inner|mid|(^|_)ff|feedforward": [out, width],
    }
    return next((values for pattern, values in rules.items() if re.search(pattern, name)), [width, 2, 1, COLUMNS])


def _layers(width: int) -> list[nn.Module]:
    return [nn.Conv2d(width, width, 1), nn.Conv2d(3, width, 1), nn.Linear(width, width)]


def _annotated(parameter: inspect.Parameter) -> str:
    return "" if parameter.annotation is parameter.empty else inspect.formatannotation(parameter.annotation).lower()


def _as_annotated(value: Any, annotation: str) -> Any:
    """A number in the form that the annotation asks for."""
    may_be_number = re.search(r"(^|\| |union\[|optional\[)(int|float)\b|\| (int|float)$", annotation)
    if type(value) in (int, float) and not may_be_number:
        if "tuple" in annotation:
            return (value,) * max(2, len(re.findall(r"int|float", annotation.partition("]")[0])))
        if re.search("list|sequence", annotation):
            return [value, value]
        if "tensor" in annotation:
            return rand(BATCH, low=0.25, high=0.75)
    return value


def arguments(parameter: inspect.Parameter, width: int, out: int) -> list[Any]:
    """For a constructor."""
    kind = parameter.annotation
    annotation = _annotated(parameter)
    if typing.get_origin(kind) is typing.Literal:
        return list(typing.get_args(kind))
    if annotation == "bool" or isinstance(parameter.default, bool):
        return [True, False]
    if isinstance(kind, enum.EnumMeta):
        return list(kind)
    if dataclasses.is_dataclass(kind) or hasattr(kind, "to_diff_dict"):
        with contextlib.suppress(Exception):
            return [kind(**first_arguments(parameters_of(kind.__init__), width, out, shrinks=True))]
    if kind is nn.Module:
        return _layers(width)
    values = _by_name(parameter.name, width, out)
    if re.search(r"\bstr\b", annotation) and "int" not in annotation and not isinstance(values[0], str):
        return [["a", "b"] if annotation.startswith(("list", "sequence")) else "a"]
    if "float" in annotation and "int" not in annotation and values[0] in (width, out):
        values = [0.5, 2.0]
    return [_as_annotated(value, annotation) for value in values]


def first_arguments(parameters: Mapping[str, inspect.Parameter], width: int, out: int, shrinks: bool) -> dict[str, Any]:
    """Those that are required, and with `shrinks` those whose default is large."""
    found = {}
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty:
            found[name] = arguments(parameter, width, out)[0]
        elif shrinks and type(parameter.default) is int and SHRINKABLE.search(name):
            value = arguments(parameter, width, out)[0]
            if parameter.default > max(3, value if type(value) is int else width):
                found[name] = value
    return found


def _tensors(name: str, shape: Shape, width: int) -> list[Any]:
    wanted = not GIVEN_DATA.search(name)
    signed = randn(*shape, requires_grad=wanted)
    unit = rand(*shape, low=0.1, high=0.9, requires_grad=wanted)
    without_channels = (shape[0], *shape[2:])
    labels = [randint(*each, high=2 if each == shape else 3) for each in (without_channels, shape[:-1], shape)]
    boxes = torch.tensor([[0, 0.3, 0.6, 3.4, 2.7], [0, 1.2, 0.4, 4.6, 2.3]])
    rules: dict[str, list[Any]] = {
        "mask": [randmask(*each) for each in (shape[:2], shape, (shape[0], 1, *shape[2:]))],
        r"target|label|^gt$|true": [*labels[:2], unit, labels[2], randint(shape[0], 1, *shape[2:], high=2)],
        r"(^|_)ids?$|idx|ind(ex|ices)|^tokens?$|positions": [
            randint(BATCH, TOKENS, high=4),
            randint(BATCH, high=4),
            signed,
        ],
        r"time_?steps?$": [rand(BATCH, low=0.1, high=0.9, requires_grad=False), signed],
        r"^rois?$|boxes$": [boxes, signed],
        r"emb$|^cond|^t$": [randn(shape[0], width), signed],
        r"im(g|age)\d?$|rgb|prob|var$|sigma|std|depth|weights$": [unit, signed],
    }
    usual = [signed, unit, rand(*shape, low=1.5, high=3.0), randint(*shape[:2], high=4), labels[0]]
    return next((specs for pattern, specs in rules.items() if re.search(pattern, name)), usual)


def inputs(parameter: inspect.Parameter, shape: Shape, width: int) -> list[Any]:
    """For forward, whose main input has this shape."""
    annotation = _annotated(parameter)
    if re.search(r"\b(int|float|bool|str)\b", annotation) and "tensor" not in annotation:
        return arguments(parameter, width, width)
    specs = _tensors(parameter.name, shape, width)
    pairs = [list(pair) for pair in zip(specs, _tensors(parameter.name, shape, width), strict=True)]
    if annotation.startswith(("list", "sequence", "tuple")):
        return [*map(tuple if annotation.startswith("tuple") else list, pairs), [specs[0]]]
    if annotation.startswith(("dict", "mapping")):
        return [dict(zip("ab", pair, strict=True)) for pair in pairs]
    return specs if annotation else [*specs, pairs[0], None]
