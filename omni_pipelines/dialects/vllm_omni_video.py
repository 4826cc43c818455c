"""The fields of a request for a video: its reference, controls, length, audio and actions."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from omni_pipelines.cosmos3.modes.action import ActionPlan
from omni_pipelines.cosmos3.plan import Plan
from omni_pipelines.dialects.common import (
    PRESETS,
    control_arguments,
    drop_what_a_rollout_does_anyway,
    needs_source_video,
    reference_argument,
    states_default_frames,
)
from omni_pipelines.dialects.http_fields import Fields, PathOf
from omni_pipelines.dialects.http_values import BOOL, NUMBER, WHOLE, coerced, is_json, json_value, one_of, plain
from omni_pipelines.dialects.vllm_omni import Adapters, for_mode, take_settings
from omni_pipelines.media.file_kinds import is_still
from omni_pipelines.spec.embodiments import find_embodiment
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.modes import mode_for, parameters_of
from omni_pipelines.spec.tiers import LANDSCAPE
from omni_pipelines.spec.values import as_list
from omni_pipelines.spec.video_requests import CONTROLS

DefaultFps = Callable[[str, dict[str, Any]], float]  # of a call in that mode with those arguments
_HINT_KEYS = ("control_path", "control_weight", *PRESETS)
_CLIENT_NAMES = {name: preset for preset, name in PRESETS.items()} | {"control_weights": "control_weight"}
_FOR_ACTIONS = ("width", "height", "num_frames")  # These follow from the input there, and clients repeat them.
_LENGTH_TOLERANCE = 4  # in frames: a length is rounded to 4k + 1
_VIDEO_FORMAT = one_of("mp4")


@dataclass(frozen=True)
class VideoCall:
    """A pipeline's arguments, and what the client has stated that only a plan can confirm."""

    mode: str
    arguments: dict[str, Any]
    audio_seconds: float | None
    repeated_sizes: dict[str, int]

    def confirm(self, plan: Plan[Any]) -> None:
        fps = plan.request.fps
        if self.audio_seconds and abs(self.audio_seconds * fps - plan.total_frames) > _LENGTH_TOLERANCE:
            raise ArgumentError("`sound_duration` can only be the video's own {:g} seconds.", plan.total_frames / fps)
        if isinstance(plan, ActionPlan) and self.repeated_sizes.keys() & {"width", "height"}:
            _confirm_action_size(self.repeated_sizes, plan)


def video_call(
    fields: Fields, path_of: PathOf, adapters: Adapters, default_fps: DefaultFps, *, is_world: bool = False
) -> VideoCall:
    fields.take("output_format", _VIDEO_FORMAT)
    audio_seconds = _take_audio_seconds(fields)
    controls = _take_controls(fields, path_of)
    arguments = take_settings(fields, path_of, adapters) | controls
    _take_reference(fields, arguments, path_of)
    _check_domain(fields.take("domain_id", WHOLE), arguments.get("domain_name"))
    if states_default_frames(arguments):
        del arguments["condition_frame_indexes_vision"]

    mode = "world" if is_world else mode_for(arguments, ".mp4")
    if mode == "world":
        drop_what_a_rollout_does_anyway(arguments)
    if mode == "action":
        arguments.setdefault("prompt", "")
    if mode == "transfer" and not needs_source_video(arguments) and arguments.pop("video", None):
        fields.warnings.append("The reference was not used, since no control is derived from it.")
    if "seconds" in fields:
        _take_seconds(fields, arguments, arguments.get("fps") or default_fps(mode, _deciding_fps(mode, arguments)))
    if mode == "transfer" and "num_frames" in arguments and "max_frames" in arguments:  # Clients send both limits.
        arguments["max_frames"] = min(arguments.pop("num_frames"), arguments["max_frames"])
    repeated_sizes = _take_repeated_sizes(arguments) if mode == "action" else {}
    return VideoCall(mode, for_mode(mode, arguments, fields), audio_seconds, repeated_sizes)


def _take_audio_seconds(fields: Fields) -> float | None:
    """As in SGLang, a duration asks for audio, and 0 for none."""
    seconds = fields.take("sound_duration", NUMBER)
    if (wanted := fields.take("enable_sound", BOOL)) is not None:
        fields["enable_sound"] = wanted
    if seconds is not None:
        fields.add("enable_sound", seconds != 0, fields.client_names["sound_duration"])
    if "audio" in fields:
        fields.add("enable_sound", True, fields.client_names["audio"])
    return seconds


