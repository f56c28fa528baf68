"""Kernels of Liger and of flash-linear-attention, against plain torch. Without a GPU, Triton's interpreter runs them.

pip install liger-kernel fla-core && gradspec run benchmarks/triton_libraries.py --check kernels,grad,noncontiguous
"""

import os

import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
    from triton.runtime.autotuner import Autotuner

    Autotuner._bench = lambda *_, **__: [0, 0, 0]  # Timing a kernel needs a GPU, so the first configuration wins.

from fla.modules.activations import swish
from fla.modules.norm.l2norm import l2norm
from fla.modules.token_shift import token_shift
from fla.ops.hgrn import fused_recurrent_hgrn
from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction
from liger_kernel.ops.softmax import LigerSoftmaxFunction

from gradspec import Backward, FunctionInfo, rand, randint, randn


def softmax(x):
    return LigerSoftmaxFunction.apply(x)


def cross_entropy(logits, target):
    """It writes the gradient into the logits, which are then used up."""
    return LigerCrossEntropyFunction.apply(logits, target, None)[0]


def hgrn(x, log_decay):
    return fused_recurrent_hgrn(x, log_decay)[0]


def plain_hgrn(x, log_decay):
    states = [torch.zeros_like(x[:, 0])]
    for value, decay in zip(x.unbind(1), log_decay.exp().unbind(1), strict=True):
        states.append(decay * states[-1] + value)
    return torch.stack(states[1:], 1)


def plain_token_shift(x):
    return torch.nn.functional.pad(x, (0, 0, 1, -1)) - x


def plain_l2norm(x):
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


SEQUENCE = randn(1, 6, 8)
entries = [
    FunctionInfo(swish, name="swish", inputs=randn(4, 20), dtypes="float32", twin=torch.nn.functional.silu),
    FunctionInfo(l2norm, inputs=randn(4, 20), dtypes="float32", twin=plain_l2norm),
    FunctionInfo(token_shift, inputs=SEQUENCE, dtypes="float32", twin=plain_token_shift),
    FunctionInfo(hgrn, inputs=(SEQUENCE, rand(1, 6, 8, low=-2, high=0)), dtypes="float32", twin=plain_hgrn),
    FunctionInfo(
        softmax, inputs=randn(4, 20), dtypes=["float32", "float16"], twin=lambda x: x.softmax(-1), dynamic_axes={"x": 1}
    ),
    FunctionInfo(
        cross_entropy,
        inputs=(randn(4, 20), randint(4, high=20)),
        dtypes="float32",
        twin=torch.nn.functional.cross_entropy,
        inplace=True,
        backward=Backward(repeatable=False),
    ),
]
