"""Hashes entries and options by their values."""

from __future__ import annotations

import io
import os
import sys
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradspec._cli.changes.dependencies import Address
from gradspec._cli.changes.outlines import digest
from gradspec._core.tensors import dense


class Fingerprint(NamedTuple):
    #: None if the value cannot be pickled, so that nothing shows whether it has changed.
    digest: str | None
    #: The classes and functions that the value refers to.
    definitions: set[Address]


def _stable_form(value: Any) -> tuple[Any, ...] | None:
    """Return a stand-in for a value whose own pickle differs from one process to the next, or with a comment."""
    if isinstance(value, Tensor):  # Its pickle holds a memory address.
        elements = dense(value.detach()).cpu().resolve_conj().resolve_neg().contiguous().reshape(-1)
        content = digest(elements.view(torch.uint8).numpy().tobytes())
        return type(value).__name__, str(value.dtype), tuple(value.shape), value.requires_grad, content
    if isinstance(value, CodeType):  # Its pickle holds line numbers.
        return value.co_code, value.co_consts, value.co_names, value.co_varnames
    return None


def fingerprint(value: object) -> Fingerprint:
    """Hash a value. Importable classes and functions count by name only, and are returned beside the hash."""
    import cloudpickle

    definitions = set()

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, part: Any) -> Any:
            if isinstance(part, (type, FunctionType)):
                if file := getattr(sys.modules.get(part.__module__), "__dict__", {}).get("__file__"):
                    definitions.add((os.path.realpath(file), part.__qualname__.partition(".")[0]))
            elif (form := _stable_form(part)) is not None:
                return tuple, (form,)
            return super().reducer_override(part)

    content = io.BytesIO()
    try:
        Pickler(content).dump(value)
    except Exception:  # A user's object may raise anything.
        return Fingerprint(None, definitions)
    return Fingerprint(digest(content.getvalue()), definitions)
