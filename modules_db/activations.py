"""Elementwise functions, and softmax."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from gradspec import Autodiff, ModuleInfo
from modules_db._kit import NO_FLOAT16, REAL_AND_COMPLEX, Maker, Reference, Sample, call, entry, refuses, sample, takes

_SELU_SCALE = 1.0507009873554805
SELU_ALPHA = 1.6732632423543772
_FLAT_BELOW_ZERO = (nn.ReLU, nn.ReLU6, nn.Threshold)
SELU_FLOOR = -_SELU_SCALE * SELU_ALPHA


def _elementwise(
    module_cls: Any,
    reference: Reference,
    init: tuple[Any, ...] = (),
    options: dict[str, Any] | None = None,
    **more: Any,
) -> ModuleInfo:
    def samples(t: Maker) -> dict[str, Sample]:
        changed = (options or {}) | ({"inplace": True} if takes(module_cls, "inplace") else {})
        # Wide enough to reach every piece of a piecewise function, and with both signs for any seed.
        # Its shape is not the default sample's, since XLA's cache of graphs confuses two values of CELU's alpha.
        spread = t.of(t.fixed(2, 5, 3, low=0.1, high=4) * t.signs(2, 5, 3))
        reach = 8 if module_cls is nn.ReLU6 else 4
        # On the side where the function has a slope of its own.
        scalar = t(low=0.6, high=1.5) if module_cls in _FLAT_BELOW_ZERO else t(low=-1.5, high=-0.6)
        return {
            "default": sample(call(*init), t(2, 3, 5, low=-reach, high=reach)),
            **({"options": sample(call(*init, **changed), spread)} if changed else {}),
            "scalar_no_batch": sample(call(*init), scalar),
        }

    return entry(module_cls, reference, samples, **more)


def sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + (-x).exp())


def relu(x: Tensor) -> Tensor:
    return torch.where(x > 0, x, 0)


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())
    return x / 2 * (1 + (x / math.sqrt(2)).erf())


def log_softmax(x: Tensor, dim: int) -> Tensor:
    return x - x.exp().sum(dim, keepdim=True).log()


def _tanh(x: Tensor) -> Tensor:
    return 2 * sigmoid(2 * x) - 1


def _ramp(x: Tensor) -> Tensor:
    return torch.where(x <= -3, 0, torch.where(x >= 3, 1, x / 6 + 0.5))


def _between(x: Tensor, low: float, high: float) -> Tensor:
    return torch.where(x <= low, low, torch.where(x >= high, high, x))


def _prelu(m: nn.PReLU, x: Tensor) -> Tensor:
    slope = m.weight.view(-1, *[1] * (x.dim() - 2)) if m.num_parameters > 1 else m.weight[0]
    return torch.where(x > 0, x, slope * x)


def _rrelu(m: nn.RReLU, x: Tensor) -> Tensor:
    if not m.training:
        return torch.where(x > 0, x, x * (m.lower + m.upper) / 2)
    # With the same seed and the same signs, the module reveals the slopes that it draws.
    slopes = m(torch.where(x > 0, 1, -1).to(x.dtype)).abs()
    drawn = slopes[x <= 0]
    slack = 2 * torch.finfo(x.dtype).eps
    assert (slopes[x > 0] == 1).all(), "a positive element was scaled"
    assert ((drawn >= m.lower - slack) & (drawn <= m.upper + slack)).all(), "a slope is outside [lower, upper]"
    assert drawn.numel() < 6 or drawn.unique().numel() > 1, "the slopes are not random"
    return x * slopes


def _glu(m: nn.GLU, x: Tensor) -> Tensor:
    half = x.shape[m.dim] // 2
    return x.narrow(m.dim, 0, half) * sigmoid(x.narrow(m.dim, half, half))


def _along_an_axis(t: Maker) -> dict[str, Sample]:
    return {
        "default": sample(call(dim=-1), t(2, 5)),
        "middle_axis": sample(call(1), t(2, 3, 1, 5)),
        "scalar_no_batch": sample(call(0), t()),
    }


entries = [
    _elementwise(
        nn.CELU, lambda m, x: torch.where(x > 0, x, m.alpha * ((x / m.alpha).exp() - 1)), options={"alpha": 2.0}
    ),
    _elementwise(nn.ELU, lambda m, x: torch.where(x > 0, x, m.alpha * (x.exp() - 1)), options={"alpha": 2.0}),
    _elementwise(nn.GELU, lambda m, x: gelu(x, m.approximate), options={"approximate": "tanh"}),
    _elementwise(nn.Hardshrink, lambda m, x: torch.where(x.abs() > m.lambd, x, 0), options={"lambd": 1.5}),
    _elementwise(nn.Hardsigmoid, lambda m, x: _ramp(x), supports_gradgrad=False),
    _elementwise(nn.Hardswish, lambda m, x: x * _ramp(x)),
    entry(
        nn.Hardtanh,
        lambda m, x: _between(x, m.min_val, m.max_val),
        lambda t: {
            "default": sample(call(), t(2, 3, 5)),
            "options": sample(call(-0.5, 1.5, inplace=True), t(3, 5)),
            "old_names": sample(call(min_value=-1.5, max_value=0.25), t(3, 1)),
        },
        lambda t: [refuses("empty_range", call(1.0, -1.0), None, AssertionError, "")],
    ),
    _elementwise(
        nn.LeakyReLU, lambda m, x: torch.where(x > 0, x, m.negative_slope * x), options={"negative_slope": 0.25}
    ),
    _elementwise(nn.LogSigmoid, lambda m, x: -(-x).exp().log1p()),
    _elementwise(nn.Mish, lambda m, x: x * _tanh(x.exp().log1p())),
    _elementwise(nn.ReLU, lambda m, x: relu(x)),
    _elementwise(nn.ReLU6, lambda m, x: _between(x, 0, 6)),
    _elementwise(
        nn.RReLU, _rrelu, options={"lower": 0.25, "upper": 0.75}, dtypes=NO_FLOAT16, train_and_eval_differ=True
    ),
    _elementwise(nn.SELU, lambda m, x: _SELU_SCALE * torch.where(x > 0, x, SELU_ALPHA * (x.exp() - 1))),
    _elementwise(nn.SiLU, lambda m, x: x * sigmoid(x)),
    _elementwise(
        nn.Sigmoid, lambda m, x: sigmoid(x), dtypes=REAL_AND_COMPLEX, autodiff=Autodiff(fusible="aten::sigmoid")
    ),
    _elementwise(
        nn.Softplus,
        lambda m, x: torch.where(m.beta * x > m.threshold, x, (m.beta * x).exp().log1p() / m.beta),
        options={"beta": 2.0, "threshold": 3.0},
    ),
    _elementwise(nn.Softshrink, lambda m, x: x - _between(x, -m.lambd, m.lambd), options={"lambd": 1.5}),
    _elementwise(nn.Softsign, lambda m, x: x / (1 + x.abs())),
    _elementwise(nn.Tanh, lambda m, x: _tanh(x), dtypes=REAL_AND_COMPLEX),
    _elementwise(nn.Tanhshrink, lambda m, x: x - _tanh(x)),
    _elementwise(nn.Threshold, lambda m, x: torch.where(x > m.threshold, x, m.value), init=(0.5, -2.0)),
    entry(
        nn.PReLU,
        _prelu,
        lambda t: {
            "default": sample(call(), t(2, 3, 5)),
            "per_channel": sample(call(3, init=-0.5), t(2, 3, 1, 5)),
            "scalar_no_batch": sample(call(), t()),
        },
        lambda t: [refuses("channels", call(4), call(t(2, 3)), RuntimeError, "Mismatch of parameter numbers")],
    ),
    entry(
        nn.GLU,
        _glu,
        lambda t: {"default": sample(call(), t(3, 6)), "middle_axis": sample(call(dim=1), t(3, 2, 5))},
        lambda t: [refuses("odd_size", call(), call(t(2, 3)), RuntimeError, "must be even")],
    ),
    entry(nn.Softmax, lambda m, x: log_softmax(x, m.dim).exp(), _along_an_axis),
    entry(nn.Softmin, lambda m, x: log_softmax(-x, m.dim).exp(), _along_an_axis),
    entry(nn.LogSoftmax, lambda m, x: log_softmax(x, m.dim), _along_an_axis),
    entry(
        nn.Softmax2d,
        lambda m, x: log_softmax(x, -3).exp(),
        lambda t: {"default": sample(call(), t(2, 3, 1, 5)), "no_batch": sample(call(), t(3, 2, 2))},
        lambda t: [refuses("rank", call(), call(t(2, 3)), ValueError, "3D or 4D")],
    ),
]
