"""Moves weights that start at or near one value. Zeros and ones make wrong formulas agree with right ones."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import NamedTuple

import attrs
import torch
from torch import Tensor, nn

from gradspec._core import tolerances
from gradspec._core.dtypes import is_inexact
from gradspec._core.errors import CheckFailed, listed
from gradspec._core.rng import generator, signed_noise
from gradspec._core.tensors import as_real_vector, from_real_vector, is_plain, overlaps, same_values
from gradspec._engine.case import Case
from gradspec._engine.observation import Observation, gradient_key
from gradspec._engine.subject.switches import FindSwitches
from gradspec._engine.variants.variant import FORWARD_ONLY, Variant, under
from gradspec._modules.attributes import registered_tensors

# A tensor is near one value if its elements are this small, or this close to their mean.
_TINY = 5e-3
_NEARLY_CONSTANT = 0.05
# Of random values in 16 bits, less than this share is 0, 1 or equal to its neighbour.
_REPEATS_BY_CHANCE = 0.01
# A row or a column is near one value if it spans this share of the tensor's range. A short one may do so by chance.
_NARROW_LINE = 0.005
_SHORTEST_LINE = 4
# How far a move goes, as a share of the weight or of 1 / sqrt(fan-in), whichever is more.
_USUAL_SIZE = 0.3
_SMALL_SIZE = 0.01
_MOST_NAMED = 4

#: Observes the module as it is.
Probe = Callable[[Variant], Observation]


class _Move(NamedTuple):
    """`direction` is 1 for away from zero, -1 for toward it, and 0 for either by chance."""

    direction: int
    size: float
    keeps_sign: bool = True
    #: Where a zero goes.
    from_zero: int = 1


_MOVES = (
    _Move(0, _USUAL_SIZE, keeps_sign=False),
    _Move(0, _USUAL_SIZE),
    _Move(1, _USUAL_SIZE, from_zero=-1),
    _Move(-1, _USUAL_SIZE),
    _Move(-1, _SMALL_SIZE),
    _Move(1, _SMALL_SIZE, from_zero=-1),
)


def _is_near_one_value(mean: float, mean_square: float) -> bool:
    return mean_square < _TINY**2 or mean_square - mean**2 <= (_NEARLY_CONSTANT * mean) ** 2


def _has_degenerate_part(values: Tensor) -> bool:
    """As the gate's rows of a packed projection are, or the forget gate's part of a bias."""
    flat = values.flatten()
    repeats = (flat[1:] == flat[:-1]).count_nonzero() + (flat == 0).count_nonzero() + (flat == 1).count_nonzero()
    if repeats > _REPEATS_BY_CHANCE * len(flat):
        return True
    matrix = values.flatten(1) if values.dim() > 1 else values[:0, None]
    for axis in (axis for axis in (0, 1) if matrix.numel() and matrix.shape[axis] >= _SHORTEST_LINE):
        lowest, highest = matrix.amin(axis), matrix.amax(axis)
        if ((highest - lowest) < _NARROW_LINE * (highest.max() - lowest.min())).any():
            return True
    return False


def _is_degenerate(tensor: Tensor) -> bool:
    if not is_inexact(tensor.dtype) or not is_plain(tensor) or overlaps(tensor) or not tensor.numel():
        return False
    values = torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor.detach()
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    norm = values.norm().item()
    if not norm < tolerances.AS_GOOD_AS_INFINITE:
        return False
    is_near = _is_near_one_value(values.mean().item(), norm**2 / values.numel())
    if tensor.requires_grad:
        return is_near or _has_degenerate_part(values)
    # What is never trained may be a mask, or a constant such as a temperature. Neither hides anything.
    return is_near if values.numel() > 1 else norm < _TINY or norm == 1


def degenerate_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The floating tensors of the state_dict that start at or near one value, wholly or in part."""
    found: dict[str, Tensor] = {name: each for name, each in module.named_parameters() if _is_degenerate(each)}
    if buffers := {name: each for name, each in module.named_buffers() if _is_degenerate(each)}:
        saved = module.state_dict().keys()
        found |= {name: each for name, each in buffers.items() if name in saved}
    return found


def _moved(tensor: Tensor, move: _Move, source: torch.Generator) -> Tensor:
    start = as_real_vector(tensor)
    noise = signed_noise(len(start), source).mul_(move.size)
    unit = tensor[0].numel() ** -0.5 if tensor.dim() > 1 else 1.0
    head = noise[:2].tolist()
    if len(head) == 2 and head[0] * head[1] > 0:  # With both signs, no clamp can undo the whole move.
        noise[1] = -head[1]
    if not move.keeps_sign and len(start) > 1:
        return from_real_vector(start.addcmul(noise, start.abs().clamp_(min=1), value=unit), tensor)
    direction = move.direction or (-1 if len(start) == 1 else 0)
    scaled = start * (1 + (noise.abs() * direction if direction else noise))
    outward = torch.where(start == 0, move.from_zero, start.sign()) * noise.abs() * unit
    return from_real_vector(torch.where(start.abs() < _TINY, start + outward, scaled), tensor)


def _count_not_finite(seen: Observation) -> int:
    return sum(int((~output.isfinite()).sum()) for output in seen.outputs.values())


