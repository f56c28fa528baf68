"""Defaults from `[tool.gradspec]` in the nearest pyproject.toml, and from GRADSPEC_* variables."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from gradspec._backends.registry import device_named, split_index
from gradspec._checks.registry import select_checks
from gradspec._checks.stored.revisions import baseline_folder
from gradspec._core.dtypes import as_dtypes
from gradspec._core.errors import UsageError
from gradspec._core.files import read_text
from gradspec._run import toml_files as toml
from gradspec._run.expectations import read_rules
from gradspec._run.plan import Options
from gradspec._run.pytest_settings import pytest_pythonpath
from gradspec._spec.validation import boolean, is_int, must_be

_LISTS = ("targets", "plugins", "checks", "devices", "dtypes", "rules", "require")
_VARIABLES = {
    "checks": "GRADSPEC_CHECK",
    "devices": "GRADSPEC_DEVICE",
    "dtypes": "GRADSPEC_DTYPE",
    "rules": "GRADSPEC_RULES",
    "require": "GRADSPEC_REQUIRE",
}
_SWITCH_VALUES = {"1": True, "true": True, "0": False, "false": False}


@attrs.frozen(kw_only=True)
class Settings:
    """A command's settings as plain values, so that they can be sent to a worker on another machine."""

    targets: list[str] = attrs.Factory(list)
    #: Files to import for what they register.
    plugins: list[str] = attrs.Factory(list)
    #: A git revision or a folder of snapshots, as the user wrote it.
    against: str | None = None
    #: The folder that `against` stands for, once the command has found it. Its workers then need not export it again.
    baseline: str | None = None
    checks: list[str] | None = None
    devices: list[str] | None = None
    dtypes: list[str] | None = None
    rules: list[str] = attrs.Factory(list)
    require: list[str] = attrs.Factory(list)
    seed: int = attrs.field(default=0, validator=must_be("a whole number", is_int))
    strict: bool = attrs.field(default=False, validator=boolean)
    cpu_fallback: bool = attrs.field(default=True, validator=boolean)
    workers: int | None = attrs.field(
        default=None, validator=must_be("0 or more", lambda n: n is None or (is_int(n) and n >= 0))
    )
    timeout: float = attrs.field(
        default=600,
        validator=must_be("a positive number of seconds", lambda n: type(n) in (int, float) and 0 < n < 1e8),
    )
    audit: bool = False
    #: Whether to reuse the results of the last run that no edit has affected.
    changed: bool = False
    #: Folders to import from: those of pytest's `pythonpath`.
    pythonpath: list[str] = attrs.Factory(list)

    def options(self) -> Options:
        """Return the run's options. Call it after importing the targets, which may register checks and devices."""
        return Options(
            checks=self.checks and toml.check_names("checks", self.checks),
            devices=self.devices and toml.lower_words("devices", self.devices),
            dtypes=self.dtypes and toml.words("dtypes", self.dtypes),
            seed=self.seed,
            against=self.find_baseline(),
            require=self.require and toml.check_names("require", self.require),
            strict=self.strict,
            rules=tuple(rule for path in self.rules for rule in read_rules(path)),
            forbid_fallback=not self.cpu_fallback,
            audit=self.audit,
            command=tuple(self._command()),
        )

    def find_baseline(self) -> str | None:
        """Return the folder that `against` stands for. A revision is exported the first time."""
        if self.baseline is not None and os.path.isdir(self.baseline):  # A worker may be on another machine.
            return self.baseline
        return baseline_folder(self.against) if self.against else None

    def _command(self) -> Iterator[str]:
        """Yield the words of a command that runs the same entries under the same conditions."""
        yield from ("gradspec", "run", *self.targets)
        for path in self.rules:
            yield from ("--rules", path)
        for path in self.plugins:
            yield from ("--plugin", path)
        if self.against:
            yield from ("--against", self.against)
        if indexed := [name for name in self.devices or () if ":" in name]:
            yield from ("--device", ",".join(indexed))
        if self.strict:
            yield "--strict"
        if not self.cpu_fallback:
            yield "--no-cpu-fallback"
        if self.audit:
            yield "--no-rules"


def _project_file() -> Path | None:
    """Return the nearest pyproject.toml, unless it does not mention gradspec. It is then never parsed."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        path = folder / "pyproject.toml"
        if path.is_file():
            return path if "gradspec" in read_text(path).lower() else None
    return None


def _table(content: dict[str, Any], name: str) -> Any:
    """Return a TOML table, whatever the case of its name."""
    return next((value for key, value in content.items() if key.lower() == name), {})


def _from_working_folder(name: str, project: Path, is_always_path: bool) -> str:
    """Convert a path that is relative to the project's folder. A name that is no path there may be a module's."""
    path = project / name
    return os.path.relpath(path) if is_always_path or path.exists() else name


def _from_project() -> Settings:
    """Return the settings in `[tool.gradspec]`, or the defaults if there is no such table."""
    path = _project_file()
    if path is None:
        return Settings()
    table = _table(_table(toml.read_toml(path), "tool"), "gradspec")
    try:
        given = toml.with_known_keys(table, *_LISTS, "seed", "strict", "cpu_fallback", "workers", "timeout")
        given |= {key: toml.texts(key, given[key]) for key in _LISTS if key in given}
        for key in {"targets", "plugins", "rules"} & given.keys():
            given[key] = [_from_working_folder(name, path.parent, key == "rules") for name in given[key]]
        if "dtypes" in given:
            as_dtypes(toml.words("dtypes", given["dtypes"]))
        return Settings(**given)
    except UsageError as error:
        raise UsageError(f"{path}, [tool.gradspec]: {error}") from None


def require_known_project_names() -> None:
    """Raise UsageError if pyproject.toml names an unknown check or device. Call it once the targets are imported."""
    settings = _from_project()
    try:
        select_checks(settings.checks and toml.check_names("checks", settings.checks))
        for name in toml.lower_words("devices", settings.devices) if settings.devices else ():
            device_named(split_index(name)[0])
    except UsageError as error:
        raise UsageError(f"{_project_file()}, [tool.gradspec]: {error}") from None


def load_settings() -> Settings:
    """Return the project's settings, overridden by the GRADSPEC_* variables."""
    changes: dict[str, Any] = {key: [os.environ[name]] for key, name in _VARIABLES.items() if os.environ.get(name)}
    if "rules" in changes:
        changes["rules"] = changes["rules"][0].split(os.pathsep)
    if seed := os.environ.get("GRADSPEC_SEED"):
        try:
            changes["seed"] = int(seed)
        except ValueError:
            raise UsageError(f"GRADSPEC_SEED must be a whole number, not {seed!r}") from None
    if strict := os.environ.get("GRADSPEC_STRICT"):
        if strict.lower() not in _SWITCH_VALUES:
            raise UsageError(f"GRADSPEC_STRICT must be 1 or 0, not {strict!r}")
        changes["strict"] = _SWITCH_VALUES[strict.lower()]
    if against := os.environ.get("GRADSPEC_AGAINST"):
        changes["against"] = against
    return attrs.evolve(_from_project(), pythonpath=pytest_pythonpath(), **changes)
