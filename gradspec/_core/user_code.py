"""Tells the user's code from that of gradspec, torch and Python."""

from __future__ import annotations

import functools
import importlib.util
import linecache
import os
import re
import sys
import sysconfig
import traceback
from types import FrameType
from typing import NamedTuple

_INSTALLED = ("site-packages", "dist-packages")
_LIBRARIES = ("gradspec", "torch", "functorch", "torch_xla", "onnxruntime", "execnet", "xdist", "pluggy", "_pytest")
# Messages give a place as "file:12", as "file:12, in forward", or after a crash as "file:12 in forward".
_SOURCE = re.compile(r"(?P<file>.+?):(?P<line>\d+)(?:,? in (?P<function>.+)|\W.*)?")


class SourceLine(NamedTuple):
    file: str
    line: int
    function: str = ""

    @classmethod
    def parse(cls, text: str) -> SourceLine | None:
        """Parse a place as messages give it. Return None for any other text."""
        found = _SOURCE.fullmatch(text)
        if found is None:
            return None
        return cls(found["file"], int(found["line"]), found["function"] or "")

    def statement(self) -> str:
        """Describe the line by its file name, function and code, which stay the same when lines are added above."""
        linecache.checkcache(self.file)
        code = " ".join(linecache.getline(self.file, self.line).split())
        return f"{os.path.basename(self.file)}, in {self.function}: {code}".strip()


@functools.cache
def _library_folders() -> tuple[str, ...]:
    specs = [importlib.util.find_spec(name) for name in _LIBRARIES]
    return tuple(os.path.dirname(spec.origin) + os.sep for spec in specs if spec and spec.origin)


@functools.lru_cache(maxsize=4096)
def is_users_file(filename: str) -> bool:
    """Return whether the file is code under test, which includes installed libraries other than torch."""
    if filename.startswith(("<", *_library_folders())):
        return False
    is_installed = any(folder in filename for folder in _INSTALLED)
    return is_installed or not filename.startswith(sysconfig.get_path("stdlib"))


def is_own_file(filename: str) -> bool:
    """Return whether the file is the user's own, and not part of an installed package."""
    return is_users_file(filename) and not any(folder in filename for folder in _INSTALLED)


def users_modules() -> dict[str, str]:
    """Return the file of each imported module that is the user's own, by the module's name."""
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in sys.modules.copy().items()}
    return {name: file for name, file in files.items() if isinstance(file, str) and is_own_file(file)}


def _is_users_frame(frame: FrameType) -> bool:
    # The code that Inductor generates lies in a folder of the user's choice, under a module name of torch's.
    is_generated = frame.f_globals.get("__name__", "").startswith("torch._inductor.")
    return not is_generated and is_users_file(frame.f_code.co_filename)


def users_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """Return the frames of user code in an exception's traceback, the innermost last."""
    passed = traceback.walk_tb(error.__traceback__)
    return traceback.StackSummary.extract((frame, line) for frame, line in passed if _is_users_frame(frame))


def users_line(skipped_frames: int = 0) -> str:
    """Return `file:number` of the innermost user code on the stack, or "" if the module is running only torch's."""
    frame: FrameType | None = sys._getframe(1 + skipped_frames)
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("gradspec._engine."):
            break  # What lies above is the check and its caller.
        if _is_users_frame(frame):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return ""
