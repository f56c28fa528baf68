"""Autograd's engine and graph."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from gradspec._backends.modes import FunctionMode

_ASSIGN_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_NO_SUCH_DERIVATIVE = r"(?i)is not implemented|once_differentiable|double.?backward|second.(order|derivative)"


def backward(
    outputs: Sequence[Tensor],
    cotangents: Sequence[Tensor | None],
    leaves: Sequence[Tensor],
    create_graph: bool = False,
    retain_graph: bool = True,
) -> list[Tensor | None]:
    """Returns a gradient or None for each leaf. Unlike `torch.autograd.grad`, it leaves torch function modes on."""
    pairs = [
        (out, cotangent)
        for out, cotangent in zip(outputs, cotangents, strict=True)
        if cotangent is not None and out.requires_grad
    ]
    wanted = tuple(leaf for leaf in leaves if leaf.requires_grad)
    if not pairs or not wanted:
        return [None] * len(leaves)
    roots, seeds = zip(*pairs, strict=True)
    try:
        found = iter(_run(roots, seeds, retain_graph, create_graph, wanted, accumulate_grad=False))
    except RuntimeError as error:
        if "use_reentrant" not in str(error):
            raise
        found = iter(_accumulated(roots, seeds, create_graph, wanted))
    return [next(found) if leaf.requires_grad else None for leaf in leaves]


def _run(*arguments: Any, accumulate_grad: bool) -> Any:
    # Unlike a direct call of the engine, this hands the caller's context variables to a device's backward thread.
    return torch.autograd.graph._engine_run_backward(
        *arguments, allow_unreachable=True, accumulate_grad=accumulate_grad
    )


def _accumulated(roots: Any, seeds: Any, create_graph: bool, leaves: Sequence[Tensor]) -> list[Tensor | None]:
    """Returns the gradients by way of `.grad`, which is the only way that reentrant checkpointing gives them."""
    before = [leaf.grad for leaf in leaves]
    try:
        for leaf in leaves:
            leaf.grad = None
        _run(roots, seeds, True, create_graph, (), accumulate_grad=True)
        return [leaf.grad for leaf in leaves]
    finally:
        for leaf, gradient in zip(leaves, before, strict=True):
            leaf.grad = gradient


def is_lazy_zero(gradient: Tensor) -> bool:
    """Whether the gradient is a zero with no memory behind it, which rejects every in-place operation."""
    return gradient._is_zerotensor()


def graph_nodes(outputs: Iterable[Tensor]) -> list[Any]:
    return nodes_from(output.grad_fn for output in outputs)


def nodes_from(starts: Iterable[Any]) -> list[Any]:
    """Returns these nodes, and all that they send gradients to."""
    seen = dict.fromkeys(start for start in starts if start is not None)
    waiting = list(seen)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and node not in seen:
                seen[node] = None
                waiting.append(node)
    return list(seen)


def node_name(node: Any) -> str:
    return type(node).__name__


def is_custom(node: Any) -> bool:
    """Whether its backward is a Python `autograd.Function`."""
    return isinstance(node, BackwardCFunction)


def is_extension(node: Any) -> bool:
    """Whether its backward is written in C++ outside torch's own table of derivatives."""
    return type(node).__name__ == "CppFunction" and "CppNode" in node.name()


def has_handwritten_backward(outputs: Iterable[Tensor]) -> bool:
    return any(is_custom(node) or is_extension(node) for node in graph_nodes(outputs))


def custom_nodes(outputs: Iterable[Tensor]) -> list[Any]:
    return list(filter(is_custom, graph_nodes(outputs)))


def is_from_custom_operator(node: Any) -> bool:
    """Whether `register_autograd` made it."""
    return node_name(node).startswith("GeneratedBackwardFor")


def leaves_among(nodes: Iterable[Any]) -> list[Tensor]:
    return [node.variable for node in nodes if node_name(node) == "AccumulateGrad"]


def graph_leaves(outputs: Iterable[Tensor]) -> list[Tensor]:
    return leaves_among(graph_nodes(outputs))


def source_leaves(tensor: Tensor) -> list[Tensor]:
    """Returns the leaves that a tensor is computed from. For a leaf, that is the tensor itself."""
    return [tensor] if tensor.grad_fn is None else graph_leaves([tensor])


def require_differentiable(gradients: Iterable[Tensor]) -> None:
    """Raises NotImplementedError if a gradient comes from a backward marked `once_differentiable`.

    The node that the mark leaves raises only if all leaves are asked for, and otherwise silently gives nothing.
    """
    if any(node.name() == "torch::autograd::Error" for node in graph_nodes(gradients)):
        raise NotImplementedError("a backward is marked once_differentiable")


def is_missing_derivative(error: BaseException | None) -> bool:
    """Whether it is torch's, or a kernel's, way to say that it has no such derivative."""
    is_refusal = isinstance(error, RuntimeError) and re.search(_NO_SUCH_DERIVATIVE, str(error)) is not None
    return isinstance(error, NotImplementedError) or is_refusal


