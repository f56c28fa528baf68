"""Tells a module whose eval mode is stateful or random by design from one that forgets to look at its mode."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradspec._backends.modes import FunctionMode
from gradspec._checks.shared.inputs import written_buffers
from gradspec._core.dtypes import is_inexact
from gradspec._core.errors import CheckFailed, listed
from gradspec._core.user_code import users_line
from gradspec._engine import Fixed, Trial, difference
from gradspec._engine.observation import OUTPUT, observed
from gradspec._engine.variants.variant import EVAL_MODE, FORWARD_ONLY, NO_GRAD, changing, under
from gradspec._modules.attributes import changed_state, copied_state, registered_tensors

_TRAIN_MODE = changing(lambda module: module.train())


def _argument(args: Any, kwargs: dict[str, Any], position: int, *names: str) -> Any:
    """Returns the argument that is given at this position or under one of these names, or None."""
    if position < len(args):
        return args[position]
    return next((kwargs[name] for name in names if name in kwargs), None)


def _is_for_training(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether this call of a torch function drops units or updates running statistics."""
    if "dropout" in name:
        return bool(_argument(args, kwargs, 1, "p") and _argument(args, kwargs, 2, "training", "train"))
    if name == "scaled_dot_product_attention":
        return bool(_argument(args, kwargs, 4, "dropout_p"))
    if name in ("batch_norm", "instance_norm"):
        has_statistics = _argument(args, kwargs, 1, "running_mean") is not None
        return has_statistics and bool(_argument(args, kwargs, 5, "training", "use_input_stats"))
    return name == "bernoulli_"  # Hand-written dropout and stochastic depth make their masks with it.


class _FindTrainingOperation(FunctionMode):
    """Records the first call that belongs in train mode only."""

    name = ""
    source = ""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if not self.name and _is_for_training(name, args, kwargs or {}):
            self.name = name
            self.source = users_line()
        return func(*args, **(kwargs or {}))


def training_operation_in_eval(trial: Trial) -> tuple[str, str] | None:
    """Returns the name and the line of a dropout or a batch norm that still trains in eval mode, if there is one."""
    search = _FindTrainingOperation()
    trial.attempt(EVAL_MODE, FORWARD_ONLY, under(lambda: search))
    return (search.name, search.source) if search.name else None


def _are_statistics_for_eval(trial: Trial, names: list[str]) -> bool:
    """Whether only eval mode reads these tensors, as it does running statistics. Then it must not also update them."""

    def shift(module: Any) -> None:
        for name, tensor in registered_tensors(module).items():
            if name in names and is_inexact(tensor.dtype):
                tensor.data = tensor.data + 1

    def reads_them(trial: Trial) -> bool:
        usual = trial.attempt(FORWARD_ONLY)
        shifted = trial.attempt(FORWARD_ONLY, changing(shift))
        return usual is None or shifted is None or difference(shifted, usual.only(OUTPUT), Fixed()) is not None

    return reads_them(trial.varied(EVAL_MODE)) and not reads_them(trial.varied(_TRAIN_MODE))


def keeps_running_statistics(trial: Trial) -> bool:
    """Whether a call in train mode updates buffers that only eval mode reads, as a batch norm does."""
    training = trial.varied(_TRAIN_MODE)
    seen = training.attempt(FORWARD_ONLY)
    written = [] if seen is None else written_buffers(training.module, seen)
    return bool(written) and _are_statistics_for_eval(trial, written)


def _moving_state(trial: Trial) -> str:
    """Describes the state that eval mode keeps from call to call. A cache, which changes no result, does not count."""
    evaluating = trial.varied(EVAL_MODE)
    module = evaluating.build()
    before = copied_state(module)
    try:
        first = evaluating.advance(module, NO_GRAD)
        second = evaluating.advance(module, NO_GRAD)
    except CheckFailed:  # The sample is for train mode alone.
        return ""
    after = registered_tensors(module)
    saved = module.state_dict().keys()
    moved = [
        name
        for name in changed_state(module, before)
        if name in saved and difference(observed(name, after[name]), observed(name, before[name]), Fixed())
    ]
    if moved:
        return "" if _are_statistics_for_eval(trial, moved) else listed(map(repr, moved))
    return "state outside the state_dict" if difference(second, first.only(OUTPUT), Fixed()) else ""


def warns_of_moving_state(trial: Trial) -> bool:
    """For a lenient entry whose state moves in eval mode by design, records a warning and returns True.

    Examples are a centre that follows the targets, a memory bank, and weights that the first batch initialises.
    """
    if not trial.entry.lenient or not (state := _moving_state(trial)) or training_operation_in_eval(trial):
        return False
    warning = CheckFailed(f"a call in eval mode changes {state}, so results depend on earlier calls")
    warning.advise("if that is on purpose,", "deterministic_eval=False")
    warning.cause = f"{trial.entry.name}: state moves in eval mode"
    trial.warn(warning)
    return True
