"""Trial, the object that every check receives.

It holds a case (a sample, device, dtype and mode), a variant (changes to how the case runs), and the evidence (the
comparisons, waivers and warnings so far). A step is one forward and backward pass.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import attrs
import torch
from torch import Tensor, nn

from gradspec._backends.devices import Device
from gradspec._backends.registry import CPU
from gradspec._core.calls import FunctionInput, invoke, named_tensors
from gradspec._core.dtypes import at_precision
from gradspec._core.errors import CheckFailed, NotApplicable, listed, within
from gradspec._core.rng import derive_seed
from gradspec._core.waivers import Waiver
from gradspec._engine.case import Case
from gradspec._engine.compare.compare import Allowance, compare
from gradspec._engine.compare.form import Sides
from gradspec._engine.compare.rounding import Rounding
from gradspec._engine.evidence import Evidence
from gradspec._engine.observation import Observation, as_observation, has_nan, replaying
from gradspec._engine.subject.construction import Constructor
from gradspec._engine.subject.subject import Subject, move
from gradspec._engine.subject.weights import Weights
from gradspec._engine.variants import discrete, values
from gradspec._engine.variants.variant import (
    FORWARD_ONLY,
    PLAIN,
    PROBING,
    RECORDING,
    Context,
    Layout,
    Variant,
    combined,
    under,
)
from gradspec._modules.casting import cast_call
from gradspec._spec.entry import ModuleInfo
from gradspec._spec.samples import ModuleInput

Fact = TypeVar("Fact")


@attrs.frozen(eq=False, slots=False)
class Trial:
    """One case, as a check sees it: `build` a module, `observe` it twice, and `compare`.

    Its attributes `entry`, `sample`, `device`, `dtype`, `training` and `seed` say which case it is.

    Examples:
        >>> @register_check("repeats")
        ... def check_repeats(trial: Trial):
        ...     trial.compare(trial.observe(trial.build()), trial.observe(trial.build()), ("second", "first"))
    """

    case: Case
    variant: Variant
    subject: Subject
    evidence: Evidence

    @classmethod
    def of(cls, case: Case, variant: Variant = PLAIN, evidence: Evidence | None = None) -> Trial:
        """Returns a new trial of the case."""
        return cls(case, variant, Subject(case, variant, Weights(case)), evidence or Evidence())

    # The case

    @property
    def entry(self) -> ModuleInfo:
        """The entry under test."""
        return self.case.entry

    @property
    def sample(self) -> ModuleInput:
        """The arguments of the constructor and of forward."""
        return self.case.sample

    @property
    def device(self) -> Device:
        """Where the module runs."""
        return self.case.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the module and its floating inputs."""
        return at_precision(self.case.dtype, self.variant.dtype or self.case.dtype)

    @property
    def training(self) -> bool:
        """Whether the module is built in train mode."""
        return self.case.training

    @property
    def seed(self) -> int:
        """The seed for whatever the check draws."""
        return self.case.seed

    @functools.cached_property
    def call(self) -> FunctionInput:
        """The sample's forward arguments. Copy them before you change them."""
        return self.case.call if self.variant.dtype is None else cast_call(self.case.call, self.variant.dtype)

    @property
    def constructor(self) -> Constructor:
        """The sample's constructor, for checks of construction itself. Others use `build`."""
        return self.subject.constructor

    @property
    def weights(self) -> Weights:
        """What is known about the case's weights: which are degenerate, and how they were perturbed."""
        return self.subject.weights

    @property
    def is_large(self) -> bool:
        """Whether forward and backward take longer than gradspec's own work around them."""
        return self.subject.is_large

    def once_per_sample(self, name: str, find: Callable[[Trial], Fact]) -> Fact:
        """Returns `find(trial)`, computed once for all checks of this sample, device, dtype and mode.

        `find` gets a new trial with the sample's seed, so the answer does not depend on which check asks first. The
        answer stays in memory with the sample, so keep it small.
        """
        case = self.weights.case
        return self.weights.facts.get(name, lambda: find(Trial.of(attrs.evolve(case, seed=case.weights_seed))))

    def inputs(self, call: FunctionInput | None = None) -> dict[str, Tensor]:
        """Returns the tensors of a call by name. By default the call is the sample's."""
        return named_tensors(self.subject.signature or self.probing.module.forward, call or self.call)

    def other_call(self, draw: int) -> FunctionInput:
        """Returns the call with other valid values. Each `draw` gives other ones, and 0 gives the sample's own.

        Masks, lengths and indices vary too. A waiver names those that cannot.
        """
        call = values.redrawn(self.case, draw)
        stale = discrete.stale_tensors(call, self.case.call) if draw else set()
        if not stale:
            return call
        # Tensors inside objects have dotted names. New values could break their invariants, such as a sequence's order.
        free = {name: tensor for name, tensor in self.inputs(call).items() if id(tensor) in stale and "." not in name}
        call, kept = discrete.with_other_values(call, free, self._accepts, derive_seed(self.seed, draw))
        if kept and draw == 1:
            reason = f"no other valid values were found for {listed(map(repr, kept))}"
            self.waive("input_not_varied", reason, tensors=[f"input {name!r}" for name in kept])
        return call

    def _accepts(self, call: FunctionInput) -> bool:
        """Whether forward runs on this call, and gives no NaN."""
        seen = self.probing.attempt(FORWARD_ONLY, Variant(call=call))
        return seen is not None and not has_nan(seen)

    # Views: the same case under a variant, or elsewhere

    def varied(self, *variants: Variant) -> Trial:
        """Returns the same case under further variants. It keeps this trial's module unless one of them changes it."""
        variant = combined(self.variant, *variants)
        subject = self.subject
        if any(added.alters_module for added in variants):
            subject = Subject(self.case, variant, self.weights)
        return Trial(self.case, variant, subject, self.evidence)

    def _with_case(self, **changes: Any) -> Trial:
        """Returns a view with other fields of the case, and the same weights and evidence."""
        case = attrs.evolve(self.case, **changes)
        return Trial(case, self.variant, Subject(case, self.variant, self.weights), self.evidence)

    def on(self, device: Device, index: int = 0) -> Trial:
        """Returns the same case on another device."""
        return self._with_case(device=device, device_index=index)

    @property
    def on_cpu(self) -> Trial:
        """The same case on the CPU."""
        return self if self.device is CPU else self._on_cpu

    @functools.cached_property
    def _on_cpu(self) -> Trial:
        return self.on(CPU)

    @property
    def probing(self) -> Trial:
        """The same case where trying things out is cheap: on the CPU in place of a lazy device."""
        return self.on_cpu if self.device.lazy else self

    @property
    def where_float64_is(self) -> Trial:
        """This trial on the device that computes its float64 reference: its own if possible, and else the CPU."""
        return self if self.case.computes_in_place else self.on_cpu

    def with_call(self, call: FunctionInput) -> Trial:
        """Returns the same case with other forward arguments."""
        return self._with_case(sample=attrs.evolve(self.sample, forward_input=call))

    def with_layout(self, *, inputs: Layout | None = None, cotangents: Layout | None = None) -> Trial:
        """Returns the same case, with a function applied to each input or cotangent that gives it other strides."""
        return self.varied(Variant(input_layout=inputs, cotangent_layout=cotangents))

    def under(self, context: Context) -> Trial:
        """Returns the same case, with forward and backward inside `context()`."""
        return self.varied(under(context))

    def recording_draws(self) -> Trial:
        """Returns the same case, with observations that keep their random numbers for `replaying`."""
        return self.varied(RECORDING)

    def replaying(self, observation: Observation) -> Trial:
        """Returns the same case with the random numbers of that observation.

        The same seed would give other numbers in another dtype or on another device.
        """
        return self.varied(replaying(observation))

    # Modules and steps

    def build(self, *, variant: int = 0, **overrides: Any) -> nn.Module:
        """Returns a new module on the device, ready to call.

        `variant` is a number here, which selects a reproducible set of initial weights. `overrides` replace arguments
        of the constructor.
        """
        return self.subject.build(variant, **overrides)

    def move(self, module: nn.Module) -> nn.Module:
        """Moves a module to the case's device in place, and returns it."""
        return move(self.case, module)

    @property
    def module(self) -> nn.Module:
        """The module that `step` uses. It is for reading; to change a module, build one."""
        return self.subject.module

    def step(self, *variants: Variant) -> Observation:
        """Runs forward and backward on `self.module` under these variants, and returns outputs, gradients and buffers.

        The module's state is restored afterwards. Use `observe` only for a module that the check has changed, or that
        must keep its state.
        """
        view = self.varied(*variants)
        variant = view.variant if view.variant.call is None else view.variant | PROBING
        return self._noted(view.subject.observe(view.module, variant))

    def attempt(self, *variants: Variant) -> Observation | None:
        """As `step`, but returns None if the module raises."""
        with contextlib.suppress(CheckFailed):
            return self.step(*variants, PROBING)
        return None

    @functools.cached_property
    def plain(self) -> Observation:
        """The step under no further variant. It is taken once."""
        return self.step()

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
        runner = invoke if run is None else lambda _, call: invoke(run, call)
        variant = self.variant | Variant(call=call, run=runner, seed=seed)
        if order != 1:  # The default leaves the order of the trial's own variant in place.
            variant |= Variant(order=order)
        if not keep_state:
            return self._noted(self.subject.observe(module, variant))
        # Repeating the step needs a saved state. On a lazy device saving would grow the graph, and the state inside
        # `run` cannot be saved.
        return self._noted(self.subject.advance(module, variant, is_repeatable=not self.device.lazy and run is None))

    def advance(self, module: nn.Module, *variants: Variant) -> Observation:
        """Takes a step whose effects the module keeps.

        It saves no state, so it is cheaper than `observe(keep_state=True)`, but its rounding cannot be measured. Use it
        to prepare a module, or for the actual side of a comparison.
        """
        return self._noted(self.subject.advance(module, combined(self.variant, *variants), is_repeatable=False))

    def _noted(self, seen: Observation) -> Observation:
        """Records what the observation could not reach, and returns it."""
        self.evidence.waive_hidden_tensors(seen.arguments, seen.result)
        return seen

    # Judging

    def invariant_under(self, *variants: Variant, only: tuple[str, ...] = ()) -> None:
        """Fails unless each variant gives the same results as the plain step.

        `only` limits the comparison to some kinds of result, such as outputs or gradients.
        If this trial records its random numbers, the variants get the plain step's.
        """
        expected = self.plain.only(*only) if only else self.plain
        draws = replaying(expected) | Variant(records_draws=False) if self.variant.records_draws else PLAIN
        for variant in variants:
            sides = (variant.side or "then", self.variant.side or "otherwise")
            with within(variant.label):
                self.compare(self.step(draws, variant), expected, sides)

    def compare(
        self,
        actual: Any,
        expected: Any,
        sides: Sides = ("actual", "expected"),
        *,
        precision: torch.dtype | None = None,
        exact_dtype: bool = True,
        allows_autocast: bool = False,
    ) -> None:
        """Fails the case unless `actual` has every part of `expected`, up to rounding.

        Args:
            actual: An observation, or tensors in any container.
            expected: The same. If it is an observation, its rounding is measured before a difference is reported.
            sides: What the message calls the two.
            precision: The dtype whose rounding is allowed, by default the case's.
            exact_dtype: Whether the two must have the same dtypes.
            allows_autocast: Whether to widen the tolerance for the tensors that `actual` computed in a narrower dtype.
                An `expected` in float64 cannot reveal that rounding, because autocast skips float64.
        """
        expected = as_observation(expected)
        if not expected.parts:
            raise NotApplicable("the module returns nothing to compare")
        actual = as_observation(actual)
        precision = precision or self.device.matmul_precision(self.dtype)
        rounding = Rounding(expected, precision, self.case.tolerance, actual if allows_autocast else None)
        self.judge(actual, expected, rounding, sides, exact_dtype)

    def judge(
        self, actual: Observation, expected: Observation, allowance: Allowance, sides: Sides, exact_dtype: bool = True
    ) -> None:
        """As `compare`, with a tolerance policy of the check's own choice."""
        compare(actual, expected, allowance, sides, self.evidence, exact_dtype)

    def proved(self, allowance_used: float | None = None) -> None:
        """Records that the check compared something by its own means. Without that or `compare`, it cannot pass."""
        self.evidence.record(True, allowance_used)

    def waive(self, rule: str, reason: str, *, tensors: Iterable[str] = (), leaves_unchecked: bool = False) -> None:
        """Records on the result that the check excused a difference or left a comparison out.

        Args:
            rule: A short name for the kind of waiver. The summary counts waivers by it.
            reason: What was excused and why.
            tensors: The labels of the tensors that it covers.
            leaves_unchecked: Whether a part of the module went unchecked. Such a pass does not meet `--require`.
        """
        self.evidence.waive(Waiver(rule=rule, reason=reason, tensors=tensors, leaves_unchecked=leaves_unchecked))

    def warn(self, finding: CheckFailed) -> None:
        """Records a finding and lets the check go on. If nothing fails, the case has the status `warning`."""
        self.evidence.warn(finding)

    def fail_unless_lenient(self, finding: CheckFailed) -> None:
        """Raises a finding that may well be intended. For an entry with `lenient=True` it only warns."""
        if not self.entry.lenient:
            raise finding
        self.warn(finding)

    def note(self, text: str) -> None:
        """Adds a line to the result's message."""
        self.evidence.note(text)
