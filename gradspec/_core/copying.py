"""A deep copy that never calls back into the original.

`copy.deepcopy` shares functions and weak references. After `model.forward = torch.compile(model.forward)`, the copy's
forward would therefore run the original model. Here, every function that leads back to a module, or to state of the
original, is rebuilt around the copy.
"""

from __future__ import annotations

import contextlib
import copy
import dis
import functools
import gc
import operator
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import Tensor, nn

from gradspec._core.trees import ATOMS
from gradspec._core.user_code import is_own_file

Value = TypeVar("Value")

_CACHED_FUNCTION = type(functools.cache(len))
_PROXIES = (weakref.ProxyType, weakref.CallableProxyType)
#: What refers to other objects, but is not followed by `copy.deepcopy`.
_REFERENCES = (types.FunctionType, types.BuiltinFunctionType, _CACHED_FUNCTION, weakref.ReferenceType, *_PROXIES)
#: What is the same object in a copy, and leads to the whole program.
_NEVER_FOLLOWED = (*ATOMS, types.ModuleType, types.CodeType, types.FrameType)
_MUTABLE_CONTAINERS = (dict, list, set, deque)
_CONTAINERS = (*_MUTABLE_CONTAINERS, tuple, frozenset)
# A closure may lead to a whole data set. The search is breadth first, and wrappers hold their model within a few steps.
_MOST_OBJECTS_SEARCHED = 20_000


def _is_a(value: Any, kinds: Any) -> bool:
    """As `isinstance`, but a proxy does not count as the object that it stands for."""
    return issubclass(type(value), kinds)


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> frozenset[str]:
    """Returns the names that the code, or a function defined in it, looks up globally."""
    names = {instruction.argval for instruction in dis.get_instructions(code) if instruction.opname == "LOAD_GLOBAL"}
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= _global_names(constant)
    return frozenset(names)


def _globals_used(function: types.FunctionType) -> dict[str, Any]:
    """Returns the globals that a function of a script or a notebook uses. A library's globals hold no user's model."""
    filename = function.__code__.co_filename
    if not filename.startswith("<") and not is_own_file(filename):
        return {}
    namespace = function.__globals__
    return {name: namespace[name] for name in _global_names(function.__code__) if name in namespace}


def _target_of(reference: Any) -> Any:
    """Returns the object behind a weak reference or a proxy, or None if it is gone."""
    if type(reference) not in _PROXIES:
        return reference()
    try:
        return reference.__repr__.__self__  # A proxy hands out the bound methods of its target.
    except (ReferenceError, AttributeError):
        return None


def _referents(value: Any) -> Iterable[Any]:
    """Returns the objects that `value` holds directly."""
    if _is_a(value, Tensor):
        return gradient_hooks(value)
    if _is_a(value, types.FunctionType):
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        return [*(value.__closure__ or ()), *defaults, *vars(value).values(), *_globals_used(value).values()]
    if _is_a(value, (weakref.ReferenceType, *_PROXIES)):
        return [_target_of(value)]
    if type(value).__module__ == "logging":  # A logger leads to every other logger, and to open streams.
        return ()
    return gc.get_referents(value)


def _is_copyable(value: Any) -> bool:
    """Whether `copy.deepcopy` takes this object itself. It does not take a lock or an open file."""
    if _is_a(value, (Tensor, nn.Module, *_CONTAINERS)):
        return True
    try:
        value.__reduce_ex__(4)
    except Exception:
        return hasattr(value, "__deepcopy__")
    return True


def gradient_hooks(tensor: Tensor) -> list[Any]:
    """Returns the functions that `tensor.register_hook` has been given."""
    return list((tensor._backward_hooks or {}).values())


