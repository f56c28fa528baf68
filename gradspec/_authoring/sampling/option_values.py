"""Small values to try for a constructor's parameter, from its name, its annotation and the class's source."""

from __future__ import annotations

import contextlib
import inspect
import re
from inspect import Parameter
from typing import Any

import attrs
import torch
from torch import nn

from gradspec._authoring.construction import weight_count
from gradspec._authoring.packages import is_callable_module
from gradspec._authoring.sampling.hints import annotated_choices, distinct
from gradspec._authoring.sampling.interface import Config, Guess, Interface, is_required
from gradspec._core.calls import invoke
from gradspec._modules.constructors import constructor_parameters
from gradspec._spec.tensor_specs import rand

# No two of these are equal, so that an axis that is taken for another shows.
BATCH, TOKENS, ROWS, COLUMNS, CLASSES, WIDTH = 5, 7, 4, 6, 9, 8

_SIZE = r"dim|chan|chs?$|feat|size|width|height|hidden|embe?d|planes|filters|units|^d_|_d$"
#: A number with such a name is made small even if it has a default.
SIZE_NAME = re.compile(rf"{_SIZE}|heads?$|groups$|depths?$|layers?$|blocks$|classes|experts$|resolution|_len(gth)?$")
IMAGE_SIZE_NAME = re.compile(
    r"(img|image|feat|feature_map|fmap|input|grid|orig|sample|spatial)_(size|shape)|resolution"
)
INPUT_WIDTH_NAME = re.compile(r"^(n|num_)?in(p|put)?_?(ch|feat|dim|planes|size$)|(dim|chs?|channels)_in$")
OUTPUT_WIDTH_NAME = re.compile(r"^(num_)?out(put)?_?(ch|feat|dim|planes)|(dim|chs?|channels)_out$")
#: A sequence with such a name has one item for each spatial axis. Others have one for each stage of a network.
SPATIAL_NAME = re.compile(r"(window|patch|kernel|img|image|feat|input|grid|spatial|output)_(size|shape)$|resolution")
COUNT_NAME = re.compile(r"(groups|heads?|depths?|layers?|blocks|codebooks|quantizers|experts|radix)$")
DROP_RATE_NAME = re.compile(r"drop|^p$")
#: Such an option makes the constructor download weights.
DOWNLOAD_NAME = re.compile(r"pre_?train|download|load_weights|^weights$|(encoder|backbone)_weights")
# These options concern the process, files or other machines, or they only print.
_ENVIRONMENT_NAME = re.compile(
    r"verbose|debug|compile|jit|script|cuda|gpu|distributed|(^|_)(sync|dir|file)|ddp|progress"
)
_PATH_NAME = re.compile(r"(?<!drop_)path$")
_SPATIAL_RANK_NAME = re.compile(r"^(spatial_dims?|n_?dims?|num_spatial_dims|dimensions|dims)$")
_LAYER_NAME = (
    r"(^|(?<!^d)_)(backbone|base|model|module|fn|net|nn|conv|layer|block|encoder|decoder|mlp|branch|head|body)s?\d?$"
)


_MOST_KINDS_TRIED = 16
# A layer may take a layer of its own base class, which must not start the same search again.
_BEING_BUILT: set[type] = set()


@attrs.frozen
class Sizes:
    """The sizes that a first guess is made of."""

    width: int = WIDTH
    output_width: int = 12
    #: The image's height and width, for a constructor that asks.
    image: Any = (ROWS, COLUMNS)
    #: Whether large defaults are replaced by these sizes.
    shrinks: bool = True


#: Tried in turn. Residual layers need equal widths, normalisations in groups need a multiple of 32, and some sizes
#: depend on each other in ways that only the defaults respect.
SIZE_PLANS = (
    Sizes(),
    Sizes(WIDTH, WIDTH, image=16),
    Sizes(32, 32, image=32),
    Sizes(64, 64, image=64),
    Sizes(shrinks=False),
    Sizes(64, 64, image=64, shrinks=False),
)


