"""Writes checks.md from the checks' docstrings, and faults.md from the database: python docs/generate.py [FOLDER]"""

import itertools
import re
import sys
import textwrap
from pathlib import Path

from gradspec._checks.registry import known_checks
from modules_db.faults import FAULTS
from modules_db.faults.searched import SEARCHED_FAULTS

NOTICE = "<!-- docs/generate.py writes this page. -->"
WIDTH = 120

CHECKS_HEAD = """# The checks

`--check` and `checks=` take the name of a check or of a group. Every group runs by default, except `thorough`,
`distributed`, `deploy` and `stored`. A check chooses among the entry's dtypes. With `--dtype` it runs in all that you
name, unless it takes the widest or those below 64 bits: it then chooses among the named ones.

Each section says what a check proves and where it runs, a fault that it catches with the message, and what to do.
`gradspec explain CHECK` prints the same. [Running](running.md#statuses) explains the statuses."""

GROUPS = {
    "jit": """\
Each of these compares a captured module with eager, under the same random draws. It compares outputs, gradients and
buffers, on repeated calls, on new input values and without gradients. TorchScript and export are compared at second
order too. An exception at capture or on the first call is a refusal, and a different value is always a failure.

New values are a new draw of the sample or, for fixed tensors, a mix of their rows. So a frozen branch shows only if
some draw flips it. A trace, an export and AOTAutograd freeze Python attributes, so eager's are reset before each call.
Tensors go in and come out flat, so containers and keywords are never the reason for a refusal.""",
    "thorough": "These run only when you ask for them: they are slow, or a correct module may fail them.",
    "distributed": "These run on [two ranks](guides/ranks.md) if you ask for them; `parallel` also by default.",
    "deploy": "These run only when you ask for them. They compare inference alone.",
}

FAULTS_HEAD = """# Faults that the database exposes

Each fault is a strict expected failure in `modules_db/faults/`, or a skip if it is a crash or depends on the processor.
The rules were run on an x86-64 CPU, with torch 2.9 and torch_xla 2.9.0, and with torch 2.16. A release between them may
have fixed a fault already, and its rule then fails as an unexpected pass. AOTInductor's packages were built with clang.

"None found" means that a few searches in a stored index of GitHub's issues and pull requests gave no report of
that fault. The index is not complete, so search again before you file one.

To see a fault, run `gradspec run --no-rules` with the options in the last column. For most checks,
`gradspec repro` then writes a script for the bug report."""


LIBRARIES_HEAD = """## In other libraries

These came from `gradspec scan` and `benchmarks/triton_libraries.py`, on torch 2.14."""
#: Each library, its fault, and what found it.
LIBRARY_FAULTS = [
    (
        "torchvision 0.29",
        "`ps_roi_pool`'s backward is wrong for some boxes, such as (0.3, 0.6, 3.4, 2.7) at a scale of 1.5",
        "`grad`",
    ),
    (
        "Liger 0.8",
        "Cross entropy gives a wrong gradient, and no error, for logits that are not contiguous",
        "`noncontiguous`",
    ),
    ("kornia 0.10", "Under `vmap` over the last axis, `RandomElasticTransform` returns two axes swapped", "`vmap`"),
    (
        "kornia 0.10",
        "The mutual information losses floor each bin at the dtype's eps, which moves float32's fourth digit",
        "`precision`",
    ),
    (
        "timm 1.0",
        "`SplitBatchNorm2d` ignores `dtype=`, and `RadixSoftmax` raises for channels-last inputs",
        "`factory_kwargs`, `memory_format`",
    ),
    ("timm 1.0", "`GatherExcite` cannot be built with its defaults, nor can `MLDecoder` be called", "`scan`"),
    (
        "diffusers 0.44",
        "`Attention` raises for transposed images, and a `ResnetBlock2D` with a FIR kernel cannot be pickled",
        "`noncontiguous`, `pickle`",
    ),
]

SEARCH_HEAD = """## Found by search

No fixed sample shows these, so they have no rule. `gradspec explore modules_db.ranges` finds them."""


def paragraph(text):
    return textwrap.fill(" ".join(text.split()), WIDTH, break_long_words=False, break_on_hyphens=False)


def section_of(check):
    proves, catches, message, fix = re.split(r"\n\n(?:Catches: |Message:\n\n|Fix: )", check.explanation)
    where = check.where.replace(" of the entry", "")
    parts = [f"{proves} *Runs {where}.*", f"**Catches:** {catches}"]
    return "\n\n".join([f"### {check.name}", *map(paragraph, parts), message, paragraph(f"**Fix:** {fix}")])


def checks_page():
    parts = [CHECKS_HEAD]
    for group, checks in itertools.groupby(known_checks().values(), lambda check: check.group):
        parts += [f"## The group `{group}`", GROUPS.get(group), *map(section_of, checks)]
    return parts


def link_to(report):
    if report is None:
        return "None found"
    repository, number = report.split("#")
    return f"[{report}](https://github.com/{repository}/issues/{number})"


def options_for(rule):
    words = [f"{rule.entry[0]}_", *rule.sample[:1]]
    if rule.mode:
        words.append(f"{rule.mode}_mode")
    check = rule.checks[0] if rule.checks else "forward"
    device = "xla" if rule.device == ("xla",) else "cpu"
    return f"--check {check} --device {device} -k '{' and '.join(words)}'"


def table_of(last_column, rows):
    """Each row is a fault, its releases, and its last cell."""
    lines = [f"| Fault | Operator | torch | Public report | {last_column} |", "|---|---|---|---|---|"]
    for fault, releases, last in rows:
        lines.append(f"| {fault.summary} | `{fault.operator}` | {releases} | {link_to(fault.report)} | `{last}` |")
    return "\n".join(lines)


def releases_of(fault):
    return ", ".join(dict.fromkeys(f"`{rule.torch}`" for rule in fault.rules))


def faults_page():
    every = [*itertools.chain(*FAULTS.values()), *SEARCHED_FAULTS]
    unreported = sum(fault.report is None for fault in every)
    parts = [FAULTS_HEAD, f"There are {len(every)} faults, and for {unreported} of them no public report was found."]
    for title, faults in FAULTS.items():
        rows = [(fault, releases_of(fault), options_for(fault.rules[0])) for fault in faults]
        parts += [f"## {title}", table_of("To see it", rows)]
    searched = [(fault, fault.releases, fault.smallest_sample) for fault in SEARCHED_FAULTS]
    elsewhere = [
        "| Library | Fault | Found by |",
        "|---|---|---|",
        *(f"| {' | '.join(row)} |" for row in LIBRARY_FAULTS),
    ]
    return [*parts, SEARCH_HEAD, table_of("Smallest sample", searched), LIBRARIES_HEAD, "\n".join(elsewhere)]


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent
    for name, parts in (("checks.md", checks_page()), ("faults.md", faults_page())):
        (folder / name).write_text("\n\n".join(filter(None, [NOTICE, *parts])) + "\n")
