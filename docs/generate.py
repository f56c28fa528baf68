"""Writes checks.md and faults.md: python docs/generate.py [FOLDER]

checks.md comes from the checks' docstrings. faults.md comes from library_bugs.toml and from `modules_db.faults`.
"""

import itertools
import re
import sys
import textwrap
from pathlib import Path

from gradspec._checks.registry import known_checks
from gradspec._run.toml_files import read_toml
from modules_db.faults import FAULTS
from modules_db.faults.searched import SEARCHED_FAULTS

DOCS = Path(__file__).parent
NOTICE = "<!-- docs/generate.py writes this page. -->"
WIDTH = 120

CHECKS_HEAD = """# The checks

Select checks with `--check` or `checks=`, by their own names or by the name of a group. `gradspec run` runs every group
by default, except `thorough`, `distributed`, `deploy` and `stored`. `gradspec check TARGET` runs `values`, `gradients`,
`contract`, `kernels` and `laws`.

Each check chooses among the entry's dtypes, as its section says. With `--dtype`, it runs in all the dtypes that you
name, unless it needs the widest one or those below 64 bits. It then chooses among the ones that you name.

Each section says what the check verifies and where it runs. It also gives an example of a bug that the check catches,
the message, and what to do. `gradspec explain CHECK` prints the same text. [Running checks](running.md#statuses)
explains the statuses, and the [glossary](glossary.md) the terms."""

GROUPS = {
    "jit": """\
Each of these checks compares a compiled or captured module with eager mode, using the same random numbers. It compares
outputs, gradients and buffers, on repeated calls, on new input values and without gradients. TorchScript and export are
also compared at second order. An exception during capture or the first call gives `unsupported`. A different value
always fails.

New input values come from generating the sample again or, for fixed tensors, from mixing their rows. A branch that was
frozen during capture therefore shows only if some of these values would flip it. A trace, an export and AOTAutograd
freeze Python attributes, so the eager module's attributes are reset before each call. Inputs and outputs are flattened
to lists of tensors, so containers and keyword arguments never make a module `unsupported`.""",
    "thorough": "These checks run only when you select them, because they are slow or a correct module may fail them.",
    "distributed": """\
These checks run on [two ranks](guides/ranks.md) when you select them. `parallel` also runs by default for an entry that
declares it.""",
    "deploy": "These checks run only when you select them. They compare inference, and no gradients.",
    "stored": "This check runs when you pass [`--against`](guides/pull-requests.md).",
}

FAULTS_HEAD = """# Bugs that gradspec has found

This page lists bugs in released versions of model libraries, of torch and of torch_xla."""

LIBRARIES_HEAD = """## In other libraries

These bugs were found with torch 2.14 on the CPU, with generated entries or those of `benchmarks/triton_libraries.py`.
The last column says whether a bug was reproduced in plain torch, without gradspec, or confirmed by reading the source.
That each one is a bug is model-labelled, and has not been confirmed by the library's maintainers. Some of them, such as
an ignored option or an exception for an unusual layout, are reported as [warnings](running.md#warnings)."""
CONFIRMATIONS = {"plain torch": "In plain torch", "reading": "By reading"}

TORCH_HEAD = """## In torch and torch_xla

The built-in database exposes these bugs. Each has a rule in `modules_db/faults/`: a strict expected failure, or a skip
if the bug is a crash or depends on the processor or the weights. The rules were run on an x86-64 CPU, with torch 2.9
and torch_xla 2.9.0, and with torch 2.16. If a release between those has fixed a bug, its rule fails there as an
unexpected pass. AOTInductor's packages were built with clang.

"None found" means that a few searches in a stored index of GitHub's issues and pull requests gave no report of the bug.
That index is not complete, so search again before you file one.

To see a bug, run `gradspec run --no-rules` with the options in the last column. `gradspec repro` then writes a script
for a bug report."""

MET_IN_LIBRARIES = """### Found through other libraries

With torch 2.14.1 on the CPU, `Conv3d(1, 4, (9, 9, 1), padding=(4, 4, 0))` in bfloat16 gives a NaN weight gradient for
an input of shape (5, 1, 4, 6, 4), if its weight is in `channels_last_3d`. This showed in timm's `LambdaLayer`, and was
confirmed in plain torch. It is not in the database, nor in the count above."""

