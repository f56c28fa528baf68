"""Collects the names and texts that occur in a module's code."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from gradspec._core.user_code import is_users_file


def _words_in_constant(constant: Any) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, (tuple, frozenset)):
        for item in constant:
            yield from _words_in_constant(item)
    elif isinstance(constant, CodeType):
        yield from constant.co_names
        yield from _words_in_constant(constant.co_consts)


def _functions_of(kind: type) -> Iterator[Any]:
    for base in kind.__mro__:
        for member in vars(base).values():
            # A property, a static method and a class method each hold the function in an attribute.
            yield getattr(member, "fget", None) or getattr(member, "__func__", member)


@functools.lru_cache(maxsize=256)
def words_of_class(kind: type) -> frozenset[str]:
    """Return the attribute names and string constants in the class's methods and in the functions that they call."""
    words: set[str] = set()
    seen = set()
    waiting = list(_functions_of(kind))
    while waiting:
        function = waiting.pop()
        if not isinstance(function, FunctionType) or function in seen:
            continue
        seen.add(function)
        waiting.append(inspect.unwrap(function))
        if is_users_file(function.__code__.co_filename):
            own_words = set(_words_in_constant(function.__code__))
            words |= own_words
            waiting += [function.__globals__.get(word) for word in own_words]
    return frozenset(words)


def words_of(module: nn.Module) -> frozenset[str]:
    """Return the words in the code of the module and its submodules. The code of torch does not count."""
    kinds: set[type] = {type(submodule) for submodule in module.modules()}
    return frozenset().union(*map(words_of_class, kinds))
