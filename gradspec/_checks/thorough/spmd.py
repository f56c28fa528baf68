"""`spmd`: a batch sharded over XLA's devices."""

from __future__ import annotations

from typing import Any

from gradspec._backends import xla
from gradspec._checks.registry import register_check
from gradspec._checks.shared.facts import lacks_batch_dim
from gradspec._core.calls import FunctionInput, invoke
from gradspec._core.errors import NotApplicable, within
from gradspec._harness.axes import DRAWS, batch_axis, pooled
from gradspec._harness.trial import Trial
from gradspec._modules.cloning import clone_module


@register_check(
    "spmd", group="thorough", devices="xla", dtypes="one", weights="moved", lacks=lacks_batch_dim, slow=True
)
def check_spmd(trial: Trial) -> None:
    """On XLA, a batch that is sharded over the devices gives the CPU's results.

    It needs `batch_dim`.

    Catches: torch_xla's gradient of ELU, or a reduction that sees one shard only.

    Message:

        with the batch split over 4 devices: gradient of input 'input' differs: worst at [2, 0], xla 0.5283, cpu -0.3201

    Fix: If `device_parity` fails too, start there.
    """
    module = trial.on_cpu.build()
    axis, _ = batch_axis(trial, module)
    if xla.shard_count() < 2:
        raise NotApplicable("there is only one XLA device")
    call = axis.select(pooled(trial, axis), [row % (DRAWS * axis.size) for row in range(2 * xla.shard_count())])
    expected = trial.on_cpu.recording_draws().observe(module, call)
    moved = trial.move(clone_module(module))

    def sharded(*args: Any, **kwargs: Any) -> Any:
        return invoke(moved, axis.on(FunctionInput(*args, **kwargs), xla.shard))

    with within(f"with the batch split over {xla.shard_count()} devices"):
        actual = trial.replaying(expected).observe(moved, call, run=sharded, keep_state=True)
        trial.compare(actual, expected, ("xla", "cpu"))
