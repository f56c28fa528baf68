"""Joins the reports of the shards of one run."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterable, Iterator

from gradspec._core.errors import UsageError
from gradspec._report.report import Report
from gradspec._report.results import Result, held_to

#: What a shard's environment says of the whole run: its parts, the digest of its cases, and what it requires.
_OF_SHARDS = ("shards", "selection", "required")


def digest_of(ids: Iterable[str]) -> str:
    return hashlib.sha256(ascii(sorted(set(ids))).encode()).hexdigest()[:16]


def _require_one_run(reports: dict[str, Report]) -> None:
    first_name, first = next(iter(reports.items()))
    for (name, report), key in itertools.product(reports.items(), ("torch", "seed")):
        if report.environment.get(key) != first.environment.get(key):
            values = f"{first.environment.get(key)} and {report.environment.get(key)}"
            raise UsageError(f"{first_name} and {name} are not from one run: {key} is {values}")


def _distinct_results(reports: dict[str, Report]) -> list[Result]:
    results: dict[str, Result] = {}
    for name, report in reports.items():
        for result in report.results:
            if results.setdefault(result.id, result).status != result.status:
                raise UsageError(f"{name} has another result for {result.id} than an earlier report")
    return sorted(results.values(), key=lambda each: (each.entry, each.id))


def _gaps(reports: dict[str, Report]) -> Iterator[str]:
    """The shards of each selection must add up to all of it. Reports of 0.2 and earlier do not name theirs."""
    by_selection: dict[str | None, dict[str, Report]] = {}
    for name, report in reports.items():
        by_selection.setdefault(report.environment.get("selection"), {})[name] = report
    for selection, own in by_selection.items():
        shards = {shard for report in own.values() for shard in report.environment.get("shards", ())}
        counts = {int(shard.split("/")[1]) for shard in shards}
        if len(counts) > 1:
            raise UsageError(f"the reports are shards of different splits: {', '.join(sorted(shards))}")
        expected = [f"{at}/{count}" for count in counts for at in range(1, count + 1)]
        which = f" of the cases that {next(iter(own))} selected" if len(by_selection) > 1 else ""
        if absent := [shard for shard in expected if shard not in shards]:
            yield f"missing shards: {', '.join(absent)}{which}"
        elif selection not in (None, digest_of(result.id for report in own.values() for result in report.results)):
            yield f"the shards lack some results{which}"


def merged(reports: dict[str, Report]) -> Report:
    """The reports are given by file name."""
    _require_one_run(reports)
    gaps = list(_gaps(reports))
    complete = not gaps and all(report.complete for report in reports.values())
    required = [name for report in reports.values() for name in report.environment.get("required", ()) if complete]
    notes = [note for report in reports.values() for note in report.notes]
    first = next(iter(reports.values()))
    environment = {key: value for key, value in first.environment.items() if key not in _OF_SHARDS}
    return Report(held_to(required, _distinct_results(reports)), environment, complete, [*dict.fromkeys(notes + gaps)])
