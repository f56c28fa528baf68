"""`registration`, `state_dict` and `repr`: what a module owns."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import nn

from gradspec._backends.autograd import graph_leaves
from gradspec._checks.registry import register_check
from gradspec._checks.shared.facts import lacks_module
from gradspec._core.errors import CheckFailed, listed, must_work, within
from gradspec._core.faults import Kind
from gradspec._core.refusals import is_raised_aloud
from gradspec._core.tensors import same_values
from gradspec._engine import Trial
from gradspec._engine.observation import OUTPUT, Observation
from gradspec._engine.variants.values import retrain, sibling_calls
from gradspec._engine.variants.variant import INITIAL_WEIGHTS
from gradspec._modules.attributes import (
    changed_state,
    copied_state,
    held,
    plain_tensors,
    registered_tensors,
    stored_state,
)
from gradspec._numerics.function import Variable

_SEEDS_FOR_RANDOM_PATHS = 20


def _depends_on_registration(layer: nn.Module) -> bool:
    """A layer with no tensors and no modes works as well from a plain list."""
    code = (getattr(type(each).forward, "__code__", None) for each in layer.modules())
    return bool(registered_tensors(layer)) or any(each and "training" in each.co_names for each in code)


def _require_registered_layers(module: nn.Module) -> None:
    layers = set(map(id, module.modules()))
    for path, value in held(module):
        if isinstance(value, nn.Module) and id(value) not in layers and _depends_on_registration(value):
            raise CheckFailed(
                f"{path} is a {type(value).__name__} that modules() does not list, so optimizers, .to(), .eval() "
                "and state_dict() miss it",
                "hold it in an attribute of its own, an nn.ModuleList or an nn.ModuleDict",
            )


def _missing_in_other_runs(trial: Trial, module: nn.Module) -> Iterator[set[str]]:
    """What gets no gradient in either mode, for the entry's other calls, and under other seeds."""
    runs = [(call, 0) for call in (trial.call, *sibling_calls(trial.case))]
    runs += [(trial.call, seed) for seed in range(_SEEDS_FOR_RANDOM_PATHS)]
    for training in (True, False):
        module.train(training)
        for call, seed in runs:
            with contextlib.suppress(CheckFailed):
                yield trial.observe(module, call, seed=seed).missing


def _require_used_parameters(trial: Trial, module: nn.Module, seen: Observation) -> None:
    trainable = {str(Variable("parameter", name)) for name, each in module.named_parameters() if each.requires_grad}
    unused = seen.missing & trainable
    for missing in _missing_in_other_runs(trial, module) if unused else ():
        if not (unused := unused & missing):
            break
    if unused:
        raise CheckFailed(
            f"no output depends on {listed(sorted(unused))}: "
            "it is unused or detached, so it never trains, and DistributedDataParallel stops on it",
            kind=Kind.MISSING_GRADIENT,
            tensor=min(unused),
        )


@register_check("registration", group="contract", devices="cpu", dtypes="one", weights="moved", lacks=lacks_module)
def check_registration(trial: Trial) -> None:
    """No layer or trainable tensor hides from `parameters()`, and each parameter reaches an output.

    One mode or one sample in which it does is enough.

    Catches: layers that are kept in a plain list.

    Message:

        layers[0] is a Linear that modules() does not list, so optimizers, .to(), .eval() and state_dict() miss it

    Fix: Use `nn.ModuleList`, `nn.ModuleDict` or `nn.Parameter`. Remove or freeze a parameter that nothing uses.
    """
    module = trial.build()
    _require_registered_layers(module)
    names = {id(tensor): path for path, tensor in plain_tensors(module).items()}
    seen = trial.observe(module)
    names |= {id(buffer): name for name, buffer in module.named_buffers()}
    known = set(map(id, (*seen.leaves.values(), *module.parameters())))
    for leaf in graph_leaves(seen.raw_outputs()):
        if id(leaf) not in known and (id(leaf) in names or isinstance(leaf, nn.Parameter)):
            name = names.get(id(leaf), f"a parameter of shape {tuple(leaf.shape)}")
            raise CheckFailed(
                f"{name} requires grad and affects the output, but parameters() does not list it", tensor=name
            )
    _require_used_parameters(trial, module, seen)
    trial.evidence.record(bool(seen.outputs))


def _unsaved_differences(source: nn.Module, target: nn.Module) -> list[str]:
    ours, theirs = (registered_tensors(side) | plain_tensors(side) for side in (source, target))
    return [name for name in ours if name in theirs and not same_values(ours[name].detach(), theirs[name].detach())]


def _refuses_own_state(trial: Trial) -> bool:
    """Moved buffers may break a rule of the module's, such as that one bound lies below another."""
    try:
        with must_work("load_state_dict"):
            trial.build(variant=1).load_state_dict(stored_state(trial.build()))
    except CheckFailed as failure:
        return isinstance(failure.__cause__, (ValueError, AssertionError)) and is_raised_aloud(failure.__cause__)
    return False


def _require_loads(trial: Trial, source: nn.Module, target: nn.Module) -> None:
    with must_work("load_state_dict"):
        target.load_state_dict(stored_state(source))
    try:
        expected = trial.observe(source, order=None).only(OUTPUT)
        trial.compare(trial.observe(target, order=None), expected, ("loaded", "saved"))
    except CheckFailed as failure:
        if names := _unsaved_differences(source, target):
            failure.details.append(f"loading did not restore: {listed(names)}")
        raise


@register_check("state_dict", group="contract", devices="cpu", dtypes="one", weights="moved", lacks=lacks_module)
def check_state_dict(trial: Trial) -> None:
    """Loading the state_dict into another instance, new or used, reproduces the outputs.

    Catches: a random tensor in a plain attribute.

    Message:

        loaded into a new instance: output differs: worst at [0, 3], loaded -2.21, saved 2.383 (allowed 3.8e-05; 20 of
        20 elements)
        loading did not restore: scale

    Fix: Make it a buffer or a parameter, and clear caches when a state is loaded.
    """
    if _refuses_own_state(trial):
        trial.note("checked at the initial weights, since it refuses to load moved ones")
        trial = trial.varied(INITIAL_WEIGHTS)
    for age in ("new", "used"):
        source = trial.build()
        target = trial.build(variant=1)
        retrain(target, trial.seed)
        if age == "used":
            trial.observe(source, order=0, keep_state=True)
            with contextlib.suppress(CheckFailed):
                trial.observe(target, trial.other_call(1), order=0, keep_state=True)
        with within(f"loaded into a {age} instance"):
            _require_loads(trial, source, target)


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
        raise CheckFailed(f"repr gives {text!r:.80}")
    if text != again:
        raise CheckFailed(f"repr gives {text!r:.80}, and then {again!r:.80}")
    if changed := changed_state(module, state):
        raise CheckFailed(f"repr changed {changed[0]!r}", tensor=changed[0])
    trial.proved()
