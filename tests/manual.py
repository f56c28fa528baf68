"""Follows a page of the manual as a reader would."""

import os
import re
import subprocess
import sys
from pathlib import Path

from helpers import ROOT, clean_environment, python, write

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
_FILE_NAME = re.compile(r"# (\w+\.py)\n")
# The pages make commits, which must not depend on how git is configured on this machine.
_GIT = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_AUTHOR_NAME": "Reader",
    "GIT_AUTHOR_EMAIL": "reader@example.com",
    "GIT_COMMITTER_NAME": "Reader",
    "GIT_COMMITTER_EMAIL": "reader@example.com",
}


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.S | re.M)


def shell(command, **variables):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = clean_environment(PATH=path, PYTHONDONTWRITEBYTECODE="", **_GIT, **variables)
    return subprocess.run(
        command, shell=True, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def _without_figures(line):
    return re.sub(r"(?<= at )\S*/|-?\d+(\.\d+)?(e[-+]\d+)?", "", line).rstrip()


def _require_shown(command, shown):
    """Run a command, and assert that it prints these lines in order, apart from numbers.

    If the page shows no output, the command must succeed.
    """
    done = shell(command)
    assert shown or done.returncode == 0, done.stdout
    printed = iter(map(_without_figures, done.stdout.splitlines()))
    for line in shown:
        assert line == "..." or _without_figures(line) in printed, f"{command} does not print {line!r}:\n{done.stdout}"


def _patch(path, diff):
    old, new = ("".join(re.findall(rf"^[{sign}](.*\n)", diff, re.M)) for sign in "-+")
    assert old in path.read_text(), f"{path} does not hold {old!r}"
    path.write_text(path.read_text().replace(old, new))


def _run_workflow(workflow):
    """Run the gradspec steps of a GitHub workflow, as for a pull request into main. Each must succeed."""
    for command in re.findall(r"- run: (gradspec .*)", workflow):
        done = shell(f"git update-ref refs/remotes/origin/main main && {command}", GITHUB_BASE_REF="main")
        assert done.returncode == 0, done.stdout


def follow(page):
    """Run the code blocks of a page in order.

    A block that starts with a file name is saved under that name, or applied to that file if it is a diff. The other
    Python blocks are run together, as one program.
    """
    program = []
    for language, text in blocks(page):
        if language == "python" and (name := _FILE_NAME.match(text)):
            write(name[1], text)
        elif language == "python":
            program.append(text)
        elif language == "diff" and (name := _FILE_NAME.match(text)):
            _patch(Path(name[1]), text)
        elif language == "console":
            for command, *shown in (step.splitlines() for step in re.split(r"^\$ ", text, flags=re.M)[1:]):
                _require_shown(command, shown)
        elif language == "yaml":
            _run_workflow(text)
    if program:
        done = python(write("page.py", "\n".join(program)))
        assert done.returncode == 0, done.stderr
