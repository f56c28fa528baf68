"""A report for the terminal: the matrix, failures by cause, and a summary."""

from __future__ import annotations

from collections.abc import Sequence

from rich.text import Text

from gradspec._report import wording
from gradspec._report.results import RED, Result, Status, worst

_MARKS = {
    Status.PASSED: (".", "green"),
    Status.FAILED: ("F", "bold red"),
    Status.ERROR: ("E", "bold red"),
    Status.INCONCLUSIVE: ("?", "yellow"),
    Status.XFAILED: ("x", "cyan"),
    Status.UNSUPPORTED: ("u", "dim"),
    Status.SKIPPED: ("-", "dim"),
}
_MOST_QUIET_ROWS, _MOST_LISTED = 30, 5


def _matrix(results: Sequence[Result]) -> list[Text]:
    cells: dict[str, dict[str, list[Result]]] = {}
    groups: dict[str, dict[str, None]] = {}
    for result in results:
        cells.setdefault(result.entry, {}).setdefault(result.check, []).append(result)
        groups.setdefault(wording.one_line(result.group or "checks"), {})[result.check] = None
    rows = {entry: {check: worst(found) for check, found in row.items()} for entry, row in cells.items()}
    if len(rows) > _MOST_QUIET_ROWS:
        quiet = {Status.PASSED, Status.UNSUPPORTED, Status.SKIPPED}
        rows = {entry: row for entry, row in rows.items() if set(row.values()) - quiet}
    hidden = (
        [Text(f"{len(cells) - len(rows)} entries with nothing to report are not shown")]
        if len(rows) < len(cells)
        else []
    )
    if not rows:
        return hidden
    margin = max(len(wording.one_line(entry)) for entry in rows)
    widths = {group: max(len(group), len(checks)) for group, checks in groups.items()}
    lines = [Text(" " * margin + "".join(f"  {group:{width}}" for group, width in widths.items()).rstrip(), "bold")]
    for entry, row in rows.items():
        line = Text(f"{wording.one_line(entry):{margin}}")
        for group, checks in groups.items():
            line.append("  ")
            for check in checks:
                line.append(*_MARKS[row[check]] if check in row else (" ", ""))
            line.append(" " * (widths[group] - len(checks)))
        line.rstrip()
        lines.append(line)
    seen = {status for row in rows.values() for status in row.values()}
    legend = [f"{group}: {wording.one_line(' '.join(checks))}" for group, checks in groups.items()]
    legend.append("   ".join(f"{mark} {status}" for status, (mark, _) in _MARKS.items() if status in seen))
    return [*lines, *hidden, Text(), *(Text(line, "dim") for line in legend)]


def failure(alike: Sequence[Result]) -> list[Text]:
    first, *others = alike
    lines = [
        Text(wording.headline(first), _MARKS[first.status][1]),
        *(Text(f"  {line}") for line in wording.details(first)),
    ]
    if others:
        lines.append(Text(f"  the same in {len(others)} more:", "dim"))
        listed = [f"    {wording.one_line(each.check)}  {wording.subject(each)}" for each in others[:_MOST_LISTED]]
        lines += [Text(line, "dim") for line in listed + (["    ..."] if others[_MOST_LISTED:] else [])]
    return lines


def render(results: Sequence[Result], complete: bool = True, notes: Sequence[str] = ()) -> Text:
    blocks = [_matrix(results)]
    for statuses in ((Status.INCONCLUSIVE,), RED):
        blocks += map(failure, wording.by_cause(each for each in results if each.status in statuses))
    good = complete and not any(result.status in RED for result in results)
    last = Text(wording.summary(results, complete), "bold green" if good else "bold red")
    blocks.append([*(Text(wording.one_line(note)) for note in notes), last])
    return Text("\n\n").join(Text("\n").join(block) for block in blocks if block)
