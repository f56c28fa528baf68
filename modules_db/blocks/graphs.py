"""Blocks for graphs."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradspec import FunctionInput, ModuleInput
from modules_db.blocks._kit import WIDTH, block


class MessagePassing(nn.Module):
    """Each node adds the mean, the largest or the sum of what its neighbours send. One with none adds nothing."""

    def __init__(self, width: int, reduction: str) -> None:
        super().__init__()
        self.reduction = reduction
        self.message = nn.Linear(width, width)

    def forward(self, nodes: Tensor, senders: Tensor, receivers: Tensor) -> Tensor:
        messages = self.message(nodes)[senders]
        places = receivers[:, None].expand_as(messages)
        received = messages.new_zeros(nodes.shape).scatter_reduce(
            0, places, messages, self.reduction, include_self=False
        )
        return nodes + received


class PlainMessagePassing(MessagePassing):
    def forward(self, nodes: Tensor, senders: Tensor, receivers: Tensor) -> Tensor:
        messages = self.message(nodes)[senders]
        inboxes = [messages[receivers == node] for node in range(len(nodes))]
        padded = [inbox if len(inbox) else F.pad(inbox, (0, 0, 0, 1)) for inbox in inboxes]
        return nodes + torch.stack([getattr(inbox, self.reduction)(0) for inbox in padded])


def _samples(module_info: Any, device: Any, dtype: torch.dtype, requires_grad: bool, **_: Any) -> Any:
    nodes = torch.randn(5, WIDTH, dtype=dtype, device=device, requires_grad=requires_grad)
    senders = torch.tensor([1, 2, 3, 0, 4, 2, 0], device=device)
    receivers = torch.tensor([0, 0, 0, 1, 1, 3, 4], device=device)
    call = FunctionInput(nodes, senders, receivers)
    return [ModuleInput(FunctionInput(WIDTH, reduction), call, reduction) for reduction in ("mean", "amax", "sum")]


entries = [block(MessagePassing, module_inputs_func=_samples, twin=PlainMessagePassing, batch_dim=None)]
