"""Records the aten operators of a forward and backward pass, and makes programs of some of them."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, cast

import attrs
import torch
from torch import Tensor, nn

from gradspec._backends.autograd import is_custom
from gradspec._backends.modes import OperatorMode
from gradspec._backends.operators import described_call
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, call_tensors, copy_call, invoke, map_call, with_tensors
from gradspec._core.tensors import detached_copy, is_plain, same_values
from gradspec._core.user_code import users_line

# They compute nothing, or nothing that a second run would repeat.
_LEFT_OUT = {"detach", "alias", "lift_fresh", "empty_like", "new_empty", "new_empty_strided", "_local_scalar_dense"}
_PLACEMENT = ("device", "layout", "pin_memory")


@attrs.frozen(eq=False)
class TracedOperator:
    """One call of an aten operator in a trace."""

    operator: Any
    #: Copies of the arguments, as they were before the call.
    call: FunctionInput
    #: The ids of the tensors that it took and gave, which connect it to the other operators of the trace.
    taken: list[int]
    given: list[int]
    result_shapes: list[torch.Size]
    #: The positions among its tensors of those that it wrote to without returning them.
    written: list[int]
    line: str
    is_backward: bool

    @property
    def is_replayable(self) -> bool:
        """Whether it computes dense tensors from dense tensors, with the same result each time."""
        is_random = torch.Tag.nondeterministic_seeded in self.operator.tags
        is_trivial = self.operator.overloadpacket.__name__ in _LEFT_OUT
        is_dense = all(map(is_plain, call_tensors(self.call)))
        return bool(self.taken and self.given) and is_dense and not is_random and not is_trivial

    def __str__(self) -> str:
        return described_call(str(self.operator), self.call) + (", in backward" if self.is_backward else "")


class TraceOperators(OperatorMode):
    """Records each operator in `steps`, with copies of its arguments and the user's line."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[TracedOperator] = []
        self._alive: list[Tensor] = []
        self._line_of_node: dict[int, str] = {}

    def _line(self, node: Any) -> str:
        """Return the user's line of the running operator. `node` is the autograd node that runs it, or None.

        An operator in torch's own backward gets the line of the forward operator that made its node.
        """
        if node is not None:
            is_handwritten = is_custom(node)
            return (users_line() if is_handwritten else "") or self._line_of_node.get(node._sequence_nr(), "")
        line = users_line()
        self._line_of_node.setdefault(torch.autograd._get_sequence_nr() - 1, line)
        return line

    def dispatch(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        call = FunctionInput(*args, **kwargs)
        before = map_call(detached_copy, call)
        result = invoke(func, call)
        taken = call_tensors(call)
        given = trees.tensor_values(result)
        self._alive += [*taken, *given]
        pairs = enumerate(zip(taken, call_tensors(before), strict=True))
        written = [
            position for position, (now, then) in pairs if id(now) not in map(id, given) and not same_values(now, then)
        ]
        before.kwargs = {name: value for name, value in before.kwargs.items() if name not in _PLACEMENT}
        node = torch._C._current_autograd_node()
        shapes = [tensor.shape for tensor in given if is_plain(tensor)]
        ids = list(map(id, taken)), list(map(id, given))
        self.steps.append(TracedOperator(func, before, *ids, shapes, written, self._line(node), node is not None))
        return result


class Program(NamedTuple):
    """Some operators as a module. `owners` has the operator that each input is for, and each output from."""

    module: torch.fx.GraphModule
    inputs: list[Tensor]
    input_owners: list[TracedOperator]
    output_owners: list[TracedOperator]


def program_of(steps: Sequence[TracedOperator], needed: Collection[int], is_chained: bool) -> Program:
    """Build a module that runs these operators, and returns the results whose ids are in `needed`.

    If `is_chained`, an operator takes the results of earlier ones. Otherwise each gets its recorded inputs.
    """
    graph = torch.fx.Graph()
    inputs: list[tuple[Tensor, TracedOperator]] = []
    outputs: list[tuple[torch.fx.Node, TracedOperator]] = []
    made: dict[int, torch.fx.Node] = {}
    last_placeholder = None
    for step in steps:
        nodes = []
        for identity, tensor in zip(step.taken, call_tensors(step.call), strict=True):
            if not is_chained or identity not in made:
                with graph.inserting_after(last_placeholder) if last_placeholder else graph.inserting_before():
                    made[identity] = last_placeholder = graph.placeholder(f"x{len(inputs)}")
                inputs.append((tensor, step))
            nodes.append(made[identity])
        call = with_tensors(step.call, cast(Any, nodes))
        node = graph.call_function(step.operator, call.args, call.kwargs)
        for identity, result in zip(step.given, _results_of(graph, node, step), strict=True):
            made[identity] = result
            if identity in needed:
                outputs.append((result, step))
        outputs += [(nodes[position], step) for position in step.written]
    graph.output(tuple(node for node, _ in outputs))
    module = torch.fx.GraphModule(nn.Module(), graph)
    return Program(
        module, [example for example, _ in inputs], [step for _, step in inputs], [step for _, step in outputs]
    )


def _results_of(graph: torch.fx.Graph, node: torch.fx.Node, step: TracedOperator) -> list[torch.fx.Node]:
    """Return a node for each tensor that the operator returns. Results that are None get none."""
    result = invoke(step.operator, copy_call(step.call))
    if isinstance(result, Tensor):
        return [node]
    return [
        graph.call_function(operator.getitem, (node, position))
        for position, value in enumerate(result)
        if isinstance(value, Tensor)
    ]
