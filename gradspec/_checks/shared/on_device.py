"""Runs on a device what has run on the CPU."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor, nn

from gradspec._core.errors import CheckFailed, Inconclusive, within
from gradspec._engine import Trial, require_same_form
from gradspec._engine.observation import Observation
from gradspec._engine.variants.variant import Variant


def with_draws_of(on_cpu: Observation, trial: Trial) -> Observation:
    """Take a step on the device with the CPU's random numbers, and require the CPU's structure, shapes and dtypes."""
    sides = (trial.device.name, "cpu")

    def observe(trial: Trial) -> Observation:
        module = trial.build()
        with within(trial.variant.label):
            return trial.observe(module, keep_state=True)

    try:
        actual = observe(trial.replaying(on_cpu))
        require_same_form(actual, on_cpu, sides)
    except (Inconclusive, CheckFailed):
        if not on_cpu.draws:
            raise
        # Replaying can itself upset a device, so the module must fail without it too.
        require_same_form(observe(trial), on_cpu, sides)
        raise Inconclusive(
            f"shapes and dtypes agree, but the CPU's random draws cannot be replayed on {sides[0]}, so values cannot "
            "be compared; test eval mode too, or pass the noise in as an input"
        ) from None
    return actual


def optimizer_step(module: nn.Module, gradients: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return copies of the parameters after a step of SGD.

    Adam would not do: its first step is the gradient's sign, which rounding flips.
    """
    stepped = {name: weight.detach().clone() for name, weight in module.named_parameters() if name in gradients}
    for name, parameter in stepped.items():
        parameter.grad = gradients[name].to_dense()
    if stepped:
        torch.optim.SGD(stepped.values(), lr=0.125, momentum=0.5, weight_decay=0.125).step()
    return {f"parameter '{name}' after an optimizer step": weight for name, weight in stepped.items()}


STEPPING = Variant(extras=optimizer_step)
_SALT_SIZES = itertools.count(2)


class Salt:
    """Adds a zero of a shape that no earlier graph had, so that the cache of compiled graphs hides no compilation."""

    def __init__(self, place: torch.device) -> None:
        self.place = place
        self.size = next(_SALT_SIZES)

    def added(self, tensor: Tensor) -> Tensor:
        if tensor.dtype == torch.bool:
            return tensor
        return tensor + torch.zeros(self.size, dtype=tensor.dtype).to(self.place).sum().to(tensor.dtype)
