"""Phrases that every form of a report shares. Control characters in users' text are escaped in all of them."""

from __future__ import annotations

import os
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from gradspec._core.dtypes import dtype_name
from gradspec._core.errors import listed
from gradspec._core.faults import Kind
from gradspec._core.plain_text import one_line, printable
from gradspec._report.results import UNVERIFIED, Result, Status, is_partial_pass, misses_requirement, tally

#: A number that is not part of a name, or a list of indices.
NUMBER = re.compile(r"(?<![\w.])[-+]?(0x[\da-f]+|\d[\d.,]*(e[-+]?\d+)?j?|nan|inf)\b|\[[\d, ]+\]")
_PLUGIN_OPTION = re.compile(r""" --plugin (?:'[^']*'|"'"|\S)+""")
_INSTALLATION_FOLDER = re.compile(r"(?<!\S)/\S*/(?:site|dist)-packages/")
_QUOTED_NAME = re.compile(r"(?<=input )'\S+'|(?<=parameter )'\S+'")
# On the CPU, a failure in these groups is the module's own bug. Its author should fix it, so no xfail is offered.
_GROUPS_OF_OWN_BUGS = ("values", "gradients", "kernels", "laws")
_MOST_CHECKS_NAMED = 3
_MOST_ENTRIES_NAMED = 2
_MOST_SAMPLES_NAMED = 4


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _quoted(word: str) -> str:
    """Quote a word for the shell. One with control characters uses bash's `$'...'`, so that it stays on one line."""
    if one_line(word) == word:
        return shlex.quote(word)
    escaped = ""
    for byte in word.encode("utf-8", "surrogatepass"):
        is_plain = 32 <= byte < 127 and byte not in b"'\\"
        escaped += chr(byte) if is_plain else f"\\x{byte:02x}"
    return f"$'{escaped}'"


def command(words: Iterable[str]) -> str:
    """Join words into a command that can be pasted into a shell."""
    return " ".join(map(_quoted, words))


def first_line(result: Result) -> str:
    return result.message.partition("\n")[0]


def short_first_line(result: Result) -> str:
    """Return the first line of the message, without the working folder or site-packages in front of its paths."""
    line = _INSTALLATION_FOLDER.sub("", first_line(result))
    return line.replace(f" {os.path.join(os.getcwd(), '')}", " ")


def without_numbers(result: Result) -> str:
    """Return the first line of the message, with `#` in place of each number."""
    return NUMBER.sub("#", first_line(result))


def subject(result: Result) -> str:
    """Name the entry, sample, device, dtype and mode of a case."""
    mode = "" if result.training else " eval"
    return one_line(f"{result.entry}[{result.sample}]  {result.device} {dtype_name(result.dtype)}{mode}")


def headline(result: Result) -> str:
    """Return the line that opens a failure. It says why a status that is usually green is not."""
    status = result.status.upper()
    if misses_requirement(result):
        status = f"{'PARTLY CHECKED' if is_partial_pass(result) else status}, BUT REQUIRED"
    elif result.status is Status.WARNING and not result.ok:
        status += ", BUT REQUIRED" if result.required else " IN A STRICT RUN"
    return f"{status} {one_line(result.check)}  {subject(result)}"


def location(result: Result) -> str:
    """Return `file:line`, or "" if the result has no place."""
    if result.place is None or not result.place.file:
        return ""
    return one_line(f"{result.place.file}:{result.place.line}")


def declaration(result: Result) -> str | None:
    """Return what to paste into the entry, for a failure or warning that may be what the author wants."""
    if result.status not in (Status.FAILED, Status.WARNING) or result.kind is Kind.UNEXPECTED_PASS:
        return None
    if result.check == "snapshot":  # Its message says how to accept a change. An xfail would go stale with the merge.
        return None
    if result.suggestion:
        return one_line(f"if intended: {result.suggestion}")
    if result.status is Status.FAILED and result.group in _GROUPS_OF_OWN_BUGS and result.device == "cpu":
        return None
    device = "" if result.device == "cpu" else f", device={result.device!r}"
    return one_line(
        f'to expect it: skips=gradspec.xfail({result.check!r}{device}, sample={result.sample!r}, reason="...")'
    )


def samples_lines(only_in_samples: Mapping[str, Sequence[str]]) -> list[str]:
    """Say in which samples a finding shows, for the entries whose other samples pass."""
    lines = []
    for entry, samples in list(only_in_samples.items())[:_MOST_ENTRIES_NAMED]:
        names = listed((f"`{sample}`" for sample in samples), _MOST_SAMPLES_NAMED)
        lines.append(one_line(f"only with {names}; other samples of {entry} pass"))
    return lines


