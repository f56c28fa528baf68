"""Takes the snapshot of a case from the code of a git revision, in a worker that imports nothing but that code."""

from __future__ import annotations

import importlib.machinery
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import attrs
import torch

from gradspec._backends.registry import CPU
from gradspec._checks.stored.capture import functions_that_run, take_snapshot
from gradspec._checks.stored.interface import Interface, interface_of, without_new_defaults
from gradspec._checks.stored.old_entries import is_added_definition
from gradspec._checks.stored.old_imports import enter_revision, package_files
from gradspec._checks.stored.old_references import (
    EntriesFile,
    NotInRevision,
    Packed,
    cannot_import,
    load_entries,
    pack,
    unpack,
)
from gradspec._checks.stored.revisions import Revision, revision_in
from gradspec._checks.stored.snapshot_files import Snapshot
from gradspec._core.calls import FunctionInput
from gradspec._core.errors import CheckFailed, NoResult, NoVerdict, UsageError, causes, listed, summarize
from gradspec._core.function_module import FunctionMaker
from gradspec._core.user_code import users_modules
from gradspec._core.waivers import Waiver
from gradspec._engine import Trial
from gradspec._engine.case import Case
from gradspec._spec.discovery import entries_of_module
from gradspec._spec.entry import ModuleInfo, call_sample_function
from gradspec._spec.samples import ModuleInput
from gradspec._workers.calls import call_in_worker, slot_for
from gradspec._workers.post_mortem import Crashed

#: The arguments of a call, each packed by itself, under its position or keyword.
_PackedCall = dict[int | str, Packed]


class NoCodeInRevision(Exception):
    """The entry runs only installed code, or only code that is defined in a script or inside a function."""


@attrs.frozen(kw_only=True)
class OldRun:
    """What the revision's code did with a sample. Without a snapshot, the next three fields say why."""

    snapshot: Snapshot | None = None
    #: The name of a class or function that the revision lacks.
    lacks: str = ""
    #: What the constructor, forward or backward raised.
    raised: str = ""
    #: The exception with which the case ends, such as for a revision that cannot be imported.
    stop: Exception | None = None
    interface: Interface = attrs.Factory(dict)
    waivers: list[Waiver] = attrs.Factory(list)


@attrs.frozen(kw_only=True)
class _Request:
    """A case, in a form that loads without importing any of the user's code."""

    revision: Revision
    package_files: dict[str, str]
    entries: EntriesFile | None
    entry_name: str
    is_differentiable: bool
    sample_position: int
    maker: Packed
    constructor_input: _PackedCall
    forward_input: _PackedCall | None
    interface: Interface
    case_fields: dict[str, Any]
    is_complete: bool


def _arguments(call: FunctionInput) -> dict[int | str, Any]:
    return {**dict(enumerate(call.args)), **call.kwargs}  # type: ignore[dict-item]


def _as_call(arguments: dict[int | str, Any]) -> FunctionInput:
    positional = [value for key, value in arguments.items() if isinstance(key, int)]
    return FunctionInput(*positional, **{key: value for key, value in arguments.items() if isinstance(key, str)})


# In the worker


class _OldCase:
    """Rebuilds a case from the revision's classes and functions."""

    def __init__(self, request: _Request) -> None:
        self._request = request
        self.revision = request.revision
        self.waivers: list[Waiver] = []
        self.maker = self._unpack(request.maker)
        self._require_subject_is_old()
        self.sample = ModuleInput(self._call(request.constructor_input, lambda sample: sample.constructor_input))
        if request.forward_input is not None:
            self.sample.forward_input = self._call(request.forward_input, lambda sample: sample.forward_input)

    def _unpack(self, packed: Packed) -> Any:
        return unpack(packed, self.revision, self._request.entries)

    def _require_subject_is_old(self) -> None:
        """Detect a class or function that was added to a file which also holds its entry."""
        entries = self._request.entries
        if entries is None or not isinstance(self.maker, (type, FunctionMaker)):
            return
        subject = self.maker.function if isinstance(self.maker, FunctionMaker) else self.maker
        is_in_entries_file = getattr(subject, "__module__", None) == entries.module
        if is_in_entries_file and is_added_definition(self.revision, entries.module, entries.file, subject.__name__):
            raise NotInRevision(subject.__name__)

    def _sample_made_by_old_code(self) -> ModuleInput | None:
        """Return the sample as the entries file makes it on the revision's code, or None if it cannot."""
        request = self._request
        if request.entries is None:
            return None
        entries = entries_of_module(load_entries(self.revision, request.entries))
        dtype, training = request.case_fields["dtype"], request.case_fields["training"]
        for entry in entries:
            if entry.name == request.entry_name:
                try:
                    samples = list(call_sample_function(entry.module_inputs_func, entry, dtype, training))
                    return samples[request.sample_position]
                except Exception:  # The sample function needs something new. The caller records a waiver.
                    return None
        return None

    def _call(self, packed: _PackedCall, call_of: Callable[[ModuleInput], FunctionInput | None]) -> FunctionInput:
        """Unpack the arguments. Have the old code construct those that are instances of the user's classes.

        A pickled configuration or layer would bring today's defaults and attributes along.
        """
        remade: dict[int | str, Any] = {}
        if any(argument.instance_classes for argument in packed.values()):
            sample = self._sample_made_by_old_code()
            remade = _arguments((sample and call_of(sample)) or FunctionInput())
        arguments = {}
        for key, argument in packed.items():
            is_remade = bool(argument.instance_classes) and key in remade
            arguments[key] = remade[key] if is_remade else self._unpack(argument)
            if argument.instance_classes and not is_remade:
                reason = f"the old code got a {listed(argument.instance_classes)} that today's code had constructed"
                self.waivers.append(Waiver(rule="argument_from_new_code", reason=reason))
        return _as_call(arguments)

    def trial(self, interface: Interface) -> Trial:
        request = self._request
        sample = without_new_defaults(self.sample, interface, request.interface)
        entry = ModuleInfo(
            self.maker,
            name=request.entry_name,
            module_inputs_func=lambda *_, **__: [sample],
            differentiable=request.is_differentiable,
        )
        return Trial.of(Case(entry=entry, sample=sample, device=CPU, **request.case_fields))

    def require_old_code(self, trial: Trial) -> None:
        """Make sure that the comparison is not one of today's code with itself."""
        revision = self.revision
        # A file that git ignores is only a link to today's, which the real path shows.
        files = {code: os.path.realpath(code.co_filename) for code in functions_that_run(trial)}
        if not any(map(revision.is_exported, files.values())):
            raise NoCodeInRevision(
                f"nothing was compared: none of the code that this entry runs can be imported from {revision.name}"
            )
        # Factories in the entries file describe the sample, and are today's on purpose.
        todays = {file for code, file in files.items() if code.co_name in ("forward", "backward")}
        extensions = tuple(importlib.machinery.EXTENSION_SUFFIXES)
        todays |= {os.path.realpath(file) for file in users_modules().values() if file.endswith(extensions)}
        if names := sorted(os.path.relpath(file, revision.checkout) for file in todays if revision.holds(file)):
            reason = f"both sides ran today's {listed(names)}, which cannot be taken from {revision.name}"
            self.waivers.append(Waiver(rule="same_code_on_both_sides", reason=reason, leaves_unchecked=True))


