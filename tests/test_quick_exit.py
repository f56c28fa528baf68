"""What a command skips at its exit, and what it must not."""

import platform

import pytest
from helpers import python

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
