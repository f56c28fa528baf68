"""Groups results by their cause, across checks, samples, dtypes, modes and entries.

Each result gives a list of clues to its cause, the strongest first. It joins the first group that shares a clue with
it and that nothing known of the two contradicts. Groups are never merged with each other, so a result whose cause is
unclear cannot tie two different causes together.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Iterator

import attrs

from gradspec._core.faults import Kind, Place
from gradspec._core.user_code import SourceLine
from gradspec._report.results import RED, Result, Status, split_warnings
from gradspec._report.wording import without_numbers

_WRONG_GRADIENTS = (Kind.WRONG_GRADIENT, Kind.MISSING_GRADIENT)
_WRONG_NUMBERS = (*_WRONG_GRADIENTS, Kind.WRONG_VALUE, Kind.NOT_FINITE)
_BROKEN_CONTRACTS = (Kind.WRONG_STRUCTURE, Kind.BROKEN_CONTRACT, Kind.RECOMPILATION)
_ABORTS = (Kind.EXCEPTION, Kind.CRASH, Kind.TIMEOUT)
_PLAIN_STEP = "the plain step"
#: Checks and groups that test the same thing in several ways, so that one bug fails them together.
_TOPICS = {
    **dict.fromkeys(("forward", "precision", "grad", "gradgrad", "twin", "snapshot"), _PLAIN_STEP),
    **dict.fromkeys(("noncontiguous", "memory_format"), "layouts"),
    **dict.fromkeys(("pickle", "deepcopy"), "copies"),
    **dict.fromkeys(("meta_init", "meta_load"), "the meta device"),
    **dict.fromkeys(("jit", "inductor", "deploy"), "compilers"),
    **dict.fromkeys(("device_parity", "replicas", "spmd"), "devices"),
}
#: Checks that compare with other code. One changed layer can show there as a wrong value, shape, gradient or key.
_CHECKS_AGAINST_OTHER_CODE = ("twin", "snapshot")
#: Checks that do only what every user of the module does.
_ORDINARY_CHECKS = ("forward", "grad", "training_loop")
_EXCEPTION_IN_MESSAGE = re.compile(r"(?:raised|ended with) (.*)")
_LINE_IN_MESSAGE = re.compile(r"^at (.+?:\d+)", re.MULTILINE)
_DTYPE = re.compile(r"(?i)\b(b?float|double|half|complex)\w*")
# A long exception is stored cut off. Where that cut falls depends on the length of the dtypes' names in it.
_COMPARED_LENGTH = 100
_PARAMETER = re.compile(r"parameter '([^']+)'")
_PATH_IN_QUOTES = re.compile(r"(?<=')(?:\w+\.)+")
_REPEATED_ITEM = re.compile(r"(\b\w+ '[^']+'(?:, \w+ '[^']+')*?)(?:, \1)+(?:, \.\.\.)?")
_LIST_INDEX = re.compile(r"\b\d+\b")


@attrs.frozen
class Finding:
    """The cases that fail, or warn, for one cause.

    Attributes:
        results: The cases. The first shows the cause most plainly.
        only_in_samples: For each entry that has other samples on which the same checks pass, the samples that show it.
    """

    results: list[Result]
    only_in_samples: dict[str, list[str]] = attrs.Factory(dict)


def _topic(result: Result) -> str:
    if result.kind in _WRONG_GRADIENTS and result.group == "contract":
        return _PLAIN_STEP  # These checks run the same backward as `grad`.
    return _TOPICS.get(result.check) or _TOPICS.get(result.group) or result.check


def _source_line(result: Result) -> Hashable:
    """Return the exact file and line of the result, or None. A class's line is not exact."""
    if result.place and (line := SourceLine.parse(result.place.source)):
        return line.file, line.line
    return None


def _wrong_module(result: Result) -> str:
    """Return a name for the wrong module that is the same in every entry that contains it."""
    place = result.place or Place()
    return place.module_class or place.culprit or result.entry


def _cause(result: Result) -> str:
    """Return the cause that the check named, without the entry's name and the path of the wrong submodule.

    Those two differ between entries that contain the same wrong layer.
    """
    cause = result.facts.cause.removeprefix(f"{result.entry}: ")
    if result.place and result.place.submodule:
        # A stack of blocks has the same wrong layer at every index, and the cause may list them all.
        path = _LIST_INDEX.sub(r"\\d+", re.escape(result.place.submodule))
        cause = _REPEATED_ITEM.sub(r"\1", re.sub(rf"'{path}\.", "'", cause))
    return cause


