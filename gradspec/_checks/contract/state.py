"""`registration`, `state_dict` and `repr`: what a module owns."""

from __future__ import annotations

import contextlib
import io
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradspec._backends.autograd import graph_leaves
from gradspec._checks.registry import register_check
from gradspec._checks.shared.facts import lacks_module
from gradspec._core import trees
from gradspec._core.calls import FunctionInput
from gradspec._core.errors import CheckFailed, listed, must_work, within
from gradspec._core.faults import Kind
from gradspec._core.refusals import is_raised_aloud
from gradspec._core.tensors import same_values
from gradspec._engine import Trial
from gradspec._engine.observation import OUTPUT, Observation
from gradspec._engine.variants.values import sibling_calls
from gradspec._engine.variants.variant import INITIAL_WEIGHTS
from gradspec._modules.attributes import (
    changed_state,
    copied_state,
    held,
    is_lazy,
    plain_tensors,
    plain_values,
    registered_tensors,
)
from gradspec._modules.updates import retrain
from gradspec._numerics.function import Variable

# A layer that is skipped at random half of the time, as with stochastic depth, is missed once in a million.
_SEEDS_FOR_RANDOM_PATHS = 20


def _locate_owner(failure: CheckFailed, module: nn.Module, path: str) -> None:
    """Point the failure at the submodule that holds the attribute with this path, unless the module itself does."""
    owners = [name for name, _ in module.named_modules() if name and path.startswith(f"{name}.")]
    if owners:
        owner = max(owners, key=len)
        failure.locate(submodule=owner, culprit=type(module.get_submodule(owner)).__name__)


def _depends_on_registration(layer: nn.Module) -> bool:
    """Whether the layer has tensors or reads `training`. One with neither works as well from a plain list."""
    if registered_tensors(layer):
        return True
    codes = [getattr(type(sublayer).forward, "__code__", None) for sublayer in layer.modules()]
    return any(code is not None and "training" in code.co_names for code in codes)


def _is_frozen(layer: nn.Module) -> bool:
    parameters = list(layer.parameters())
    return bool(parameters) and not any(parameter.requires_grad for parameter in parameters)


def _require_registered_layers(trial: Trial, module: nn.Module) -> None:
    """Require that `modules()` lists every layer that the module holds."""
    registered = set(map(id, module.modules()))
    for path, value in held(module):
        if not isinstance(value, nn.Module) or id(value) in registered or not _depends_on_registration(value):
            continue
        failure = CheckFailed(
            f"{path} is a {type(value).__name__} that modules() does not list, so optimizers, .to(), .eval() "
            "and state_dict() miss it",
            "hold it in an attribute of its own, an nn.ModuleList or an nn.ModuleDict",
        )
        _locate_owner(failure, module, path)
        if not _is_frozen(value):
            raise failure
        # Authors hide a frozen teacher or feature extractor in a list to keep it out of their checkpoints.
        trial.fail_unless_lenient(failure)


def _parameters_of_arguments(call: FunctionInput) -> list[Tensor]:
    """Return the parameters of the layers that are passed to forward. They are the caller's to train."""
    arguments = [leaf.value for leaf in trees.leaves((call.args, call.kwargs))]
    owners = [getattr(argument, "__self__", argument) for argument in arguments]  # A bound method stands for its layer.
    return [parameter for owner in owners if isinstance(owner, nn.Module) for parameter in owner.parameters()]


def _require_registered_leaves(trial: Trial, module: nn.Module) -> Observation:
    """Require that `parameters()` lists every tensor of the module that gets a gradient. Return the step."""
    plain = plain_tensors(module)
    constants = {id(tensor) for tensor in (*plain.values(), *module.buffers()) if not tensor.requires_grad}
    seen = trial.observe(module)
    names = {id(tensor): name for name, tensor in (*plain.items(), *module.named_buffers())}
    known = set(map(id, (*seen.leaves.values(), *module.parameters(), *_parameters_of_arguments(seen.arguments))))
    hidden = {}
    for leaf in graph_leaves(seen.raw_outputs()):
        if id(leaf) not in known and (id(leaf) in names or isinstance(leaf, nn.Parameter)):
            hidden[names.get(id(leaf), f"a parameter of shape {tuple(leaf.shape)}")] = leaf
    # Where forward itself has asked for a gradient, the tensor was not built as a weight.
    weights = [name for name, leaf in hidden.items() if id(leaf) not in constants]
    if wrong := weights or list(hidden):
        failure = CheckFailed(
            f"{wrong[0]} requires grad and affects the output, but parameters() does not list it", tensor=wrong[0]
        )
        failure.tensors = tuple(sorted(wrong))
        _locate_owner(failure, module, wrong[0])
        if weights:
            raise failure
        trial.fail_unless_lenient(failure)
    return seen


