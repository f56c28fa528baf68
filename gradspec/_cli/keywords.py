"""`-k` expressions, as in pytest: parts of names, joined by `and`, `or`, `not` and parentheses."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable

from gradspec._core.errors import UsageError

_OPERATORS = ("and", "or", "not", "(", ")")


def _matcher_of(node: ast.expr) -> Callable[[str], bool]:
    match node:
        case ast.List([ast.Constant(str(word))]):
            return lambda name: word.casefold() in name.casefold()
        case ast.UnaryOp(ast.Not(), operand):
            negated = _matcher_of(operand)
            return lambda name: not negated(name)
        case ast.BoolOp(operator, operands):
            parts = list(map(_matcher_of, operands))
            combine = all if isinstance(operator, ast.And) else any
            return lambda name: combine(part(name) for part in parts)
    raise SyntaxError


def matcher(expression: str) -> Callable[[str], bool]:
    """Return a function that says whether a case id matches the expression."""
    tokens = re.findall(r"[()]|[^\s()]+", expression)
    # Python does the parsing. Each word goes in a list, since two strings in a row would be read as one.
    source = " ".join(token if token in _OPERATORS else repr([token]) for token in tokens)
    try:
        return _matcher_of(ast.parse(source, mode="eval").body)
    except SyntaxError:
        raise UsageError(f"-k {expression!r} is not an expression such as 'Linear and not xla'") from None
