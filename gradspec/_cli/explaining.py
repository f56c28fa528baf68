"""`gradspec explain`."""

from __future__ import annotations

import argparse
import itertools

from gradspec._checks.registry import known_checks, known_groups, select_checks
from gradspec._cli.session import settings_from
from gradspec._cli.targets import Targets
from gradspec._core.plain_text import one_line, printable


def explain(arguments: argparse.Namespace) -> int:
    """Print a check's docstring, or list the checks of one group or of all."""
    settings = settings_from(arguments)
    Targets(settings.pythonpath, settings.plugins)  # Plugins register checks.
    name = arguments.name
    if name is None or name in known_groups():
        checks = select_checks(name) if name else list(known_checks().values())
        for group, members in itertools.groupby(checks, lambda check: check.group):
            print(group, *(f"  {check.name:19} {one_line(check.summary)}" for check in members), sep="\n")
        return 0
    (check,) = select_checks(name)
    print(f"{check.name} (group {check.group}; runs {check.where})\n\n{printable(check.explanation)}")
    return 0
