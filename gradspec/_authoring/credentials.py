"""Recognizes passwords, tokens and keys, so that they are never written into a file of entries."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

#: What is written in place of a credential.
REDACTED = "redacted"

_SECRET_NAME = re.compile(
    r"""
    pass(word|wd|phrase|code) | secret | credential | authorization | cookie | webhook | connection_?string
    | (^|_)(pwd?|pass|auth|bearer|dsn|jwt|netrc|pat|creds?)($|_)
    | (api|access|private|license|account|client|session|signing|encryption|ssh|aws|wandb|openai|master)_?key
    """,
    re.VERBOSE,
)
# In a model, most names with "token" are about the tokens of a sequence.
_TOKEN_NAME = re.compile(r"token$")
_SEQUENCE_TOKEN_NAME = re.compile(r"(^|_)(pad|[be]o[st]|unk|sep|cls|class|mask|image|video|audio|start|end|stop)_")
# No access token is as short as "cls" or "average".
_SHORTEST_TOKEN = 8
_SECRET_TEXT = re.compile(
    r"""
    \b(hf|gh[pousr]|github_pat|npm|[srp]k_(live|test))_\w{12,}  # Tokens whose issuers mark them with a prefix.
    | \b(sk|glpat|pypi|xox[a-z])-[\w-]{12,} | \b(AKIA|ASIA)[A-Z0-9]{12,} | \bAIza[\w-]{20,}
    | \beyJ[\w-]{8,}\.[\w-]{8,}  # A JSON web token.
    | -----BEGIN[ A-Z]*KEY | \b(Bearer|Basic)\s+[\w.+/=-]{8,}
    | ://[^/\s]+@ | ^[\w.-]+:\S+@[\w.-]+  # A user's name and password in front of a host.
    # A setting in a URL, a connection string or JSON. The name of a sample, such as "class_token=True", is none.
    | (?i:(password|passwd|pwd|secret|credential)s?["']?\s*[=:]\s*(?!True|False|None)\S)
    | (?i:(token|key|\b(sig|signature|pass|auth))["']?\s*[=:]\s*["']?(?=[\w%+/.-]*\d|[\w%+/.-]{16})[\w%+/.-]{6})
    | (?i:--[\w-]*(password|secret|token|key)\s+\S)  # On a command line.
    | [0-9a-fA-F]{32,} | [0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}
    """,
    re.VERBOSE,
)
_LONG_RUN = re.compile(r"[A-Za-z0-9+=]{20,}")
# Random letters and digits switch between a digit and a letter far more often than a name such as "ResNet50V2" does.
_FEWEST_GROUPS_OF_DIGITS = 3


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower()


def is_secret_name(name: str) -> bool:
    """Return whether the name of an argument, field or header says that its value is a credential."""
    return bool(_SECRET_NAME.search(_snake_case(name)))


def _is_token_name(name: str) -> bool:
    name = _snake_case(name)
    return bool(_TOKEN_NAME.search(name)) and not _SEQUENCE_TOKEN_NAME.search(name)


def _looks_random(text: str) -> bool:
    return any(len(re.findall(r"\d+", run)) >= _FEWEST_GROUPS_OF_DIGITS for run in _LONG_RUN.findall(text))


def _holds_secret_of_environment(text: str) -> bool:
    """Return whether the text holds the value of an environment variable such as HF_TOKEN."""
    if len(text) < _SHORTEST_TOKEN:
        return False
    for name, value in os.environ.items():
        # PWD and OLDPWD are folders, although "pwd" is short for a password elsewhere.
        if len(value) < _SHORTEST_TOKEN or value not in text or name in ("PWD", "OLDPWD"):
            continue
        if is_secret_name(name) or _is_token_name(name) or name.upper().endswith("_KEY"):
            return True
    return False


def is_credential(text: str, names: Iterable[str] = ()) -> bool:
    """Return whether a text is or holds a credential, judging by its look and by the names that it is stored under."""
    for name in names:
        if text and (is_secret_name(name) or (_is_token_name(name) and len(text) >= _SHORTEST_TOKEN)):
            return True
    return bool(_SECRET_TEXT.search(text)) or _looks_random(text) or _holds_secret_of_environment(text)
