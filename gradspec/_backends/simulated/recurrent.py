"""Recurrent layers on the simulated device. torch expects fused cells of every accelerator."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def lstm_cell(
    from_input: Tensor, from_hidden: Tensor, cell: Tensor, input_bias: Any = None, hidden_bias: Any = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the next hidden state, the next cell state, and a workspace that nothing reads."""
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=1)
    next_cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * next_cell.tanh(), next_cell, gates


def gru_cell(
    from_input: Tensor, from_hidden: Tensor, hidden: Tensor, input_bias: Any = None, hidden_bias: Any = None
) -> tuple[Tensor, Tensor]:
    """Return the next hidden state, and a workspace that nothing reads."""
    input_reset, input_update, input_candidate = _biased(from_input, input_bias).chunk(3, dim=1)
    hidden_reset, hidden_update, hidden_candidate = _biased(from_hidden, hidden_bias).chunk(3, dim=1)
    reset = torch.sigmoid(input_reset + hidden_reset)
    update = torch.sigmoid(input_update + hidden_update)
    candidate = torch.tanh(input_candidate + reset * hidden_candidate)
    return (1 - update) * candidate + update * hidden, candidate


def _reject_backward(_cotangent: Tensor) -> None:
    raise RuntimeError("cudnn RNN backward can only be called in training mode")


def with_cudnns_limit(operator: Any, /, *args: Any) -> tuple[Tensor, ...]:
    """Run a whole recurrent layer. As with cuDNN, it has no backward in eval mode unless cuDNN is turned off."""
    # Not `operator.decompose`, which prefers torch's decomposition in Python. That one has no dropout between layers.
    outputs = operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args)
    arguments = dict(zip((formal.name for formal in operator._schema.arguments), args, strict=True))
    if not arguments["train"] and torch._C._get_cudnn_enabled():
        for output in outputs:
            if output.requires_grad:
                output.register_hook(_reject_backward)
    return outputs
