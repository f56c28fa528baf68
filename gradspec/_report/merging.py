"""Joins the reports of the shards of one run."""

from __future__ import annotations

import itertools

from gradspec._core.errors import UsageError
from gradspec._report.report import Report
from gradspec._report.results import Result

_MISSING = "missing shards: "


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


def _shards_of(report: Report) -> set[str]:
    return set(report.environment.get("shards", ()))


def _note_on_absent(shards: set[str]) -> list[str]:
    counts = {int(shard.split("/")[1]) for shard in shards}
    if len(counts) > 1:
        raise UsageError(f"the reports are shards of different splits: {', '.join(sorted(shards))}")
    absent = [f"{at}/{count}" for count in counts for at in range(1, count + 1) if f"{at}/{count}" not in shards]
    return [_MISSING + ", ".join(absent)] if absent else []


def merged(reports: dict[str, Report]) -> Report:
    """The reports are given by file name."""
    _require_one_run(reports)
    shards = {shard for report in reports.values() for shard in _shards_of(report)}
    absent = _note_on_absent(shards)
    notes = [note for each in reports.values() for note in each.notes if note not in _note_on_absent(_shards_of(each))]
    first = next(iter(reports.values()))
    environment = {key: value for key, value in first.environment.items() if key != "shards"}
    if absent:
        environment["shards"] = sorted(shards)
    complete = not absent and all(report.complete for report in reports.values())
    return Report(_distinct_results(reports), environment, complete, list(dict.fromkeys(notes + absent)))
