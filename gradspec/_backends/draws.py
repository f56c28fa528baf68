"""Records random draws and plays them back. One seed gives other draws in another dtype, layout or device."""

from __future__ import annotations

from collections import deque
from typing import Any

import torch
import torch.nn.attention
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from gradspec._core.errors import Inconclusive

_GENERATORS = {
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "multinomial", "poisson"),
    *("bernoulli", "uniform", "normal", "normal_functional", "exponential", "cauchy", "geometric", "log_normal"),
    *("random", "_standard_gamma", "_sample_dirichlet", "binomial"),
}


def _family(func: Any) -> str:
    return func.overloadpacket.__name__.removesuffix("_")


class Record(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.tape: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        family = _family(func)
        if family in _GENERATORS:
            self.tape.append(result.clone())
        elif family in ("native_dropout", "rrelu_with_noise_functional"):
            self.tape.append(result[1].clone())
        elif family == "rrelu_with_noise":
            self.tape.append(args[1].clone())
        return result


class Replay(TorchDispatchMode):
    def __init__(self, tape: list[Tensor]) -> None:
        super().__init__()
        self._tape = deque(tape)

    def _next(self, like: Tensor) -> Tensor:
        if not self._tape or self._tape[0].numel() != like.numel():
            raise Inconclusive("the module draws other random numbers in the two runs, so they cannot be compared")
        return self._tape.popleft().to(like.device).to(like.dtype).reshape(like.shape)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        family = _family(func)
        if family in _GENERATORS:
            return result.copy_(self._next(result))
        if family == "native_dropout":
            mask = self._next(result[1])
            return (args[0] * mask / (1 - args[1]), mask) if args[2] is not False and args[1] < 1 else result
        if family == "rrelu_with_noise":
            noise = self._next(args[1])
            if len(args) > 4 and args[4]:  # Outside training the slope is fixed, and the noise is not written.
                # An in-place call has already scaled its input by the noise that it drew itself.
                result.copy_(result / args[1] * noise)
                args[1].copy_(noise)
        return result


def math_attention() -> Any:
    """The one attention kernel that has a second derivative, a forward mode and visible random draws."""
    return torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
