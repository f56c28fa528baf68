"""A fault is described once, with the cases in which it shows."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

import attrs

from gradspec import Rule, skip, xfail

_PROCESSOR_LISTING = Path("/proc/cpuinfo")
_DEFAULTS: dict[str, Any] = {"device": "cpu", "torch": ">=2.9"}
#: As a rule's device, for a fault of a formula rather than of a kernel.
EVERY_EAGER_DEVICE = "eager"
#: As a rule's device, for a fault of a CPU kernel. The simulated device computes with the same ones.
CPU_KERNELS = ("cpu", "simulated")


class Symptom(Protocol):
    def __call__(self, *, reason: str) -> Rule: ...


@attrs.frozen
class Fault:
    summary: str
    operator: str
    #: As "owner/repository#number"; None if a search found none.
    report: str | None
    rules: tuple[Rule, ...]


def fault(summary: str, operator: str, *symptoms: Symptom, report: str | None = None) -> Fault:
    return Fault(summary, operator, report, tuple(symptom(reason=summary) for symptom in symptoms))


def fails(checks: str, entries: Iterable[str], match: str, **selectors: Any) -> Symptom:
    """These checks must fail, with a message that matches."""
    return functools.partial(xfail, checks.split(), entry=entries, match=match, **_DEFAULTS | selectors)


def cannot_run(checks: str, entries: Iterable[str], active_if: bool = True, **selectors: Any) -> Symptom:
    """Skips the cases. It is for a crash, and for a bug that only some processors or some weights show."""
    rule = skip(checks.split(), entry=entries, reason="not given yet", **_DEFAULTS | selectors)
    return functools.partial(attrs.evolve, rule, active_if=active_if)


def processor_may_have(flag: str) -> bool:
    """Linux lists a processor's flags. Elsewhere, any processor may have this one, and may lack it."""
    return not _PROCESSOR_LISTING.exists() or flag in _PROCESSOR_LISTING.read_text().split()


def processor_may_lack(flag: str) -> bool:
    return not _PROCESSOR_LISTING.exists() or not processor_may_have(flag)


def nn(*names: str) -> list[str]:
    """The names of entries. `BatchNorm*d` stands for the three ranks."""
    return [f"nn_{name.replace('*', rank)}" for name in names for rank in ("123" if "*" in name else "1")]


BATCH_NORMS = nn("BatchNorm*d", "LazyBatchNorm*d", "SyncBatchNorm")
