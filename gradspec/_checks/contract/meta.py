"""`meta_init` and `meta_load`: the way in which large models are made and loaded."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType

import torch
from torch import Tensor, nn

from gradspec._backends.allocations import FillNewMemory
from gradspec._checks.contract.reach import meta_arguments, naming_plain_tensors, not_on_meta, require_each
from gradspec._checks.registry import register_check
from gradspec._checks.shared.facts import lacks_module
from gradspec._core.calls import FunctionInput, call_tensors
from gradspec._core.dtypes import is_inexact
from gradspec._core.errors import CheckFailed, NotApplicable, explaining, listed, must_work, within
from gradspec._core.tensors import is_plain
from gradspec._core.user_code import is_users_file
from gradspec._engine import Trial
from gradspec._engine.observation import OUTPUT, Observation
from gradspec._modules.attributes import is_lazy, registered_tensors, stored_state

# Marks unwritten integer memory. It fits every integer dtype, and no index table or counter is this value throughout.
_UNWRITTEN_INTEGER = 113


def _failure_of(names: list[str], summary: str, *details: str) -> CheckFailed:
    """Return a failure that concerns these tensors."""
    failure = CheckFailed(summary, *details, tensor=names[0])
    failure.tensors = tuple(names)
    return failure


def _users_methods(module: nn.Module, name: str) -> list[CodeType]:
    """Return the code of each method of this name that the module's classes define outside torch, nearest first."""
    methods = [inspect.unwrap(vars(cls)[name]) for cls in type(module).__mro__ if name in vars(cls)]
    codes = [method.__code__ for method in methods if inspect.isfunction(method)]
    return [code for code in codes if is_users_file(code.co_filename)]


def _claims_meta_device(module: nn.Module) -> bool:
    """Whether the author wrote the class for the meta device: it overrides `to_empty`, or its setup asks about it."""
    setup = _users_methods(module, "__init__") + _users_methods(module, "reset_parameters")
    asks = any("is_meta" in code.co_names or "meta" in code.co_consts for code in setup)
    return asks or bool(_users_methods(module, "to_empty"))


def _ordinary_instance(trial: Trial) -> nn.Module:
    """Build the instance that the one from the meta device is compared with."""
    if trial.constructor.is_instance:
        raise NotApplicable("it needs a constructor, and there is only an instance")
    if is_lazy(trial.constructor.build(materialize=False)):
        raise NotApplicable("a lazy module has no shapes before its first call")
    return trial.build()


def _construct_on_meta(trial: Trial, call: FunctionInput) -> nn.Module:
    """Run the constructor under `torch.device("meta")`, and require that all its tensors are there."""
    constructor = trial.constructor
    overrides = {"dtype": trial.dtype} if trial.dtype.is_complex and constructor.takes("dtype") else {}
    with must_work("the constructor under torch.device('meta')"), torch.device("meta"):
        module = constructor.construct(0, call, **overrides)
    require_each(registered_tensors(module), "under torch.device('meta')", not_on_meta)
    return module


def _give_memory(trial: Trial, module: nn.Module, ordinary: nn.Module) -> None:
    """Call `to_empty`, and fill the new memory with NaN, or with zeros where the dtype has no NaN."""
    with must_work("to_empty"):
        returned = module.to_empty(device=trial.case.place)
    if not isinstance(returned, nn.Module):
        raise CheckFailed(
            f"to_empty returned {returned!r:.40} instead of the module",
            "an override of `to_empty` or `_apply` must end with `return self`",
        )
    trial.constructor.prepare(module)
    ordinary_tensors = registered_tensors(ordinary)
    tensors = registered_tensors(module)
    if left := [name for name, tensor in tensors.items() if tensor.is_meta]:
        raise _failure_of(left, f"after to_empty, {left[0]!r} is still on the meta device")
    for name, tensor in tensors.items():
        dtype = ordinary_tensors.get(name, tensor).dtype
        tensor.data = torch.full_like(tensor, torch.nan if is_inexact(dtype) else 0, dtype=dtype)


