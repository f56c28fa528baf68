"""Ways to deal the rows of a sample to the two ranks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gradspec._backends.modes import FunctionMode
from gradspec._checks.shared.axes import batch_axis
from gradspec._core.calls import FunctionInput
from gradspec._core.dtypes import is_inexact
from gradspec._core.errors import NotApplicable
from gradspec._core.rng import cotangent_for, derive_seed
from gradspec._engine import Trial
from gradspec._engine.observation import OUTPUT, Key
from gradspec._engine.variants.axes import DRAWS, pooled
from gradspec._engine.variants.variant import Variant, under


def _half(size: int) -> int:
    """Returns the rows per rank: at least two, which batch statistics need. Further draws supply what is lacking."""
    return max(2, (size + 1) // 2)


class Rows:
    """A pool of rows from several draws of the sample."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.axis, _ = batch_axis(trial, lambda size: (_half(size), 2 * _half(size)))
        self.half = _half(self.axis.size)
        self.count = DRAWS * self.axis.size
        self._pool = pooled(trial.case, self.axis)

    def call(self, rows: Sequence[int]) -> FunctionInput:
        return self.axis.select(self._pool, [row % self.count for row in rows])


#: Gives the rows of each rank, in one or more ways. The first with which the module runs is taken.
Dealer = Callable[[Rows], Iterator[tuple[Sequence[int], Sequence[int]]]]


def in_halves(rows: Rows) -> Iterator[tuple[range, range]]:
    if rows.axis.size == 2:  # A further draw of fixed values is the same, and would give both ranks one shard.
        yield range(0, 4, 2), range(1, 4, 2)
    yield range(rows.half), range(rows.half, 2 * rows.half)


def unequally(rows: Rows) -> Iterator[tuple[range, range]]:
    for fewer in (1, rows.half):
        yield range(rows.half + 1), range(rows.half + 1, rows.half + 1 + fewer)


class _Recorder(FunctionMode):
    """Appends the name of each torch function that is called to a list."""

    def __init__(self, functions: list[str]) -> None:
        super().__init__()
        self.functions = functions

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.functions.append(getattr(func, "__name__", ""))
        return func(*args, **(kwargs or {}))


def by_branch(rows: Rows) -> Iterator[tuple[list[int], list[int]]]:
    """Yields pairs of shards that take different branches.

    Rows take the same branches if they call the same functions, and reach the same parameters.
    """
    branches: dict[Hashable, list[int]] = {}
    for row in range(rows.count):
        functions: list[str] = []
        recording = under(functools.partial(_Recorder, functions))
        if seen := rows.trial.attempt(Variant(call=rows.call([row] * rows.half)), recording):
            branches.setdefault((tuple(functions), frozenset(seen.missing)), []).append(row)
    shards = [(members * rows.half)[: rows.half] for members in branches.values()]
    yield from ((shards[0], other) for other in shards[1:])


class Split(NamedTuple):
    """A batch, and the shard of it that each rank gets."""

    whole: FunctionInput
    shards: list[FunctionInput]
    #: For the outputs whose shape does not follow the rows, such as a loss. They are the same on both ranks.
    cotangents: dict[Key, Tensor]
    seed: int

    def seed_of(self, step: int, rank: int) -> int:
        return derive_seed(self.seed, step, rank)

    def cotangent(self, key: Key, output: Tensor, step: int, rank: int) -> Tensor:
        """Returns the cotangent that a rank gives to this output in this step."""
        is_shared = key in self.cotangents and self.cotangents[key].shape == output.shape
        return self.cotangents[key] if is_shared else cotangent_for(output, self.seed_of(step, rank), key)


def split_by(dealer: Dealer, trial: Trial) -> Split:
    """Returns the first of the dealer's splits on which the module runs."""
    trial.step()
    rows = Rows(trial)
    for first, second in dealer(rows):
        whole, *shards = map(rows.call, ([*first, *second], first, second))
        seen = trial.attempt(Variant(call=whole))
        if seen and all(trial.attempt(Variant(call=shard)) for shard in shards):
            outputs = {key: output for key, (_, output) in seen.of_kind(OUTPUT).items() if isinstance(output, Tensor)}
            shared = {
                key: cotangent_for(output, trial.seed, key)
                for key, output in outputs.items()
                if is_inexact(output.dtype)
            }
            return Split(whole, shards, shared, trial.seed)
    raise NotApplicable("the module does not run on a part of the sample's rows")
