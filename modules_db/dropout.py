"""Dropout. A reference reads the mask off the module under the same seed, and checks its defining properties."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

from gradspec import ModuleInfo
from modules_db._kit import Maker, Sample, call, entry, refuses, sample
from modules_db.activations import SELU_FLOOR

_LARGE = 64.0
_COUNTED = 4000


def _kept(m: Any, x: Tensor, shared: int) -> Tensor:
    """Which elements survive. The last `shared` axes must share their fate."""
    kept = m(torch.full_like(x, _LARGE)) > _LARGE / 8
    channels = kept.reshape(*kept.shape[: kept.dim() - shared], -1)
    assert (channels == channels[..., :1]).all(), "a channel was dropped in part"
    share = (m(x.new_full((1, _COUNTED, *[1] * shared), _LARGE)) > _LARGE / 8).double().mean()
    assert abs(share - (1 - m.p)) < 6 * math.sqrt(m.p * (1 - m.p) / _COUNTED), f"{share:.0%} survive with p={m.p}"
    return kept


def _dropout(shared: int, m: Any, x: Tensor) -> Tensor:
    return x * _kept(m, x, shared) / (1 - m.p) if m.training else x


def _alpha_dropout(shared: int, m: Any, x: Tensor) -> Tensor:
    """Dropped elements fall to SELU's floor, and an affine map restores mean 0 and variance 1."""
    if not m.training:
        return x
    scale = ((1 - m.p) * (1 + m.p * SELU_FLOOR**2)) ** -0.5
    return scale * (torch.where(_kept(m, x, shared), x, SELU_FLOOR) - m.p * SELU_FLOOR)


def _entry(module_cls: Any, reference: Any, shared: int, unbatched: bool = True) -> ModuleInfo:
    sizes = (3, 1, 2)[:shared]

    def samples(t: Maker) -> dict[str, Sample]:
        found = {
            "default": sample(call(), t(2, 5, *sizes)),
            "options": sample(call(0.25, inplace=True), t(1, 7, *sizes)),
        }
        return found | ({"no_batch": sample(call(), t(7, *sizes))} if unbatched else {})

    bad = [refuses("probability", call(1.5), None, ValueError, "between 0 and 1")]
    return entry(module_cls, functools.partial(reference, shared), samples, lambda t: bad, train_and_eval_differ=True)


entries = [
    _entry(nn.Dropout, _dropout, 0),
    _entry(nn.Dropout1d, _dropout, 1),
    _entry(nn.Dropout2d, _dropout, 2, unbatched=False),
    _entry(nn.Dropout3d, _dropout, 3),
    _entry(nn.AlphaDropout, _alpha_dropout, 0),
    _entry(nn.FeatureAlphaDropout, _alpha_dropout, 2, unbatched=False),
]
