"""A recording as a file of entries."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Sequence

import torch

from gradspec._authoring.recording import Recorded, Use
from gradspec._authoring.source import Group, Inexpressible, Source, Writer, labelled, text
from gradspec._core.calls import FunctionInput, copy_call
from gradspec._core.errors import UsageError
from gradspec._core.plain_text import one_line
from gradspec._core.signatures import signature_of
from gradspec._modules.cloning import clone_module
from gradspec._spec.entry import name_of


def _expressible_call(use: Use, omissions: list[str]) -> FunctionInput:
    """Without the optional keyword arguments that have no source, such as a cache, if it runs without them."""
    parameters = signature_of(use.module.forward).parameters
    kept = {}
    dropped = []
    for name, value in use.call.kwargs.items():
        if value is None and name in parameters and parameters[name].default is None:
            continue
        try:
            Writer().value(value)
            kept[name] = value
        except Inexpressible as reason:
            if name in parameters and parameters[name].default is inspect.Parameter.empty:
                raise
            dropped.append(f"{use.path}: the argument {name} is left out, since {reason}")
    call = FunctionInput(*use.call.args, **kept)
    if not dropped:
        return call
    with contextlib.suppress(Exception), torch.no_grad():
        attempt = copy_call(call)
        clone_module(use.module)(*attempt.args, **attempt.kwargs)
        omissions += dropped
        return call
    return use.call


def _sample(writer: Writer, use: Use, call: FunctionInput) -> Source:
    if use.constructor is None:
        raise Inexpressible("its constructor arguments could not be worked out from its attributes")
    writer.named(type(use.module))
    parts = [
        writer.function_input(use.constructor),
        writer.function_input(call),
        labelled("desc=", writer.value(use.path)),
    ]
    declared = [labelled("custom_gradients=", writer.value(use.custom_gradients))] if use.custom_gradients else []
    return Group(f"{writer.own('ModuleInput')}(", [*parts, *declared])


def entry_file(recording: Sequence[Recorded]) -> tuple[str, list[str]]:
    """The source, and a line for each thing that it leaves out."""
    writer = Writer()
    omissions: list[str] = []
    entries = []
    for found in recording:
        samples = []
        for use in found.uses:
            try:
                call = _expressible_call(use, omissions)
                _sample(Writer(), use, call)  # A failure must leave no stray import behind.
                samples.append(_sample(writer, use, call))
            except Inexpressible as reason:
                omissions.append(f"{use.path or 'the model'} ({found.name}) is left out: {reason}")
        if samples:
            kind = type(found.uses[0].module)
            options = found.options | ({} if found.name == name_of(kind) else {"name": found.name})
            keywords = [labelled(f"{key}=", writer.value(value)) for key, value in options.items()]
            entries.append(
                Group(f"{writer.own('ModuleInfo')}(", [writer.named(kind), Group("samples=[", samples, "]"), *keywords])
            )
    if not entries:
        raise UsageError(f"no submodule could be written as source: {omissions[0]}")
    remarks = list(omissions)
    if any("laws" in found.options for found in recording):
        remarks.append("The laws are suggestions: they held on the recorded calls. Keep those that are meant to.")
    comments = "".join(f"# {one_line(line)}\n" for line in remarks)
    head = '"""Entries recorded by `gradspec record`. Add references and samples, and run them with `gradspec run`."""'
    return f"{head}\n\n{writer.preamble()}\n\n{comments}{text(Group('entries = [', entries, ']'))}\n", omissions
