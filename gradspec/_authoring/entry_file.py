"""Drafts of entries, and the file that they make."""

from __future__ import annotations

import os
import re
import textwrap
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch

from gradspec._authoring.branches import Reach
from gradspec._authoring.portable import PortableWriter, adopted, with_imports
from gradspec._authoring.source import Group, Source, Writer, aliases_for, labelled, text
from gradspec._core.plain_text import one_line

NOT_TRIED = "an interrupt came before it was tried"
_KEYWORD = re.compile(r"\w+=|\*\*")
_SPEC = re.compile(r"rand\w*\(")


@attrs.frozen
class Sample:
    """`init` and `inputs` are each a `FunctionInput(...)` in portable source."""

    init: Group
    #: None for a sample that only builds the module.
    inputs: Group | None
    options: dict[str, Any] = attrs.Factory(dict)
    #: Other forms of the inputs, to try in turn if it does not run.
    fallbacks: Sequence[Group] = ()
    #: The elements of its weights and inputs, and their dtype and device, when it was seen.
    size: int = 0
    dtype: torch.dtype = torch.float32
    device: str = "cpu"


@attrs.frozen
class Draft:
    """An entry that is written as a comment for as long as it has a `problem`."""

    #: The module that defines it.
    home: str
    name: str
    #: In portable source.
    subject: str = ""
    samples: Sequence[Sample] = ()
    options: dict[str, Any] = attrs.Factory(dict)
    is_function: bool = False
    problem: str = NOT_TRIED
    #: Samples that were tried and left out although they crash, each as a line with its name and its error.
    notes: Sequence[str] = ()
    #: What the user should know about an entry that is checked less than the others.
    remarks: Sequence[str] = ()
    #: The branches of the class that the samples run.
    reach: Reach = attrs.Factory(Reach)
    #: For each class of layer inside the module, by its home and name, a sample that contains one.
    inner_classes: dict[tuple[str, str], Sample] = attrs.Factory(dict)

    @property
    def key(self) -> tuple[str, str]:
        return self.home, self.name

    @property
    def omission(self) -> str:
        return one_line(f"{self.home}.{self.name} is left out: {' '.join(self.problem.splitlines())}")


def distinct_names(names: Iterable[str]) -> list[str]:
    """Number the names that repeat: `Block`, `Block_2`."""
    taken: list[str] = []
    for name in names:
        numbered = (f"{name}_{count}" if count > 1 else name for count in range(1, len(taken) + 2))
        taken.append(next(each for each in numbered if each not in taken))
    return taken


def _entry_names(drafts: Sequence[Draft]) -> list[str]:
    """Name each entry after its class. Classes that share a name are told apart by their modules."""
    taken = {draft.name for draft in drafts}
    names: list[str] = []
    for draft in drafts:
        name = draft.name
        if name in names:
            name = next(alias for alias in aliases_for(draft.home, draft.name) if alias not in taken)
        taken.add(name)
        names.append(name)
    return names


def _shortest(call: Group) -> Source:
    """Write a call as a tuple or a lone spec, where an entry accepts that form."""
    parts = [text(adopted(Writer(), part)) for part in call.parts]
    if any(map(_KEYWORD.match, parts)):
        return call
    return call.parts[0] if len(parts) == 1 and _SPEC.match(parts[0]) else Group("(", call.parts)


def entry_source(draft: Draft, name: str) -> Group:
    """Return the `ModuleInfo(...)` or `FunctionInfo(...)` of a draft, in portable source."""
    writer = PortableWriter()
    options = draft.options | ({} if name == draft.name else {"name": name})
    first, *others = draft.samples
    if not others and first.inputs is not None and not first.options.keys() & {"desc", "quick"}:
        parts = [labelled("init=", _shortest(first.init))] if first.init.parts else []
        parts.append(labelled("inputs=", _shortest(first.inputs)))
        options = first.options | options
    elif draft.is_function:
        parts = [Group("samples=[", [_shortest(sample.inputs) for sample in draft.samples if sample.inputs], "]")]
    else:
        record = writer.own("ModuleInput")
        samples = [writer.call(record, filter(None, (s.init, s.inputs)), s.options) for s in draft.samples]
        parts = [Group("samples=[", samples, "]")]
    kind = writer.own("FunctionInfo" if draft.is_function else "ModuleInfo")
    return Group(f"{kind}(", [draft.subject, *parts, *writer.keywords(options)])


def _commented(draft: Draft, name: str) -> str:
    """Write an unfinished entry as a comment. It has imports of its own, so that it works once it is uncommented."""
    if not draft.samples:
        return f"# {draft.omission}"
    entry = entry_source(attrs.evolve(draft, samples=draft.samples[:1]), name)
    code = with_imports(Group("entries.append(", [entry])).replace("\n\n", "\n")
    return f"# {draft.omission}\n{textwrap.indent(code, '# ')}"


def _notes(named: Sequence[tuple[Draft, str]]) -> str:
    """Return a comment that lists the crashes which got no sample."""
    lines = [f"# {one_line(f'{name}: {note}')}" for draft, name in named for note in draft.notes]
    heading = "# These samples raise too. They are left out, since the guessed values may be at fault:"
    return "\n".join([heading, *lines]) if lines else ""


def holds_package(folder: str, home: str) -> bool:
    """Return whether the top-level package of the module `home` lies in the folder."""
    top = Path(folder, home.partition(".")[0])
    return top.is_dir() or top.with_suffix(".py").is_file()


def _path_setup(folders: Sequence[str], homes: Collection[str], output: str) -> str:
    """Makes the file find modules that lie neither beside it nor where Python looks anyway."""
    beside = Path(output).resolve().parent
    needed = [each for each in folders if Path(each) != beside and any(holds_package(each, home) for home in homes)]
    relative = [os.path.relpath(each, beside) for each in reversed(needed)]
    lines = [f"sys.path.insert(0, str(pathlib.Path(__file__).resolve().parent / {each!r}))" for each in relative]
    return "\n".join(["import pathlib", "import sys", "", *lines]) if lines else ""


def entry_file(
    drafts: Sequence[Draft], origin: str, remarks: Sequence[str] = (), folders: Sequence[str] = (), output: str = ""
) -> str:
    """Return the text of a file of entries.

    `origin` says how the entries were made. `folders` are those that the program added to `sys.path`.
    """
    writer = Writer()
    drafts = sorted(drafts, key=lambda draft: bool(draft.problem))
    named = list(zip(drafts, _entry_names(drafts), strict=True))
    entries = [adopted(writer, entry_source(draft, name)) for draft, name in named if not draft.problem]
    remarks = [*remarks, *(f"{name}: {remark}" for draft, name in named for remark in draft.remarks)]
    blocks = [
        f'"""Entries {origin}. Add references and samples, and run them with `gradspec run`."""',
        _path_setup(folders, writer.imports, output),
        writer.preamble(),
        "".join(f"# {one_line(line)}\n" for line in remarks) + text(Group("entries = [", entries, "]")),
        _notes(named),
        *(_commented(draft, name) for draft, name in named if draft.problem),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"
