"""Finds the file of a class or function of the user's."""

from __future__ import annotations

import inspect
from typing import Any

from gradspec._core.user_code import is_users_file


def source_file(definition: Any) -> str | None:
    """Return the file of a class or function, or None if it has none or belongs to torch, gradspec or Python."""
    try:
        file = inspect.getsourcefile(definition)
    except (TypeError, OSError):
        return None
    return file if file and is_users_file(file) else None
