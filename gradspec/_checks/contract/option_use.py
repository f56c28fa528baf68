"""Reads from a class's source what it does with a constructor option or an attribute."""

from __future__ import annotations

import ast
import functools
import inspect
import re
import sys
import textwrap
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from torch import nn

from gradspec._core.user_code import is_users_file

# These read all of a function's arguments or all of an object's attributes at once.
_READS_EVERYTHING = {"locals", "vars", "currentframe", "save_hyperparameters", "__dict__"}
# "Ignored" alone is not enough, since the description of a mask says which positions are ignored.
_SAYS_UNUSED = re.compile(
    r"unused|(not|n't|no longer) (be |currently |yet )?(used|supported|implemented)|no effect|no-?op\b|deprecat"
    r"|compat(ibility)?\b|for consistency|same (interface|signature)|placeholder|dummy|noqa: ARG"
    r"|([:#(.,] ?|(it|this|argument|parameter|option) (is|will be) |currently )ignored",
    re.IGNORECASE,
)
_ARGUMENT_IN_DOCSTRING = re.compile(r"\s*(\w+( \(.*\))? ?:|:param )")
_DESCRIBING_METHODS = ("__repr__", "__str__", "extra_repr")


class Definition(NamedTuple):
    """The source of a function."""

    tree: ast.FunctionDef
    lines: list[str]
    file: str
    first_line: int

    def parameter(self, name: str) -> ast.arg | None:
        arguments = self.tree.args
        named = (*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs)
        return next((argument for argument in named if argument.arg == name), None)

    def place_of(self, name: str) -> str:
        """Return the `file:line` at which the function declares a parameter."""
        return f"{self.file}:{self.first_line + (self.parameter(name) or self.tree).lineno - 1}"

    def uses_of(self, name: str) -> int:
        """Count the places that read a parameter. `del name` counts, since it says that the neglect is meant."""
        names = [node for node in ast.walk(self.tree) if isinstance(node, ast.Name) and node.id == name]
        return sum(not isinstance(node.ctx, ast.Store) for node in names)

    @property
    def may_read_everything(self) -> bool:
        """Whether a decorator or a call such as `locals()` may get at the arguments without naming them."""
        words = {getattr(node, "id", None) or getattr(node, "attr", None) for node in ast.walk(self.tree)}
        return bool(self.tree.decorator_list or words & _READS_EVERYTHING)


def definition_of(function: Callable[..., Any]) -> Definition | None:
    """Return the source of a function of the user's, or None if it is torch's or cannot be read."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if not isinstance(code, CodeType) or not is_users_file(code.co_filename):
        return None
    return _definition_in_file(code, code.co_filename)


@functools.lru_cache(maxsize=512)
def _definition_in_file(code: CodeType, file: str) -> Definition | None:
    """Equal code in two files compares as equal, so the file is a part of the cache's key."""
    try:
        lines, first_line = inspect.getsourcelines(code)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Such as about an invalid escape sequence in a docstring.
            tree = ast.parse(textwrap.dedent("".join(lines))).body[0]
    except (OSError, SyntaxError):
        return None
    return Definition(tree, lines, file, first_line) if isinstance(tree, ast.FunctionDef) else None


def _passages(docstring: str) -> Iterator[str]:
    """Split a docstring into paragraphs, and its list of arguments into one passage for each."""
    passage: list[str] = []
    for line in docstring.splitlines():
        if not line.strip() or _ARGUMENT_IN_DOCSTRING.match(line):
            yield " ".join(passage)
            passage = []
        passage.append(line.strip())
    yield " ".join(passage)


def is_documented_as_unused(name: str, kind: type, definition: Definition | None) -> bool:
    """Return whether a comment or a docstring says that the argument has no effect."""
    passages = list(_passages(kind.__doc__ or ""))
    if definition is not None:
        passages += _passages(ast.get_docstring(definition.tree) or "")
        passages += [line for line in definition.lines if "#" in line]
    mention = re.compile(rf"\b{re.escape(name)}\b")
    return any(mention.search(passage) and _SAYS_UNUSED.search(passage) for passage in passages)


def _reads(node: ast.AST, class_name: str = "") -> Iterator[tuple[str, str]]:
    """Yield each attribute that the code reads, with the class whose `self` it is read from, or else with ""."""
    if isinstance(node, ast.ClassDef):
        class_name = node.name
    elif isinstance(node, ast.FunctionDef):
        if node.name in _DESCRIBING_METHODS:
            return
        inner = list(ast.walk(node))
        if any(isinstance(name, ast.Name) and name.id in ("getattr", "vars") for name in inner):
            # Any string of such a function may be the name of an attribute.
            yield from (("", str(text.value)) for text in inner if isinstance(text, ast.Constant))
    elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
        is_own = isinstance(node.value, ast.Name) and node.value.id == "self"
        yield class_name if is_own else "", node.attr
    for child in ast.iter_child_nodes(node):
        yield from _reads(child, class_name)


@functools.lru_cache(maxsize=256)
def _reads_in_file(file: str) -> frozenset[tuple[str, str]] | None:
    """Return the `_reads` of a whole file, or None if it has no source."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return frozenset(_reads(ast.parse(Path(file).read_bytes())))
    except (OSError, SyntaxError, ValueError):
        return None


def is_attribute_read(name: str, kind: type) -> bool:
    """Return whether the class, its bases or other code in their files may read the attribute, other than to print."""
    for base in kind.__mro__:
        if base is nn.Module or base.__module__ == "builtins":
            continue
        reads = _reads_in_file(getattr(sys.modules.get(base.__module__), "__file__", None) or "")
        if reads is None or ("", name) in reads or (base.__name__, name) in reads:
            return True
    return False
