"""Checked arguments, whose errors name the argument and say what would work."""

import difflib
import numbers
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Self, TypeVar, cast

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from omni_pipelines.spec.errors import ArgumentError, LimitError, Message

_MOST_FAULTS = 8  # in one message. A long list may have one in each item.


def whole(value: Any) -> int:
    """A DataFrame's 64.0 is taken too, unless the float is too large to have kept its last digits."""
    is_whole_float = isinstance(value, numbers.Real) and -(2**53) < cast(float, value) < 2**53 and value % 1 == 0
    if isinstance(value, bool) or not (isinstance(value, numbers.Integral) or is_whole_float):
        raise ValueError("should be a whole number")
    return int(value)


def real(value: Any) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if is_number and not isinstance(value, numbers.Rational):
        value = float(value)  # The bound below would overflow a float32.
    if not (is_number and abs(value) < 1e300):
        raise ValueError("should be a finite number")
    return float(value)


Count = Annotated[int, BeforeValidator(whole), Field(gt=0)]
Index = Annotated[int, BeforeValidator(whole), Field(ge=0)]
Real = Annotated[float, BeforeValidator(real)]

Parsed = TypeVar("Parsed")


class Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)  # Building would slow `omni --help`.

    @classmethod
    def check(cls, arguments: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(arguments)
        except ValidationError as error:
            known = [field.alias or name for name, field in cls.model_fields.items()]
            errors = [_explain(fault, known) for fault in error.errors(include_url=False)[:_MOST_FAULTS]]
        raise errors[0] if len(errors) == 1 else ArgumentError.join(" ", errors)


def suggestion(name: str, known: Iterable[str]) -> Message:
    """A question that names the nearest known name, with a space before it. It is empty if none is near."""
    close = difflib.get_close_matches(name.lower(), known, 1)
    return Message(" Did you mean `{}`?", close[0]) if close else Message("")


def _explain(fault: Mapping[str, Any], known: Iterable[str]) -> ArgumentError:
    """One of pydantic's faults as a sentence."""
    name = str(fault["loc"][0]) if fault["loc"] else None  # A check of several fields has none.
    if fault["type"] == "missing":
        return ArgumentError("`{}` is required.", name)
    if fault["type"] == "extra_forbidden":
        return ArgumentError("`{}` is not an argument.{}", name, suggestion(str(name), known))

    reason = fault.get("ctx", {}).get("error")  # what a validator raised
    if isinstance(reason, LimitError):
        return reason if name is None else LimitError("`{}` {}", name, reason, variable=reason.variable)
    if not isinstance(reason, ArgumentError):
        reason = fault["msg"].removeprefix("Value error, ").removeprefix("Input ").rstrip(".")
    if name is None:
        return ArgumentError("{}" if str(reason).endswith((".", "?")) else "{}.", reason)
    return ArgumentError("`{}` {} (got {}).", name, reason, shown(fault["input"]))


def shown(value: Any) -> str:
    """An ASCII repr of at most 60 characters for error messages, however large or deep the value is."""
    brief = reprlib.Repr()
    brief.maxstring = brief.maxother = 200
    text = brief.repr(value).encode("ascii", "backslashreplace").decode()
    return text if len(text) <= 60 else f"{text[:57]}..."


def parsed(name: str, parse: Callable[[Any], Parsed], value: Any) -> Parsed:
    """Checks one argument ahead of the others, because defaults follow from it."""
    try:
        return parse(value)
    except ValueError as error:
        raise ArgumentError("`{}` {}.", name, error) from None
