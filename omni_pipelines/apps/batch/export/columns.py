"""Gives each column of the index one type, as Arrow needs it, whatever the user has corrected or added."""

from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any, TypeAlias

from omni_pipelines.apps.batch.store.index import as_text

# The name of a scalar type in `datasets`, a list with the items' type, or a dict with each field's. None fits any type.
Type: TypeAlias = "str | list[Type] | dict[str, Type] | None"
_EXACT_IN_A_FLOAT = 2**53
_LONG = "long"  # an int64 that a float would round


class Columns:
    """A column whose values have no common type becomes text."""

    def __init__(self, rows: Iterable[Mapping[str, Any]]) -> None:
        found: dict[str, Type] = {}
        for row in rows:
            for column, value in row.items():
                found[column] = _common(found.get(column), _type_of(value))
        self.types = {column: _settled(kind) for column, kind in found.items()}

    def conform(self, row: Mapping[str, Any]) -> dict[str, Any]:
        return _conformed(row, self.types)


def _type_of(value: Any) -> Type:
    match value:
        case None:
            return None
        case bool():
            return "bool"
        case int() if abs(value) < 2**63:
            return "int64" if abs(value) <= _EXACT_IN_A_FLOAT else _LONG
        case float():
            return "float64"
        case list():
            return [reduce(_common, map(_type_of, value), None)]
        case dict():
            return {key: _type_of(item) for key, item in value.items()}
    return "string"


def _common(one: Type, other: Type) -> Type:
    if one is None or other is None or one == other:
        return other if one is None else one
    if isinstance(one, list) and isinstance(other, list):
        return [_common(one[0], other[0])]
    if isinstance(one, dict) and isinstance(other, dict):
        return {key: _common(one.get(key), other.get(key)) for key in one | other}
    for wider in ("float64", _LONG):
        if (one, other) in (("int64", wider), (wider, "int64")):
            return wider
    return "string"


def _settled(kind: Type) -> Type:
    """Parquet has no object without fields, so that is text too."""
    if isinstance(kind, list):
        return [_settled(kind[0])]
    if isinstance(kind, dict) and kind:
        return {key: _settled(item) for key, item in kind.items()}
    return "int64" if kind == _LONG else kind or "string"


def _conformed(value: Any, kind: Type) -> Any:
    if value is None:
        return None
    if isinstance(kind, list):
        return [_conformed(item, kind[0]) for item in value]
    if isinstance(kind, dict):
        return {key: _conformed(value.get(key), item) for key, item in kind.items()}
    if kind == "string":
        return as_text(value)
    return float(value) if kind == "float64" else value
