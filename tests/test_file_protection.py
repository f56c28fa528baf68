"""Code that gradspec runs on its own initiative cannot change the user's files."""

import sys
from pathlib import Path

import pytest
from helpers import write

from gradspec._authoring.protection import FileProtected, protected_files
from gradspec._authoring.sandbox import Sandbox
from gradspec._workers.post_mortem import Crashed

IMPORTS = "import ctypes, logging, os, pathlib, shutil, sqlite3, subprocess, numpy, torch\n"
# Each damages the file FILE in the folder FOLDER.
DAMAGE = [
    "open(FILE, 'w').write('new')",
    "open(FILE, 'r+').write('new')",
    "pathlib.Path(FILE).write_text('new')",
    "logging.FileHandler(FILE, 'w').close()",
    "os.remove(FILE)",
    "os.rename(FILE, FILE + '.old')",
    "os.truncate(FILE, 0)",
    "os.chmod(FILE, 0o400)",
    "shutil.rmtree(FOLDER)",
    "shutil.move(FOLDER, FOLDER + '_old')",
    "shutil.copyfile(os.__file__, FILE)",
    "torch.save(torch.ones(2), FILE)",
    "numpy.zeros(3).tofile(FILE)",
    "sqlite3.connect(FILE + '.db').execute('create table rows (a)')",
]
SUBPROCESSES = ["os.system('rm ' + FILE)", "subprocess.run(['rm', '-r', FOLDER])"]


@pytest.fixture
def data(folder):
    (folder / "data").mkdir()
    return Path(write(folder / "data/train.bin", "mine"))


def program(statement, file):
    return f"{IMPORTS}FILE, FOLDER = {str(file)!r}, {str(file.parent)!r}\n{statement}"


def run(source):
    exec(compile(source, "users_code.py", "exec"), {})


def assert_untouched(data):
    assert sorted(data.parents[1].rglob("*")) == [data.parent, data]
    assert data.read_text() == "mine" and data.stat().st_mode & 0o200


@pytest.mark.parametrize("statement", DAMAGE + SUBPROCESSES)
def test_a_change_through_an_absolute_path_is_rejected(data, statement):
    with protected_files(), pytest.raises(FileProtected):
        run(program(statement, data))
    assert_untouched(data)


@pytest.mark.parametrize("statement", [statement for statement in DAMAGE if "FileHandler" not in statement])
def test_a_change_through_a_relative_path_goes_to_a_copy(data, statement):
    with protected_files():
        run(program(statement, Path("data/train.bin")))
    assert Path.cwd() == data.parents[1]
    assert_untouched(data)


def test_relative_files_can_be_read_before_and_after_a_write(data):
    with protected_files():
        assert Path("data/train.bin").read_text() == "mine"
        Path("logs/today").mkdir(parents=True)
        with Path("data/train.bin").open("a") as file:
            file.write(", and more")
        assert Path("data/train.bin").read_text() == "mine, and more"
    assert_untouched(data)
    data.write_text("the protection has ended")


@pytest.mark.slow
def test_a_sandbox_also_stops_subprocesses_and_derived_paths(data):
    sources = [
        program(statement, file) for statement in DAMAGE + SUBPROCESSES for file in (data, Path("data/train.bin"))
    ]
    with Sandbox(sys.path, seconds=100) as sandbox:
        assert dict(sandbox.answers(Path.read_text, [Path("data/train.bin")])) == {Path("data/train.bin"): "mine"}
        answers = dict(sandbox.answers(exec, sources[:30]))
        answers |= dict(sandbox.answers(exec, sources[30:]))
    assert isinstance(answers[sources[0]], Crashed) and "does not let this code change" in str(answers[sources[0]])
    assert answers[sources[1]] is None
    assert_untouched(data)
