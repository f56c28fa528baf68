"""`unused`: a mask, a flag, an option or a part of an input that affects nothing.

Most things that change nothing on one sample are harmless: they matter under another option, or exist for a common
signature. So each rule here is narrow, and says which harmless cases it leaves out.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gradspec._backends.modes import FunctionMode
from gradspec._checks.contract.option_use import (
    Definition,
    definition_of,
    is_attribute_read,
    is_documented_as_unused,
)
from gradspec._checks.registry import register_check
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, argument_names, call_tensors, map_call, with_tensors
from gradspec._core.errors import CheckFailed, NotApplicable, UsageError
from gradspec._core.function_module import FunctionMaker
from gradspec._core.rng import generator
from gradspec._core.tensors import has_information, is_plain
from gradspec._core.tolerances import exact
from gradspec._engine import Fixed, Trial, difference
from gradspec._engine.observation import Observation, gradient_key
from gradspec._engine.variants.discrete import is_mask
from gradspec._engine.variants.variant import MOVED_WEIGHTS, Variant, changing, under
from gradspec._modules.attributes import plain_values, registered_tensors
from gradspec._modules.constructors import constructor_parameters

_OUTPUT_SIZE_NAME = re.compile(r"^(num_|n_)?out(put)?_?(ch|feat|dim|planes)|(dim|chs?|channels|features)_out$")
# These options say how to compute, and not what. A module is free to ignore them.
_HINT_NAME = re.compile(r"^(device|dtype|in_?place|verbose|debug|name)$")
_MISSING = object()


def _finding(summary: str, *details: str, definition: Definition | None, name: str, tensor: str = "") -> CheckFailed:
    finding = CheckFailed(summary, *details, tensor=tensor)
    if definition is not None:
        finding.locate(source=definition.place_of(name))
        finding.cause = f"unused {name} at {finding.place.source}"
    return finding


def _is_same(first: Observation | None, second: Observation | None) -> bool:
    """Return whether two steps both ran, and gave exactly the same outputs, gradients and buffers."""
    if first is None or second is None:
        return False
    has_same_form = type(first.result) is type(second.result) and first.parts.keys() == second.parts.keys()
    return has_same_form and not difference(first, second, Fixed(exact))


def _forward_of(trial: Trial) -> Definition | None:
    maker = trial.entry.module_cls
    return definition_of(maker.function if isinstance(maker, FunctionMaker) else type(trial.module).forward)


def _arguments(trial: Trial) -> dict[str, Any]:
    """Return the arguments of forward by name."""
    call = trial.call
    return dict(zip(argument_names(trial.module.forward, call), (*call.args, *call.kwargs.values()), strict=True))


def _settings_to_try(trial: Trial) -> Iterator[Trial]:
    """Yield the trial as it is, and then with perturbed weights in each mode. They open gates that start at zero."""
    yield trial
    perturbed = trial.varied(MOVED_WEIGHTS)
    yield perturbed
    yield perturbed.varied(changing(lambda module: module.train(not module.training)))


# Masks


def _is_named_mask(name: str, tensor: Tensor) -> bool:
    """Other tensors of zeros and ones are often indices or labels, and a batch in a dictionary has surplus fields."""
    return name.isidentifier() and (tensor.dtype == torch.bool or "mask" in name.lower()) and is_mask(tensor)


def _other_masks(mask: Tensor, seed: int) -> Iterator[Tensor]:
    """Yield the opposite mask, and a random one. A mean over both halves could be the same for the opposite."""
    low, high = mask.min(), mask.max()
    if low == high:
        low, high = torch.zeros_like(low), torch.ones_like(high)
    yield torch.where(mask == high, low, high)
    yield torch.where(torch.rand(mask.shape, generator=generator(seed, "mask")) < 0.5, low, high)


def _ignores_mask(trial: Trial, mask: Tensor) -> bool:
    for view in _settings_to_try(trial):
        expected = trial.plain if view is trial else view.attempt()
        for other in _other_masks(mask, trial.seed):
            call = with_tensors(trial.call, [other if given is mask else given for given in call_tensors(trial.call)])
            if not _is_same(view.attempt(Variant(call=call)), expected):
                return False
    return True


def _check_masks(trial: Trial) -> None:
    definition = _forward_of(trial)
    # With `is_causal=True`, attention takes it on trust that its mask is the causal one.
    if any(value is True and "causal" in name for name, value in _arguments(trial).items()):
        return
    for name, tensor in trial.inputs().items():
        if not _is_named_mask(name, tensor):
            continue
        # A recorded model hands all its layers the same keywords, and each takes those that it needs.
        if trial.entry.lenient and definition is not None and definition.parameter(name) is None:
            continue
        if _ignores_mask(trial, tensor) and not is_documented_as_unused(name, type(trial.module), definition):
            summary = f"the mask {name!r} has no effect: the opposite mask gives exactly the same results"
            trial.warn(_finding(summary, definition=definition, name=name, tensor=f"input {name!r}"))


# Other tensors


def _is_inherited_argument(trial: Trial, name: str) -> bool:
    """Return whether a base class's forward has the argument, so that this one must take it, needed or not."""
    forwards = [vars(base)["forward"] for base in type(trial.module).__mro__ if "forward" in vars(base)]
    inherited = filter(None, map(definition_of, forwards[1:]))
    return any(definition.parameter(name) is not None for definition in inherited)


