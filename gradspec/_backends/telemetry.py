"""Turns off what the compilers measure and log about themselves. That is a quarter of a small compilation."""

from __future__ import annotations

import contextlib
import importlib
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

#: By module, the functions whose results only go into logs, each with what it may return instead.
_MEASUREMENTS: dict[str, dict[str, object]] = {
    # It flushes the processor's cache before each reading.
    "torch._dynamo.guards": {"profile_guard_manager": 0},
    # It tokenises each source file that a trace passes through.
    "torch._dynamo.symbolic_convert": {"get_funcname": None},
    "torch._dynamo.utils": {
        "_get_dynamo_config_for_logging": None,
        "_scrubbed_inductor_config_for_logging": None,
        "_functorch_config_for_logging": None,
    },
}


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """A name that this release of torch lacks is left alone."""
    if not hasattr(owner, name):
        yield
        return
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def without_telemetry() -> Iterator[None]:
    import torch._functorch.aot_autograd as aot_autograd
    import torch._functorch.config

    with contextlib.ExitStack() as stack:
        for module, results in _MEASUREMENTS.items():
            for name, result in results.items():
                stack.enter_context(_replaced(importlib.import_module(module), name, lambda *_, given=result: given))
        if not os.environ.get("TORCH_TRACE"):  # While it has a handler, every graph is printed for it.
            stack.enter_context(_replaced(logging.getLogger("torch.__trace"), "handlers", []))
            always_off = property(lambda _config: False, lambda _config, _value: None)
            stack.enter_context(_replaced(aot_autograd.AOTConfig, "enable_log", always_off))
        if not torch._functorch.config.functionalize_rng_ops:  # Nothing else reads its state.
            stack.enter_context(_replaced(aot_autograd, "PhiloxStateTracker", contextlib.nullcontext))
        yield
