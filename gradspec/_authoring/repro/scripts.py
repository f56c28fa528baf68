"""Makes the scripts that may show a case's fault, and finds the first that does."""

from __future__ import annotations

import itertools
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from gradspec._authoring.repro import templates
from gradspec._authoring.repro.recipes import Recipe, has_recipes, recipes_for, side_by_side_recipe
from gradspec._authoring.repro.script_writer import ScriptWriter
from gradspec._authoring.source import Inexpressible
from gradspec._backends.operator_trace import Program
from gradspec._core.calls import FunctionInput
from gradspec._core.dtypes import is_inexact
from gradspec._core.errors import CheckFailed, NoVerdict, UsageError, causes, summarize
from gradspec._core.faults import Kind
from gradspec._core.plain_text import one_line
from gradspec._core.tensors import copy_tensor
from gradspec._engine import Trial
from gradspec._engine.proving import at_latest_weights, prove
from gradspec._run.cases import PlannedCase
from gradspec._run.judging import locate_fault
from gradspec._run.plan import Options
from gradspec._run.runner import environment_of
from gradspec._run.trials import running_case, trial_for

_SECONDS_FOR_A_SCRIPT = 600
# The script must not need gradspec, so it is tried where importing that fails.
_WITHOUT_GRADSPEC = (
    "import runpy, sys; sys.modules['gradspec'] = None; runpy.run_path(sys.argv[1], run_name='__main__')"
)
_FAILED_COMPARISON = r"^(AssertionError|torch\.autograd\.gradcheck\.GradcheckError)\b"
_FAILED_IMPORT = re.compile(r'repro\.py", line \d+, in <module>\n\s+((?:from|import) .*)')
_WORDS_OF_AN_EXCEPTION = 4


class Script(NamedTuple):
    source: str
    #: A pattern that its standard error holds while the fault shows. None if the fault ends the process.
    symptom: str | None


def _symptom(failure: CheckFailed | None, is_operator_alone: bool) -> str | None:
    if failure is None:
        return None
    if failure.kind is not Kind.EXCEPTION or failure.__cause__ is None:
        return _FAILED_COMPARISON
    *_, root = causes(failure.__cause__)
    words = re.findall(r"[A-Za-z]+", summarize(root).partition(": ")[2])[:_WORDS_OF_AN_EXCEPTION]
    exception = r"[^A-Za-z]+".join(words) or type(root).__name__
    # An operator may only give a wrong result, such as a wrong shape, for which a later one raises.
    return f"{exception}|{_FAILED_COMPARISON}" if is_operator_alone else exception


def _failure_of(case: PlannedCase, trial: Trial) -> CheckFailed:
    check = case.test.check
    try:
        prove(trial, check.function, check.weights)
    except CheckFailed as failure:
        locate_fault(check, at_latest_weights(trial), failure)
        return failure
    except NoVerdict as reason:
        raise UsageError(f"{case.id} shows no fault: {reason}") from None
    raise UsageError(f"{case.id} passes, so there is no fault to show")


def _source(case: PlannedCase, trial: Trial, recipe: Recipe, program: Program | None, is_exact: bool) -> str:
    writer = ScriptWriter(is_exact)
    builder = writer.operator_builder(program) if program else writer.module_builder(trial)
    parts = [builder, writer.calls(recipe.calls), templates.TENSORS.strip(), recipe.ending(writer).strip()]
    environment = dict(environment_of(case) or {})
    packages = []
    if trial.device.name == "xla":
        environment["PJRT_DEVICE"] = os.environ.get("PJRT_DEVICE", "CPU")
        packages = ["torch_xla", "torch_xla.debug.metrics"]
        parts.insert(0, templates.START_XLA)
    return "\n\n\n".join([writer.beginning(environment, packages), *parts]) + "\n"


def _attempts(case: PlannedCase, trial: Trial, failure: CheckFailed | None) -> Iterator[tuple[Recipe, Program | None]]:
    check = case.test.check.name
    if failure is not None and failure.witness is not None:
        program, order = failure.witness
        inputs = [copy_tensor(each).requires_grad_(bool(order) and is_inexact(each.dtype)) for each in program.inputs]
        yield side_by_side_recipe(check, trial, [FunctionInput(*inputs)], order), program
    for recipe in recipes_for(check, trial, failure.kind if failure else Kind.EXCEPTION):
        yield recipe, None


def candidate_scripts(case: PlannedCase, options: Options, crashes: bool = False) -> list[Script]:
    """The operator alone comes before the module, and random values before exact ones."""
    if not has_recipes(case.test.check):
        raise UsageError(f"there is no script for {case.test.check.name}; gradient, JIT and device checks have one")
    trial = trial_for(case, options)
    scripts = []
    obstacle = None
    with running_case(trial):
        failure = None if crashes else _failure_of(case, trial)
        trial = at_latest_weights(trial)
        title = f"# {one_line(failure.headline if failure else 'The process crashes.')}\n"
        title += f"# Seen with torch {torch.__version__}. This script ends with an error while the fault shows.\n"
        for (recipe, program), is_exact in itertools.product(_attempts(case, trial, failure), (False, True)):
            symptom = _symptom(failure, is_operator_alone=program is not None)
            try:
                scripts.append(Script(title + _source(case, trial, recipe, program, is_exact), symptom))
            except Inexpressible as error:
                obstacle = obstacle or error
    if not scripts:
        raise UsageError(f"{case.id} cannot be written as a script: {obstacle}")
    return list(dict.fromkeys(scripts))


def _require_working_imports(stderr: str) -> None:
    """A failed import is not the fault, even where it raises the same exception."""
    if failed := _FAILED_IMPORT.search(stderr):
        cause = next((line for line in stderr[failed.end() :].splitlines() if line[:1].strip()), "")
        raise UsageError(
            f"no script can be made, since `{failed[1]}` fails without gradspec ({cause}); "
            "keep the module in a file that does not use gradspec"
        )


def _shows_fault(script: Script) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "repro.py")
        path.write_text(script.source, encoding="utf-8")
        command = [sys.executable, "-B", "-c", _WITHOUT_GRADSPEC, str(path)]
        try:
            ended = subprocess.run(
                command, capture_output=True, text=True, errors="replace", timeout=_SECONDS_FOR_A_SCRIPT, check=False
            )
        except subprocess.TimeoutExpired:
            return False
    _require_working_imports(ended.stderr)
    if script.symptom is None:
        return ended.returncode < 0
    return ended.returncode == 1 and re.search(script.symptom, ended.stderr, re.MULTILINE) is not None


def first_that_shows_fault(scripts: Sequence[Script]) -> str:
    for script in scripts:
        if _shows_fault(script):
            return script.source
    raise UsageError(
        f"none of the {len(scripts)} scripts that were tried shows the fault, which needs more than a short script "
        "does; give the entry and the `again` command in your report"
    )
