"""Follows a page of the manual as a reader would."""

import os
import re
import subprocess
import sys
from pathlib import Path

from helpers import ROOT, clean_environment, python, write

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
_FILE_NAME = re.compile(r"# (\w+\.py)\n")


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.S | re.M)


def shell(command):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = clean_environment(PATH=path, PYTHONDONTWRITEBYTECODE="")
    return subprocess.run(
        command, shell=True, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def _without_figures(line):
    return re.sub(r"(?<= at )\S*/|-?\d+(\.\d+)?(e[-+]\d+)?", "", line).rstrip()


def _require_shown(command, shown):
    """The lines come in that order, with any figures. A command that shows nothing must succeed."""
    done = shell(command)
    assert shown or done.returncode == 0, done.stdout
    printed = iter(map(_without_figures, done.stdout.splitlines()))
    for line in shown:
        assert line == "..." or _without_figures(line) in printed, f"{command} does not print {line!r}:\n{done.stdout}"


def _patch(path, diff):
    old, new = ("".join(re.findall(rf"^[{sign}](.*\n)", diff, re.M)) for sign in "-+")
    assert old in path.read_text(), f"{path} does not hold {old!r}"
    path.write_text(path.read_text().replace(old, new))


def follow(page):
    """A block that starts with a file's name is saved, or applied if it is a diff. Other Python is one program."""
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
            for command in re.findall(r"- run: (gradspec .*)", text):
                _require_shown(command, [])
    if program:
        done = python(write("page.py", "\n".join(program)))
        assert done.returncode == 0, done.stderr
