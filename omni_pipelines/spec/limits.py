"""What is refused before it can take all memory or time. `OMNI_MAX_PIXELS` and its kin change a limit."""

import json
import numbers
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from omni_pipelines.spec.errors import ArgumentError, Detail, LimitError, Message


class Limit(NamedTuple):
    unit: str  # follows the amount in the error
    default: int
    description: str  # for docs/reference/limits.md


LIMITS = {
    "prompt_characters": Limit(
        "characters in a prompt",
        100_000,
        "Characters in a prompt, a negative prompt, a label or a JSON schema. NVIDIA's longest has about 15,000. "
        "A YAML job may grow through its aliases to four times this.",
    ),
    "pixels": Limit("pixels in a frame", 4096 * 4096, "Pixels in a frame."),
    "frames": Limit(
        "frames denoised at once",
        4_001,
        "Frames that are denoised at once. Each chunk of a transfer counts separately.",
    ),
    "clip_frames": Limit(
        "frames",
        100_000,
        "Frames in an extended video or a transfer. Audio is decoded only as far as the video goes.",
    ),
    "world_frames": Limit("frames in a world", 100_000, "Frames in a world or a rollout, and so its rows of actions."),
    "window_frames": Limit(
        "latent frames in view", 1_024, "Latent frames in a world's window, or in a world that has no window."
    ),
    "worlds": Limit("open worlds", 512, "Open worlds in a process, forks included."),
    "steps": Limit("steps", 10_000, "Denoising steps."),
    "plan_steps": Limit("steps to fit a step plan on", 128, "Steps that a step plan is fitted on."),
    "plan_prompts": Limit("prompts to fit a step plan on", 256, "Prompts that a step plan is fitted on."),
    "samples": Limit("samples in a call", 1_024, "Samples in a call or a sweep."),
    "call_pixels": Limit(
        "pixels in all the frames of a call",
        2**32,
        "Pixels in all frames of a call, a sweep or its grid. A chunked video that is streamed to an MP4 is exempt.",
    ),
    "input_pixels": Limit(
        "pixels in an input image", 2**27, "Pixels in an input image, mask or frame, as its header states them."
    ),
    "file_bytes": Limit(
        "bytes in a text file",
        2**28,
        "Bytes in a job, prompt, actions, statistics or cache file, or in an unpacked Parquet file.",
    ),
    "download_bytes": Limit(
        "bytes in a download", 2**30, "Bytes in an input that a batch downloads, or that is passed as bytes."
    ),
    "download_seconds": Limit("seconds for a download", 300, "Seconds for a download."),
    "nesting": Limit("levels of nesting", 64, "Levels of nesting in JSON, YAML, tools and tool calls."),
    "chat_media": Limit("images and videos", 64, "Images and videos in a chat."),
    "chat_pixels": Limit(
        "pixels in the frames that the model is shown",
        2**28,
        "Pixels in all the frames that a chat shows to the model.",
    ),
    "chat_frames": Limit(
        "frames in a video that a model is shown", 18_000, "Frames in a chat's video, before sampling."
    ),
    "tools": Limit("tools", 128, "Tools in a chat."),
    "tool_characters": Limit("or more characters of JSON", 200_000, "Characters in a chat's tools, as JSON."),
    "tool_keywords": Limit(
        "or more keywords once references and unions are expanded",
        100_000,
        "Keywords and `enum` values in the tools' parameters, once references and unions are expanded.",
    ),
    "tool_grammar": Limit("or more characters", 2**21, "Characters in the grammar that constrains tool calls."),
    "examples": Limit("training examples", 1_000_000, "Examples in a training set, repeats included."),
    "jobs": Limit(
        "jobs", 1_000_000, "Jobs in a batch (`count` included), files that `--each` matches, and samples in an export."
    ),
    "attempts": Limit("attempts", 256, "Attempts for each job of a curated batch."),
    "questions": Limit("questions", 32, "Questions that an LLM judge is asked. Each has the limit of a prompt."),
    "filled_characters": Limit(
        "characters from grids and templates", 2**27, "Characters that a batch's grids and templates produce."
    ),
}
_SIZE = re.compile(r"(?P<number>\d+\.?\d*) ?(?P<prefix>[kmgt])(?P<suffix>ib|b|)")
_LEAST_BYTES = 1024  # Someone who writes 12 means GiB.


def _variable(name: str) -> str:
    return f"OMNI_MAX_{name.upper()}"


def limit(name: str) -> int:
    variable = _variable(name)
    if (given := os.environ.get(variable)) is None:
        return LIMITS[name].default
    if not given.isdecimal():
        raise ValueError(f"{variable} should be a whole number (got {given!r}).")
    return int(given)


def require_within(name: str, amount: int, subject: object = "That") -> None:
    """`subject` starts the error's sentence. It is text, a `Path`, or a `Message` if it names an argument."""
    if amount > (most := limit(name)):
        shown = f"{amount:,}" if amount < 10**18 else "very many"
        unit, variable = LIMITS[name].unit, _variable(name)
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
