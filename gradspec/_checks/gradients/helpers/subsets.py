"""The sets of variables to try `requires_grad` on, as freezing part of a model gives."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from gradspec._backends.autograd import graph_nodes, is_custom, is_extension, leaves_among, nodes_from
from gradspec._checks.shared.axes import halves
from gradspec._engine import GraphFunction, GraphPass

# Each set costs a forward and a backward. With more variables than this, halves are tried in place of single ones.
_MOST_ALONE = 24


def _around_custom_nodes(forward: GraphPass) -> Iterator[set[int]]:
    """Yields, for each input of each autograd Function, the variables without it and those of it alone.

    Only the first and the last use of a Function count.
    """
    position = {id(leaf): index for index, leaf in enumerate(forward.leaves)}
    uses: dict[str, list[Any]] = {}
    for node in graph_nodes(forward.results):
        if is_custom(node) or is_extension(node):
            uses.setdefault(node.name(), []).append(node)
    for node in (use for nodes in uses.values() for use in (nodes[0], nodes[-1])):
        behind = [leaves_among(nodes_from([edge])) for edge, _ in node.next_functions]
        feeding = [{position[id(leaf)] for leaf in leaves if id(leaf) in position} for leaves in behind]
        for own in feeding:
            yield set(position.values()) - own
            yield own.difference(*(other for other in feeding if other is not own))


def _for_many(count: int, forward: GraphPass) -> Iterator[set[int]]:
    yield from _around_custom_nodes(forward)
    yield from map(set, halves(range(count)))
    yield {count - 1}


def subsets(function: GraphFunction, forward: GraphPass, is_handwritten: bool) -> list[list[int]]:
    """Returns the sets of variables to try alone. A hand-written backward gets more of them."""
    count = len(function.variables)
    inputs = {index for index, variable in enumerate(function.variables) if variable.kind == "input"}
    weights = set(range(count)) - inputs
    if not is_handwritten:
        chosen = [weights if inputs and weights else set(range(1, count, 2))]
    elif count <= _MOST_ALONE:
        chosen = [*({index} for index in range(count)), *_around_custom_nodes(forward), inputs, weights]
    else:
        chosen = [*_for_many(count, forward), inputs, weights]
    return [
        list(members)
        for members in dict.fromkeys(tuple(sorted(subset)) for subset in chosen)
        if 0 < len(members) < count
    ]
