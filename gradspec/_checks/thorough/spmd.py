"""`spmd`: a batch sharded over XLA's devices."""

from __future__ import annotations

from gradspec._backends import xla
from gradspec._checks.registry import register_check
from gradspec._checks.shared.axes import batch_axis
from gradspec._checks.shared.facts import lacks_batch_dim
from gradspec._core.calls import invoke
from gradspec._core.errors import NotApplicable, within
from gradspec._engine import Trial
from gradspec._engine.observation import replaying
from gradspec._engine.variants.axes import DRAWS, pooled
from gradspec._engine.variants.variant import RECORDING, Variant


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
    axis, _ = batch_axis(trial)
    if xla.shard_count() < 2:
        raise NotApplicable("there is only one XLA device")
    call = axis.select(pooled(trial.case, axis), [row % (DRAWS * axis.size) for row in range(2 * xla.shard_count())])
    expected = trial.on_cpu.step(RECORDING, Variant(call=call))
    sharded = Variant(call=call, run=lambda module, call: invoke(module, axis.on(call, xla.shard)))
    with within(f"with the batch split over {xla.shard_count()} devices"):
        actual = trial.varied(replaying(expected), sharded).observe(trial.build(), keep_state=True)
        trial.compare(actual, expected, ("xla", "cpu"))
