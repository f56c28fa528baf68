"""TorchScript: scripting, tracing, saving, and the graphs behind them."""

from __future__ import annotations

import contextlib
import io
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from gradspec._core.dtypes import is_inexact
from gradspec._core.errors import Unavailable, Unsupported
from gradspec._spec.declarations import Autodiff

_C: Any = torch._C
_JIT: Any = torch.jit
_SUBGRAPH = "prim::DifferentiableGraph"
_FUSION_GROUPS = ("prim::TensorExprGroup", "prim::FusionGroup")
_FALLBACKS = ("prim::FallbackGraph", "prim::CallFunction")


def is_available() -> bool:
    return hasattr(torch.jit, "script")


def require() -> None:
    """Raise Unavailable if this torch has no TorchScript."""
    if not is_available():
        raise Unavailable(f"torch {torch.__version__} has no TorchScript")


def script(module: Any) -> Any:
    """Script the module with a new type cache. The shared one remembers failures, and graphs of other cases."""
    recursive = _JIT._recursive
    shared = recursive.concrete_type_store
    recursive.concrete_type_store = recursive.ConcreteTypeStore()
    try:
        return _JIT.script(module)
    except Exception as error:
        raise _first_error(error) from None
    finally:
        recursive.concrete_type_store = shared


_FIRST_ERRORS: dict[str, Exception] = {}


def _first_error(error: Exception) -> Exception:
    """Return the error of the first attempt to script the same class, if this error only follows from it.

    A class that failed to compile stays half defined, and later attempts then raise "Can't redefine method".
    """
    text = str(error)
    if "Can't redefine" in text:
        return next((first for seen, first in _FIRST_ERRORS.items() if _class_in(text) in seen), error)
    _FIRST_ERRORS[text] = error.with_traceback(None)
    return error


def _class_in(text: str) -> str:
    """Return the name of the class in a "Can't redefine method" error."""
    return text.partition("on class: ")[2].split(" ")[0].rpartition(".")[2].strip()


def trace(module: nn.Module, tensors: Sequence[Tensor]) -> Any:
    return _JIT.trace(module, tuple(tensors), check_trace=False, strict=False)


@contextlib.contextmanager
def noticing_frozen_values(noticed: list[str]) -> Iterator[None]:
    """A context that adds the tracer's warnings to `noticed`. It warns where a tensor becomes a Python value."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    noticed += [str(warning.message) for warning in caught if warning.category is _JIT.TracerWarning]


def is_scripted(function: Any) -> bool:
    return is_available() and isinstance(function, (_JIT.ScriptModule, _C.ScriptFunction))


def function_from(graph_or_trace: Any) -> Any:
    """Return a script function that runs a graph, or the graph of a trace."""
    graph = getattr(graph_or_trace, "graph", graph_or_trace)
    return _C._create_function_from_graph("forward", graph() if callable(graph) else graph)


def through_buffer(module: Any, map_location: Any = None) -> Any:
    """Return the script module after saving it to memory and loading it."""
    _JIT.save(module, buffer := io.BytesIO())
    return _JIT.load(io.BytesIO(buffer.getvalue()), map_location=map_location)


def through_file(module: Any, map_location: Any = None) -> Any:
    """Return the script module after saving it to a file and loading it."""
    with tempfile.TemporaryDirectory() as folder:
        _JIT.save(module, path := str(Path(folder, "module.pt")))
        return _JIT.load(path, map_location=map_location)


def misfit(declared: Any, value: Any, label: str = "output") -> str | None:
    """Describe how a real output contradicts the type that the graph declares for it, or return None."""
    kind = declared.kind()
    if kind == "OptionalType":
        return None if value is None else misfit(declared.getElementType(), value, label)
    if kind == "TupleType" and isinstance(value, tuple) and len(value) == len(declared.elements()):
        pairs = enumerate(zip(declared.elements(), value, strict=True))
        return next(
            filter(None, (misfit(item_type, item, f"{label}[{position}]") for position, (item_type, item) in pairs)),
            None,
        )
    if kind == "ListType" and isinstance(value, list):
        found = (misfit(declared.getElementType(), item, f"{label}[{position}]") for position, item in enumerate(value))
        return next(filter(None, found), None)
    if kind == "TensorType" and isinstance(value, Tensor):
        if declared.dtype() in (None, value.dtype) and declared.sizes() in (None, list(value.shape)):
            return None
        claim = f"{declared.dtype()} of shape {declared.sizes()}"
        return f"the graph declares {label} as {claim}, but it is {value.dtype} of shape {list(value.shape)}"
    # The compiler lets a Python function that it does not compile return anything, and assumes a tensor.
    plain = {"TensorType": Tensor, "TupleType": tuple, "ListType": list, "DictType": dict, "IntType": int}
    if not isinstance(value, plain.get(kind, object)):
        return f"the graph declares {label} as {declared}, but it is a {type(value).__name__}"
    return None


def output_type(module: Any) -> Any:
    return next(module.graph.outputs()).type()


@contextlib.contextmanager
def keeping_subgraphs(fuse: bool = True) -> Iterator[None]:
    """Keeps small differentiable subgraphs and fusion groups, and fuses on a CPU without LLVM."""
    settings = [
        (_C._debug_set_autodiff_subgraph_inlining, True, False),  # It has no getter; True is its default.
        (_C._debug_set_fusion_group_inlining, _C._debug_get_fusion_group_inlining(), False),
    ]
    if fuse:
        settings.append((_C._jit_override_can_fuse_on_cpu, _C._jit_can_fuse_on_cpu(), True))
        settings.append((_C._jit_set_te_must_use_llvm_cpu, _C._jit_get_te_must_use_llvm_cpu(), False))
    try:
        for setter, _, value in settings:
            setter(value)
        yield
    finally:
        for setter, before, _ in settings:
            setter(before)


@attrs.frozen
class Placement:
    """The kinds of node in an optimised graph: differentiated and fused, only differentiated, or neither."""

    subgraphs: int
    fused: frozenset[str]
    differentiated: frozenset[str]
    outside: frozenset[str]

    def whereabouts(self, kind: str) -> str:
        """Say where the nodes of this kind are, for a message."""
        if kind in self.fused:
            return "it is in a fusion group"
        if kind in self.differentiated:
            return "it is in one, but not fused"
        return "it is outside any" if kind in self.outside else "the graph has no such node"


def misplaced_nodes(found: Placement, declared: Autodiff) -> list[str]:
    """Return a line for each kind of node that is not where the entry's `Autodiff` declares it."""
    inside = found.differentiated | found.fused
    if not declared.differentiated:
        named = [*declared.nonfusible, *declared.fusible] or sorted(inside)
        return [f"unexpected: {kind} is in a differentiable subgraph" for kind in named if kind in inside]
    lines = [] if found.subgraphs else ["missing: the graph has no differentiable subgraph"]
    for kind in declared.nonfusible:
        if kind in found.fused:
            lines.append(f"wrongly fused: {kind} is in a fusion group")
        elif kind not in found.differentiated:
            lines.append(f"missing: {kind} must be in a differentiable subgraph; {found.whereabouts(kind)}")
    for kind in declared.fusible:
        if kind not in found.fused:
            lines.append(f"missing: {kind} must be fused inside a differentiable subgraph; {found.whereabouts(kind)}")
    return lines