def _with_a_flag_flipped(call: FunctionInput) -> Iterator[FunctionInput]:
    """Yield the call with each boolean argument flipped in turn. A flag such as `pre_logits` skips layers."""
    for position, value in enumerate(call.args):
        if isinstance(value, bool):
            yield FunctionInput(*call.args[:position], not value, *call.args[position + 1 :], **call.kwargs)
    for name, value in call.kwargs.items():
        if isinstance(value, bool):
            yield FunctionInput(*call.args, **call.kwargs | {name: not value})


def _missing_in_other_runs(trial: Trial, module: nn.Module) -> Iterator[set[str]]:
    """Yield the names that get no gradient in each mode, for other calls and flags, and under other seeds."""
    calls = [trial.call, *sibling_calls(trial.case), *_with_a_flag_flipped(trial.call)]
    runs = [(call, 0) for call in calls]
    runs += [(trial.call, seed) for seed in range(1, _SEEDS_FOR_RANDOM_PATHS)]
    for training in (True, False):
        module.train(training)
        for call, seed in runs:
            # A run that raises clears no parameter, so nothing is excused here.
            with contextlib.suppress(CheckFailed):
                yield trial.observe(module, call, seed=seed).missing


def _require_used_parameters(trial: Trial, module: nn.Module, seen: Observation) -> None:
    """Require that each trainable parameter gets a gradient in some run."""
    trainable = [name for name, parameter in module.named_parameters() if parameter.requires_grad]
    unused = seen.missing & {str(Variable("parameter", name)) for name in trainable}
    if not unused:
        return
    for missing in _missing_in_other_runs(trial, module):
        unused &= missing
        if not unused:
            return
    failure = CheckFailed(
        f"no output depends on {listed(sorted(unused))}: "
        "it is unused or detached, so it never trains, and DistributedDataParallel stops on it",
        kind=Kind.MISSING_GRADIENT,
        tensor=min(unused),
    )
    failure.tensors = tuple(sorted(unused))
    failure.cause = f"{trial.entry.name}: no gradient reaches {listed(sorted(unused))}"
    # A spare parameter changes no result. One that does change the output without a gradient is for `grad` to judge.
    trial.fail_unless_lenient(failure)


@register_check("registration", group="contract", devices="cpu", dtypes="one", weights="moved", lacks=lacks_module)
def check_registration(trial: Trial) -> None:
    """No layer or trainable tensor hides from `parameters()`, and each parameter reaches an output.

    One mode or one sample in which it does is enough. For a lenient entry, a spare parameter and a hidden layer that is
    frozen are only warnings.

    Catches: layers that are kept in a plain list.

    Message:

        layers[0] is a Linear that modules() does not list, so optimizers, .to(), .eval() and state_dict() miss it

    Fix: Use `nn.ModuleList`, `nn.ModuleDict` or `nn.Parameter`. Remove or freeze a parameter that nothing uses.
    """
    module = trial.build()
    _require_registered_layers(trial, module)
    seen = _require_registered_leaves(trial, module)
    _require_used_parameters(trial, module, seen)
    trial.evidence.record(bool(seen.outputs))


def _saved_and_loaded(module: nn.Module) -> Any:
    """Return the state_dict after `torch.save` and `torch.load`, whose default is `weights_only=True`."""
    file = io.BytesIO()
    with must_work("saving the state_dict"):
        torch.save(module.state_dict(), file)
    file.seek(0)
    with must_work("loading the saved state_dict"):
        try:
            return torch.load(file, weights_only=True)
        except pickle.UnpicklingError as error:
            file.seek(0)
            rejected = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file))
            raise CheckFailed(
                f"torch.load rejects the state_dict with weights_only=True, which is its default: "
                f"it holds {listed(rejected) or 'an object that is not a tensor or a plain value'}",
                "keep only tensors, numbers, strings, lists and dicts in it, also in `get_extra_state`",
            ) from error


def _unsaved_differences(source: nn.Module, target: nn.Module) -> list[str]:
    """Return the names of the tensors, registered or not, whose values differ between the two instances."""
    saved = registered_tensors(source) | plain_tensors(source)
    loaded = registered_tensors(target) | plain_tensors(target)
    names = [name for name in saved if name in loaded and not nn.parameter.is_lazy(loaded[name])]
    return [name for name in names if not same_values(saved[name].detach(), loaded[name].detach())]


def _require_loads(trial: Trial, source: nn.Module, target: nn.Module) -> Any:
    """Load the source's state into the target, and require the same outputs. Return that state."""
    state = _saved_and_loaded(source)
    # The first call of a lazy module changes its class, which cannot be put back.
    keeps_state = is_lazy(target)
    with must_work("load_state_dict"):
        target.load_state_dict(state)
    try:
        expected = trial.observe(source, order=None).only(OUTPUT)
        trial.compare(trial.observe(target, order=None, keep_state=keeps_state), expected, ("loaded", "saved"))
    except CheckFailed as failure:
        if names := _unsaved_differences(source, target):
            failure.details.append(f"loading did not restore: {listed(names)}")
            _locate_owner(failure, source, names[0])
        raise
    return state


