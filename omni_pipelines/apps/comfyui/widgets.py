"""ComfyUI's inputs for the settings that the requests declare, and the way back from their values to arguments."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omni_pipelines.dialects.columns import COLUMNS
from omni_pipelines.spec.arguments import shown
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.modes import SETTINGS, request_class
from omni_pipelines.spec.requests import ImageRequest
from omni_pipelines.spec.values import Prompt
from omni_pipelines.spec.video_requests import TransferRequest, VideoRequest

Input = tuple[Any, dict[str, Any]]  # ComfyUI's type or the choices, and the options

# Files come from other nodes, so that a shared workflow cannot name one on the machine.
_NOT_WRITTEN = (None, Path, dict[str, Path])
_DECLARED = {*ImageRequest.settings(), *VideoRequest.settings(), *TransferRequest.settings()}
WRITABLE = sorted(name for name in _DECLARED - {"prompt", "seed"} if SETTINGS[name].form not in _NOT_WRITTEN)

# A widget always has a value, so its lowest one stands for a setting that is left out. The front end would cap a
# number at 2048 if it had no maximum. The real limits are the library's.
_WIDGETS: dict[Any, Input] = {
    Prompt: ("STRING", {"default": "", "multiline": True, "dynamicPrompts": False}),  # It would eat a JSON's braces.
    bool: ("BOOLEAN", {"default": False}),
    int: ("INT", {"default": 0, "min": 0, "max": 2**20}),
    float: ("FLOAT", {"default": 0.0, "min": 0.0, "max": 1000.0, "step": 0.01, "round": False}),
}
_LEFT_OUT = {"STRING": "Leave it empty for the default.", "INT": "0 leaves it unset.", "FLOAT": "0 leaves it unset."}
_ALWAYS_GIVEN: dict[str, dict[str, Any]] = {
    "prompt": {"tooltip": "Text, or a JSON caption."},
    "seed": {"max": 2**53 - 1, "control_after_generate": True, "tooltip": "A batch's seeds count up from it."},
    "extend_by": {"default": 48, "min": 1, "tooltip": "The number of frames to add."},
}


def widgets(mode: str, *names: str) -> dict[str, Input]:
    """Saved workflows hold these values by position, so a node may gain one only at its end."""
    return {name: _widget(mode, name) for name in names}


def _widget(mode: str, name: str) -> Input:
    setting = request_class(mode).settings()[name]
    kind, options = _WIDGETS[setting.form]
    if name in _ALWAYS_GIVEN:
        return kind, options | _ALWAYS_GIVEN[name]
    description = re.sub(r"--([a-z-]+)", lambda flag: flag[1].replace("-", "_"), setting.help)  # It names flags.
    return kind, options | {"tooltip": f"{description} {_LEFT_OUT.get(kind, '')}".strip()}


def read_setting(name: str, text: str) -> Any:
    """A value that is written as in a job file's cell."""
    if name not in WRITABLE:
        raise ArgumentError("{} is not a setting that can be written here.", shown(name))
    try:
        return COLUMNS[name](text)
    except ValueError as error:
        raise ArgumentError("`{}` {} (got {}).", name, error, shown(text)) from None


def arguments_of(mode: str, values: Mapping[str, Any], settings: Mapping[str, Any] | None) -> dict[str, Any]:
    """A call's arguments, from a node's own widgets and from its chain of Setting nodes."""
    given = {name: value for name, value in values.items() if name in _ALWAYS_GIVEN or _is_filled(value)}
    for name, value in (settings or {}).items():
        if name not in request_class(mode).settings():
            raise ArgumentError("`{}` is not a setting of the mode {}.", name, mode)
        if name in given:
            raise ArgumentError("`{}` is set both on this node and by a Setting node.", name)
        given[name] = value
    return given


def _is_filled(value: Any) -> bool:
    return bool(value.strip() if isinstance(value, str) else value)
