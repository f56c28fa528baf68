"""Reading and writing users' files, with errors of one line."""

from __future__ import annotations

import io
import json
import os
import secrets
from pathlib import Path

from gradspec._core.errors import UsageError

PathLike = str | os.PathLike[str]


def read_text(path: PathLike) -> str:
    """UTF-8 or UTF-16, with or without a byte order mark, and with any line ending."""
    try:
        content = Path(path).read_bytes()
        return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise UsageError(f"cannot read {path}: line {line} is not UTF-8; save the file as UTF-8") from None


def _beside(target: Path) -> Path:
    return target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.tmp")


def _is_stream(path: PathLike) -> bool:
    return Path(path).exists() and not Path(path).is_file() and not Path(path).is_dir()


def require_writable(path: PathLike) -> None:
    target = Path(path).resolve()
    if target.is_dir():
        raise UsageError(f"cannot write {path}: it is a folder")
    if _is_stream(path):
        return
    try:
        (probe := _beside(target)).touch()
        probe.unlink()
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def write_atomically(path: PathLike, text: str | bytes) -> None:
    content = text if isinstance(text, bytes) else text.encode("utf-8", "backslashreplace")
    target = Path(path).resolve()
    draft = _beside(target)
    try:
        if _is_stream(path):  # Such as /dev/stdout, which must not be replaced.
            Path(path).write_bytes(content)
            return
        try:
            draft.write_bytes(content)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def require_new(path: str | None) -> None:
    if path is not None:
        if Path(path).is_file():
            raise UsageError(f"{path} exists, and what was typed into it would be lost; choose another name")
        require_writable(path)


def emit(content: str, path: str | None) -> None:
    """To a new file, or else to standard output."""
    require_new(path)
    if path is None:
        print(content, end="")
    else:
        write_atomically(path, content)
