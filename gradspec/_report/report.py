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

from gradspec import __version__
from gradspec._backends.registry import device_named
from gradspec._core.errors import UsageError, summarize
from gradspec._core.files import read_text, write_atomically
from gradspec._report import page, text
from gradspec._report.results import Result
from gradspec._report.stored_results import from_json, to_json

FORMAT = 1


class _Newer(UsageError):
    """The file is a report, but from a later release."""


def _installed(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def environment(seed: int, devices: Sequence[str]) -> dict[str, Any]:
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
        notes: What there is to say about the run as a whole.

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

    def __repr__(self) -> str:
        return text.render(self).plain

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
                raise _Newer(f"{path} is a report of format {version}, newer than this gradspec's {FORMAT}; upgrade it")
            if version != FORMAT:
                raise TypeError(f"unknown format {version!r}")
            results = [from_json(each) for each in data["results"]]
            return cls(
                results,
                dict(data["environment"]),
                bool(data.get("complete", True)),
                list(map(str, data.get("notes", ()))),
            )
        except _Newer:
            raise
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise UsageError(f"{path} is not a gradspec report ({summarize(error)})") from None
