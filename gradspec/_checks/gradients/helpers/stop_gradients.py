"""Finds the places where forward hides a value from autograd, and holds those values constant.

Backward treats a detached value as a constant. So it is the exact derivative of another function: forward, with each
such value fixed at what it is for the sample. Finite differences of that function show whether the stop-gradients
explain the whole difference, and they check everything before and behind them.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradspec._backends.autograd import is_in_function_forward, node_name, source_leaves
from gradspec._checks.shared.no_grad import READ_NO_VALUES, FollowNoGrad, writes_to_first_argument
from gradspec._core.dtypes import is_inexact
from gradspec._core.tensors import is_plain
from gradspec._core.user_code import users_line

DATA = ".data"
WRITE = "a write that autograd does not see"
#: They turn a tensor into a number, a list or an array.
_TO_PYTHON = {"item": ".item()", "tolist": ".tolist()", "__float__": "float()", "numpy": ".numpy()"}
#: They make a new leaf with the values of a tensor.
_TO_NEW_LEAF = {"tensor": "torch.tensor()", "new_tensor": "new_tensor()"}


class Stop(NamedTuple):
    """One place where the gradient is stopped or replaced."""

    #: How the code does it, such as "detach()".
    form: str
    #: The user's line, as `file:number`. It is empty inside torch's own layers.
    source: str

    def __str__(self) -> str:
        return f"{self.form} at {self.source}" if self.source else self.form


class Constants:
    """The values that each stop sees at the sample. The first call of forward records them; later ones replay them."""

    def __init__(self) -> None:
        self.is_recording = True
        #: The stops that the first call passed, in order.
        self.found: dict[Stop, None] = {}
        #: The stops that are held constant. The others behave as they do without gradspec.
        self.active: set[Stop] = set()
        self._values: dict[tuple[Stop, int], Tensor] = {}
        self._visits: collections.Counter[Stop] = collections.Counter()

    def start_call(self) -> None:
        self._visits.clear()

    def value_for(self, stop: Stop, tensor: Tensor, has_gradient: bool = True) -> Tensor | None:
        """Returns a copy of the value to use in place of the tensor, or None if the tensor stays as it is."""
        # Every visit counts, so that the numbers also agree in a later call in which other tensors require grad.
        self._visits[stop] += 1
        key = stop, self._visits[stop]
        if self.is_recording:
            if has_gradient:
                self.found[stop] = None
                self._values[key] = tensor.detach().clone()
            return None
        stored = self._values.get(key)
        if stop not in self.active or stored is None or stored.shape != tensor.shape:
            return None
        return stored.clone()


def _is_differentiable(value: object) -> bool:
    return isinstance(value, Tensor) and is_inexact(value.dtype) and is_plain(value)


def _is_difference(tensor: Tensor) -> bool:
    """Whether it is the `q - x` of the straight-through idiom `x + (q - x).detach()`."""
    return node_name(tensor.grad_fn).startswith(("Sub", "Rsub"))


class HoldStops(FollowNoGrad):
    """Surrounds forward, and passes each value that is hidden from autograd through `constants`."""

    def __init__(self, constants: Constants) -> None:
        super().__init__()
        self._constants = constants
        #: Stops that lose a gradient as a side effect, such as `.item()`.
        self._accidental: set[Stop] = set()
        #: Stops that change the gradient and no value, so that finite differences cannot tell whether they matter.
        self.gradient_hooks: set[Stop] = set()
        #: The ids of parameters that are meant to get no gradient: those of a teacher, or of a moving average.
        self._frozen_parameters: set[int] = set()
        #: The ids of the parameters of layers whose result is detached, as in `self.teacher(x).detach()`.
        self._detached_parameters: set[int] = set()
        self._subtracts_detached_copy = False
        #: Whether the result of a `detach()` went straight on to Python or NumPy.
        self.leaves_torch = False
        self._lines_that_write: set[str] = set()
        self._parameters_of_finished_layers: set[int] = set()
        #: For the id of each result of `detach()` or `.data`: itself, the tensor that it stands for, and the stop.
        self._aliases: dict[int, tuple[Tensor, Tensor, Stop]] = {}
        #: The addresses of the storages behind the results of `.data`, which their views share.
        self._data_storages: set[int] = set()

    def looks_deliberate(self, stop: Stop) -> bool:
        """Whether the code spells out that no gradient is wanted. `.data` does so only in an update of some state."""
        if stop.form == DATA and stop.source in self._lines_that_write:
            return True
        return stop not in self._accidental

    def is_frozen_on_purpose(self, parameter: Tensor) -> bool:
        """Whether a parameter is meant to get no gradient. A codebook behind a straight-through estimator is not."""
        is_teacher = id(parameter) in self._detached_parameters and not self._subtracts_detached_copy
        return is_teacher or id(parameter) in self._frozen_parameters

    @contextlib.contextmanager
    def one_call(self) -> Iterator[None]:
        """Surrounds one call of forward."""
        self._constants.start_call()
        with contextlib.ExitStack() as stack:
            stack.callback(self._aliases.clear)
            stack.callback(self._data_storages.clear)
            if self._constants.is_recording:
                stack.enter_context(nn.modules.module.register_module_forward_pre_hook(self._before_layer))
                stack.enter_context(nn.modules.module.register_module_forward_hook(self._after_layer))
            stack.enter_context(self)
            yield

    def _before_layer(self, layer: nn.Module, _args: Any) -> None:
        if not torch.is_grad_enabled():
            self._frozen_parameters.update(map(id, layer.parameters()))

    def _after_layer(self, layer: nn.Module, _args: Any, _result: Any) -> None:
        self._parameters_of_finished_layers.update(map(id, layer.parameters()))

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_in_function_forward():  # Its own backward answers for all that happens in there.
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        self.notice(name, args)
        if name in ("__get__", "__set__") and getattr(func.__self__, "__name__", "") == "data":  # type: ignore[attr-defined]
            name = {"__get__": "read data", "__set__": "assign data"}[name]
        if name in _TO_NEW_LEAF and args:
            return func(*args[:-1], self._leaving_the_graph(_TO_NEW_LEAF[name], args[-1]), **kwargs)
        if args and _is_differentiable(args[0]):
            if name in ("detach", "read data"):
                return self._detach(args[0], "detach()" if name == "detach" else DATA)
            if name == "detach_":
                return self._detach_in_place(args[0])
            if name == "assign data":
                return self._assign_data(args[0], args[1])
            if name in _TO_PYTHON:
                return func(self._leaving_the_graph(_TO_PYTHON[name], args[0]), *args[1:], **kwargs)
            if name == "register_hook":
                return self._register_hook(*args, **kwargs)
            if writes_to_first_argument(name) and name not in READ_NO_VALUES:
                return self._write(func, args, kwargs)
        if not torch.is_grad_enabled() and name not in READ_NO_VALUES:
            return func(*self._without_grad(args), **self._keywords_without_grad(kwargs))
        if name == "mul" and len(args) == 2:
            self._notice_half_of_a_square(*args)
        if name == "sub" and len(args) == 2:
            self._notice_straight_through(*args)
        if name == "gumbel_softmax" and kwargs.get("hard"):
            return self._hard_gumbel_softmax(func, args, kwargs)
        if name.startswith("fake_quantize_per_") and args:
            return self._fake_quantize(func, args, kwargs)
        if name == "embedding" and kwargs.get("padding_idx") is not None:
            return func(args[0], self._with_constant_row(args[1], kwargs["padding_idx"]), **kwargs)
        return func(*args, **kwargs)

    def _held(self, form: str, tensor: Tensor) -> tuple[Stop, Tensor | None]:
        """Returns the stop at the line that is running, and the constant that replaces the tensor, if any."""
        stop = Stop(form, users_line())
        return stop, self._constants.value_for(stop, tensor, tensor.requires_grad)

    def _detach(self, tensor: Tensor, form: str) -> Tensor:
        """Returns what `detach()` or `.data` gives: the detached tensor, or the constant that stands for it."""
        stop, constant = self._held(form, tensor)
        if self._constants.is_recording and tensor.requires_grad and not _is_difference(tensor):
            if form == DATA and torch.is_grad_enabled():
                self._accidental.add(stop)
            else:
                self._detached_parameters |= set(map(id, source_leaves(tensor))) & self._parameters_of_finished_layers
        if constant is None:
            constant = tensor.data if form == DATA else tensor.detach()
        self._aliases[id(constant)] = constant, tensor, stop
        if form == DATA:
            self._data_storages.add(constant.untyped_storage().data_ptr())
        return constant

    def _detach_in_place(self, tensor: Tensor) -> Tensor:
        """Runs `detach_()`, and gives the tensor the values of its constant."""
        _, constant = self._held("detach_()", tensor)
        tensor.detach_()
        if constant is not None:
            tensor.data = constant
        return tensor

    def _leaving_the_graph(self, form: str, tensor: Any) -> Any:
        """Replaces a tensor, or each one in a list, whose values are about to be copied without their graph."""
        if type(tensor) in (list, tuple):
            return type(tensor)(self._leaving_the_graph(form, item) for item in tensor)
        if not _is_differentiable(tensor):
            return tensor
        stop, constant = self._held(form, tensor)
        if torch.is_grad_enabled():
            self._accidental.add(stop)
            self.leaves_torch |= id(tensor) in self._aliases
        return tensor if constant is None else constant

    def _notice_half_of_a_square(self, first: Any, second: Any) -> None:
        """`x * x.detach()` is no idiom: it is a square with half of its gradient."""
        for alias, other in ((first, second), (second, first)):
            if id(alias) in self._aliases:
                _, original, stop = self._aliases[id(alias)]
                if original is other:
                    self._accidental.add(stop)

    def _notice_straight_through(self, first: Any, second: Any) -> None:
        """Notices the `x - x.detach()` of the idiom `q.detach() + x - x.detach()`."""
        if id(second) not in self._aliases or not isinstance(first, Tensor):
            return
        _, original, _ = self._aliases[id(second)]
        node: Any = first.grad_fn
        is_term = node_name(node) == "AddBackward0" and any(
            term is original.grad_fn for term, _ in node.next_functions if term
        )
        self._subtracts_detached_copy |= first is original or is_term

    def _register_hook(self, tensor: Tensor, hook: Callable[..., Any]) -> Any:
        """Leaves out a hook that is held, since it may change the gradient."""
        stop = Stop("a gradient hook", users_line())
        self._constants.found[stop] = None
        self.gradient_hooks.add(stop)
        return tensor.register_hook((lambda _: None) if stop in self._constants.active else hook)

    def _without_grad(self, value: Any) -> Any:
        """Replaces the tensors in an argument of an operation that runs under no_grad."""
        if type(value) in (list, tuple):
            return type(value)(map(self._without_grad, value))
        if not _is_differentiable(value):
            return value
        constant = self._constants.value_for(Stop("no_grad", self.line_of_no_grad()), value, value.requires_grad)
        return value if constant is None else constant

    def _keywords_without_grad(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {name: value if name == "out" else self._without_grad(value) for name, value in kwargs.items()}

    def _written(self, value: Any) -> Any:
        """Replaces a tensor that is written to another one's `.data`."""
        if not _is_differentiable(value):
            return value
        _, constant = self._held(WRITE, value)
        return value if constant is None else constant

    def _notice_write(self, target: Tensor) -> None:
        self._lines_that_write.add(users_line())
        self._frozen_parameters.add(id(target))

    def _write(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs an in-place operation. To backward, one that autograd does not see only adds a constant."""
        target, *others = args
        if not torch.is_grad_enabled():
            others = self._without_grad(others)
            kwargs = self._keywords_without_grad(kwargs)
        elif not target.requires_grad and target.untyped_storage().data_ptr() in self._data_storages:
            # The graph of what is written goes to the temporary tensor that `.data` gave, and ends there.
            others = [self._written(value) for value in others]
        if id(target) in self._aliases:
            _, original, stop = self._aliases[id(target)]
            self._notice_write(original)
            constant = None if target.data_ptr() == original.data_ptr() else target
            if stop.form == DATA:
                self._lines_that_write.add(stop.source)
        elif torch.is_grad_enabled():
            return func(target, *others, **kwargs)
        else:
            original = target
            self._notice_write(original)
            _, constant = self._held(WRITE, target)
        if constant is None:
            return func(target, *others, **kwargs)
        before = constant.clone()
        result = func(constant, *others, **kwargs)
        if constant.shape == original.shape:
            original.data.add_(constant - before)
        return target if result is constant else result

    def _assign_data(self, target: Tensor, value: Tensor) -> None:
        """As in `x.data = x.sign()`, the oldest form of the straight-through estimator."""
        self._notice_write(target)
        stop = Stop(WRITE, users_line())
        if not target.requires_grad:
            value = self._written(value)
        elif value.shape == target.shape and _is_differentiable(value):
            change = value.detach() - target.detach()
            if (constant := self._constants.value_for(stop, change)) is not None:
                value = target.detach() + constant
        target.data = value

    def _hard_gumbel_softmax(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Tensor:
        """Writes out the straight-through estimator that torch applies inside that function."""
        soft = func(*args, **kwargs | {"hard": False})
        dim = kwargs.get("dim", -1)
        hard = torch.zeros_like(soft).scatter_(dim, soft.argmax(dim, keepdim=True), 1.0)
        change = hard - soft
        _, constant = self._held("gumbel_softmax(hard=True)", change)
        return soft + (change.detach() if constant is None else constant)

    def _fake_quantize(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Tensor:
        """Its backward passes the gradient where the input is in range. Here all of it passes."""
        quantized = func(*args, **kwargs)
        _, constant = self._held("fake_quantize", quantized - args[0])
        return quantized if constant is None else args[0] + constant

    def _with_constant_row(self, weight: Tensor, row: int) -> Tensor:
        """An embedding gives its padding row no gradient."""
        _, constant = self._held("padding_idx", weight[row])
        if constant is None:
            return weight
        weight = weight.clone()
        weight[row] = constant
        return weight
