"""Groups results by their cause, across checks, dtypes, modes and entries."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable

import attrs

from gradspec._core.faults import Kind, Place
from gradspec._report.results import RED, Result
from gradspec._report.wording import without_numbers

_WRONG_GRADIENTS = (Kind.WRONG_GRADIENT, Kind.MISSING_GRADIENT)
_WRONG_NUMBERS = (*_WRONG_GRADIENTS, Kind.WRONG_VALUE, Kind.NOT_FINITE)
_BROKEN_PROMISES = (Kind.WRONG_STRUCTURE, Kind.BROKEN_CONTRACT, Kind.RECOMPILATION)
_STOPS = (Kind.EXCEPTION, Kind.CRASH, Kind.TIMEOUT)
# Checks and groups that make the same demand in several ways, so that one fault fails them together.
_DEMANDS = {
    **dict.fromkeys(("forward", "precision", "grad", "gradgrad", "twin", "snapshot"), "the plain step"),
    **dict.fromkeys(("noncontiguous", "memory_format"), "layouts"),
    **dict.fromkeys(("pickle", "deepcopy"), "copies"),
    **dict.fromkeys(("meta_init", "meta_load"), "the meta device"),
    **dict.fromkeys(("jit", "inductor", "deploy"), "compilers"),
    **dict.fromkeys(("device_parity", "replicas", "spmd"), "devices"),
}
_ORDINARY_CHECKS = ("forward", "grad", "training_loop")
_EXCEPTION = re.compile(r"(?:raised|ended with) (.*)")
_DTYPE = re.compile(r"(?i)\b(b?float|double|half|complex)\w*")
_LINE = re.compile(r"^at (.+?:\d+)", re.MULTILINE)


@attrs.frozen
class Finding:
    """The cases that fail for one cause. The first of its `results` shows it most plainly."""

    results: list[Result]


def _fault(result: Result) -> Hashable:
    """What is wrong, and under which demand."""
    demand = _DEMANDS.get(result.check) or _DEMANDS.get(result.group) or result.check
    if result.kind not in _WRONG_GRADIENTS:
        return result.kind, demand
    return Kind.WRONG_GRADIENT, _DEMANDS["grad"] if result.group == "contract" else demand  # It is the same backward.


def _part(result: Result) -> Hashable:
    return _fault(result), result.entry, result.place.submodule if result.place else ""


def _innermost_culprit(result: Result) -> str:
    """An operator or an autograd Function, if the check has found one."""
    place = result.place or Place()
    if place.operator:
        return f"{place.operator.partition('(')[0]} on {result.device}"
    # Functions of one name differ in their line.
    return f"{place.culprit} {place.source}" if place.culprit.endswith("Backward") else ""


def _cause(result: Result, culprit: str) -> Hashable:
    """`culprit` is the innermost that any check has found in this part of the entry."""
    place = result.place or Place()
    if result.suggestion == "differentiable=False":
        return result.suggestion, result.entry
    if result.kind in (*_WRONG_NUMBERS, *_BROKEN_PROMISES):
        return _fault(result), _innermost_culprit(result) or culprit or place.culprit or result.entry
    first_line = without_numbers(result)
    if result.kind not in _STOPS:
        return result.status, result.kind, result.entry, first_line
    raised = _EXCEPTION.search(first_line)
    line = _LINE.search(f"at {place.source}" if place.source else result.message)
    owner = "" if "<locals>" in first_line else place.culprit or result.entry  # Such a name says where.
    return _DTYPE.sub("#", raised[1] if raised else first_line), line[1] if line else owner


def _harm(result: Result) -> tuple[int, bool]:
    """The lowest is the worst: what nobody would notice, and then what everybody would meet."""
    is_unusual = result.check not in _ORDINARY_CHECKS
    ranks = (
        result.kind in _WRONG_NUMBERS,
        result.kind in _STOPS and not is_unusual,
        result.kind in _BROKEN_PROMISES,
        result.kind in _STOPS,
        result.status in RED,
        True,
    )
    return ranks.index(True), is_unusual


def findings_among(results: Iterable[Result]) -> list[Finding]:
    ranked = sorted(results, key=_harm)
    culprits = {_part(result): found for result in reversed(ranked) if (found := _innermost_culprit(result))}
    by_cause: dict[Hashable, list[Result]] = {}
    for result in ranked:
        by_cause.setdefault(_cause(result, culprits.get(_part(result), "")), []).append(result)
    return list(map(Finding, by_cause.values()))
