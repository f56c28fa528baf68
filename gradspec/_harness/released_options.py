"""The keywords that `Trial.observe` took in release 0.1. Each now has a method of `Trial`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import nn

from gradspec._backends.draws import math_attention
from gradspec._core.calls import FunctionInput
from gradspec._harness.observer import Context

Method = TypeVar("Method", bound=Callable[..., Any])

_METHODS: dict[str, Callable[[Any, Any], Any]] = {
    "device": lambda trial, device: trial.on(device),
    "replica": lambda trial, replica: trial.on(trial.device, replica),
    "replayable": lambda trial, _: trial.recording_draws(),
    "draws_of": lambda trial, observation: trial.replaying(observation),
    "input_layout": lambda trial, layout: trial.with_layout(inputs=layout),
    "cotangent_layout": lambda trial, layout: trial.with_layout(cotangents=layout),
    "plain_attention": lambda trial, _: trial.under(math_attention),
    "afterwards": lambda trial, extras: trial.with_extras(extras),
}


def _run_under(context: Context, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with context():
        return run(*args, **kwargs)


def accepts_released_options(observe: Method) -> Method:
    @functools.wraps(observe)
    def translated(trial: Any, module: nn.Module, call: FunctionInput | None = None, **options: Any) -> Any:
        for name, method in _METHODS.items():
            if value := options.pop(name, None):
                trial = method(trial, value)
        if context := options.pop("forward_context", None):
            options["run"] = functools.partial(_run_under, context, options.get("run") or module)
        if not options.pop("backward", True) and options.get("order") != 0:
            options["order"] = None
        options.pop("prefix", None)
        return observe(trial, module, call, **options)

    return cast(Method, translated)