def _run_old_code(request: _Request) -> OldRun:
    old = _OldCase(request)
    interface = interface_of(old.maker, old.sample)
    trial = old.trial(interface)
    try:
        snapshot = take_snapshot(trial, run_seed=0, is_complete=request.is_complete)
    except (CheckFailed, UsageError) as error:
        for cause in causes(error):
            if isinstance(cause, (ImportError, SyntaxError)):
                return OldRun(raised=summarize(cause), stop=cannot_import(request.revision, "a module", cause))
        raised = str(error).partition("\n")[0].replace(request.revision.tree, request.revision.name)
        return OldRun(raised=raised, interface=interface)
    old.require_old_code(trial)
    assert snapshot.details is not None
    return OldRun(snapshot=snapshot, interface=snapshot.details.interface, waivers=old.waivers)


def _answer(request: _Request) -> OldRun:
    """Return exceptions as values, since one that is raised costs the worker its life and its imports."""
    torch.set_num_threads(1)
    enter_revision(request.revision, request.package_files)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _run_old_code(request)
    except NotInRevision as name:
        return OldRun(lacks=str(name))
    except (NoCodeInRevision, NoVerdict, NoResult, UsageError) as error:
        return OldRun(stop=error)


# In the process of the case


def _entries_file(entry: ModuleInfo) -> EntriesFile | None:
    """Return the user's module that declares an entry. A script is not one, since it cannot be run again."""
    for name, file in users_modules().items():
        module = sys.modules[name]
        if name not in ("__main__", "__mp_main__") and entry in entries_of_module(module):
            return EntriesFile(name, os.path.realpath(file))
    return None


def _worker_variables(revision: Revision) -> dict[str, str]:
    """Each set of variables has its own worker, so no other work shares this one."""
    return {"GRADSPEC_REVISION": revision.tree}


def run_old_code(trial: Trial, revision: Revision, interface: Interface, is_complete: bool = False) -> OldRun:
    """Run the trial's sample on the revision's code, on the CPU. `interface` is that of today's code."""
    case = trial.case
    entries = _entries_file(case.entry)

    def packed(call: FunctionInput) -> _PackedCall:
        return {key: pack(value, revision, entries) for key, value in _arguments(call).items()}

    request = _Request(
        revision=revision,
        package_files=package_files(revision),
        entries=entries,
        entry_name=case.entry.name,
        is_differentiable=case.entry.differentiable,
        sample_position=list(case.samples()).index(case.sample_name),
        maker=pack(case.entry.module_cls, revision, entries),
        constructor_input=packed(case.sample.constructor_input),
        forward_input=None if case.sample.forward_input is None else packed(case.call),
        interface=interface,
        case_fields={name: getattr(case, name) for name in ("dtype", "training", "seed", "sample_seed")},
        is_complete=is_complete,
    )
    try:
        return call_in_worker(_answer, request, variables=_worker_variables(revision))
    except Crashed as crash:
        raise NoResult(f"with the code of {revision.name}, {crash}", crash.kind) from None


def end_worker(baseline: str | None) -> None:
    """End the worker of the revision in a baseline folder, if any. It holds a second copy of the user's libraries."""
    revision = revision_in(baseline) if baseline else None
    if revision is not None:
        slot_for(_worker_variables(revision)).close()
