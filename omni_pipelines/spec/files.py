"""What can be told about an input or output file from its name, before any work."""

import os
from pathlib import Path
from typing import TypeGuard

from omni_pipelines.spec.errors import ArgumentError

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")  # that are written
VIDEO_SUFFIXES = (".mp4", ".gif", ".webp")
ACTIONS_SUFFIX = ".actions.json"
PathLike = str | os.PathLike[str]


def is_path(source: object) -> TypeGuard[PathLike]:
    return isinstance(source, str | os.PathLike)


def require_suffix(path: Path, suffixes: tuple[str, ...]) -> str:
    if path.suffix.lower() not in suffixes:
        raise ArgumentError("Cannot write '{}': the name should end in {}.", path, ", ".join(suffixes))
    return path.suffix.lower()


def check_video_format(path: Path, fps: float) -> str:
    suffix = require_suffix(path, VIDEO_SUFFIXES)
    if suffix == ".gif" and fps > 50:
        raise ValueError(f"A GIF cannot play at {fps:g} frames a second; 50 is the most. Use .mp4 or .webp.")
    return suffix


def holds_audio(path: PathLike) -> bool:
    return Path(path).suffix.lower() == ".mp4"
