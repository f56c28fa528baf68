"""The report of a run, and its JSON form."""

from __future__ import annotations

import html
import importlib.metadata
import json
import os
import platform
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from rich.text import Text

from gradspec import __version__
from gradspec._backends.registry import device_named
from gradspec._core.errors import UsageError, summarize
from gradspec._core.files import read_text, write_atomically
from gradspec._report import page, text, wording
from gradspec._report.findings import Finding, failing_findings, warning_findings
from gradspec._report.results import Result
from gradspec._report.stored_results import from_json, to_json

FORMAT = 1
_FRAME_ATTRIBUTES = 'sandbox="allow-scripts" title="gradspec report" style="width:100%;height:32rem;border:0"'


def _installed(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def environment(seed: int, devices: Sequence[str]) -> dict[str, Any]:
    """Describe the versions, the machine and the seed of a run."""
    return {
        "gradspec": __version__,
        "torch": str(torch.__version__),
        "torch_xla": _installed("torch_xla") if "xla" in devices else None,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "devices": list(devices),
        "hardware": "; ".join(f"{name}: {text}" for name in devices if (text := device_named(name).describe())),
        "seed": seed,
    }


@attrs.frozen(repr=False)
class Report:
    """The results of a run. It prints as the command does, and shows the HTML page in a notebook.

    Args:
        results: A `Result` for each case.
        environment: The releases, the devices with their hardware, and the seed.
        complete: False if the run was interrupted or stopped.
        notes: Remarks on the run as a whole.

    Examples:
        >>> run(ModuleInfo(nn.Tanh, inputs=randn(3)), checks="grad", devices="cpu").save("report.json")
        >>> Report.load("report.json").ok
        True
    """

    results: list[Result]
    environment: dict[str, Any] = attrs.Factory(dict)
    complete: bool = True
    notes: list[str] = attrs.Factory(list)

    @property
    def ok(self) -> bool:
        """Whether there are results, the run ended, and each result is ok."""
        return self.complete and bool(self.results) and all(result.ok for result in self.results)

    @property
    def findings(self) -> list[Finding]:
        """The results that are not ok, grouped by cause, the most harmful first. Each finding has its `results`."""
        return failing_findings(self.results)

    @property
    def warnings(self) -> list[Finding]:
        """The warnings that leave the run green, grouped by cause. In a strict run they are among the `findings`."""
        return warning_findings(self.results)

    def __repr__(self) -> str:
        return rendered(self).plain

    def _repr_html_(self) -> str:
        frame = f'<iframe {_FRAME_ATTRIBUTES} srcdoc="{html.escape(as_html(self))}"></iframe>'
        return f"<p>{html.escape(wording.summary(self.results, self.complete))}</p>{frame}"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as JSON. A reader sees the old file or the new one, never a part of one."""
        write_atomically(path, as_json(self))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Report:
        """Read a report that `save` or `--json` wrote, in this release or an earlier one."""
        content = read_text(path)
        try:
            data = json.loads(content)
            version = data["format"]
            if version == FORMAT:
                results = list(map(from_json, data["results"]))
                notes = list(map(str, data.get("notes", ())))
                return cls(results, dict(data["environment"]), bool(data.get("complete", True)), notes)
            if type(version) is not int or version < FORMAT:
                raise TypeError(f"unknown format {version!r}")
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise UsageError(f"{path} is not a gradspec report ({summarize(error)})") from None
        raise UsageError(f"{path} is a report of format {version}, newer than this gradspec's {FORMAT}; upgrade it")


def _finding_as_json(finding: Finding) -> dict[str, Any]:
    first = to_json(finding.results[0])
    return {
        **{name: first[name] for name in ("status", "kind", "check", "message", "place")},
        "entries": list(dict.fromkeys(result.entry for result in finding.results)),
        "cases": list(dict.fromkeys(result.id for result in finding.results)),
        "only_in_samples": finding.only_in_samples,
    }


def json_ending(report: Report) -> str:
    """Return the text of the JSON form after the last result, which a run replaces as it appends results."""
    ending = "\n]"
    for name, findings in (("findings", report.findings), ("warnings", report.warnings)):
        items = ",".join(f"\n{json.dumps(_finding_as_json(finding))}" for finding in findings)
        ending += f', "{name}": [{items}]'
    return ending + "}\n"


def as_json(report: Report) -> str:
    """Return the JSON form, with one line for each result and each finding."""
    head = {"format": FORMAT, "environment": report.environment, "complete": report.complete, "notes": report.notes}
    lines = ",\n".join(json.dumps(to_json(result)) for result in report.results)
    return f'{json.dumps(head).removesuffix("}")}, "results": [\n{lines}{json_ending(report)}'


def as_html(report: Report) -> str:
    return page.page(report.results, report.environment, report.complete, report.notes)


def rendered(report: Report, with_traceback: bool = False) -> Text:
    """Return the report as the terminal shows it."""
    summary = Text(wording.summary(report.results, report.complete), "bold green" if report.ok else "bold red")
    return text.render(report.results, report.notes, summary, with_traceback)
