"""The record of what is known about the weights of one case."""

from __future__ import annotations

import functools

import attrs

from gradspec._core.errors import listed
from gradspec._engine.case import Case
from gradspec._engine.subject.memory import COPIES_OF_WEIGHTS
from gradspec._engine.subject.perturbation import Moves
from gradspec._engine.subject.sharing import SampleFacts, facts_for
from gradspec._modules.uninitialized_weights import Remarks

_MOST_NAMED = 4


@attrs.define(slots=False)
class Weights:
    """What has been learnt about a case's weights, so that each of its modules need not find it out again."""

    #: The case that the check began with, whatever device or call a module is built for.
    case: Case
    #: The number of elements in its weights and inputs, once a module has been built.
    count: int | None = None
    #: For how many copies of the weights there must be room.
    copies: int = COPIES_OF_WEIGHTS
    #: Up to how many bytes for each element it is known to fit in memory.
    affordable_width: float = 0
    #: The names of the tensors that start at or near one value, once a module has been built.
    degenerate: list[str] | None = None
    #: Their perturbed values, once a module has been built with them.
    moves: Moves | None = None
    #: What a message should say about the weights, such as that some were never initialised.
    remarks: Remarks = attrs.Factory(dict)

    @functools.cached_property
    def facts(self) -> SampleFacts:
        """What this case shares with the other checks of its sample."""
        return facts_for(self.case)

    def described(self) -> list[str]:
        """Returns the lines about the weights for the message of a failure."""
        if self.moves is None or not self.moves.values:
            return list(self.remarks)
        return [*self.remarks, f"moved from their initial values: {listed(self.moves.values, _MOST_NAMED)}"]
