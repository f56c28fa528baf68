"""How a worker died, from its exit status and from faulthandler's dump in its log."""

from __future__ import annotations

import itertools
import re
import signal

from gradspec._core.faults import Kind
from gradspec._core.user_code import is_users_file

_FRAME = re.compile(r'File "(?P<file>.*)", line (?P<line>\d+) in (?P<function>.*)')
_SERVING_FRAME = re.compile(r'serving\.py", line \d+ in serve$')
_LONGEST_LINE = 300


class Crashed(Exception):
    """A worker ended, or hung, in the middle of its work."""

    def __init__(self, message: str, kind: Kind = Kind.CRASH) -> None:
        super().__init__(message)
        self.kind = kind


def _users_place(dump: list[str]) -> list[str]:
    """Return a line that names the innermost frame of the user's code in the dump, or no line."""
    # A fork still has the frames of the command that made it, such as those of the console script.
    own = itertools.takewhile(lambda line: not _SERVING_FRAME.search(line), dump)
    frames = (found for line in own if (found := _FRAME.fullmatch(line)) and is_users_file(found["file"]))
    return [f"at {frame['file']}:{frame['line']} in {frame['function']}" for frame in itertools.islice(frames, 1)]


def _crashed_thread(dump: list[str]) -> list[str]:
    """Return lines that say where the crash was. faulthandler calls the thread that crashed the current one."""
    start = next((number for number, line in enumerate(dump) if line.startswith("Current thread")), None)
    if start is None:
        return ["in a native thread, which runs no Python"]
    frames = list(itertools.takewhile(_FRAME.fullmatch, dump[start + 1 :]))
    is_main = any(map(_SERVING_FRAME.search, frames))
    thread = [] if is_main else [f"in another thread than the main one ({dump[start].split()[2]})"]
    return [*thread, *_users_place(frames)]


def _exit(status: int) -> str:
    """Describe an exit status, which is negative for a signal."""
    if status >= 0:
        return f"the process exited with status {status}, without a result"
    try:
        name = signal.Signals(-status).name
    except ValueError:
        name = f"signal {-status}"
    return f"the process was killed by {name}" + (" (out of memory?)" if name == "SIGKILL" else "")


def post_mortem(log: str, status: int, timeout: float, was_overdue: bool) -> Crashed:
    """Return the exception that says how a worker died, from the end of its log and its exit status."""
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    start = next(
        (number for number, line in enumerate(lines) if line.startswith(("Fatal Python error", "Timeout ("))),
        len(lines),
    )
    dump = lines[start:]
    said = [f"it said: {line[:_LONGEST_LINE]}" for line in lines[:start][-1:]]
    if was_overdue or (dump and dump[0].startswith("Timeout")):
        main_thread = max((number for number, line in enumerate(dump) if line.startswith("Thread")), default=0)
        return Crashed("\n".join([f"timed out after {timeout:g} s", *_users_place(dump[main_thread:])]), Kind.TIMEOUT)
    if dump:
        return Crashed("\n".join([f"the process crashed: {dump[0].partition(': ')[2]}", *said, *_crashed_thread(dump)]))
    return Crashed("\n".join([_exit(status), *said]))
