"""Searches for perturbed values of degenerate weights at which the module still works and notices the change."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import NamedTuple

import attrs
import torch
from torch import Tensor, nn

from gradspec._core.errors import CheckFailed
from gradspec._core.rng import generator, signed_noise
from gradspec._core.tensors import as_real_vector, from_real_vector, same_values
from gradspec._engine.observation import Observation, gradient_key
from gradspec._engine.subject.degeneracy import TINY
from gradspec._engine.subject.switches import FindSwitches
from gradspec._engine.variants.variant import FORWARD_ONLY, Variant, under
from gradspec._modules.attributes import registered_tensors

# How far a move goes, as a share of the weight or of 1 / sqrt(fan-in), whichever is more.
_USUAL_SIZE = 0.3
_SMALL_SIZE = 0.01

#: Observes the module as it is, under a variant.
Probe = Callable[[Variant], Observation]


class _Move(NamedTuple):
    """One way to perturb a tensor."""

    #: 1 for away from zero, -1 for toward it, and 0 for either by chance.
    direction: int
    size: float
    keeps_sign: bool = True
    #: The sign that a zero gets.
    from_zero: int = 1


#: From the most revealing to the most careful. A variance must stay positive, and a probability below one.
_MOVES = (
    _Move(0, _USUAL_SIZE, keeps_sign=False),
    _Move(0, _USUAL_SIZE),
    _Move(1, _USUAL_SIZE, from_zero=-1),
    _Move(-1, _USUAL_SIZE),
    _Move(-1, _SMALL_SIZE),
    _Move(1, _SMALL_SIZE, from_zero=-1),
)
#: A move for each tensor, by name.
_Choice = dict[str, _Move]


def _moved(tensor: Tensor, move: _Move, source: torch.Generator) -> Tensor:
    """Returns the tensor's values after that move."""
    start = as_real_vector(tensor)
    noise = signed_noise(len(start), source).mul_(move.size)
    unit = tensor[0].numel() ** -0.5 if tensor.dim() > 1 else 1.0
    first_two = noise[:2].tolist()
    if len(first_two) == 2 and first_two[0] * first_two[1] > 0:  # With both signs, no clamp can undo the whole move.
        noise[1] = -first_two[1]
    if not move.keeps_sign and len(start) > 1:
        return from_real_vector(start.addcmul(noise, start.abs().clamp_(min=1), value=unit), tensor)

    direction = move.direction
    if not direction and len(start) == 1:  # A single number is often a rate or a momentum, which must stay below one.
        direction = -1
    relative_change = noise.abs() * direction if direction else noise
    # Scaling does not move what is tiny, so that is pushed away from zero instead.
    outward = torch.where(start == 0, move.from_zero, start.sign()) * noise.abs() * unit
    return from_real_vector(torch.where(start.abs() < TINY, start + outward, start * (1 + relative_change)), tensor)


def _count_not_finite(seen: Observation) -> int:
    """Returns how many elements of the outputs are NaN or infinite."""
    return sum(int((~output.isfinite()).sum()) for output in seen.outputs.values())


@attrs.frozen
class Moves:
    """The result of the search."""

    #: The perturbed values by name.
    values: dict[str, Tensor] = attrs.Factory(dict)
    #: The tensors that no move keeps inside the module's domain.
    stuck: list[str] = attrs.Factory(list)
    #: The tensors that stay as they are because forward branches on them.
    switches: list[str] = attrs.Factory(list)

    def apply(self, module: nn.Module) -> None:
        """Writes the values into the module's tensors of the same name and shape."""
        if not self.values:
            return
        tensors = registered_tensors(module)
        for name, values in self.values.items():
            if name in tensors and tensors[name].shape == values.shape:
                tensors[name].data.copy_(values)