def _check_tensors(trial: Trial) -> None:
    """A tensor that is read but changes nothing is not reported: it may be there for its shape, dtype or device."""
    definition = _forward_of(trial)
    if definition is None or definition.may_read_everything:
        return
    for name, tensor in trial.inputs().items():
        if definition.parameter(name) is None or definition.uses_of(name) or _is_named_mask(name, tensor):
            continue
        is_meant = name.startswith("_") or is_documented_as_unused(name, type(trial.module), definition)
        if not is_meant and not _is_inherited_argument(trial, name):
            summary = f"the input {name!r} has no effect: forward never reads it"
            trial.warn(_finding(summary, definition=definition, name=name, tensor=f"input {name!r}"))


# Flags of forward


class _CallLog(FunctionMode):
    """Lists the calls of torch's functions, with all their arguments but the tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, ...]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        values = [leaf.value for leaf in trees.leaves((args, kwargs or {}))]
        self.calls.append((getattr(func, "__name__", ""), *(v for v in values if isinstance(v, trees.ATOMS))))
        return func(*args, **(kwargs or {}))


def _logged_step(trial: Trial, call: FunctionInput) -> tuple[Observation | None, list[tuple[Any, ...]]]:
    log = _CallLog()
    return trial.attempt(Variant(call=call), under(lambda: log)), log.calls


def _with_argument(call: FunctionInput, position: int, value: Any) -> FunctionInput:
    values = [*call.args, *call.kwargs.values()]
    values[position] = value
    return FunctionInput(*values[: len(call.args)], **dict(zip(call.kwargs, values[len(call.args) :], strict=True)))


def _ignores_flag(trial: Trial, flipped: FunctionInput) -> bool:
    """A flag that chooses another kernel or reaches one of torch's functions is used, even if the results are equal."""
    for view in _settings_to_try(trial):
        expected, expected_calls = _logged_step(view, trial.call)
        actual, actual_calls = _logged_step(view, flipped)
        if actual_calls != expected_calls or not _is_same(actual, expected):
            return False
    return True


def _check_flags(trial: Trial) -> None:
    definition = _forward_of(trial)
    for position, (name, value) in enumerate(_arguments(trial).items()):
        if not isinstance(value, bool) or definition is None or definition.parameter(name) is None:
            continue
        if definition.uses_of(name) == 0 and _is_inherited_argument(trial, name):
            continue
        flipped = _with_argument(trial.call, position, not value)
        if _ignores_flag(trial, flipped) and not is_documented_as_unused(name, type(trial.module), definition):
            summary = f"the argument {name!r} of forward has no effect: True and False do exactly the same"
            trial.warn(_finding(summary, definition=definition, name=name))


