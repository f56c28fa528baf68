"""Joins the reports of the shards of one run."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterable, Iterator

from gradspec._core.errors import UsageError
from gradspec._report.report import Report
from gradspec._report.results import Result, held_to

#: Keys of a shard's environment that describe the whole run: the split, a digest of all cases, and `require`.
_OF_SHARDS = ("shards", "selection", "required")


def digest_of(ids: Iterable[str]) -> str:
    """Return a short hash of a set of case ids, by which shards of one selection recognise each other."""
    return hashlib.sha256(ascii(sorted(set(ids))).encode()).hexdigest()[:16]


def _require_one_run(reports: dict[str, Report]) -> None:
    first_name, first = next(iter(reports.items()))
    for (name, report), key in itertools.product(reports.items(), ("torch", "seed")):
        if report.environment.get(key) != first.environment.get(key):
            values = f"{first.environment.get(key)} and {report.environment.get(key)}"
            raise UsageError(f"{first_name} and {name} are not from one run: {key} is {values}")


def _distinct_results(reports: dict[str, Report]) -> list[Result]:
    """Return each case's result once. Reports may overlap, as long as they agree."""
    results: dict[str, Result] = {}
    for name, report in reports.items():
        for result in report.results:
            earlier = results.setdefault(result.id, result)
            if earlier.ok and not result.ok:  # Only one of the two runs was strict, or required the check.
                results[result.id] = result
            if earlier.status != result.status:
                raise UsageError(f"{name} has another result for {result.id} than an earlier report")
    return sorted(results.values(), key=lambda result: (result.entry, result.id))


def _gaps(reports: dict[str, Report]) -> Iterator[str]:
    """Yield a note for each selection of cases whose shards do not add up to all of it."""
    by_selection: dict[str | None, dict[str, Report]] = {}
    for name, report in reports.items():
        # The digest is None for a run that is not sharded, and in reports of 0.2 and earlier.
        by_selection.setdefault(report.environment.get("selection"), {})[name] = report
    for digest, shard_reports in by_selection.items():
        shards = {shard for report in shard_reports.values() for shard in report.environment.get("shards", ())}
        counts = {int(shard.split("/")[1]) for shard in shards}
        if len(counts) > 1:
            raise UsageError(f"the reports are shards of different splits: {', '.join(sorted(shards))}")
        expected = [f"{number}/{count}" for count in counts for number in range(1, count + 1)]
        missing = [shard for shard in expected if shard not in shards]
        ids = [result.id for report in shard_reports.values() for result in report.results]
        which = f" of the cases that {next(iter(shard_reports))} selected" if len(by_selection) > 1 else ""
        if missing:
            yield f"missing shards: {', '.join(missing)}{which}"
        elif digest not in (None, digest_of(ids)):
            yield f"the shards lack some results{which}"


def merged(reports: dict[str, Report]) -> Report:
    """Join reports, given by file name, into one. It is incomplete if a shard or a result is missing."""
    _require_one_run(reports)
    gaps = list(_gaps(reports))
    complete = not gaps and all(report.complete for report in reports.values())
    results = _distinct_results(reports)
    if complete:  # Only the whole run shows whether a required check was skipped everywhere.
        required = [name for report in reports.values() for name in report.environment.get("required", ())]
        results = held_to(required, results)
    notes = [note for report in reports.values() for note in report.notes]
    first = next(iter(reports.values()))
    environment = {key: value for key, value in first.environment.items() if key not in _OF_SHARDS}
    return Report(results, environment, complete, list(dict.fromkeys(notes + gaps)))
