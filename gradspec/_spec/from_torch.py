"""Adapts entries of PyTorch's own database by duck typing, without importing it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import attrs
import torch

from gradspec._core.calls import FunctionInput
from gradspec._core.dtypes import as_dtypes
from gradspec._core.errors import UsageError
from gradspec._spec.entry import ModuleInfo, call_sample_function
from gradspec._spec.rules import Decoration, ExpectedFailure, Rule, Skip
from gradspec._spec.samples import ErrorModuleInput, ModuleInput
from gradspec._spec.torch_rules import as_rules

_COPIED = ("supports_gradgrad", "gradcheck_nondet_tol", "module_memformat_affects_out", "train_and_eval_differ")


def _call(theirs: Any) -> Any:
    return None if theirs is None else FunctionInput(*theirs.args, **theirs.kwargs)


def _sample(theirs: Any) -> ModuleInput:
    def reference(module: Any, _params: Any, /, *args: Any, **kwargs: Any) -> Any:
        return theirs.reference_fn(module, *args, **kwargs)

    known = reference if theirs.reference_fn is not None else None
    return ModuleInput(_call(theirs.constructor_input), _call(theirs.forward_input), str(theirs.desc or ""), known)


def _error(theirs: Any) -> ErrorModuleInput:
    sample = _sample(theirs.module_error_input)
    return ErrorModuleInput(
        sample, error_on=theirs.error_on, error_type=theirs.error_type, error_regex=theirs.error_regex
    )


def _adapted(
    entry: Any,
    function: Any,
    adapt: Callable[[Any], Any],
    _ours: ModuleInfo,
    *,
    dtype: torch.dtype,
    training: bool,
    **_: Any,
) -> list[Any]:
    return [adapt(each) for each in call_sample_function(function, entry, dtype, training)]


def _borrowed(rule: Rule) -> Rule:
    """Its expected failures describe PyTorch's tests, which ours need not fail in the same way."""
    if isinstance(rule, ExpectedFailure):
        rule = Skip(**{name: getattr(rule, name) for name in attrs.fields_dict(Skip)})
    return attrs.evolve(rule, reason=f"in PyTorch's database: {rule.reason}", borrowed=True)


def from_torch(entry: Any) -> ModuleInfo:
    """Adapts an entry of `torch.testing._internal.common_modules.module_db`, with its skips.

    Its expected failures become skips, since our checks need not fail where PyTorch's tests do.

    Args:
        entry: The entry. Importing PyTorch's database needs expecttest and setuptools.

    Examples:
        >>> from torch.testing._internal.common_modules import module_db  # doctest: +SKIP
        >>> entries = [from_torch(entry) for entry in module_db]  # doctest: +SKIP
    """
    if not (hasattr(entry, "module_cls") and hasattr(entry, "module_inputs_func")):
        raise UsageError(f"from_torch takes an entry of PyTorch's module_db, not {entry!r:.80}")
    errors = getattr(entry, "module_error_inputs_func", None)
    rules = as_rules([*(getattr(entry, "decorators", None) or ()), *(getattr(entry, "skips", None) or ())])
    options = {name: getattr(entry, name) for name in _COPIED if hasattr(entry, name)}
    if getattr(entry, "dtypes", None):
        options["dtypes"] = as_dtypes(entry.dtypes)
    if getattr(entry, "dtypesIfMPS", None):
        options["device_dtypes"] = {"mps": as_dtypes(entry.dtypesIfMPS)}
    return ModuleInfo(
        entry.module_cls,
        module_inputs_func=functools.partial(_adapted, entry, entry.module_inputs_func, _sample),
        module_error_inputs_func=errors and functools.partial(_adapted, entry, errors, _error),
        skips=[_borrowed(rule) for rule in rules if not isinstance(rule, Decoration)],
        **options,
    )
