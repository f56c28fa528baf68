"""Runs one case: the one place that applies rules and makes a result."""

from __future__ import annotations

import contextlib
import time
import unittest
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import torch

from gradspec._backends.registry import device_named, running_on
from gradspec._core import errors
from gradspec._core.error_map import ErrorMap
from gradspec._core.errors import CheckFailed, UsageError, describe, summarize
from gradspec._core.rng import derive_seed
from gradspec._harness.locate import declares_more_than_parameters, first_failing_part
from gradspec._harness.trial import Surroundings, Trial
from gradspec._report import wording
from gradspec._report.results import Result, Status
from gradspec._run import isolation
from gradspec._run.plan import Options, Test
from gradspec._run.samples import samples_of
from gradspec._spec.rules import Address, Rule, widest_tolerance

#: The name of the one case that stands for a test whose samples could not be made.
ALL_SAMPLES = "*"


class Verdict(NamedTuple):
    status: Status
    message: str
    error_map: ErrorMap | None = None


@attrs.frozen(eq=False)
class Case:
    test: Test
    sample: str

    @property
    def id(self) -> str:
        return f"{self.test.name}[{self.sample}]"


def _samples(test: Test, seed: int, draw: int = 0) -> dict[str, Any]:
    wants_errors = test.check.name == "errors" and test.entry.module_error_inputs_func is not None
    return samples_of(test.entry, test.dtype, test.training, seed, draw, wants_errors)


def cases_of(test: Test, seed: int) -> list[Case]:
    try:
        names = list(_samples(test, seed))
    except UsageError:
        names = []
    return [Case(test, name) for name in names or [ALL_SAMPLES]]


def rules_for(at: Address, own: Sequence[Rule], shared: Sequence[Rule]) -> list[Rule]:
    """Those that apply. Where `only` rules exist for the device, a case that none matches is skipped."""
    rules = [*own, *device_named(at.device).rules, *shared]
    applying = [rule for rule in rules if rule.applies(at)]
    allowing = [
        rule
        for rule in rules
        if rule.action == "only" and (not rule.device or at.device in rule.device) and rule.fits_release()
    ]
    if allowing and not any(rule.action == "only" for rule in applying):
        applying.append(
            Rule(action="skip", reason=f"not on the allow-list: {allowing[0].reason}", source=allowing[0].source)
        )
    return applying


def causes(error: BaseException | None) -> Iterator[type[BaseException]]:
    while error is not None:
        yield type(error)
        error = error.__cause__


def expecting(rules: Sequence[Rule], failure: BaseException) -> Rule | None:
    return next(
        (rule for rule in rules if rule.action == "xfail" and rule.expects(str(failure), causes(failure))), None
    )


def unexpected_pass(rules: Sequence[Rule]) -> str | None:
    rule = next((rule for rule in rules if rule.action == "xfail"), None)
    return None if rule is None else f"it was expected to fail, but passed; remove or narrow {rule}"


@contextlib.contextmanager
def _clean_globals() -> Iterator[None]:
    dtype = torch.get_default_dtype()
    try:
        with warnings.catch_warnings(), torch.inference_mode(False), torch.enable_grad():
            warnings.simplefilter("ignore")
            yield
    finally:
        torch.set_default_dtype(dtype)


def _decorated(trial: Trial, function: Callable[[Trial], None], rules: Sequence[Rule]) -> None:
    def test(_self: unittest.TestCase, **_: Any) -> None:
        function(trial)

    decorators = [rule.decorator for rule in rules if rule.decorator is not None]
    if not decorators:
        return function(trial)
    for decorator in decorators:
        test = decorator(test)
    stand_in = unittest.TestCase()
    vars(stand_in)["device_type"] = trial.device.name
    return test(stand_in, device=str(trial.device.torch_device()), dtype=trial.dtype)


def _locate(test: Test, trial: Trial, failure: CheckFailed) -> None:
    """The verdict stands whatever happens here."""
    with contextlib.suppress(Exception):
        if test.check.group == "gradients" and declares_more_than_parameters(trial):
            return  # The part with the declared gradient would take the blame.
        path, part = first_failing_part(trial, test.check.function)
        culprit = test.check.culprit and test.check.culprit(part)
        if path:
            failure.add_line(f"first wrong in submodule {path!r} ({culprit or part.entry.name})")
        elif culprit:
            failure.add_line(f"first wrong in {culprit}")


def _failed(test: Test, trial: Trial, failure: AssertionError, rules: Sequence[Rule]) -> Verdict:
    if not isinstance(failure, CheckFailed):
        cause, failure = failure, CheckFailed(describe(failure))
        failure.__cause__ = cause
    if test.check.locates and not expecting(rules, failure):
        _locate(test, trial, failure)
    if rule := expecting(rules, failure):
        return Verdict(Status.XFAILED, f"{rule.reason}\n{failure}", failure.error_map)
    for rule in rules:
        if rule.action == "xfail":
            failure.add_line(f"it was expected to fail in another way: {rule}")
    return Verdict(Status.FAILED, str(failure), failure.error_map)


