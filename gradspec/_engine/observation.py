"""What one run of a module gave: its outputs, gradients and buffers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from gradspec._backends.draws import Draw, math_attention
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, call_tensors
from gradspec._core.tensors import as_comparable, computable
from gradspec._engine.variants.variant import Variant
from gradspec._numerics.function import Variable

#: The kind of a part, and then its path or name.
Key = tuple[str, ...]
OUTPUT = "output"
GRADIENT = "gradient"
SECOND_ORDER = "second-order gradient"
BUFFER = "buffer"
EXTRA = "extra"
WRITTEN = "written input"


class Part(NamedTuple):
    """One observed value: an output, a gradient or a buffer. It is not a submodule."""

    #: Its name in messages.
    label: str
    value: Any


Parts = dict[Key, Part]


class Perturbation(NamedTuple):
    """The noise with which a step is run again, to see what rounding can do to its results."""

    #: The relative size of the noise on inputs and parameters. A negative size gives the same noise mirrored.
    size: float
    #: Each number gives other noise.
    number: int = 0
    #: The size of further noise on each gradient inside backward.
    in_backward: float = 0.0
    #: The share by which all values move just before they are rounded to integers or float8, where ties are exact.
    before_quantising: float = 0.0
    #: The size of noise on the result of each operator, in forward and backward.
    in_results: float = 0.0
    #: If given, only results of this width get that noise.
    results_of: torch.dtype | None = None


@attrs.frozen(eq=False)
class Observation:
    """The outputs, gradients and buffers of one run, as `Trial.observe` returns them for `Trial.compare` to judge.

    Its `result` is what forward returned, on the device and with its graph.

    Examples:
        >>> @register_check("bounded")
        ... def check_bounded(trial):
        ...     seen: Observation = trial.observe(trial.build())
        ...     assert all(gradient.abs().max() < 1e3 for gradient in seen.gradients.values())
        ...     trial.proved()
    """

    #: A gradient that backward did not give is zero here, and its name is in `missing`.
    parts: Parts
    missing: set[str] = attrs.Factory(set)
    #: What forward returned and was given, on the device and with their graph.
    result: Any = None
    arguments: FunctionInput = attrs.Factory(FunctionInput)
    leaves: dict[str, Tensor] = attrs.Factory(dict)
    #: Whether forward drew random numbers, and the draws themselves if they were recorded.
    drew: bool = False
    draws: list[Draw] = attrs.Factory(list)
    #: Runs it again from the same state, with inputs and parameters perturbed. That measures the rounding.
    rerun: Callable[[Perturbation], Observation] | None = None
    #: What a message calls the outputs as a whole.
    name: str = "the output"

    @property
    def outputs(self) -> dict[str, Tensor]:
        """The tensors of the result, under labels such as `output['logits']`."""
        return self.tensors(OUTPUT)

    @property
    def gradients(self) -> dict[str, Tensor]:
        """The gradients, under labels such as `gradient of parameter 'bias'`."""
        return self.tensors(GRADIENT)

    def of_kind(self, *kinds: str) -> Parts:
        """Returns the parts of these kinds."""
        return {key: part for key, part in self.parts.items() if key[0] in kinds}

    def tensors(self, *kinds: str) -> dict[str, Tensor]:
        """Returns the tensors of these kinds by label."""
        return {label: computable(value) for label, value in self.of_kind(*kinds).values() if isinstance(value, Tensor)}

    def raw_outputs(self) -> list[Tensor]:
        """Returns the very tensors that forward returned, with their graph."""
        return trees.tensors(self.result)

    def only(self, *kinds: str) -> Observation:
        """Returns the observation with only the parts of these kinds: "output", "gradient" or "buffer"."""
        return attrs.evolve(self, parts=self.of_kind(*kinds))

    def where(self, keep: Callable[[Key], bool]) -> Observation:
        """Returns the observation with only the parts whose key `keep` accepts."""
        return attrs.evolve(self, parts={key: part for key, part in self.parts.items() if keep(key)})


def replaying(seen: Observation) -> Variant:
    """Returns the variant that replays that observation's random numbers. A fused attention kernel would not."""
    return Variant(draws=seen.draws, contexts=(math_attention,) if seen.drew else ())


def derived(combine: Callable[..., Parts], *sources: Observation) -> Observation:
    """Returns an observation whose parts are `combine(*sources)`, and whose rounding can still be measured."""

    def rerun(perturbation: Perturbation) -> Observation:
        return derived(combine, *(seen.rerun(perturbation) if seen.rerun else seen for seen in sources))

    return attrs.evolve(sources[0], parts=combine(*sources), rerun=rerun)


def summed(*observations: Observation) -> Parts:
    """Returns the parts of all observations. A part that several have is their sum."""
    parts: Parts = {}
    for observation in observations:
        for key, (label, value) in observation.parts.items():
            if key in parts:
                value = parts[key].value + value
            parts[key] = Part(label, value)
    return parts


def output_parts(result: Any, label: str = OUTPUT) -> Parts:
    """Returns a part for each leaf of what forward returned."""
    return {(OUTPUT, *leaf.path): Part(leaf.label, leaf.value) for leaf in trees.leaves(result, label)}


def gradient_key(kind: str, name: str) -> Key:
    """Returns the key of the gradient of that variable. `kind` is "input" or "parameter"."""
    return GRADIENT, str(Variable(kind, name))


def observed(label: str, value: Any, kind: str = OUTPUT) -> Observation:
    """Returns an observation of a tensor, or of a container of them, that a check has computed itself."""
    parts = output_parts(trees.map_tensors(as_comparable, value), label)
    return Observation({(kind, *key[1:]): part for key, part in parts.items()}, result=value, name=label)


def as_observation(given: Any) -> Observation:
    """Returns an observation as it is, and anything else as an observation of outputs."""
    return given if isinstance(given, Observation) else observed(OUTPUT, given)


def has_nan(seen: Observation) -> bool:
    """Whether some output holds a NaN."""
    return any(output.isnan().any() for output in seen.outputs.values())


def largest_input_size(seen: Observation) -> int:
    """Returns the number of elements of the largest input, which bounds the length of most sums."""
    return max(map(Tensor.numel, call_tensors(seen.arguments)), default=1)
