"""Renders a report as JUnit XML."""

from __future__ import annotations

from xml.etree import ElementTree

from gradspec._core.plain_text import one_line, printable
from gradspec._report import wording
from gradspec._report.report import Report
from gradspec._report.results import Result, Status

#: The attributes of the suite that count elements, and the tag that each counts.
_TOTALS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def _outcome_tag(result: Result) -> str | None:
    """Return the tag of the element that says how the case ended. A pass has none."""
    if result.status is Status.ERROR:
        return "error"
    if not result.ok:
        return "failure"
    if result.status in (Status.PASSED, Status.WARNING):
        return None
    return "skipped"


def _add_case(suite: ElementTree.Element, result: Result) -> None:
    names = {"classname": one_line(result.entry), "name": one_line(result.id)}
    case = ElementTree.SubElement(suite, "testcase", names, time=f"{result.seconds:.3f}")
    if result.place and result.place.file:
        case.set("file", one_line(result.place.file))
        case.set("line", str(result.place.line))
    if tag := _outcome_tag(result):
        message = printable(wording.first_line(result))
        outcome = ElementTree.SubElement(case, tag, type=result.status.value, message=message)
        outcome.text = "\n".join(wording.details(result))
    elif result.status is Status.WARNING:
        # JUnit has no element for a warning. The case ran, so it is a pass with output, and not a skip.
        ElementTree.SubElement(case, "system-out").text = "warning: " + "\n".join(wording.details(result))


def junit(report: Report) -> str:
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="gradspec")
    suite.set("time", f"{sum(result.seconds for result in report.results):.3f}")
    properties = ElementTree.SubElement(suite, "properties")
    for name, value in report.environment.items():
        ElementTree.SubElement(properties, "property", name=one_line(name), value=one_line(str(value)))
    for result in report.results:
        _add_case(suite, result)
    if not report.complete:  # A server that reads only this file must not see green.
        case = ElementTree.SubElement(suite, "testcase", classname="gradspec", name="complete")
        ElementTree.SubElement(case, "error", message="the run is incomplete")
    for total, tag in _TOTALS.items():
        suite.set(total, str(len(suite.findall(f".//{tag}"))))
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"
