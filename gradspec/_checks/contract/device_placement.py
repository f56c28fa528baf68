"""`device_placement`: tensors that would be left on the CPU when the module runs on a GPU."""

from __future__ import annotations

import contextlib
import inspect
import linecache
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor, nn

from gradspec._backends.modes import uncompiled
from gradspec._backends.registry import SIMULATED, using_device
from gradspec._backends.simulated.device import recovering
from gradspec._backends.simulated.origins import TraceCpuTensors
from gradspec._backends.simulated.rules import (
    is_gradient_on_cpu,
    is_placement_error,
    misplaced_tensor,
    wants_argument_on_cpu,
)
from gradspec._checks.registry import register_check
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, argument_names, call_tensors, invoke, map_arguments
from gradspec._core.errors import CheckFailed, NotApplicable, Unavailable, UsageError, causes, within
from gradspec._core.function_module import FunctionMaker
from gradspec._core.tensors import has_information, is_plain
from gradspec._core.user_code import users_frames
from gradspec._engine import Trial
from gradspec._engine.observation import Observation
from gradspec._engine.variants.variant import Variant
from gradspec._modules.attributes import held, plain_tensors, plain_values, registered_tensors
from gradspec._modules.cpu_inputs import keep_on_cpu
from gradspec._spec.entry import ModuleInfo
from gradspec._workers.serving import is_worker

# Code that moves a tensor only if the device is CUDA by name. It may be right on a GPU, and cannot be on a stand-in.
_MOVES_TO_CUDA = re.compile(r"""\.cuda\(|cuda\.\w+Tensor|(\.to\(|device\s*=\s*|device\()f?["']cuda""")
_CHOOSES_CUDA_IF_AVAILABLE = re.compile(r"""["']cuda(:\d)?["']\)?\s+if\s""")


class _Pass(NamedTuple):
    """One call of the module. `training` is None for the modes that it was built with."""

    training: bool | None
    #: 1 for forward and backward, 0 for forward without gradients.
    order: int

    @property
    def label(self) -> str:
        return {None: "", True: "in train mode", False: "in eval mode"}[self.training]


def _lacks_accelerator(entry: ModuleInfo) -> str | None:
    return None if entry.supported_dtypes("cuda") else "the entry has no dtypes for cuda"


def _passes(trial: Trial) -> list[_Pass]:
    """Return the case's own step, and the other mode as programs use it: training with gradients, eval without."""
    own = _Pass(None, order=1)
    if isinstance(trial.entry.module_cls, FunctionMaker):
        return [own]
    has_case_for_each_mode = trial.entry.train_and_eval_differ
    if trial.training:
        return [own] if has_case_for_each_mode else [own, _Pass(False, order=0)]
    without_gradients = _Pass(None, order=0)
    if trial.constructor.is_instance:
        return [own, without_gradients, _Pass(True, order=1)]
    return [own, without_gradients]


@contextlib.contextmanager
def _in_mode(module: nn.Module, training: bool | None) -> Iterator[None]:
    modes = {layer: layer.training for layer in module.modules()}
    if training is not None:
        module.train(training)
    try:
        yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode


