"""Layers that join the rows of a batch by design."""

from __future__ import annotations

from torch import nn

from gradspec._checks.shared.inputs import written_buffers
from gradspec._core.dtypes import is_inexact
from gradspec._core.errors import listed
from gradspec._engine import Trial
from gradspec._engine.variants.variant import FORWARD_ONLY, PLAIN, Variant, changing

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)


def frozen_statistics(trial: Trial) -> Variant:
    """Returns a variant that puts the layers that track statistics into eval mode."""
    module = trial.module
    if not any(layer.training for layer in module.modules()) or next(module.buffers(), None) is None:
        return PLAIN
    written = written_buffers(module, trial.step(FORWARD_ONLY))
    owners = {name.rpartition(".")[0] for name in written if is_inexact(module.get_buffer(name).dtype)}
    frozen = [name for name in sorted(owners) if not isinstance(module.get_submodule(name), _INSTANCE_NORMS)]
    if not frozen:
        return PLAIN
    layers = listed(name or "the module" for name in frozen)
    trial.waive("layers_in_eval_mode", f"put into eval mode, since they track statistics: {layers}", tensors=written)

    def freeze(module: nn.Module) -> None:
        for name in frozen:
            module.get_submodule(name).training = False

    return changing(freeze)


def always_joins_rows(module: nn.Module) -> bool:
    """Whether the module has a batch norm that uses the batch's statistics in eval mode too."""
    return any(isinstance(layer, _BATCH_NORMS) and layer.running_mean is None for layer in module.modules())
