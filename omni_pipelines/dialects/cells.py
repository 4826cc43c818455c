"""Parsers for a job's values, which accept the spellings that spreadsheets, JSON writers and people use."""

import json
import math
import numbers
import os
import re
import unicodedata
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.limits import parse_json, require_shallow, require_within

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d{1,3})?")
_GROUPED = re.compile(r"[1-9]\d{0,2}([ ,.'’_])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]0+)?")
_SIZE = re.compile(r"(\d{1,9})\s*[x×*]\s*(\d{1,9})(?:\s*px)?")
_SPREADSHEET_ERRORS = ("#N/A", "#NAME?", "#REF!", "#VALUE!", "#DIV/0!", "#ERROR!")
_TRUTH = dict.fromkeys(("true", "yes", "y", "on", "1", "1.0", "x", "wahr", "vrai", "verdadero"), True)
_TRUTH |= dict.fromkeys(("false", "no", "n", "off", "0", "0.0", "falsch", "faux", "falso"), False)


def _plain(value: Any) -> str:
    """Normalized lowercase text, without the `'` or `="..."` that makes a spreadsheet keep a number as text."""
    text = unicodedata.normalize("NFKC", str(value)).strip().lower()
    text = text.replace("−", "-").removeprefix("'")
    if text.startswith('="') and text.endswith('"'):
        return text[2:-1]
    return text


def is_missing(value: Any) -> bool:
    """None, or what pandas has in an empty cell: NaN, NA or NaT."""
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return True
    return isinstance(value, numbers.Real) and value != value


def is_empty(value: Any) -> bool:
    return is_missing(value) or (isinstance(value, str) and not value.strip())


