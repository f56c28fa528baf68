"""Tells a script from a library module by reading its source, without running it."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

# Libraries call many functions as they are imported: they register models, make loggers and read tables. So only the
# calls below mark a script. They read the command line, end the process, change files, download or train. A script
# that is missed does no harm, because it is imported with the user's files protected.
_WORK = re.compile(
    r"""
    (.*\.)?(parse_args|parse_known_args|parse_args_into_dataclasses|Fire|init_process_group)
    | (sys\.)?exit | quit | input | (.*\.)?main | (app|typer|uvicorn|asyncio)\.run | .*\.(launch|spawn|serve_forever)
    | os\.(system|remove|unlink|rename|replace|rmdir|truncate) | shutil\.(copy\w*|move|rmtree)
    | subprocess\.(call|check_call)
    | .*\.(save|savez|savez_compressed|savetxt|savefig|save_file|save_pretrained|imwrite|tofile|to_csv|to_parquet)
    | (json|pickle|joblib|yaml)\.dump | .*\.(write_text|write_bytes|unlink)
    | (.*\.)?(load_dataset|urlretrieve|snapshot_download|DataLoader) | requests\.(get|post) | wandb\.init
    | .*\.(backward|fit|zero_grad) | (time\.)?sleep
    """,
    re.VERBOSE,
)
_WRITE_MODE = re.compile(r"[bt]?[wax][bt+]*|r[bt]?\+[bt]?")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


def _nodes_that_always_run(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield the nodes and their descendants, without definitions, exception handlers and the branches of an `if`."""
    for node in nodes:
        if isinstance(node, (*_DEFINITIONS, ast.ExceptHandler, ast.If, ast.IfExp)):
            continue
        yield node
        yield from _nodes_that_always_run(ast.iter_child_nodes(node))


def _opens_for_writing(call: ast.Call, name: str) -> bool:
    if name != "open" and not name.endswith(".open"):
        return False
    if "devnull" in ast.unparse(call):
        return False
    modes = [keyword.value for keyword in call.keywords if keyword.arg == "mode"]
    modes += call.args[1:2] if name == "open" else call.args[:2]  # `Path.open` takes the mode first.
    return any(isinstance(mode, ast.Constant) and _WRITE_MODE.fullmatch(str(mode.value)) for mode in modes)


def _first_work(statements: list[ast.stmt], functions: dict[str, ast.FunctionDef]) -> str | None:
    """Describe the first sign of work in the statements, or in the functions of the same file that they call.

    A function is removed from `functions` once it has been searched.
    """
    for node in _nodes_that_always_run(statements):
        if isinstance(node, ast.While) and isinstance(node.test, ast.Constant):
            return f"line {node.lineno} starts an endless loop"
        if not isinstance(node, ast.Call):
            continue
        name = ast.unparse(node.func)
        if _opens_for_writing(node, name):
            return f"line {node.lineno} opens a file for writing"
        if _WORK.fullmatch(name):
            return f"line {node.lineno} calls {name.rpartition(')')[2].lstrip('.')}()"
        if name in functions and (work := _first_work(functions.pop(name).body, functions)):
            return work
    return None


def work_on_import(path: Path) -> str | None:
    """Describe the work that importing the file would do, or return None if it looks like a library module."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Such as about an invalid escape sequence in the file.
            tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return None  # The import fails before it runs anything, and its error is reported.
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    return _first_work(tree.body, functions)
