"""The kernels of the simulated device. Nearly all apply CUDA's rules and then call the CPU's kernel."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from torch import Tensor

from gradspec._backends.simulated import memory, rules

_aten = torch.ops.aten
#: They change only sizes and strides, so the CPU's kernel works on a tensor of any device.
_VIEWS = frozenset({"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to"})
#: torch's generic kernels of these choose by the device's type, and have no branch for a new one.
_GENERIC_WITHOUT_OUR_BRANCH = frozenset({"convolution", "_convolution", "convolution_backward", "copy_"})
#: Allocation launches no kernel, so on CUDA it still works after a device-side assert.
_ALLOCATORS = frozenset({"empty", "empty_strided"})


@attrs.define
class DeviceState:
    """What the device remembers between kernels."""

    generator: torch.Generator = attrs.Factory(lambda: torch.Generator(memory.CPU))
    #: The first assertion that failed in a kernel. As on CUDA, every later kernel raises too.
    failed_assertion: str = ""

    def raise_if_failed(self) -> None:
        if self.failed_assertion:
            raise RuntimeError(f"device-side assert triggered on {memory.NAME}: {self.failed_assertion}")

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        """A context in which CPU kernels take their random numbers from the device's generator."""
        cpu_state = torch.get_rng_state()
        torch.set_rng_state(self.generator.get_state())
        try:
            yield
        finally:
            self.generator.set_state(torch.get_rng_state())
            torch.set_rng_state(cpu_state)


STATE = DeviceState()


@contextlib.contextmanager
def as_a_kernel() -> Iterator[None]:
    """A context that hides operators from modes, transforms, autocast and autograd, as a real kernel's work is."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
        torch._C._DisableAutocast(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield


class _Aliases:
    """Translates the arguments of one call to the CPU, and its results back to the device."""

    def __init__(self) -> None:
        #: By the id of each tensor that the CPU's kernel gets: that tensor, and the argument that it stands for.
        self.pairs: dict[int, tuple[Tensor, Tensor]] = {}

    def to_cpu(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            alias = memory.as_cpu(value) if memory.is_simulated(value) else value
            self.pairs[id(alias)] = alias, value
            return alias
        if isinstance(value, (list, tuple)):
            return [self.to_cpu(item) for item in value]
        return memory.CPU if isinstance(value, torch.device) else value

    def to_device(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.pairs[id(value)][1] if id(value) in self.pairs else memory.as_simulated(value)
        if isinstance(value, (list, tuple)):
            return type(value)(self.to_device(item) for item in value)
        return value

    def follow_resizes(self) -> None:
        for alias, tensor in self.pairs.values():
            if alias is not tensor:
                memory.follow_resize(tensor, alias)


class _CpuKernel:
    """Runs one operator for the device. What it needs of the schema is read once."""

    def __init__(self, operator: Any) -> None:
        self._operator = operator
        self._name = operator.overloadpacket.__name__
        formals = operator._schema.arguments
        self._argument_names = [formal.name for formal in formals]
        self._written = frozenset(formal.name for formal in formals if formal.alias_info and formal.alias_info.is_write)
        self._is_random = torch.Tag.nondeterministic_seeded in operator.tags
        # The dispatcher hands a Python kernel plain numbers where the caller gave them for tensors. Only some
        # operators take them back in that form.
        self._needing_tensors = []
        if not torch._C._should_allow_numbers_as_tensors(self._name):
            self._needing_tensors = [formal.name for formal in formals if str(formal.type) == "Tensor"]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._name not in _ALLOCATORS:
            STATE.raise_if_failed()
        arguments = dict(zip(self._argument_names, args, strict=False)) | kwargs
        aliases = _Aliases()
        with as_a_kernel():
            rules.require_one_device(self._name, arguments, self._written)
            on_cpu = {name: aliases.to_cpu(value) for name, value in arguments.items()}
            for name in self._needing_tensors:
                if isinstance(on_cpu.get(name), (int, float, complex)):
                    on_cpu[name] = torch.tensor(on_cpu[name], device=memory.CPU)
            result = self._compute(on_cpu)
            if self._written:
                aliases.follow_resizes()
            return aliases.to_device(result)

    def _compute(self, arguments: dict[str, Any]) -> Any:
        """Call the CPU's kernel. An error about the values of a tensor becomes a device-side assert."""
        try:
            with STATE.drawing() if self._is_random else contextlib.nullcontext():
                return self._operator(**arguments)
        except (IndexError, RuntimeError) as error:
            if rules.is_device_side_assert(error):
                STATE.failed_assertion = f"{self._name}: {error}"
                STATE.raise_if_failed()
            raise


