"""Checked arguments, whose errors name the argument and say what would work."""

import numbers
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError


def whole(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ValueError("should be a whole number")
    return int(value)


def real(value: Any) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and abs(value) < 1e300):
        raise ValueError("should be a finite number")
    return float(value)


Count = Annotated[int, BeforeValidator(whole), Field(gt=0)]
Index = Annotated[int, BeforeValidator(whole), Field(ge=0)]
Real = Annotated[float, BeforeValidator(real)]


class Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)  # Building would slow `omni --help`.

    @classmethod
    def check(cls, arguments: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(arguments)
        except ValidationError as error:
            raise ValueError(" ".join(map(_explain, error.errors()))) from None


def _explain(error: Mapping[str, Any]) -> str:
    reason = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if not error["loc"]:
        return f"{reason.rstrip('.')}."
    name = error["loc"][0]
    if error["type"] == "missing":
        return f"`{name}` is required."
    if error["type"] == "extra_forbidden":
        return f"`{name}` is not an argument."
    return f"`{name}` {reason.rstrip('.')} (got {shown(error['input'])})."


def shown(value: Any) -> str:
    """An ASCII repr of at most 60 characters for error messages, however large or deep the value is."""
    brief = reprlib.Repr()
    brief.maxstring = brief.maxother = 200
    text = brief.repr(value).encode("ascii", "backslashreplace").decode()
    return text if len(text) <= 60 else f"{text[:57]}..."
