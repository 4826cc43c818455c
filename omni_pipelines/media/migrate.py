"""Reads version 1 of the saved settings as it was meant."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omni_pipelines.media.actions import read_actions
from omni_pipelines.media.files import file_digest
from omni_pipelines.media.mask import read_mask
from omni_pipelines.media.read import read_image, read_video
from omni_pipelines.spec.files import PathLike
from omni_pipelines.spec.limits import limit

_END_BYTES = 2**22
_MASK_NOISE = 8  # of 255


def upgraded_settings(record: Mapping[str, Any]) -> dict[str, Any]:
    """The settings as today's arguments. In version 1 a transfer's `num_frames` was only an upper bound."""
    settings = dict(record["settings"])
    if record["omni_pipelines"] == 1 and record["pipeline"] == "transfer" and "num_frames" in settings:
        settings["max_frames"] = settings.pop("num_frames")
    return settings


def implied_arguments(record: Mapping[str, Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """What version 1 took from the inputs in `arguments`: an action chunk was as long as they are, with no padding."""
    if record["omni_pipelines"] != 1 or record["pipeline"] != "action" or arguments.get("chunk_size"):
        return {}
    if arguments.get("actions"):
        return {"chunk_size": read_actions(arguments["actions"], widths=(), prompts=1).shape[1]}
    if arguments.get("video") and arguments.get("mode") == "inverse_dynamics":
        return {"chunk_size": read_video(arguments["video"]).length(at_most=limit("frames") + 1) - 1}
    return {}


def input_digest(record: Mapping[str, Any], path: PathLike) -> str:
    """A file's digest, as this record's version of the saved settings computed it."""
    return two_ends_digest(path) if record["omni_pipelines"] == 1 else file_digest(path)


def mask_has_changed_meaning(record: Mapping[str, Any], path: PathLike) -> bool:
    """Version 1 laid a mask on white and redrew all that was bright. Now opaque parts beside transparent ones stay."""
    if record["omni_pipelines"] != 1:
        return False
    redrawn_then = read_image(path, "mask_image").amax(0, keepdim=True)
    redrawn_now = read_mask(path, refuse_white_paint=False)
    return bool((redrawn_then - redrawn_now).abs().max() > _MASK_NOISE)


def two_ends_digest(path: PathLike) -> str:
    """Version 1's digest, of a file's size and its first and last 4 MiB. It only checks records of that version."""
    with Path(path).expanduser().open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        digest = hashlib.sha256(str(size).encode() + file.read(_END_BYTES))
        file.seek(max(file.tell(), size - _END_BYTES))
        digest.update(file.read(_END_BYTES))
    return digest.hexdigest()[:16]
