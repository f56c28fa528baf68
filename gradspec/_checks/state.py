"""`registration`, `state_dict`, `pickle`, `deepcopy` and `repr`: what a module owns, and copies of it."""

from __future__ import annotations

import contextlib
import copy
import io
import pickle
from collections.abc import Iterator
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from gradspec._backends.autograd import graph_leaves
from gradspec._checks.registry import built_in, one_dtype
from gradspec._core.errors import CheckFailed, Unsupported, must_work, within
from gradspec._core.tensors import is_plain, same_values
from gradspec._harness import variation
from gradspec._harness.attributes import held, hook_tables, plain_tensors, registered_tensors
from gradspec._harness.observation import OUTPUT
from gradspec._harness.trial import Trial
from gradspec._numerics.program import Variable

_SEEDS_FOR_RANDOM_PATHS = 20


def _depends_on_registration(layer: nn.Module) -> bool:
    """A layer with no tensors and no modes works as well from a plain list."""
    code = (getattr(type(each).forward, "__code__", None) for each in layer.modules())
    return bool(registered_tensors(layer)) or any(each and "training" in each.co_names for each in code)


def _other_runs(trial: Trial, module: nn.Module) -> Iterator[set[str]]:
    """What gets no gradient in the other mode, for the entry's other calls, and under other seeds."""
    calls, draw = [trial.call], trial.surroundings.draw
    for sample in draw(0) if draw else ():
        if sample.forward_input and variation.same_form(sample.constructor_input, trial.sample.constructor_input):
            calls.append(sample.forward_input)
    for training in (True, False):
        module.train(training)
        for call, seed in [
            *((call, 0) for call in calls),
            *((trial.call, at) for at in range(_SEEDS_FOR_RANDOM_PATHS)),
        ]:
            with contextlib.suppress(CheckFailed):
                yield trial.observe(module, call, seed=seed).missing


@built_in(where="cpu", dtypes=one_dtype)
def check_registration(trial: Trial) -> None:
    module = trial.build()
    layers = set(map(id, module.modules()))
    for path, value in held(module):
        if isinstance(value, nn.Module) and id(value) not in layers and _depends_on_registration(value):
            raise CheckFailed(
                f"{path} is a {type(value).__name__} that modules() does not list, so optimizers, .to(), .eval() "
                "and state_dict() miss it\nhold it in an attribute of its own, an nn.ModuleList or an nn.ModuleDict"
            )
    names = {id(tensor): path for path, tensor in plain_tensors(module).items()}
    seen = trial.observe(module)
    known = set(map(id, (*seen.leaves.values(), *module.parameters())))
    names |= {id(buffer): name for name, buffer in module.named_buffers()}
    for leaf in graph_leaves(seen.raw_outputs()):
        if id(leaf) not in known and (id(leaf) in names or isinstance(leaf, nn.Parameter)):
            name = names.get(id(leaf), f"a parameter of shape {tuple(leaf.shape)}")
            raise CheckFailed(f"{name} requires grad and affects the output, but parameters() does not list it")
    trainable = {str(Variable("parameter", name)) for name, each in module.named_parameters() if each.requires_grad}
    unused = seen.missing & trainable
    for missing in _other_runs(trial, module) if unused else ():
        if not (unused := unused & missing):
            break
    if unused:
        raise CheckFailed(
            f"no output depends on {', '.join(sorted(unused)[:6])}{', ...' if len(unused) > 6 else ''}: "
            "it is unused or detached, so it never trains, and DistributedDataParallel stops on it"
        )


