"""Phrases that every form of a report shares. Users' text stays text in all of them."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Sequence

from gradspec._core.dtypes import dtype_name
from gradspec._report.results import Result, Status, tally

# Control characters would drive a terminal, break XML or reorder what is shown.
_UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_NUMBER = re.compile(r"(?<![\w.])[-+]?(\d[\d.,]*(e[-+]?\d+)?j?|nan|inf)\b|\[[\d, ]+\]")


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def _quoted(word: str) -> str:
    if one_line(word) == word:
        return shlex.quote(word)
    content = word.encode("utf-8", "surrogatepass")
    return (
        "$'"
        + "".join(chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\x{byte:02x}" for byte in content)
        + "'"
    )


def command(words: Iterable[str]) -> str:
    return " ".join(map(_quoted, words))


def subject(result: Result) -> str:
    mode = "" if result.training else " eval"
    return one_line(f"{result.entry}[{result.sample}]  {result.device} {dtype_name(result.dtype)}{mode}")


def headline(result: Result) -> str:
    return f"{result.status.upper()} {one_line(result.check)}  {subject(result)}"


def declaration(result: Result) -> str | None:
    """What to paste into the entry, where a failure may be what the author wants."""
    if result.status is not Status.FAILED or "expected to fail" in result.message:
        return None
    if option := re.search(r"set (\w+=(True|False))", result.message):
        return f"if intended: {option[1]}"
    if result.check == "grad" and re.search("gives no gradient|gives zero|true gradient is zero", result.message):
        wrt = re.search(r"/d\((?:input|parameter) ('[\w.]+')\)", result.message)
        return f'if intended: custom_gradients=gradspec.CustomGradient({f"wrt={wrt[1]}, " if wrt else ""}reason="...")'
    if result.group in ("values", "gradients") and result.device == "cpu":
        return None
    device = "" if result.device == "cpu" else f", device={result.device!r}"
    return one_line(
        f'to expect it: skips=gradspec.xfail({result.check!r}{device}, sample={result.sample!r}, reason="...")'
    )


def details(result: Result) -> list[str]:
    lines = printable(result.message).split("\n")
    if paste := declaration(result):
        lines.append(paste)
    return lines + ([f"again: {one_line(result.again)}"] if result.again else [])


def by_cause(results: Iterable[Result]) -> list[list[Result]]:
    """Results of one entry whose first lines differ in their numbers alone."""
    groups: dict[tuple[str, ...], list[Result]] = {}
    for result in results:
        cause = _NUMBER.sub("#", result.message.partition("\n")[0])
        # One exception is one cause, whichever check met it. Wrong numbers in two checks are two.
        is_exception = result.status is Status.ERROR or " raised " in cause
        scope = (result.entry, result.device) if is_exception else (result.entry, result.device, result.check)
        groups.setdefault((result.status, *scope, cause), []).append(result)
    return list(groups.values())


def summary(results: Sequence[Result], complete: bool = True) -> str:
    counts = ", ".join(f"{count} {status}" for status, count in tally(results).items()) or "no results"
    return counts if complete else f"incomplete: {counts}"
