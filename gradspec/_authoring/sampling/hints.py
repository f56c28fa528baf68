"""Reads what a class's source and docstrings say about the values that it accepts."""

from __future__ import annotations

import ast
import enum
import functools
import inspect
import linecache
import re
import sys
import typing
from collections.abc import Iterable, Iterator
from typing import Any

from gradspec._core.user_code import is_users_file

_COLLECTIONS = (tuple, list, set, frozenset, dict)
# A table with more keys is a registry of models or layers, which are checked by their own entries.
_MOST_CHOICES = 8
_QUOTED_WORD = re.compile(r"""["'`]([A-Za-z][\w.+-]{0,30})["'`]""")
_DOCUMENTED_RANGE = re.compile(r"(?:range|between|from)\s*[\[(]?\s*(\d+)\s*(?:,|and|to|-)\s*(\d+)")
_DOCUMENTED_SHAPE = re.compile(r"[(\[]((?:\s*[\w*\\{}]+\s*,){1,4}\s*[\w*\\{}]+\s*)[)\]]")
_SHAPE_CUE = re.compile(r"shape|size|tensor|input", re.IGNORECASE)
_FIELD_START = re.compile(r"\s*(?::param\s+)?\*{0,2}\w+\s*(\(.*)?:")


@functools.lru_cache(maxsize=64)
def _syntax_tree(module_name: str) -> ast.Module:
    """Parse a module's file. The tree is empty if there is no source, or if the file is not the user's."""
    file = getattr(sys.modules.get(module_name), "__file__", None) or "<none>"
    is_readable = file.endswith(".py") and is_users_file(file)
    return ast.parse("".join(linecache.getlines(file)) if is_readable else "")


def distinct(values: Iterable[Any]) -> list[Any]:
    """Drop repeated values and keep the order. Unlike in a set, True and 1 stay two values."""
    return list({repr(value): value for value in values}.values())


def _subject_name(node: ast.AST) -> str:
    """Return `mode` for expressions such as `mode`, `self._mode`, `config.mode` and `mode.lower()`."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and not node.args:
        return _subject_name(node.func.value)
    if isinstance(node, ast.Attribute):
        return node.attr.lstrip("_")
    return node.id if isinstance(node, ast.Name) else ""


def _constants(node: ast.AST, scope: dict[str, Any]) -> list[Any]:
    """Return the constant that an expression stands for, or the members of a constant collection."""
    if isinstance(node, (ast.Tuple, ast.List, ast.Set)):
        return [value for item in node.elts for value in _constants(item, scope)]
    if isinstance(node, ast.Dict):
        return [value for key in node.keys if key for value in _constants(key, scope)]
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "keys":
        return _constants(node.func.value, scope)
    try:
        value = ast.literal_eval(node)
    except (ValueError, TypeError):
        value = _named_constant(node, scope)
    members = sorted(value, key=repr) if isinstance(value, _COLLECTIONS) else [value]
    plain = [member.value if isinstance(member, enum.Enum) else member for member in members]
    if len(plain) > _MOST_CHOICES:
        return []
    return [member for member in plain if member is None or type(member) in (str, int, float, bool)]


def _named_constant(node: ast.AST, scope: dict[str, Any]) -> Any:
    """Look up `TABLE`, `self.TABLE`, `Mode.SUM` or `Mode.SUM.value`. An unknown name gives an empty tuple."""
    if isinstance(node, ast.Name):
        return scope.get(node.id, ())
    if not isinstance(node, ast.Attribute):
        return ()
    owner = _named_constant(node.value, scope)
    if isinstance(owner, enum.Enum):
        return owner
    return inspect.getattr_static(owner, node.attr, ()) if not isinstance(owner, enum.EnumMeta) else owner[node.attr]


def _values_around(operator: ast.cmpop, bound: Any) -> list[Any]:
    """Return values that take both sides of a comparison with `bound`."""
    if isinstance(operator, (ast.Lt, ast.GtE)) and type(bound) is int:
        return [bound, bound - 1]
    if isinstance(operator, (ast.Gt, ast.LtE)) and type(bound) is int:
        return [bound + 1, bound]
    return [bound]


def _compared_values(node: ast.AST, scope: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each name that this node tests, with a value that the test tells apart from others."""
    if isinstance(node, ast.Compare):
        for left, operator, right in zip([node.left, *node.comparators], node.ops, node.comparators, strict=False):
            for bound in _constants(right, scope):
                yield from ((_subject_name(left), value) for value in _values_around(operator, bound))
            if isinstance(left, ast.Constant):
                yield _subject_name(right), left.value
    elif isinstance(node, ast.Match):
        for pattern in ast.walk(node):
            if isinstance(pattern, ast.MatchValue):
                yield from ((_subject_name(node.subject), value) for value in _constants(pattern.value, scope))
    elif isinstance(node, ast.Subscript):
        keys = [key for key in _constants(node.value, scope) if isinstance(key, str)]
        yield from ((_subject_name(node.slice), key) for key in keys)
    elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("startswith", "endswith") and node.args:
        name = _subject_name(typing.cast(ast.Attribute, node.func).value)
        yield from ((name, value) for value in _constants(node.args[0], scope))


