"""Reads TOML files, and accepts the spellings that people type: any letter case, and one value or a list."""

from __future__ import annotations

import sys
from typing import Any

from gradspec._checks.registry import known_checks
from gradspec._core.errors import UsageError, unknown
from gradspec._core.files import PathLike, read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def read_toml(path: PathLike) -> dict[str, Any]:
    text = read_text(path).replace("\N{NO-BREAK SPACE}", " ")  # As pasted from a web page.
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None


def _singular(key: str) -> str:
    return key.strip().lower().replace("-", "_").replace("entries", "entry").removesuffix("s")


def with_known_keys(table: Any, *names: str) -> dict[str, Any]:
    """Return the table with its keys spelled as in `names`. They may differ in case, number, and `-` for `_`."""
    if not isinstance(table, dict):
        raise UsageError(f"it must be a table, not {table!r:.80}")
    found: dict[str, Any] = {}
    for key, value in table.items():
        name = next((name for name in names if _singular(name) == _singular(key)), None)
        if name is None:
            raise UsageError(unknown("key", key, names))
        if name in found:
            raise UsageError(f"{name} is given twice")
        found[name] = value
    return found


def texts(key: str, value: Any) -> list[str]:
    """Return a string, or a list of strings, as a list. `key` names the value in the error."""
    listed = value if isinstance(value, list) else [value]
    if not listed or not all(isinstance(text, str) and text.strip() for text in listed):
        raise UsageError(f"{key} must be a text or a list of texts, not {value!r:.80}")
    return listed


def words(key: str, value: Any) -> list[str]:
    """Like `texts`, but commas also separate, so `"a, b"` gives two names."""
    found = [word.strip() for text in texts(key, value) for word in text.split(",") if word.strip()]
    return texts(key, found)


def lower_words(key: str, value: Any) -> list[str]:
    return [word.lower().replace("-", "_") for word in words(key, value)]


def check_names(key: str, value: Any) -> list[str]:
    """Return names of checks or groups. A check's name gets the letter case in which it was registered."""
    known = {name.lower(): name for name in known_checks()}
    return [known.get(word, word) for word in lower_words(key, value)]
