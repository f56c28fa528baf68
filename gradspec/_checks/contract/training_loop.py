"""`training_loop`: what only shows over several calls and steps."""

from __future__ import annotations

import contextlib
import gc
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import attrs
from torch import Tensor, nn

from gradspec._backends.autograd import attach_to_graph
from gradspec._checks.registry import register_check
from gradspec._checks.shared.axes import varying_axes
from gradspec._checks.shared.eval_state import warns_of_moving_state
from gradspec._checks.shared.inputs import require_new_values_noticed
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, call_tensors, copy_call, invoke
from gradspec._core.errors import CheckFailed, explaining, listed, must_work, within
from gradspec._core.faults import Kind
from gradspec._core.rng import derive_seed
from gradspec._core.tensors import dense, is_plain, largest
from gradspec._core.tolerances import residue_bound
from gradspec._engine import Trial, largest_gradient, reseed
from gradspec._engine.locate import fails
from gradspec._engine.observation import GRADIENT, OUTPUT, Observation, derived, gradient_key, summed
from gradspec._engine.variants.values import redrawn, sibling_calls
from gradspec._engine.variants.variant import EVAL_MODE, FORWARD_ONLY, INITIAL_WEIGHTS, NO_GRAD, PROBING, Variant
from gradspec._modules.attributes import held, stored_state
from gradspec._modules.saved_state import SavedState
from gradspec._modules.updates import descend

# A module may keep its last result, so the first step's graph must be gone after two more.
_STEPS = 3
_OTHER_SIZE_FACTOR = 2
# Not 1 or 0, which some wrong formulas would not notice.
_ADDED_TO_OUTPUTS = 1.5
# A sample is paired with all others if there are at most this many, and else with one of each kind.
_FEW_SIBLINGS = 5


def _train(trial: Trial, module: nn.Module, step: int, call: FunctionInput | None = None) -> Observation:
    """Runs forward, backward and a step of gradient descent."""
    seen = trial.advance(module, Variant(call=call, accumulates=True, seed=trial.seed + step))
    descend(module)
    return seen


class _NamedCalls:
    """The sample and a second call with other values. Each has its own random numbers, whichever runs first."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._calls = FunctionInput(first=copy_call(trial.call), second=copy_call(redrawn(trial.case, 1)))

    def calling(self, *names: str) -> Variant:
        """Returns the variant that makes these calls in turn, and whose result is a dict of theirs."""

        def run(module: nn.Module, calls: FunctionInput) -> dict[str, Any]:
            results = {}
            for name in names:
                reseed(self._trial.case, derive_seed(self._trial.seed, name))
                results[name] = invoke(module, calls.kwargs[name])
            return results

        return Variant(call=self._calls, run=run)


def _require_joint_backward(trial: Trial) -> None:
    """Two calls before one backward, as in a siamese network or a GAN, must give the sum of each call's gradients."""
    calls = _NamedCalls(trial)
    alone = trial.build()
    first = trial.varied(calls.calling("first")).observe(alone).only(OUTPUT, GRADIENT)
    trial.advance(alone, calls.calling("first"), FORWARD_ONLY)  # The second call must find the state after the first.
    second = trial.varied(calls.calling("second")).observe(alone).only(OUTPUT, GRADIENT)
    with within("with two calls before one backward"):
        together = trial.step(calls.calling("first", "second"))
        trial.compare(together, derived(summed, first, second), ("together", "each alone"))


def _writing_to_outputs(module: nn.Module, call: FunctionInput) -> Any:
    """Calls the module, and adds a constant to each output in place. That changes no gradient."""
    result = invoke(module, call)
    for output in trees.tensors(result):
        if output.requires_grad and is_plain(output):
            output.add_(_ADDED_TO_OUTPUTS)
    return result