def _nodes(block: Any) -> Iterator[Any]:
    """Yield the nodes of a block and of its inner blocks, without the fallback paths."""
    for node in block.nodes():
        if node.kind() not in _FALLBACKS:
            yield node
            for inner in node.blocks():
                yield from _nodes(inner)


def _kinds(nodes: Sequence[Any]) -> frozenset[str]:
    return frozenset(node.kind() for node in nodes if not node.kind().startswith("prim::"))


def _inside(nodes: Sequence[Any], kinds: Sequence[str]) -> list[Any]:
    """Return the nodes in the subgraphs of the nodes of these kinds."""
    return [inner for node in nodes if node.kind() in kinds for inner in _nodes(node.g("Subgraph"))]


def placement(graph: Any) -> Placement:
    """Sort the nodes of an optimised graph by whether they are differentiated and fused."""
    nodes = list(_nodes(graph))
    differentiated = _inside(nodes, (_SUBGRAPH,))
    outside = _kinds(nodes) | _kinds(_inside(nodes, _FUSION_GROUPS))
    count = sum(node.kind() == _SUBGRAPH for node in nodes)
    return Placement(count, _kinds(_inside(differentiated, _FUSION_GROUPS)), _kinds(differentiated), outside)


def optimised_graph(scripted: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return scripted.graph_for(*args, **kwargs)


def _function_of(graph: Any) -> Any:
    """Return a function that runs the graph without optimising it, and returns a list of its outputs."""
    graph = graph.copy()
    if len(list(graph.outputs())) > 1:
        graph.makeMultiOutputIntoTuple()
    function = _C._create_function_from_graph("graph", graph)

    def run(*args: Any) -> list[Any]:
        with _JIT.optimized_execution(False):
            result = function(*args)
        return list(result) if isinstance(result, tuple) else [result]

    return run


def _stops_gradient(node: Any) -> bool:
    """Whether the node takes a value that requires grad, and gives only floating values that do not.

    A trace marks the result of a convolution in that way, and symbolic differentiation then ends there.
    """

    def is_floating(value: Any) -> bool:
        return value.type().kind() == "TensorType" and is_inexact(value.type().dtype() or torch.float32)

    takes_gradient = any(value.requires_grad() for value in node.inputs())
    results = list(filter(is_floating, node.outputs()))
    return takes_gradient and bool(results) and not any(value.requires_grad() for value in results)


def differentiated(traced: Any) -> Any:
    """Return a function of the traced module's inputs that runs its symbolic forward and backward graphs."""
    graph = traced.graph.copy()
    _C._jit_pass_inline(graph)
    graph, weights = _C._jit_pass_lower_graph(graph, traced._c)
    _C._jit_pass_lower_all_tuples(graph)
    _C._jit_pass_dce(graph)
    if stop := next(filter(_stops_gradient, graph.nodes()), None):
        raise Unsupported(f"TorchScript's differentiation stops at {stop.kind()}")
    pair = _C._jit_differentiate(graph)
    if not pair.df_output_vjps:
        raise Unsupported("TorchScript has no symbolic derivative for it")
    forward_graph = _function_of(pair.f)
    backward_graph = _function_of(pair.df)

    class Symbolic(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Any:
            ctx.inputs = inputs
            ctx.outputs = forward_graph(*(tensor.detach() for tensor in inputs))
            return tuple(tensor.clone() for tensor in ctx.outputs[: pair.f_real_outputs])

        @staticmethod
        def backward(ctx: Any, *cotangents: Any) -> Any:
            seeds = [
                cotangents[position] if position < len(cotangents) else torch.zeros_like(ctx.outputs[position])
                for position in pair.df_input_vjps
            ]
            inputs = [ctx.inputs[position].detach() for position in pair.df_input_captured_inputs]
            outputs = [ctx.outputs[position] for position in pair.df_input_captured_outputs]
            found = dict(zip(pair.df_output_vjps, backward_graph(*seeds, *inputs, *outputs), strict=True))
            return tuple(found.get(position) for position in range(len(ctx.inputs)))

    return lambda *tensors: Symbolic.apply(*tensors, *weights)
