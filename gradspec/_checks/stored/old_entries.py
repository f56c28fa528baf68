"""Runs today's entries file on the code of a revision, which may lack some of the classes and options that it names."""

from __future__ import annotations
import __future__

import ast
import contextlib
import copy
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from gradspec._checks.stored.revisions import Revision
from gradspec._core.calls import FunctionInput
from gradspec._spec.samples import ModuleInput

_DEFINITIONS = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def _entry_or_none(make: Callable[[], Any]) -> Any:
    with contextlib.suppress(Exception):
        return make()
    return None


def _sample_or_placeholder(make: Callable[[], Any]) -> Any:
    """The placeholder keeps the other samples of the entry in their positions."""
    return _entry_or_none(make) or ModuleInput(FunctionInput())


def _those_that_exist(*makers: Callable[[], Any]) -> list[Any]:
    values = []
    for make in makers:
        with contextlib.suppress(Exception):
            values.append(make())
    return values


_HELPERS = (_entry_or_none, _sample_or_placeholder, _those_that_exist)
_HELPER_FOR_CALL = {"ModuleInfo": _entry_or_none, "FunctionInfo": _entry_or_none, "ModuleInput": _sample_or_placeholder}


def _guarded(helper: Callable[..., Any], *expressions: ast.expr) -> ast.expr:
    """Return the expression `helper(lambda: first, lambda: second, ...)`."""
    no_arguments = ast.arguments(posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[])
    delayed: list[ast.expr] = [ast.Lambda(no_arguments, expression) for expression in expressions]
    return ast.Call(ast.Name(f"__gradspec{helper.__name__}", ast.Load()), delayed, [])


class _GuardEntries(ast.NodeTransformer):
    """Rewrites a statement so that an entry or a sample that cannot be made does not take its neighbours with it."""

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        return node  # A lambda in a class body would not see the names of that body.

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        name = getattr(node.func, "id", None) or getattr(node.func, "attr", "")
        return _guarded(_HELPER_FOR_CALL[name], node) if name in _HELPER_FOR_CALL else node

    def visit_comprehension(self, node: Any) -> ast.AST:
        """Guard the items of a loop over a written list, as in `for cls in (models.Old, models.New)`."""
        self.generic_visit(node)
        items = node.iter.elts if isinstance(node.iter, (ast.Tuple, ast.List)) else []
        if items and not any(isinstance(item, ast.Starred) for item in items):
            node.iter = _guarded(_those_that_exist, *items)
        return node

    visit_For = visit_comprehension


def _statements(source: bytes, file: str) -> Iterator[ast.stmt]:
    """Yield the top-level statements of a file, with one import statement for each imported name."""
    for statement in ast.parse(source, file).body:
        if isinstance(statement, (ast.Import, ast.ImportFrom)):
            for alias in statement.names:
                single = copy.copy(statement)
                single.names = [alias]
                yield single
        else:
            yield statement


def _old_definitions(name: str, old_file: str) -> dict[str, Any]:
    """Return the classes and functions that the revision's own version of the file defines."""
    module = importlib.import_module(name)
    statements = _statements(Path(old_file).read_bytes(), old_file)
    names = [statement.name for statement in statements if isinstance(statement, _DEFINITIONS)]
    return {name: vars(module)[name] for name in names if name in vars(module)}


def is_added_definition(revision: Revision, module: str, file: str, name: str) -> bool:
    """Return whether the revision has the entries file, but without this top-level class or function."""
    if not revision.has_version_of(file):
        return False
    statements = _statements(Path(file).read_bytes(), file)
    is_defined = any(isinstance(statement, _DEFINITIONS) and statement.name == name for statement in statements)
    return is_defined and name not in _old_definitions(module, revision.old_path(file))


@functools.cache
def entries_module(revision: Revision, name: str, file: str) -> ModuleType:
    """Run today's text of an entries file in a process that has entered the revision, and return its module.

    A statement that raises is left out. A class or function that the revision's version of the file defines too is
    taken from there, because a file may hold both the code under test and its entries.
    """
    old_file = revision.old_path(file) if revision.holds(file) else ""
    definitions = _old_definitions(name, old_file) if revision.has_version_of(file) else {}
    module = ModuleType(name)
    module.__file__ = old_file or file
    is_package = Path(file).name == "__init__.py"
    module.__package__ = name if is_package else name.rpartition(".")[0]
    vars(module).update({f"__gradspec{helper.__name__}": helper for helper in _HELPERS})
    sys.modules.setdefault(name, module)  # Dataclasses look their module up.
    source = Path(file).read_bytes()
    future_flags = compile(source, file, "exec", dont_inherit=True).co_flags & __future__.annotations.compiler_flag
    for statement in _statements(source, file):
        if isinstance(statement, _DEFINITIONS) and statement.name in definitions:
            vars(module)[statement.name] = definitions[statement.name]
            continue
        guarded = ast.fix_missing_locations(ast.Module([_GuardEntries().visit(statement)], type_ignores=[]))
        with contextlib.suppress(Exception):
            exec(compile(guarded, file, "exec", future_flags, dont_inherit=True), vars(module))
    return module