def _abort_clue(result: Result) -> Hashable:
    """Return the clue of an exception, crash or timeout: what it says, and where it happened."""
    text = result.facts.exception
    if not text:
        first_line = without_numbers(result)
        raised = _EXCEPTION_IN_MESSAGE.search(first_line)
        text = raised[1] if raised else first_line
    text = _DTYPE.sub("#", text)
    is_local = "<locals>" in text
    if not is_local:
        text = text[:_COMPARED_LENGTH]
    if line := _source_line(result):
        return text, line
    if named_line := _LINE_IN_MESSAGE.search(result.message):
        return text, named_line[1]
    if is_local:  # The name of a local function says where it is, whichever module holds it.
        return text
    return text, _wrong_module(result)


def _defect_clues(result: Result) -> Iterator[Hashable]:
    """Yield the clues of a wrong number or a broken contract."""
    place = result.place or Place()
    topic = _topic(result)
    symptom: Hashable = (Kind.WRONG_GRADIENT if result.kind in _WRONG_GRADIENTS else result.kind, topic)
    if result.status is Status.WARNING and result.kind not in _WRONG_NUMBERS:
        # Only the first line of a warning is shown, so two that say different things must stay apart.
        symptom = (symptom, _PATH_IN_QUOTES.sub("", without_numbers(result)))
    if place.operator:
        # The bug is the backend's, so the user's line and class do not matter.
        yield symptom, place.operator.partition("(")[0], result.device
        yield symptom, result.entry, place.submodule
        return
    if line := _source_line(result):
        # One line can hold a wrong gradient and, apart from that, behave wrongly in eval mode.
        yield line, result.check == "train_eval" and result.kind not in _WRONG_GRADIENTS
    yield symptom, result.entry, result.sample, place.submodule
    yield symptom, result.entry, place.submodule
    yield symptom, _wrong_module(result)
    if result.check in _CHECKS_AGAINST_OTHER_CODE:
        yield result.check, _wrong_module(result)
    if result.kind is Kind.NOT_FINITE:  # A NaN spreads to every check that meets it.
        yield Kind.NOT_FINITE, result.entry, result.sample, place.submodule


def _clues(result: Result) -> list[Hashable]:
    """Return the clues to the result's cause, the strongest first."""
    clues: list[Hashable] = []
    if result.facts.cause:
        clues.append(("cause", result.facts.cause))
        # A check knows only its own entry. The line or the class shows that another entry has the same cause.
        clues.append(("cause", _cause(result), _source_line(result) or _wrong_module(result)))
    if result.suggestion == "differentiable=False":
        clues.append((result.suggestion, result.entry))
    elif result.kind in _ABORTS or (result.facts.exception and result.kind not in _WRONG_NUMBERS):
        clues.append(_abort_clue(result))
    elif result.kind in (*_WRONG_NUMBERS, *_BROKEN_CONTRACTS):
        clues += _defect_clues(result)
    else:
        clues.append((result.status, result.kind, result.entry, without_numbers(result)))
    return clues


def _wrong_variables(result: Result) -> set[str]:
    """Return what `grad` found wrong in the wrong module: its own parameters by name, and "input" for all else.

    A parameter outside that module gets its gradient through the module's input.
    """
    if result.check != "grad" or result.kind not in _WRONG_GRADIENTS:
        return set()
    prefix = f"{result.place.submodule}." if result.place and result.place.submodule else ""
    variables = set()
    for label in result.facts.tensors:
        parameter = _PARAMETER.search(label)
        if parameter and parameter[1].startswith(prefix):
            variables.add(_LIST_INDEX.sub("#", parameter[1].removeprefix(prefix)))
        else:
            variables.add("input")
    return variables


class _Group:
    """The results of one finding so far, and what they say about its cause."""

    def __init__(self) -> None:
        self.positions: list[int] = []
        self.cause = ""
        self.line: Hashable = None
        self.operator = ""
        self.has_wrong_gradient = False
        self.variables: set[str] = set()

    def admits(self, result: Result) -> bool:
        """Return whether the result can have the same cause as the group's."""
        line = _source_line(result)
        if line and line == self.line and self.has_wrong_gradient and result.kind in _WRONG_GRADIENTS:
            return True  # One line makes the gradient wrong, however each check explains that.
        if self.cause and result.facts.cause:
            return self.cause == _cause(result)
        if self.operator and result.place and result.place.operator:
            return self.operator == result.place.operator.partition("(")[0]
        if self.line and line:
            return self.line == line
        variables = _wrong_variables(result)
        return not (self.variables and variables and self.variables.isdisjoint(variables))

    def add(self, position: int, result: Result) -> None:
        self.positions.append(position)
        self.cause = self.cause or _cause(result)
        self.has_wrong_gradient |= result.kind in _WRONG_GRADIENTS
        self.variables |= _wrong_variables(result)
        if result.place and result.place.operator:
            self.operator = self.operator or result.place.operator.partition("(")[0]
        elif result.suggestion != "differentiable=False":  # That cause is the entry's, at whichever line it shows.
            self.line = self.line or _source_line(result)