_cpu_kernel = functools.cache(_CpuKernel)


def run_on_cpu(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The kernel of every operator that has no special one."""
    return _cpu_kernel(operator)(*args, **kwargs)


@functools.cache
def _operator(name: str) -> Any:
    """Return the aten overload with a name such as `add.Tensor`."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(_aten, packet), overload or "default")


def _run_named(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return run_on_cpu(_operator(name), *args, **kwargs)


def _view(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return _operator(name).redispatch(memory.CPU_KEYS, *args, **kwargs)


def _set(tensor: Tensor, source: Any = None, offset: Any = 0, shape: Any = None, strides: Any = ()) -> Tensor:
    """All overloads of `set_`."""
    with as_a_kernel():
        if source is None:
            source = memory.as_simulated(torch.empty(0, dtype=tensor.dtype, device=memory.CPU))
        if isinstance(source, Tensor):
            offset, shape, strides = source.storage_offset(), source.shape, source.stride()
            source = source.untyped_storage()
        if shape is None:
            shape = [source.nbytes() // tensor.element_size()]
        return memory.set_storage(tensor, source, offset, shape, strides)


def _zeros(shape: Any, **options: Any) -> Tensor:
    """Autograd's zero without memory cannot be aliased, so the device gets real zeros."""
    return run_on_cpu(_aten.zeros.default, shape, **options)


def _to_copy(tensor: Tensor, *, device: torch.device | None = None, **options: Any) -> Tensor:
    """Cast or transfer. torch's generic kernel would ask for pinned memory in a transfer that does not block."""
    STATE.raise_if_failed()
    with as_a_kernel():
        source = memory.as_cpu(tensor) if memory.is_simulated(tensor) else tensor
        if (device or tensor.device).type != memory.NAME:
            return _aten._to_copy.default(source, device=device, **options)
        return memory.as_simulated(_aten._to_copy.default(source, device=memory.CPU, **options))


def _histc(tensor: Tensor, *args: Any) -> Tensor:
    """Only CUDA's kernel takes integers. Mixtures of experts count their tokens with it."""
    if tensor.is_floating_point():
        return run_on_cpu(_aten.histc.default, tensor, *args)
    return run_on_cpu(_aten.histc.default, tensor.double(), *args).to(tensor.dtype)


_SPECIAL_KERNELS: dict[str, Callable[..., Any]] = {
    "histc": _histc,
    "set_": _set,
    "_efficientzerotensor": _zeros,
    "_to_copy": _to_copy,
}


def aten_kernels() -> Iterator[tuple[str, Callable[..., Any]]]:
    """Yield the name and the kernel of each aten operator for which the fallback `run_on_cpu` is not enough.

    torch prefers a generic kernel to a fallback. Where the CPU has a kernel of its own beside a generic one, the
    generic one is slower, and some only raise.
    """
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        packet = name.partition(".")[0]
        if namespace != "aten" or has_kernel(qualified, "CompositeImplicitAutograd"):
            continue
        if packet in _SPECIAL_KERNELS and not name.endswith("out"):
            yield name, _SPECIAL_KERNELS[packet]
        elif packet in _GENERIC_WITHOUT_OUR_BRANCH or has_kernel(qualified, "CPU"):
            yield name, functools.partial(_view if packet in _VIEWS else _run_named, name)