def attach_to_graph(outputs: Iterable[Tensor], token: object) -> None:
    """Keeps `token` alive for as long as any operation of the graph is."""
    for node in graph_nodes(outputs):
        if node_name(node) != "AccumulateGrad":
            node.metadata["gradspec"] = token


def change_gradients(outputs: Iterable[Tensor], change: Callable[[Tensor], Tensor]) -> None:
    """Makes backward apply `change` to the gradient that arrives at each operation of this graph."""
    for node in graph_nodes(outputs):
        if node_name(node) != "AccumulateGrad":
            node.register_prehook(
                lambda arriving: tuple(gradient if gradient is None else change(gradient) for gradient in arriving)
            )


def change_saved_statistics(outputs: Iterable[Tensor], change: Callable[[Tensor], Tensor]) -> None:
    """Changes the mean and the inverse deviation that each normalisation in this graph has saved for backward."""
    for node in graph_nodes(outputs):
        if node_name(node).endswith(("BatchNormBackward0", "LayerNormBackward0", "GroupNormBackward0")):
            for statistic in (node._saved_result1, node._saved_result2):
                statistic.data.copy_(change(statistic.detach()))


def function_of(node: Any) -> Any:
    return node._forward_cls


def expected_dtypes(node: Any) -> set[torch.dtype]:
    """Returns the dtypes of a node's inputs. The engine silently casts gradients to them."""
    return {edge._input_metadata[index].dtype for edge, index in node.next_functions if edge is not None}


@contextmanager
def watching_backward(nodes: Sequence[Any], watch: Callable[[Any, Callable[..., Any], Any], Any]) -> Iterator[None]:
    """Runs `watch(node, backward, cotangents)` in place of each custom node's backward."""

    def wrap(node: Any, original: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *cotangents: watch(node, original, cotangents)

    for node in nodes:
        node.apply = wrap(node, node.apply)
        # With `boxed_grads_call`, the engine calls this instead, and passes the cotangents as one list.
        node.apply_boxed = lambda cotangents, node=node: node.apply(*cotangents)
    try:
        yield
    finally:
        for node in nodes:
            del node.apply, node.apply_boxed


def is_function_context(value: object) -> bool:
    """Whether it is the `ctx` that an `autograd.Function` gets as its first argument."""
    return isinstance(value, BackwardCFunction)


def is_in_function_forward() -> bool:
    """Whether the forward of an `autograd.Function` is running. Unlike `no_grad`, that turns forward mode off too."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


@contextmanager
def replacing_method(function: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Runs `replacement(original, *args)` in place of the forward or backward of an `autograd.Function`."""
    own = vars(function).get(name)
    original = getattr(function, name)

    def method(*args: Any) -> Any:
        return replacement(original, *args)

    method.__wrapped__ = original  # type: ignore[attr-defined]
    setattr(function, name, staticmethod(method))
    try:
        yield
    finally:
        if own is None:
            delattr(function, name)
        else:
            setattr(function, name, own)


@contextmanager
def recording_calls(function: Any, record: Callable[[tuple[Any, ...]], None]) -> Iterator[None]:
    """Calls `record` with the arguments of each call of an `autograd.Function`."""

    def forward(original: Callable[..., Any], *args: Any) -> Any:
        record(args[1:] if args and is_function_context(args[0]) else args)
        return original(*args)

    with replacing_method(function, "forward", forward):
        yield


def with_undefined_cotangent(output: Tensor) -> Tensor:
    """Returns the same values, whose backward sends an undefined cotangent as an unused branch does."""
    undefine: Any = torch._C._functions.UndefinedGrad()
    return undefine(output) if output.requires_grad else output


def changing_saturated_outputs(change: Callable[[Tensor], Tensor]) -> Any:
    """A context in which backward gets changed copies of the outputs that tanh, sigmoid and softmax save."""

    def pack(tensor: Tensor) -> Tensor:
        saturates = node_name(tensor.grad_fn).startswith(("Tanh", "Sigmoid", "Softmax", "LogSoftmax"))
        return change(tensor).detach() if saturates else tensor.detach()

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)


class RejectDataAssignment(FunctionMode):
    """Raises for `tensor.data = value` inside a torch.func transform, where torch would crash the process."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _ASSIGN_DATA and any(map(torch._C._functorch.is_functorch_wrapped_tensor, args)):
            raise NotImplementedError("assigning to a tensor's .data is not supported inside a torch.func transform")
        return func(*args, **(kwargs or {}))


def autograd_vmap(function: Callable[..., Any]) -> Callable[..., Any]:
    """The vmap behind `is_grads_batched`. Unlike `torch.vmap`, it takes dual tensors and any autograd Function."""
    from torch._vmap_internals import _vmap

    return _vmap(lambda *tensors: tuple(function(*tensors)))
