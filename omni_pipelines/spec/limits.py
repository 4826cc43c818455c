"""What is refused before it can take all memory or time. `OMNI_MAX_PIXELS` and its kin change a limit."""

import json
import numbers
import os
import re
from collections.abc import Mapping
from typing import Any

from omni_pipelines.spec.errors import ArgumentError, Detail, LimitError, Message

LIMITS = {  # name: what it counts, and the most
    "prompt_characters": ("characters in a prompt", 100_000),
    "pixels": ("pixels in a frame", 4096 * 4096),
    "frames": ("frames denoised at once", 4_001),
    "clip_frames": ("frames in an extended video", 100_000),
    "world_frames": ("frames in a world", 100_000),
    "window_frames": ("latent frames in view", 1_024),
    "worlds": ("open worlds", 512),
    "steps": ("steps", 10_000),
    "plan_steps": ("steps to fit a step plan on", 128),
    "plan_prompts": ("prompts to fit a step plan on", 256),
    "samples": ("samples in a call", 1_024),
    "call_pixels": ("pixels in all the frames of a call", 2**32),
    "input_pixels": ("pixels in an input image", 2**27),
    "file_bytes": ("bytes in a text file", 2**28),
    "download_bytes": ("bytes in a download", 2**30),
    "download_seconds": ("seconds for a download", 300),
    "nesting": ("levels of nesting", 64),
    "chat_media": ("images and videos", 64),
    "chat_pixels": ("pixels in the frames that the model is shown", 2**28),
    "chat_frames": ("frames in a video that a model is shown", 18_000),
    "tools": ("tools", 128),
    "tool_characters": ("or more characters of JSON", 200_000),
    "tool_keywords": ("or more keywords once references and unions are expanded", 100_000),
    "tool_grammar": ("or more characters", 2**21),
    "examples": ("training examples", 1_000_000),
    "jobs": ("jobs", 1_000_000),
    "attempts": ("attempts", 256),
    "filled_characters": ("characters from grids and templates", 2**27),
}
_SIZE = re.compile(r"(?P<number>\d+\.?\d*) ?(?P<prefix>[kmgt])(?P<suffix>ib|b|)")
_LEAST_BYTES = 1024  # Someone who writes 12 means GiB.


def _variable(name: str) -> str:
    return f"OMNI_MAX_{name.upper()}"


def limit(name: str) -> int:
    variable = _variable(name)
    if (given := os.environ.get(variable)) is None:
        return LIMITS[name][1]
    if not given.isdecimal():
        raise ValueError(f"{variable} should be a whole number (got {given!r}).")
    return int(given)


def require_within(name: str, amount: int, subject: object = "That") -> None:
    """`subject` starts the error's sentence. It is text, a `Path`, or a `Message` if it names an argument."""
    if amount > (most := limit(name)):
        shown = f"{amount:,}" if amount < 10**18 else "very many"
        unit, variable = LIMITS[name][0], _variable(name)
        advice = Detail(f" The environment variable {variable} changes it.")
        raise LimitError(
            "{} has {} {}, and the limit is {:,}.{}", subject, shown, unit, most, advice, variable=variable
        )


def require_room(samples: int, frames: int, height: int, width: int) -> None:
    require_within("samples", samples, "The batch")
    require_within("pixels", height * width, Message("`width` by `height`"))
    require_within("frames", frames, "The video")
    require_within("call_pixels", samples * frames * height * width, "The batch")


def gib(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def parse_bytes(size: object, name: str = "max_memory") -> int:
    """A number of bytes, or a size such as "12GiB" or "500 MB". As on a card's box, "12G" is 12 GiB."""
    count = 0.0
    if isinstance(size, numbers.Real) and not isinstance(size, bool):
        count = float(size)
    elif isinstance(size, str) and (match := _SIZE.fullmatch(size.strip().lower())):
        base = 1000 if match["suffix"] == "b" else 1024
        count = float(match["number"]) * base ** (1 + "kmgt".index(match["prefix"]))
    elif isinstance(size, str) and size.isdecimal():
        count = float(size)
    if not _LEAST_BYTES <= count < 2**63:
        raise ArgumentError("`{}` should be a size such as 12GiB or 500MB, or bytes (got {!r}).", name, size)
    return int(count)


def require_positive(values: Mapping[str, float]) -> None:
    for name, value in values.items():
        if value < 1:
            raise ArgumentError("`{}` should be at least 1 (got {}).", name, value)


def require_shallow(value: Any, subject: object = "That") -> None:
    """Walks level by level, without recursion. A container that appears many times in a level is looked at once."""
    level, depth = [value], 0
    while containers := {id(item): item for item in level if isinstance(item, dict | list | tuple)}:
        depth += 1
        require_within("nesting", depth, subject)
        level = []
        for container in containers.values():
            level += container.values() if isinstance(container, dict) else container


def parse_json(text: str | bytes, **options: Any) -> Any:
    """Any fault is a `ValueError`, nesting past the limit too."""
    try:
        value = json.loads(text, **options)
    except RecursionError:
        raise ValueError("It is nested too deeply.") from None
    if isinstance(text, bytes) or text.count("{") + text.count("[") > 1:
        require_shallow(value, "It")
    return value