SEARCH_HEAD = """### Found by search

No fixed sample shows these bugs, so they have no rule. `gradspec explore modules_db.ranges` finds them."""


def paragraph(text):
    return textwrap.fill(" ".join(text.split()), WIDTH, break_long_words=False, break_on_hyphens=False)


def paragraphs(text):
    """Return the paragraphs of a docstring, wrapped to the page's width. A bulleted list keeps its lines."""
    blocks = re.split(r"\n\n|(?<=:)\n(?=- )", text)
    return [block if block.startswith("- ") else paragraph(block) for block in blocks]


def table(headings, rows):
    """Return a Markdown table."""
    lines = [f"| {' | '.join(cells)} |" for cells in (headings, *rows)]
    lines.insert(1, "|" + "---|" * len(headings))
    return "\n".join(lines)


def section_of(check):
    """Return the section of checks.md for one check, from the four parts of its docstring."""
    purpose, catches, message, fix = re.split(r"\n\n(?:Catches: |Message:\n\n|Fix: )", check.explanation)
    where = check.where.replace(" of the entry", "")
    description = paragraphs(f"{purpose}\n\n*Runs {where}.*\n\n**Catches:** {catches}")
    return "\n\n".join([f"### {check.name}", *description, message, paragraph(f"**Fix:** {fix}")])


def checks_page():
    parts = [CHECKS_HEAD]
    for group, checks in itertools.groupby(known_checks().values(), lambda check: check.group):
        parts += [f"## The group `{group}`", GROUPS.get(group), *map(section_of, checks)]
    return parts


def link_to(report):
    """Return a link to a GitHub issue that is given as `owner/repository#number`."""
    if report is None:
        return "None found"
    repository, number = report.split("#")
    return f"[{report}](https://github.com/{repository}/issues/{number})"


def options_for(rule):
    """Return the options of `gradspec run` that select a case which the rule covers."""
    words = [f"{rule.entry[0]}_", *rule.sample[:1]]
    if rule.mode:
        words.append(f"{rule.mode}_mode")
    check = rule.checks[0] if rule.checks else "forward"
    device = "xla" if rule.device == ("xla",) else "cpu"
    return f"--check {check} --device {device} -k '{' and '.join(words)}'"


def torch_table(last_heading, bugs):
    """Return a table of torch's bugs. Each is given with its releases and the text of its last cell."""
    rows = []
    for bug, releases, last_cell in bugs:
        rows.append([bug.summary, f"`{bug.operator}`", releases, link_to(bug.report), f"`{last_cell}`"])
    return table(["Bug", "Operator", "torch", "Public report", last_heading], rows)


def releases_of(bug):
    return ", ".join(dict.fromkeys(f"`{rule.torch}`" for rule in bug.rules))


def library_table():
    rows = []
    for bug in read_toml(DOCS / "library_bugs.toml")["bug"]:
        names = ", ".join(f"`{name}`" for name in bug["name"].split(", "))
        rows.append([bug["library"], names, bug["problem"], f"`{bug['check']}`", CONFIRMATIONS[bug["confirmed"]]])
    return table(["Library", "Class or function", "What is wrong", "Check", "Confirmed"], rows)


def faults_page():
    torch_bugs = [*itertools.chain(*FAULTS.values()), *SEARCHED_FAULTS]
    unreported = sum(bug.report is None for bug in torch_bugs)
    parts = [FAULTS_HEAD, LIBRARIES_HEAD, library_table(), TORCH_HEAD]
    parts.append(f"There are {len(torch_bugs)} bugs, and for {unreported} of them no public report was found.")
    for title, bugs in FAULTS.items():
        rows = [(bug, releases_of(bug), options_for(bug.rules[0])) for bug in bugs]
        parts += [f"### {title}", torch_table("To see it", rows)]
    searched = [(bug, bug.releases, bug.smallest_sample) for bug in SEARCHED_FAULTS]
    return [*parts, SEARCH_HEAD, torch_table("Smallest sample", searched), MET_IN_LIBRARIES]


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else DOCS
    for name, parts in (("checks.md", checks_page()), ("faults.md", faults_page())):
        (folder / name).write_text("\n\n".join(filter(None, [NOTICE, *parts])) + "\n")
