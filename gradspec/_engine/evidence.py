"""What a case has shown so far."""

from __future__ import annotations

from typing import Any

import attrs

from gradspec._core import trees
from gradspec._core.calls import FunctionInput
from gradspec._core.errors import CheckFailed
from gradspec._core.waivers import Waiver


@attrs.define
class Evidence:
    """Collects a case's comparisons, waivers, warnings and notes. All views of a trial share one."""

    #: The lines for the message of a pass.
    notes: list[str] = attrs.Factory(list)
    waivers: list[Waiver] = attrs.Factory(list)
    #: Findings that do not end the case. If nothing fails, they give it the status `warning`.
    warnings: list[CheckFailed] = attrs.Factory(list)
    has_compared: bool = False
    #: Whether something finite and not zero was compared.
    is_informative: bool = False
    #: The worst error of any comparison, as a share of its tolerance.
    allowance_used: float | None = None
    #: For each tensor whose gradient was judged, whether that was other than zero at some point.
    has_slope: dict[str, bool] = attrs.Factory(dict)

    def note(self, text: str) -> None:
        """Adds a line to the message, once."""
        if text not in self.notes:
            self.notes.append(text)

    def waive(self, waiver: Waiver) -> None:
        """Records a waiver once, and notes its reason."""
        if waiver not in self.waivers:
            self.waivers.append(waiver)
        self.note(waiver.reason)

    def waive_hidden_tensors(self, call: FunctionInput, result: Any) -> None:
        """Records a waiver for each argument or output that holds tensors out of reach, as a set or a generator may."""
        for side, tree in (("an input", (*call.args, *call.kwargs.values())), ("the output", result)):
            for holder in trees.holders_of_hidden_tensors(tree):
                reason = f"not checked: the tensors inside a {type(holder).__name__} in {side}"
                self.waive(Waiver(rule="hidden_tensors", reason=reason, leaves_unchecked=True))

    def warn(self, finding: CheckFailed) -> None:
        """Records a warning, unless one with the same summary is there already."""
        if all(finding.summary != earlier.summary for earlier in self.warnings):
            self.warnings.append(finding.with_traceback(None))

    def record(self, is_informative: bool, allowance_used: float | None = None) -> None:
        """Records a comparison that found no difference."""
        self.has_compared = True
        self.is_informative |= is_informative
        if allowance_used is not None:
            self.allowance_used = max(self.allowance_used or 0.0, allowance_used)
