"""Finds a tensor that forward saved for backward, and that something overwrote behind autograd's back."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gradspec._backends.autograd import custom_nodes, node_name, watching_backward
from gradspec._checks.gradients.helpers.backward_contract import RUNS_ONCE
from gradspec._core.errors import CheckFailed
from gradspec._core.faults import Kind
from gradspec._core.rng import generator, noise_like
from gradspec._core.tensors import detached_copy, is_plain, same_values
from gradspec._core.user_code import users_line
from gradspec._engine import ModuleFunction


def overwritten_saved_tensor(function: ModuleFunction) -> str | None:
    """Runs forward and backward again, and describes the first saved tensor that is overwritten, if any."""
    saved: list[tuple[Tensor, Tensor, str]] = []
    found: list[str] = []
    buffers = {buffer.data_ptr() for buffer in function.module.buffers() if is_plain(buffer)}

    def pack(tensor: Tensor) -> Tensor:
        # torch's own kernels fill some of what they save only afterwards, and running statistics always change.
        if is_plain(tensor) and tensor.requires_grad and tensor.data_ptr() not in buffers:
            saved.append((tensor.detach(), tensor.detach().clone(), users_line()))
        return tensor.detach()

    def look(culprit: str) -> None:
        for tensor, before, line in saved:
            if not found and not same_values(tensor, before):
                place = f" at {line}" if line else ""
                found.append(f"{culprit} overwrites a tensor of shape {tuple(tensor.shape)} that was saved{place}")

    def watch(node: Any, backward: Callable[..., Any], cotangents: Sequence[Any]) -> Any:
        result = backward(*cotangents)
        look(node_name(node))
        return result

    with contextlib.suppress(CheckFailed):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            forward = function.forward([value.clone() for value in function.values])
        look("forward")
        with watching_backward(custom_nodes(forward.results), watch):
            forward.pull([torch.ones_like(output) for output in forward.outputs])
    return found[0] if found else None


def _overwritten_buffer(function: ModuleFunction) -> tuple[str, str] | None:
    """Returns the name of a buffer that forward saves for backward and then changes, and the line that saves it."""
    saved: list[tuple[str, Tensor, Tensor, str]] = []
    function.restart()
    # batch_norm saves its running statistics too, and does not read them in train mode.
    names = {
        buffer.untyped_storage().data_ptr(): name
        for name, buffer in function.module.named_buffers()
        if is_plain(buffer) and buffer.numel() and "running_" not in name
    }

    def pack(tensor: Tensor) -> Tensor:
        if is_plain(tensor) and (name := names.get(tensor.untyped_storage().data_ptr())):
            saved.append((name, tensor.detach(), tensor.detach().clone(), users_line()))
        return tensor.detach()

    with contextlib.suppress(CheckFailed), torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        function.forward([value.clone() for value in function.values])
    changed = [(name, line) for name, tensor, before, line in saved if not same_values(tensor, before)]
    return changed[0] if changed and _depends_on_overwrites(function) else None


def _depends_on_overwrites(function: ModuleFunction) -> bool:
    """Whether backward gives other gradients if forward saves copies of its tensors."""

    def gradients(pack: Callable[[Tensor], Tensor]) -> list[Tensor]:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            forward = function.forward([value.clone() for value in function.values])
        source = generator(function.case.seed, "overwrites")
        found = forward.pull([noise_like(output, source) for output in forward.outputs])
        return [gradient for gradient in found if gradient is not None]

    with contextlib.suppress(CheckFailed):
        return not all(map(same_values, gradients(Tensor.detach), gradients(detached_copy)))
    return False


@contextmanager
def naming_overwritten_buffer(function: ModuleFunction) -> Iterator[None]:
    """Adds to a wrong gradient that forward updates a buffer which backward still needs, as a moving average may."""
    try:
        yield
    except CheckFailed as failure:
        is_unexplained = failure.kind is Kind.WRONG_GRADIENT and not failure.cause and not function.case.device.lazy
        if is_unexplained and (found := _overwritten_buffer(function)):
            name, line = found
            failure.details.append(f"forward changes the buffer {name!r} after saving it for backward; save a clone")
            if line:
                failure.cause = f"a buffer that is saved at {line} is overwritten"
                failure.locate(source=line)
        raise


@contextmanager
def blaming_overwrites(function: ModuleFunction) -> Iterator[None]:
    """Reports an overwritten saved tensor in place of the many wrong gradients that it causes."""
    try:
        yield
    except CheckFailed as failure:
        if failure.kind not in (Kind.WRONG_GRADIENT, Kind.MISSING_GRADIENT) or function.case.device.lazy:
            raise
        if (cause := overwritten_saved_tensor(function)) is None:
            raise
        blamed = CheckFailed(cause, f"as a result, {failure.headline}", tensor=failure.tensor)
        blamed.tensors = failure.tensors
        # That option allows backward to use up what was saved. It is no answer to a forward that spoils it.
        if function.case.entry.backward.repeatable and not cause.startswith("forward "):
            blamed.suggestion = RUNS_ONCE
        blamed.locate(source=cause.partition(" was saved at ")[2])
        raise blamed from None
