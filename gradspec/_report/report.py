"""The report of a run, and its JSON form."""

from __future__ import annotations

import importlib.metadata
import json
import os
import platform
from collections.abc import Sequence
from typing import Any

import attrs
import torch

from gradspec._core.errors import UsageError, summarize
from gradspec._core.files import read_text, write_atomically
from gradspec._report import page, text
from gradspec._report.results import RED, Result, from_json, to_json

FORMAT = 1


def _installed(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def environment(seed: int, devices: Sequence[str]) -> dict[str, Any]:
    return {
        "gradspec": _installed("gradspec"),
        "torch": str(torch.__version__),
        "torch_xla": _installed("torch_xla") if "xla" in devices else None,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "devices": list(devices),
        "seed": seed,
    }


@attrs.frozen(repr=False)
class Report:
    """`complete` is False if the run was interrupted. `notes` are about the run as a whole."""

    results: list[Result]
    environment: dict[str, Any] = attrs.Factory(dict)
    complete: bool = True
    notes: list[str] = attrs.Factory(list)

    @property
    def ok(self) -> bool:
        """Whether there are results, the run ended, and none is `failed` or `error`."""
        return self.complete and bool(self.results) and not any(result.status in RED for result in self.results)

    def __repr__(self) -> str:
        return text.render(self.results, self.complete, self.notes).plain

    def _repr_html_(self) -> str:
        return page.embedded(self.results, self.environment, self.complete, self.notes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON. A reader sees the old file or the new one, never a part."""
        head = {"format": FORMAT, "environment": self.environment, "complete": self.complete, "notes": self.notes}
        lines = ",\n".join(json.dumps(to_json(result)) for result in self.results)
        write_atomically(path, f'{json.dumps(head)[:-1]}, "results": [\n{lines}\n]}}\n')

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Report:
        content = read_text(path)
        try:
            data = json.loads(content)
            version = data["format"]
            if type(version) is int and version > FORMAT:
                raise UsageError(
                    f"{path} is a report of format {version}, newer than this gradspec's {FORMAT}; upgrade it"
                )
            if version != FORMAT:
                raise TypeError(f"unknown format {version!r}")
            results = [from_json(each) for each in data["results"]]
            return cls(
                results,
                dict(data["environment"]),
                bool(data.get("complete", True)),
                list(map(str, data.get("notes", ()))),
            )
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            if isinstance(error, UsageError) and "newer" in str(error):
                raise
            raise UsageError(f"{path} is not a gradspec report ({summarize(error)})") from None


def merged(reports: dict[str, Report]) -> Report:
    """The shards of one run, by file name, as one report."""
    (first_name, first), results = next(iter(reports.items())), dict[str, Result]()
    for name, report in reports.items():
        for key in ("torch", "seed"):
            if report.environment.get(key) != first.environment.get(key):
                values = f"{first.environment.get(key)} and {report.environment.get(key)}"
                raise UsageError(f"{first_name} and {name} are not from one run: {key} is {values}")
        for result in report.results:
            if results.setdefault(result.id, result).status != result.status:
                raise UsageError(f"{name} has another result for {result.id} than an earlier report")
    shards = {shard for report in reports.values() for shard in report.environment.get("shards", ())}
    counts = {int(shard.split("/")[1]) for shard in shards}
    if len(counts) > 1:
        raise UsageError(f"the reports are shards of different splits: {', '.join(sorted(shards))}")
    absent = [f"{at}/{count}" for count in counts for at in range(1, count + 1) if f"{at}/{count}" not in shards]
    notes = [note for report in reports.values() for note in report.notes if not note.startswith("missing shards")]
    notes += [f"missing shards: {', '.join(absent)}"] if absent else []
    environment = {key: value for key, value in first.environment.items() if key != "shards"}
    environment |= {"shards": sorted(shards)} if absent else {}
    complete = not absent and all(report.complete for report in reports.values())
    return Report(
        sorted(results.values(), key=lambda each: (each.entry, each.id)),
        environment,
        complete,
        list(dict.fromkeys(notes)),
    )