def _harm(result: Result) -> tuple[int, bool]:
    """Return a sort key that puts first what nobody would notice, and then what every user would meet."""
    is_unusual = result.check not in _ORDINARY_CHECKS
    ranks = (
        result.kind in _WRONG_NUMBERS,
        result.kind in _ABORTS and not is_unusual,
        result.kind in _BROKEN_CONTRACTS,
        result.kind in _ABORTS,
        result.status in RED,
        True,
    )
    rank = ranks.index(True)
    if result.status is Status.WARNING:  # In a strict run, warnings come after the failures.
        rank += len(ranks)
    return rank, is_unusual


def _vagueness(result: Result) -> tuple[bool, bool]:
    """Return a sort key that puts first the results that say most about their cause."""
    is_located = result.place is not None and bool(result.place.source or result.place.operator)
    return not result.facts.cause, not is_located


def _groups(results: list[Result]) -> list[_Group]:
    groups: list[_Group] = []
    groups_by_clue: dict[Hashable, dict[_Group, None]] = {}
    # Results that say most go first, so that the vaguer ones find the groups there to join.
    for position in sorted(range(len(results)), key=lambda position: _vagueness(results[position])):
        result = results[position]
        # A warning never joins a failure, behind which it would stay unseen until that is fixed.
        clues = [(result.status is Status.WARNING, clue) for clue in _clues(result)]
        candidates = (group for clue in clues for group in groups_by_clue.get(clue, ()))
        group = next((group for group in candidates if group.admits(result)), None)
        if group is None:
            group = _Group()
            groups.append(group)
        group.add(position, result)
        for clue in clues:
            groups_by_clue.setdefault(clue, {})[group] = None
    return groups


def _test_of(result: Result) -> Hashable:
    return result.entry, result.check, result.device, result.dtype


def _only_in_samples(results: list[Result], passed_samples: dict[Hashable, set[str]]) -> dict[str, list[str]]:
    """Return, by entry, the samples of these results, where the same checks pass on some other sample."""
    showing: dict[str, dict[str, None]] = {}
    passing: dict[str, set[str]] = {}
    for result in results:
        showing.setdefault(result.entry, {})[result.sample] = None
        passing.setdefault(result.entry, set()).update(passed_samples.get(_test_of(result), ()))
    found = {}
    for entry, samples in showing.items():
        # What shows in the default sample needs no special setting, whichever others avoid it.
        if (others := passing[entry] - samples.keys()) and "default" not in samples:
            found[entry] = _shared_settings(list(samples), others) or list(samples)
    return found


def _shared_settings(failing: list[str], passing: set[str]) -> list[str]:
    """Return the settings that all of these samples have and no passing one has, as one name.

    A varied sample is named by its settings, as in "bias=False, mode='max'". The list is empty if none is shared.
    """
    harmless = {setting for sample in passing for setting in sample.split(", ")}
    settings = [setting for setting in failing[0].split(", ") if "=" in setting or setting.startswith("with ")]
    shared = [setting for setting in settings if all(setting in sample.split(", ") for sample in failing)]
    suspects = [setting for setting in shared if setting not in harmless]
    return [", ".join(suspects)] if suspects and len(failing) > 1 else []


def findings_among(results: Iterable[Result], whole_run: Iterable[Result] = ()) -> list[Finding]:
    """Group results by cause, the most harmful first.

    Args:
        results: The results to group. One with several warnings counts once for each.
        whole_run: All results of the run, which tell whether a finding shows in some samples only.
    """
    ranked = sorted((single for result in results for single in split_warnings(result)), key=_harm)
    passed_samples: dict[Hashable, set[str]] = {}
    for result in whole_run if ranked else ():
        if result.status is Status.PASSED:
            passed_samples.setdefault(_test_of(result), set()).add(result.sample)
    findings = []
    for positions in sorted(sorted(group.positions) for group in _groups(ranked)):
        members = [ranked[position] for position in positions]
        findings.append(Finding(members, _only_in_samples(members, passed_samples)))
    return findings


def failing_findings(results: list[Result]) -> list[Finding]:
    """Group the results of a run that are not ok."""
    return findings_among((result for result in results if not result.ok), results)


def warning_findings(results: list[Result]) -> list[Finding]:
    """Group the warnings of a run that leave it green.

    A line that fails one case with a wrong gradient may look deliberate in another, as in eval mode. That warning is
    left out, since it would contradict the failure.
    """
    failing_lines = {_source_line(result) for result in results if not result.ok and result.kind in _WRONG_GRADIENTS}
    failing_lines.discard(None)
    warnings = []
    for result in results:
        if result.status is Status.WARNING and result.ok:
            for warning in split_warnings(result):
                if warning.kind not in _WRONG_GRADIENTS or _source_line(warning) not in failing_lines:
                    warnings.append(warning)
    return findings_among(warnings, results)
