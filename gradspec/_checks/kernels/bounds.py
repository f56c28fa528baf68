"""`bounds`: a kernel stays inside its buffers."""

from __future__ import annotations

from torch import nn

from gradspec._backends.autograd import has_handwritten_backward
from gradspec._backends.guard_bands import FindPointers, GuardBands
from gradspec._checks.kernels.uninitialized import FILLS
from gradspec._checks.registry import register_check
from gradspec._core.errors import CheckFailed, NotApplicable, explaining, within
from gradspec._core.tensors import is_plain
from gradspec._engine import Trial
from gradspec._engine.observation import Observation
from gradspec._engine.variants.variant import FORWARD_ONLY, Variant, under


def _may_hold_a_kernel(trial: Trial) -> bool:
    """Whether the module may run code with raw pointers. torch's own operators are trusted to stay in bounds."""
    pointers = FindPointers()
    seen = trial.step(FORWARD_ONLY, under(lambda: pointers))
    has_own_backward = has_handwritten_backward(seen.raw_outputs())
    return pointers.has_found or has_own_backward or trial.entry.twin is not None or not trial.entry.differentiable


def _between_bands(trial: Trial, fill: float) -> Observation:
    """Take a step with every tensor between bands of this value, and fail if a band was written to."""
    bands = GuardBands(fill)
    names = {tuple(given.shape): name for name, given in reversed(trial.inputs().items()) if is_plain(given)}

    def guard_weights(module: nn.Module) -> None:
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            tensor.data = bands.guarded(tensor.detach(), repr(name))

    guarded = Variant(
        changes=(guard_weights,),
        input_layout=lambda tensor: bands.guarded(tensor, f"input {names.get(tuple(tensor.shape))!r}"),
        cotangent_layout=lambda tensor: bands.guarded(tensor, "a cotangent"),
        contexts=(lambda: bands,),
    )
    seen = trial.step(guarded)
    for owner, distance in bands.overwritten():
        place = f"{distance} past the end" if distance > 0 else f"{-distance} before the start"
        raise CheckFailed(f"it writes outside its buffers: at element {place} of {owner}", tensor=owner)
    return seen


@register_check("bounds", group="kernels", devices="eager", dtypes="below_64_bits", weights="moved", locate=True)
def check_bounds(trial: Trial) -> None:
    """Nothing is written outside a tensor, and no result depends on what lies there.

    Inputs, weights, cotangents and new tensors lie between bands of 4,096 elements, which hold zeros, NaN and a large
    number in turn. It is for modules with a twin, an autograd Function, a custom operator or a use of a raw pointer. It
    cannot reach memory that native code allocates for itself. Choose sizes that are no multiple of a block.

    Catches: a kernel that stores its last block of 16 without a mask.

    Message:

        it writes outside its buffers: at element 1 past the end of a tensor

    Fix: Mask the loads and stores of the last block.
    """
    if not _may_hold_a_kernel(trial):
        raise NotApplicable("it calls only torch's own operators")
    cleared = _between_bands(trial, 0.0)
    for name, fill in FILLS.items():
        actual = _between_bands(trial, fill)
        with within(f"with {name} around its tensors"), explaining("it reads outside its buffers"):
            trial.compare(actual, cleared, ("then", "with zeros"))