class _Search:
    """Tries moves on the tensors of one module."""

    def __init__(self, tensors: dict[str, Tensor], probe: Probe, seed: int) -> None:
        self._tensors = tensors
        self._probe = probe
        self._seed = seed
        self._initial_values = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
        self._moved_values: dict[tuple[str, _Move], Tensor] = {}

    def _values(self, choice: _Choice) -> dict[str, Tensor]:
        """Returns the values of the chosen moves by name."""
        for name, move in choice.items() - self._moved_values.keys():
            self._moved_values[name, move] = _moved(self._initial_values[name], move, generator(self._seed, name))
        return {name: self._moved_values[name, move] for name, move in choice.items()}

    def _observe(self, choice: _Choice) -> Observation | None:
        """Takes a step with the chosen moves. Returns None if forward raises."""
        for name, values in (self._initial_values | self._values(choice)).items():
            self._tensors[name].data.copy_(values)
        for order in (1, 0):  # A backward that raises is for the check to report.
            with contextlib.suppress(CheckFailed):
                return self._probe(Variant(order=order))
        return None

    @functools.cached_property
    def _at_initial_values(self) -> Observation | None:
        return self._observe({})

    def _inside_domain(self, choice: _Choice) -> Observation | None:
        """Takes a step with the chosen moves. Returns None if they make forward raise, or make outputs not finite."""
        seen = self._observe(choice)
        if seen is None:
            return None
        not_finite = _count_not_finite(seen)
        if not not_finite:
            return seen
        if self._at_initial_values is not None and not_finite <= _count_not_finite(self._at_initial_values):
            return seen
        return None

    def _is_undone(self, name: str, choice: _Choice, seen: Observation) -> bool:
        """Whether a clamp, or the like, keeps the outputs from noticing where the tensor now is."""
        key = gradient_key("parameter", name)
        if key in seen.parts:
            return key[1] not in seen.missing and not seen.parts[key].value.any()
        if self._tensors[name].numel() > 1:
            return False
        without = self._observe({other: move for other, move in choice.items() if other != name})
        return without is not None and all(map(same_values, without.outputs.values(), seen.outputs.values()))

    def _past_clamps(self, choice: _Choice, seen: Observation) -> _Choice:
        """Returns the choice with other moves for the tensors whose move is undone.

        A tensor that no move makes noticeable keeps its first one: it has no effect to hide.
        """
        undone = [name for name in choice if self._is_undone(name, choice, seen)]
        for move in _MOVES[1:]:
            if not undone:
                break
            attempt = choice | dict.fromkeys(undone, move)
            again = self._inside_domain(attempt)
            if again is not None:
                noticed = [name for name in undone if not self._is_undone(name, attempt, again)]
                choice = choice | dict.fromkeys(noticed, move)
                undone = [name for name in undone if name not in noticed]
        return choice

    def run(self) -> Moves:
        """Tries each move on all tensors at once and, if none works, on one tensor at a time."""
        for move in _MOVES:
            choice = dict.fromkeys(self._tensors, move)
            seen = self._inside_domain(choice)
            if seen is not None:
                return Moves(self._values(self._past_clamps(choice, seen)))
            if self._at_initial_values is None:  # It fails anyway, which the check will say.
                return Moves()
        choice = {}
        for name in self._tensors:
            for move in _MOVES:
                if self._inside_domain(choice | {name: move}):
                    choice[name] = move
                    break
        return Moves(self._values(choice), stuck=[name for name in self._tensors if name not in choice])


def search_moves(module: nn.Module, names: Collection[str], probe: Probe, seed: int) -> Moves:
    """Returns perturbed values for the named tensors. The module keeps the last values that were tried."""
    tensors = {name: tensor for name, tensor in registered_tensors(module).items() if name in names}
    switches = FindSwitches({name: tensor for name, tensor in tensors.items() if not tensor.requires_grad})
    if switches.candidates:
        with contextlib.suppress(CheckFailed):
            probe(FORWARD_ONLY | under(lambda: switches))
    movable = {name: tensor for name, tensor in tensors.items() if name not in switches.found}
    moves = _Search(movable, probe, seed).run() if movable else Moves()
    return attrs.evolve(moves, switches=sorted(switches.found))
