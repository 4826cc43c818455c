"""Reads a request, in any of its three encodings, as a list of names and values."""

import codecs
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import parse_qsl

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import FormParser, parse_options_header
from starlette.requests import Request

from omni_pipelines.dialects.http_fields import NESTS, Pair
from omni_pipelines.dialects.http_values import json_object
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.limits import require_within

_MOST_FORM_FIELDS = 1000


def read_body(request: Request, body: bytes) -> list[Pair]:
    """The query's parameters count as fields too. A name may come several times. A large body takes a while."""
    media_type, options = parse_options_header(request.headers.get("content-type", ""))
    # curl calls any body a form unless it is told otherwise.
    looks_like_json = body.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{")
    try:
        if media_type.lower() == b"multipart/form-data" and not looks_like_json:
            fields = _nested(_multipart_fields(body, options.get(b"boundary")))
        elif media_type.lower() == b"application/x-www-form-urlencoded" and not looks_like_json:
            fields = _nested(_url_encoded_fields(body))
        else:
            fields = json_object(body)
    except UnicodeDecodeError:
        raise ValueError("The form's text is not UTF-8.") from None
    return [*_flattened(fields, depth=1), *request.query_params.multi_items()]


def _url_encoded_fields(body: bytes) -> list[Pair]:
    _require_few(body.count(b"&") + 1)
    return parse_qsl(body.decode(), keep_blank_values=True, errors="strict")


def _multipart_fields(body: bytes, boundary: bytes | None) -> list[Pair]:
    """Starlette's own reader would take text that is not UTF-8 for Latin-1, and drop a part that is cut short."""
    pairs: list[Pair] = []
    is_complete = False

    def add(name: bytes, value: str | bytes) -> None:
        _require_few(len(pairs) + 1)
        pairs.append((name.decode(), value))

    def on_field(field: Any) -> None:
        add(field.field_name, field.value.decode())

    def on_file(file: Any) -> None:
        add(file.field_name, file.file_object.getvalue())

    def on_end() -> None:
        nonlocal is_complete
        is_complete = True

    in_memory = {"MAX_MEMORY_FILE_SIZE": len(body)}
    try:
        FormParser("multipart/form-data", on_field, on_file, on_end, boundary, config=in_memory).write(body)
    except FormParserError as error:
        raise ValueError(f"The form is not valid multipart data: {str(error)[:100]}.") from None
    if not is_complete:
        raise ValueError("The form is cut short: it lacks its closing boundary.")
    return pairs


def _require_few(count: int) -> None:
    if count > _MOST_FORM_FIELDS:
        raise ValueError(f"The form has more than {_MOST_FORM_FIELDS:,} fields.")


def _nested(pairs: Iterable[Pair]) -> dict[str, Any]:
    """OpenAI's client writes nested values as `a[b][c]`, and lists as `a[]`."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        require_within("nesting", max(key.count("["), key.count("]")), "A field's name")
        *parents, last = re.findall(r"[^\[\]]+", key) or [key]
        place = fields
        for parent in parents:
            place = place.setdefault(parent, {})
            if not isinstance(place, dict):
                raise ArgumentError("`{}` is given twice.", parent[:60])
        if key.endswith("[][]"):
            raise ArgumentError("`{}` has rows, which a form cannot hold. Send it as JSON text.", last[:60])
        if key.endswith("[]") and isinstance(place.setdefault(last, []), list):
            place[last].append(value)
        elif last in place:
            raise ArgumentError("`{}` is given twice.", last[:60])
        else:
            place[last] = value
    return fields


def _flattened(fields: Mapping[str, Any], depth: int) -> Iterator[Pair]:
    require_within("nesting", depth, "The body")
    for name, value in fields.items():
        if name not in NESTS:
            yield name, value
        elif value:
            yield from _flattened(json_object(value, name), depth + 1)