def _other_instance(trial: Trial) -> nn.Module:
    """Build an instance whose weights all differ from those of `trial.build()`."""
    module = trial.build(variant=1)
    retrain(module, trial.seed)
    return module


def _flags(module: nn.Module) -> dict[str, bool]:
    return {name: value for name, value in plain_values(module).items() if isinstance(value, bool)}


def _was_set_up_by_call(module: nn.Module, state_before: Mapping[str, Any], flags_before: dict[str, bool]) -> bool:
    """Whether the module's first call added or resized saved tensors, or initialised them.

    Running statistics change at every call. So a changed buffer counts only beside a flag such as `initialized`.
    """
    state = module.state_dict()
    if state.keys() != state_before.keys():
        return True
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    changed = {name for name, tensor in tensors.items() if not same_values(tensor, state_before[name])}
    if any(tensors[name].shape != state_before[name].shape for name in changed):
        return True
    has_changed_parameter = any(name in changed for name, _ in module.named_parameters())
    return has_changed_parameter or (bool(changed) and _flags(module) != flags_before)


def _call_with_other_values(trial: Trial, module: nn.Module) -> None:
    """Fill the module's caches from other inputs than the sample's, or from the sample if it rejects those."""
    try:
        trial.observe(module, trial.other_call(1), order=0, keep_state=True)
    except CheckFailed:
        trial.observe(module, order=0, keep_state=True)


def _require_loads_before_first_call(trial: Trial, uncalled: nn.Module) -> None:
    """A program that resumes from a checkpoint loads the state of a used module into one that was never called."""
    source = trial.build()
    _call_with_other_values(trial, source)
    retrain(source, trial.seed)
    with within("loaded before the first call"):
        _require_loads(trial, source, uncalled)


def _require_all_loads(trial: Trial) -> None:
    source = trial.build()
    with within("loaded into a new instance"):
        new_state = _require_loads(trial, source, _other_instance(trial))

    new_flags = _flags(source)
    trial.observe(source, order=0, keep_state=True)
    is_set_up_by_call = _was_set_up_by_call(source, new_state, new_flags)
    del new_state
    target = trial.constructor.build(1, materialize=False)
    if is_lazy(target) or is_set_up_by_call:
        _require_loads_before_first_call(trial, trial.move(target))
        target = trial.build(variant=1)
    else:
        trial.move(target)

    retrain(target, trial.seed)
    _call_with_other_values(trial, target)
    with within("loaded into a used instance"):
        _require_loads(trial, source, target)


def _is_rejection_by_load(failure: CheckFailed) -> bool:
    """Whether the module's own code rejected a state on purpose, as it may if one bound lies above another."""
    cause = failure.__cause__
    is_deliberate = isinstance(cause, (ValueError, AssertionError)) and is_raised_aloud(cause)
    return is_deliberate and failure.summary.startswith("load_state_dict")


@register_check("state_dict", group="contract", devices="cpu", dtypes="one", weights="moved", lacks=lacks_module)
def check_state_dict(trial: Trial) -> None:
    """Loading the state_dict into another instance, new or used, reproduces the outputs.

    The state goes through `torch.save`, and `torch.load` with `weights_only=True`. A lazy module, or one that sets
    itself up in its first call, is also loaded before that call.

    Catches: a random tensor in a plain attribute.

    Message:

        loaded into a new instance: output differs: worst at [0, 3], loaded -2.21, saved 2.383 (allowed 3.8e-05; 20 of
        20 elements)
        loading did not restore: scale

    Fix: Make it a buffer or a parameter, and clear caches when a state is loaded.
    """
    try:
        _require_all_loads(trial)
    except CheckFailed as failure:
        if not _is_rejection_by_load(failure):
            raise
        _require_all_loads(trial.varied(INITIAL_WEIGHTS))
        trial.waive("initial_weights_only", "checked at the initial weights, since it refuses to load perturbed ones")


@register_check("repr", group="contract", devices="cpu", dtypes="one", lacks=lacks_module)
def check_repr(trial: Trial) -> None:
    """`repr` works, repeats, and changes nothing.

    Catches: an `extra_repr` that names an attribute that does not exist.

    Message:

        repr raised AttributeError: 'Layer' object has no attribute 'width'

    Fix: Correct `extra_repr`.
    """
    module = trial.build()
    state = copied_state(module)
    with must_work("repr"):
        text = repr(module)
        again = repr(module)
        str(module)
    if not text.strip():
        trial.fail_unless_lenient(CheckFailed(f"repr gives {text!r:.80}"))
    if text != again:
        trial.fail_unless_lenient(CheckFailed(f"repr gives {text!r:.80}, and then {again!r:.80}"))
    if changed := changed_state(module, state):
        failure = CheckFailed(f"repr changed {changed[0]!r}", tensor=changed[0])
        failure.tensors = tuple(changed)
        raise failure
    trial.proved()