def _take_controls(fields: Fields, path_of: PathOf) -> dict[str, Any]:
    """The argument `controls`, if there are any. Their presets and weights become fields."""
    hints = _take_hints(fields)
    if not hints:
        return {}
    if "controls" in fields:
        raise ArgumentError("Give `controls` or `{}`, not both.", min(hints))
    for hint in hints.values():
        if "control_path" in hint:
            hint["control_path"] = path_of("control_path", hint["control_path"])
        if "control_weight" in hint:
            hint["control_weight"] = coerced("control_weight", NUMBER, hint["control_weight"])
    settings = control_arguments(hints)
    for name in settings.keys() & _CLIENT_NAMES.keys():
        fields.add(name, settings[name], _CLIENT_NAMES[name])
    return {"controls": settings["controls"]}


def _take_hints(fields: Fields) -> dict[str, dict[str, Any]]:
    """A hint for each control, from its own field or from the paired lists of vLLM-Omni and SGLang."""
    given = {name: plain(fields.pop(name)) for name in CONTROLS if name in fields}
    hints: dict[str, dict[str, Any]] = {}
    for name, value in given.items():
        if value is not False:  # True derives the control from the reference.
            hints[name] = {} if value is True else fields.nested(name, value, _HINT_KEYS)

    for sources_field, names_field in (("control_reference", "control_type"), ("control_path", "control_hint")):
        sources, names = _take_list(fields, sources_field), _take_list(fields, names_field)
        if not all(name in CONTROLS for name in names) or len(sources) not in (0, len(names)):
            choices = ", ".join(CONTROLS)
            raise ArgumentError("`{}` should name one of {} for each `{}`.", names_field, choices, sources_field)
        for name, source in zip_longest(names, sources):
            if given.get(name) is False:
                raise ArgumentError("`{}` asks for {}, and `{}` turns it off.", names_field, name, name)
            hint = hints.setdefault(name, {})
            if source and "control_path" in hint:
                raise ArgumentError("Give `{}` or the `control_path` of {}, not both.", sources_field, name)
            if source:
                hint["control_path"] = source
    return hints


def _take_list(fields: Fields, name: str) -> list[Any]:
    value = fields.pop(name, [])
    return as_list(json_value(value, name) if is_json(value) else value)


def _take_reference(fields: Fields, arguments: dict[str, Any], path_of: PathOf) -> None:
    """Whichever field it came in, the content says whether a reference is an image or a video."""
    if "input_reference" not in fields:
        return
    path = path_of("input_reference", fields.pop("input_reference"))
    name = reference_argument(arguments, "input_reference", is_image=is_still(path))
    arguments[name] = path
    fields.client_names[name] = fields.client_names["input_reference"]


def _check_domain(domain_id: int | None, domain_name: str | None) -> None:
    if domain_id is None:
        return
    if domain_name is None:
        raise ArgumentError("`domain_id` does not say how wide an action is. Give `domain_name`.")
    if domain_id != (own := find_embodiment(domain_name).domain):
        raise ArgumentError("`domain_id` is {}, but that of `domain_name` {} is {}.", domain_id, domain_name, own)


def _deciding_fps(mode: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Enough of a call to find its default frame rate. An input video may decide it, but a video's images do not."""
    left_out = {"image", "last_image"} if mode == "video" else {"num_frames"}
    names = (arguments.keys() & parameters_of(mode)) - left_out
    return {"prompt": ""} | {name: arguments[name] for name in names}


def _take_seconds(fields: Fields, arguments: dict[str, Any], fps: float) -> None:
    if "extend_by" in arguments:
        raise ArgumentError("`seconds` does not go with `extend_by`, which says how many frames to add.")
    frames = round(min(max(fields.take("seconds", NUMBER) * fps, 0), 10**9))
    if "num_frames" not in arguments:
        arguments["num_frames"] = frames
        fields.client_names["num_frames"] = fields.client_names["seconds"]
    elif abs(frames - arguments["num_frames"]) > _LENGTH_TOLERANCE:
        raise ArgumentError("`seconds` comes to {:,} frames at {:g} a second, and `num_frames` disagrees.", frames, fps)


def _take_repeated_sizes(arguments: dict[str, Any]) -> dict[str, int]:
    repeated = {name: arguments.pop(name) for name in _FOR_ACTIONS if name in arguments}
    if "num_frames" in repeated:
        if repeated["num_frames"] > 1:
            arguments.setdefault("chunk_size", repeated["num_frames"] - 1)
        if repeated["num_frames"] - arguments.get("chunk_size", 0) not in (0, 1):
            raise ArgumentError("`num_frames` should be one more than `chunk_size`.")
    return repeated


def _confirm_action_size(repeated: dict[str, int], plan: ActionPlan) -> None:
    """Clients state the size of the input, or that of its tier."""
    height, width = plan.videos[0].size
    canvases = [size[::order] for size in LANDSCAPE[plan.request.resolution_tier] for order in (1, -1)]
    allowed = [(height, width), (plan.workload.height, plan.workload.width), *canvases]
    if (repeated.get("height"), repeated.get("width")) not in allowed:
        raise ArgumentError(
            "`width` cannot be chosen for actions: it follows the input, which is {}x{}.", width, height
        )
