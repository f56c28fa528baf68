"""Steps of training, as a user's loop makes them."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from gradspec._core import trees
from gradspec._core.calls import FunctionInput, invoke, map_call
from gradspec._core.errors import must_work
from gradspec._core.rng import seed_globals
from gradspec._core.tensors import dense, is_plain, largest, writable
from gradspec._harness.observer import cotangent_for, sent_to
from gradspec._harness.trial import Trial

_LEARNING_RATE = 0.02


def forward_and_backward(trial: Trial, module: nn.Module, call: FunctionInput, step: int) -> list[Tensor]:
    """Leaves new gradients in the parameters' `.grad`, and frees the graph's buffers. Returns the outputs."""
    module.zero_grad()
    seed_globals(trial.seed + step)
    trial.device.seed(trial.seed + step)
    passed = map_call(lambda tensor: writable(tensor) if is_plain(tensor) else tensor, sent_to(trial.place, call))
    with must_work("forward"):
        outputs = [dense(each) for each in trees.tensors(invoke(module, passed)) if each.requires_grad]
    cotangents = [cotangent_for(each, trial.seed + step, (str(at),)).to(each.device) for at, each in enumerate(outputs)]
    with must_work("backward"):
        torch.autograd.backward(outputs, cotangents)
    return outputs


def update_weights(module: nn.Module) -> None:
    """A step of descent of one size for each tensor, so that neither a tiny nor a huge gradient spoils it."""
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.grad is not None and is_plain(parameter):
                gradient = dense(parameter.grad).nan_to_num(0.0, 0.0, 0.0)
                parameter.sub_(gradient / (largest(gradient) or 1.0), alpha=_LEARNING_RATE)
