"""A result as JSON, and back."""

from __future__ import annotations

import sys
from typing import Any

import attrs

from gradspec._core.dtypes import as_dtypes, dtype_name
from gradspec._core.faults import ErrorMap, Kind, Place
from gradspec._core.waivers import Waiver
from gradspec._report.results import Result

_TEXTS = [field.name for field in attrs.fields(Result) if str(field.type) == "str"] + ["dtype", "status"]


def to_json(result: Result) -> dict[str, Any]:
    fields = attrs.asdict(result)
    fields |= {"dtype": dtype_name(result.dtype), "status": result.status.value}
    fields["kind"] = result.kind and result.kind.value
    if result.allowance_used is not None:  # JSON has no infinity.
        fields["allowance_used"] = min(result.allowance_used, sys.float_info.max)
    return fields


def _record(kind: Any, fields: dict[str, Any] | None) -> Any:
    return kind(**{name: fields[name] for name in attrs.fields_dict(kind) if name in fields}) if fields else None


def from_json(fields: dict[str, Any]) -> Result:
    """Fields and kinds that a later release may add are ignored."""
    for name in _TEXTS:
        if not isinstance(fields.get(name, ""), str):
            raise TypeError(f"{name} must be text")
    converted = {
        "dtype": as_dtypes(fields["dtype"])[0],
        "seconds": float(fields.get("seconds", 0)),
        "kind": fields["kind"] if fields.get("kind") in list(Kind) else None,
        "place": _record(Place, fields.get("place")),
        "waivers": [_record(Waiver, waiver) for waiver in fields.get("waivers", ())],
        "error_map": _record(ErrorMap, fields.get("error_map")),
    }
    return _record(Result, fields | converted)
