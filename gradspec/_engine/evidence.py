"""What a case has shown so far."""

from __future__ import annotations

import attrs


@attrs.define
class Evidence:
    notes: list[str] = attrs.Factory(list)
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

    def record(self, is_informative: bool, allowance_used: float | None = None) -> None:
        self.has_compared = True
        self.is_informative |= is_informative
        if allowance_used is not None:
            self.allowance_used = max(self.allowance_used or 0.0, allowance_used)
