"""`gradspec coverage` and `gradspec repro`."""

from __future__ import annotations

import argparse
import functools
import sys
from pathlib import Path

import attrs

from gradspec._authoring.coverage import (
    Coverage,
    Exercised,
    PackageClasses,
    classes_of,
    coverage_of,
    exercised_by,
    line_ranges,
)
from gradspec._authoring.repro.scripts import NEEDS_GRADSPEC, Script, candidate_scripts, first_that_shows_bug
from gradspec._cli.job import Job, TestKey, key_of
from gradspec._cli.progress import counted
from gradspec._cli.selection import select
from gradspec._cli.session import Session, open_session, settings_from
from gradspec._cli.targets import Targets
from gradspec._core.errors import UsageError
from gradspec._core.files import emit, require_new
from gradspec._core.plain_text import one_line
from gradspec._run.cases import PlannedCase
from gradspec._workers.post_mortem import Crashed


@functools.lru_cache(maxsize=1)
def _package_classes(_job: Job, package: str) -> PackageClasses:
    """Import the package, once for each job."""
    return classes_of(Targets().load(package))


def _import_package(job: Job, package: str) -> None:
    _package_classes(job, package)


def _exercise(job: Job, package: str, position: int, runs_samples: bool) -> Exercised:
    traced_class = _package_classes(job, package).classes[0] if runs_samples else None
    return exercised_by(job.entries[position], traced_class)


def _summarize(job: Job, package: str, exercised: Exercised) -> Coverage:
    return coverage_of(_package_classes(job, package), exercised)


def _measure(session: Session, package: str) -> Coverage:
    """Run each entry's samples in a worker, so that one that crashes costs only its own branches."""
    if isinstance(crash := session.call(_import_package, package), Crashed):
        raise UsageError(f"{package} could not be imported: {crash}")
    exercised = Exercised()
    crashes = []
    for position, entry in counted(enumerate(session.job.entries), "entries", len(session.job.entries)):
        answer = session.call(_exercise, package, position, True)
        if isinstance(answer, Crashed):
            crashes.append(f"the branches of the entry {entry.name} were not measured: {answer}")
            answer = session.call(_exercise, package, position, False)
        if not isinstance(answer, Crashed):
            exercised.update(answer)
    found = session.call(_summarize, package, exercised)
    if isinstance(found, Crashed):
        raise UsageError(f"the coverage of {package} could not be measured: {found}")
    return attrs.evolve(found, omissions=[*found.omissions, *crashes])


def _short_path(file: str) -> Path:
    path = Path(file)
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _print_coverage(found: Coverage) -> None:
    unvaried = []
    for class_name, options in found.options.items():
        if names := [name for name, is_varied in options.items() if not is_varied]:
            unvaried.append(f"{class_name.rpartition('.')[2]}: {', '.join(names)}")
    reach = found.reach
    sections = {
        "left out": found.omissions,
        "no entry": found.without_entry,
        "options that no sample varies": unvaried,
        "lines of __init__ and forward that no sample ran": [
            f"{_short_path(file)}: {line_ranges(lines)}" for file, lines in reach.missing_lines.items()
        ],
    }
    for title, lines in sections.items():
        if lines:
            print(f"{title}:", *(f"  {one_line(line)}" for line in lines), "", sep="\n")
    total = len(found.options) + len(found.without_entry)
    print(
        f"{len(found.options)} of {total} classes have an entry ({found.classes_percent:.1f}%); "
        f"{found.options_percent:.1f}% of their options are varied"
    )
    if reach.total:
        print(
            f"the samples run {reach.reached} of the {reach.total} branches "
            f"in their __init__ and forward ({reach.percent:.1f}%)"
        )


def coverage(arguments: argparse.Namespace) -> int:
    """Run `gradspec coverage`."""
    with Session(settings_from(arguments), protects_files=True) as session:
        found = _measure(session, arguments.package)
    _print_coverage(found)
    is_enough = found.classes_percent >= arguments.fail_under and found.options_percent >= arguments.fail_under_options
    return 0 if is_enough else 1


def _scripts(job: Job, key: TestKey, sample: str, crashes: bool) -> list[Script]:
    return candidate_scripts(PlannedCase(job.test(key), sample), job.options, crashes)


def repro(arguments: argparse.Namespace) -> int:
    """Run `gradspec repro`."""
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
    script = first_that_shows_bug(scripts)
    emit(script.source, arguments.output)
    if script.needs_gradspec:
        print(NEEDS_GRADSPEC, file=sys.stderr)
    return 0
