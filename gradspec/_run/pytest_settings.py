"""pytest's `pythonpath`, which a project's test files rely on for their imports."""

from __future__ import annotations

import configparser
import contextlib
import itertools
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gradspec._core.errors import UsageError
from gradspec._core.files import read_text
from gradspec._run.toml_files import read_toml

_INI_SECTIONS = {"pytest.ini": "pytest", ".pytest.ini": "pytest", "tox.ini": "pytest", "setup.cfg": "tool:pytest"}
_FILES = ("pytest.toml", "pytest.ini", ".pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg")


def _options_in(path: Path) -> Mapping[str, Any] | None:
    """Return pytest's options in a file, or None. A file that cannot be read is for pytest to complain about."""
    with contextlib.suppress(UsageError, configparser.Error, KeyError, TypeError):
        if path.suffix == ".toml":
            content = read_toml(path)
            table = content["tool"]["pytest"] if path.name == "pyproject.toml" else content["pytest"]
            return table.get("ini_options", table)
        parser = configparser.ConfigParser(interpolation=None)
        parser.read_string(read_text(path))
        return parser[_INI_SECTIONS[path.name]]
    return None


def pytest_pythonpath() -> list[str]:
    """Return the folders of `pythonpath` in the nearest pytest configuration, relative to the working folder."""
    for folder, name in itertools.product((Path.cwd(), *Path.cwd().parents), _FILES):
        if (folder / name).is_file() and (options := _options_in(folder / name)) is not None:
            paths = options.get("pythonpath", [])
            if isinstance(paths, str):
                paths = shlex.split(paths)
            return [os.path.relpath(folder / path) for path in paths]
    return []
