"""`law`: two functions of the user's that must agree."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradspec._checks.laws.helpers.views import steady, widened
from gradspec._checks.registry import register_check
from gradspec._checks.shared.facts import lacks_law
from gradspec._core.errors import must_work, within
from gradspec._engine import Trial
from gradspec._engine.observation import GRADIENT, OUTPUT, Key, gradient_key
from gradspec._modules.attributes import changed_state
from gradspec._spec.entry import ModuleInfo
from gradspec._spec.laws import Law, laws_of


class _Side:
    """One side of a law, with a copy of the module that it may change."""

    def __init__(self, trial: Trial, name: str, function: Callable[..., Any]) -> None:
        self.module = trial.build()
        self.name = name
        self.function = function
        self.has_changed_weights = False
        self.observation = trial.observe(self.module, run=self._run)

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls this side's function, and records whether it changed the weights."""
        self.module.zero_grad()
        before = {name: parameter.detach().clone() for name, parameter in self.module.named_parameters()}
        with must_work(f"the {self.name} side"):
            result = self.function(self.module, *args, **kwargs)
        now = dict(self.module.named_parameters())
        self.has_changed_weights = now.keys() != before.keys() or bool(changed_state(self.module, before))
        return result


def _law_names(entry: ModuleInfo) -> list[str]:
    return [law.name for law in laws_of(Law, entry.laws)]


@register_check(
    "law", group="laws", dtypes="widest_of_each_kind", weights="moved", lacks=lacks_law(Law), variants=_law_names
)
def check_law(trial: Trial) -> None:
    """The two sides of each `Law` give the same outputs, and the same gradients where both have them.

    Each law is a case of its own, and each side gets its own copy of the module.

    Catches: a ReLU, in a layer that is declared to be odd.

    Message:

        law 'odd': output differs: worst at [1, 1], right 0, left -1.425 (allowed 2.9e-09; 20 of 20 elements)

    Fix: Correct the side that is wrong. If it holds in eval mode only, call `module.eval()` on both sides.
    """
    (law,) = (declared for declared in laws_of(Law, trial.entry.laws) if declared.name == trial.case.part)
    trial = widened(trial)
    trial = steady(trial) or trial  # The two sides may draw in different shapes, or a different number of times.
    with within(f"law {law.name!r}"):
        left = _Side(trial, "left", law.left)
        right = _Side(trial, "right", law.right)
        missing = left.observation.missing | right.observation.missing
        # Once a side has changed the weights, as a merge does, their gradients are those of another function.
        has_same_weights = not left.has_changed_weights and not right.has_changed_weights
        of_weights = {gradient_key("parameter", name) for name, _ in left.module.named_parameters()}

        def is_shared(key: Key) -> bool:
            return key[0] == OUTPUT or (key[1] not in missing and (has_same_weights or key not in of_weights))

        trial.compare(right.observation, left.observation.only(OUTPUT, GRADIENT).where(is_shared), ("right", "left"))
