"""Layers that join the rows of a batch by design."""

from __future__ import annotations

from torch import nn

from gradspec._core.dtypes import is_inexact
from gradspec._core.errors import listed
from gradspec._core.tensors import same_values
from gradspec._harness.observation import BUFFER
from gradspec._harness.trial import Trial


def freeze_batch_statistics(trial: Trial, module: nn.Module) -> bool:
    """Puts the layers that track statistics into eval mode. Returns whether no other layer normalises by the batch."""
    if any(each.training for each in module.modules()) and next(module.buffers(), None) is not None:
        before = dict(module.named_buffers(remove_duplicate=False))
        after = trial.observe(module, order=None).of_kind(BUFFER)
        changed = [
            name
            for (_, name), part in after.items()
            if name in before and not same_values(part.value, before[name].cpu())
        ]
        owners = {name.rpartition(".")[0] for name in changed if is_inexact(before[name].dtype)}
        frozen = [name for name in sorted(owners) if not _is_per_instance(module.get_submodule(name))]
        for name in frozen:
            module.get_submodule(name).training = False
        if frozen:
            trial.note(
                f"put into eval mode, since they track statistics: {listed(name or 'the module' for name in frozen)}"
            )
    return not any(_is_batch_norm(each) and each.running_mean is None for each in module.modules())


def _is_batch_norm(layer: nn.Module) -> bool:
    return isinstance(layer, (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm))


def _is_per_instance(layer: nn.Module) -> bool:
    return isinstance(layer, (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d))
