"""Expectation files: rules in TOML, kept outside the entries."""

from __future__ import annotations

import builtins
import re
from collections.abc import Callable
from typing import Any

from gradspec._core.errors import UsageError, unknown
from gradspec._core.faults import Kind
from gradspec._core.files import PathLike
from gradspec._run import toml_files as toml
from gradspec._run.rule_validation import validate_shared_rules
from gradspec._spec.rules import AllowList, ExpectedFailure, Rule, Skip, WiderTolerance, as_bounds

FORMAT = 1
_ACTIONS = {kind.action: kind for kind in (Skip, ExpectedFailure, WiderTolerance, AllowList)}
#: The keys that only one action takes.
_ONLY_FOR = {
    **dict.fromkeys(("match", "raises", "status", "kind", "tensors", "exception", "raised_at"), "xfail"),
    **dict.fromkeys(("atol", "rtol"), "tolerance"),
}


def _single(key: str, value: Any) -> str:
    if not isinstance(value, str):
        raise UsageError(f"{key} must be a text in quotes, not {value!r:.80}")
    return value


def _word(key: str, value: Any) -> str:
    return _single(key, value).strip().lower()


def _single_spaced(key: str, value: Any) -> str:
    if not _single(key, value).strip():
        raise UsageError(f"{key} is empty; leave the key out to accept any")
    return " ".join(value.split())


def _status(key: str, value: Any) -> str:
    status = _word(key, value)
    if status not in ("warning", "error"):
        raise UsageError(f"{key} must be 'warning' or 'error', not {value!r:.80}; leave it out to expect a failure")
    return status


def _kind(key: str, value: Any) -> Kind:
    name = re.sub(r"[ -]", "_", _word(key, value))
    if name not in list(Kind):
        raise UsageError(unknown(key, value, map(str, Kind)))
    return Kind(name)


def _number(key: str, value: Any) -> Any:
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        raise UsageError(f"{key} must be a number, not {value!r:.80}") from None


def _versions(text: str) -> str:
    """Turn the value of `torch` into a version specifier. A bare release such as `2.9` means all of its patches."""
    text = text.strip()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return f"=={text}.*"
    return f"=={text}" if text[:1].isdigit() else text


def _exception(name: str) -> Any:
    """Return the built-in exception class of this name, in any letter case."""
    known = {
        key.lower(): value
        for key, value in vars(builtins).items()
        if isinstance(value, type) and issubclass(value, BaseException)
    }
    if name.lower() not in known:
        raise UsageError(f"raises takes Python's built-in exceptions, not {name!r}; use the key exception for others")
    return known[name.lower()]


#: For each key of a rule, the function that validates and converts its value.
_READERS: dict[str, Callable[[str, Any], Any]] = {
    "action": _word,
    "reason": _single,
    "checks": toml.check_names,
    "entry": lambda key, value: [name.removeprefix("torch.").replace(".", "_") for name in toml.words(key, value)],
    "device": toml.lower_words,
    "dtype": toml.words,
    "mode": _word,
    "sample": toml.texts,
    "torch": lambda key, value: _versions(_single(key, value)),
    "exact_case": lambda key, value: {"true": True, "false": False}.get(str(value).lower(), value),
    "match": _single,
    "raises": lambda key, value: list(map(_exception, toml.words(key, value))),
    "status": _status,
    "kind": _kind,
    "tensors": lambda key, value: [label.strip() for label in toml.texts(key, value)],
    "exception": _single_spaced,
    "raised_at": _single_spaced,
    "atol": _number,
    "rtol": _number,
}


def _rule(table: Any, source: str) -> Rule:
    """Build a rule from one `[[rule]]` table. `source` names the file and the rule's number."""
    fields = {key: _READERS[key](key, value) for key, value in toml.with_known_keys(table, *_READERS).items()}
    action = fields.pop("action", None)
    if action not in _ACTIONS:
        raise UsageError(unknown("action", action, _ACTIONS) if action else "it has no action, such as 'xfail'")
    for key in fields.keys() & _ONLY_FOR:
        if _ONLY_FOR[key] != action:
            raise UsageError(f"{key} belongs to action {_ONLY_FOR[key]!r}, not {action!r}")
    if not fields.get("reason", "").strip():
        raise UsageError("it needs a reason: say why the rule is there")
    if action == "tolerance":
        fields["bounds"] = as_bounds(fields.pop("atol", 0.0), fields.pop("rtol", 0.0))
    return _ACTIONS[action](source=source, **fields)


def read_rules(path: PathLike) -> tuple[Rule, ...]:
    """Read and validate an expectations file. A mistake raises a UsageError that names the file and the rule."""
    content = toml.read_toml(path)
    place = str(path)
    rules = []
    try:
        version = next((value for key, value in content.items() if key.lower() == "format"), None)
        if type(version) is int and version > FORMAT:
            raise UsageError(f"it has format {version}, newer than this gradspec's {FORMAT}; upgrade it")
        if str(version) != str(FORMAT):
            raise UsageError(f"its first line must be: format = {FORMAT}")
        tables = toml.with_known_keys(content, "format", "rule").get("rule", [])
        for number, table in enumerate(tables if isinstance(tables, list) else [tables], start=1):
            place = f"{path}, rule {number}"
            rules.append(_rule(table, place))
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None
    validate_shared_rules(rules)
    return tuple(rules)