def _call(trial: Trial, module: nn.Module, call_pass: _Pass, order: int | None) -> Observation:
    """Call the module on the trial's device, and let it keep whatever it caches."""
    place = trial.case.place

    def moved(argument: Any) -> Any:
        if isinstance(argument, nn.Module):
            return argument.to(place)
        return place if isinstance(argument, torch.device) else argument

    def run(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("device") == "cpu":
            kwargs["device"] = str(place)
        return invoke(module, map_arguments(moved, FunctionInput(*args, **kwargs)))

    with within(call_pass.label), _in_mode(module, call_pass.training):
        return trial.observe(module, run=run, order=order, keep_state=True)


def _holdings(module: nn.Module) -> tuple[Any, ...]:
    """Return something that changes when the module caches or registers a tensor, or sets a flag."""
    objects = {path: id(value) for path, value in held(module)}
    return objects, list(registered_tensors(module)), plain_values(module)


def _made_by_caller(trial: Trial, tensor: Tensor) -> bool:
    """Whether the tensor is one of the constructor's arguments, or a copy of one."""
    given = [argument for argument in call_tensors(trial.sample.constructor_input) if is_plain(argument)]
    return any(argument.shape == tensor.shape and torch.equal(argument.to(tensor), tensor) for argument in given)


def _has_unmovable_argument(call: FunctionInput) -> bool:
    """Whether forward gets a generator, a function or an opaque object, whose tensors nothing here can move."""
    arguments = [leaf.value for leaf in trees.leaves((call.args, call.kwargs))]
    if any(isinstance(argument, torch.Generator) or inspect.isfunction(argument) for argument in arguments):
        return True
    return bool(trees.holders_of_hidden_tensors(arguments))


def _function_source(place: str) -> str:
    """Return the text of the function around `file:number`."""
    file, _, number = place.rpartition(":")
    lines = linecache.getlines(file)
    starts = [index for index, line in enumerate(lines[: int(number)]) if line.lstrip().startswith("def ")]
    return "".join(inspect.getblock(lines[starts[-1] :])) if starts else ""


def _is_written_for_cuda(origin: str, error: BaseException) -> bool:
    """Whether the function that made or used the CPU tensor would have moved it on a machine with CUDA."""
    uses = [f"{frame.filename}:{frame.lineno}" for frame in users_frames(error)[-1:]]
    for place in filter(None, [origin, *uses]):
        source = _function_source(place)
        if _MOVES_TO_CUDA.search(source):
            return True
        # A global `device = "cuda" if torch.cuda.is_available() else "cpu"` is the CPU on this machine alone.
        file_text = "".join(linecache.getlines(place.rpartition(":")[0]))
        if _CHOOSES_CUDA_IF_AVAILABLE.search(file_text) and re.search(
            r"(\.to\(|device\s*=\s*)(self\.)?device\b", source, re.I
        ):
            return True
    return False


@attrs.define
class _Placement:
    """Runs one case on the simulated device, and tells the module's bugs from the limits of that device."""

    on_cpu: Trial
    on_device: Trial
    #: The passes that work on the CPU. Only those say anything about the device.
    passes: list[_Pass] = attrs.Factory(list)
    #: The module of the latest run.
    module: nn.Module | None = None

    def called_on_cpu(self) -> tuple[nn.Module, bool]:
        """Return a module after each pass on the CPU, and whether it has kept anything from them."""
        module = self.on_cpu.build()
        before = _holdings(module)
        self.passes = []
        for call_pass in _passes(self.on_cpu):
            try:
                _call(self.on_cpu, module, call_pass, order=None if call_pass.order else 0)
            except CheckFailed as failure:
                if not self.passes:
                    raise Unavailable(f"it raises on the CPU too, which `forward` reports: {failure.summary}") from None
                self.on_cpu.waive("mode_raises_on_cpu", f"not tried {failure.headline}")
            else:
                self.passes.append(call_pass)
        return module, _holdings(module) != before

    def run(self, module: nn.Module) -> list[Observation]:
        """Run each pass on the device."""
        self.module = module
        return [_call(self.on_device, module, call_pass, call_pass.order) for call_pass in self.passes]

    def run_all(self) -> list[Observation]:
        """Run a new module on the device, and one that was called on the CPU before it was moved."""
        self.module = None
        called, has_kept_something = self.called_on_cpu()
        if not has_kept_something:  # It is as good as a new one.
            return self.run(self.on_device.move(called))
        seen = self.run(self.on_device.build())
        with within("after a call on the CPU"):
            self.run(self.on_device.move(called))
        return seen

    def traced(self) -> tuple[TraceCpuTensors, CheckFailed | None, list[Observation]]:
        """Run it all again, this time recording where each CPU tensor comes from. That is several times slower."""
        with TraceCpuTensors() as trace:
            try:
                return trace, None, self.run_all()
            except CheckFailed as failure:
                return trace, failure, []

    def works_with(self, module: nn.Module) -> bool:
        try:
            self.run(module)
        except CheckFailed:
            return False
        return True

    def report(self, first_failure: CheckFailed) -> None:
        """Raise the failure with its cause and place. For a lenient entry, only warn of a broken convention."""
        if not any(map(is_placement_error, causes(first_failure.__cause__))):
            raise Unavailable(f"the simulated device cannot run it: {first_failure.summary}")
        trace, failure, _ = self.traced()
        failure = failure or first_failure
        error = failure.__cause__ or failure
        tensor = misplaced_tensor(error)
        if tensor is None and is_gradient_on_cpu(error):  # Autograd checks a gradient as soon as backward returns it.
            tensor = trace.latest
        origin = "" if tensor is None else trace.line_of(tensor)
        root = None if tensor is None else trace.root_of(tensor)
        attributes = plain_tensors(self.module) if self.module is not None else {}
        name = next((name for name, kept in attributes.items() if kept is tensor or trace.root_of(kept) is root), "")
        if _is_written_for_cuda(origin, error):
            raise Unavailable(f"it moves tensors to CUDA by name, so only a GPU can judge this: {failure.summary}")
        if not origin and not name and _has_unmovable_argument(self.on_cpu.call):
            raise Unavailable(f"an argument of forward cannot be moved to a device: {failure.summary}")

        if name:
            failure.details.append(f"the CPU tensor is in the plain attribute {name!r}, which .to() does not move")
        if origin:
            use = failure.place.source
            if use and use.partition(", in ")[0] != origin:
                failure.details.append(f"the CPU tensor is used at {use}, and made at the line below")
            failure.locate(source=origin)
        if root is not None and _made_by_caller(self.on_cpu, root):
            failure.details.append("it is an argument of the constructor; keep it with register_buffer")
        elif not self._wants_inputs_on_cpu(failure) and not self._wants_device_argument(failure, bool(name)):
            raise failure
        self.on_cpu.fail_unless_lenient(failure)

    def _wants_inputs_on_cpu(self, failure: CheckFailed) -> bool:
        """Whether it works if its integer inputs stay on the CPU, as lengths often must. If so, say that."""
        if not any(map(wants_argument_on_cpu, causes(failure.__cause__))):
            return False
        module = self.on_device.build()
        call = self.on_cpu.call
        arguments = zip(argument_names(module.forward, call), (*call.args, *call.kwargs.values()), strict=True)
        names = [name for name, value in arguments if getattr(value, "dtype", None) == torch.int64 and value.dim() == 1]
        if not names:
            return False
        keep_on_cpu(module, names, call)
        if not self.works_with(module):
            return False
        failure.advise("call .cpu() on it, or if callers must keep it on the CPU,", f"cpu_inputs={tuple(names)!r}")
        return True

    def _wants_device_argument(self, failure: CheckFailed, is_in_attribute: bool) -> bool:
        """Whether forward makes its tensors on the device that the constructor was given. If so, say that."""
        if is_in_attribute or not self.on_cpu.constructor.takes("device"):
            return False
        try:
            module = self.on_device.build(device=self.on_device.case.place)
        except (CheckFailed, UsageError):
            return False
        if not self.works_with(module):
            return False
        failure.details.append("it works if the constructor gets device=, but .to() does not change that attribute")
        return True

    def require_outputs_on_device(self, seen: Observation) -> None:
        """An output that was made on the CPU, and never on the device, raises in the next layer."""
        if not _cpu_outputs(seen):
            return
        trace, _, again = self.traced()
        if trace.has_transfers or not again:  # The module has called .cpu(), and means it.
            return
        for label, output in _cpu_outputs(again[0]).items():
            if origin := trace.line_of(output):
                failure = CheckFailed(f"{label} is on the CPU, while the inputs are on the device", tensor=label)
                failure.locate(source=origin)
                if not _is_written_for_cuda(origin, failure):
                    self.on_cpu.fail_unless_lenient(failure)


def _cpu_outputs(seen: Observation) -> dict[str, Tensor]:
    """Return the floating outputs on the CPU, if no floating output is on the device. Those beside one are records."""
    outputs = {leaf.label: leaf.value for leaf in trees.tensor_leaves(seen.result, "output")}
    floating = {label: output for label, output in outputs.items() if output.is_floating_point()}
    if not call_tensors(seen.arguments) or not all(output.is_cpu for output in floating.values()):
        return {}
    return {label: output for label, output in floating.items() if output.dim() > 0}


@register_check("device_placement", group="contract", devices="cpu_alone", dtypes="one", lacks=_lacks_accelerator)
def check_device_placement(trial: Trial) -> None:
    """After `.to(device)`, no tensor that forward or backward uses is left on the CPU.

    It needs no GPU. It runs in a worker process on the device `simulated`, which computes with CPU kernels under CUDA's
    rules: in both modes, and also after a call on the CPU. What that device cannot run is `unsupported`, and so is code
    that moves tensors to CUDA by name. It needs torch 2.10 or later.

    Catches: positions that are made without a device.

    Message:

        forward raised RuntimeError: Expected all tensors to be on the same device, but add got 'other' on cpu and other
        tensors on simulated:0

    Fix: Pass `device=x.device` where the tensor is made, or keep it with `register_buffer`. Key a cache by the device.
    """
    if not SIMULATED.is_available():
        raise Unavailable(f"it runs on the device `simulated`, and {SIMULATED.install_hint}")
    if not is_worker():
        raise Unavailable("it needs a worker process, since torch cannot forget the device `simulated`")
    # The worker may have run a backward before the device was installed, and then autograd has no thread for it.
    with using_device(SIMULATED), recovering(), torch.autograd.set_multithreading_enabled(False), uncompiled():
        placement = _Placement(trial, trial.on(SIMULATED).varied(Variant(stays_pending=True)))
        try:
            seen = placement.run_all()
        except CheckFailed as failure:
            return placement.report(failure)
        assert placement.module is not None
        if not call_tensors(trial.call) and not registered_tensors(placement.module):
            raise NotApplicable("neither the inputs nor the module have a tensor to put on a device")
        placement.require_outputs_on_device(seen[0])
        outputs = [output for observation in seen for output in observation.outputs.values()]
        trial.evidence.record(any(has_information(output.cpu()) for output in outputs))
