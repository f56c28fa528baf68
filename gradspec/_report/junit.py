"""A report as JUnit XML."""

from __future__ import annotations

from xml.etree import ElementTree

from gradspec._core.plain_text import one_line, printable
from gradspec._report import wording
from gradspec._report.report import Report
from gradspec._report.results import Result, Status


def _element(result: Result) -> str | None:
    if result.status is Status.ERROR:
        return "error"
    if not result.ok:
        return "failure"
    return None if result.status is Status.PASSED else "skipped"


def junit(report: Report) -> str:
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="gradspec")
    suite.set("time", f"{sum(result.seconds for result in report.results):.3f}")
    properties = ElementTree.SubElement(suite, "properties")
    for name, value in report.environment.items():
        ElementTree.SubElement(properties, "property", name=one_line(name), value=one_line(str(value)))
    for result in report.results:
        names = {"classname": one_line(result.entry), "name": one_line(result.id)}
        case = ElementTree.SubElement(suite, "testcase", names, time=f"{result.seconds:.3f}")
        if element := _element(result):
            first = printable(result.message).partition("\n")[0]
            outcome = ElementTree.SubElement(case, element, type=result.status.value, message=first)
            outcome.text = "\n".join(wording.details(result))
    if not report.complete:  # A server that reads only this file must not see green.
        case = ElementTree.SubElement(suite, "testcase", classname="gradspec", name="complete")
        ElementTree.SubElement(case, "error", message="the run is incomplete")
    for total, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(total, str(len(suite.findall(f".//{tag}"))))
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"
