"""Asks the Linux kernel to keep this process from changing files outside some folders.

Landlock needs no privileges. Unlike an audit hook, it also binds native code and subprocesses.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct
import sys
from collections.abc import Iterable

# The numbers of the system calls and flags are those of <linux/landlock.h> and <linux/prctl.h>.
_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446
_ASK_FOR_VERSION = 1
_RULE_PATH_BENEATH = 1
_SET_NO_NEW_PRIVILEGES = 38

_WRITE_FILE = 1 << 1
# Bits 4 to 12: removing a file or a folder, and making each kind of file.
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))
_MOVE_BETWEEN_FOLDERS = 1 << 13
_TRUNCATE = 1 << 14


def _system_call(number: int, *arguments: int | bytes | None) -> int:
    converted = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    return ctypes.CDLL(None).syscall(ctypes.c_long(number), *converted)


def _write_rights(version: int) -> int:
    """Return the bit mask of all the ways of changing a file that this version of Landlock can forbid."""
    rights = _WRITE_FILE | _REMOVE_AND_MAKE
    if version >= 2:
        rights |= _MOVE_BETWEEN_FOLDERS
    if version >= 3:
        rights |= _TRUNCATE
    return rights


def restrict_writes(writable_folders: Iterable[str]) -> bool:
    """Forbid changes outside the folders, and return whether the kernel supports that.

    The restriction binds the calling thread and all threads and processes that it starts. It cannot be undone.
    """
    if sys.platform != "linux":
        return False
    version = _system_call(_CREATE_RULESET, None, 0, _ASK_FOR_VERSION)
    if version < 1:
        return False
    rights = _write_rights(version)
    attributes = struct.pack("=Q", rights)
    ruleset = _system_call(_CREATE_RULESET, attributes, len(attributes), 0)
    if ruleset < 0:
        return False
    try:
        for folder in writable_folders:
            with contextlib.suppress(OSError):  # A folder that does not exist needs no rule.
                descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
                _system_call(_ADD_RULE, ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
                os.close(descriptor)
        ctypes.CDLL(None).prctl(_SET_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        return _system_call(_RESTRICT_SELF, ruleset, 0) == 0
    finally:
        os.close(ruleset)