def _copy_values(module: nn.Module, ordinary: nn.Module) -> None:
    """Give each parameter and buffer the values that it has in the ordinary instance."""
    values = registered_tensors(ordinary)
    tensors = registered_tensors(module)
    if wrong := [name for name, tensor in tensors.items() if name not in values or values[name].shape != tensor.shape]:
        shape = tuple(tensors[wrong[0]].shape)
        raise _failure_of(wrong, f"made on the meta device, {wrong[0]!r} has shape {shape}, unlike otherwise")
    for name, tensor in tensors.items():
        tensor.data = values[name].detach().clone()


def _require_same_outputs(trial: Trial, module: nn.Module, expected: Observation) -> None:
    with naming_plain_tensors(module, lambda tensor: "meta" if tensor.is_meta else None):
        trial.compare(trial.observe(module, order=None), expected, ("from meta", "ordinary"))


def _can_be_marked(tensor: Tensor) -> bool:
    """A mask has no value that could stand for unwritten memory."""
    return is_plain(tensor) and not tensor.is_meta and tensor.numel() > 0 and tensor.dtype != torch.bool


def _mark_unwritten(tensor: Tensor) -> None:
    if _can_be_marked(tensor):
        tensor.detach().fill_(torch.nan if is_inexact(tensor.dtype) else _UNWRITTEN_INTEGER)


def _is_unwritten(tensor: Tensor, ordinary: Tensor) -> bool:
    """Whether the tensor still has the mark of `_mark_unwritten` where the ordinary one does not."""
    if not _can_be_marked(tensor) or tensor.shape != ordinary.shape:
        return False
    tensor, ordinary = tensor.detach().cpu(), ordinary.detach().cpu()
    if is_inexact(tensor.dtype):
        return bool((tensor.isnan() & ~ordinary.isnan()).any())
    return bool(((tensor == _UNWRITTEN_INTEGER) & (ordinary != _UNWRITTEN_INTEGER)).all())


def _can_reset(module: nn.Module) -> bool:
    """Whether it has a `reset_parameters` that takes no arguments, which is how FSDP calls it."""
    try:
        inspect.signature(getattr(module, "reset_parameters", None)).bind()  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return False
    return True


def _own_tensors(prefix: str, layer: nn.Module) -> dict[str, Tensor]:
    """Return the layer's parameters and buffers by full name, without those of its sublayers."""
    tensors: dict[str, Tensor] = dict(layer.named_parameters(prefix, recurse=False))
    tensors.update(layer.named_buffers(prefix, recurse=False))
    for name, child in layer.named_children():
        if isinstance(child, (nn.ParameterList, nn.ParameterDict)):
            tensors.update(child.named_parameters(f"{prefix}.{name}".lstrip("."), recurse=False))
    return tensors


def _require_reset_fills(module: nn.Module, ordinary: nn.Module, given: set[str]) -> None:
    """Require that each `reset_parameters` outside torch writes all tensors of its own layer.

    `given` names the tensors that were passed to the constructor. They belong to the caller.
    """
    layers = {prefix: layer for prefix, layer in module.named_modules() if _can_reset(layer)}
    checked = {prefix: layer for prefix, layer in layers.items() if _users_methods(layer, "reset_parameters")}
    if not checked:
        return
    for tensor in registered_tensors(module).values():
        _mark_unwritten(tensor)
    # Sublayers come first, as in construction, so that a parent may compute its tensors from theirs.
    with must_work("reset_parameters after to_empty"), torch.no_grad():
        for layer in reversed(layers.values()):
            layer.reset_parameters()
    expected = registered_tensors(ordinary)
    for prefix, layer in checked.items():
        tensors = {name: tensor for name, tensor in _own_tensors(prefix, layer).items() if name not in given}
        unwritten = [name for name in tensors if name in expected and _is_unwritten(tensors[name], expected[name])]
        if unwritten:
            failure = _failure_of(
                unwritten,
                f"after to_empty, {type(layer).__name__}.reset_parameters does not fill {listed(map(repr, unwritten))}",
                "FSDP initialises a module from the meta device in this way, and would train on uninitialised memory",
            )
            code = _users_methods(layer, "reset_parameters")[0]
            failure.locate(source=f"{code.co_filename}:{code.co_firstlineno}")
            raise failure


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """A context in which new parameters go to the meta device, while buffers stay where they are made."""

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