def annotation_text(parameter: Parameter) -> str:
    """Return the annotation in lower case and without module names. It is empty if there is none."""
    if parameter.annotation is Parameter.empty or parameter.annotation is None:
        return ""
    text = (
        parameter.annotation
        if isinstance(parameter.annotation, str)
        else inspect.formatannotation(parameter.annotation)
    )
    return re.sub(r"\b(\w+\.)+", "", text).lower()


def is_flag(parameter: Parameter) -> bool:
    text = re.sub(r"optional|none(type)?|union|[\[\]|, ]", "", annotation_text(parameter))
    return text == "bool" or isinstance(parameter.default, bool)


def is_left_alone(parameter: Parameter) -> bool:
    """Return whether a parameter keeps its first value, because another would need more than this process."""
    return any(pattern.search(parameter.name) for pattern in (_ENVIRONMENT_NAME, _PATH_NAME, DOWNLOAD_NAME))


def takes_function(parameter: Parameter) -> bool:
    """Return whether the annotation asks for a function, and not for something that builds a layer."""
    annotation = annotation_text(parameter)
    is_callable = re.match(r"(optional\[|union\[)?callable", annotation) is not None
    return (
        is_callable and "module" not in annotation and not re.search(f"layer|cls|class|{_LAYER_NAME}", parameter.name)
    )


def plain_layers(width: int) -> list[Any]:
    """Return layers of torch's to pass where a constructor wants a module."""
    return [nn.Conv2d(width, width, 1), nn.Linear(width, width), nn.Conv2d(3, width, 1), nn.Tanh()]


def _layer_classes(name: str) -> list[Any]:
    if "norm" in name:
        return [nn.LayerNorm, nn.BatchNorm2d, nn.BatchNorm1d]
    if "act" in name or "gate" in name or "nonlin" in name:
        return [nn.GELU]
    return [nn.Conv2d, nn.Linear, nn.Identity]


