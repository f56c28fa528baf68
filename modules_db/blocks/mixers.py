"""Ways to mix positions without attention: a scan, a convolution and a pooling."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradspec import Causal, FunctionInput, Incremental, ModuleInput, Padding, randn
from modules_db.blocks._kit import STATES, WIDTH, block, real_positions, take_step


class ChunkedScan(nn.Module):
    """The recurrence `h = decay * h + x`, in parallel inside each chunk, with a decay that depends on the input."""

    def __init__(self, width: int, chunk: int) -> None:
        super().__init__()
        self.chunk = chunk
        self.gate = nn.Linear(width, width)

    def log_decays(self, x: Tensor) -> Tensor:
        """Bounded, so that the sum over a chunk cannot swamp a single step."""
        return -self.gate(x).sigmoid()

    def forward(self, x: Tensor) -> Tensor:
        return self.step(None, x)[0]

    def step(self, state: Tensor | None, x: Tensor) -> tuple[Tensor, Tensor]:
        wide = torch.promote_types(x.dtype, torch.float32)
        carried = torch.zeros_like(x[:, :1], dtype=wide) if state is None else state
        outputs = []
        for values, log_decays in zip(x.split(self.chunk, 1), self.log_decays(x).split(self.chunk, 1), strict=True):
            kept = log_decays.to(wide).cumsum(1).exp()
            outputs.append(kept * (carried + (values / kept).cumsum(1)))
            carried = outputs[-1][:, -1:]
        return torch.cat(outputs, 1).to(x.dtype), carried


class PlainScan(ChunkedScan):
    def forward(self, x: Tensor) -> Tensor:
        states = [torch.zeros_like(x[:, 0])]
        for value, decay in zip(x.unbind(1), self.log_decays(x).exp().unbind(1), strict=True):
            states.append(decay * states[-1] + value)
        return torch.stack(states[1:], 1)


class CausalConvolution(nn.Module):
    """Depthwise over the last few positions, as in front of a state-space layer."""

    def __init__(self, width: int, taps: int) -> None:
        super().__init__()
        self.taps = taps
        self.convolution = nn.Conv1d(width, width, taps, groups=width)

    def forward(self, x: Tensor) -> Tensor:
        return self.step(None, x)[0]

    def step(self, past: Tensor | None, x: Tensor) -> tuple[Tensor, Tensor]:
        extended = F.pad(x.mT, (self.taps - 1, 0)) if past is None else torch.cat([past, x.mT], -1)
        return F.silu(self.convolution(extended)).mT, extended[..., 1 - self.taps :]


class PlainCausalConvolution(CausalConvolution):
    def forward(self, x: Tensor) -> Tensor:
        windows = F.pad(x, (0, 0, self.taps - 1, 0)).unfold(1, self.taps, 1)
        summed = (windows * self.convolution.weight[:, 0]).sum(-1) + self.convolution.get_parameter("bias")
        return summed * summed.sigmoid()


class AttentionPooling(nn.Module):
    """One vector for each row: a learned weighting of its real positions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.score = nn.Linear(width, 1, bias=False)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        scores = self.score(x)
        scores = scores.masked_fill(~mask[..., None], torch.finfo(scores.dtype).min)
        return (scores.softmax(1) * x).sum(1)


class PlainAttentionPooling(AttentionPooling):
    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        rows = [row[is_real] for row, is_real in zip(x, mask, strict=True)]
        return torch.stack([self.score(row)[:, 0].softmax(0) @ row for row in rows])


def _pooling_samples(module_info: Any, device: Any, dtype: torch.dtype, requires_grad: bool, **_: Any) -> Any:
    x = torch.randn(3, 5, WIDTH, dtype=dtype, device=device, requires_grad=requires_grad)
    on_the_right = real_positions(5, 5, 3, 2).to(device)
    masks = {"right": on_the_right, "left": on_the_right.flip(1)}
    return [ModuleInput(FunctionInput(WIDTH), FunctionInput(x, mask), side) for side, mask in masks.items()]


_DECODES = [Causal(dim=1), Incremental(take_step, dim=1)]

entries = [
    block(ChunkedScan, init=(WIDTH, 4), inputs=randn(2, 10, WIDTH), twin=PlainScan, laws=_DECODES),
    block(
        CausalConvolution,
        init=(WIDTH, 3),
        inputs=STATES,
        twin=PlainCausalConvolution,
        dynamic_axes={"x": 1},
        laws=_DECODES,
    ),
    block(
        AttentionPooling, module_inputs_func=_pooling_samples, twin=PlainAttentionPooling, laws=Padding("mask", dim=1)
    ),
]