def _comparisons_in(tree: ast.AST, scope: dict[str, Any]) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for node in ast.walk(tree):
        try:
            for name, value in _compared_values(node, scope):
                found.setdefault(name, []).append(value)
        except KeyError:  # An attribute of an Enum that is none of its members.
            continue
    return found


@functools.lru_cache(maxsize=64)
def _comparisons_in_file(module_name: str) -> dict[str, list[Any]]:
    return _comparisons_in(_syntax_tree(module_name), vars(sys.modules[module_name]))


@functools.lru_cache(maxsize=1024)
def _class_node(kind: type) -> ast.ClassDef | None:
    classes = (node for node in ast.walk(_syntax_tree(kind.__module__)) if isinstance(node, ast.ClassDef))
    return next((node for node in classes if node.name == kind.__name__), None)


@functools.lru_cache(maxsize=1024)
def attributes_read_by(kind: type) -> frozenset[str]:
    """Return the names of the attributes that the code of a class and its bases reads on any object."""
    trees = [tree for base in kind.__mro__ if base.__module__ == kind.__module__ and (tree := _class_node(base))]
    nodes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    return frozenset(node.attr for node in nodes if isinstance(node.ctx, ast.Load))


@functools.lru_cache(maxsize=1024)
def _comparisons_in_class(kind: type) -> dict[str, list[Any]]:
    scope = vars(sys.modules[kind.__module__]) | {"self": kind, "cls": kind}
    return _comparisons_in(_class_node(kind) or ast.Pass(), scope)


def is_imported_in_file(module_name: str, name: str) -> bool:
    """Return whether some import statement of the module binds the name, even one that has failed."""
    aliases = [node for node in ast.walk(_syntax_tree(module_name)) if isinstance(node, ast.alias)]
    return any((alias.asname or alias.name.partition(".")[0]) == name for alias in aliases)


def annotated_choices(annotation: Any) -> list[Any]:
    """Return the members of the Literals and Enums in an annotation."""
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    if isinstance(annotation, enum.EnumMeta):
        return list(annotation)[:_MOST_CHOICES]
    if typing.get_origin(annotation) in _COLLECTIONS:
        return []
    return [choice for part in typing.get_args(annotation) for choice in annotated_choices(part)]


def quoted_words(text: str) -> list[str]:
    """Return the words that a docstring or an error message puts in quotes."""
    words = distinct(_QUOTED_WORD.findall(text))
    return [word for word in words if word not in ("None", "True", "False")][:_MOST_CHOICES]


def _rank_stated_by(node: ast.AST, name: str) -> int | None:
    """Return the number of axes that this node takes the tensor `name` to have, if it says so."""
    if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Tuple):
        targets = node.targets[0].elts
        is_whole_shape = ast.unparse(node.value) in (f"{name}.shape", f"{name}.size()")
        if is_whole_shape and not any(isinstance(target, ast.Starred) for target in targets):
            return len(targets)
    if isinstance(node, ast.Assert):
        stated = re.match(rf"(?:{name}\.(?:dim\(\)|ndim)|len\({name}\.shape\)) == (\d)", ast.unparse(node.test))
        return int(stated[1]) if stated else None
    return None


