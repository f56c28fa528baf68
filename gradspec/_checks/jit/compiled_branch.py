"""Finds a bug in the branch that a module takes only while it is compiled, exported, scripted or traced.

Such a bug makes the compiler raise or give up, which looks like a module that it does not support. Running the branch
in eager mode tells the two apart.
"""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gradspec._core.errors import CheckFailed
from gradspec._core.refusals import is_raised_aloud
from gradspec._core.user_code import is_users_file, users_frames
from gradspec._engine import Trial
from gradspec._engine.variants.variant import FORWARD_ONLY, under

#: For each side of a comparison, the functions of torch that return True while it captures a module.
_QUESTIONS = {
    "compiled": ("compiler.is_compiling", "compiler.is_dynamo_compiling"),
    "the export": ("compiler.is_exporting", "compiler.is_compiling"),
    "the script": ("jit.is_scripting",),
    "the trace": ("jit.is_tracing",),
}
# An exception from these means that the branch calls something that exists only inside a compiler.
_COMPILER_PACKAGES = tuple(
    f"torch.{name}" for name in ("_dynamo", "_inductor", "_higher_order_ops", "_export", "compiler", "fx", "jit")
)


def _true_for_users_code(original: Callable[[], bool]) -> Callable[[], bool]:
    """torch's own layers ask too, and must go on behaving as they do in eager mode."""
    return lambda: is_users_file(sys._getframe(1).f_code.co_filename) or original()


@contextlib.contextmanager
def _pretending(questions: tuple[str, ...], namespaces: list[dict[str, Any]]) -> Iterator[None]:
    """Makes these functions return True, also where `from torch.compiler import ...` has put them in a namespace."""
    with contextlib.ExitStack() as stack:
        for question in questions:
            package, name = question.split(".")
            original = getattr(getattr(torch, package), name, None)
            if original is None:  # torch 2.16 has no TorchScript.
                continue
            for namespace in (vars(getattr(torch, package)), *namespaces):
                for alias in [key for key, value in namespace.items() if value is original]:
                    stack.callback(namespace.__setitem__, alias, original)
                    namespace[alias] = _true_for_users_code(original)
        yield


def _is_mistake(error: BaseException | None) -> bool:
    """Whether the user's code ran into the exception by accident."""
    if error is None or isinstance(error, NotImplementedError) or is_raised_aloud(error) or not users_frames(error):
        return False
    packages = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return not any(package.startswith(_COMPILER_PACKAGES) for package in packages)


def require_working_branch(trial: Trial, side: str) -> None:
    """Fails if forward raises by accident when it is told that this side is capturing it, and works otherwise."""
    questions = _QUESTIONS.get(side)
    if questions is None:
        return
    homes = {type(layer).__module__ for layer in trial.module.modules()}
    namespaces = [vars(sys.modules[home]) for home in homes if home in sys.modules]
    try:
        trial.step(FORWARD_ONLY, under(lambda: _pretending(questions, namespaces)))
    except CheckFailed as failure:
        if _is_mistake(failure.__cause__) and trial.attempt(FORWARD_ONLY):
            asked = " or ".join(f"{question.partition('.')[2]}()" for question in questions)
            failure.circumstances.insert(0, f"in its own branch for {asked}")
            failure.details.append("the branch raises in eager mode too, so this is no limit of the compiler")
            raise
