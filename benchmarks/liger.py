"""Liger's softmax and cross entropy, against torch's. Without a GPU they run under Triton's interpreter.

pip install --no-deps liger-kernel && gradspec run benchmarks/liger.py --check kernels,grad,noncontiguous
"""

import os

import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction
from liger_kernel.ops.softmax import LigerSoftmaxFunction

from gradspec import Backward, FunctionInfo, randint, randn


def softmax(x):
    return LigerSoftmaxFunction.apply(x)


def cross_entropy(logits, target):
    """It writes the gradient into the logits, which are then used up."""
    return LigerCrossEntropyFunction.apply(logits, target, None)[0]


entries = [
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
