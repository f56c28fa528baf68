"""`training_loop`: what only shows over several calls and steps."""

from __future__ import annotations

import contextlib
import gc
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from gradspec._backends.autograd import attach_to_graph
from gradspec._checks.registry import register_check
from gradspec._checks.shared.inputs import sibling_calls
from gradspec._checks.shared.training import forward_and_backward, update_weights
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, copy_call, invoke
from gradspec._core.errors import CheckFailed, explaining, listed, must_work, within
from gradspec._core.faults import Kind
from gradspec._core.rng import derive_seed, seed_globals
from gradspec._core.tensors import dense, is_plain, largest
from gradspec._core.tolerances import residue_bound
from gradspec._harness.axes import varying_axes
from gradspec._harness.comparison import largest_gradient
from gradspec._harness.locate import fails
from gradspec._harness.observation import GRADIENT, OUTPUT, derived, gradient_key, summed
from gradspec._harness.trial import Trial
from gradspec._harness.weights import Moves
from gradspec._modules.attributes import held, stored_state
from gradspec._modules.cloning import clone_module

_STEPS = 3
_MOST_SIBLINGS = 3
_OTHER_SIZE_FACTOR = 2
# Not 1 or 0, which some wrong formulas would not notice.
_ADDED_TO_OUTPUTS = 1.5


def _require_joint_backward(trial: Trial) -> None:
    """As a siamese network, a GAN or a recurrence does."""
    both = FunctionInput(first=copy_call(trial.call), second=copy_call(trial.redrawn_call(1)))

    def calling(module: nn.Module, *names: str) -> Callable[..., Any]:
        def run(**calls: FunctionInput) -> dict[str, Any]:
            results = {}
            for name in names:
                seed_globals(derive_seed(trial.seed, name))
                trial.device.seed(derive_seed(trial.seed, name))
                results[name] = invoke(module, calls[name])
            return results

        return run

    alone = trial.build()
    each_alone = []
    for name in both.kwargs:
        each_alone.append(trial.observe(alone, both, run=calling(alone, name)).only(OUTPUT, GRADIENT))
        trial.observe(alone, both, run=calling(alone, name), order=None, keep_state=True)
    together = trial.build()
    with within("with two calls before one backward"):
        actual = trial.observe(together, both, run=calling(together, *both.kwargs))
        trial.compare(actual, derived(summed, *each_alone), ("together", "each alone"))


def _require_writable_outputs(trial: Trial) -> None:
    """As `y += x` does. If autograd notices and raises, nothing is silently wrong."""
    module = trial.build()

    def writing(*args: Any, **kwargs: Any) -> Any:
        result = module(*args, **kwargs)
        for output in trees.tensors(result):
            if output.requires_grad and is_plain(output):
                output.add_(_ADDED_TO_OUTPUTS)
        return result

    expected = trial.observe(module).only(GRADIENT)
    try:
        actual = trial.observe(module, run=writing)
    except CheckFailed:
        return
    hint = "backward reads an output that it keeps outside save_for_backward"
    if expected.parts:
        with within("after its output is written to in place"), explaining(hint):
            trial.compare(actual, expected, ("then", "otherwise"))


def _require_eval_follows_training(trial: Trial) -> None:
    module = trial.build()
    modes = [(each, each.training) for each in module.modules()]
    module.eval()
    if fails(trial, lambda trial: trial.observe(module, order=0, keep_state=True)):
        return  # The sample is for train mode alone.
    module.train()
    if fails(trial, lambda trial: trial.observe(module, order=None)):  # The sample is for eval mode alone.
        for each, training in modes:
            each.training = training
    forward_and_backward(trial, module, trial.call, 0)
    update_weights(module)
    fresh = trial.build()
    with must_work("load_state_dict"):
        fresh.load_state_dict(stored_state(module))
    module.eval()
    fresh.eval()
    with (
        within("in eval mode after a training step"),
        explaining("a cache may outlive the weights that it was made of"),
    ):
        expected = trial.observe(fresh, order=0).only(OUTPUT)
        trial.compare(trial.observe(module, order=0), expected, ("trained", "fresh with its state_dict"))


def _later_calls(trial: Trial, module: nn.Module) -> Iterator[FunctionInput]:
    yield trial.other_call(1)
    yield from [call for call in sibling_calls(trial) if call is not trial.call][:_MOST_SIBLINGS]
    with contextlib.suppress(CheckFailed):
        for axis in varying_axes(trial, module):
            yield axis.resized(trial.call, _OTHER_SIZE_FACTOR * axis.size)


