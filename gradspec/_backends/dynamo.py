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

from gradspec._core.errors import Exceptions

_LONGEST_REASON = 250
Backend = str | Callable[..., Any]


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """The compilers log every refusal in full, and the result already says it in a line."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


@contextlib.contextmanager
def fresh_compiler(backend: Backend) -> Iterator[None]:
    """No graph of another case is reused, and settings that torch_xla's import changes are as torch ships them."""
    import torch._dynamo
    import torch._functorch.config

    with contextlib.ExitStack() as stack:
        stack.enter_context(quiet())
        stack.enter_context(
            torch._dynamo.config.patch(
                automatic_dynamic_shapes=True, specialize_float=backend == "openxla", suppress_errors=False
            )
        )
        # Donated buffers forbid retain_graph, which every backward here asks for.
        stack.enter_context(torch._functorch.config.patch(donated_buffer=False))
        if backend == "inductor":
            import torch._inductor.config

            stack.enter_context(torch._inductor.config.patch(fallback_random=True, compile_threads=1))
        torch._dynamo.reset()
        torch._dynamo.utils.counters["graph_break"].clear()
        stack.callback(torch._dynamo.reset)
        yield


def preload() -> None:
    """Imports what torch otherwise loads at the first dispatch mode, meta tensor or compilation."""
    importlib.import_module("torch._dynamo")


def backend_names() -> list[str]:
    return torch.compiler.list_backends(exclude_tags=())


class Counting:
    """A back end that counts the graphs that it compiles, and the times that one runs."""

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


def compiled(module: nn.Module, backend: Counting, **options: Any) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return module(*args, **kwargs)

    return torch.compile(call, backend=backend, **options)


def graph_breaks() -> list[str]:
    """Each with the explanation that follows its title."""
    lines = [reason.strip().splitlines()[:2] for reason in torch._dynamo.utils.counters["graph_break"]]
    return [": ".join(line.strip().removeprefix("Explanation: ") for line in each)[:_LONGEST_REASON] for each in lines]


def separate_graphs(module: nn.Module, made: list[str]) -> Callable[..., Any]:
    """Runs AOTAutograd's forward and backward graphs as they are. Appends the name of each to `made`."""
    from torch._functorch.aot_autograd import aot_module, make_boxed_func

    def compiler(name: str) -> Any:
        def keep(graph: Any, _inputs: Any) -> Any:
            made.append(name)
            return make_boxed_func(graph)

        return keep

    by_grad_mode = {mode: aot_module(module, compiler("forward"), compiler("backward")) for mode in (True, False)}
    return lambda *tensors: by_grad_mode[torch.is_grad_enabled()](*tensors)


def export(module: nn.Module, tensors: Sequence[Tensor]) -> Any:
    leaves = tuple(tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors)
    return torch.export.export(module, leaves, strict=False)


def reloaded(program: Any) -> Any:
    torch.export.save(program, buffer := io.BytesIO())
    return torch.export.load(io.BytesIO(buffer.getvalue()))


def own_errors() -> Exceptions:
    """Those that dynamo raises while it traces, before any back end has seen a graph."""
    from torch._dynamo import exc

    return exc.InternalTorchDynamoError, exc.Unsupported
