"""Decorators that choose the devices, dtypes and tolerances of a test method."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import attrs
import torch

from gradspec._core.dtypes import as_dtypes
from gradspec._core.errors import UsageError
from gradspec._core.tolerances import Tolerance
from gradspec._spec.rules import Rule, Skip, WiderTolerance
from gradspec._spec.validation import as_tuple

TestMethod = TypeVar("TestMethod", bound=Callable[..., Any])


def marks_of(test: Callable[..., Any]) -> dict[str, Any]:
    return getattr(test, "_gradspec_marks", {})


def mark(test: TestMethod, **marks: Any) -> TestMethod:
    test._gradspec_marks = {**marks_of(test), **marks}  # type: ignore[attr-defined]
    return test


@attrs.frozen
class RuleDecorator:
    """Rules that go on a test method as a decorator, or into an entry's `decorators`."""

    rules: tuple[Rule, ...]

    def __call__(self, test: TestMethod) -> TestMethod:
        return mark(test, rules=(*marks_of(test).get("rules", ()), *self.rules))


class tol(NamedTuple):
    """A pair of bounds for `toleranceOverride`.

    Args:
        atol: The absolute error.
        rtol: The relative error.

    Examples:
        >>> tol(atol=1e-4, rtol=0)
        tol(atol=0.0001, rtol=0)
    """

    atol: float
    rtol: float


def dtypes(*given: torch.dtype) -> Callable[[TestMethod], TestMethod]:
    """Runs a test method once for each dtype.

    Args:
        *given: The dtypes.

    Examples:
        >>> @dtypes(torch.float32, torch.float64)
        ... def test_it(self, device, dtype): ...
    """
    chosen = as_dtypes([dtype for item in given for dtype in as_tuple(item)])
    if not chosen:
        raise UsageError("dtypes() needs at least one dtype")
    return lambda test: mark(test, dtypes=chosen)


def onlyOn(device_types: str | Iterable[str]) -> RuleDecorator:
    """Skips a test method on every other device.

    Args:
        device_types: One name or several.

    Examples:
        >>> @onlyOn("xla")
        ... def test_it(self, device): ...
    """
    allowed = as_tuple(device_types)
    reason = f"runs only on {', '.join(allowed)}"
    elsewhere = Skip(reason=reason, active_if=lambda case: case["device"] not in allowed)
    # Never active: it has the names validated like those of any rule.
    return RuleDecorator((elsewhere, Skip(reason=reason, device=allowed, active_if=False)))


def onlyCPU(test: TestMethod) -> TestMethod:
    """Skips a test method on every device but the CPU.

    Args:
        test: The method.

    Examples:
        >>> @onlyCPU
        ... def test_it(self, device): ...
    """
    return onlyOn("cpu")(test)


def _skip_on(device: str, condition: bool, reason: str) -> RuleDecorator:
    return RuleDecorator((Skip(reason=reason, device=device, active_if=bool(condition)),))


def skipCPUIf(condition: bool, reason: str) -> RuleDecorator:
    """Skips a test method on the CPU if a condition holds.

    Args:
        condition: The condition.
        reason: Why.

    Examples:
        >>> @skipCPUIf(not torch.backends.mkldnn.is_available(), "it needs oneDNN")
        ... def test_it(self, device): ...
    """
    return _skip_on("cpu", condition, reason)


def skipCUDAIf(condition: bool, reason: str) -> RuleDecorator:
    """Skips a test method on CUDA if a condition holds.

    Args:
        condition: The condition.
        reason: Why.

    Examples:
        >>> @skipCUDAIf(not torch.backends.cudnn.is_available(), "it needs cuDNN")
        ... def test_it(self, device): ...
    """
    return _skip_on("cuda", condition, reason)


def skipXLAIf(condition: bool, reason: str) -> RuleDecorator:
    """Skips a test method on XLA if a condition holds.

    Args:
        condition: The condition.
        reason: Why.

    Examples:
        >>> @skipXLAIf(True, "XLA has no sparse tensors")
        ... def test_it(self, device): ...
    """
    return _skip_on("xla", condition, reason)


def toleranceOverride(by_dtype: Mapping[torch.dtype, tol]) -> RuleDecorator:
    """Allows at least these errors, in a test method or in an entry's `decorators`.

    Args:
        by_dtype: A `tol` for each dtype.

    Examples:
        >>> @toleranceOverride({torch.float32: tol(atol=1e-4, rtol=0)})
        ... def test_it(self, device, dtype): ...
    """
    if not all(hasattr(bounds, "atol") and hasattr(bounds, "rtol") for bounds in by_dtype.values()):
        raise UsageError("toleranceOverride takes {dtype: tol(atol=..., rtol=...)}")
    return RuleDecorator(
        tuple(
            WiderTolerance(
                reason="toleranceOverride", dtype=dtype, bounds=Tolerance(each.atol, each.rtol), borrowed=True
            )
            for dtype, each in by_dtype.items()
        )
    )