def _judge(test: Test, trial: Trial, rules: Sequence[Rule], claim: bool | None) -> Verdict:
    try:
        _decorated(trial, test.check.function, rules)
    except AssertionError as raised:
        if test.device != "cpu" and isinstance(raised.__cause__, NotImplementedError):
            return Verdict(Status.UNSUPPORTED, f"{test.device} declined: {summarize(raised.__cause__)}")
        failure = _without_frames(raised)
    except errors.Unsupported as refusal:
        if not claim or not refusal.refutes_claim:
            return Verdict(Status.UNSUPPORTED, str(refusal))
        failure = CheckFailed(f"{test.check.claim}=True, but {refusal}")
        failure.__cause__ = refusal.__cause__
    except errors.Inconclusive as doubt:
        return Verdict(Status.INCONCLUSIVE, str(doubt))
    except (errors.NotApplicable, unittest.SkipTest) as reason:
        return Verdict(Status.SKIPPED, str(reason) or "skipped by a decorator")
    else:
        surprise = unexpected_pass(rules)
        return Verdict(Status.FAILED, surprise) if surprise else Verdict(Status.PASSED, "\n".join(trial.notes))
    return _failed(test, trial, failure, rules)


def _without_frames(failure: AssertionError) -> AssertionError:
    """The frames hold copies of the module, which the search for the culprit should not have to live with."""
    return failure.with_traceback(None) if isinstance(failure, CheckFailed) else failure


def _verdict(case: Case, options: Options, isolate: bool) -> Verdict:
    test, device = case.test, device_named(case.test.device)
    rules = rules_for(test.address(case.sample), test.entry.rules, options.rules)
    claim = getattr(test.entry, test.check.claim) if test.check.claim else None
    if options.audit:
        rules, claim = [rule for rule in rules if rule.action == "decorate"], claim or None
    if skip := next((rule for rule in rules if rule.action == "skip"), None):
        return Verdict(Status.SKIPPED, skip.reason)
    if claim is False:
        return Verdict(Status.SKIPPED, f"{test.check.claim}=False")
    samples = _samples(test, options.seed)
    if not samples:
        return Verdict(Status.SKIPPED, "the entry has no sample for this dtype and mode")
    if case.sample not in samples:
        raise UsageError("the sample function gives other names from one call to the next")
    if test.check.needs_batch and test.entry.batch_dim is None:
        return Verdict(Status.SKIPPED, "the entry declares no batch_dim")
    if isolate and (environment := device.environment_for(test.check.name)) is not None:
        return isolation.call(environment, _guarded, case, options, False)
    sample = samples[case.sample]
    surroundings = Surroundings(
        tolerance=widest_tolerance(rules),
        draw=lambda draw: list(_samples(test, options.seed, draw).values()),
        position=list(samples).index(case.sample),
        error=sample if hasattr(sample, "module_error_input") else None,
        forbid_fallback=options.forbid_fallback,
    )
    sample, seed = getattr(sample, "module_error_input", sample), derive_seed(options.seed, case.id)
    with _clean_globals(), running_on(device):
        return _judge(
            test, Trial(test.entry, sample, device, test.dtype, test.training, seed, surroundings), rules, claim
        )


def _guarded(case: Case, options: Options, isolate: bool) -> Verdict:
    try:
        return _verdict(case, options, isolate)
    except errors.Unsupported as refusal:
        return Verdict(Status.UNSUPPORTED, str(refusal))
    except (UsageError, isolation.Crashed) as error:
        return Verdict(Status.ERROR, str(error))
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        return Verdict(Status.ERROR, f"the case ended with {describe(error)}")


def result_of(case: Case, options: Options, verdict: Verdict, seconds: float = 0.0) -> Result:
    test, again = case.test, ""
    if options.command and verdict.status not in (Status.PASSED, Status.SKIPPED, Status.UNSUPPORTED):
        again = wording.command([*options.command, "--case", case.id, "--seed", str(options.seed)])
    return Result(
        id=case.id,
        check=test.check.name,
        group=test.check.group,
        entry=test.entry.name,
        sample=case.sample,
        device=test.device,
        dtype=test.dtype,
        training=test.training,
        status=verdict.status,
        message=verdict.message,
        error_map=verdict.error_map,
        again=again,
        seconds=round(seconds, 4),
    )


def run_case(case: Case, options: Options) -> Result:
    """Never raises, unless interrupted."""
    start = time.perf_counter()
    verdict = _guarded(case, options, isolate=True)
    return result_of(case, options, verdict, time.perf_counter() - start)