def _require_writable_outputs(trial: Trial) -> None:
    """After `y += x`, backward must be right. If autograd notices the write and raises, nothing is silently wrong."""
    actual = trial.attempt(Variant(run=_writing_to_outputs))
    if actual is None or not actual.of_kind(GRADIENT):
        return
    hint = "backward reads an output that it keeps outside save_for_backward"
    with within("after its output is written to in place"), explaining(hint):
        trial.compare(actual, trial.step().only(GRADIENT), ("then", "otherwise"))


def _require_eval_follows_training(trial: Trial) -> None:
    """After eval, training and eval again, the module must equal a fresh one with its state_dict."""
    module = trial.build()
    modes = [(layer, layer.training) for layer in module.modules()]
    module.eval()
    if fails(trial, lambda trial: trial.advance(module, NO_GRAD)):
        return  # The sample is for train mode alone.
    module.train()
    was_in_train_mode = all(training for _, training in modes)
    if not was_in_train_mode and fails(trial, lambda trial: trial.observe(module, order=None)):
        for layer, training in modes:  # The sample is for eval mode alone.
            layer.training = training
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
        trial.compare(trial.advance(module, NO_GRAD), expected, ("trained", "fresh with its state_dict"))


def _shapes(call: FunctionInput) -> list[tuple[int, ...]]:
    """Returns the shapes of the call's ordinary tensors."""
    return [tuple(tensor.shape) for tensor in call_tensors(call) if is_plain(tensor)]


def _size(call: FunctionInput) -> int:
    """Returns the number of elements in the call's ordinary tensors."""
    return sum(tensor.numel() for tensor in call_tensors(call) if is_plain(tensor))


def _telling_siblings(trial: Trial) -> list[FunctionInput]:
    """Returns the calls of other samples to pair this one with. All pairs would take quadratic time.

    A cache goes stale when its key misses a difference. So the partners are the next sample, the smallest, the largest,
    the next with the same shapes, and the next with as many elements in other shapes.
    """
    siblings = sibling_calls(trial.case)
    if len(siblings) <= _FEW_SIBLINGS:
        return siblings
    same_size = [call for call in siblings if _size(call) == _size(trial.call)]
    same_shapes = [call for call in same_size if _shapes(call) == _shapes(trial.call)]
    other_shapes = [call for call in same_size if _shapes(call) != _shapes(trial.call)]
    chosen = [siblings[0], min(siblings, key=_size), max(siblings, key=_size), *same_shapes[:1], *other_shapes[:1]]
    return list(dict.fromkeys(chosen))


def _other_calls(trial: Trial) -> Iterator[FunctionInput]:
    """Yields calls with other values, of other samples, and of other sizes."""
    yield trial.other_call(1)
    yield from _telling_siblings(trial)
    with contextlib.suppress(CheckFailed):
        for axis in varying_axes(trial):
            yield axis.resized(trial.call, _OTHER_SIZE_FACTOR * axis.size)


def _require_no_memory_in_eval(trial: Trial) -> None:
    """In eval mode, a call on one sample must not change the result on another."""
    for_sample = trial.attempt(NO_GRAD)
    if for_sample is None:
        return  # The sample is for train mode alone.
    used = trial.build()
    unused_state = SavedState(used)
    for other in _other_calls(trial):
        for_other = trial.attempt(NO_GRAD, Variant(call=other))
        if for_other is None:
            continue
        for first, second, expected in ((trial.call, other, for_other), (other, trial.call, for_sample)):
            with within("in eval mode after a call on another sample"):
                trial.advance(used, NO_GRAD, PROBING, Variant(call=first))
                actual = trial.advance(used, NO_GRAD, PROBING, Variant(call=second))
                trial.compare(actual, expected.only(OUTPUT), ("used", "fresh"))
            unused_state.restore()


