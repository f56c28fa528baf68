"""Output for GitHub Actions: an annotation for each finding, and a job summary in Markdown."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from gradspec._core.plain_text import one_line
from gradspec._report import wording
from gradspec._report.findings import Finding
from gradspec._report.heartbeat import to_standard_error
from gradspec._report.report import Report
from gradspec._report.text import finding_lines

# The runner obeys a line that starts with "::" after any white space, and "##[" anywhere in a line.
_COMMAND_START = re.compile(r"^([^\S\n]*):(?=:)", re.MULTILINE)
_MARKUP = re.compile(r"[&<>\"`*\[\]|@]")
# GitHub drops the whole summary of a step if it is over 1 MiB. Half is left for other commands of the step.
_LARGEST_SUMMARY = 512 * 1024


def is_active() -> bool:
    return os.environ.get("GITHUB_ACTIONS", "").lower() not in ("", "false", "0")


def inert(text: str) -> str:
    """On GitHub Actions, escape whatever the runner would take for a command in text that goes to the log."""
    if not is_active():
        return text
    return _COMMAND_START.sub(r"\1\\x3a", text).replace("##[", r"##\x5b")


def _escaped_message(text: str) -> str:
    text = text.replace("##[", r"##\x5b")
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _escaped_property(text: str) -> str:
    return _escaped_message(text).replace(":", "%3A").replace(",", "%2C")


def _in_workspace(file: str) -> str:
    """Return the path from the root of the checkout, which GitHub needs even if a step runs in another folder."""
    if workspace := os.environ.get("GITHUB_WORKSPACE"):
        with contextlib.suppress(ValueError):
            return Path(file).resolve().relative_to(Path(workspace).resolve()).as_posix()
    return file


def _annotation(level: str, finding: Finding) -> str:
    first = finding.results[0]
    title, *lines = (line.plain.removeprefix("  ") for line in finding_lines(finding))
    properties = {}
    if first.place and first.place.file:
        properties = {"file": _in_workspace(first.place.file), "line": str(first.place.line)}
    properties["title"] = f"gradspec: {title}"
    head = ",".join(f"{name}={_escaped_property(one_line(value))}" for name, value in properties.items())
    message = _escaped_message("\n".join(lines))
    return f"::{level} {head}::{message}"


def annotation_lines(report: Report) -> list[str]:
    """Return the workflow commands that mark each finding and each warning on its line."""
    lines = [_annotation("error", finding) for finding in report.findings]
    lines += [_annotation("warning", finding) for finding in report.warnings]
    if not report.complete:
        lines.append("::error title=gradspec::The run is incomplete.")
    return lines


def _literal_block(lines: list[str]) -> str:
    """Return an HTML block that shows the lines as they are, with no Markdown, HTML or mention taking effect."""
    text = _MARKUP.sub(lambda found: f"&#{ord(found[0])};", "\n".join(lines))
    return f"<pre>{text}</pre>"


def job_summary(report: Report) -> str:
    """Return the report in Markdown: the counts, the findings, the warnings and what was not verified."""
    blocks = [f"## gradspec {'passed' if report.ok else 'failed'}", wording.summary(report.results, report.complete)]
    if findings := report.findings:
        blocks.append(f"### {wording.counted(len(findings), 'finding')}")
        blocks += [_literal_block([line.plain for line in finding_lines(finding)]) for finding in findings]
    sections = {
        "Warnings": [wording.warning_line(warning.results, warning.only_in_samples) for warning in report.warnings],
        "Not verified": wording.reasons(report.results),
        "Notes": [one_line(note) for note in report.notes],
    }
    for title, lines in sections.items():
        if lines:
            blocks += [f"### {title}", _literal_block(lines)]
    text = ""
    size = 0
    for block in blocks:
        size += len(block.encode()) + 2
        if size > _LARGEST_SUMMARY:
            return f"{text}The rest is too long for a job summary; see the log.\n\n"
        text += f"{block}\n\n"
    return text


def publish(report: Report) -> list[str]:
    """Add to the job summary if there is one, and return the annotations to print. Elsewhere, do nothing."""
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with open(path, "a", encoding="utf-8") as file:
                file.write(job_summary(report))
        except OSError as error:  # The verdict matters more than its summary.
            to_standard_error(one_line(f"gradspec: cannot write the job summary to {path}: {error.strerror}"))
    return annotation_lines(report) if is_active() else []
