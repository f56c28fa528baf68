"""Phrases that every form of a report shares. Users' text stays text in all of them."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Sequence

from gradspec._core.dtypes import dtype_name
from gradspec._core.errors import listed
from gradspec._core.faults import Kind
from gradspec._core.plain_text import one_line, printable
from gradspec._report.results import UNPROVED, Result, Status, tally

_NUMBER = re.compile(r"(?<![\w.])[-+]?(0x[\da-f]+|\d[\d.,]*(e[-+]?\d+)?j?|nan|inf)\b|\[[\d, ]+\]")
_PLUGIN_OPTION = re.compile(r""" --plugin (?:'[^']*'|"'"|\S)+""")
_QUOTED_NAME = re.compile(r"(?<=input )'\S+'|(?<=parameter )'\S+'")
# On the CPU, a failure of these is the module's own, and is for its author to mend rather than to expect.
_GROUPS_OF_OWN_FAULTS = ("values", "gradients", "kernels", "laws")


def _quoted(word: str) -> str:
    if one_line(word) == word:
        return shlex.quote(word)
    content = word.encode("utf-8", "surrogatepass")
    escaped = (chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\x{byte:02x}" for byte in content)
    return f"$'{''.join(escaped)}'"


def command(words: Iterable[str]) -> str:
    return " ".join(map(_quoted, words))


def subject(result: Result) -> str:
    mode = "" if result.training else " eval"
    return one_line(f"{result.entry}[{result.sample}]  {result.device} {dtype_name(result.dtype)}{mode}")


def headline(result: Result) -> str:
    status = result.status.upper() + (", BUT REQUIRED" if result.status in UNPROVED and result.required else "")
    return f"{status} {one_line(result.check)}  {subject(result)}"


def declaration(result: Result) -> str | None:
    """What to paste into the entry, where a failure may be what the author wants."""
    if result.status is not Status.FAILED or result.kind is Kind.UNEXPECTED_PASS:
        return None
    if result.suggestion:
        return one_line(f"if intended: {result.suggestion}")
    if result.group in _GROUPS_OF_OWN_FAULTS and result.device == "cpu":
        return None
    device = "" if result.device == "cpu" else f", device={result.device!r}"
    return one_line(
        f'to expect it: skips=gradspec.xfail({result.check!r}{device}, sample={result.sample!r}, reason="...")'
    )


def details(result: Result, with_traceback: bool = False) -> list[str]:
    lines = printable(result.message).split("\n")
    if with_traceback:
        lines += printable(result.traceback).splitlines()
    if paste := declaration(result):
        lines.append(paste)
    if result.again:
        lines.append(f"again: {one_line(result.again)}")
    if result.status is Status.FAILED and result.group not in ("", "custom"):
        plugins = "".join(_PLUGIN_OPTION.findall(one_line(result.again)))
        lines.append(f"about: {command(['gradspec', 'explain', result.check])}{plugins}")
    return lines


def durations(results: Sequence[Result], count: int) -> list[str]:
    """The slowest checks in all, and the slowest cases. A count of 0 means all."""
    by_check: dict[str, float] = {}
    for result in results:
        by_check[result.check] = by_check.get(result.check, 0.0) + result.seconds
    lines = []
    for title, seconds in (("checks", by_check), ("cases", {result.id: result.seconds for result in results})):
        slowest = sorted(seconds, key=seconds.__getitem__, reverse=True)[: count or None]
        lines += [f"slowest {title}:", *(f"{seconds[name]:8.2f} s  {one_line(name)}" for name in slowest)]
    return lines


def without_numbers(result: Result) -> str:
    """The first line of its message."""
    return _NUMBER.sub("#", result.message.partition("\n")[0])


def reasons(results: Iterable[Result]) -> list[str]:
    """Why cases proved nothing: a line for each cause in any entry, the most frequent first."""
    groups: dict[tuple[Status, str], list[Result]] = {}
    for result in results:
        if result.status in UNPROVED:
            groups.setdefault((result.status, _QUOTED_NAME.sub("#", without_numbers(result))), []).append(result)
    lines = []
    for alike in sorted(groups.values(), key=len, reverse=True):
        checks = listed(dict.fromkeys(each.check for each in alike), 3)
        entries = listed(dict.fromkeys(each.entry for each in alike), 2)
        reason = alike[0].message.partition("\n")[0]
        lines.append(one_line(f"{len(alike)} {alike[0].status} in {checks} ({entries}): {reason}"))
    return lines


def summary(results: Sequence[Result], complete: bool = True) -> str:
    counts = ", ".join(f"{count} {status}" for status, count in tally(results).items()) or "no results"
    if unmet := sum(result.required and result.status in UNPROVED for result in results):
        counts += f"; {unmet} required to prove something did not"
    return counts if complete else f"incomplete: {counts}"
