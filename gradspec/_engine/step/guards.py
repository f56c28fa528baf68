"""Keeps probes from triggering a device-side assert.

A probe tries a longer input or other weights, and expects an exception if they are invalid. On CUDA, an index out of
range raises nothing at first, and then every later call in the process fails.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradspec._backends.modes import OperatorMode, hidden_from_modes
from gradspec._core import trees

#: The operators whose kernels assert on indices, targets or probabilities, without the `_` of their in-place forms.
_ASSERTING = frozenset(
    {
        *("embedding", "_embedding_bag", "_embedding_bag_forward_only", "embedding_renorm"),
        *("index", "index_select", "index_put", "_index_put_impl", "index_add", "index_copy", "index_fill"),
        *("index_reduce", "gather", "take", "put", "scatter", "scatter_add", "scatter_reduce", "masked_scatter"),
        *("max_unpool2d", "max_unpool3d", "repeat_interleave"),
        *("nll_loss_forward", "nll_loss2d_forward", "multi_margin_loss", "multilabel_margin_loss_forward"),
        *("binary_cross_entropy", "bernoulli", "multinomial", "poisson", "_assert_async"),
    }
)


def _cpu_copy(value: Any) -> Any:
    """Returns a tensor's copy on the CPU, in a dtype for which the CPU has every kernel. Other values stay."""
    if not isinstance(value, Tensor):
        return value
    copied = value.detach().to("cpu", copy=True)
    return copied.float() if copied.dtype in (torch.float16, torch.bfloat16) else copied


class CheckOnCpuFirst(OperatorMode):
    """Runs each operator that may assert on CPU copies first, where invalid values raise an ordinary exception."""

    def dispatch(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        may_assert = func.overloadpacket.__name__.removesuffix("_") in _ASSERTING
        if may_assert and any(tensor.device.type != "cpu" for tensor in trees.tensor_values(args)):
            with hidden_from_modes(), torch.random.fork_rng(devices=[]):
                cpu_args, cpu_kwargs = trees.map_leaves(_cpu_copy, (args, kwargs))
                cpu_kwargs.pop("generator", None)
                func(*cpu_args, **cpu_kwargs)
        return func(*args, **kwargs)