def whole(value: Any) -> int:
    if type(value) is int:
        return value
    text = _plain(value)
    if text.isdecimal():
        return int(text)
    if re.fullmatch(r"\d{1,3}[.,]000", text):
        raise ValueError(f"could be {text[:-4]} or {text[:-4]}000; write it without the {text[-4]!r}")
    if grouped := _GROUPED.fullmatch(text):
        ungrouped = text.replace(grouped[1], "")  # Group 1 is the thousands separator.
        return int(re.split("[.,]", ungrouped)[0])

    number = Decimal(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None
    if number is None or number != number.to_integral():
        raise ValueError("should be a whole number")
    has_positive_exponent = int(number.as_tuple().exponent) > 0
    is_inexact_float = isinstance(value, float) and abs(value) >= 2**53
    if has_positive_exponent or is_inexact_float:
        raise ValueError("has lost its last digits, as long numbers do in a spreadsheet; format the column as text")
    return int(number)


def real(value: Any) -> float:
    """A comma is read as a decimal point, since no setting reaches the thousands."""
    text = _plain(value)
    if not _NUMBER.fullmatch(text):
        raise ValueError("should be a number")
    return float(text.replace(",", "."))


def shift(value: Any) -> float | str:
    return "scheduler" if _plain(value) == "scheduler" else real(value)


def truth(value: Any) -> bool:
    if _plain(value) not in _TRUTH:
        raise ValueError("should be true or false")
    return _TRUTH[_plain(value)]


def upsampler(value: Any) -> bool | str:
    return truth(value) if _plain(value) in _TRUTH else word(value)


def word(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise ValueError("should be text")
    text = str(value).strip()
    if text in _SPREADSHEET_ERRORS:
        raise ValueError("is a spreadsheet's error message")
    return text


def path(value: Any) -> str:
    return word(os.fspath(value) if isinstance(value, os.PathLike) else value)


def label(value: Any) -> Any:
    """The value as plain JSON data. What JSON has no form for, such as a date, becomes text."""
    if type(value) not in (str, int, bool):
        require_shallow(value, "is too deep: it")
        try:
            text = json.dumps(value, default=lambda item: item.tolist() if hasattr(item, "tolist") else str(item))
        except TypeError as error:
            raise ValueError(f"should be valid JSON: {error}") from None
        value = json.loads(text, parse_constant=lambda _: None)
    require_within("prompt_characters", len(str(value)), "is too long: it")
    return value


def choice(value: Any) -> str:
    return word(value).lower()


def prompt(value: Any) -> str:
    """A caption given as an object is serialized to JSON, as the pipeline would do."""
    if isinstance(value, list | tuple):
        raise ValueError("should be one prompt; give each its own job")
    text = json.dumps(dict(value), default=str) if isinstance(value, Mapping) else word(value)
    if re.search("[\ud800-\udfff]", text):
        raise ValueError("holds half of a character (a lone surrogate)")
    require_within("prompt_characters", len(text), "is too long: it")
    return text


def is_size(value: Any) -> bool:
    return _SIZE.fullmatch(_plain(value)) is not None


def size(value: Any) -> tuple[int, int]:
    """The width and the height."""
    if not (match := _SIZE.fullmatch(_plain(value))):
        raise ValueError("should be WIDTHxHEIGHT, such as 1280x720")
    return int(match[1]), int(match[2])


def plain_data(value: Any) -> Any:
    """An array or a tensor as a list, and one of their numbers as Python's."""
    return value.tolist() if hasattr(value, "tolist") else value


def _items(value: Any, separator: str = r"[,;\s–-]") -> list[Any]:
    value = plain_data(value)
    if isinstance(value, list | tuple):
        return list(value)
    return re.split(rf"\s*{separator}\s*", _plain(value).strip("[]() "))


def reals(value: Any) -> list[float]:
    return [real(item) for item in _items(value)]


def signed_reals(value: Any) -> list[float]:
    """A row of numbers, in which a dash is a minus sign and not a range."""
    separator = ";" if ";" in _plain(value) else r"[,\s]"
    return [real(item) for item in _items(value, separator)]


def wholes(value: Any) -> list[int]:
    return [whole(item) for item in _items(value)]


def pairs(value: Any) -> dict[str, Any]:
    """An object, or text such as `edge; depth=depth.mp4`."""
    if isinstance(value, str):
        is_json = value.lstrip().startswith(("{", "["))
        value = parse_json(value) if is_json else re.split(r";|,(?!\d)", value)
    if isinstance(value, Mapping):
        return {choice(name): item for name, item in value.items()}
    if not isinstance(value, list | tuple):
        raise ArgumentError("should be pairs, as in `edge=edges.mp4; depth=depth.mp4`")
    split = [word(item).partition("=") for item in value if word(item)]
    return {choice(name): item.strip() or None for name, _, item in split}


def weighted_source(text: str) -> tuple[str, float]:
    """Parses `SOURCE` or `SOURCE=WEIGHT`. An `=` with no number after it is part of the source."""
    source, _, weight = text.rpartition("=")
    if source and _NUMBER.fullmatch(_plain(weight)):
        return source.strip(), real(weight)
    return text, 1.0


def adapters(value: Any) -> dict[str, float]:
    """A weight for each source, from an object, a list, or text such as `a.safetensors=0.8; b.safetensors`."""
    if isinstance(value, str):
        if _plain(value) == "none":
            return {}
        is_json = value.lstrip().startswith(("{", "["))
        value = parse_json(value) if is_json else [item for item in value.split(";") if item.strip()]
    if isinstance(value, Mapping):  # Parquet gives each row the keys of all rows, with None for those of others.
        weighted = [(path(source), real(weight)) for source, weight in value.items() if not is_missing(weight)]
    else:
        value = plain_data(value)
        weighted = [weighted_source(path(item)) for item in (value if isinstance(value, list | tuple) else [value])]
    if len(dict(weighted)) < len(weighted):
        raise ValueError("names an adapter twice")
    if not all(source and math.isfinite(weight) for source, weight in weighted):
        raise ValueError("should be adapters with finite weights, as in `a.safetensors=0.8; b.safetensors`")
    return dict(weighted)


def weights(value: Any) -> dict[str, float]:
    return {name: real(item) for name, item in pairs(value).items()}
