"""`record`: runs a model once, and makes entries of it, its submodules and the calls that they received."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradspec._authoring.construction import configuration, constructor_call
from gradspec._authoring.entry_file import distinct_names
from gradspec._authoring.facts import declarations_of, suggestions_for
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, copy_call, invoke, map_call
from gradspec._core.errors import UsageError, entry_code
from gradspec._core.rng import freeze_rng_state, seed_globals
from gradspec._engine import Fixed, difference
from gradspec._engine.observation import observed
from gradspec._engine.variants.values import form_of
from gradspec._modules.casting import cast_module, own_dtype
from gradspec._modules.cloning import clone_module, copy_constructor_call
from gradspec._modules.instances import call_for, differentiable, recording_calls_of
from gradspec._modules.uninitialized_weights import fill_garbage
from gradspec._spec.entry import ModuleInfo, name_of
from gradspec._spec.samples import ModuleInput


class Seen(NamedTuple):
    """One submodule and one call of it. `constructor` is None if its arguments could not be worked out."""

    path: str
    module: nn.Module
    constructor: FunctionInput | None
    call: FunctionInput


def _run(module: nn.Module, call: FunctionInput, training: bool) -> list[Tensor]:
    """Return the outputs of a copy of the module, with a fixed seed."""
    module = clone_module(module)
    module.train(training)
    seed_globals(0)
    with torch.no_grad():
        return trees.tensors(invoke(module, copy_call(call)))


def _are_close(first: list[Tensor], second: list[Tensor]) -> bool:
    return not difference(observed("", first), observed("", second), Fixed())


def _verified_constructor(module: nn.Module, ancestors: list[nn.Module], call: FunctionInput) -> FunctionInput | None:
    """Return constructor arguments that rebuild the module, or None if none are found.

    They count only if the new module, with the weights of the given one, gives the same outputs.
    """
    found = constructor_call(module, ancestors)
    if found is None:
        return None
    with contextlib.suppress(Exception):  # A guess may be wrong in any way.
        arguments = copy_constructor_call(found)
        rebuilt = cast_module(type(module)(*arguments.args, **arguments.kwargs), own_dtype(module, call))
        rebuilt.load_state_dict(dict(zip(rebuilt.state_dict(), module.state_dict().values(), strict=True)))
        modes = {False, module.training}
        if all(_are_close(_run(rebuilt, call, training), _run(module, call, training)) for training in modes):
            return found
    return None


def recorded(
    model: nn.Module, args: Any, kwargs: Mapping[str, Any] | None = None, track: Callable[..., Iterable[Any]] = iter
) -> dict[type, list[Seen]]:
    """Run a copy of the model, and return the distinct calls of its submodules by class.

    `track` wraps the list of calls, to show the progress.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"record takes an nn.Module instance, not {model!r:.80}")
    by_class: dict[type, list[Seen]] = {}
    with freeze_rng_state(), warnings.catch_warnings(), torch.enable_grad():
        warnings.simplefilter("ignore")
        running = clone_module(model).cpu()
        call = differentiable(call_for(model, args, kwargs), model.forward)
        # A lazy module has no weights before its first call, so the copy that ran is the one to keep.
        pristine = running if any(map(nn.parameter.is_lazy, running.parameters())) else clone_module(running)
        fill_garbage(running, seed=0)  # Or later submodules would be recorded with NaN as their input.
        with recording_calls_of(dict(running.named_modules())) as calls, entry_code("the model"):
            invoke(running, map_call(torch.clone, copy_call(call)))
        seen: list[object] = []
        for path, received, _ in track([*calls[1:], *calls[:1]]):  # The model itself comes last.
            module = pristine.get_submodule(path)
            steps = path.split(".") if path else []
            key = (configuration(module), form_of(received))
            if key not in seen:
                seen.append(key)
                ancestors = [pristine.get_submodule(".".join(steps[:depth])) for depth in reversed(range(len(steps)))]
                constructor = _verified_constructor(module, ancestors, received)
                by_class.setdefault(type(module), []).append(
                    Seen(path, module, constructor, differentiable(received, module.forward))
                )
    if not by_class:
        raise UsageError("the model's calls cannot be recorded, because it does not run hooks; is it scripted?")
    return by_class


def _entry(name: str, uses: list[Seen]) -> ModuleInfo:
    """Return the entry of one class. If its constructor's arguments are not known, the samples are copies."""
    is_known = all(use.constructor is not None for use in uses)
    samples = []
    for path, module, constructor, call in uses:
        init = constructor if is_known and constructor else FunctionInput(module)
        samples.append(ModuleInput(init, call, path, **declarations_of(module)))
    options = suggestions_for([(use.module, use.call) for use in uses])
    return ModuleInfo(type(uses[0].module) if is_known else clone_module, name=name, samples=samples, **options)


def record(model: nn.Module, args: Any, kwargs: Mapping[str, Any] | None = None) -> list[ModuleInfo]:
    """Runs a copy of a model once, and returns an entry for each class of submodule that it calls, and last for itself.

    Each entry has a sample for each distinct configuration and input signature, with the call that was really received,
    and the `batch_dim` and the laws that held on those calls.

    Args:
        model: The instance.
        args: A tuple of arguments, or one argument.
        kwargs: The keywords.

    Examples:
        >>> record(nn.Sequential(nn.Linear(4, 8), nn.GELU()), torch.randn(3, 4))
        [ModuleInfo(nn_Linear), ModuleInfo(nn_GELU), ModuleInfo(nn_Sequential)]
    """
    by_class = recorded(model, args, kwargs)
    return list(map(_entry, distinct_names(map(name_of, by_class)), by_class.values()))