# Options of the constructor


def _options_set(trial: Trial) -> Iterator[tuple[str, Any, Any]]:
    """Yield the name, the value and the default of each option that the sample sets to another value."""
    parameters = constructor_parameters(trial.entry.module_cls)
    call = trial.sample.constructor_input
    for name, value in (dict(zip(parameters, call.args, strict=False)) | call.kwargs).items():
        default = parameters[name].default if name in parameters else inspect.Parameter.empty
        if default is inspect.Parameter.empty or _HINT_NAME.search(name) or value is default:
            continue
        if not (isinstance(value, trees.ATOMS) and isinstance(default, trees.ATOMS) and value == default):
            yield name, value, default


def _structure(module: nn.Module) -> list[Any]:
    tensors = registered_tensors(module)
    shapes = [(name, tensor.shape, tensor.requires_grad) for name, tensor in tensors.items()]
    return [*map(type, module.modules()), *shapes]


def _attributes_changed_in_vain(trial: Trial, name: str, default: Any) -> list[str] | None:
    """Build the module with an option at its default. If it then does the same, return the attributes that differ."""
    try:
        other = trial.build(**{name: default})
        if _structure(other) != _structure(trial.module) or not _is_same(trial.observe(other), trial.plain):
            return None
    except (CheckFailed, UsageError):  # The other options need this one.
        return None
    before, after = plain_values(trial.module), plain_values(other)
    return [path for path in before | after if before.get(path, _MISSING) != after.get(path, _MISSING)]


def _is_read(module: nn.Module, path: str) -> bool:
    owner, _, name = path.rpartition(".")
    return is_attribute_read(name, type(module.get_submodule(owner))) or is_attribute_read(name, type(module))


def _why_option_is_in_vain(trial: Trial, definition: Definition, name: str, value: Any, default: Any) -> str | None:
    """Return the evidence that an option is ignored by mistake, or None."""
    uses = definition.uses_of(name)
    sizes_of_outputs = {size for output in trial.plain.outputs.values() for size in output.shape}
    is_missing_size = type(value) is int and bool(_OUTPUT_SIZE_NAME.search(name)) and value not in sizes_of_outputs
    if (uses > 1 or definition.may_read_everything) and not is_missing_size:
        return None
    changed = _attributes_changed_in_vain(trial, name, default)
    if changed is None:
        return None
    if is_missing_size:
        return f"no output has an axis of size {value}"
    if uses == 0:
        return "the constructor never reads it"
    # A size is often stored only for other code to read, as the head that is built on top of a backbone does.
    is_stored = isinstance(value, (bool, str, float)) and bool(changed)
    if is_stored and not any(_is_read(trial.module, path) for path in changed):
        return f"it is stored as {changed[0]!r}, which nothing reads"
    return None


def _check_options(trial: Trial) -> None:
    maker = inspect.unwrap(trial.entry.module_cls)
    definition = definition_of(inspect.getattr_static(maker, "__init__") if isinstance(maker, type) else maker)
    if definition is None:
        return
    for name, value, default in _options_set(trial):
        if definition.parameter(name) is None or is_documented_as_unused(name, type(trial.module), definition):
            continue
        if evidence := _why_option_is_in_vain(trial, definition, name, value, default):
            summary = f"the option {name!r} has no effect: {evidence}"
            detail = f"the sample sets it to {value!r:.60}, and the default {default!r:.60} gives the same results"
            trial.warn(_finding(summary, detail, definition=definition, name=name))
    _check_swallowed_keywords(trial, definition)


def _check_swallowed_keywords(trial: Trial, definition: Definition) -> None:
    """Report the keywords that end in a `**kwargs` which the constructor never reads."""
    rest = definition.tree.args.kwarg
    # A program may well hand one dictionary of settings to many classes, and `**_` says that the neglect is meant.
    if rest is None or trial.entry.lenient or rest.arg.startswith("_"):
        return
    if definition.uses_of(rest.arg) or definition.may_read_everything:
        return
    for name in trial.sample.constructor_input.kwargs:
        if definition.parameter(name) is None and not _HINT_NAME.search(name):
            summary = f"the option {name!r} has no effect: it ends in **{rest.arg}, which the constructor never reads"
            trial.warn(_finding(summary, definition=definition, name=name))


