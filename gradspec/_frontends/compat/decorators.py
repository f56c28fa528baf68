"""PyTorch's further decorators, and what its own leave on a test method."""

from __future__ import annotations

import unittest
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from gradspec._core.dtypes import as_dtypes
from gradspec._core.errors import UsageError
from gradspec._spec.decorators import RuleDecorator, TestMethod, mark, marks_of, onlyOn, tol, toleranceOverride
from gradspec._spec.rules import Skip
from gradspec._spec.torch_rules import overridden_tolerances
from gradspec._spec.validation import as_tuple

# What torch's decorators leave on a method that we cannot honour, with what to do about it.
_REFUSED = {
    "parametrize_fn": "torch's parametrize, modules, ops or decorateIf; import parametrize and modules from gradspec",
    "num_required_devices": "torch's deviceCountAtLeast; a test gets one device here",
}


def _dtypes_on(device: str, given: Iterable[torch.dtype]) -> Callable[[TestMethod], TestMethod]:
    chosen = as_dtypes([dtype for item in given for dtype in as_tuple(item)])
    return lambda test: mark(test, device_dtypes=marks_of(test).get("device_dtypes", {}) | {device: chosen})


def dtypesIfCPU(*given: torch.dtype) -> Callable[[TestMethod], TestMethod]:
    """Takes the place of `dtypes` on the CPU.

    Args:
        *given: The dtypes.

    Examples:
        >>> @dtypesIfCPU(torch.float64)
        ... @dtypes(torch.float32)
        ... def test_it(self, device, dtype): ...
    """
    return _dtypes_on("cpu", given)


def dtypesIfCUDA(*given: torch.dtype) -> Callable[[TestMethod], TestMethod]:
    """Takes the place of `dtypes` on CUDA.

    Args:
        *given: The dtypes.

    Examples:
        >>> @dtypesIfCUDA(torch.float16)
        ... @dtypes(torch.float32)
        ... def test_it(self, device, dtype): ...
    """
    return _dtypes_on("cuda", given)


def onlyCUDA(test: TestMethod) -> TestMethod:
    """Skips a test method on every device but CUDA.

    Args:
        test: The method.

    Examples:
        >>> @onlyCUDA
        ... def test_it(self, device): ...
    """
    return onlyOn("cuda")(test)


def skipMeta(test: TestMethod) -> TestMethod:
    """Skips a test method on the meta device, which gets a class only if you register it.

    Args:
        test: The method.

    Examples:
        >>> @skipMeta
        ... def test_it(self, device): ...
    """
    return RuleDecorator((Skip(reason="skipMeta", device="meta", is_translated=True),))(test)


def precisionOverride(by_dtype: Mapping[torch.dtype, float]) -> RuleDecorator:
    """Allows at least this absolute error, in a test method or in an entry's `decorators`.

    Args:
        by_dtype: A number for each dtype.

    Examples:
        >>> @precisionOverride({torch.float16: 1e-2})
        ... def test_it(self, device, dtype): ...
    """
    return toleranceOverride({dtype: tol(atol=atol, rtol=0) for dtype, atol in by_dtype.items()})


def run_tests(argv: list[str] | None = None) -> None:
    """Runs the tests of the main module, as `unittest.main` does.

    Args:
        argv: The command line; by default that of the process.

    Examples:
        >>> if __name__ == "__main__":
        ...     run_tests()
    """
    unittest.main(argv=argv)


def marks_with_torchs(method: Callable[..., Any]) -> dict[str, Any]:
    """The method's marks, with those of torch's own decorators. Its wrappers, which skip, work as they are."""
    for attribute, advice in _REFUSED.items():
        if hasattr(method, attribute):
            raise UsageError(f"{method.__name__} is decorated with {advice}")
    marks = dict(marks_of(method))
    by_device = dict(getattr(method, "dtypes", {}))
    if any(isinstance(dtype, (tuple, list)) for dtypes in by_device.values() for dtype in dtypes):
        raise UsageError(f"{method.__name__} has tuples of dtypes; use parametrize for them")
    if "all" in by_device:
        marks["dtypes"] = by_device.pop("all")
    marks["device_dtypes"] = by_device | marks.get("device_dtypes", {})
    marks["rules"] = (*marks.get("rules", ()), *overridden_tolerances(method))
    return marks