def details(
    result: Result, with_traceback: bool = False, only_in_samples: Mapping[str, Sequence[str]] | None = None
) -> list[str]:
    """Return the lines under a headline: the message, the place, and what the user can do next."""
    lines = printable(result.message).split("\n")
    # The message names an exact line itself.
    if result.place and not result.place.source and location(result):
        lines.append(f"defined at {location(result)}")
    lines += samples_lines(only_in_samples or {})
    if with_traceback:
        lines += printable(result.traceback).splitlines()
    if paste := declaration(result):
        lines.append(paste)
    if result.again:
        lines.append(f"again: {one_line(result.again)}")
    if result.status in (Status.FAILED, Status.WARNING) and result.group not in ("", "custom"):
        plugins = "".join(_PLUGIN_OPTION.findall(one_line(result.again)))
        lines.append(f"about: {command(['gradspec', 'explain', result.check])}{plugins}")
    return lines


def durations(results: Sequence[Result], count: int) -> list[str]:
    """List the checks that took longest in total, and the slowest cases. A count of 0 lists all."""
    by_check: dict[str, float] = {}
    for result in results:
        by_check[result.check] = by_check.get(result.check, 0.0) + result.seconds
    by_case = {result.id: result.seconds for result in results}
    lines = []
    for title, seconds in (("checks", by_check), ("cases", by_case)):
        lines.append(f"slowest {title}:")
        for name in sorted(seconds, key=seconds.__getitem__, reverse=True)[: count or None]:
            lines.append(f"{seconds[name]:8.2f} s  {one_line(name)}")
    return lines


def _checks_and_entries(results: Sequence[Result]) -> str:
    checks = listed(dict.fromkeys(result.check for result in results), _MOST_CHECKS_NAMED)
    entries = listed(dict.fromkeys(result.entry for result in results), _MOST_ENTRIES_NAMED)
    return f"{checks} ({entries})"


def warning_line(results: Sequence[Result], only_in_samples: Mapping[str, Sequence[str]]) -> str:
    """Describe the warnings with one cause in one line."""
    first = results[0]
    line = f"{_checks_and_entries(results)}: {short_first_line(first)}"
    if samples := only_in_samples.get(first.entry):
        line += f" (only with {listed((f'`{sample}`' for sample in samples), _MOST_SAMPLES_NAMED)})"
    return one_line(f"{location(first)}: {line}" if location(first) else line)


def reasons(results: Iterable[Result]) -> list[str]:
    """Say why cases verified nothing, or only a part of the module: one line for each reason, the commonest first."""
    groups: dict[tuple[str, str], list[Result]] = {}
    texts: dict[tuple[str, str], str] = {}
    for result in results:
        own: dict[tuple[str, str], str] = {}
        if result.status in UNVERIFIED:
            own[result.status.value, _QUOTED_NAME.sub("#", without_numbers(result))] = first_line(result)
        elif is_partial_pass(result):
            for waiver in result.waivers:
                if waiver.leaves_unchecked:
                    own.setdefault(("partly checked", waiver.rule), waiver.reason)
        for key, text in own.items():
            groups.setdefault(key, []).append(result)
            texts.setdefault(key, text)
    lines = []
    # A partial pass comes first, since nothing else on the terminal tells it from a full one.
    for key in sorted(groups, key=lambda key: (key[0] != "partly checked", -len(groups[key]))):
        lines.append(one_line(f"{len(groups[key])} {key[0]} in {_checks_and_entries(groups[key])}: {texts[key]}"))
    return lines


def waiver_counts(results: Iterable[Result]) -> str:
    """Say in how many cases each kind of waiver was applied. Return "" if none was."""
    counts: Counter[str] = Counter()
    for result in results:
        counts.update(sorted({waiver.rule for waiver in result.waivers}))
    return one_line(", ".join(f"{rule} in {counted(count, 'case')}" for rule, count in counts.most_common()))


def summary(results: Sequence[Result], complete: bool = True) -> str:
    """Return the last line of a report, with the number of cases of each status."""
    parts = [", ".join(f"{count} {status}" for status, count in tally(results).items()) or "no results"]
    if with_waivers := sum(bool(result.waivers) for result in results):
        parts.append(f"{with_waivers} with waivers")
    if partial_passes := sum(map(is_partial_pass, results)):
        parts.append(f"{partial_passes} only partly checked")
    if unmet := sum(map(misses_requirement, results)):
        parts.append(f"{unmet} required but not verified")
    if failing_warnings := sum(result.status is Status.WARNING and not result.ok for result in results):
        parts.append(f"{counted(failing_warnings, 'warning')} counted as failing")
    text = "; ".join(parts)
    return text if complete else f"incomplete: {text}"