def _require_buffers_beside_meta_parameters(trial: Trial, ordinary: nn.Module) -> None:
    """Require that buffers which no checkpoint holds are filled when only the parameters are on the meta device.

    accelerate's `init_empty_weights` builds models in this way. A constructor that skips its initialisation because a
    parameter is on the meta device then leaves such buffers unwritten.
    """
    saved = ordinary.state_dict().keys()
    unsaved = {name: buffer for name, buffer in ordinary.named_buffers() if name not in saved}
    if not unsaved:
        return
    marking = FillNewMemory(_mark_unwritten)
    with must_work("the constructor with its parameters on meta"), _parameters_on_meta(), marking:
        buffers = dict(trial.constructor.construct().named_buffers())
    if unwritten := [name for name in unsaved if name in buffers and _is_unwritten(buffers[name], unsaved[name])]:
        raise _failure_of(
            unwritten,
            f"with only the parameters on the meta device, nothing fills {listed(map(repr, unwritten))}",
            "`init_empty_weights` builds models in this way, and the state_dict does not hold these buffers",
        )


def _require_works_from_meta(trial: Trial, ordinary: nn.Module, expected: Observation) -> None:
    call = meta_arguments(trial)
    module = _construct_on_meta(trial, call)
    arguments = set(map(id, call_tensors(call)))
    given = {name for name, tensor in registered_tensors(module).items() if id(tensor) in arguments}
    _give_memory(trial, module, ordinary)
    _copy_values(module, ordinary)
    with within("made on the meta device, then given memory and values"):
        _require_same_outputs(trial, module, expected)
    _require_reset_fills(module, ordinary, given)
    if _claims_meta_device(ordinary):
        _require_buffers_beside_meta_parameters(trial, ordinary)


@register_check("meta_init", group="contract", devices="cpu", dtypes="one", weights="moved", lacks=lacks_module)
def check_meta_init(trial: Trial) -> None:
    """A module made on the meta device works once `to_empty` has given it memory and it has values.

    A class that defines `reset_parameters` must fill all of its own parameters and buffers there, as FSDP needs. For a
    lenient entry a finding is only a warning, unless the class overrides `to_empty`, or asks about the meta device in
    its constructor or in `reset_parameters`.

    Catches: a tensor in a plain attribute, which stays on the meta device.

    Message:

        made on the meta device, then given memory and values: forward raised RuntimeError: Tensor on device meta is not
        on the expected device cpu!

    Fix: Use `register_buffer`, and name no device in the constructor. A buffer follows `.bfloat16()`, so compute in
    forward what must stay in float32, such as rotary frequencies.
    """
    ordinary = _ordinary_instance(trial)
    expected = trial.observe(ordinary, order=None).only(OUTPUT)
    try:
        _require_works_from_meta(trial, ordinary, expected)
    except CheckFailed as failure:
        if _claims_meta_device(ordinary):
            raise
        trial.fail_unless_lenient(failure)


@register_check("meta_load", group="thorough", devices="cpu", dtypes="one", weights="moved", lacks=lacks_module)
def check_meta_load(trial: Trial) -> None:
    """Construction on the meta device, `to_empty` and `load_state_dict` reproduce the outputs.

    Catches: a buffer that is not persistent, such as a table of frequencies, which nothing fills again.

    Message:

        made on the meta device, then loaded: output differs: worst at [0, 0], from meta nan, ordinary 0 (allowed
        3.4e-05; 20 of 20 elements)
        not in the state_dict, so never filled: scale

    Fix: Make it persistent, or compute it in forward.
    """
    ordinary = _ordinary_instance(trial)
    expected = trial.observe(ordinary, order=None).only(OUTPUT)
    module = _construct_on_meta(trial, meta_arguments(trial))
    _give_memory(trial, module, ordinary)
    state = stored_state(ordinary)
    lost = [name for name in registered_tensors(module) if name not in state]
    hints = [f"not in the state_dict, so never filled: {listed(lost)}"] if lost else []
    with within("made on the meta device, then loaded"), explaining(*hints):
        with must_work("load_state_dict"):
            module.load_state_dict(state)
        _require_same_outputs(trial, module, expected)
