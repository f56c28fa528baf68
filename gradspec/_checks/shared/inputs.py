"""What a call of the module touches: its inputs, its sibling samples and the random generators."""

from __future__ import annotations

from torch import nn

from gradspec._core.calls import FunctionInput, named_tensors
from gradspec._core.rng import fingerprint, seed_globals
from gradspec._core.tensors import same_values
from gradspec._harness import variation
from gradspec._harness.observation import Observation
from gradspec._harness.trial import Trial


def is_inplace(trial: Trial, module: nn.Module) -> bool:
    return trial.entry.inplace or any(getattr(each, "inplace", False) is True for each in module.modules())


def changed_inputs(trial: Trial, module: nn.Module, seen: Observation) -> list[str]:
    """Tensors held by an object, such as a cache, are that object's own state."""
    before = named_tensors(module.forward, trial.call)
    after = named_tensors(module.forward, seen.arguments)
    names = [name for name in before if name in after and "." not in name.removesuffix(".data")]
    fetched = trial.device.fetch([after[name] for name in names])
    return [name for name, value in zip(names, fetched, strict=True) if not same_values(value, before[name].detach())]


def sibling_calls(trial: Trial) -> list[FunctionInput]:
    """The calls of the entry's samples that construct the same kind of module."""
    samples = trial.context.draw(0) if trial.context.draw else ()
    return [
        sample.forward_input
        for sample in samples
        if sample.forward_input and variation.same_form(sample.constructor_input, trial.sample.constructor_input)
    ]


def draws_numbers(trial: Trial, module: nn.Module) -> bool:
    """From torch's generator, or from Python's or NumPy's."""
    seed_globals(trial.seed)
    untouched = fingerprint()
    return trial.observe(module, order=None).drew or fingerprint() != untouched