def _require_no_memory_in_eval(trial: Trial) -> None:
    on_cpu = trial.on_cpu.build()
    on_cpu.eval()
    fresh = trial.move(clone_module(on_cpu))
    for later in _later_calls(trial, on_cpu):
        for first, second in ((trial.call, later), (later, trial.call)):
            used = clone_module(fresh)
            try:
                trial.observe(used, first, order=0, keep_state=True)
                expected = trial.observe(fresh, second, order=0).only(OUTPUT)
            except CheckFailed:  # One of the two is no valid call in eval mode.
                break
            with within("in eval mode after a call on another sample"):
                trial.compare(trial.observe(used, second, order=0), expected, ("used", "fresh"))


class _Token:
    """Something to hold a weak reference to."""


def _require_graphs_freed(trial: Trial) -> None:
    module = trial.build()
    token = _Token()
    first_graph = weakref.ref(token)
    attach_to_graph(forward_and_backward(trial, module, trial.call, 0), token)
    del token
    for step in range(1, _STEPS):
        update_weights(module)
        with within(f"in training step {step + 1}"):
            forward_and_backward(trial, module, trial.call, step)
    if first_graph() is not None:
        gc.collect()
    if first_graph() is not None:
        holders = [path for path, value in held(module) if isinstance(value, Tensor) and value.grad_fn is not None]
        holders += [name for name, buffer in module.named_buffers() if buffer.grad_fn is not None]
        raise CheckFailed(
            f"the graph of the first training step is still alive after step {_STEPS}, so memory grows for ever",
            f"detach what is kept in {listed(holders)}" if holders else "a global or a ctx attribute holds a result",
        )


def _starved(trial: Trial, module: nn.Module, names: set[str]) -> set[str]:
    """Of these parameters, those that get no gradient in training, however long the others keep starting to."""
    idle_steps = 0
    for step in itertools.count():
        forward_and_backward(trial, module, trial.redrawn_call(step % _STEPS), step)
        gradients = {name: each.grad for name, each in module.named_parameters() if name in names}
        fed = {name for name, gradient in gradients.items() if gradient is not None and dense(gradient).any()}
        names = names - fed
        idle_steps = 0 if fed else idle_steps + 1
        if not names or idle_steps == _STEPS:
            break
        update_weights(module)
    return names


def _require_every_parameter_trains(trial: Trial) -> None:
    """From the real initial weights. Two layers of zeros in a row keep each other there."""
    if trial.weights.moves is None or not trial.weights.moves.values:
        return
    module = trial.move(trial.builder.build())
    starved = _starved(trial, module, {name for name, each in module.named_parameters() if each.requires_grad})
    if not starved:
        return
    # An expert that no token is routed to starves too, but moving its own weights does not change that.
    stuck = [name for name, each in module.named_parameters() if name in starved or not each.requires_grad]
    moves = {name: values for name, values in trial.weights.moves.values.items() if name in stuck}
    Moves(moves).apply(module)
    seen = trial.observe(module)
    gradients = {name: seen.parts[gradient_key("parameter", name)].value for name in stuck if name in starved}
    residue = residue_bound(trial.dtype) * largest_gradient(seen)
    if blocked := [name for name, gradient in gradients.items() if largest(gradient) > residue]:
        raise CheckFailed(
            f"from the initial weights, training never reaches {listed(blocked)}: the gradient stays zero",
            f"it is not zero once these are moved: {listed(moves)}",
            kind=Kind.MISSING_GRADIENT,
            tensor=f"gradient of parameter {blocked[0]!r}",
        )


@register_check("training_loop", group="contract", devices="eager", dtypes="one", weights="moved", locate=True)
def check_training_loop(trial: Trial) -> None:
    """The module works over several calls and optimizer steps.

    Two calls before one backward equal each alone. Writing into an output gives right gradients or raises. After a
    step, eval mode equals a fresh module with the same state_dict, and it remembers nothing of earlier samples. No
    graph stays alive. Each parameter starts to train from the real initial weights.

    Catches: a weight that is merged and cached in eval mode, and is stale after more training.

    Message:

        in eval mode after a training step: output differs: worst at [3, 1], trained 0.1159, fresh with its state_dict
        0.04457 (allowed 1.5e-05; 20 of 20 elements)
        a cache may outlive the weights that it was made of

    Fix: Clear caches in `train()`, keep what backward needs with `save_for_backward`, and detach what is kept between
    steps.
    """
    _require_joint_backward(trial)
    _require_writable_outputs(trial)
    _require_eval_follows_training(trial)
    if trial.entry.deterministic_eval:
        _require_no_memory_in_eval(trial)
    _require_graphs_freed(trial)
    _require_every_parameter_trains(trial)