def _by_name(name: str, sizes: Sizes) -> list[Any]:
    """Return the values that suit the first pattern that the name matches."""
    width = sizes.width
    rules: dict[str, list[Any]] = {
        r"^(is|use|has|with|do|add|enable)_|bias$|affine$": [True, False],
        r"token_id$|_idx$|index$": [1, 0],
        r"head_(dim|size|chan)|(dim|d|size|channels)_(per_)?head|^d_[kv]+$": [width // 2, width],
        r"heads?$|groups$|cardinality|radix|experts|quantizers|codebooks|num_\w*types|relations|bases": [2, 1],
        _SPATIAL_RANK_NAME.pattern: [2, 3, 1],
        r"depths?$|layers$|^n_layer$|blocks$|stride|dilation|padding|^(dim|axis)es$|^axis$|top_?k": [1, 2],
        IMAGE_SIZE_NAME.pattern: [sizes.image, ROWS, 16],
        r"kernel|^k$|^ks": [3, 1, 2],
        r"window|^win_": [3, (ROWS, COLUMNS), 2],
        r"max_.*(len|pos|seq)|seq_len|context_len|n_(ctx|positions)": [16, TOKENS],
        r"patch|block_size|output_size|factor$|ratio$|mult|reduction|upscale": [2, 1, 3],
        r"^height$": [ROWS],
        r"^(\w+_)?(types|keys|names)$": [["a", "b"], 2],
        r"^levels$": [5, 3],
        r"eps": [1e-5],
        r"^p$|prob|drop|rate$|alpha|beta|momentum|thresh|decay|margin|smooth": [0.25],
        r"sigma|std|scale|gamma|temp(erature)?$|max_val|weight$|init_value|lambda": [1.5, 0.5],
        r"classes|labels|vocab|num_embed|tokens|codebook_size": [CLASSES, width],
        r"act(ivation)?(_fn|_layer|_func)?$|nonlin": ["gelu", nn.GELU, nn.GELU()],
        r"(norm|conv|linear)_(layer|cls|class|fn)$": _layer_classes(name),
        r"(^|_)(loss|criterion)(_fn)?$": [nn.MSELoss(), nn.L1Loss(reduction="none")],
        r"_(fn|func)$": [torch.sigmoid, nn.Identity],
        _LAYER_NAME: [Parameter.empty],
        r"out|hidden|inner|inter|mid|(^|_)ff|feedforward": [sizes.output_width, width],
    }
    values = next((values for pattern, values in rules.items() if re.search(pattern, name)), [width, 2, 1, COLUMNS])
    # Layers are built only when they are wanted, since that takes longer than all the rest.
    return plain_layers(width) if values[0] is Parameter.empty else values


def _as_annotated(value: Any, annotation: str) -> Any:
    """Put a number into the form that the annotation asks for."""
    outermost = re.sub(r"(tuple|list|sequence|dict)\[[^\]]*\]", r"\1", annotation)
    takes_number = re.search(r"\b(int|float)\b", outermost)
    takes_sequence = re.search("tuple|list|sequence|size", outermost)
    if isinstance(value, tuple) and takes_number and not takes_sequence:
        return max(value)
    if type(value) not in (int, float) or takes_number:
        return value
    if "tuple" in outermost:
        items = annotation.partition("tuple[")[2].partition("]")[0]
        return (value,) * max(2, len(re.findall(r"int|float", items)))
    if takes_sequence:
        return [value, value]
    if "tensor" in outermost:
        return rand(BATCH, low=0.25, high=0.75)
    return value


def stated_choices(interface: Interface, parameter: Parameter) -> list[Any]:
    """Return the choices that the annotation lists, or else the strings with which the class compares the parameter."""
    if annotated := annotated_choices(parameter.annotation):
        return annotated
    return [value for value in interface.hints.compared_values(parameter.name) if isinstance(value, str)]


def _instances_of(annotation: Any, sizes: Sizes) -> list[Any]:
    """Return a few layers of an annotated class of the library's own, or of its subclasses with the fewest options."""
    is_own_layer = isinstance(annotation, type) and nn.Module in annotation.__mro__[1:]
    if not is_own_layer or annotation in _BEING_BUILT:
        return []
    kinds = [kind for kind in (annotation, *annotation.__subclasses__()) if is_callable_module(kind)]
    concrete = [kind for kind in kinds if not kind.__subclasses__()] or kinds
    instances = []
    _BEING_BUILT.add(annotation)
    for kind in sorted(concrete, key=lambda kind: len(constructor_parameters(kind)))[:_MOST_KINDS_TRIED]:
        with contextlib.suppress(Exception):
            interface = Interface(kind)
            layer = invoke(kind, interface.init_call(Guess(first_options(interface, sizes))))
            instances += [layer] if weight_count(layer) or len(concrete) == 1 else []
    _BEING_BUILT.discard(annotation)
    return instances[:3]


def values_for(interface: Interface, parameter: Parameter, sizes: Sizes) -> list[Any]:
    """Return the values to try for a parameter that is no config, the likeliest first."""
    annotation = annotation_text(parameter)
    if is_flag(parameter):
        return [True, False]
    if choices := stated_choices(interface, parameter):
        return choices
    if instances := _instances_of(parameter.annotation, sizes):
        return instances
    if takes_function(parameter):
        return [torch.sigmoid, nn.functional.mse_loss, *_layer_classes(parameter.name)]
    if re.fullmatch(r"(tensor|ndarray|union|optional|none|[\[\]|, ])+", annotation):
        shapes = [(sizes.width,), (1,), (BATCH,), (sizes.width, sizes.width), (1, 3, 3)]
        return [rand(*shape, low=0.25, high=0.75) for shape in shapes]
    values = _by_name(parameter.name, sizes)
    takes_number = re.search(r"\b(int|float|tensor)\b", annotation)
    if re.search(r"\btype\b|callable", annotation) and not re.search(r"(^|\| )(int|float)\b", annotation):
        if re.search(_LAYER_NAME, parameter.name) and not re.search(r"\btype\b|layer", annotation + parameter.name):
            return [*plain_layers(sizes.width), torch.sigmoid]
        return distinct([*_layer_classes(parameter.name), *plain_layers(sizes.width)])
    if "module" in annotation and not takes_number:
        layers = [value for value in values if isinstance(value, nn.Module)] or plain_layers(sizes.width)
        return [[layer] for layer in layers] if re.match(r"list|sequence|iterable", annotation) else layers
    if re.search(r"\bstr\b", annotation) and not takes_number and not isinstance(values[0], str):
        if re.match(r"(optional\[)?(list|sequence|tuple)", annotation):
            return [["a", "b"]]
        return [*interface.hints.mentioned_words(parameter.name), "a"]
    if "float" in annotation and "int" not in annotation and values[0] in (sizes.width, sizes.output_width):
        values = [0.5, 2.0]
    if re.search(r"\bint\b", annotation) and "float" not in annotation and isinstance(values[0], float):
        values = [2, 1]
    return distinct(_as_annotated(value, annotation) for value in values)


def _is_integer_sequence(value: Any) -> bool:
    return isinstance(value, (tuple, list)) and bool(value) and all(type(item) is int for item in value)


def _smaller_default(parameter: Parameter, sizes: Sizes) -> Any:
    """Return a small value in place of a large default, or `Parameter.empty` if the default can stay."""
    name, default = parameter.name, parameter.default
    if (_SPATIAL_RANK_NAME.match(name) or name == "dim") and type(default) is int and default == 3:
        return 2
    is_number = type(default) is int
    if not (is_number or _is_integer_sequence(default)) or not (SIZE_NAME.search(name) or name.endswith("token_id")):
        return Parameter.empty
    small = _by_name(name, sizes)[0]
    if name == "block_size" and is_number and default > 16:  # The longest sequence of a language model.
        small = 16
    if isinstance(small, tuple) and is_number:
        small = _as_annotated(small, annotation_text(parameter) or "int")
    sides = small if isinstance(small, tuple) else (small,)
    largest = default if is_number else max(default)
    if not all(type(side) is int for side in sides) or largest <= max(3, *sides):
        return Parameter.empty
    if is_number or len(sides) == len(default):
        return small
    return type(default)(min(item, sides[-1]) for item in default)


def _first_value(interface: Interface, parameter: Parameter, sizes: Sizes) -> Any:
    """Return the value with which a search starts, or `Parameter.empty` to keep the default."""
    if DOWNLOAD_NAME.search(parameter.name):
        if is_flag(parameter) or is_required(parameter):
            return False if parameter.default else Parameter.empty
        if isinstance(parameter.default, str):
            return None
    if is_required(parameter):
        return values_for(interface, parameter, sizes)[0]
    return _smaller_default(parameter, sizes) if sizes.shrinks else Parameter.empty


def config_options(interface: Interface, name: str, kind: type, sizes: Sizes) -> dict[str, Any]:
    """Return the options that give the parameter `name` a small config of this class."""
    init: dict[str, Any] = {name: Config(kind)}
    for option, parameter in interface.options(init).items():
        if option.startswith(f"{name}."):
            init[option] = _first_value(interface, parameter, sizes)
    return init


def _sums_kept(options: dict[str, Parameter], init: dict[str, Any]) -> dict[str, Any]:
    """Keep a shrunk head as wide as the sum of its sections, as the defaults of rotary embeddings have it."""
    shrunk = {name: options[name].default for name in init if name in options and not is_required(options[name])}
    for name, sections in shrunk.items():
        if not _is_integer_sequence(sections) or len(sections) < 2:
            continue
        for other, parameter in options.items():
            if "head" in other and type(parameter.default) is int and parameter.default == sum(sections):
                return {name: type(sections)([2] * len(sections)), other: 2 * len(sections)}
    return {}


def first_options(interface: Interface, sizes: Sizes) -> dict[str, Any]:
    """Return the options with which a search starts: the required ones, smaller sizes, and no downloads."""
    init: dict[str, Any] = {}
    for name, parameter in interface.options({}).items():
        configs = interface.config_classes(parameter)
        if configs and (is_required(parameter) or (name == "config" and parameter.default is None)):
            init |= config_options(interface, name, configs[0], sizes)
        else:
            init[name] = _first_value(interface, parameter, sizes)
    init = {name: value for name, value in init.items() if value is not Parameter.empty}
    return init | _sums_kept(interface.options(init), init)
