"""Known bugs of torch's own operations, and how to tell whether one of them explains a failure.

A module that calls such an operation may have a bug of its own too. So the failure is attributed to torch only if the
whole check passes once the operation is replaced with an equivalent that does not have the bug.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from gradspec._backends.modes import FunctionMode
from gradspec._checks.shared.leniency import report_explained
from gradspec._core.errors import CheckFailed, NoVerdict
from gradspec._core.tensors import contiguous, detached_copy, in_layout_of, is_plain
from gradspec._core.user_code import users_line
from gradspec._engine import Trial
from gradspec._engine.variants.variant import FORWARD_ONLY, under


@attrs.frozen
class TorchBug:
    """A bug in some of torch's functions, with a way around it."""

    description: str
    #: The names of the functions that have it.
    functions: tuple[str, ...]
    #: Takes the function and its arguments, and computes the same result without the bug.
    workaround: Callable[..., Any]


def _weight_norm_from_basic_operations(_function: Any, v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


def _changing_tensors(change: Callable[[Tensor], Tensor], function: Any, args: Any, kwargs: Any) -> Any:
    """Calls the function with `change` applied to each tensor argument."""

    def changed(value: Any) -> Any:
        return change(value) if isinstance(value, Tensor) and is_plain(value) else value

    return function(*map(changed, args), **{name: changed(value) for name, value in kwargs.items()})


def _with_batch_axis_first(function: Any, *args: Any, **kwargs: Any) -> Any:
    # vmap's rule for unsqueeze moves the mapped axis to the front.
    return _changing_tensors(lambda tensor: tensor.unsqueeze(0).squeeze(0), function, args, kwargs)


def _contiguous_argument(tensor: Tensor) -> Tensor:
    """Returns the tensor in contiguous form. Its gradient still comes back in the tensor's own layout."""
    if tensor.dim() == 1 and tensor.is_contiguous():  # No copy, since the function may update running statistics.
        return tensor
    # With an axis of size 1, `contiguous()` may keep strides that a kernel still takes for channels-last.
    result = contiguous(tensor)
    if result.requires_grad:
        result.register_hook(lambda gradient: None if gradient is None else in_layout_of(tensor, gradient))
    return result


def _with_contiguous_tensors(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls the function with contiguous arguments, and gives its backward a contiguous cotangent.

    The result keeps the layout that it would have had. Otherwise the module's own code around the function would no
    longer meet that layout, and its bugs would be taken for torch's.
    """
    usual = None
    with contextlib.suppress(RuntimeError):  # Copies keep running statistics from being updated twice.
        usual = _changing_tensors(detached_copy, function, args, kwargs)
    result = _changing_tensors(_contiguous_argument, function, args, kwargs)
    if not isinstance(result, Tensor):
        return result
    if result.requires_grad:
        result.register_hook(lambda cotangent: None if cotangent is None else contiguous(cotangent))
    return in_layout_of(usual, result) if isinstance(usual, Tensor) else result


def _with_contiguous_tensors_in_bfloat16(function: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if x.dtype != torch.bfloat16:
        return function(x, *args, **kwargs)
    return _with_contiguous_tensors(function, x, *args, **kwargs)


def _standardized(x: Tensor, axes: list[int], eps: float) -> Tensor:
    centred = x - x.mean(axes, keepdim=True)
    return centred * (centred.square().mean(axes, keepdim=True) + eps).rsqrt()


def _scaled_and_shifted(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int]) -> Tensor:
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


def _layer_norm_from_basic_operations(
    _function: Any,
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *_: Any,
) -> Tensor:
    axes = list(range(-len(normalized_shape), 0))
    return _scaled_and_shifted(_standardized(x, axes, eps), weight, bias, normalized_shape)


def _batch_norm_from_basic_operations(function: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Also instance norm. It needs the keywords with which `torch.nn.functional` passes its arguments on."""
    if not kwargs.get("training") and not kwargs.get("use_input_stats"):
        return function(x, *args, **kwargs)
    axes = [0] * (function.__name__ == "batch_norm") + list(range(2, x.dim()))
    channels = [-1] + [1] * (x.dim() - 2)
    return _scaled_and_shifted(_standardized(x, axes, kwargs["eps"]), kwargs["weight"], kwargs["bias"], channels)


def _householder_product_from_basic_operations(_function: Any, reflectors: Tensor, tau: Tensor) -> Tensor:
    rows, columns = reflectors.shape[-2:]
    result = torch.eye(rows, columns, dtype=reflectors.dtype, device=reflectors.device)
    vectors = reflectors.tril(-1) + result
    for index in reversed(range(tau.shape[-1])):
        vector = vectors[..., index : index + 1]
        result = result - tau[..., index, None, None] * vector @ (vector.mH @ result)
    return result


def _solve_by_inverse(function: Any, matrix: Tensor, right_side: Tensor, **kwargs: Any) -> Tensor:
    is_vector = right_side.shape == matrix.shape[:-1] or right_side.dim() == 1
    if kwargs or is_vector:
        return function(matrix, right_side, **kwargs)
    return torch.linalg.inv(matrix) @ right_side


def _behind_log_softmax(function: Any, log_probs: Tensor, *args: Any, **kwargs: Any) -> Any:
    return function(log_probs.log_softmax(-1), *args, **kwargs)


FIRST_ORDER_BUGS = (
    TorchBug("the gradient of ctc_loss is right only behind a log_softmax", ("ctc_loss",), _behind_log_softmax),
)
SECOND_ORDER_BUGS = (
    TorchBug(
        "the backward of weight_norm treats the norm as a constant, so its second derivative is wrong",
        ("_weight_norm",),
        _weight_norm_from_basic_operations,
    ),
)
FORWARD_TWICE_BUGS = (
    TorchBug(
        "forward mode applied twice to layer_norm gives a wrong second derivative",
        ("layer_norm",),
        _layer_norm_from_basic_operations,
    ),
    TorchBug(
        "forward mode applied twice to batch_norm or instance_norm gives a wrong second derivative",
        ("batch_norm", "instance_norm"),
        _batch_norm_from_basic_operations,
    ),
    TorchBug(
        "forward mode applied twice to householder_product gives a wrong second derivative",
        ("linalg_householder_product",),
        _householder_product_from_basic_operations,
    ),
    TorchBug(
        "forward mode applied twice to linalg.solve gives a wrong second derivative",
        ("linalg_solve",),
        _solve_by_inverse,
    ),
)
VMAP_BUGS = (
    TorchBug(
        "vmap's rule for grid_sample is wrong unless the mapped axis comes first",
        ("grid_sample", "grid_sampler", "grid_sampler_2d", "grid_sampler_3d"),
        _with_batch_axis_first,
    ),
)
LAYOUT_BUGS = (
    TorchBug(
        "on some processors, a convolution in bfloat16 gives a wrong gradient for a channels-last weight",
        ("conv1d", "conv2d", "conv3d"),
        _with_contiguous_tensors_in_bfloat16,
    ),
    TorchBug(
        "the backward of batch_norm and instance_norm misreads some tensors that are not contiguous",
        ("batch_norm", "instance_norm"),
        _with_contiguous_tensors,
    ),
    TorchBug(
        "the backward of nll_loss raises for an image that is not contiguous",
        ("nll_loss", "cross_entropy"),
        _with_contiguous_tensors,
    ),
    TorchBug(
        "the backward of max_unpool raises for indices that are not contiguous",
        ("max_unpool1d", "max_unpool2d", "max_unpool3d"),
        _with_contiguous_tensors,
    ),
    TorchBug(
        "max_pool3d raises for a channels-last input without a batch axis", ("max_pool3d",), _with_contiguous_tensors
    ),
)


class WorkAround(FunctionMode):
    """Replaces the functions that have these bugs, and records the user's line that first calls each."""

    def __init__(self, bugs: tuple[TorchBug, ...]) -> None:
        super().__init__()
        self._bugs = {name: bug for bug in bugs for name in bug.functions}
        self.lines: dict[TorchBug, str] = {}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        bug = self._bugs.get(getattr(func, "__name__", ""))
        if bug is None:
            return func(*args, **(kwargs or {}))
        if bug not in self.lines:
            self.lines[bug] = users_line()
        return bug.workaround(func, *args, **(kwargs or {}))


def _report_bug(trial: Trial, failure: CheckFailed, description: str) -> None:
    explanation = f"this is a known bug of torch's, not of the module: {description}"
    failure.suggestion = ""
    report_explained(trial, failure, explanation, cause=f"torch: {description}")


def run_naming_torch_bugs(trial: Trial, check: Callable[[Trial], None], bugs: tuple[TorchBug, ...]) -> None:
    """Runs the check. If it fails only because of one of these bugs, the failure says so, or is a warning."""
    try:
        return check(trial)
    except CheckFailed as raised:
        failure = raised
    search = WorkAround(bugs)
    trial.probing.attempt(FORWARD_ONLY, under(lambda: search))
    for bug, line in search.lines.items():
        try:
            with WorkAround((bug,)):
                check(trial.varied())
        except CheckFailed as other:
            if trial.entry.lenient:  # Torch's bug may have hidden this one, which is the one to fix.
                failure = other
            continue
        except NoVerdict:
            continue
        failure.locate(source=failure.place.source or line)
        return _report_bug(trial, failure, bug.description)
    raise failure


@contextlib.contextmanager
def _without_attention_fast_path() -> Iterator[None]:
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def run_naming_fast_path_bugs(trial: Trial, check: Callable[[Trial], None]) -> None:
    """Runs the check. If it fails only on the inference fast path of torch's transformer layers, it says so."""
    try:
        return check(trial)
    except CheckFailed as raised:
        failure = raised
    if not any(isinstance(layer, torch.nn.TransformerEncoderLayer) for layer in trial.module.modules()):
        raise failure
    try:
        with _without_attention_fast_path():
            check(trial.varied())
    except (CheckFailed, NoVerdict):
        raise failure from failure.__cause__
    _report_bug(trial, failure, "without gradients, TransformerEncoder takes a fast path that treats masks differently")
