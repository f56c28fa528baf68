"""A Triton kernel, compared with a plain function. Without a GPU it runs under Triton's interpreter.

gradspec run examples/triton_kernel.py --check kernels,grad
"""

import os

import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it when it is imported.

import triton
import triton.language as tl

from gradspec import FunctionInfo, randn

BLOCK = 32


@triton.jit
def gate_kernel(gate, up, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    g = tl.load(gate + at, mask=inside).to(tl.float32)
    u = tl.load(up + at, mask=inside).to(tl.float32)
    tl.store(out + at, g * tl.sigmoid(g) * u, mask=inside)


@triton.jit
def gate_backward_kernel(gate, up, d_out, d_gate, d_up, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    g = tl.load(gate + at, mask=inside).to(tl.float32)
    u = tl.load(up + at, mask=inside).to(tl.float32)
    d = tl.load(d_out + at, mask=inside).to(tl.float32)
    s = tl.sigmoid(g)
    tl.store(d_gate + at, d * u * s * (1 + g * (1 - s)), mask=inside)
    tl.store(d_up + at, d * g * s, mask=inside)


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up, backward_blocks):
        gate = gate.contiguous()
        up = up.contiguous()
        out = torch.empty_like(gate)
        gate_kernel[(triton.cdiv(gate.numel(), BLOCK),)](gate, up, out, gate.numel(), BLOCK)
        ctx.save_for_backward(gate, up)
        ctx.blocks = backward_blocks(gate.numel(), BLOCK)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, d_out):
        gate, up = ctx.saved_tensors
        d_gate = torch.zeros_like(gate)
        d_up = torch.zeros_like(up)
        gate_backward_kernel[(ctx.blocks,)](gate, up, d_out.contiguous(), d_gate, d_up, gate.numel(), BLOCK)
        return d_gate, d_up, None


def swiglu(gate, up):
    return SwiGLU.apply(gate, up, triton.cdiv)


def swiglu_without_tail(gate, up):
    """Its backward rounds the number of blocks down, which the sample's 64 elements do not show."""
    return SwiGLU.apply(gate, up, lambda count, block: max(1, count // block))


def plain_swiglu(gate, up):
    return torch.nn.functional.silu(gate) * up


entries = [
    FunctionInfo(
        kernel, inputs=(randn(16, 4), randn(16, 4)), batch_dim=0, dtypes=["float32", "float16"], twin=plain_swiglu
    )
    for kernel in (swiglu, swiglu_without_tail)
]
