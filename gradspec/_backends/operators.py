"""Operators as the dispatcher sees them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gradspec._core import trees

_TORCHS_NAMESPACES = {"aten", "prim", "prims", "profiler", "quantized", "mkldnn", "c10d", "_c10d_functional", "xla"}


def is_custom_operator(func: Any) -> bool:
    return func.namespace not in _TORCHS_NAMESPACES


def call_kernel(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Goes past dispatch modes to the device's kernel, so that a mode sees what the kernel calls in turn."""
    given = trees.tensors((args, kwargs))
    key = torch._C._dispatch_key_for_device(given[0].device.type if given else "cpu")
    return func.redispatch(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)), *args, **kwargs)