class _Memo(dict[int, Any]):
    """The memo of `copy.deepcopy`, which is asked for each object before it is copied. It supplies what that skips."""

    def __init__(self, root: Any) -> None:
        super().__init__()
        #: By id, the objects that a plain deep copy duplicates.
        self._owned: dict[int, Any] = {}
        #: By id, the functions, methods and references for which `get` builds a replacement.
        self._to_rebuild: dict[int, Any] = {}
        #: By id, what was found behind the references. Holding it keeps the ids valid.
        self._behind: dict[int, Any] = {}
        #: The ids of those of them that lead to state.
        self._leading_to_state: set[int] = set()
        references = self._find_owned(root)
        if references:
            self._search_behind(references)

    def _find_owned(self, root: Any) -> list[Any]:
        """Walks what a plain deep copy would, and returns the functions and weak references at which that stops."""
        references = {}
        waiting = [root]
        while waiting:
            value = waiting.pop()
            kind = type(value)
            if issubclass(kind, _NEVER_FOLLOWED) or id(value) in self._owned:
                continue
            if issubclass(kind, _REFERENCES):
                references[id(value)] = value
            elif kind is types.MethodType:
                self._to_rebuild[id(value)] = value  # A plain deep copy would share its function.
                waiting += [value.__func__, value.__self__]
            elif issubclass(kind, Tensor) and value.grad_fn is not None:
                self._owned[id(value)] = value
                self[id(value)] = value.detach().clone()  # torch copies only the leaves of a graph.
            elif _is_copyable(value):
                self._owned[id(value)] = value
                waiting += _referents(value)
            else:
                self[id(value)] = value
        return list(references.values())

    def _is_state(self, value: Any) -> bool:
        """Whether a copy must not share this object with the original."""
        if _is_a(value, (nn.Module, nn.Parameter)):
            return True
        return id(value) in self._owned and not _is_a(value, (tuple, frozenset))

    def _search_behind(self, references: list[Any]) -> None:
        """Sorts what lies behind the references: what leads to state is copied or rebuilt, and the rest is shared."""
        found = self._behind
        found.update({id(reference): reference for reference in references})
        holders = defaultdict(list)
        waiting = deque(references)
        states = []
        while waiting and len(found) < _MOST_OBJECTS_SEARCHED:
            value = waiting.popleft()
            if id(value) in self._owned and self._is_state(value):
                states.append(id(value))
                continue
            if self._is_state(value):  # Another module, such as a teacher in a closure, is copied whole.
                states.append(id(value))
                children: Iterable[Any] = self._find_owned(value)
            else:
                children = _referents(value)
            for child in children:
                if not _is_a(child, _NEVER_FOLLOWED):
                    holders[id(child)].append(id(value))
                    if id(child) not in found:
                        found[id(child)] = child
                        waiting.append(child)
        states += [id(value) for value in waiting if self._is_state(value)]

        while states:
            key = states.pop()
            if key not in self._leading_to_state:
                self._leading_to_state.add(key)
                states += holders[key]
        self._plan_copies()

    def _plan_copies(self) -> None:
        """Records for each object that was found behind a reference whether it is rebuilt, copied or shared."""
        for key, value in self._behind.items():
            if key in self._owned or key in self:
                continue
            if _is_a(value, types.CellType):
                continue  # Each rebuilt function gets new ones.
            if key not in self._leading_to_state:
                self[key] = value
            elif _is_a(value, (*_REFERENCES, types.MethodType)):
                self._to_rebuild[key] = value
            elif not _is_copyable(value):
                self[key] = value

    # Depending on Python's version, `copy.deepcopy` asks the memo with `get`, or with `in` and a subscript.

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in self._to_rebuild

    def __missing__(self, key: int) -> Any:
        self[key] = self._rebuilt(self._to_rebuild[key])
        return self[key]

    def get(self, key: int, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def copy_of(self, value: Any) -> Any:
        """Returns the copy of any object that the root leads to."""
        if _is_a(value, _NEVER_FOLLOWED):
            return value
        if id(value) in self:
            return self[id(value)]
        return self._replacement(copy.deepcopy(value, self))

    def _replacement(self, value: Any) -> Any:
        """Returns the rebuilt form of a function or reference, also inside a tuple. Any other value stays."""
        if id(value) in self._to_rebuild:
            return self[id(value)]
        if type(value) is not tuple:
            return value
        items = tuple(map(self._replacement, value))
        return value if all(map(operator.is_, items, value)) else items

    def _replace_inside(self, copied: Any) -> None:
        """Puts the rebuilt functions and references into one copied container or object."""
        if _is_a(copied, functools.partial):
            function, args = self._replacement((copied.func, copied.args))
            copied.__setstate__((function, args, copied.keywords, vars(copied)))
            self._replace_inside(copied.keywords)
        items: Iterable[tuple[Any, Any]] = ()
        if _is_a(copied, dict):
            items = list(copied.items())
        elif _is_a(copied, (list, deque)):
            items = list(enumerate(copied))
        for key, item in items:
            if (replacement := self._replacement(item)) is not item:
                copied[key] = replacement
        if not _is_a(copied, _REFERENCES) and type(attributes := getattr(copied, "__dict__", None)) is dict:
            self._replace_inside(attributes)

    def replace_skipped_references(self) -> None:
        """Completes the copy. From Python 3.14, `copy.deepcopy` shares a function without asking the memo."""
        visited = {id(self)}  # Under this key, `copy.deepcopy` keeps the originals alive.
        while self._to_rebuild and (keys := self.keys() - visited):
            visited |= keys
            for key in keys:
                if id(self[key]) != key and not _is_a(self[key], types.MethodType):
                    self._replace_inside(self[key])

    def _rebuilt(self, value: Any) -> Any:
        """Returns a function, method or reference like `value` that refers to the copies."""
        if _is_a(value, types.FunctionType):
            return self._rebuilt_function(value)
        if _is_a(value, types.MethodType):
            return types.MethodType(self.copy_of(value.__func__), self.copy_of(value.__self__))
        if _is_a(value, types.BuiltinFunctionType):
            return getattr(self.copy_of(value.__self__), value.__name__)
        if _is_a(value, _CACHED_FUNCTION):
            return functools.lru_cache(**value.cache_parameters())(self.copy_of(value.__wrapped__))
        if _is_a(value, weakref.WeakMethod):
            return weakref.WeakMethod(self.copy_of(value()))
        target = self.copy_of(_target_of(value))
        if type(value) in _PROXIES:
            return weakref.proxy(target)
        return weakref.ref(target)

    def _rebuilt_function(self, function: types.FunctionType) -> types.FunctionType:
        """Returns the same code with copies of its closure, its defaults and the globals that lead to state."""
        old_cells = function.__closure__ or ()
        unfilled = [cell for cell in old_cells if id(cell) not in self]
        self.update({id(cell): types.CellType() for cell in unfilled})
        used_globals = _globals_used(function).items()
        stale_globals = {name: value for name, value in used_globals if id(value) in self._leading_to_state}
        namespace = dict(function.__globals__) if stale_globals else function.__globals__
        cells = tuple(self[id(cell)] for cell in old_cells)
        rebuilt = types.FunctionType(function.__code__, namespace, function.__name__, None, cells)
        self[id(function)] = rebuilt  # First, since what it refers to may refer to it.

        for cell in unfilled:
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                self[id(cell)].cell_contents = self._own_variable(cell.cell_contents)
        namespace.update({name: self.copy_of(value) for name, value in stale_globals.items()})
        rebuilt.__defaults__ = self.copy_of(function.__defaults__)
        rebuilt.__kwdefaults__ = self.copy_of(function.__kwdefaults__)
        vars(rebuilt).update({name: self.copy_of(value) for name, value in vars(function).items()})
        for name in ("__qualname__", "__module__", "__doc__", "__annotations__"):
            setattr(rebuilt, name, getattr(function, name))
        return rebuilt

    def _own_variable(self, value: Any) -> Any:
        """Returns the value for a variable of a rebuilt closure. A wrapper gets its own cache or log."""
        copied = self.copy_of(value)
        if copied is value and type(value) in _MUTABLE_CONTAINERS:
            copied = self[id(value)] = copy.copy(value)
        return copied

    def copy_gradient_hooks(self) -> None:
        """Registers the hooks of each copied tensor again. A deep copy loses them, and they may change gradients."""
        for key, original in self._owned.items():
            if _is_a(original, Tensor) and key in self and self[key].requires_grad and self[key] is not original:
                for hook in gradient_hooks(original):
                    self[key].register_hook(self.copy_of(hook))


def independent_copy(value: Value) -> Value:
    """Returns a deep copy whose functions, hooks and weak references refer to the copy and not to the original.

    What cannot be copied, such as a lock or an open file, is shared. Tensors lose their graphs.
    """
    memo = _Memo(value)
    copied = memo.copy_of(value)
    memo.copy_gradient_hooks()
    memo.replace_skipped_references()
    return copied
