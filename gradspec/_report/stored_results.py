"""A result as JSON, and back."""

from __future__ import annotations

import sys
from typing import Any

import attrs

from gradspec._core.dtypes import as_dtypes, dtype_name
from gradspec._core.faults import ErrorMap, Facts, Kind, Place
from gradspec._core.waivers import Waiver
from gradspec._report.results import OtherWarning, Result


def to_json(result: Result) -> dict[str, Any]:
    """Return the result as plain data that `json.dumps` accepts."""
    fields = attrs.asdict(result)
    fields |= {"dtype": dtype_name(result.dtype), "status": result.status.value}
    for record in (fields, *fields["other_warnings"]):
        record["kind"] = record["kind"] and record["kind"].value
    if result.allowance_used is not None:  # JSON has no infinity.
        fields["allowance_used"] = min(result.allowance_used, sys.float_info.max)
    return fields


def _record(record_class: Any, fields: dict[str, Any] | None) -> Any:
    """Build an attrs record from those of the fields that it has. Return None if there are no fields."""
    if not fields:
        return None
    known = {}
    for field in attrs.fields(record_class):
        if field.name in fields:
            if field.type == "str" and not isinstance(fields[field.name], str):
                raise TypeError(f"{field.name} must be text")
            known[field.name] = fields[field.name]
    return record_class(**known)


def _failure_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Convert the fields that a result shares with each of its other warnings."""
    return {
        "kind": fields["kind"] if fields.get("kind") in list(Kind) else None,
        "place": _record(Place, fields.get("place")),
        "facts": _record(Facts, fields.get("facts")) or Facts(),
    }


def from_json(fields: dict[str, Any]) -> Result:
    """Build a result from the data of `to_json`. Fields and kinds that a later release may add are ignored."""
    for name in ("dtype", "status"):
        if not isinstance(fields[name], str):
            raise TypeError(f"{name} must be text")
    other_warnings = fields.get("other_warnings", ())
    converted = {
        "dtype": as_dtypes(fields["dtype"])[0],
        "seconds": float(fields.get("seconds", 0)),
        "waivers": [_record(Waiver, waiver) for waiver in fields.get("waivers", ())],
        "error_map": _record(ErrorMap, fields.get("error_map")),
        "other_warnings": [_record(OtherWarning, warning | _failure_fields(warning)) for warning in other_warnings],
    }
    return _record(Result, fields | converted | _failure_fields(fields))
