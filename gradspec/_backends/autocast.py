"""What autocast does on a device, and modes that watch or adjust a step under it."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradspec._backends.devices import has_bfloat16_kernels
from gradspec._backends.modes import FunctionMode, OperatorMode
from gradspec._core import trees
from gradspec._core.dtypes import is_half
from gradspec._core.tensors import is_plain
from gradspec._core.user_code import users_line

#: The functions that autocast runs in float32 on CUDA, and in the dtype of their input on the CPU.
_FLOAT32_ON_CUDA = frozenset(
    """
    __pow__ __rdiv__ __rpow__ __rtruediv__ acos asin cosh cosine_similarity cumprod cumsum dist erfinv exp expm1
    group_norm layer_norm log log10 log1p log2 log_softmax logsumexp norm normalize pdist pow reciprocal renorm rsqrt
    sinh softmax softmin softplus sum tan
    """.split()  # noqa: SIM905 (a list would take a line for each name)
)
_PRODUCTS = frozenset({"mm", "bmm", "addmm", "baddbmm", "convolution", "convolution_backward"})


def autocast_dtype(place: torch.device) -> torch.dtype | None:
    """Return the dtype in which autocast runs a product on this device, or None if it leaves products alone."""
    if not torch.amp.is_autocast_available(place.type):
        return None
    one = torch.ones(1, 1, dtype=torch.float32, device=place)
    with torch.autocast(place.type):
        dtype = (one @ one).dtype
    return dtype if is_half(dtype) else None


def _upcast(tensor: Tensor) -> Tensor:
    return tensor.float() if is_half(tensor.dtype) else tensor


class CudaPolicy(FunctionMode):
    """Makes the CPU's autocast keep the same steps in float32 as CUDA's does.

    Those are the functions on CUDA's list, and the regions in which the module turns autocast off for CUDA alone.
    """

    def __enter__(self) -> Any:
        # The flag acts on no CPU tensor. It is set so that `autocast("cuda", enabled=False)` has something to clear.
        self._was_enabled = torch.is_autocast_enabled("cuda")
        torch.set_autocast_enabled("cuda", True)
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        torch.set_autocast_enabled("cuda", self._was_enabled)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.is_autocast_enabled("cpu"):
            return func(*args, **kwargs)
        if not torch.is_autocast_enabled("cuda"):
            with torch.autocast("cpu", enabled=False):
                return func(*args, **kwargs)
        if getattr(func, "__name__", "") in _FLOAT32_ON_CUDA:
            args = trees.map_tensors(_upcast, args)
        return func(*args, **kwargs)


def other_device_of_decorator(error: BaseException | None, device_type: str) -> str | None:
    """Return the device type of a `custom_fwd` or `custom_bwd` that the error passed, if it is not this one."""
    for frame, _ in traceback.walk_tb(error.__traceback__ if error else None):
        is_decorator = frame.f_globals.get("__name__") == "torch.amp.autocast_mode"
        if is_decorator and frame.f_locals.get("device_type", device_type) != device_type:
            return frame.f_locals["device_type"]
    return None


class FastHalfProducts(OperatorMode):
    """Computes bfloat16 products in float32 and rounds the result, which is what a bfloat16 kernel's result is."""

    @staticmethod
    def is_needed(is_large: bool) -> bool:
        """On a CPU without bfloat16 kernels, torch's own loops would take most of a large module's run."""
        return is_large and not has_bfloat16_kernels()

    def dispatch(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_product = func.overloadpacket.__name__ in _PRODUCTS and "out" not in kwargs
        if not is_product or any(tensor.dtype != torch.bfloat16 for tensor in trees.tensors(args)):
            return func(*args, **kwargs)
        return trees.map_tensors(Tensor.bfloat16, func(*trees.map_tensors(_upcast, args), **kwargs))


class FindCollapsedIntegers(OperatorMode):
    """Finds the first cast to a 16-bit dtype that rounds whole numbers, such as positions, to other ones."""

    def __init__(self, half: torch.dtype) -> None:
        super().__init__()
        self._half = half
        #: `file:number` of the user's line that caused the cast, or "" if there was none.
        self.line = ""
        self.largest = 0.0

    def dispatch(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if self.line or func is not torch.ops.aten._to_copy.default or result.dtype != self._half:
            return result
        if not is_plain(args[0]) or args[0].is_complex():
            return result
        exact = args[0].float()
        # A mask of -1e9 is whole and inexact too, but no two of its values merge.
        if torch.equal(exact, exact.round()) and len(result.float().unique()) < len(exact.unique()):
            self.line = users_line()
            self.largest = exact.abs().max().item()
        return result
