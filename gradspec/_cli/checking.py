"""`gradspec check`: a first verdict, with no entry written by hand."""

from __future__ import annotations

import argparse
import functools
import re
import textwrap
from pathlib import Path
from typing import Any

import attrs

from gradspec._authoring.first_entry import first_entry, parsed_call, with_shapes_as_specs
from gradspec._backends.registry import available_devices
from gradspec._cli import cache
from gradspec._cli.main import INTERRUPTED
from gradspec._cli.running import run_session
from gradspec._cli.scanning import scan_target, summary_lines, tell
from gradspec._cli.session import Session, settings_from
from gradspec._cli.targets import Targets
from gradspec._core.errors import UsageError, unknown
from gradspec._core.files import require_new, write_atomically
from gradspec._core.plain_text import one_line

_EAGER_GROUPS = ["values", "gradients", "contract", "kernels", "laws"]


def _named(targets: Targets, word: str) -> Any:
    """Import the object that `module:name` or `file:name` stands for."""
    home, _, name = word.rpartition(":")
    if not home or not name.isidentifier():
        raise UsageError(f"{word!r} must be MODULE:NAME or FILE:NAME, as in mylib.layers:Block")
    module = targets.load(home)
    if not hasattr(module, name):
        public = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise UsageError(f"{home}: {unknown('name', name, public)}")
    return getattr(module, name)


def _check_given_call(arguments: argparse.Namespace) -> int:
    """Check one module or function on the arguments of `--init` and `--input`, and print its entry."""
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


def _check_target(arguments: argparse.Namespace) -> int:
    """Write entries for all classes of the target, and run the eager checks on them."""
    if arguments.init or arguments.twin:
        raise UsageError("--init and --twin go with --input; without them, the arguments are searched for")
    settings = settings_from(arguments)
    stem = re.sub(r"\W+", "_", arguments.subject.removesuffix(".py")).strip("_")
    path = str(arguments.output or cache.path_for(f"entries_for_{stem}.py"))
    found = scan_target(arguments.subject, path, settings)
    write_atomically(path, found.source)
    summary = [*found.omissions, *summary_lines(found.drafts), f"the entries are in {path}"]
    if found.was_interrupted:
        tell(summary)
        return INTERRUPTED
    if all(draft.problem for draft in found.drafts):
        tell(summary)
        raise UsageError(f"no sample was found for {arguments.subject}; give one with --init and --input")
    # XLA compiles every sample, so it is used only when it is asked for, like the compilers' checks.
    eager_devices = [device.name for device in available_devices() if not device.lazy]
    devices = settings.devices or (None if settings.checks else eager_devices)
    settings = attrs.evolve(settings, targets=[path], checks=settings.checks or _EAGER_GROUPS, devices=devices)
    with Session(settings, protects_files=True, offline=True) as session:
        status = run_session(arguments, session)
    print("", *map(one_line, summary), sep="\n")
    return status


def check(arguments: argparse.Namespace) -> int:
    require_new(arguments.output)
    return _check_given_call(arguments) if arguments.inputs else _check_target(arguments)
