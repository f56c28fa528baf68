"""What a case has shown so far."""

from __future__ import annotations

import attrs

from gradspec._core.errors import CheckFailed
from gradspec._core.waivers import Waiver


@attrs.define
class Evidence:
    notes: list[str] = attrs.Factory(list)
    waivers: list[Waiver] = attrs.Factory(list)
    #: Findings that do not end the case. If nothing fails, they give it the status `warning`.
    warnings: list[CheckFailed] = attrs.Factory(list)
    has_compared: bool = False
    #: Whether something finite and not zero was compared.
    is_informative: bool = False
    #: The worst error of any comparison, as a share of its allowance.
    allowance_used: float | None = None

    #: For each tensor whose gradient was judged, whether that was other than zero at some point.
    has_slope: dict[str, bool] = attrs.Factory(dict)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def waive(self, waiver: Waiver) -> None:
        """Records a waiver once, and notes its reason."""
        if waiver not in self.waivers:
            self.waivers.append(waiver)
        self.note(waiver.reason)

    def warn(self, finding: CheckFailed) -> None:
        """Records a warning, unless one with the same summary is there already."""
        if all(finding.summary != earlier.summary for earlier in self.warnings):
            self.warnings.append(finding.with_traceback(None))

    def record(self, is_informative: bool, allowance_used: float | None = None) -> None:
        self.has_compared = True
        self.is_informative |= is_informative
        if allowance_used is not None:
            self.allowance_used = max(self.allowance_used or 0.0, allowance_used)
