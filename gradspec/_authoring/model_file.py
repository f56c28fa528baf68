"""The recording of one model as a file of entries."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence

import attrs

from gradspec._authoring.anonymous import AnonymousWriter
from gradspec._authoring.construction import weight_count
from gradspec._authoring.entry_file import Draft, Sample, entry_file
from gradspec._authoring.facts import declarations_of, suggestions_for
from gradspec._authoring.portable import PortableWriter, evaluated
from gradspec._authoring.pruning import pruned
from gradspec._authoring.recording import Seen
from gradspec._authoring.rehearsal import rehearsed
from gradspec._authoring.repeatable_run import outputs_of
from gradspec._authoring.source import Group, Inexpressible
from gradspec._core.calls import call_tensors
from gradspec._core.errors import UsageError, entry_code, listed
from gradspec._core.tensors import dense
from gradspec._core.user_code import is_own_file
from gradspec._modules.casting import own_dtype
from gradspec._modules.cloning import clone_module
from gradspec._modules.constructors import constructor_parameters
from gradspec._spec.entry import name_of

# In elements of weights and inputs.
_LARGEST_VARIED = 1_000_000


def _sample(use: Seen, omissions: list[str]) -> Sample:
    """Write one use of a submodule, without its data. Add a line to `omissions` for each argument that is left out."""
    kind = type(use.module)
    writer = AnonymousWriter()
    writer.named(kind)  # It raises for a class that cannot be imported.
    if use.constructor is None:
        raise Inexpressible("its constructor arguments could not be worked out; `gradspec record -- SCRIPT` sees them")
    dtype = own_dtype(use.module, use.call)
    inputs, left_out = writer.forward_input(use.module.forward, use.call)
    ordered_inputs, _ = AnonymousWriter(keeps_order=True).forward_input(use.module.forward, use.call)
    if ordered_inputs != inputs and not _gives_finite_values(use, inputs):
        inputs = ordered_inputs
    if left_out:
        with entry_code(f"without {listed(list(left_out))}, for which there is no source, forward"):
            outputs_of(clone_module(use.module), evaluated(inputs), dtype)
    omissions += [f"{use.path}: the argument {name} is left out, since {why}" for name, why in left_out.items()]
    init = writer.function_input(use.constructor, constructor_parameters(kind))
    size = weight_count(use.module) + sum(tensor.numel() for tensor in call_tensors(use.call))
    options = {"desc": use.path} | declarations_of(use.module)
    return pruned(kind, Sample(init, inputs, options, size=size, dtype=dtype))


def _gives_finite_values(use: Seen, inputs: Group) -> bool:
    try:
        outputs, _ = outputs_of(clone_module(use.module), evaluated(inputs), own_dtype(use.module, use.call))
    except Exception:
        return False
    return all(dense(output).isfinite().all() for output in outputs)


def model_drafts(recording: Iterable[tuple[type, list[Seen]]]) -> tuple[list[Draft], list[str]]:
    """Return a draft for each recorded class, and a line for each thing that is left out."""
    omissions: list[str] = []
    drafts = []
    for kind, uses in recording:
        samples = []
        for use in uses:
            try:
                samples.append(_sample(use, omissions))
            except (Inexpressible, RecursionError, UsageError) as reason:
                omissions.append(f"{use.path or 'the model'} ({name_of(kind)}) is left out: {reason}")
        if samples:
            options = suggestions_for([(use.module, use.call) for use in uses])
            subject = PortableWriter().named(kind)
            drafts.append(Draft(kind.__module__, name_of(kind), subject, samples, options, problem=""))
    if not drafts:
        raise UsageError(f"no submodule could be written as source: {omissions[0]}")
    return drafts, omissions


def is_worth_varying(draft: Draft) -> bool:
    """Return whether the class is the project's own, and small enough to be built a few hundred times."""
    file = getattr(sys.modules.get(draft.home), "__file__", None)
    return file is not None and is_own_file(file) and min(sample.size for sample in draft.samples) <= _LARGEST_VARIED


def with_varied_samples(draft: Draft) -> Draft:
    """Add samples with other options, since the recorded ones may hide a bug, as `dropout=0.0` does.

    This builds the class with guessed values, so it runs in the sandbox.
    """
    smallest = min(draft.samples, key=lambda sample: sample.size)
    varied = rehearsed(attrs.evolve(draft, samples=[smallest]))
    if varied.problem:
        return draft
    # The facts were inferred from all recorded calls. These options say where the varied samples differ from them.
    exemptions = {name: varied.options[name] for name in ("skips", "deterministic_eval") if name in varied.options}
    samples = [*draft.samples, *varied.samples[1:]]
    return attrs.evolve(draft, samples=samples, options=draft.options | exemptions, notes=varied.notes)


def model_file(drafts: Sequence[Draft], omissions: Sequence[str]) -> str:
    """Return the source of the file."""
    remarks = list(omissions)
    if any("laws" in draft.options for draft in drafts):
        remarks.append("The laws are suggestions: they held on the recorded calls. Keep those that are meant to.")
    return entry_file(drafts, "recorded by `gradspec record`", remarks)
