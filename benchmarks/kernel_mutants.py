"""Right and wrong kernels for five plain functions, in the dtypes that ship."""

import functools

import torch
import torch.nn.functional as F

from gradspec import randn

ROWS = 32
_X = randn(ROWS, 256)
#: For each name, the twin and its inputs.
TWINS = {
    "rms_norm": (lambda x, w: x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * w, (_X, randn(256))),
    "layer_norm": (lambda x, w: F.layer_norm(x, (256,)) * w, (_X, randn(256))),
    "softmax": (lambda x: x.softmax(-1), (_X,)),
    "swiglu": (lambda x, up: F.silu(x) * up, (_X, randn(ROWS, 256))),
    "matmul": (lambda x, w: x @ w, (_X, randn(256, 8))),
}


def _in_dtype(function, dtype):
    return lambda *inputs: function(*(each.to(dtype) for each in inputs)).to(inputs[0].dtype)


def _sum_in_blocks(x, block):
    return sum(part.sum(-1, keepdim=True) for part in x.split(block, -1))


def _fused(name, block=64, eps=1e-5, is_stable=True):
    """The same function as a kernel would compute it: in blocks."""

    def mean(x):
        return _sum_in_blocks(x, block) / x.shape[-1]

    def layer_norm(x, w):
        centred = x - mean(x)
        variance = mean(centred * centred) if is_stable else mean(x * x) - mean(x) ** 2
        return centred / (variance + eps).sqrt() * w

    def softmax(x):
        exponentials = (x - x.detach().amax(-1, keepdim=True) if is_stable else x).exp()
        return exponentials / _sum_in_blocks(exponentials, block)

    return {
        "rms_norm": lambda x, w: x / (mean(x * x) + eps).sqrt() * w,
        "layer_norm": layer_norm,
        "softmax": softmax,
        "swiglu": lambda x, up: (x * x.sigmoid() if is_stable else x * x.exp() / (1 + x.exp())) * up,
        "matmul": lambda x, w: sum(map(torch.mm, x.split(block, 1), w.split(block))),
    }[name]


def _with_gradient(change, tensor):
    tensor = tensor.clone()
    if tensor.requires_grad:
        tensor.register_hook(lambda gradient: None if gradient is None else change(gradient))
    return tensor


def _first_rows(tensor):
    return tensor * (torch.arange(len(tensor)) < ROWS)[:, None]


def _without_last_column(tensor):
    return tensor * (torch.arange(tensor.shape[-1]) < tensor.shape[-1] - 1)


def right_kernels(name):
    yield "in float32, in blocks of 64", _in_dtype(_fused(name), torch.float32)
    yield "in float32, in blocks of 16", _in_dtype(_fused(name, block=16), torch.float32)
    yield "in float64", _in_dtype(_fused(name), torch.float64)


def wrong_kernels(name, dtype):
    right = _in_dtype(_fused(name), torch.float32)
    faint = 1 + max(8 * torch.finfo(dtype).eps, 1e-4)
    changes = {
        "a faint scale": lambda each: each * faint,
        "a dropped tail": _first_rows,
        "a dropped column": _without_last_column,
    }

    def in_forward(change, *inputs):
        return change(right(*inputs))

    def in_backward(change, x, *others):
        return right(_with_gradient(change, x), *others)

    for kind, change in changes.items():
        yield kind, functools.partial(in_forward, change)
        yield kind, functools.partial(in_backward, change)
    if dtype != torch.bfloat16:
        yield "lower precision", _in_dtype(right, torch.float16 if dtype == torch.float32 else torch.bfloat16)
    if dtype != torch.float32 and name != "swiglu":
        yield "a sum kept in half precision", _fused(name, block=1)
    if name.endswith("norm"):
        yield "an ignored epsilon", _in_dtype(_fused(name, eps=0), torch.float32)
    if name in ("softmax", "swiglu") or (name == "layer_norm" and dtype == torch.float32):
        yield "an unstable formula", _in_dtype(_fused(name, is_stable=False), torch.float32)