def saved_state(module: nn.Module) -> Any:
    with must_work("saving the state_dict"):
        torch.save(module.state_dict(), file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def _unsaved_differences(source: nn.Module, target: nn.Module) -> list[str]:
    ours, theirs = (registered_tensors(side) | plain_tensors(side) for side in (source, target))
    return [name for name in ours if name in theirs and not same_values(ours[name].detach(), theirs[name].detach())]


@built_in(where="cpu", dtypes=one_dtype)
def check_state_dict(trial: Trial) -> None:
    for age in ("new", "used"):
        source, target = trial.build(), trial.build(variant=1)
        variation.retrain(target, trial.seed)
        if age == "used":
            trial.observe(source, order=0, keep_state=True)
            with contextlib.suppress(CheckFailed):
                trial.observe(target, trial.other_call(1), order=0, keep_state=True)
        with within(f"loaded into a {age} instance"):
            with must_work("load_state_dict"):
                target.load_state_dict(saved_state(source))
            try:
                expected = trial.observe(source, backward=False).only(OUTPUT)
                trial.compare(trial.observe(target, backward=False), expected, ("loaded", "saved"))
            except CheckFailed as failure:
                if names := _unsaved_differences(source, target):
                    failure.add_line(f"loading did not restore: {', '.join(names[:6])}")
                raise


def _require_independent_twin(trial: Trial, original: nn.Module, twin: nn.Module) -> None:
    def storages(module: nn.Module) -> dict[int, str]:
        tensors = registered_tensors(module) | plain_tensors(module)
        return {
            each.untyped_storage().data_ptr(): name for name, each in tensors.items() if is_plain(each) and each.numel()
        }

    theirs = storages(original)
    for address, name in storages(twin).items():
        if address in theirs:
            raise CheckFailed(f"the copy shares {name!r} with the original")
    expected = trial.observe(original)
    variation.retrain(original, trial.seed)  # The copy must not notice.
    actual = trial.observe(twin)
    try:
        trial.compare(actual, expected, ("the copy", "the original"))
    except CheckFailed as failure:
        own = {id(each): name for name, each in original.named_parameters()}
        if used := [own[id(leaf)] for leaf in graph_leaves(actual.raw_outputs()) if id(leaf) in own]:
            failure.add_line(f"the copy still uses the original's {used[0]!r} (a hook or closure that holds self?)")
        raise


@attrs.define
class _LocalClasses:
    """A class defined inside a test function has no name to pickle by, which is no fault of the module."""

    classes: list[type] = attrs.Factory(list)

    def save(self, value: object) -> int | None:
        if isinstance(value, type) and "<locals>" in value.__qualname__ and issubclass(value, nn.Module):
            self.classes.append(value)
            return len(self.classes) - 1
        return None

    def round_trip(self, module: nn.Module) -> nn.Module:
        classes, file = self, io.BytesIO()

        class Writer(pickle.Pickler):
            def persistent_id(self, value: object) -> int | None:
                return classes.save(value)

        class Reader(pickle.Unpickler):
            def persistent_load(self, key: int) -> type:
                return classes.classes[key]

        Writer(file).dump(module)
        return Reader(io.BytesIO(file.getvalue())).load()


@built_in(where="cpu", dtypes=one_dtype)
def check_pickle(trial: Trial) -> None:
    module = trial.build()
    if any(map(parametrize.is_parametrized, module.modules())):
        raise Unsupported("torch saves a parametrized module through its state_dict only")
    with must_work("pickling"):
        twin = _LocalClasses().round_trip(module)
    _require_independent_twin(trial, module, twin)


def _is_old_reparametrization(module: nn.Module) -> bool:
    hooks = (hook for each in module.modules() for table in hook_tables(each) for hook in table.values())
    return any(type(hook).__module__.startswith("torch.nn.utils") for hook in hooks)


@built_in(where="cpu", dtypes=one_dtype)
def check_deepcopy(trial: Trial) -> None:
    module = trial.build()
    if _is_old_reparametrization(module) and any(each.grad_fn for each in plain_tensors(module).values()):
        raise Unsupported("torch cannot deep-copy a module under the old weight_norm or under pruning")
    with must_work("copy.deepcopy"):
        twin = copy.deepcopy(module)
    _require_independent_twin(trial, module, twin)


@built_in(where="cpu", dtypes=one_dtype)
def check_repr(trial: Trial) -> None:
    module = trial.build()
    state: dict[str, Tensor] = {name: each.detach().clone() for name, each in registered_tensors(module).items()}
    with must_work("repr"):
        text, again = repr(module), repr(module)
        str(module)
    if not text.strip() or text != again:
        raise CheckFailed(f"repr gives {text!r:.80}" + ("" if text == again else f", and then {again!r:.80}"))
    for name, tensor in registered_tensors(module).items():
        if name in state and not same_values(state[name], tensor.detach()):
            raise CheckFailed(f"repr changed {name!r}")