class _Token:
    """Something to hold a weak reference to."""


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Keeps new objects in the youngest generation, which is quick to collect however large the process is."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _is_first_graph_freed(trial: Trial, module: nn.Module) -> bool:
    """Trains for a few steps, and returns whether the graph of the first one is gone."""
    token = _Token()
    first_graph = weakref.ref(token)
    with _collector_paused():
        attach_to_graph(_train(trial, module, 0).raw_outputs(), token)
        del token
        for step in range(1, _STEPS):
            with within(f"in training step {step + 1}"):
                _train(trial, module, step)
        # A reference cycle is no leak. The full collection is slow, and runs only on the way to a failure.
        for generation in (0, 2):
            if first_graph() is not None:
                gc.collect(generation)
    return first_graph() is None


def _require_graphs_freed(trial: Trial) -> None:
    """No graph of an earlier step may stay alive."""
    module = trial.build()
    if _is_first_graph_freed(trial, module):
        return
    holders = [path for path, value in held(module) if isinstance(value, Tensor) and value.grad_fn is not None]
    holders += [name for name, buffer in module.named_buffers() if buffer.grad_fn is not None]
    advice = f"detach what is kept in {listed(holders)}" if holders else "a global or a ctx attribute holds a result"
    raise CheckFailed(
        f"the graph of the first training step is still alive after step {_STEPS}, so memory grows for ever", advice
    )


def _starved_parameters(trial: Trial, module: nn.Module) -> set[str]:
    """Trains until no further parameter starts to get a gradient, and returns the names of those that never do."""
    starved = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
    idle_steps = 0
    for step in itertools.count():
        _train(trial, module, step, redrawn(trial.case, step % _STEPS))
        fed = [name for name, weight in starved.items() if weight.grad is not None and dense(weight.grad).any()]
        for name in fed:
            del starved[name]
        idle_steps = 0 if fed else idle_steps + 1
        if not starved or idle_steps == _STEPS:
            break
    return set(starved)


def _require_every_parameter_trains(trial: Trial) -> None:
    """From the real initial weights, each parameter must start to train. Two layers of zeros keep each other there."""
    moves = trial.weights.moves
    if moves is None or not moves.values:
        return
    module = trial.varied(INITIAL_WEIGHTS).build()
    starved = _starved_parameters(trial, module)
    if not starved:
        return
    # An expert that no token is routed to starves too, but perturbing its own weights does not change that.
    stuck = [name for name, parameter in module.named_parameters() if name in starved or not parameter.requires_grad]
    moves = attrs.evolve(moves, values={name: values for name, values in moves.values.items() if name in stuck})
    moves.apply(module)
    seen = trial.observe(module)
    gradients = {name: seen.parts[gradient_key("parameter", name)].value for name in stuck if name in starved}
    residue = residue_bound(trial.dtype) * largest_gradient(seen)
    blocked = [name for name, gradient in gradients.items() if largest(gradient) > residue]
    if blocked:
        labels = tuple(f"gradient of parameter {name!r}" for name in blocked)
        failure = CheckFailed(
            f"from the initial weights, training never reaches {listed(blocked)}: the gradient stays zero",
            f"it is not zero once these are moved: {listed(moves.values)}",
            kind=Kind.MISSING_GRADIENT,
            tensor=labels[0],
        )
        failure.tensors = labels
        raise failure


@register_check("training_loop", group="contract", devices="eager", dtypes="one", weights="moved", locate=True)
def check_training_loop(trial: Trial) -> None:
    """The module works over several calls and optimizer steps.

    Two calls before one backward equal each alone. Writing into an output gives right gradients or raises. After a
    step, eval mode equals a fresh module with the same state_dict, and it remembers nothing of earlier samples, even
    if they were in the same tensors. No graph stays alive. Each parameter starts to train from the real initial
    weights. Among more than six samples, each is tried after at most five others, chosen by size and shape.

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
    if trial.entry.deterministic_eval and not warns_of_moving_state(trial):
        evaluating = trial.varied(EVAL_MODE)
        _require_no_memory_in_eval(evaluating)
        require_new_values_noticed(evaluating)
    if trial.entry.differentiable:
        _require_graphs_freed(trial)
        _require_every_parameter_trains(trial)
