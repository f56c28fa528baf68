"""What CUDA rejects and the CPU accepts. The rules follow torch's source; they were not compared with a GPU."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradspec._backends.simulated.memory import NAME
from gradspec._core.errors import causes

#: For each operator, the arguments that CUDA accepts on the CPU, since it copies them to the device itself.
_COPIED_ARGUMENTS = {
    "copy_": {"self", "src"},
    "index": {"indices"},
    "index_put_": {"indices"},
    "_index_put_impl_": {"indices"},
    "bernoulli_": {"p"},
    "_ctc_loss": {"targets", "input_lengths", "target_lengths"},
    "_ctc_loss_backward": {"targets", "input_lengths", "target_lengths"},
}
#: Elementwise operators read a CPU tensor with no dimensions as a number. Beside them, only these are known to reject
#: one; an operator that is not listed gets the benefit of the doubt.
_REJECTING_CPU_SCALARS = frozenset(
    {"cat", "stack", "_stack", "index_select", "gather", "index_add", "index_copy", "nll_loss_forward", "equal"}
)
#: Errors of CPU kernels about the values of a tensor. A CUDA kernel can report those only by a device-side assert.
_VALUE_ERRORS = re.compile(
    r"index out of range in self|index -?\d+ is out of bounds for dimension|Target -?\d+ is out of bounds|"
    r"index out of range: -?\d|out of range: tried to access index|out of DATA bounds|Index \d+ of input takes value|"
    r"elements of (input|target) should be between 0 and 1|probability tensor contains|Class values must be"
)
#: torch's errors for an argument that must stay on the CPU, such as the lengths of a packed sequence.
_WANTED_ON_CPU = r"should be a 1D CPU int64 tensor|to be on cpu"
#: The errors that torch's own code raises for a tensor on the wrong device, in the same way for any accelerator.
_PLACEMENT_ERRORS = re.compile(
    rf"{_WANTED_ON_CPU}|(on|at|have) the same device|expected device \S+ but got|device type tensor to numpy|"
    r"device type for generator|either on cpu or on the same|is not on the expected device"
)


def _mixed_devices(operator: str, argument: str, tensor: Tensor) -> RuntimeError:
    """Return CUDA's error for a CPU tensor beside tensors on the device. `misplaced_tensor` finds the tensor in it."""
    error = RuntimeError(
        f"Expected all tensors to be on the same device, but {operator} got {argument!r} on {tensor.device} "
        f"and other tensors on {NAME}:0"
    )
    vars(error)["misplaced_tensor"] = tensor
    return error


def misplaced_tensor(error: BaseException) -> Tensor | None:
    """Return the CPU tensor that a kernel of the device rejected with this error, or with one of its causes."""
    for cause in causes(error):
        if "misplaced_tensor" in vars(cause):
            return vars(cause)["misplaced_tensor"]
    return None


def require_one_device(operator: str, arguments: Mapping[str, Any], written: frozenset[str]) -> None:
    """Raise as CUDA would if an argument is on the CPU. `written` names the arguments that the operator writes to."""
    copied = _COPIED_ARGUMENTS.get(operator, ())
    for name, value in arguments.items():
        if isinstance(value, torch.Generator):
            raise RuntimeError(f"Expected a '{NAME}' device type for generator but found '{value.device.type}'")
        if name in copied:
            continue
        accepts_scalar = name not in written and operator not in _REJECTING_CPU_SCALARS
        for tensor in value if isinstance(value, (list, tuple)) else [value]:
            if isinstance(tensor, Tensor) and tensor.is_cpu and not (accepts_scalar and tensor.dim() == 0):
                raise _mixed_devices(operator, name, tensor)


def is_placement_error(error: BaseException) -> bool:
    """Whether the error says that a tensor is on the wrong device, as it would on CUDA."""
    return _PLACEMENT_ERRORS.search(str(error)) is not None


def is_gradient_on_cpu(error: BaseException) -> bool:
    """Whether autograd raised the error because a backward returned a CPU tensor for an input on the device."""
    return re.search(r"invalid gradient .* expected device \S+ but got cpu", str(error)) is not None


def wants_argument_on_cpu(error: BaseException) -> bool:
    """Whether the error says that a tensor on the device should have been on the CPU."""
    return re.search(_WANTED_ON_CPU, str(error)) is not None


def is_device_side_assert(error: Exception) -> bool:
    """Whether a CPU kernel's error would be a failed assertion inside a CUDA kernel."""
    return _VALUE_ERRORS.search(str(error)) is not None
