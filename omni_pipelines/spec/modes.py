"""The modes and all of their settings, which the apps need before any model is loaded."""

from collections.abc import Container

from omni_pipelines.spec.action_request import ActionRequest
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from omni_pipelines.spec.requests import ImageRequest, Request
from omni_pipelines.spec.video_requests import TransferRequest, VideoRequest

MODES: dict[str, type[Request]] = {
    request.kind: request for request in (ImageRequest, VideoRequest, TransferRequest, ActionRequest)
}
SETTINGS = {name: setting for request in MODES.values() for name, setting in request.settings().items()}
SHORT_NAMES = {setting.short_name: name for name, setting in SETTINGS.items() if setting.short_name}
ALIASES = {alias: name for name, setting in SETTINGS.items() for alias in setting.aliases.split()}
_FOR_VIDEOS = ("video", "num_frames", "fps", "enable_sound", "last_image", "audio", "extend_by")
_PARAMETERS = {mode: request.parameters() for mode, request in MODES.items()}


def accepted_aliases(aliases: str) -> dict[str, str]:
    """For a dialect: our name for each of these aliases, which have spaces between them."""
    return {alias: ALIASES[alias] for alias in aliases.split()}


def request_class(mode: str) -> type[Request]:
    if mode not in MODES:
        raise ArgumentError("`pipeline` should be one of {} (got {!r}).", ", ".join(MODES), mode)
    return MODES[mode]


def parameters_of(mode: str) -> frozenset[str]:
    return _PARAMETERS[request_class(mode).kind]


def mode_for(arguments: Container[str], suffix: str = "") -> str:
    """The mode that these arguments call for. `suffix` is that of the file to write."""
    if "controls" in arguments:
        return "transfer"
    if (
        any(name in arguments for name in ("domain_name", "actions", "mode", "state", "left_image"))
        or suffix == ".json"
    ):
        return "action"
    if any(name in arguments for name in _FOR_VIDEOS) or suffix.lower() in (".mp4", ".gif"):
        return "video"
    says_image = "strength" in arguments or "mask_image" in arguments or suffix.lower() in (".png", ".jpg", ".jpeg")
    return "video" if "image" in arguments and not says_image else "image"


def suffixes_of(mode: str) -> tuple[str, ...]:
    """The file types that a mode writes. The usual one comes first."""
    return IMAGE_SUFFIXES if mode == "image" else VIDEO_SUFFIXES
