"""What a check gets: one sample of one entry, on one device, in one dtype and mode."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from torch import nn

from gradspec._backends.autograd import changing_saturated_outputs
from gradspec._backends.devices import Device
from gradspec._backends.draws import Record, Replay
from gradspec._core.calls import FunctionInput, map_call
from gradspec._core.compare import Sides, Tolerance
from gradspec._core.errors import NotApplicable, UsageError
from gradspec._core.rng import derive_seed
from gradspec._harness import variation
from gradspec._harness.builder import Builder, move
from gradspec._harness.comparison import compare
from gradspec._harness.observation import Manner, Observation, observe
from gradspec._harness.snapshot import Snapshot, preserving
from gradspec._spec.declarations import CustomGradient
from gradspec._spec.entry import ModuleInfo
from gradspec._spec.samples import ErrorModuleInput, ModuleInput


@attrs.frozen
class Surroundings:
    """What the runner knows of a case beyond its sample."""

    tolerance: Tolerance | None = None
    #: All samples of the test, from the nth draw of random values. The case's own is at `position` of the 0th.
    draw: Callable[[int], Sequence[Any]] | None = None
    position: int = 0
    error: ErrorModuleInput | None = None
    forbid_fallback: bool = False


@attrs.define(eq=False)
class Trial:
    """One case, as a check sees it: `build` a module, `observe` it twice, and `compare`."""

    entry: ModuleInfo
    sample: ModuleInput
    device: Device
    dtype: torch.dtype
    training: bool
    seed: int
    surroundings: Surroundings = Surroundings()
    notes: list[str] = attrs.field(factory=list, init=False)
    # Wrappers and compiled modules hide the names of the inputs.
    _signature: Callable[..., Any] | None = attrs.field(default=None, init=False)

    @property
    def builder(self) -> Builder:
        return Builder(self.entry.module_cls, self.sample, self.dtype, self.training, self.seed)

    @property
    def call(self) -> FunctionInput:
        """The sample's forward arguments. Copy them before you change them."""
        if self.sample.forward_input is None:
            raise NotApplicable("the sample has no forward input")
        return self.sample.forward_input

    def build(self, *, variant: int = 0, device: Device | None = None, **overrides: Any) -> nn.Module:
        """A new module, ready to call. The same `variant` gives the same weights."""
        module = self.builder.build(variant, **overrides)
        self._signature = self._signature or module.forward
        return move(module, device or self.device)

    def other_call(self, draw: int) -> FunctionInput:
        """The same call with other valid values: drawn anew if the sample is random, else mixed from its own."""
        if draw and self.surroundings.draw is not None:
            with contextlib.suppress(UsageError, IndexError):
                again = self.surroundings.draw(draw)[self.surroundings.position]
                fits = again.forward_input is not None and variation.same_form(again.forward_input, self.call)
                fits = fits and variation.same_form(again.constructor_input, self.sample.constructor_input)
                if fits and not variation.same_tensors(again.forward_input, self.call):
                    return again.forward_input
        return variation.blended(self.call, draw)

    def observe(
        self,
        module: nn.Module,
        call: FunctionInput | None = None,
        *,
        keep_state: bool = False,
        device: Device | None = None,
        seed: int | None = None,
        replayable: bool = False,
        draws_of: Observation | None = None,
        **manner: Any,
    ) -> Observation:
        """Outputs, gradients under a random cotangent, and buffers afterwards. `order=0` turns gradients off.

        Every observation gets the same seeds, and leaves the module as it was unless `keep_state`. Across
        dtypes, layouts or devices one seed gives other draws: make one side `replayable`, and pass it to
        the other as `draws_of`.
        """
        call, device, how = call or self.call, device or self.device, Manner(**manner)
        seed = self.seed if seed is None else seed
        signature = self._signature or module.forward

        def run(call: FunctionInput) -> Observation:
            with Replay(draws_of.draws) if draws_of and draws_of.draws else contextlib.nullcontext():
                return observe(module, call, signature, device, seed, how)

        def shaken(amount: float, number: int) -> Observation:
            source = np.random.default_rng(derive_seed(self.seed, "shake", amount, number))
            with preserving(module), changing_saturated_outputs(lambda tensor: variation.shake(tensor, amount, source)):
                start.restore()
                for parameter in module.parameters():
                    parameter.data.copy_(variation.shake(parameter, amount, source).detach())
                return run(map_call(lambda tensor: variation.shake_input(tensor, amount, source), call))

        if draws_of and draws_of.drew:
            how = attrs.evolve(how, plain_attention=True)
        if keep_state and (device.lazy or how.run is not None):
            return run(call)
        start = Snapshot(module)
        try:
            with Record() if replayable else contextlib.nullcontext() as recorded:
                seen = run(call)
            if recorded and seen.drew and device.name != "cpu":  # A fused attention kernel draws out of sight.
                start.restore()
                how = attrs.evolve(how, plain_attention=True)
                with Record() as recorded:
                    seen = run(call)
            return attrs.evolve(seen, shaken=shaken, draws=recorded.tape if recorded else [])
        finally:
            if not keep_state:
                start.restore()

    def compare(
        self,
        actual: Observation,
        expected: Observation,
        sides: Sides = ("actual", "expected"),
        *,
        precision: torch.dtype | None = None,
        exact_dtype: bool = True,
    ) -> None:
        """Fails the case unless the two agree up to rounding. `sides` names them in the message."""
        precision = precision or self.device.matmul_precision(self.dtype)
        for note in compare(actual, expected, sides, precision, self.surroundings.tolerance, exact_dtype):
            self.note(note)

    def note(self, text: str) -> None:
        """Adds a line to the result's message."""
        if text not in self.notes:
            self.notes.append(text)


def declarations(trial: Trial) -> tuple[CustomGradient, ...]:
    return trial.entry.custom_gradients + trial.sample.custom_gradients
