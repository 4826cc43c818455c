"""The kinds of value that requests take. Each function returns a value in its checked form, or says what is wrong."""

import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator

from omni_pipelines.spec.arguments import real, whole
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.limits import require_shallow, require_within
from omni_pipelines.spec.prompts import ASPECT_RATIOS

Prompt = str | Mapping[str, Any]
_LARGEST_FLOAT32 = 3.4e38


def _text(value: Any) -> str:
    if not isinstance(value, str | Mapping):
        raise ValueError("should be a string, a dict holding a JSON caption, or a list of those")
    require_shallow(value, "is too deep: it")
    try:
        unescaped = value if isinstance(value, str) else json.dumps(dict(value), ensure_ascii=False)
        unescaped.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"holds half of a character (a lone surrogate) at position {error.start}") from None
    except TypeError as error:
        raise ValueError(f"should be valid JSON: {error}") from None
    text = value if isinstance(value, str) else json.dumps(dict(value))
    require_within("prompt_characters", len(text), "is too long: it")
    return text


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def broadcast(*lists: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    """Like `zip`, but a list of one item stands for as many as the longest has."""
    count = max(map(len, lists))
    return zip(*(list(items) * (count // len(items)) for items in lists), strict=True)


def _texts(value: Any) -> list[str]:
    texts = [_text(item) for item in as_list(value)]
    if not texts:
        raise ValueError("should hold at least one prompt")
    return texts


def _seed(value: Any) -> int:
    seed = whole(value)
    if not 0 <= seed < 2**63:
        raise ValueError("should be from 0 to 2**63 - 1; leave it out for a random one")
    return seed


def _seeds(value: Any) -> int | list[int]:
    is_array = getattr(value, "ndim", 0) > 0
    if not (is_array or isinstance(value, list | tuple | range)):
        return _seed(value)
    require_within("samples", len(value[: 2**62]), "is too long: it")  # `len` overflows on a longer range.
    return [_seed(seed) for seed in value]


def _is_torch(value: Any, class_name: str) -> bool:
    """`isinstance` for one of torch's classes. If nothing has imported torch, no value can be of such a class."""
    return "torch" in sys.modules and isinstance(value, getattr(sys.modules["torch"], class_name))


def _generators(value: Any) -> Any:
    if not all(_is_torch(item, "Generator") for item in as_list(value)):
        raise ArgumentError("should be a torch.Generator or a list of them; a number goes in `seed`")
    return list(value) if isinstance(value, tuple) else value


def _tensor(value: Any) -> Any:
    if not _is_torch(value, "Tensor"):
        raise ValueError("should be a torch.Tensor")
    return value


def _interval(value: Any) -> tuple[float, float]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError("should be two timesteps (low, high), such as (400, 1000)")
    low, high = real(value[0]), real(value[1])
    if not 0 <= low < high:
        raise ValueError("should be (low, high) with 0 <= low < high, such as (400, 1000)")
    if high <= 1:
        raise ValueError("should be in timesteps, which run from 0 to 1000, and not in fractions")
    return low, high


def _shift(value: Any) -> float | str:
    if isinstance(value, str):
        if value == "scheduler":
            return value
    elif real(value) > 0:
        return float(value)
    raise ValueError("should be above 0, or 'scheduler' to keep the scheduler's own noise levels")


def _sigmas(value: Any) -> list[float]:
    """A last 0 is dropped, since every schedule ends there."""
    values = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(values, list | tuple):
        raise ValueError("should be a list of noise levels")
    require_within("steps", len(values), "is too long: it")
    levels = [real(level) for level in values]
    if levels[-1:] == [0]:
        levels.pop()
    if not levels or levels[0] > 1 or levels[-1] <= 0 or any(later >= level for level, later in pairwise(levels)):
        raise ValueError("should fall from at most 1 towards 0, such as [1.0, 0.7, 0.3]")
    return levels


def _strength(value: Any) -> float:
    if not 0 < real(value) <= 1:
        raise ArgumentError("should be above 0 and at most 1: it is how much of `image` or `video` is redrawn")
    return float(value)


def _scale(value: Any) -> float:
    if abs(real(value)) > _LARGEST_FLOAT32:
        raise ValueError("is too large for float32")
    return float(value)


def event(value: Any) -> Any:
    if not callable(getattr(value, "is_set", None)):
        raise ValueError("should be a threading.Event")
    return value


def ratio_of(value: Any) -> tuple[int, ...]:
    """(across, down), from "16:9" or cosmos-framework's "16,9"."""
    ratio = tuple(map(int, re.findall(r"\d{1,9}", str(value))))
    if ratio not in ASPECT_RATIOS:
        raise ValueError("should be 1:1, 4:3, 3:4, 16:9 or 9:16")
    return ratio


def tier(value: object) -> object:
    """480, "480" and "480p" are the same tier. Whether there is such a tier is for the field's type to say."""
    digits = str(value).lower().removesuffix("p").removesuffix(".0")
    return int(digits) if digits.isdecimal() else value


Texts = Annotated[list[str], BeforeValidator(_texts)]
Seed = Annotated[int, BeforeValidator(_seed)]
Seeds = Annotated[Any, PlainValidator(_seeds)]
Generators = Annotated[Any, PlainValidator(_generators)]
Latents = Annotated[Any, PlainValidator(_tensor)]
Interval = Annotated[tuple[float, float], BeforeValidator(_interval)]
Sigmas = Annotated[list[float], BeforeValidator(_sigmas)]
Scale = Annotated[float, BeforeValidator(_scale)]
Fps = Annotated[float, BeforeValidator(real), Field(ge=0.1, le=1000)]
Share = Annotated[float, BeforeValidator(_strength)]
FlowShift = Annotated[float | str, PlainValidator(_shift)]
