"""`gradspec coverage` and `repro`."""

from __future__ import annotations

import argparse
import sys

from gradspec._authoring import coverage as measure
from gradspec._authoring.protection import protected_files
from gradspec._authoring.repro.scripts import NEEDS_GRADSPEC, Script, candidate_scripts, first_that_shows_fault
from gradspec._cli.job import Job, TestKey, key_of
from gradspec._cli.selection import select
from gradspec._cli.session import open_session, settings_from
from gradspec._cli.targets import Targets
from gradspec._core.errors import UsageError
from gradspec._core.files import emit, require_new
from gradspec._core.plain_text import one_line
from gradspec._run.cases import PlannedCase
from gradspec._workers.post_mortem import Crashed


def coverage(arguments: argparse.Namespace) -> int:
    settings = settings_from(arguments)
    targets = Targets(settings.pythonpath)
    with protected_files():
        found = measure.coverage(targets.load(arguments.package), targets.entries(settings.targets))
    unvaried = {
        kind: [name for name, varied in options.items() if not varied] for kind, options in found.options.items()
    }
    sections = {
        "not searched": found.unreadable,
        "no entry": [f"{kind.__module__}.{kind.__name__}" for kind in found.missing],
        "options that no sample varies": [
            f"{kind.__name__}: {', '.join(names)}" for kind, names in unvaried.items() if names
        ],
    }
    for title, lines in sections.items():
        if lines:
            print(f"{title}:", *(f"  {one_line(line)}" for line in lines), "", sep="\n")
    total = len(found.options) + len(found.missing)
    print(
        f"{len(found.options)} of {total} classes have an entry ({found.classes_share:.1f}%); "
        f"{found.options_share:.1f}% of their options are varied"
    )
    return int(found.classes_share < arguments.fail_under or found.options_share < arguments.fail_under_options)


def _scripts(job: Job, key: TestKey, sample: str, crashes: bool) -> list[Script]:
    return candidate_scripts(PlannedCase(job.test(key), sample), job.options, crashes)


def repro(arguments: argparse.Namespace) -> int:
    require_new(arguments.output)
    if len(arguments.ids) > 1:
        raise UsageError("a script shows one case; give --case once")
    with open_session(arguments) as session:
        (case,) = select(arguments, session).cases
        scripts = session.call(_scripts, key_of(case.test), case.sample, False, like=case)
        if isinstance(scripts, Crashed):
            scripts = session.call(_scripts, key_of(case.test), case.sample, True, like=case)
    if isinstance(scripts, Crashed):
        raise UsageError(f"{case.id} ends its process before a script can be written: {scripts}")
    script = first_that_shows_fault(scripts)
    emit(script.source, arguments.output)
    if script.needs_gradspec:
        print(NEEDS_GRADSPEC, file=sys.stderr)
    return 0
