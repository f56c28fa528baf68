"""`gradspec check`: a first verdict without an entry."""

from __future__ import annotations

import argparse
import functools
import textwrap
from pathlib import Path
from typing import Any

import attrs

from gradspec._authoring.first_entry import first_entry, parsed_call, with_shapes_as_specs
from gradspec._cli import cache
from gradspec._cli.running import run_session
from gradspec._cli.session import Session, settings_from
from gradspec._cli.targets import Targets
from gradspec._core.errors import UsageError, unknown
from gradspec._core.files import require_new, write_atomically


def _named(targets: Targets, word: str) -> Any:
    home, _, name = word.rpartition(":")
    if not home or not name.isidentifier():
        raise UsageError(f"{word!r} must be MODULE:NAME or FILE:NAME, as in mylib.layers:Block")
    module = targets.load(home)
    if not hasattr(module, name):
        public = [each for each, value in vars(module).items() if callable(value) and not each.startswith("_")]
        raise UsageError(f"{home}: {unknown('name', name, public)}")
    return getattr(module, name)


def check(arguments: argparse.Namespace) -> int:
    require_new(arguments.output)
    init = parsed_call("--init", arguments.init or ())
    inputs = parsed_call("--input", with_shapes_as_specs(arguments.inputs))
    settings = settings_from(arguments)
    named = functools.partial(_named, Targets(settings.pythonpath))
    source = first_entry(named(arguments.subject), init, inputs, arguments.twin and named(arguments.twin))
    path = arguments.output or cache.path_for(f"{arguments.subject.rpartition(':')[2]}_entry.py")
    write_atomically(path, source)
    homes = [word.rpartition(":")[0] for word in (arguments.subject, arguments.twin) if word]
    # Importing a file makes its folder one to import from.
    plugins = [*settings.plugins, *(home for home in homes if Path(home).is_file())]
    with Session(attrs.evolve(settings, targets=[str(path)], plugins=plugins)) as session:
        status = run_session(arguments, session)
    kept = f"The entry is in {path}:" if arguments.output else "The entry, to keep in your tests:"
    print(f"\n{kept}\n\n{textwrap.indent(source, '    ')}", end="")
    return status
