"""`padding`: neither the values at padded positions nor their number matters."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor, nn

from gradspec._checks.laws.helpers.padded import Padded, spread_over
from gradspec._checks.laws.helpers.sequences import as_result
from gradspec._checks.laws.helpers.views import require_same, steady, widened
from gradspec._checks.registry import register_check
from gradspec._checks.shared.batch_statistics import always_joins_rows, frozen_statistics
from gradspec._checks.shared.facts import lacks_law
from gradspec._core.calls import FunctionInput, invoke
from gradspec._core.errors import NothingCompared, within
from gradspec._engine import Trial
from gradspec._engine.observation import Key
from gradspec._engine.variants.variant import Run
from gradspec._spec.laws import Padding, laws_of

_MOST_ROWS = 8
_MOST_ROWS_IF_LAZY = 1


class _Padding(Padded):
    """Checks one `Padding` law."""

    def require_values_do_not_matter(self) -> None:
        """Fails if other values at padded positions change a real output."""

        def is_real(position: int, tensor: Tensor) -> Tensor:
            return spread_over(
                self.real, tensor, self.rows.places.get(position, (None,))[0], self.sequences.axis.places[position][0]
            )

        def changed(module: nn.Module, call: FunctionInput) -> Any:
            return usual(module, self.sequences.with_other_values(call, is_real))

        def usual(module: nn.Module, call: FunctionInput) -> Any:
            return as_result(self.sequences.outputs(self.without_free_outputs(invoke(module, call), call)))

        if self.sequences.replacements:
            with within("with other values at padded positions"):
                require_same(self.trial, changed, usual)

    def _row(self, row: int, keys: list[Key], is_alone: bool, is_padded: bool) -> Run:
        """Returns a function that computes these outputs of one row, at its real positions."""
        positions = self.real[row].nonzero().flatten()

        def real_part(tensor: Tensor, axis: int) -> Tensor:
            return tensor.index_select(axis, positions.to(tensor.device))

        def run(module: nn.Module, call: FunctionInput) -> Any:
            call = self.rows.sliced(call, row, row + 1) if is_alone else call
            outputs = self.sequences.outputs(
                invoke(module, call if is_padded else self.sequences.axis.on(call, real_part))
            )
            for key in keys:
                if not is_alone:
                    outputs[key] = outputs[key].narrow(self.output_rows[key][0], row, 1)
                if is_padded:
                    outputs[key] = functools.reduce(real_part, self.sequences.output_axes[key], outputs[key])
            return as_result({key: outputs[key] for key in keys})

        return run

    def require_number_does_not_matter(self) -> None:
        """Fails if a row gives other outputs without its padding."""
        if not self.sequences.can_resize or (trial := steady(self.trial)) is None:
            return
        has_separate_rows = not always_joins_rows(trial.probing.module)
        trial = trial.varied(frozen_statistics(trial.probing))
        every_output = list(self.sequences.shapes)
        by_row = [key for key in every_output if key in self.output_rows and has_separate_rows]
        rows = sorted((row for row, real in enumerate(self.real) if real.any()), key=lambda row: self.real[row].sum())
        most = _MOST_ROWS_IF_LAZY if trial.device.lazy else _MOST_ROWS
        if rows[most:]:
            reason = f"of the {len(rows)} rows, the {most} with the most padding were tried without it"
            trial.waive("some_rows", reason)
        for row in rows[:most]:
            for setting, keys, is_alone in (("in the batch", by_row, False), ("alone and padded", every_output, True)):
                if keys:
                    padded = self._row(row, keys, is_alone, is_padded=True)
                    unpadded = self._row(row, keys, is_alone=True, is_padded=False)
                    with within(f"for row {row} alone and without its padding"):
                        require_same(trial, unpadded, padded, setting)


@register_check("padding", group="laws", dtypes="widest_of_each_kind", weights="moved", lacks=lacks_law(Padding))
def check_padding(trial: Trial) -> None:
    """Neither the values at padded positions nor their number changes real outputs, or the gradients from those.

    It needs a `Padding` law, and a sample with some padding. Outputs at padded positions are free.

    Catches: a mean that counts the padding.

    Message:

        for row 1 alone and without its padding: output differs: worst at [0, 0], then 0.5534, in the batch 0.2767

    Fix: Divide by the number of real positions, and mask before anything that mixes positions.
    """
    trial = widened(trial)
    for law in laws_of(Padding, trial.entry.laws):
        padding = _Padding(trial, law)
        if padding.real.all():
            raise NothingCompared(f"{padding.name!r} marks no position as padding, so the sample shows nothing")
        padding.require_values_do_not_matter()
        padding.require_number_does_not_matter()
