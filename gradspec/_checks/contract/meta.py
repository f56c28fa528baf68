"""`meta_init` and `meta_load`: the way in which large models are made and loaded."""

from __future__ import annotations

import torch
from torch import nn

from gradspec._checks.contract.reach import meta_arguments, naming_plain_tensors, not_on_meta, require_each
from gradspec._checks.registry import register_check
from gradspec._checks.shared.facts import lacks_module
from gradspec._core.dtypes import is_inexact
from gradspec._core.errors import CheckFailed, NotApplicable, explaining, listed, must_work, within
from gradspec._engine import Trial
from gradspec._engine.observation import OUTPUT
from gradspec._modules.attributes import is_lazy, registered_tensors, stored_state


def _made_on_meta(trial: Trial) -> tuple[nn.Module, nn.Module]:
    """An instance made on the meta device and then given memory that holds NaN, and an ordinary one."""
    if trial.subject.constructor.is_instance:
        raise NotApplicable("it needs a constructor, and there is only an instance")
    if is_lazy(trial.subject.constructor.build(materialize=False)):
        raise NotApplicable("a lazy module has no shapes before its first call")
    ordinary = trial.build()
    call = meta_arguments(trial)
    complex_weights = (
        {"dtype": trial.dtype} if trial.dtype.is_complex and trial.subject.constructor.takes("dtype") else {}
    )
    with must_work("the constructor under torch.device('meta')"), torch.device("meta"):
        module = trial.subject.constructor.construct(0, call, **complex_weights)
    require_each(registered_tensors(module), "under torch.device('meta')", not_on_meta)
    with must_work("to_empty"):
        trial.subject.constructor.prepare(module.to_empty(device="cpu"))
    real = registered_tensors(ordinary)
    for name, tensor in registered_tensors(module).items():
        if tensor.is_meta:
            raise CheckFailed(f"after to_empty, {name!r} is still on the meta device", tensor=name)
        dtype = real[name].dtype if name in real else tensor.dtype
        tensor.data = torch.full_like(tensor, torch.nan if is_inexact(dtype) else 0, dtype=dtype)
    return module, ordinary


def _require_works_from_meta(trial: Trial, module: nn.Module, ordinary: nn.Module) -> None:
    expected = trial.observe(ordinary, order=None).only(OUTPUT)
    with naming_plain_tensors(module, lambda tensor: "meta" if tensor.is_meta else None):
        trial.compare(trial.observe(module, order=None), expected, ("from meta", "ordinary"))


@register_check("meta_init", group="contract", devices="cpu", dtypes="one", weights="moved", lacks=lacks_module)
def check_meta_init(trial: Trial) -> None:
    """A module made on the meta device works once `to_empty` has given it memory and it has values.

    Catches: a tensor in a plain attribute, which stays on the meta device.

    Message:

        made on the meta device, then given memory and values: forward raised RuntimeError: Tensor on device meta is not
        on the expected device cpu!

    Fix: Use `register_buffer`, and name no device in the constructor. A buffer follows `.bfloat16()`, so compute in
    forward what must stay in float32, such as rotary frequencies.
    """
    module, ordinary = _made_on_meta(trial)
    values = registered_tensors(ordinary)
    for name, tensor in registered_tensors(module).items():
        if name not in values or values[name].shape != tensor.shape:
            raise CheckFailed(
                f"made on the meta device, {name!r} has shape {tuple(tensor.shape)}, unlike otherwise", tensor=name
            )
        tensor.data = values[name].detach().clone()
    with within("made on the meta device, then given memory and values"):
        _require_works_from_meta(trial, module, ordinary)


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
    module, ordinary = _made_on_meta(trial)
    state = stored_state(ordinary)
    lost = [name for name in registered_tensors(module) if name not in state]
    hints = [f"not in the state_dict, so never filled: {listed(lost)}"] if lost else []
    with within("made on the meta device, then loaded"), explaining(*hints):
        with must_work("load_state_dict"):
            module.load_state_dict(state)
        _require_works_from_meta(trial, module, ordinary)
