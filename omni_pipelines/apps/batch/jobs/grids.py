"""Multiplies a row's `grid` out. It works on the cells as they were written."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice, product
from typing import Any

from omni_pipelines.dialects import cells
from omni_pipelines.dialects.columns import column_of, header_of
from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.limits import limit, parse_json, require_within

_ADVICE = '`grid` should give a list of values for each column, as in {"colour": ["red", "blue"], "seed": [1, 2]}.'


def grid_rows(row: Mapping[Any, Any]) -> Iterator[Mapping[Any, Any]]:
    """A row for each combination of the grid's values. The last axis changes fastest."""
    grid_header = header_of("grid", row)
    if cells.is_empty(row.get(grid_header)):
        yield row
        return
    others = dict(row)
    axes = _axes(others.pop(grid_header))
    for axis in axes:
        own_header = axis if axis in others else header_of(column_of(axis), others)
        if not cells.is_empty(others.pop(own_header, None)):
            raise ArgumentError("`{}` is given twice: in the job and in its `grid`.", axis)
    for values in product(*axes.values()):
        yield others | dict(zip(axes, values, strict=True))


def _axes(grid: Any) -> dict[str, list[Any]]:
    if isinstance(grid, str):
        with suppress(ValueError):
            grid = parse_json(grid)
    if not isinstance(grid, Mapping):
        raise ValueError(_ADVICE)
    axes, points = {}, 1
    for name, axis in grid.items():
        axes[str(name)] = _values_of(axis)
        points *= len(axes[str(name)])
        require_within("jobs", points, Message("The `grid`"))
    return axes


def _values_of(axis: Any) -> list[Any]:
    """A list, a range, an array, a tensor, a pandas column or any other iterable."""
    is_single_value = isinstance(axis, str | bytes | Mapping) or getattr(axis, "ndim", 1) == 0
    if is_single_value or not isinstance(axis, Iterable):
        raise ValueError(_ADVICE)
    values = [cells.plain_data(value) for value in islice(axis, limit("jobs") + 1)]
    if not values:
        raise ValueError(_ADVICE)
    return values