@attrs.frozen
class Moves:
    values: dict[str, Tensor] = attrs.Factory(dict)
    #: The tensors that no move keeps inside the module's domain.
    stuck: list[str] = attrs.Factory(list)
    #: Those that stay because forward branches on them.
    switches: list[str] = attrs.Factory(list)

    def apply(self, module: nn.Module) -> None:
        tensors = registered_tensors(module) if self.values else {}
        for name, values in self.values.items():
            if name in tensors and tensors[name].shape == values.shape:
                tensors[name].data.copy_(values)


class _Search:
    """Tries moves on the tensors of an instance."""

    def __init__(self, tensors: dict[str, Tensor], probe: Probe, seed: int) -> None:
        self.tensors = tensors
        self.probe = probe
        self.seed = seed
        self.start = {name: each.detach().to("cpu", copy=True) for name, each in tensors.items()}
        self._values: dict[tuple[str, _Move], Tensor] = {}

    def values(self, chosen: dict[str, _Move]) -> dict[str, Tensor]:
        for name, move in chosen.items() - self._values.keys():
            self._values[name, move] = _moved(self.start[name], move, generator(self.seed, name))
        return {name: self._values[name, move] for name, move in chosen.items()}

    def observe(self, chosen: dict[str, _Move]) -> Observation | None:
        for name, values in (self.start | self.values(chosen)).items():
            self.tensors[name].data.copy_(values)
        for order in (1, 0):  # A backward that raises is for the check to report.
            with contextlib.suppress(CheckFailed):
                return self.probe(Variant(order=order))
        return None

    @functools.cached_property
    def at_start(self) -> Observation | None:
        return self.observe({})

    def inside_domain(self, chosen: dict[str, _Move]) -> Observation | None:
        seen = self.observe(chosen)
        if seen is None or not (count := _count_not_finite(seen)):
            return seen
        return seen if self.at_start is not None and count <= _count_not_finite(self.at_start) else None

    def is_undone(self, name: str, chosen: dict[str, _Move], seen: Observation) -> bool:
        """Whether a clamp, or the like, keeps the outputs from noticing where the tensor now is."""
        if (key := gradient_key("parameter", name)) in seen.parts:
            return key[1] not in seen.missing and not seen.parts[key].value.any()
        if self.tensors[name].numel() > 1:
            return False
        without = self.observe({other: move for other, move in chosen.items() if other != name})
        return without is not None and all(map(same_values, without.outputs.values(), seen.outputs.values()))

    def past_clamps(self, chosen: dict[str, _Move], seen: Observation) -> dict[str, _Move]:
        """A tensor that no move makes noticeable keeps its first one: it has no effect to hide."""
        undone = [name for name in chosen if self.is_undone(name, chosen, seen)]
        for move in _MOVES[1:] if undone else ():
            attempt = chosen | dict.fromkeys(undone, move)
            if (again := self.inside_domain(attempt)) is not None:
                noticed = [name for name in undone if not self.is_undone(name, attempt, again)]
                chosen = chosen | dict.fromkeys(noticed, move)
                undone = [name for name in undone if name not in noticed]
            if not undone:
                break
        return chosen

    def run(self) -> Moves:
        for move in _MOVES:
            chosen = dict.fromkeys(self.tensors, move)
            if (seen := self.inside_domain(chosen)) is not None:
                return Moves(self.values(self.past_clamps(chosen, seen)))
            if self.at_start is None:  # It fails anyway, which the check will say.
                return Moves()
        chosen = {}
        for name in self.tensors:
            if found := next((each for each in _MOVES if self.inside_domain(chosen | {name: each})), None):
                chosen[name] = found
        return Moves(self.values(chosen), [name for name in self.tensors if name not in chosen])


def search_moves(module: nn.Module, names: Collection[str], probe: Probe, seed: int) -> Moves:
    """The module is left as it was."""
    tensors = {name: each for name, each in registered_tensors(module).items() if name in names}
    switches = FindSwitches({name: each for name, each in tensors.items() if not each.requires_grad})
    if switches.candidates:
        with contextlib.suppress(CheckFailed):
            probe(FORWARD_ONLY | under(lambda: switches))
    search = _Search({name: each for name, each in tensors.items() if name not in switches.found}, probe, seed)
    moves = search.run() if search.tensors else Moves()
    Moves(search.start).apply(module)
    return attrs.evolve(moves, switches=sorted(switches.found))


@attrs.define
class Weights:
    """What has been learnt of a case's weights, so that each of its modules need not find it out again."""

    #: The one that the check began with, whatever device or call a module is built for.
    case: Case
    #: The elements of its weights and inputs, once a module has been built.
    count: int | None = None
    #: Up to how many bytes for each element it is known to fit in memory.
    affordable_width: float = 0
    #: The names of the tensors that start at or near one value, once a module has been built.
    degenerate: list[str] | None = None
    moves: Moves | None = None
    #: What a message should say about the weights, such as that some were never initialised.
    remarks: dict[str, None] = attrs.Factory(dict)

    def described(self) -> list[str]:
        if self.moves is None or not self.moves.values:
            return list(self.remarks)
        return [*self.remarks, f"moved from their initial values: {listed(self.moves.values, _MOST_NAMED)}"]
