"""What the command line, batch jobs and the demo need to know before any model is loaded."""

from collections.abc import Container
from functools import cache
from typing import Any

import omni_pipelines
from omni_pipelines.media.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES

ABOUT_MINI = """\
mini is a built-in miniature, nowhere near Cosmos3's quality. At 128x128 it draws one or two solids (cube, sphere,
cone, cylinder) in red, green, blue, yellow, purple or orange; left, middle or right; on a white, black or wooden
table. In a clip, one solid moves left or right."""
MODES = ("image", "video", "transfer", "action")
SHORT_NAMES = {
    "steps": "num_inference_steps",
    "guidance": "guidance_scale",
    "frames": "num_frames",
    "sound": "enable_sound",
    "domain": "domain_name",
}


def mode_for(arguments: Container[str], suffix: str = "") -> str:
    """`suffix` is that of the file to write."""
    if "controls" in arguments:
        return "transfer"
    if any(name in arguments for name in ("domain_name", "actions", "mode")):
        return "action"
    asked = any(name in arguments for name in ("image", "video", "num_frames", "fps", "enable_sound"))
    return "video" if asked or suffix.lower() in (".mp4", ".gif") else "image"


def pipeline_class(mode: str) -> Any:
    return getattr(omni_pipelines, f"Cosmos3{schema_of(mode).kind.title()}Pipeline")


def schema_of(mode: str) -> Any:
    """Checks a mode's arguments without importing diffusers, which takes seconds."""
    from omni_pipelines.cosmos3.inputs import clip_requests, requests

    if mode not in MODES:
        raise ValueError(f"`pipeline` should be one of {', '.join(MODES)} (got {mode!r}).")
    return getattr(requests if mode == "image" else clip_requests, f"{mode.title()}Request")


@cache
def parameters_of(mode: str) -> frozenset[str]:
    inherited = {"transfer": {"image", "latents"}, "action": {"sound_latents"}}.get(mode, set())
    return frozenset(field.alias or name for name, field in schema_of(mode).model_fields.items()) - inherited


def suffixes_of(mode: str) -> tuple[str, ...]:
    """The usual one comes first."""
    return IMAGE_SUFFIXES if mode == "image" else VIDEO_SUFFIXES
