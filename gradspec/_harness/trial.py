"""What a check gets: one sample of one entry, on one device, in one dtype and mode."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from gradspec._backends.devices import Device
from gradspec._backends.registry import CPU
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, call_tensors, named_tensors
from gradspec._core.differences import Sides
from gradspec._core.errors import CheckFailed, NotApplicable, UsageError, listed, must_work
from gradspec._core.rng import derive_seed
from gradspec._core.tensors import same_values
from gradspec._core.tolerances import Tolerance
from gradspec._harness import variation
from gradspec._harness.builder import Builder
from gradspec._harness.comparison import Comparison
from gradspec._harness.cpu_inputs import keep_on_cpu
from gradspec._harness.discrete_inputs import is_discrete, is_mask, with_other_discrete_values
from gradspec._harness.evidence import Evidence
from gradspec._harness.observation import Key, Observation, as_observation
from gradspec._harness.observer import Conditions, Context, Extras, Layout, Observer
from gradspec._harness.released_options import accepts_released_options
from gradspec._harness.weights import Weights
from gradspec._spec.declarations import CustomGradient
from gradspec._spec.entry import ModuleInfo
from gradspec._spec.samples import ErrorModuleInput, ModuleInput


@attrs.frozen(kw_only=True)
class CaseContext:
    """What the runner knows of a case beyond its sample."""

    tolerance: Tolerance | None = None
    #: All samples of the test, from the nth draw of random values. The case's own is at `position` of the 0th.
    draw: Callable[[int], Sequence[Any]] | None = None
    position: int = 0
    sample_name: str = "default"
    #: The sample as a run with another seed would make it.
    sample_at: Callable[[int], ModuleInput] | None = None
    #: The folder of `--against`.
    snapshots: str | None = None
    variant: str | None = None
    error: ErrorModuleInput | None = None
    forbid_fallback: bool = False


@attrs.define(eq=False)
class _Shared:
    """What the views of one trial have in common."""

    evidence: Evidence = attrs.Factory(Evidence)
    weights: Weights = attrs.Factory(Weights)
    signature: Callable[..., Any] | None = None
    #: A module on which other calls are tried.
    sampler: nn.Module | None = None


@attrs.define(eq=False)
class Trial:
    """One case, as a check sees it: `build` a module, `observe` it twice, and `compare`.

    Its attributes `entry`, `sample`, `device`, `dtype`, `training` and `seed` say which case it is.

    Examples:
        >>> @register_check("repeats")
        ... def check_repeats(trial: Trial):
        ...     trial.compare(trial.observe(trial.build()), trial.observe(trial.build()), ("second", "first"))
    """

    entry: ModuleInfo
    sample: ModuleInput
    device: Device
    dtype: torch.dtype
    training: bool
    seed: int
    context: CaseContext = CaseContext()
    conditions: Conditions = attrs.Factory(Conditions)
    _shared: _Shared = attrs.field(factory=_Shared, alias="shared")

    # The case

    @property
    def call(self) -> FunctionInput:
        """The sample's forward arguments. Copy them before you change them."""
        if self.sample.forward_input is None:
            raise NotApplicable("the sample has no forward input")
        return self.sample.forward_input

    def other_call(self, draw: int) -> FunctionInput:
        """The same call with other valid values. Each `draw` gives other ones, and 0 gives the sample's own.

        Masks, lengths and indices vary too. A note names those that cannot.
        """
        call = self.redrawn_call(draw)
        pairs = zip(call_tensors(call), call_tensors(self.call), strict=True)
        # A mask that is drawn again may still have the same number of true elements.
        stale = {id(new) for new, old in pairs if is_discrete(new) and (is_mask(new) or same_values(new, old))}
        if not draw or not stale:
            return call
        sampler = self._shared.sampler = self._shared.sampler or self.probing.build()
        # What an object holds, such as the order of a packed sequence, has rules of its own.
        named = {name: each for name, each in named_tensors(sampler.forward, call).items() if id(each) in stale}
        free = {name: each for name, each in named.items() if "." not in name}
        is_valid = functools.partial(self._accepts, sampler)
        call, kept = with_other_discrete_values(call, free, is_valid, derive_seed(self.seed, draw))
        if kept and draw == 1:
            self.note(f"no other valid values were found for {listed(map(repr, kept))}")
        return call

    def _accepts(self, module: nn.Module, call: FunctionInput) -> bool:
        try:
            seen = self.probing.observe(module, call, order=None)
        except CheckFailed:
            return False
        return not any(output.isnan().any() for output in seen.outputs.values())

    def redrawn_call(self, draw: int) -> FunctionInput:
        """The sample drawn again if it is random. Else its differentiable tensors are mixed from their own rows."""
        if draw and self.context.draw is not None:
            with contextlib.suppress(UsageError, IndexError):
                again = self.context.draw(draw)[self.context.position]
                if variation.has_other_values(again, self.sample):
                    return again.forward_input
        return variation.blended(self.call, draw)

    @property
    def builder(self) -> Builder:
        return Builder(self.entry.module_cls, self.sample, self.dtype, self.training, self.seed, self.weights.remarks)

    @property
    def place(self) -> torch.device:
        """The torch device that tensors go to."""
        return self.device.torch_device(self.conditions.replica)

    @property
    def custom_gradients(self) -> tuple[CustomGradient, ...]:
        return self.entry.custom_gradients + self.sample.custom_gradients

    def build(self, *, variant: int = 0, device: Device | None = None, **overrides: Any) -> nn.Module:
        """A new module on the device, ready to call.

        The same `variant` gives the same weights. `overrides` replace arguments of the constructor.
        """
        module = self.builder.build(variant, **overrides)
        self._shared.signature = self._shared.signature or module.forward
        if self.weights.needs_search(module) and self.sample.forward_input is not None:
            probed = self.probing.move(self.builder.build())
            self.weights.search(probed, lambda order: self.probing.observe(probed, order=order), self.seed)
        if self.weights.are_moved and self.weights.moves is not None and not variant:
            self.weights.moves.apply(module)
        return (self if device is None else self.on(device)).move(module)

    def move(self, module: nn.Module) -> nn.Module:
        """Moves a module from the CPU to the device, in place."""
        if self.device.name != "cpu":
            with must_work(f"moving the module to {self.device.name}"):
                module.to(self.place)
            if self.entry.cpu_inputs:
                keep_on_cpu(module, self.entry.cpu_inputs, self.call)
        return module

    # Views: the same case, observed under other conditions

    def _with(self, **conditions: Any) -> Trial:
        return attrs.evolve(self, conditions=attrs.evolve(self.conditions, **conditions))

    @property
    def probing(self) -> Trial:
        """The same case where trying things out is cheap: on the CPU in place of a lazy device."""
        plain = attrs.evolve(
            self, conditions=Conditions(replica=self.conditions.replica, contexts=self.conditions.contexts)
        )
        return plain.on_cpu if self.device.lazy else plain

    def with_call(self, call: FunctionInput) -> Trial:
        """The same case with other forward arguments."""
        return attrs.evolve(self, sample=attrs.evolve(self.sample, forward_input=call))

    def on(self, device: Device, replica: int = 0) -> Trial:
        """The same case on another device, or on another one of its type."""
        return attrs.evolve(self, device=device)._with(replica=replica)

    @property
    def on_cpu(self) -> Trial:
        """The same case on the CPU."""
        return self.on(CPU)

    def with_layout(self, *, inputs: Layout | None = None, cotangents: Layout | None = None) -> Trial:
        """The same case, with a function applied to each input or cotangent that gives it other strides."""
        return self._with(
            input_layout=inputs or self.conditions.input_layout,
            cotangent_layout=cotangents or self.conditions.cotangent_layout,
        )

    def with_cotangents(self, cotangents: Mapping[Key, Tensor]) -> Trial:
        """The same case, with these in place of the random cotangents of the outputs with their keys."""
        return self._with(cotangents=cotangents)

    def under(self, context: Context) -> Trial:
        """The same case, with forward and backward inside `context()`."""
        return self._with(contexts=(*self.conditions.contexts, context))

    def recording_draws(self) -> Trial:
        """The same case, with observations that keep their random draws for `replaying`."""
        return self._with(records_draws=True)

    def replaying(self, observation: Observation) -> Trial:
        """The same case with the draws of that observation. One seed gives others in another dtype or on a device."""
        return self._with(replayed=observation)

    def with_extras(self, extras: Extras) -> Trial:
        """The same case, observing also the tensors of `extras(gradients)`, which gets the parameters' by name."""
        return self._with(extras=extras)

    # Observing and judging

    @accepts_released_options
    def observe(
        self,
        module: nn.Module,
        call: FunctionInput | None = None,
        *,
        run: Callable[..., Any] | None = None,
        order: int | None = 1,
        keep_state: bool = False,
        seed: int | None = None,
    ) -> Observation:
        """Runs forward and backward, and records outputs, gradients under a random cotangent, and buffers.

        Args:
            module: Holds the parameters and buffers to observe.
            call: The arguments, by default the sample's. The module gets copies.
            run: What to call in the module's place.
            order: The highest derivative. 0 turns gradients off; None leaves them on, and runs forward alone.
            keep_state: Whether the module keeps what the call does to it. By default it is put back.
            seed: For the random draws and the cotangents. By default every observation gets the same.
        """
        observer = Observer(
            module=module,
            run=run,
            signature=self._shared.signature or module.forward,
            device=self.device,
            seed=self.seed if seed is None else seed,
            order=order,
            conditions=self.conditions,
        )
        seen = observer.observe(call or self.call, keep_state)
        self.note_hidden_tensors(seen.arguments, seen.result)
        return seen

    def note_hidden_tensors(self, call: FunctionInput, result: Any) -> None:
        for side, given in (("an input", (*call.args, *call.kwargs.values())), ("the output", (result,))):
            for value in given:
                for leaf in trees.leaves(value):
                    if trees.hides_tensor(leaf.value):
                        self.note(f"not checked: the tensors inside a {type(leaf.value).__name__} in {side}")

    def compare(
        self,
        actual: Any,
        expected: Any,
        sides: Sides = ("actual", "expected"),
        *,
        precision: torch.dtype | None = None,
        exact_dtype: bool = True,
    ) -> None:
        """Fails the case unless `actual` has every part of `expected`, up to rounding.

        Args:
            actual: An observation, or tensors in any container.
            expected: The same. If it is an observation, its rounding is measured before a difference is blamed.
            sides: What the message calls the two.
            precision: The dtype whose rounding is allowed, by default the case's.
            exact_dtype: Whether the two must have the same dtypes.
        """
        comparison = Comparison(
            as_observation(actual),
            as_observation(expected),
            sides,
            precision or self.device.matmul_precision(self.dtype),
            self.context.tolerance,
            exact_dtype,
        )
        comparison.judge(self.evidence)

    def proved(self, allowance_used: float | None = None) -> None:
        """Records that the check compared something by its own means. Without that or `compare`, it cannot pass."""
        self.evidence.record(True, allowance_used)

    def note(self, text: str) -> None:
        """Adds a line to the result's message."""
        self.evidence.note(text)

    @property
    def evidence(self) -> Evidence:
        return self._shared.evidence

    @property
    def weights(self) -> Weights:
        return self._shared.weights

    @property
    def notes(self) -> list[str]:
        return self.evidence.notes
