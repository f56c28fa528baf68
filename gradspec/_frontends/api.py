"""`run` and `check_module`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
from torch import nn

from gradspec._checks.stored.old_worker import end_worker
from gradspec._checks.stored.revisions import baseline_folder
from gradspec._core.errors import CheckFailed, UsageError
from gradspec._frontends.python_warnings import show_warnings
from gradspec._modules.instances import call_for, instance_entry
from gradspec._report.report import Report, environment
from gradspec._report.results import held_to
from gradspec._run.baseline_notes import baseline_notes
from gradspec._run.expectations import read_rules
from gradspec._run.modes import cases_in_both_modes, forget_modes
from gradspec._run.plan import Options, Test, plan
from gradspec._run.runner import run_cases
from gradspec._run.samples import forget_samples, require_sound_entry
from gradspec._spec.entry import ModuleInfo
from gradspec._spec.rules import DtypeNames, Names, Rule
from gradspec._spec.validation import as_tuple


def _report(tests: Sequence[Test], options: Options) -> Report:
    """Run the tests in this process, and keep nothing of the entries afterwards."""
    try:
        for entry in dict.fromkeys(test.entry for test in tests):
            require_sound_entry(entry, options.seed)
        results = run_cases((case for test in tests for case in cases_in_both_modes(test, options)), options)
    finally:
        forget_samples()
        forget_modes()
        end_worker(options.against)
    devices = list(dict.fromkeys(test.device for test in tests))
    notes = [*options.notes(), *baseline_notes(results)]
    return Report(held_to(options.require, results), environment(options.seed, devices), notes=notes)


def run(
    entries: ModuleInfo | Iterable[ModuleInfo],
    *,
    checks: Names = None,
    devices: Names = None,
    dtypes: DtypeNames = None,
    seed: int = 0,
    rules: str | os.PathLike[str] | Iterable[Rule] = (),
    require: Names = None,
    strict: bool = False,
    against: str | os.PathLike[str] | None = None,
) -> Report:
    """Runs checks on entries, in this process. A bug in a module is a result, never an exception.

    A bad entry, rule or selection raises `UsageError`. A crash ends the process; `gradspec run` survives one.

    Args:
        entries: One entry or several.
        checks: Names of checks or groups; by default all but `thorough`, `distributed` and `deploy`.
        devices: By default every one that is present.
        dtypes: By default each check chooses among the entry's.
        seed: Each case derives its own from this and its id.
        rules: Further rules for all entries, or the path of an expectations file.
        require: Checks or groups that must reach a verdict. A case of theirs that is `inconclusive`, `unsupported` or
            a `warning` fails the run, and so does skipping all of them.
        strict: Whether a warning fails the run.
        against: A git revision or a folder of snapshots, which the check `snapshot` compares with.

    Examples:
        >>> report = run(ModuleInfo(nn.Tanh, inputs=randn(3)), checks="grad", devices="cpu", require="grad")
        >>> [result.id for result in report.results]
        ['test_grad_nn_Tanh_cpu_float64[default]']
    """
    shared = read_rules(rules) if isinstance(rules, (str, os.PathLike)) else as_tuple(rules)
    if not all(isinstance(rule, Rule) for rule in shared):
        raise UsageError("rules must be the path of a file, or be made by skip(), xfail() and tolerance()")
    options = Options(
        checks=checks,
        devices=devices,
        dtypes=dtypes,
        seed=seed,
        rules=shared,
        require=require,
        strict=strict,
        against=baseline_folder(against) if against else None,
    )
    return _report(plan(entries, options), options)


def check_module(
    module: nn.Module,
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    checks: Names = None,
    devices: Names = None,
    dtypes: DtypeNames = None,
    seed: int = 0,
    require: Names = None,
    strict: bool = False,
    raise_exception: bool = True,
    **options: Any,
) -> Report:
    """Checks one instance in the mode and dtype that it has, and leaves it and the inputs as they were.

    It differentiates the inputs that require grad or, if none does, all floating ones.

    Args:
        module: The instance.
        args: A tuple of arguments, or one argument. A lone dict that forward cannot take as one holds the keywords.
        kwargs: The keywords.
        checks: As for `run`.
        devices: As for `run`.
        dtypes: Others than the module's own.
        seed: As for `run`.
        require: As for `run`.
        strict: As for `run`.
        raise_exception: Whether a failure raises an AssertionError, whose `report` is the report.
        **options: Those of `ModuleInfo`, such as `batch_dim` or `laws`. `twin` takes an instance.

    Examples:
        >>> check_module(nn.Linear(3, 2), torch.randn(4, 3), checks="gradients", devices="cpu").ok
        True
    """
    if not isinstance(module, nn.Module):
        raise UsageError(f"check_module takes an nn.Module instance, not {module!r:.80}; for a function, use gradcheck")
    if any(parameter.is_meta for parameter in module.parameters()):
        raise UsageError("the module is on the meta device, and has no values to check")
    selection = Options(checks=checks, devices=devices, dtypes=dtypes, seed=seed, require=require, strict=strict)
    chosen = {"dtypes": selection.dtypes} if selection.dtypes else {}
    entry = instance_entry(module, call_for(module, args, kwargs), **options | chosen)
    tests = [attrs.evolve(test, training=module.training) for test in plan(entry, selection) if test.training]
    report = _report(tests, selection)
    if raise_exception:
        show_warnings(report.results)
    if raise_exception and not report.ok:
        failure = CheckFailed(f"\n{report!r}")
        vars(failure)["report"] = report
        raise failure
    return report
