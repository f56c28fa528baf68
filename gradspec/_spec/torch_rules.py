"""PyTorch's spellings of rules, and their translation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs
import torch

from gradspec._core.errors import UsageError
from gradspec._spec import validation as v
from gradspec._spec.decorators import marks_of, tol, toleranceOverride
from gradspec._spec.rules import Decoration, ExpectedFailure, Rule, Skip

# Tests of PyTorch's suite that go by another name here.
CHECK_FOR_TEST = {
    "test_non_contiguous_tensors": "noncontiguous",
    "test_cpu_gpu_parity": "device_parity",
    "test_check_inplace": "inplace",
    "test_if_train_and_eval_modes_differ": "train_eval",
    "test_save_load": "pickle",
    "test_device_ctx_init": "meta_init",
    "test_to": "conversion",
    "test_to_empty": "meta_init",
}


@attrs.frozen
class DecorateInfo:
    """PyTorch's form of a rule: it applies decorators to the tests that match.

    Args:
        decorators: Those of unittest, torch or gradspec.
        cls_name: The template class.
        test_name: The test or check, with `test_`.
        device_type: The device.
        dtypes: The dtypes.
        active_if: A condition, or a function of the case's `device`, `dtype` and `training`.

    Examples:
        >>> rule = DecorateInfo(unittest.skip("slow"), "TestModule", "test_grad", device_type="cpu")
        >>> entry = ModuleInfo(nn.Tanh, inputs=randn(3), skips=[rule])
        >>> entry.should_skip("TestModule", "test_grad", "cpu", torch.float64)
        True
    """

    decorators: tuple[Callable[..., Any], ...] = attrs.field(
        converter=v.as_tuple, validator=v.must_be("decorators", lambda items: all(map(callable, items)))
    )
    cls_name: str | None = None
    test_name: str | None = None
    device_type: str | None = attrs.field(default=None, kw_only=True)
    dtypes: Iterable[torch.dtype] | None = attrs.field(default=None, kw_only=True)
    active_if: bool | Callable[[dict[str, Any]], bool] = attrs.field(default=True, kw_only=True)


@attrs.frozen
class SkipInfo:
    """PyTorch's older form of a rule: it skips the tests that match, or expects them to fail.

    Args:
        cls_name: The template class.
        test_name: The test or check, with `test_`.
        device_type: The device.
        dtypes: The dtypes.
        active_if: A condition, or a function of the case's `device`, `dtype` and `training`.
        expected_failure: Whether they run, and must fail.
        reason: Why.

    Examples:
        >>> ModuleInfo(nn.Tanh, inputs=randn(3), skips=[SkipInfo("TestModule", "test_grad")])
        ModuleInfo(nn_Tanh)
    """

    cls_name: str | None = None
    test_name: str | None = None
    device_type: str | None = attrs.field(default=None, kw_only=True)
    dtypes: Iterable[torch.dtype] | None = attrs.field(default=None, kw_only=True)
    active_if: bool | Callable[[dict[str, Any]], bool] = attrs.field(default=True, kw_only=True)
    expected_failure: bool = attrs.field(default=False, kw_only=True, validator=v.boolean)
    reason: str = attrs.field(default="listed in a SkipInfo", kw_only=True, validator=v.explanation)


def is_torch_device_type(name: str) -> bool:
    """Suites that come from PyTorch name devices that gradspec has no `Device` for, such as meta and hpu."""
    try:
        torch.device(name)
    except RuntimeError:
        return False
    return True


def overridden_tolerances(test: Callable[..., Any]) -> tuple[Rule, ...]:
    """What torch's own precisionOverride and toleranceOverride have left on a test."""
    precisions = {dtype: tol(atol, 0) for dtype, atol in getattr(test, "precision_overrides", {}).items()}
    return toleranceOverride(precisions | getattr(test, "tolerance_overrides", {})).rules


def _meaning_of(decorator: Callable[..., Any]) -> list[Rule]:
    """Learns what a decorator does from what it leaves on an empty test."""

    def blank(self: Any, device: Any = None, **_: Any) -> None:
        return None

    decorated = decorator(blank)
    if getattr(decorated, "__unittest_skip__", False):
        return [Skip(reason=decorated.__unittest_skip_why__ or "unittest.skip")]
    if getattr(decorated, "__unittest_expecting_failure__", False):
        return [ExpectedFailure(reason="unittest.expectedFailure")]
    if found := [*overridden_tolerances(decorated), *marks_of(decorated).get("rules", ())]:
        return found
    if decorated is blank and not vars(blank):  # skipIf with a false condition
        return []
    return [Decoration(reason=getattr(decorator, "__name__", "a decorator"), decorator=decorator)]


def _common(first: tuple[Any, ...], second: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """What two selectors both match, or None for nothing. An empty one matches everything."""
    if not first or not second:
        return first or second
    return tuple(each for each in first if each in second) or None


def _narrowed(rule: Rule, info: Any) -> Iterator[Rule]:
    """The part of `rule` that the selectors of a DecorateInfo or SkipInfo leave, if any."""
    device = _common(v.as_tuple(info.device_type), rule.device)
    dtype = _common(v.as_tuple(info.dtypes), rule.dtype)
    if device is None or dtype is None:
        return
    conditions = rule.active_if, info.active_if
    yield attrs.evolve(
        rule,
        checks=CHECK_FOR_TEST.get(info.test_name, info.test_name),
        test_class=info.cls_name,
        is_translated=True,
        device=device,
        dtype=dtype,
        active_if=lambda case: all(each(case) if callable(each) else each for each in conditions),
    )


def as_rules(given: Any) -> tuple[Rule, ...]:
    """Rules from any mix of rules, `SkipInfo`, `DecorateInfo` (ours or PyTorch's) and bare decorators."""
    rules: list[Rule] = []
    for item in v.as_tuple(given):
        if isinstance(item, Rule):
            rules.append(item)
        elif isinstance(item, SkipInfo):
            kind = ExpectedFailure if item.expected_failure else Skip
            rules += _narrowed(kind(reason=item.reason), item)
        elif hasattr(item, "decorators") and hasattr(item, "test_name"):
            meanings = [rule for decorator in item.decorators for rule in _meaning_of(decorator)]
            rules += [part for rule in meanings for part in _narrowed(rule, item)]
        elif callable(item):
            rules += _meaning_of(item)
        else:
            raise UsageError(f"{item!r:.80} is not a rule; use skip(), xfail(), tolerance() or DecorateInfo")
    return tuple(rules)
