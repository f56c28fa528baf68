"""Keeps the line numbers in a reused result right after an edit has moved its lines."""

from __future__ import annotations

import difflib
import os
import re
from typing import Any


class LineMoves:
    """Where each line of a file has gone."""

    def __init__(self, file: str, old_text: str, new_text: str) -> None:
        self._file = file
        self._moves = {}
        matcher = difflib.SequenceMatcher(None, old_text.splitlines(), new_text.splitlines(), autojunk=False)
        for _, old_start, old_end, new_start, new_end in matcher.get_opcodes():
            for offset in range(old_end - old_start):
                self._moves[old_start + offset + 1] = max(min(new_start + offset + 1, new_end), 1)
        names = "|".join(re.escape(name) for name in (file, os.path.relpath(file)))
        # The second form is that of a traceback.
        self._mention = re.compile(rf'(?<![\w/])((?:{names})(?::|", line ))(\d+)')

    def _moved(self, line: int) -> int:
        return self._moves.get(line, line)

    def applied_to(self, stored: Any) -> Any:
        """Return a stored result, or any part of one, with the new line numbers."""
        if isinstance(stored, str):
            return self._mention.sub(lambda match: f"{match[1]}{self._moved(int(match[2]))}", stored)
        if isinstance(stored, list):
            return [self.applied_to(item) for item in stored]
        if not isinstance(stored, dict):
            return stored
        fields = {name: self.applied_to(value) for name, value in stored.items()}
        if fields.get("line") and os.path.realpath(fields.get("file", "")) == self._file:
            fields["line"] = self._moved(fields["line"])
        return fields
