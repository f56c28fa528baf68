"""Splits a Python file into its top-level definitions and the rest, with a hash of each that ignores comments."""

from __future__ import annotations

import ast
import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import attrs

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_ENTRY_CLASSES = ("ModuleInfo", "FunctionInfo")


def digest(content: str | bytes) -> str:
    return hashlib.blake2b(content.encode() if isinstance(content, str) else content, digest_size=12).hexdigest()


@attrs.frozen(kw_only=True)
class Definition:
    """A top-level class or function."""

    digest: str
    #: A hash of what can have an effect without any call: decorators, and a class's bases, attributes and method names.
    header: str
    is_decorated: bool
    #: Whether it is a class with a `forward`.
    is_layer: bool
    #: The first and last line of each function body.
    bodies: list[list[int]]
    #: The names that it uses.
    uses: list[str]

    def contains_any(self, lines: Iterable[int]) -> bool:
        return any(first <= line <= last for line in lines for first, last in self.bodies)


@attrs.frozen(kw_only=True)
class Outline:
    """What `--changed` knows of one file."""

    #: A hash of the file's bytes. While that stays the same, the file is not parsed again.
    text: str
    definitions: dict[str, Definition]
    #: A hash of all other statements, which run when the file is imported.
    rest: str
    #: For each name from a `from` import, its module and its name there.
    imports: dict[str, list[str]]
    #: For a statement such as `fast = torch.jit.script(slow)`, the names that `fast` stands for.
    wrappers: dict[str, list[str]]
    #: Text constants that look like the names of environment variables.
    variables: list[str]

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Outline:
        definitions = {name: Definition(**definition) for name, definition in fields["definitions"].items()}
        return attrs.evolve(cls(**fields), definitions=definitions)


def _is_docstring(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)


def _is_entry(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call):
        return False
    return (getattr(node.func, "id", None) or getattr(node.func, "attr", None)) in _ENTRY_CLASSES


def _dump(node: Any, keeps_entries: bool = True) -> str:
    """Return a syntax tree as text, without docstrings and positions.

    Entries are compared by their values, so outside a function their calls are left out.
    """
    if isinstance(node, list):
        kept = [item for item in node if not _is_docstring(item) and (keeps_entries or not _is_entry(item))]
        return f"[{','.join(_dump(item, keeps_entries) for item in kept)}]"
    if not isinstance(node, ast.AST):
        return repr(node)
    if not keeps_entries and _is_entry(node):
        return "entry"
    return f"{type(node).__name__}({','.join(_dump(value, keeps_entries) for _, value in ast.iter_fields(node))})"


def _used_names(nodes: Iterable[ast.AST], torch_names: set[str]) -> list[str]:
    """Return the names in the nodes. An attribute, such as `helpers.gelu`, gives `.gelu`."""
    names = set()
    for node in (inner for outer in nodes for inner in ast.walk(outer)):
        if isinstance(node, ast.Name):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) not in ("self", *torch_names):
            names.add(f".{node.attr}")
        elif isinstance(node, ast.ImportFrom):
            names.update(f".{alias.name}" for alias in node.names)
    return sorted(names)


def _definition(nodes: list[Any], torch_names: set[str]) -> Definition:
    """Describe all definitions of one name. There are several for overloads and for functions named `_`."""
    functions = []
    header: list[Any] = []
    for node in nodes:
        header += node.decorator_list
        if isinstance(node, ast.ClassDef):
            methods = [member for member in ast.walk(node) if isinstance(member, _FUNCTIONS)]
            attributes = [member for member in node.body if not isinstance(member, _FUNCTIONS)]
            header += [*node.bases, *node.keywords, *attributes, *(method.name for method in methods)]
            functions += methods
        else:
            functions.append(node)
    return Definition(
        digest=digest(_dump(nodes)),
        header=digest(_dump(header)),
        is_decorated=any(node.decorator_list for node in nodes),
        is_layer=isinstance(nodes[-1], ast.ClassDef) and any(function.name == "forward" for function in functions),
        bodies=[[function.body[0].lineno, function.end_lineno or function.lineno] for function in functions],
        uses=_used_names(nodes, torch_names),
    )


def _names_from_torch(statements: list[ast.stmt]) -> Iterator[str]:
    """Yield names such as `nn` and `F`. Their attributes are not the user's functions, whatever they are called."""
    for statement in statements:
        if isinstance(statement, (ast.Import, ast.ImportFrom)):
            for alias in statement.names:
                if (getattr(statement, "module", None) or alias.name).partition(".")[0] == "torch":
                    yield alias.asname or alias.name


def _variable_names(tree: ast.AST) -> list[str]:
    texts = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str))
    return sorted({text for text in texts if text.isidentifier() and text.isupper()})


def outline_of(source: bytes) -> Outline:
    """Parse a file. One that does not parse is all `rest`, so that any edit to it counts."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return Outline(text=digest(source), definitions={}, rest=digest(source), imports={}, wrappers={}, variables=[])
    torch_names = set(_names_from_torch(tree.body))
    definitions: dict[str, list[ast.stmt]] = {}
    imports: dict[str, list[str]] = {}
    wrappers: dict[str, list[str]] = {}
    rest: list[Any] = []
    for statement in tree.body:
        if isinstance(statement, (ast.ClassDef, *_FUNCTIONS)):
            definitions.setdefault(statement.name, []).append(statement)
        elif isinstance(statement, ast.ImportFrom):
            module = "." * statement.level + (statement.module or "")
            imports |= {alias.asname or alias.name: [module, alias.name] for alias in statement.names}
            rest.append(module)
        else:
            rest.append(statement)
        if isinstance(statement, ast.Assign) and isinstance(statement.value, (ast.Call, ast.Name, ast.Attribute)):
            value = statement.value
            wrapped = [value.func, *value.args] if isinstance(value, ast.Call) else [value]
            targets = [target.id for target in statement.targets if isinstance(target, ast.Name)]
            wrappers |= dict.fromkeys(targets, _used_names(wrapped, torch_names))
    return Outline(
        text=digest(source),
        definitions={name: _definition(nodes, torch_names) for name, nodes in definitions.items()},
        rest=digest(_dump(rest, keeps_entries=False)),
        imports=imports,
        wrappers=wrappers,
        variables=_variable_names(tree),
    )
