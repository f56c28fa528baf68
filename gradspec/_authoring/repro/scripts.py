"""Writes the scripts that may reproduce a case's failure, and finds the first that does."""

from __future__ import annotations

import contextlib
import itertools
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import torch

from gradspec._authoring.repro import templates
from gradspec._authoring.repro.recipes import Fault, recipes_for
from gradspec._authoring.repro.script_writer import ScriptWriter
from gradspec._authoring.source import Inexpressible, Writer, text
from gradspec._core.errors import CheckFailed, NoVerdict, UsageError
from gradspec._core.faults import Kind
from gradspec._core.plain_text import one_line
from gradspec._engine import Trial
from gradspec._engine.proving import at_latest_weights
from gradspec._run.cases import PlannedCase
from gradspec._run.judging import judge
from gradspec._run.plan import Options
from gradspec._run.trials import running_case, trial_for

NEEDS_GRADSPEC = "This script needs gradspec, since no short one in plain torch shows the bug."
_SECONDS_FOR_A_SCRIPT = 600
_RUN = "import runpy, sys; {}runpy.run_path(sys.argv[1], run_name='__main__')"
_FAILED_COMPARISON = r"^(AssertionError|torch\.autograd\.gradcheck\.GradcheckError)\b"
_FAILED_IMPORT = re.compile(r'repro\.py", line \d+, in <module>\n\s+((?:from|import) .*)\n(?:\s.*\n)*(.*)')
# Enough words to tell one error from another. Later ones tend to differ between gradspec's message and torch's.
_WORDS_OF_A_SYMPTOM = 4


class Script(NamedTuple):
    source: str
    #: A pattern that its output holds while the bug is there. None if the bug ends the process.
    symptom: str | None
    needs_gradspec: bool


def _fault_of(case: PlannedCase, trial: Trial) -> Fault:
    """Run the case, and return its failure or its warning. Raise UsageError if it has neither."""
    check = case.test.check
    witnesses: list[Any] = []

    def diagnose(part: Trial, failure: CheckFailed) -> None:
        if check.diagnose is not None:
            check.diagnose(part, failure)
        witnesses.append(failure.witness)

    if lacking := check.missing_fact(trial.entry):
        raise UsageError(f"{case.id} has no failure to reproduce: {lacking}")
    claim = trial.entry.claim(check.claim) if check.claim else None
    outcome = judge(attrs.evolve(check, diagnose=diagnose), trial, (), claim)
    if outcome.status not in ("failed", "warning"):
        reason = "it passes" if outcome.status == "passed" else outcome.message
        raise UsageError(f"{case.id} has no failure to reproduce: {reason}")
    witness = witnesses[0] if witnesses else None
    return Fault(outcome.message.partition("\n")[0], outcome.kind, witness, outcome.status == "warning")


def _symptom(fault: Fault, repeats_message: bool, is_operator_alone: bool = False) -> str | None:
    """Return the pattern by which a script's output shows this failure, and not another.

    Args:
        fault: The failure.
        repeats_message: Whether the script runs gradspec, and so prints the same message.
        is_operator_alone: Whether the script holds one operator in place of the module.
    """
    if fault.kind is Kind.CRASH:
        return None
    is_exception = fault.kind in (Kind.EXCEPTION, Kind.BROKEN_CLAIM)
    message = fault.headline
    if is_exception:  # Take what the innermost exception says, or else the name that ends the line.
        message = re.split(r" raised |(?:Error|Exception): ", message)[-1]
    words = "[^A-Za-z]+".join(re.findall(r"[A-Za-z]+", message)[:_WORDS_OF_A_SYMPTOM])
    if not is_exception and not repeats_message:
        return _FAILED_COMPARISON
    # An operator may only give a wrong result, such as a wrong shape, for which a later one raises.
    return f"{words}|{_FAILED_COMPARISON}" if is_operator_alone else words


def candidate_scripts(case: PlannedCase, options: Options, crashes: bool = False) -> list[Script]:
    """Return the scripts that may show the case's failure, the most useful first.

    Plain torch comes before gradspec, the operator alone before the module, and random values before exact ones.
    """
    trial = trial_for(case, options)
    plain = []
    with running_case(trial):
        fault = Fault("The process crashes.", Kind.CRASH) if crashes else _fault_of(case, trial)
        title = f"# {one_line(fault.headline)}\n"
        title += f"# Seen with torch {torch.__version__}. This script ends with an error while the bug is there.\n"
        trial = at_latest_weights(trial)
        with contextlib.suppress(CheckFailed, NoVerdict):  # The bug may be that the module cannot be built.
            for recipe, is_exact in itertools.product(recipes_for(case.test.check, trial, fault), (False, True)):
                with contextlib.suppress(Inexpressible):
                    source = ScriptWriter(is_exact).in_plain_torch(case, trial, recipe)
                    plain.append(Script(f"{title}{source}\n", _symptom(fault, False, bool(recipe.program)), False))
    sources = []
    for is_exact in (False, True):
        with contextlib.suppress(Inexpressible):
            sources.append(ScriptWriter(is_exact).with_gradspec(case, trial, options.seed, fault.is_warning))
    command = [*options.command, "--case", case.id, "--seed", str(options.seed), "--no-rules", "-n", "0"]
    if fault.is_warning:
        command.append("--strict")
    sources.append(templates.THE_COMMAND.format(text(Writer().value(command))))
    others = [Script(f"# {NEEDS_GRADSPEC}\n{title}{source}\n", _symptom(fault, True), True) for source in sources]
    return list(dict.fromkeys(plain + others))


def _shows_bug(script: Script) -> bool:
    """Run the script in a new process, and return whether it ends with its symptom."""
    run = _RUN.format("" if script.needs_gradspec else "sys.modules['gradspec'] = None; ")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "repro.py")
        path.write_text(script.source, encoding="utf-8")
        command = [sys.executable, "-B", "-c", run, str(path)]
        try:
            ended = subprocess.run(
                command, capture_output=True, text=True, errors="replace", timeout=_SECONDS_FOR_A_SCRIPT
            )
        except subprocess.TimeoutExpired:
            return False
    # A failed import is not the bug, even where it raises the same exception.
    if failed := _FAILED_IMPORT.search(ended.stderr):
        if script.needs_gradspec:
            return False
        raise UsageError(
            f"no script can be made, since `{failed[1]}` fails without gradspec ({failed[2]}); "
            "keep the module in a file that does not use gradspec"
        )
    if script.symptom is None:
        return ended.returncode < 0
    return ended.returncode == 1 and re.search(script.symptom, ended.stdout + ended.stderr, re.MULTILINE) is not None


def first_that_shows_bug(scripts: Sequence[Script]) -> Script:
    """Return the first of the scripts that shows the bug when it is run."""
    for script in filter(_shows_bug, scripts):
        return script
    raise UsageError(
        f"none of the {len(scripts)} scripts that were tried shows the bug; does the case fail in every run?"
    )
