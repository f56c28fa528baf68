"""What a call of the module touches: its inputs, its buffers and the random generators."""

from __future__ import annotations

from torch import nn

from gradspec._core.rng import fingerprint, seed_globals
from gradspec._core.tensors import same_values
from gradspec._engine import Trial
from gradspec._engine.observation import BUFFER, Observation
from gradspec._engine.variants.variant import FORWARD_ONLY


def is_inplace(trial: Trial) -> bool:
    layers = trial.probing.module.modules()
    return trial.entry.inplace or any(getattr(each, "inplace", False) is True for each in layers)


def changed_inputs(trial: Trial, seen: Observation) -> list[str]:
    """Tensors held by an object, such as a cache, are that object's own state."""
    before = trial.inputs()
    after = trial.inputs(seen.arguments)
    names = [name for name in before if name in after and "." not in name.removesuffix(".data")]
    fetched = trial.device.fetch([after[name] for name in names])
    return [name for name, value in zip(names, fetched, strict=True) if not same_values(value, before[name].detach())]


def written_buffers(module: nn.Module, seen: Observation) -> list[str]:
    before = dict(module.named_buffers(remove_duplicate=False))
    after = {key[1]: part.value for key, part in seen.of_kind(BUFFER).items() if key[1] in before}
    return [name for name, value in after.items() if not same_values(value, before[name])]


def draws_numbers(trial: Trial) -> bool:
    """From torch's generator, or from Python's or NumPy's."""
    drew = trial.step(FORWARD_ONLY).drew
    afterwards = fingerprint()
    seed_globals(trial.seed)
    return drew or fingerprint() != afterwards
