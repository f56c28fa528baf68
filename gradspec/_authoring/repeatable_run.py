"""Builds and runs a recorded sample once, in a way that gives the same numbers each time."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from gradspec._authoring.sampling.attempts import built
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, call_tensors, invoke, map_call
from gradspec._core.rng import seed_globals
from gradspec._spec.short_form import materialize


def new_module(maker: Any, init: FunctionInput, dtype: torch.dtype) -> nn.Module:
    """Build the module from arguments that may hold specs."""
    return built(maker, init, dtype)


def outputs_of(module: nn.Module, inputs: FunctionInput, dtype: torch.dtype) -> tuple[list[Tensor], list[Tensor]]:
    """Call the module, and return its output tensors and the inputs and weights that require a gradient."""
    seed_globals(1)
    call = materialize(inputs, "cpu", dtype, requires_grad=True)
    outputs = trees.tensors(invoke(module, map_call(torch.clone, call)))
    return outputs, [tensor for tensor in (*call_tensors(call), *module.parameters()) if tensor.requires_grad]
