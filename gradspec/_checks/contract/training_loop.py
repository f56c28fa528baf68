"""`training_loop`: what only shows over several calls and steps."""

from __future__ import annotations

import contextlib
import gc
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from gradspec._backends.autograd import attach_to_graph
from gradspec._checks.registry import register_check
from gradspec._checks.shared.axes import varying_axes
from gradspec._checks.shared.inputs import require_new_values_noticed
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, copy_call, invoke
from gradspec._core.errors import CheckFailed, explaining, listed, must_work, within
from gradspec._core.faults import Kind
from gradspec._core.rng import derive_seed
from gradspec._core.tensors import dense, is_plain, largest
from gradspec._core.tolerances import residue_bound
from gradspec._engine import Trial, largest_gradient, reseed
from gradspec._engine.locate import fails
from gradspec._engine.observation import GRADIENT, OUTPUT, Observation, derived, gradient_key, summed
from gradspec._engine.variants.values import redrawn, sibling_calls
from gradspec._engine.variants.variant import EVAL_MODE, INITIAL_WEIGHTS, NO_GRAD, Variant
from gradspec._modules.attributes import held, stored_state

_STEPS = 3
_LEARNING_RATE = 0.02
_OTHER_SIZE_FACTOR = 2
# Not 1 or 0, which some wrong formulas would not notice.
_ADDED_TO_OUTPUTS = 1.5


def _train(trial: Trial, module: nn.Module, step: int, call: FunctionInput | None = None) -> Observation:
    """Forward, backward, and a step of descent of one size for each tensor, which no tiny or huge gradient spoils."""
    seen = trial.varied(Variant(accumulates=True)).observe(module, call, keep_state=True, seed=trial.seed + step)
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.grad is not None and is_plain(parameter):
                gradient = dense(parameter.grad).nan_to_num(0.0, 0.0, 0.0)
                parameter.sub_(gradient / (largest(gradient) or 1.0), alpha=_LEARNING_RATE)
    return seen


def _require_joint_backward(trial: Trial) -> None:
    """As a siamese network, a GAN or a recurrence does."""
    both = FunctionInput(first=copy_call(trial.call), second=copy_call(redrawn(trial.case, 1)))

    def calling(*names: str) -> Trial:
        def run(module: nn.Module, calls: FunctionInput) -> dict[str, Any]:
            results = {}
            for name in names:
                reseed(trial.case, derive_seed(trial.seed, name))
                results[name] = invoke(module, calls.kwargs[name])
            return results

        return trial.varied(Variant(call=both, run=run))

    alone = trial.build()
    each_alone = []
    for name in both.kwargs:
        each_alone.append(calling(name).observe(alone).only(OUTPUT, GRADIENT))
        calling(name).observe(alone, order=None, keep_state=True)
    with within("with two calls before one backward"):
        trial.compare(calling(*both.kwargs).step(), derived(summed, *each_alone), ("together", "each alone"))


def _writing_to_outputs(module: nn.Module, call: FunctionInput) -> Any:
    result = invoke(module, call)
    for output in trees.tensors(result):
        if output.requires_grad and is_plain(output):
            output.add_(_ADDED_TO_OUTPUTS)
    return result


def _require_writable_outputs(trial: Trial) -> None:
    """As `y += x` does. If autograd notices and raises, nothing is silently wrong."""
    expected = trial.step().only(GRADIENT)
    hint = "backward reads an output that it keeps outside save_for_backward"
    if expected.parts and (actual := trial.attempt(Variant(run=_writing_to_outputs))):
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
    _train(trial, module, 0)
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


def _later_calls(trial: Trial) -> Iterator[FunctionInput]:
    yield trial.other_call(1)
    yield from sibling_calls(trial.case)
    with contextlib.suppress(CheckFailed):
        for axis in varying_axes(trial):
            yield axis.resized(trial.call, _OTHER_SIZE_FACTOR * axis.size)


def _require_no_memory_in_eval(trial: Trial) -> None:
    for later in _later_calls(trial):
        for first, second in ((trial.call, later), (later, trial.call)):
            used = trial.build()
            try:
                trial.observe(used, first, order=0, keep_state=True)
                expected = trial.step(NO_GRAD, Variant(call=second)).only(OUTPUT)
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
    attach_to_graph(_train(trial, module, 0).raw_outputs(), token)
    del token
    for step in range(1, _STEPS):
        with within(f"in training step {step + 1}"):
            _train(trial, module, step)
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
        _train(trial, module, step, redrawn(trial.case, step % _STEPS))
        gradients = {name: each.grad for name, each in module.named_parameters() if name in names}
        fed = {name for name, gradient in gradients.items() if gradient is not None and dense(gradient).any()}
        names = names - fed
        idle_steps = 0 if fed else idle_steps + 1
        if not names or idle_steps == _STEPS:
            break
    return names


def _require_every_parameter_trains(trial: Trial) -> None:
    """From the real initial weights. Two layers of zeros in a row keep each other there."""
    moves = trial.subject.weights.moves
    if moves is None or not moves.values:
        return
    module = trial.varied(INITIAL_WEIGHTS).build()
    starved = _starved(trial, module, {name for name, each in module.named_parameters() if each.requires_grad})
    if not starved:
        return
    # An expert that no token is routed to starves too, but moving its own weights does not change that.
    stuck = [name for name, each in module.named_parameters() if name in starved or not each.requires_grad]
    moves = attrs.evolve(moves, values={name: values for name, values in moves.values.items() if name in stuck})
    moves.apply(module)
    seen = trial.observe(module)
    gradients = {name: seen.parts[gradient_key("parameter", name)].value for name in stuck if name in starved}
    residue = residue_bound(trial.dtype) * largest_gradient(seen)
    if blocked := [name for name, gradient in gradients.items() if largest(gradient) > residue]:
        raise CheckFailed(
            f"from the initial weights, training never reaches {listed(blocked)}: the gradient stays zero",
            f"it is not zero once these are moved: {listed(moves.values)}",
            kind=Kind.MISSING_GRADIENT,
            tensor=f"gradient of parameter {blocked[0]!r}",
        )


@register_check("training_loop", group="contract", devices="eager", dtypes="one", weights="moved", locate=True)
def check_training_loop(trial: Trial) -> None:
    """The module works over several calls and optimizer steps.

    Two calls before one backward equal each alone. Writing into an output gives right gradients or raises. After a
    step, eval mode equals a fresh module with the same state_dict, and it remembers nothing of earlier samples, even
    if they were in the same tensors. No graph stays alive. Each parameter starts to train from the real initial
    weights.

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
        _require_no_memory_in_eval(trial.varied(EVAL_MODE))
        require_new_values_noticed(trial.varied(EVAL_MODE))
    if trial.entry.differentiable:
        _require_graphs_freed(trial)
        _require_every_parameter_trains(trial)
