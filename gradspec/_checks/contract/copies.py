"""`pickle` and `deepcopy`: a copy behaves the same, and shares nothing."""

from __future__ import annotations

import contextlib
import copy
import io
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from gradspec._backends.autograd import graph_leaves
from gradspec._checks.registry import register_check
from gradspec._checks.shared.facts import lacks_module
from gradspec._checks.shared.failures import failure_in
from gradspec._core.dtypes import is_float8
from gradspec._core.errors import CheckFailed, Unsupported, explaining, must_work
from gradspec._core.tensors import is_plain
from gradspec._engine import Trial
from gradspec._modules.attributes import hook_tables, plain_tensors, registered_tensors
from gradspec._modules.updates import retrain


def _storages(module: nn.Module) -> dict[int, str]:
    """Returns the name of a tensor of the module for the address of each storage."""
    tensors = registered_tensors(module) | plain_tensors(module)
    return {
        tensor.untyped_storage().data_ptr(): name
        for name, tensor in tensors.items()
        if is_plain(tensor) and tensor.numel()
    }


def _require_independent_copy(trial: Trial, original: nn.Module, copied: nn.Module) -> None:
    """Fails if the copy shares memory with the original, or gives other results once the original has changed."""
    theirs = _storages(original)
    if shared := [name for address, name in _storages(copied).items() if address in theirs]:
        raise failure_in(shared, f"the copy shares {shared[0]!r} with the original")
    expected = trial.observe(original)
    retrain(original, trial.seed)  # The copy must not notice.
    actual = trial.observe(copied)
    names = {id(parameter): name for name, parameter in original.named_parameters()}
    used = [names[id(leaf)] for leaf in graph_leaves(actual.raw_outputs()) if id(leaf) in names]
    hints = [f"the copy still uses the original's {name!r} (a hook or closure that holds self?)" for name in used]
    with explaining(*hints[:1]):
        trial.compare(actual, expected, ("the copy", "the original"))


def _pickled_and_loaded(module: Any) -> Any:
    """Returns a copy made by pickle. A module class defined in a function has no name, and is passed as it is."""
    local_classes: list[type] = []

    class Writer(pickle.Pickler):
        def persistent_id(self, value: object) -> int | None:
            if isinstance(value, type) and "<locals>" in value.__qualname__ and issubclass(value, nn.Module):
                local_classes.append(value)
                return len(local_classes) - 1
            return None

        def reducer_override(self, value: object) -> Any:
            if type(value) is Tensor and is_float8(value.dtype):  # torch cannot load it from a plain pickle.
                return Tensor.view, (value.view(torch.uint8), value.dtype)
            return NotImplemented

    class Reader(pickle.Unpickler):
        def persistent_load(self, key: int) -> type:
            return local_classes[key]

    Writer(file := io.BytesIO()).dump(module)
    return Reader(io.BytesIO(file.getvalue())).load()


def _cannot_copy(value: object, make_copy: Callable[[Any], Any]) -> bool:
    try:
        make_copy(value)
    except Exception:
        return True
    return False


def _attribute_at_fault(module: nn.Module, make_copy: Callable[[Any], Any]) -> tuple[str, nn.Module, str, Any] | None:
    """Returns the first attribute that cannot be copied: its layer's path, that layer, its own path and its value."""
    for prefix, layer in module.named_modules():
        # `__getstate__` may leave an attribute out, so only a layer that cannot be copied is searched.
        if not _cannot_copy(layer, make_copy):
            continue
        if any(_cannot_copy(child, make_copy) for child in layer.children()):
            continue
        for path, value in vars(layer).items():
            if _cannot_copy(value, make_copy):
                while isinstance(value, (list, tuple, dict)):
                    items = value.items() if isinstance(value, dict) else enumerate(value)
                    inner = next((pair for pair in items if _cannot_copy(pair[1], make_copy)), None)
                    if inner is None:
                        break
                    path = f"{path}[{inner[0]!r}]"
                    value = inner[1]
                return prefix, layer, path, value
    return None


@contextlib.contextmanager
def _naming_attribute(module: nn.Module, make_copy: Callable[[Any], Any], participle: str) -> Iterator[None]:
    """Adds to a failure the attribute that cannot be copied, and the line that defines it if it is a function."""
    try:
        yield
    except CheckFailed as failure:
        if found := _attribute_at_fault(module, make_copy):
            prefix, layer, path, value = found
            owner = type(layer).__name__
            whole_path = f"{prefix}.{path}".lstrip(".")
            failure.details.append(f"the attribute {whole_path!r} of {owner} cannot be {participle}")
            failure.cause = f"{owner}.{path.partition('[')[0]} cannot be copied"
            failure.locate(submodule=prefix, culprit=owner if prefix else "")
            if code := getattr(getattr(value, "func", value), "__code__", None):
                # Many classes may hold the same lambda, and one change fixes them all.
                source = f"{code.co_filename}:{code.co_firstlineno}"
                failure.cause = f"the function at {source} cannot be copied"
                failure.locate(source=source)
        raise


@register_check("pickle", group="contract", devices="cpu", dtypes="one", weights="moved", lacks=lacks_module)
def check_pickle(trial: Trial) -> None:
    """A pickled and loaded copy behaves the same, and shares nothing with the original.

    Catches: a lock in an attribute.

    Message:

        pickling raised TypeError: cannot pickle '_thread.lock' object

    Fix: Leave it out in `__getstate__`, or use a function that has a name in place of a lambda.
    """
    module = trial.build()
    if any(map(parametrize.is_parametrized, module.modules())):
        raise Unsupported("torch saves a parametrized module through its state_dict only")
    with _naming_attribute(module, _pickled_and_loaded, "pickled"), must_work("pickling"):
        copied = _pickled_and_loaded(module)
    _require_independent_copy(trial, module, copied)


def _is_old_reparametrization(module: nn.Module) -> bool:
    """Whether a hook of `torch.nn.utils` recomputes a weight, as the old weight_norm and pruning do."""
    hooks = (hook for layer in module.modules() for table in hook_tables(layer) for hook in table.values())
    return any(type(hook).__module__.startswith("torch.nn.utils") for hook in hooks)


@register_check("deepcopy", group="contract", devices="cpu", dtypes="one", weights="moved", lacks=lacks_module)
def check_deepcopy(trial: Trial) -> None:
    """A deep copy behaves the same, and shares nothing with the original.

    Weight averaging and target networks rely on that.

    Catches: a closure over `self` in an attribute, through which the copy uses the original's weight.

    Message:

        output differs: worst at [2, 0], the copy -1.085, the original -0.8751 (allowed 1.5e-05; 20 of 20 elements)
        also: gradient of input 'x', gradient of parameter 'weight'
        backward gave no gradient at all for parameter 'weight'
        the copy still uses the original's 'weight' (a hook or closure that holds self?)

    Fix: Use a method in place of the closure or hook.
    """
    module = trial.build()
    if _is_old_reparametrization(module) and any(tensor.grad_fn for tensor in plain_tensors(module).values()):
        raise Unsupported("torch cannot deep-copy a module under the old weight_norm or under pruning")
    with _naming_attribute(module, copy.deepcopy, "copied"), must_work("copy.deepcopy"):
        copied = copy.deepcopy(module)
    _require_independent_copy(trial, module, copied)
