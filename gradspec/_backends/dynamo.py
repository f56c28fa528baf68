"""torch.compile, AOTAutograd and export."""

from __future__ import annotations

import contextlib
import importlib
import io
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradspec._backends.modes import sparing_compilations
from gradspec._backends.process_state import setting_variable
from gradspec._core.errors import Exceptions, Unavailable, summarize

#: What torch otherwise imports at the first dispatch mode, meta tensor, compilation or export. That takes seconds.
LOADED_LATE = (
    "torch._dynamo",
    "torch._dynamo.backends.debugging",
    "torch._dynamo.repro.after_dynamo",
    "torch._dynamo.repro.after_aot",
    "torch._inductor.lowering",
    "torch._inductor.pattern_matcher",
    "torch.export._trace",
    "torch.export.pt2_archive",
    "networkx",
)
_LONGEST_REASON = 250
Backend = str | Callable[..., Any]


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """A context without the compilers' logging. They log each rejection in full, and the result says it in a line."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


@contextlib.contextmanager
def fresh_compiler(backend: Backend) -> Iterator[None]:
    """A context with empty compiler caches, and with the settings that torch_xla's import changes put back."""
    import torch._dynamo

    with contextlib.ExitStack() as stack:
        stack.enter_context(quiet())
        stack.enter_context(
            torch._dynamo.config.patch(
                automatic_dynamic_shapes=True,
                specialize_float=backend == "openxla",
                suppress_errors=False,
                run_gc_after_compile=False,
            )
        )
        stack.enter_context(sparing_compilations())
        if backend == "inductor":
            import torch._inductor.config

            stack.enter_context(torch._inductor.config.patch(fallback_random=True, compile_threads=1))
        torch._dynamo.reset()
        torch._dynamo.utils.counters["graph_break"].clear()
        stack.callback(torch._dynamo.reset)
        yield


def require_working_inductor(place: torch.device) -> None:
    """Raise Unavailable if Inductor cannot compile anything here, as without a C++ compiler or Triton."""
    try:
        with fresh_compiler("inductor"):
            torch.compile(lambda x: x + 1)(torch.ones(2, device=place))
    except Exception as error:
        raise Unavailable(f"Inductor does not work here: {summarize(error)}") from error


def preload() -> None:
    """Import the compilers without starting CUDA's driver, so that a fork of this process can still use the GPU."""
    # Asking whether CUDA is available starts the driver. On torch 2.9 and 2.10 Inductor asks when it is imported, to
    # choose the timer for autotuning, so that choice is made for it. Any other question goes to NVML where it can.
    with (
        setting_variable("TORCHINDUCTOR_USE_EXPERIMENTAL_BENCHMARKER", "0"),
        setting_variable("PYTORCH_NVML_BASED_CUDA_CHECK", "1"),
    ):
        for name in LOADED_LATE:
            with contextlib.suppress(ImportError):  # Releases differ.
                importlib.import_module(name)


def backend_names() -> list[str]:
    return torch.compiler.list_backends(exclude_tags=())


class Counting:
    """A backend that wraps another, and counts the graphs that it compiles and the times that one runs."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.compiled = 0
        self.ran = 0

    def __call__(self, graph: Any, example_inputs: Any) -> Callable[..., Any]:
        from torch._dynamo.backends.registry import lookup_backend

        inner = lookup_backend(self.backend)(graph, example_inputs)
        self.compiled += 1

        def run(*args: Any) -> Any:
            self.ran += 1
            return inner(*args)

        return run


def mark_dynamic(tensor: Tensor, axis: int) -> None:
    """Hint that an axis is dynamic. A module that fixes its size is then compiled for each size, and does not raise."""
    torch._dynamo.maybe_mark_dynamic(tensor, axis)


def compiled(module: nn.Module, backend: Counting, **options: Any) -> Callable[..., Any]:
    """Return a compiled function that calls the module, so that the module's hooks are compiled too."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return module(*args, **kwargs)

    return torch.compile(call, backend=backend, **options)


def graph_breaks() -> list[str]:
    """Return the reason for each graph break since `fresh_compiler`, as its title and its explanation."""
    reasons = []
    for text in torch._dynamo.utils.counters["graph_break"]:
        lines = [line.strip().removeprefix("Explanation: ") for line in text.strip().splitlines()[:2]]
        reasons.append(": ".join(lines)[:_LONGEST_REASON])
    return reasons


def separate_graphs(module: nn.Module, places: dict[str, Tensor], made: list[str]) -> Callable[..., Any]:
    """Runs AOTAutograd's forward and backward graphs as they are. Appends the name of each to `made`.

    `places` holds the module's parameters and buffers.
    """
    from torch._functorch.aot_autograd import aot_function, make_boxed_func

    def compiler(name: str) -> Any:
        def keep(graph: Any, _inputs: Any) -> Any:
            made.append(name)
            return make_boxed_func(graph)

        return keep

    by_id = {id(tensor): tensor for tensor in places.values()}  # A tied weight is one input of the graphs.
    weights = list(by_id.values())
    positions = {name: list(by_id).index(id(tensor)) for name, tensor in places.items()}

    def function(weights: list[Tensor], tensors: tuple[Tensor, ...]) -> Any:
        named = {name: weights[position] for name, position in positions.items()}
        return torch.func.functional_call(module, named, tensors, tie_weights=False)

    by_grad_mode = {mode: aot_function(function, compiler("forward"), compiler("backward")) for mode in (True, False)}
    return lambda *tensors: by_grad_mode[torch.is_grad_enabled()](weights, tensors)


def export(module: nn.Module, tensors: Sequence[Tensor]) -> Any:
    """Export the module in non-strict mode, on new leaves with the tensors' values."""
    leaves = tuple(tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors)
    return torch.export.export(module, leaves, strict=False)


def reloaded(program: Any) -> Any:
    """Return the exported program after saving and loading it."""
    torch.export.save(program, buffer := io.BytesIO())
    return torch.export.load(io.BytesIO(buffer.getvalue()))


def own_errors() -> Exceptions:
    """Return the exception types that dynamo raises while it traces, before any backend has seen a graph."""
    from torch._dynamo import exc

    return exc.InternalTorchDynamoError, exc.Unsupported
