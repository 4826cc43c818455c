"""Multiplies a row's `grid` out, and fills its templates. Both work on the cells as they were written."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import product
from typing import Any

from omni_pipelines.apps.batch import cells
from omni_pipelines.apps.batch.columns import TEMPLATES, column_of, is_note
from omni_pipelines.spec.limits import parse_json, require_shallow, require_within
from omni_pipelines.spec.prompts import json_object

# {colour}, {Camera angle} or {number:04}. No JSON matches this, so a caption's own braces need no escaping.
_FIELD = re.compile(r"\{([^\W\d][\w -]*)(?::(0?\d{0,2}(?:\.\d)?[df]?))?\}")
SEED_FIELD = re.compile(r"\{seed(?::(0?\d{0,2})d?)?\}", re.IGNORECASE)


def grid_rows(row: Mapping[Any, Any]) -> Iterator[Mapping[Any, Any]]:
    """A row for each combination of the grid's values. The last axis changes fastest."""
    header = _header_of("grid", row)
    if header is None:
        yield row
        return
    others = {name: value for name, value in row.items() if name != header}
    axes = {} if _is_empty(row[header]) else _axes(row[header])
    require_within("jobs", math.prod(map(len, axes.values())), "The `grid`")
    for axis in axes:
        own_header = _header_of(column_of(axis), others)
        if own_header is not None and not _is_empty(others.pop(own_header)):
            raise ValueError(f"`{axis}` is given twice: in the job and in its `grid`.")
    for values in product(*axes.values()):
        yield others | dict(zip(axes, values, strict=True))


def filled(row: Mapping[Any, Any], default_templates: Mapping[str, Any]) -> tuple[Mapping[Any, Any], bool]:
    """The row with each template's result in the template's place, and whether its `name` still awaits the seed."""
    own_headers = {template: _header_of(template, row) for template in TEMPLATES}
    if not default_templates and not any(own_headers.values()):
        return row, False

    result = {header: value for header, value in row.items() if header not in own_headers.values()}
    values = {column_of(str(header)): value for header, value in result.items() if not _is_empty(value)}
    awaits_seed = False
    for template_name, column in TEMPLATES.items():
        own = row.get(own_headers[template_name])
        template = default_templates.get(template_name) if _is_empty(own) else own
        if template is None:
            continue
        used = {column_of(field[1]) for field in _FIELD.finditer(str(template))}
        if column in values and column not in used:
            if _is_empty(own):
                continue  # A job's own value beats a default template.
            raise ValueError(f"Give `{column}` or `{template_name}`, not both, unless the template uses {{{column}}}.")
        awaits_seed = column == "name" and "seed" in used
        values[column] = _name(template, values) if column == "name" else _prompt(template, values, template_name)
        result.pop(_header_of(column, result), None)
        result[column] = values[column]
    return result, awaits_seed


def with_seed(name: str, seed: int) -> str:
    return SEED_FIELD.sub(lambda field: format(seed, field[1] or ""), name)


def _header_of(column: str, row: Mapping[Any, Any]) -> Any:
    return next((header for header in row if column_of(str(header)) == column and not is_note(header)), None)


def _is_empty(value: Any) -> bool:
    return cells.is_missing(value) or (isinstance(value, str) and not value.strip())


def _axes(grid: Any) -> dict[str, list[Any]]:
    advice = '`grid` should give a list of values for each column, as in {"colour": ["red", "blue"], "seed": [1, 2]}.'
    try:
        grid = parse_json(grid) if isinstance(grid, str) else grid
    except ValueError:
        raise ValueError(advice) from None
    if not isinstance(grid, Mapping) or not all(isinstance(axis, list | tuple | range) for axis in grid.values()):
        raise ValueError(advice)
    if not all(grid.values()):
        raise ValueError(advice)
    return {str(name): axis for name, axis in grid.items()}


def _prompt(template: Any, values: Mapping[str, Any], template_name: str) -> Any:
    """In a JSON caption each string is filled by itself, so that a value with quotes in it leaves the JSON valid."""
    caption = json_object(template) if isinstance(template, str) else template
    require_shallow(caption, f"`{template_name}`")

    def fill(text: str) -> str:
        return _FIELD.sub(lambda field: _text_of(field, values, template_name), text)

    return _in_strings(template if caption is None else caption, fill)


def _in_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {key: _in_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_in_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _name(template: Any, values: Mapping[str, Any]) -> str:
    """Only the template's own slashes make folders. The seed is filled in later, once each sample has one."""

    def text_of(field: re.Match[str]) -> str:
        if SEED_FIELD.fullmatch(field[0]):
            return field[0]
        return _text_of(field, values, "name_template").replace("/", "_")

    return _FIELD.sub(text_of, cells.word(template))


def _text_of(field: re.Match[str], values: Mapping[str, Any], template_name: str) -> str:
    name, form = field.groups()
    if column_of(name) not in values:
        known = ", ".join(values) or "none"
        raise ValueError(f"`{template_name}` uses {{{name}}}, which this job has no value for. It has {known}.")
    value = values[column_of(name)]
    try:
        if form:
            return format(cells.real(value) if "." in form or "f" in form else cells.whole(value), form)
    except ValueError:
        raise ValueError(f"`{template_name}` formats {{{name}}} as a number, but it is {str(value)[:60]!r}.") from None
    if isinstance(value, Mapping | list | tuple):
        return json.dumps(cells.label(value), ensure_ascii=False)
    is_whole_float = isinstance(value, float) and value.is_integer()  # pandas makes 3.0 of 3 beside an empty cell.
    return str(int(value) if is_whole_float else value).strip()
