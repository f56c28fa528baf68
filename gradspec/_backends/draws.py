"""Records random draws and plays them back. One seed gives other draws in another dtype, layout or device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradspec._backends.modes import OperatorMode
from gradspec._core.errors import Inconclusive

_GENERATORS = {
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "multinomial", "poisson"),
    *("bernoulli", "uniform", "normal", "normal_functional", "exponential", "cauchy", "geometric", "log_normal"),
    *("random", "_standard_gamma", "_sample_dirichlet", "binomial"),
}
_RRELU = ("rrelu_with_noise", "rrelu_with_noise_functional")
_CERTAIN = (("bernoulli", 0), ("bernoulli", 1))
# p and 1 - (1 - p) agree to this many digits.
_DIGITS = 9


class Draw(NamedTuple):
    """The result of one random operator. `distribution` holds its name and its numerical parameters."""

    distribution: tuple[Any, ...]
    values: Tensor


def _family(func: Any) -> str:
    """Return the operator's name without the underscore of its in-place form."""
    return func.overloadpacket.__name__.removesuffix("_")


def _distribution(func: Any, args: Sequence[Any]) -> tuple[Any, ...] | None:
    """Return the name and the parameters of what the operator draws.

    Return None if it is not random, or its result is certain, as with a dropout of 0.
    """
    family = _family(func)
    if family == "native_dropout":
        found: tuple[Any, ...] = ("bernoulli", 1 if args[2] is False else round(1 - args[1], _DIGITS))
    elif family in _GENERATORS or family in _RRELU:
        parameters = [round(value, _DIGITS) for value in args if isinstance(value, (int, float))]
        is_fair_coin = family == "bernoulli" and len(args) == 1 and func.overloadpacket.__name__.endswith("_")
        found = (family, 0.5) if is_fair_coin else (family, *parameters)
    else:
        return None
    return None if found in _CERTAIN else found


class Record(OperatorMode):
    """Keeps the result of each random operator in `tape`."""

    def __init__(self) -> None:
        super().__init__()
        self.tape: list[Draw] = []

    def dispatch(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if distribution := _distribution(func, args):
            if _family(func) in _GENERATORS:
                drawn = result
            else:
                drawn = args[1] if _family(func) == "rrelu_with_noise" else result[1]
            self.tape.append(Draw(distribution, drawn.clone()))
        return result


class OtherDraws(Inconclusive):
    """Two runs ask for different random numbers, so one cannot replay the other."""

    def __str__(self) -> str:
        return "the module draws other random numbers in the two runs, so they cannot be compared"


class Replay(OperatorMode):
    """Replaces the result of each random operator with a recorded one.

    It takes the first unused record with the same number of elements. Unless `loosely`, the distribution must match
    too.
    """

    def __init__(self, tape: Sequence[Draw], loosely: bool = True) -> None:
        super().__init__()
        self.unused = list(tape)
        self._loosely = loosely

    def _next(self, distribution: tuple[Any, ...], like: Tensor) -> Tensor:
        """Remove the next matching record, and return it in the shape, dtype and device of `like`."""
        for position, draw in enumerate(self.unused):
            if draw.values.numel() == like.numel() and (self._loosely or draw.distribution == distribution):
                # Cast first: the device may not have the dtype that it was drawn in.
                return self.unused.pop(position).values.to(like.dtype).to(like.device).reshape(like.shape)
        raise OtherDraws

    def dispatch(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        distribution = _distribution(func, args)
        if distribution is None:
            return result
        if _family(func) in _GENERATORS:
            return result.copy_(self._next(distribution, result))
        if _family(func) == "native_dropout":
            mask = self._next(distribution, result[1])
            return args[0] * mask / (1 - args[1]), mask
        if _family(func) == "rrelu_with_noise":
            noise = self._next(distribution, args[1])
            if len(args) > 4 and args[4]:  # Outside training the slope is fixed, and the noise is not written.
                # An in-place call has already scaled its input by the noise that it drew itself.
                result.copy_(result / args[1] * noise)
                args[1].copy_(noise)
        return result


def math_attention() -> Any:
    """Return a context that selects the only attention kernel with a second derivative and a forward mode.

    It is also the only one whose dropout a dispatch mode can see.
    """
    return torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
