"""`replicas` and `spmd`: one module on several devices."""

from __future__ import annotations

from typing import Any

import attrs
import torch
from torch import Tensor

from gradspec._backends import xla
from gradspec._backends.registry import CPU
from gradspec._checks.registry import built_in, one_dtype
from gradspec._core.calls import FunctionInput
from gradspec._core.errors import NotApplicable, must_work, within
from gradspec._harness.batches import DRAWS, batch_axis, pooled
from gradspec._harness.builder import move
from gradspec._harness.cloning import clone_module
from gradspec._harness.observation import GRADIENT, Key, Observation, Part
from gradspec._harness.trial import Trial
from gradspec._numerics.program import Variable

_MOST_REPLICAS = 3


def _summed(observations: list[Observation], keys: list[Key]) -> Observation:
    parts = {
        key: Part(f"the summed {observations[0].parts[key].label}", sum(each.parts[key].value for each in observations))
        for key in keys
    }

    def shaken(amount: float, run: int) -> Observation:
        return _summed([each.shaken(amount, run) if each.shaken else each for each in observations], keys)

    return attrs.evolve(observations[0], parts=parts, shaken=shaken)


@built_in(where="accelerators", dtypes=one_dtype)
def check_replicas(trial: Trial) -> None:
    module, device = trial.build(device=CPU), trial.device
    if device.count() < 2:
        raise NotApplicable(f"there is only one {device.name} device")
    on_cpu, on_devices = [], list[dict[str, Tensor]]()

    def keep(gradients: dict[str, Tensor]) -> dict[str, Tensor]:
        on_devices.append(gradients)
        return {}

    for replica in range(min(device.count(), _MOST_REPLICAS)):
        call = trial.other_call(replica)
        on_cpu.append(expected := trial.observe(module, call, device=CPU, replayable=True))
        with within(f"on replica {replica}"):
            moved = move(clone_module(module), device, replica)
            actual = trial.observe(moved, call, keep_state=True, replica=replica, draws_of=expected, afterwards=keep)
            trial.compare(actual, expected, (str(device.torch_device(replica)), "cpu"))
    names: dict[str, Key] = {name: (GRADIENT, str(Variable("parameter", name))) for name in on_devices[0]}
    names = {
        name: key for name, key in names.items() if key in expected.parts and all(name in each for each in on_devices)
    }
    if not names:
        return
    with must_work("summing gradients across devices"):
        # Through the host: all_reduce hangs on the CPU runtime.
        hosted = [device.fetch([each[name].to_dense() for name in names]) for each in on_devices]
        totals = device.fetch(
            [
                torch.stack([each.to(device.torch_device()) for each in column]).sum(0)
                for column in zip(*hosted, strict=True)
            ]
        )
    expected = _summed(on_cpu, list(names.values()))
    parts = {key: Part(expected.parts[key].label, total) for key, total in zip(names.values(), totals, strict=True)}
    trial.compare(attrs.evolve(expected, parts=parts), expected, (device.name, "cpu"))


@built_in(where="xla", dtypes=one_dtype, needs_batch=True)
def check_spmd(trial: Trial) -> None:
    module = trial.build(device=CPU)
    axis, _ = batch_axis(trial, module)
    if xla.shard_count() < 2:
        raise NotApplicable("there is only one XLA device")
    call = axis.select(pooled(trial, axis), [row % (DRAWS * axis.size) for row in range(2 * xla.shard_count())])
    expected = trial.observe(module, call, device=CPU, replayable=True)
    moved = move(clone_module(module), trial.device)

    def sharded(*args: Any, **kwargs: Any) -> Any:
        split = axis.on(FunctionInput(*args, **kwargs), xla.shard)
        return moved(*split.args, **split.kwargs)

    with within(f"with the batch split over {xla.shard_count()} devices"):
        trial.compare(
            trial.observe(moved, call, keep_state=True, run=sharded, draws_of=expected), expected, ("xla", "cpu")
        )
