"""Renders a report for the terminal: the matrix, warnings and failures by cause, and a summary."""

from __future__ import annotations

from collections.abc import Sequence

from rich.text import Text

from gradspec._core.faults import Kind
from gradspec._core.plain_text import one_line
from gradspec._report import wording
from gradspec._report.findings import Finding, failing_findings, findings_among, warning_findings
from gradspec._report.results import Result, Status, tally

#: The character and the style of each status in the matrix.
_MARKS = {
    Status.PASSED: (".", "green"),
    Status.FAILED: ("F", "bold red"),
    Status.ERROR: ("E", "bold red"),
    Status.INCONCLUSIVE: ("?", "yellow"),
    Status.WARNING: ("w", "yellow"),
    Status.XFAILED: ("x", "cyan"),
    Status.UNSUPPORTED: ("u", "dim"),
    Status.SKIPPED: ("-", "dim"),
}
# A matrix with more rows than fit on a screen leaves out those that have only these statuses. Warnings are among
# them because each has its own line below.
_QUIET = {Status.PASSED, Status.WARNING, Status.UNSUPPORTED, Status.SKIPPED}
_MOST_ROWS_OF_A_FULL_MATRIX = 30
_MOST_CASES_LISTED = 5
_MOST_REASONS = 12
#: For each group, its checks.
Columns = dict[str, list[str]]
#: For each check, the most alarming status among an entry's cases.
Row = dict[str, Status]


def _columns(results: Sequence[Result]) -> Columns:
    """Return the checks to show. One that did not apply to any entry is left out."""
    applicable = [result for result in results if result.kind is not Kind.NOT_APPLICABLE] or results
    shown = {result.check for result in applicable}
    columns: Columns = {}
    for group, check in dict.fromkeys((result.group, result.check) for result in results):
        if check in shown:
            columns.setdefault(one_line(group or "checks"), []).append(check)
    return columns


def _rows(results: Sequence[Result], columns: Columns) -> dict[str, Row]:
    shown = {check for checks in columns.values() for check in checks}
    cells: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        if result.check in shown:
            cells.setdefault((one_line(result.entry), result.check), []).append(result)
    rows: dict[str, Row] = {}
    for (entry, check), cases in cells.items():
        rows.setdefault(entry, {})[check] = next(iter(tally(cases)))
    return rows


def _row_text(name: str, row: Row, columns: Columns) -> Text:
    line = Text(name)
    for group, checks in columns.items():
        line.append("  ")
        for check in checks:
            mark, style = _MARKS[row[check]] if check in row else (" ", "")
            line.append(mark, style)
        line.append(" " * (len(group) - len(checks)))
    line.rstrip()
    return line


def _legend(rows: dict[str, Row], columns: Columns) -> list[Text]:
    lines = [f"{group}: {one_line(' '.join(checks))}" for group, checks in columns.items()]
    seen = {status for row in rows.values() for status in row.values()}
    lines.append("   ".join(f"{mark} {status}" for status, (mark, _) in _MARKS.items() if status in seen))
    return [Text(line, "dim") for line in lines]


def _matrix(results: Sequence[Result]) -> list[Text]:
    """Return a table with a row for each entry and a character for each check."""
    columns = _columns(results)
    all_rows = rows = _rows(results, columns)
    if len(rows) > _MOST_ROWS_OF_A_FULL_MATRIX:
        rows = {entry: row for entry, row in rows.items() if set(row.values()) - _QUIET}
    hidden_note = []
    if len(rows) < len(all_rows):
        hidden_note = [Text(f"{len(all_rows) - len(rows)} entries with nothing to report are not shown")]
    if not rows:
        return hidden_note
    margin = max(map(len, rows))
    head = " " * margin + "".join(f"  {group:{len(checks)}}" for group, checks in columns.items())
    body = [_row_text(entry.ljust(margin), row, columns) for entry, row in rows.items()]
    return [Text(head.rstrip(), "bold"), *body, *hidden_note, Text(), *_legend(rows, columns)]


def _further_cases(results: Sequence[Result]) -> list[Text]:
    """List a few of a finding's cases after the first. One of each entry and check leads, to show its reach."""
    leading: dict[tuple[str, str], Result] = {}
    for result in results:
        leading.setdefault((result.entry, result.check), result)
    others = sorted(results[1:], key=lambda result: leading[result.entry, result.check] is not result)
    lines = [f"  the same in {len(others)} more:"]
    lines += [f"    {one_line(result.check)}  {wording.subject(result)}" for result in others[:_MOST_CASES_LISTED]]
    if len(others) > _MOST_CASES_LISTED:
        lines.append("    ...")
    return [Text(line, "dim") for line in lines]


def failure(results: Sequence[Result]) -> list[Text]:
    """Return the lines for results that are known to have one cause."""
    return finding_lines(Finding(list(results)))


def finding_lines(finding: Finding, with_traceback: bool = False) -> list[Text]:
    """Return the lines for one finding: its first case in full, and the names of some others."""
    first = finding.results[0]
    style = _MARKS[first.status][1] if first.ok else "bold red"
    lines = [Text(wording.headline(first), style)]
    lines += [Text(f"  {line}") for line in wording.details(first, with_traceback, finding.only_in_samples)]
    if len(finding.results) > 1:
        lines += _further_cases(finding.results)
    return lines


def _unverified(results: Sequence[Result]) -> list[Text]:
    """Return the block that says what the run did not verify, and what the checks waived."""
    lines = []
    if reasons := wording.reasons(results):
        lines.append(Text("not verified:", "bold"))
        lines += [Text(f"  {reason}", "dim") for reason in reasons[:_MOST_REASONS]]
        if len(reasons) > _MOST_REASONS:
            lines.append(Text(f"  and {len(reasons) - _MOST_REASONS} rarer reasons", "dim"))
    if counts := wording.waiver_counts(results):
        lines.append(Text.assemble(("waivers: ", "bold"), (counts, "dim")))
    return lines


def _warnings(results: list[Result], in_full: bool) -> list[list[Text]]:
    """Return one block with a line for each cause, or with `in_full` a block for each, as for a failure."""
    warnings = warning_findings(results)
    if in_full:
        return [finding_lines(warning, with_traceback=True) for warning in warnings]
    if not warnings:
        return []
    title = Text.assemble(("warnings", "bold yellow"), (" (--tb shows them in full):", "dim"))
    lines = [Text(f"  {wording.warning_line(warning.results, warning.only_in_samples)}") for warning in warnings]
    return [[title, *lines]]


def render(results: list[Result], notes: Sequence[str], summary: Text, with_traceback: bool) -> Text:
    """Return the whole report. Failures come last, where they are still on the screen when the run ends."""
    blocks = [_matrix(results), _unverified(results), *_warnings(results, with_traceback)]
    undecided = findings_among(result for result in results if result.kind is Kind.UNDECIDED and result.ok)
    blocks += [finding_lines(finding, with_traceback) for finding in undecided + failing_findings(results)]
    blocks.append([*(Text(one_line(note)) for note in notes), summary])
    return Text("\n\n").join(Text("\n").join(block) for block in blocks if block)