# Parts of an input


def _reached_elements(seen: Observation | None, name: str) -> Tensor | None:
    part = seen and seen.parts.get(gradient_key("input", name))
    return part.value != 0 if part and is_plain(part.value) and part.value.dim() > 1 else None


def _is_product_of_slices(reached: Tensor) -> bool:
    """Return whether one choice of positions along each axis gives these elements, as a crop or a stride does."""
    axes = range(reached.dim())
    along_axes = [reached.any(dim=[other for other in axes if other != axis], keepdim=True) for axis in axes]
    return torch.equal(functools.reduce(torch.logical_and, along_axes), reached)


def _shuffled(call: FunctionInput, seed: int) -> FunctionInput:
    """Return the call with the elements of each tensor in another order, which keeps their range."""

    def shuffle(tensor: Tensor) -> Tensor:
        order = torch.randperm(tensor.numel(), generator=generator(seed, "shuffle", tensor.numel()))
        return tensor.detach().flatten()[order].view(tensor.shape).requires_grad_(tensor.requires_grad)

    return map_call(shuffle, call)


def _check_input_elements(trial: Trial) -> None:
    definition = _forward_of(trial)
    inputs = trial.inputs()
    # Masks, indices and random numbers are meant to leave elements out.
    if definition is None or trial.plain.drew or not all(is_plain(x) and x.requires_grad for x in inputs.values()):
        return
    for name in inputs:
        reached = _reached_elements(trial.plain, name)
        if reached is None or reached.all() or _is_product_of_slices(reached):
            continue
        # A ReLU, a maximum or a zero in the cotangent hides other elements when the values change.
        redrawn = [Variant(call=_shuffled(trial.call, trial.seed + draw), seed=trial.seed + draw) for draw in (1, 2)]
        again = [_reached_elements(trial.varied(MOVED_WEIGHTS).attempt(variant), name) for variant in redrawn]
        if all(other is not None and torch.equal(other, reached) for other in again):
            first = (~reached).nonzero()[0].tolist()
            summary = f"{int((~reached).sum())} of the {reached.numel()} elements of input {name!r} have no effect"
            trial.warn(_finding(summary, f"the first is {first}", definition=definition, name=name))


@register_check("unused", group="contract", devices="cpu", dtypes="one")
def check_unused(trial: Trial) -> None:
    """Warns of a mask, a flag, an option or a part of an input that affects nothing. It never fails by itself.

    It looks at what the sample sets, and reports these:

    - A mask whose opposite gives exactly the same results, in both modes and with perturbed weights.
    - A tensor that `forward` never reads.
    - A boolean argument of `forward` for which True and False make the same calls and give the same results.
    - A constructor option that is never read, or only stored in an attribute that nothing reads.
    - An output size, such as `out_features`, that changes nothing and is the size of no output.
    - Input elements that never get a gradient, in a pattern that no crop or stride explains.

    An argument is left alone if its comment or docstring says that it is unused, or if the code deletes it with `del`.

    Catches: `x.masked_fill(mask, 0)` whose result is dropped, or an `eps` that is not passed on to its layer.

    Message:

        the mask 'mask' has no effect: the opposite mask gives exactly the same results

    Fix: Use the argument, or remove it. If it is there only for a common signature, say so in a comment on its line.
    """
    try:
        outputs = trial.plain.outputs
    except (CheckFailed, UsageError):
        raise NotApplicable("the module raises, which other checks report") from None
    if not any(map(has_information, outputs.values())):
        raise NotApplicable("the output is zero or not finite, so nothing can be seen to affect it")
    _check_options(trial)
    _check_masks(trial)
    _check_tensors(trial)
    _check_flags(trial)
    _check_input_elements(trial)
    trial.proved()
