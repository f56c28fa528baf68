"""`replicas`: one module on several devices."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from gradspec._checks.registry import register_check
from gradspec._core.errors import NotApplicable, must_work, within
from gradspec._engine import Trial
from gradspec._engine.observation import GRADIENT, Observation, Part, derived, gradient_key, replaying, summed
from gradspec._engine.variants.variant import RECORDING, Variant

_MOST_REPLICAS = 3


def _require_summed_gradients(trial: Trial, on_cpu: list[Observation], on_devices: list[dict[str, Tensor]]) -> None:
    """Compare the sum of the replicas' parameter gradients with the sum of the CPU's."""
    names = [name for name in on_devices[0] if all(name in gradients for gradients in on_devices)]
    keys = {name: gradient_key("parameter", name) for name in names}
    if not keys:
        return
    with must_work("summing gradients across devices"):
        # Through the host: all_reduce hangs on the CPU runtime.
        hosted = [trial.device.fetch([gradients[name].to_dense() for name in keys]) for gradients in on_devices]
        columns = [[gradient.to(trial.case.place) for gradient in column] for column in zip(*hosted, strict=True)]
        totals = trial.device.fetch([torch.stack(column).sum(0) for column in columns])
    actual = Observation({key: Part(key[1], total) for key, total in zip(keys.values(), totals, strict=True)})
    expected = derived(summed, *(seen.only(GRADIENT) for seen in on_cpu)).where(actual.parts.__contains__)
    with within("summed over the replicas"):
        trial.compare(actual, expected, (trial.device.name, "cpu"))


@register_check("replicas", group="device", devices="accelerators", dtypes="one", weights="moved", slow=True)
def check_replicas(trial: Trial) -> None:
    """On up to three devices, each with its own batch, the results and the summed gradient equal the CPU's.

    The sum goes through the host, since `all_reduce` hangs on XLA's CPU runtime.

    Catches: torch_xla's gradient of ELU, or a tensor that stays on the first device.

    Message:

        on replica 0: gradient of input 'input' differs: worst at [2, 0], xla:0 0.4714, cpu -0.2856

    Fix: Make new tensors on the device of the input. If `device_parity` fails too, start there.
    """
    if trial.device.count() < 2:
        raise NotApplicable(f"there is only one {trial.device.name} device")
    on_cpu: list[Observation] = []
    on_devices: list[dict[str, Tensor]] = []

    def keep(_module: nn.Module, gradients: dict[str, Tensor]) -> dict[str, Tensor]:
        on_devices.append(gradients)
        return {}

    for number in range(min(trial.device.count(), _MOST_REPLICAS)):
        call = trial.other_call(number)
        on_cpu.append(expected := trial.on_cpu.step(RECORDING, Variant(call=call)))
        replica = trial.on(trial.device, number).varied(replaying(expected), Variant(extras=keep))
        with within(f"on replica {number}"):
            actual = replica.observe(replica.build(), call, keep_state=True)
            trial.compare(actual, expected, (str(replica.case.place), "cpu"))
    _require_summed_gradients(trial, on_cpu, on_devices)
