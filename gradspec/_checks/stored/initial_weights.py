"""Compares how two versions of a module initialise their weights.

Equal seeds do not give equal weights once layers are built in another order. So each version is built several times,
and a few statistics of each tensor are compared across those builds. The builds are independent of each other, which
the elements of one tensor need not be.
"""

from __future__ import annotations

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Mapping

import attrs
import numpy as np
import torch
from torch import Tensor

from gradspec._checks.shared.layer_trace import Fingerprint
from gradspec._core.dtypes import epsilon
from gradspec._core.errors import number
from gradspec._core.tensors import as_real_vector, computable

State = Mapping[str, Tensor]
# For a number of builds, how many standard errors two means may be apart. Each is Student's t with that many builds
# at a chance of one in a million, since a run compares thousands of statistics and must not fail by luck.
_STANDARD_ERRORS = {32: 6.5, 8: 16.0}
# A model with more elements is built only 8 times. Its large tensors have precise statistics anyway.
_MOST_ELEMENTS_FOR_MANY_BUILDS = 1_000_000
# A random tensor's statistics may always differ by this share of its size, which makes no difference to training.
_NEGLIGIBLE_SHARE = 0.02
# A table that the constructor computes, often in float32, may be computed in another way.
_ROUNDING_OF_TABLES = 1e-5
_ROUNDING_IN_EPS = 4


@attrs.frozen
class Distribution:
    """The statistics of one tensor over several builds. The first two are its mean and standard deviation."""

    builds: int
    means: list[float]
    standard_errors: list[float]
    #: The bins of its fingerprint if every build gives the same tensor, and otherwise None.
    constant: list[float] | None

    @property
    def size(self) -> float:
        return math.hypot(*self.means[:2])

    def __str__(self) -> str:
        mean, deviation = self.means[:2]
        if self.constant is not None and deviation <= _ROUNDING_OF_TABLES * abs(mean):
            return f"the constant {number(mean)}"
        kind = "random" if self.constant is None else "a fixed table"
        return f"{kind} with mean {mean:.3g}, standard deviation {deviation:.3g} and largest size {self.means[2]:.3g}"


def digest(tensor: Tensor) -> str:
    """Return a hash of a tensor's values."""
    values = as_real_vector(computable(tensor.detach().cpu())).contiguous()
    return hashlib.blake2b(values.numpy().tobytes(), digest_size=8).hexdigest()


def _statistics(tensor: Tensor) -> list[float]:
    """The last two tell a uniform distribution from a normal one, and show a part that is set to zero."""
    values = as_real_vector(computable(tensor.detach().cpu())).numpy()
    values = np.nan_to_num(values, nan=0.0, posinf=0.0, neginf=0.0)
    sizes = np.abs(values)
    return [float(values.mean()), float(values.std()), float(sizes.max()), float(sizes.mean())]


def distributions(build_state: Callable[[int], State]) -> dict[str, Distribution]:
    """Build a module several times, with `build_state(number)`, and describe each tensor of its state."""
    first = {name: tensor for name, tensor in build_state(0).items() if tensor.numel()}
    is_small = sum(tensor.numel() for tensor in first.values()) <= _MOST_ELEMENTS_FOR_MANY_BUILDS
    builds = max(_STANDARD_ERRORS) if is_small else min(_STANDARD_ERRORS)
    statistics = defaultdict(list)
    constant = set(first)
    for build in range(builds):
        state = build_state(build) if build else first
        for name in first.keys() & state.keys():
            statistics[name].append(_statistics(state[name]))
            if name in constant and digest(state[name]) != digest(first[name]):
                constant.remove(name)
    return {
        name: Distribution(
            builds=builds,
            means=np.mean(statistics[name], axis=0).tolist(),
            standard_errors=(np.std(statistics[name], axis=0) / math.sqrt(builds - 1)).tolist(),
            constant=list(Fingerprint.of(computable(tensor)).bins) if name in constant else None,
        )
        for name, tensor in first.items()
    }


def is_same_distribution(old: Distribution, new: Distribution, dtype: torch.dtype) -> bool:
    """Return whether two descriptions of a tensor agree, up to chance and rounding."""
    rounding = max(_ROUNDING_OF_TABLES, _ROUNDING_IN_EPS * epsilon(dtype))
    if old.constant is not None and new.constant is not None:
        scale = max(math.hypot(*old.constant), math.hypot(*new.constant), old.size)
        return math.dist(old.constant, new.constant) <= rounding * scale
    if old.constant is not None or new.constant is not None:
        return False
    negligible = max(_NEGLIGIBLE_SHARE, rounding) * max(old.size, new.size)
    factor = _STANDARD_ERRORS[min(old.builds, new.builds)]
    for index, (before, now) in enumerate(zip(old.means, new.means, strict=True)):
        standard_error = math.hypot(old.standard_errors[index], new.standard_errors[index])
        if abs(now - before) > max(negligible, factor * standard_error):
            return False
    return True
