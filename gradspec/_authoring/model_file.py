"""The recording of one model as a file of entries."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

import torch

from gradspec._authoring.entry_file import Draft, Sample, entry_file
from gradspec._authoring.facts import padding_rows
from gradspec._authoring.portable import PortableWriter, portable_call
from gradspec._authoring.recording import Recorded, Use
from gradspec._authoring.source import Inexpressible
from gradspec._core.calls import FunctionInput, copy_call, invoke
from gradspec._core.errors import UsageError
from gradspec._core.signatures import signature_of
from gradspec._modules.cloning import clone_module
from gradspec._spec.entry import name_of


def _expressible_call(use: Use, omissions: list[str]) -> FunctionInput:
    """Without the optional keyword arguments that have no source, such as a cache, if it runs without them."""
    unset = {name for name, each in signature_of(use.module.forward).parameters.items() if each.default is None}
    given = {name: value for name, value in use.call.kwargs.items() if value is not None or name not in unset}
    left_out: dict[str, str] = {}
    call = FunctionInput(*use.call.args, **PortableWriter().keywords_with_source(given, left_out))
    with contextlib.suppress(Exception), torch.no_grad():
        if left_out:
            invoke(clone_module(use.module), copy_call(call))
        omissions += [f"{use.path}: the argument {name} is left out, since {why}" for name, why in left_out.items()]
        return call
    return use.call


def _sample(use: Use, omissions: list[str]) -> Sample:
    writer = PortableWriter()
    writer.named(type(use.module))
    if use.constructor is None:
        raise Inexpressible("its constructor arguments could not be worked out; `gradspec record -- SCRIPT` sees them")
    options = {"desc": writer.value(use.path)}
    if rows := padding_rows(use.module):
        options["custom_gradients"] = writer.value(rows)
    return Sample(portable_call(use.constructor), portable_call(_expressible_call(use, omissions)), options)


def model_file(recording: Iterable[Recorded]) -> tuple[str, list[str]]:
    """The source, and a line for each thing that it leaves out."""
    writer = PortableWriter()
    omissions: list[str] = []
    drafts = []
    for found in recording:
        samples = []
        for use in found.uses:
            try:
                samples.append(_sample(use, omissions))
            except (Inexpressible, RecursionError) as reason:
                omissions.append(f"{use.path or 'the model'} ({found.name}) is left out: {reason}")
        if samples:
            kind = type(found.uses[0].module)
            options = {key: writer.value(value) for key, value in found.options.items()}
            drafts.append(Draft(name_of(kind), kind.__module__, writer.named(kind), samples, options))
    if not drafts:
        raise UsageError(f"no submodule could be written as source: {omissions[0]}")
    remarks = list(omissions)
    if any("laws" in draft.options for draft in drafts):
        remarks.append("The laws are suggestions: they held on the recorded calls. Keep those that are meant to.")
    return entry_file(drafts, "recorded by `gradspec record`", remarks), omissions
