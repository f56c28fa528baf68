"""Finds the edit since a revision that most likely explains a difference in one layer."""

from __future__ import annotations

import ast
import difflib
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType
from typing import NamedTuple

from torch import nn

from gradspec._checks.stored.revisions import Revision

_Function = ast.FunctionDef | ast.AsyncFunctionDef


class Edit(NamedTuple):
    """The first changed line of a function."""

    file: str
    line: int
    function: str
    #: The class that defines the function, or "" for a top-level one.
    owner: str


def _functions(file: str) -> dict[tuple[str, str], _Function]:
    """Return the top-level functions and the methods of a file, by class and name."""
    try:
        statements = ast.parse(Path(file).read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return {}
    functions: dict[tuple[str, str], _Function] = {}
    for statement in statements:
        owner, members = (statement.name, statement.body) if isinstance(statement, ast.ClassDef) else ("", [statement])
        functions |= {(owner, member.name): member for member in members if isinstance(member, _Function)}
    return functions


def _code_lines(node: ast.AST) -> Iterator[tuple[str, int]]:
    """Yield a function as a list of words with their lines, without comments, docstrings, annotations and layout."""
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    if is_docstring:
        return
    if hasattr(node, "lineno"):
        own = [repr(value) for _, value in ast.iter_fields(node) if not isinstance(value, (ast.AST, list))]
        operators = [getattr(node, "op", None), *getattr(node, "ops", ())]
        yield " ".join([type(node).__name__, *own, *(type(operator).__name__ for operator in operators)]), node.lineno
    annotations = getattr(node, "annotation", None), getattr(node, "returns", None)
    for child in ast.iter_child_nodes(node):
        if child not in annotations:
            yield from _code_lines(child)


def _first_changed_line(old: _Function, new: _Function) -> int | None:
    before, now = list(_code_lines(old)), list(_code_lines(new))
    matcher = difflib.SequenceMatcher(None, [word for word, _ in before], [word for word, _ in now], autojunk=False)
    for operation, _, _, start, _ in matcher.get_opcodes():
        if operation != "equal":
            return now[min(start, len(now) - 1)][1]
    return None


def _edits(revision: Revision, functions: Iterable[CodeType]) -> Iterator[Edit]:
    """Yield an edit for each of these functions that the revision has in another form."""
    ran: dict[str, set[int]] = {}
    for code in functions:
        ran.setdefault(code.co_filename, set()).add(code.co_firstlineno)
    for file in sorted(filter(revision.holds, ran)):
        old_functions = _functions(revision.old_path(file))
        for (owner, name), new in _functions(file).items():
            first_line = min(node.lineno for node in (new, *new.decorator_list))
            if first_line in ran[file] and (owner, name) in old_functions:
                line = _first_changed_line(old_functions[owner, name], new)
                if line is not None:
                    yield Edit(file, line, name, owner)


def _defines(cls: type, edit: Edit) -> bool:
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return cls.__name__ == edit.owner and file is not None and os.path.realpath(file) == os.path.realpath(edit.file)


def likeliest_edit(
    revision: Revision, functions: Iterable[CodeType], module: nn.Module | None, cls: type, is_in_constructor: bool
) -> Edit | None:
    """Return the edit that best explains why a layer of class `cls` differs, or None if no function of its was edited.

    `functions` are those that ran. The layer's own methods come first, then helpers. The methods of the model's other
    layers count only if `cls` is the model's own class, since a slight difference cannot always be traced to a layer.
    """
    other_classes = {base for layer in (module.modules() if module else ()) for base in type(layer).__mro__}
    own = []
    helpers = []
    other_layers = []
    for edit in _edits(revision, functions):
        if any(_defines(base, edit) for base in cls.__mro__):
            own.append(edit)
        elif not any(_defines(other, edit) for other in other_classes):
            helpers.append(edit)
        elif type(module) is cls:
            other_layers.append(edit)

    def unlikeliness(edit: Edit) -> tuple[int, bool]:
        """An edit to a base class would show in its other subclasses too, so the class's own come first."""
        depth = [_defines(base, edit) for base in cls.__mro__].index(True)
        return depth, (edit.function == "forward") == is_in_constructor

    own.sort(key=unlikeliness)
    return next(iter([*own, *helpers, *other_layers]), None)
