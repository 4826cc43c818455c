"""What can be told about an input or output file from its name, before any work."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omni_pipelines.spec.errors import ArgumentError

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")  # that are written
VIDEO_SUFFIXES = (".mp4", ".gif", ".webp")
ACTIONS_SUFFIX = ".actions.json"
_IMAGE_INPUTS = ("image", "mask_image", "last_image", "left_image", "right_image")
_INPUTS = (*_IMAGE_INPUTS, "video", "audio", "actions", "action_statistics")
PathLike = str | os.PathLike[str]


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def input_paths(settings: Mapping[str, Any]) -> dict[str, str]:
    """The input files in a sample's settings, by the name of their argument or control."""
    controls = settings.get("controls")
    paths = {name: settings.get(name) for name in _INPUTS}
    paths |= controls if isinstance(controls, Mapping) else {}
    return {name: os.fspath(path) for name, path in paths.items() if isinstance(path, str | os.PathLike)}


def require_suffix(path: Path, suffixes: tuple[str, ...]) -> str:
    if path.suffix.lower() not in suffixes:
        raise ArgumentError("Cannot write '{}': the name should end in {}.", path, ", ".join(suffixes))
    return path.suffix.lower()


def check_video_format(path: Path, fps: float) -> str:
    suffix = require_suffix(path, VIDEO_SUFFIXES)
    if suffix == ".gif" and fps > 50:
        raise ValueError(f"A GIF cannot play at {fps:g} frames a second; 50 is the most. Use .mp4 or .webp.")
    return suffix


def holds_audio(path: Any) -> bool:
    return Path(path).suffix.lower() == ".mp4"