class Hints:
    """What the source of a class and of its base classes says about its parameters."""

    def __init__(self, kind: Any) -> None:
        self._kind = kind
        self._nodes: list[ast.ClassDef] = []
        self._comparisons: dict[str, list[Any]] = {}
        self._docstrings: list[str] = []
        for base in getattr(kind, "__mro__", ()):
            self._read(base)

    def _read(self, base: type) -> None:
        node = _class_node(base)
        for owner in (base, vars(base).get("__init__"), vars(base).get("forward")):
            if owner is not None and (node is not None or base is self._kind):
                self._docstrings.append(inspect.cleandoc(owner.__doc__ or ""))
        if node is None:
            return
        self._nodes.append(node)
        for name, values in _comparisons_in_class(base).items():
            self._comparisons.setdefault(name, []).extend(values)

    def _methods(self) -> Iterator[ast.FunctionDef]:
        return (item for node in self._nodes for item in node.body if isinstance(item, ast.FunctionDef))

    def compared_values(self, name: str) -> list[Any]:
        """Return the values with which the class itself compares a parameter or the attribute of that name."""
        return distinct(self._comparisons.get(name.lstrip("_"), ()))

    def mentioned_words(self, name: str) -> list[str]:
        """Return strings that the parameter may take, from its docstring and from the other code in the file."""
        in_file = _comparisons_in_file(self._kind.__module__).get(name, ()) if self._nodes else ()
        words = [value for value in in_file if isinstance(value, str)]
        return distinct([*words, *quoted_words(self.description(name))])[:_MOST_CHOICES]

    def description(self, name: str) -> str:
        """Return what the docstrings say about one parameter, in Google's, NumPy's or Sphinx's style."""
        start = re.compile(rf"\s*(?::param\s+)?{re.escape(name)}\s*(\(.*)?:")
        for docstring in self._docstrings:
            lines = docstring.splitlines()
            first = next((number for number, line in enumerate(lines) if start.match(line)), None)
            if first is None:
                continue
            indent = len(lines[first]) - len(lines[first].lstrip())
            taken = [lines[first]]
            for line in lines[first + 1 :]:
                is_next_field = _FIELD_START.match(line) and len(line) - len(line.lstrip()) <= indent
                if not line.strip() or is_next_field:
                    break
                taken.append(line)
            return " ".join(taken)
        return ""

    def documented_range(self, name: str) -> list[int]:
        """Return the whole numbers of a short range that the docstring allows, as in "in range [3, 5]"."""
        found = _DOCUMENTED_RANGE.search(self.description(name))
        values = range(int(found[1]), int(found[2]) + 1) if found else range(0)
        # A range from 0 mostly describes a fraction, or leaves out its ends.
        return list(values) if len(values) <= _MOST_CHOICES and 0 not in values else []

    def stated_rank(self, name: str) -> int | None:
        """Return the number of axes that forward unpacks or asserts for an argument, or else that it documents."""
        forward = next((method for method in self._methods() if method.name == "forward"), None)
        for statement in forward.body if forward else ():
            if rank := _rank_stated_by(statement, name):
                return rank
            if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == name:
                break  # From here on, the name holds another tensor.
        inputs = [line for text in self._docstrings for line in text.splitlines() if re.search(r"Input:", line)]
        for text in (self.description(name), *inputs):
            if _SHAPE_CUE.search(text) and (shape := _DOCUMENTED_SHAPE.search(text)):
                return shape[1].count(",") + 1
        return None

    def attributes_read_from(self, name: str) -> list[str]:
        """Return the attributes that the class reads from the parameter, directly or through `self`."""
        attributes = [node for tree in self._nodes for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        return distinct(node.attr for node in attributes if ast.unparse(node.value) in (name, f"self.{name}"))

    def is_set_after_construction(self, attribute: str) -> bool:
        """Return whether a method other than the constructor assigns the attribute, as a `setup` method would."""
        for method in self._methods():
            nodes = [node for node in ast.walk(method) if isinstance(node, ast.Attribute) and node.attr == attribute]
            if method.name != "__init__" and any(isinstance(node.ctx, ast.Store) for node in nodes):
                return True
        return False

    def mentions(self, name: str) -> bool:
        """Return whether the code of the class uses this global name."""
        return any(getattr(node, "id", None) == name for tree in self._nodes for node in ast.walk(tree))
