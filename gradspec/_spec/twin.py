"""A plain module that computes what a kernel is meant to."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import attrs
from torch import Tensor

from gradspec._core.errors import UsageError
from gradspec._spec import validation as v

StateDict = dict[str, Tensor]


@attrs.frozen
class Twin:
    """A plain module that computes the same as the entry's, from other parameters.

    Args:
        factory: A class or function that takes the entry's constructor arguments.
        weights: Maps the module's state_dict to the twin's. Use torch operations, so that gradients can be mapped too.

    Examples:
        >>> twin = Twin(nn.LayerNorm, weights=lambda state: {"weight": state["weight"], "bias": state["bias"]})
        >>> entry = ModuleInfo(lambda width: nn.GroupNorm(1, width), init=6, inputs=randn(4, 6), twin=twin)
        >>> run(entry, checks="twin", devices="cpu", dtypes="float64").ok
        True
    """

    factory: Callable[..., Any] = attrs.field(validator=v.must_be("a module class, a factory or an instance", callable))
    weights: Callable[[StateDict], Mapping[str, Tensor]] | None = attrs.field(
        default=None, validator=v.optional_callable
    )


def as_twin(given: Twin | Callable[..., Any] | None) -> Twin | None:
    if given is None or isinstance(given, Twin):
        return given
    if not callable(given):
        raise UsageError(f"twin must be a module class, a factory or a Twin, not {given!r:.80}")
    return Twin(given)
