"""The record of something that a check excused or left out."""

from __future__ import annotations

from collections.abc import Iterable

import attrs


def _labels(given: Iterable[str]) -> tuple[str, ...]:
    return tuple(given)


@attrs.frozen(kw_only=True)
class Waiver:
    """A difference that a check excused, or a comparison that it left out, with the reason."""

    #: The name of the rule that was applied, such as "zero_by_rounding". The summary counts waivers by it.
    rule: str
    #: What was excused and why, as a sentence for the user.
    reason: str
    #: The labels of the tensors that it covers. It is empty if the waiver does not concern single tensors.
    tensors: tuple[str, ...] = attrs.field(default=(), converter=_labels)
    #: Whether a part of the module went unchecked. Such a pass does not meet `--require`.
    leaves_unchecked: bool = False
