"""The modes and all of their settings, which the apps need before any model is loaded."""

import os
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from omni_pipelines.spec.action_request import ActionRequest
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, is_path
from omni_pipelines.spec.requests import ImageRequest, Request
from omni_pipelines.spec.video_requests import TransferRequest, VideoRequest
from omni_pipelines.spec.world_request import WorldRequest

MODES: dict[str, type[Request]] = {
    request.kind: request for request in (ImageRequest, VideoRequest, TransferRequest, ActionRequest, WorldRequest)
}
SETTINGS = {name: setting for request in MODES.values() for name, setting in request.settings().items()}
SHORT_NAMES = {setting.short_name: name for name, setting in SETTINGS.items() if setting.short_name}
ALIASES = {alias: name for name, setting in SETTINGS.items() for alias in setting.aliases.split()}
_INPUT_FILES = [name for name, setting in SETTINGS.items() if setting.form is Path]
_FOR_VIDEOS = ("video", "num_frames", "fps", "enable_sound", "last_image", "audio", "extend_by")


def accepted_aliases(aliases: str) -> dict[str, str]:
    """For a dialect: our name for each of these aliases, which have spaces between them."""
    return {alias: ALIASES[alias] for alias in aliases.split()}


def request_class(mode: str) -> type[Request]:
    if mode not in MODES:
        raise ArgumentError("`pipeline` should be one of {} (got {!r}).", ", ".join(MODES), mode)
    return MODES[mode]


def parameters_of(mode: str) -> frozenset[str]:
    return request_class(mode).parameters()


def mode_for(arguments: Container[str], suffix: str = "") -> str:
    """The mode that these arguments call for. `suffix` is that of the file to write."""
    for mode, request in MODES.items():
        if any(name in arguments for name in request.selected_by):
            return mode
    if suffix == ".json":
        return "action"
    if any(name in arguments for name in _FOR_VIDEOS) or suffix.lower() in (".mp4", ".gif"):
        return "video"
    says_image = "strength" in arguments or "mask_image" in arguments or suffix.lower() in (".png", ".jpg", ".jpeg")
    return "video" if "image" in arguments and not says_image else "image"


def input_paths(settings: Mapping[str, Any]) -> dict[str, str]:
    """The input files in a sample's settings, by the name of their argument or control."""
    controls = settings.get("controls")
    sources = {name: settings.get(name) for name in _INPUT_FILES}
    sources |= controls if isinstance(controls, Mapping) else {}
    return {name: os.fspath(source) for name, source in sources.items() if is_path(source)}


def suffixes_of(mode: str) -> tuple[str, ...]:
    """The file types that a mode writes. The usual one comes first."""
    return IMAGE_SUFFIXES if mode == "image" else VIDEO_SUFFIXES
