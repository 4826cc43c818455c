"""The values of HTTP fields. A form has only text, which pydantic coerces as it would a query's."""

import codecs
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, FailFast, FiniteFloat, StrictStr, TypeAdapter, ValidationError
from pydantic_core import from_json

from omni_pipelines.spec.arguments import shown
from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.values import Prompt, as_list

_MOST_JSON_VALUES = 2**21  # Parsed, each takes many times the bytes that it has in the text.


def json_value(value: Any, field: str | None = None) -> Any:
    """A value that may still be JSON text. Without a `field`, it is the whole body."""
    if not isinstance(value, str | bytes):
        return value
    text = value.encode() if isinstance(value, str) else value
    if sum(map(text.count, (b",", b"[", b"{"))) > _MOST_JSON_VALUES:
        raise ArgumentError("{} has more than {:,} commas and opening brackets.", _subject(field), _MOST_JSON_VALUES)
    try:
        return from_json(text.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise ArgumentError("{} is not valid JSON: {}.", _subject(field), error) from None


def json_object(value: Any, field: str | None = None) -> dict[str, Any]:
    parsed = json_value(value, field)
    if not isinstance(parsed, dict):
        raise ArgumentError("{} should be a JSON object.", _subject(field))
    return parsed


def _subject(field: str | None) -> Message:
    return Message("The body") if field is None else Message("`{}`", field)


def is_json(value: Any) -> bool:
    """Whether it is a list or an object, parsed or still as text."""
    return isinstance(value, list | dict) or (isinstance(value, str) and value.lstrip().startswith(("[", "{")))


def plain(value: Any) -> Any:
    """The number, truth value, list or object that a form's text stands for. Other values stay as they are."""
    if not isinstance(value, str):
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    with suppress(ValueError):
        return json_value(value)
    return value


def coerced(field: str, kind: TypeAdapter[Any], value: Any) -> Any:
    try:
        return kind.validate_python(value)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ").removeprefix("Input ")
        raise ArgumentError("`{}` {} (got {}).", field, reason, shown(value)) from None


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):  # pydantic would take it for 0 or 1.
        raise ValueError("should be a number")
    return value


def _lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _items(value: Any) -> list[Any]:
    """From a JSON list, a single number, or text such as "400,1000"."""
    if isinstance(value, str) and not is_json(value):
        return value.split(",", _MOST_JSON_VALUES)
    return as_list(plain(value))


def one_of(*choices: str) -> TypeAdapter[Any]:
    form: Any = Annotated[Literal[choices], BeforeValidator(_lower_case)]
    return TypeAdapter(form)


_Whole = Annotated[int, BeforeValidator(_not_bool)]
_Number = Annotated[FiniteFloat, BeforeValidator(_not_bool)]
_Kind = TypeAdapter[Any]

BOOL: _Kind = TypeAdapter(bool)
WHOLE: _Kind = TypeAdapter(_Whole)
NUMBER: _Kind = TypeAdapter(_Number)
WORD: _Kind = TypeAdapter(Annotated[StrictStr | _Whole, BeforeValidator(_lower_case)])  # A resolution may be either.
WEIGHTS: _Kind = TypeAdapter(Annotated[dict[str, _Number], FailFast(), BeforeValidator(plain)])
_NUMBERS: _Kind = TypeAdapter(Annotated[list[_Number], FailFast(), BeforeValidator(_items)])

# How a setting of each form is coerced. Any other form is a WORD, and the request checks that it is one of its choices.
KIND_OF_FORM: dict[Any, _Kind] = {
    bool: BOOL,
    bool | str: BOOL,  # A client turns upsampling on, and never names a model to load.
    int: WHOLE,
    float: NUMBER,
    float | Literal["scheduler"]: TypeAdapter(_Number | Literal["scheduler"]),
    Prompt: TypeAdapter(StrictStr | dict[str, Any]),
    tuple[float, float]: _NUMBERS,
    tuple[float, ...]: _NUMBERS,
    tuple[int, ...]: _NUMBERS,  # The request takes 1.0 for 1, and refuses 1.5.
    dict[str, float]: WEIGHTS,
}
