"""Reads a request's body, in any of its three encodings, into one flat dict of fields."""

import re
from typing import Any

from pydantic_core import from_json
from starlette.datastructures import UploadFile
from starlette.requests import Request

_NESTS = ("extra_body", "extra_params", "extra_args")  # Their keys count as fields.
_FORMS = ("multipart/form-data", "application/x-www-form-urlencoded")
_MOST_FILES = 16


async def read_json(request: Request) -> dict[str, Any]:
    return json_object(await request.body(), "The body")


async def read_fields(request: Request, most_bytes: int) -> dict[str, Any]:
    """An uploaded file's value is its bytes."""
    body = await request.body()
    # curl calls any body a form unless it is told otherwise.
    is_form = request.headers.get("content-type", "").lower().startswith(_FORMS) and not body.lstrip().startswith(b"{")
    fields = await _read_form(request, most_bytes) if is_form else json_object(body, "The body")
    for name in _NESTS:
        for key, value in json_object(fields.pop(name, None) or {}, f"`{name}`").items():
            if fields.get(key) is not None and str(fields[key]).lower() != str(value).lower():
                raise ValueError(f"`{key}` is given twice: as a field, and in `{name}`.")
            fields[key] = value
    return {name: value for name, value in fields.items() if value is not None}


def json_object(value: Any, subject: str) -> dict[str, Any]:
    """An object, which may still be JSON text."""
    parsed = json_value(value, subject)
    if not isinstance(parsed, dict):
        raise ValueError(f"{subject} should be a JSON object.")
    return parsed


def json_value(value: Any, subject: str) -> Any:
    try:
        return from_json(value, allow_inf_nan=False) if isinstance(value, str | bytes) else value
    except ValueError as error:
        raise ValueError(f"{subject} is not valid JSON: {error}.") from None


async def _read_form(request: Request, most_bytes: int) -> dict[str, Any]:
    """OpenAI's client writes nested values as `a[b][c]`, and lists as `a[]`."""
    fields: dict[str, Any] = {}
    async with request.form(max_files=_MOST_FILES, max_part_size=most_bytes) as form:
        for key, item in form.multi_items():
            value = await item.read() if isinstance(item, UploadFile) else item
            *parents, last = re.findall(r"[^\[\]]+", key) or [key]
            place = fields
            for parent in parents:
                place = place.setdefault(parent, {})
                if not isinstance(place, dict):
                    raise ValueError(f"`{parent}` is given twice.")
            if key.endswith("[][]"):
                raise ValueError(f"`{last}` has rows, which a form cannot hold. Send it as JSON text.")
            if key.endswith("[]") and isinstance(place.setdefault(last, []), list):
                place[last].append(value)
            elif last in place:
                raise ValueError(f"`{last}` is given twice.")
            else:
                place[last] = value
    return fields
