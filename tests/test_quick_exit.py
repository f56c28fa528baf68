"""What a command skips at its exit, and what it must not."""

import platform

import pytest
from helpers import python, write

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has on_exit")

PROGRAM = """
import atexit, ctypes, sys
from gradspec._cli.quick_exit import skip_native_teardown

libc = ctypes.CDLL(None)
libc.strdup.restype = ctypes.c_void_p
def at_native_exit(word):
    libc.__cxa_atexit(libc.puts, ctypes.c_void_p(libc.strdup(word)), None)

at_native_exit(b"earlier")
atexit.register(print, "python")
skip_native_teardown()
at_native_exit(b"later")
never_closed = open(sys.argv[1], "w")
never_closed.write("kept")
sys.exit(7)
"""


def test_only_the_earlier_native_handlers_are_skipped(tmp_path):
    ended = python("-c", PROGRAM, str(tmp_path / "log"))
    assert ended.returncode == 7
    assert ended.stdout.split() == ["python", "later"]
    assert (tmp_path / "log").read_text() == "kept"


COMMAND = """
import ctypes, sys
from gradspec._cli.main import main

libc = ctypes.CDLL(None)
libc.strdup.restype = ctypes.c_void_p
libc.__cxa_atexit(libc.puts, ctypes.c_void_p(libc.strdup(b"native teardown")), None)
sys.exit(main([*sys.argv[1:], "--check", "grad", "--device", "cpu"]))
"""


@pytest.mark.parametrize(
    ("words", "tears_down"),
    [
        (["run", "entry.py"], False),
        (["check", "torch.nn:Tanh", "--input", "3"], False),
        (["run", "entry.py", "-n", "0"], True),
    ],
)
def test_a_command_skips_the_teardown_unless_it_ran_cases_itself(tmp_path, words, tears_down):
    write(tmp_path / "entry.py", "import torch, gradspec as g\nentry = g.ModuleInfo(torch.nn.Tanh, inputs=g.randn(3))")
    ended = python("-c", COMMAND, *words, cwd=tmp_path)
    assert ended.returncode == 0, ended.stderr
    assert "1 passed" in ended.stdout
    assert ("native teardown" in ended.stdout) == tears_down
