"""The fast path: clears many variables with two evaluations, and yields those that need a closer look."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import attrs
from torch import Tensor

from gradspec._core.tensors import as_real_vector
from gradspec._numerics.site import Reading, Site, norm

_AGREEMENT = 1e-7
# The first suits most functions; the second stays inside the kinks of a large ReLU network.
_STEPS = (2e-6, 3e-8)
_STEP_FOR_ZEROS = 0.03
_MOST_AMPLIFICATION = 30.0
_MOST_IMBALANCE = 10.0
_RESIDUE = 1e3


@attrs.frozen
class Suspect:
    """`firm`: both steps measured one smooth slope, and it is far from backward's."""

    variable: int
    reading: Reading
    firm: bool


def agreement(site: Site) -> float:
    """A slope this close to backward's, relative to its typical size, is no coincidence."""
    asked = site.settings.tolerance
    return _AGREEMENT if asked is None or asked.atol else min(_AGREEMENT, asked.rtol)


class Screen:
    def __init__(self, site: Site, variables: Sequence[int]) -> None:
        self.site = site
        self.variables = [at for at in variables if site.vectors[at].numel() and site.judged_readings(at)]
        self.sizes = {each: [site.size(each, at) for at in range(len(site.values))] for each in site.readings}
        self.loudness = {
            each: max([each.magnitude, *filter(math.isfinite, sizes)]) for each, sizes in self.sizes.items()
        }
        self._directions: dict[int, Tensor] = {}
        for reading in site.readings:
            self._silence_residue(reading)

    def _silence_residue(self, reading: Reading) -> None:
        """A gradient that cancels to zero leaves rounding residue. Unlike a faint one, it is not linear."""
        site, sizes = self.site, self.sizes[reading]
        loudest = max(self.loudness[reading], min(norm(reading.weights), 1e13 * reading.magnitude))
        faint = [at for at in self.variables if 0 < sizes[at] < _RESIDUE * site.eps * loudest]
        for factor in (1.37, 0.61) if faint else ():
            scaled = [None if each is None else each * factor for each in reading.cotangents]
            again = site.program.forward(site.values).pull(scaled)
            for at in faint:
                first, second = site.gradient(reading, at), again[at]
                if second is None or norm(as_real_vector(second) / factor - first) > 0.01 * norm(first):
                    sizes[at] = 0.0

    def suspects(self) -> Iterator[Suspect]:
        for group in self._groups():
            yield from self._narrow(group, self.site.judged_readings(next(iter(group))))

    def _groups(self) -> list[dict[int, float]]:
        """Variables that can move together, each with a weight that makes it about as loud as the rest."""
        groups: list[dict[int, float]] = []
        for at in sorted(self.variables, key=lambda at: -sum(sizes[at] for sizes in self.sizes.values())):
            for group in groups:
                if weight := self._weight_beside(at, next(iter(group))):
                    group[at] = weight
                    break
            else:
                groups.append({at: 1.0})
        return sorted((dict(sorted(group.items())) for group in groups), key=lambda group: next(iter(group)))

    def _weight_beside(self, variable: int, leader: int) -> float | None:
        readings = self.site.judged_readings(variable)
        pairs = [(self.sizes[each][leader], self.sizes[each][variable]) for each in readings]
        if readings != self.site.judged_readings(leader) or any((a == 0) != (b == 0) for a, b in pairs):
            return None
        ratios = [a / b for a, b in pairs if b] or [1.0]
        weight = min(math.sqrt(min(ratios) * max(ratios)), _MOST_AMPLIFICATION)
        return weight if all(1 / _MOST_IMBALANCE < ratio / weight < _MOST_IMBALANCE for ratio in ratios) else None

    def _direction(self, variable: int, weight: float, readings: list[Reading]) -> Tensor:
        if variable not in self._directions:
            loudest = max(readings, key=lambda each: self.sizes[each][variable])
            found = self.site.telling_direction(variable, loudest, 0.05 * self.sizes[loudest][variable])
            self._directions[variable] = found if weight == 1 else found.mul_(weight)
        return self._directions[variable]

    def _narrow(self, group: dict[int, float], readings: list[Reading]) -> Iterator[Suspect]:
        doubted = self._doubted(group, readings)
        if len(group) == 1:
            yield from (Suspect(next(iter(group)), reading, firm) for reading, firm in doubted.items())
        elif doubted:
            members = list(group.items())
            for half in (members[: len(members) // 2], members[len(members) // 2 :]):
                yield from self._narrow(dict(half), list(doubted))

    def _doubted(self, group: dict[int, float], readings: list[Reading]) -> dict[Reading, bool]:
        site, doubted = self.site, dict.fromkeys(readings, False)
        if site.settings.step is not None:
            return doubted
        direction = {at: self._direction(at, weight, readings) for at, weight in group.items()}
        sizes = {each: math.hypot(*(self.sizes[each][at] * by for at, by in group.items())) for each in readings}
        gaps: dict[Reading, float] = {}
        for step in _STEPS if any(sizes.values()) else (_STEP_FOR_ZEROS,):
            asked = list(doubted)
            for reading, (ahead, behind) in zip(
                asked, site.both_sides(asked, direction, step, glance=step != _STEPS[1]) or (), strict=False
            ):
                if sizes[reading] == 0:
                    if step != _STEPS[1] and norm(ahead - behind) <= 4 * site.eps * self.loudness[reading]:
                        del doubted[reading]
                    continue
                claimed = sum(site.slope(reading, at, vector) for at, vector in direction.items())
                gap = (ahead - behind).sum().item() / (2 * step) - claimed
                if abs(gap) <= agreement(site) * sizes[reading]:
                    del doubted[reading]
                elif reading in gaps:
                    doubt = abs(gap - gaps[reading]) + norm(ahead + behind) / step + 1e-6 * sizes[reading]
                    doubted[reading] = abs(gap) > 100 * doubt
                gaps[reading] = gap
            if not doubted:
                break
        return doubted
