"""`pytest --gradspec-record FILE`."""

from __future__ import annotations

import contextlib
import pickle
import sys
from typing import Any

import pytest

from gradspec._authoring.live.program import recording_program
from gradspec._cli.recording import Recording
from gradspec._core.errors import UsageError
from gradspec._core.files import require_new


class RecordingPlugin:
    """Records a test session. Each xdist worker has its own plugin, and sends its drafts to the controller."""

    def __init__(self, config: pytest.Config, output: str) -> None:
        try:
            require_new(output)
        except UsageError as error:
            raise pytest.UsageError(str(error)) from None
        self._recording = Recording(output)
        self._lines: list[str] = []
        stack = contextlib.ExitStack()
        self._recorder = stack.enter_context(recording_program())
        config.add_cleanup(stack.close)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if sent := getattr(node, "workeroutput", {}).get("gradspec_recording"):
            self._recording.add(*pickle.loads(sent))
        else:
            self._lines.append(f"{node.gateway.id} crashed, and what it had recorded is lost")

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        seen = self._recorder.drafts(), list(map(str, sys.path))
        if hasattr(session.config, "workeroutput"):
            session.config.workeroutput["gradspec_recording"] = pickle.dumps(seen)
            return
        self._recording.add(*seen)
        try:
            self._lines += self._recording.write()
        except UsageError as error:
            self._lines.append(str(error))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("gradspec")
        for line in self._lines:
            terminalreporter.write_line(line)
