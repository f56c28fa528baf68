"""`-k` expressions, as in pytest: parts of names, joined by `and`, `or`, `not` and parentheses."""

from __future__ import annotations

import re
from collections.abc import Callable

from gradspec._core.errors import UsageError

Matcher = Callable[[str], bool]


def matcher(expression: str) -> Matcher:
    tokens = re.findall(r"[()]|[^\s()]+", expression)[::-1]
    malformed = UsageError(f"-k {expression!r} is not an expression such as 'Linear and not xla'")

    def takes(token: str) -> bool:
        return tokens[-1:] == [token] and bool(tokens.pop())

    def joined(word: str, part: Callable[[], Matcher], combine: Callable[..., bool]) -> Matcher:
        parts = [part()]
        while takes(word):
            parts.append(part())
        return parts[0] if len(parts) == 1 else lambda name: combine(each(name) for each in parts)

    def either() -> Matcher:
        return joined("or", lambda: joined("and", single, all), any)

    def single() -> Matcher:
        if takes("not"):
            negated = single()
            return lambda name: not negated(name)
        if takes("("):
            inner = either()
            if not takes(")"):
                raise malformed
            return inner
        if not tokens or tokens[-1] in ("and", "or", ")"):
            raise malformed
        word = tokens.pop().casefold()
        return lambda name: word in name

    found = either()
    if tokens:
        raise malformed
    return lambda name: found(name.casefold())
