"""The fields of a request for a video: its reference, controls, length, audio and actions."""

from pathlib import Path
from typing import Any

from omni_pipelines import Plan
from omni_pipelines.apps.server.bodies import is_json, json_value
from omni_pipelines.apps.server.fields import Fields, plain
from omni_pipelines.apps.server.translation import Translation
from omni_pipelines.dialects import cells
from omni_pipelines.media.file_kinds import is_still
from omni_pipelines.media.read import read_image, read_video
from omni_pipelines.spec.embodiments import find_embodiment
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.modes import mode_for, parameters_of
from omni_pipelines.spec.tiers import LANDSCAPE
from omni_pipelines.spec.video_requests import CONTROLS

_PRESETS = {"preset_edge_threshold": "edge_threshold", "preset_blur_strength": "blur_strength"}
_HINT_KEYS = ("control_path", "control_weight", *_PRESETS)
_FOR_ACTIONS = ("width", "height", "num_frames")  # These follow from the input there, and clients repeat them.
_LENGTH_TOLERANCE = 4  # in frames: a length is rounded to 4k + 1


def translate_video(job: Translation, save_to: Path) -> Plan[Any]:
    """It opens the request's files, so it blocks."""
    if job.fields.take("output_format", cells.choice, "mp4") != "mp4":
        raise ArgumentError("`output_format` can only be mp4 here.")
    audio_seconds = _take_audio_seconds(job.fields)
    domain_id = job.fields.take("domain_id", cells.whole)
    _take_controls(job)
    job.take_common_fields()
    _take_reference(job)
    _check_domain(domain_id, job.arguments.get("domain_name"))

    mode = mode_for(job.arguments, ".mp4")
    _drop_what_holds_anyway(job)
    if mode == "transfer":
        _drop_unused_source(job)
    if mode == "action":
        job.arguments["prompt"] = job.arguments["prompt"] or ""
    _take_seconds(job, mode)
    if mode == "transfer":
        _keep_shorter_length(job.arguments)
    repeated = _take_repeated_sizes(job) if mode == "action" else {}

    arguments = job.finish(mode)
    plan = job.service.plan(mode, arguments | {"save_to": save_to, "save_metadata": False})
    _check_repeated_sizes(repeated, arguments, plan)
    fps = plan.request.fps
    if audio_seconds and abs(audio_seconds * fps - plan.total_frames) > _LENGTH_TOLERANCE:
        raise ArgumentError("`sound_duration` can only be the video's own {:g} seconds.", plan.total_frames / fps)
    return plan


def _take_audio_seconds(fields: Fields) -> float | None:
    """As in SGLang, a duration asks for audio, and 0 for none."""
    seconds = fields.take("sound_duration", cells.real)
    if (wanted := fields.take("enable_sound", cells.truth)) is not None:
        fields["enable_sound"] = wanted
    if seconds is not None:
        fields.add("enable_sound", seconds != 0, fields.client_names["sound_duration"])
    if "audio" in fields:
        fields.add("enable_sound", True, fields.client_names["audio"])
    return seconds


def _take_reference(job: Translation) -> None:
    """Whichever field it came in, the content says whether a reference is an image or a video."""
    if "input_reference" not in job.fields:
        return
    path = job.files.path_of("input_reference", job.fields.pop("input_reference"))
    name = "image" if is_still(path) else "video"
    if name in job.arguments:
        raise ArgumentError("Give `input_reference` or `{}`, not both.", name)
    job.arguments[name] = path
    job.fields.client_names[name] = job.fields.client_names["input_reference"]


def _take_controls(job: Translation) -> None:
    """Turns the three forms of vLLM-Omni and SGLang into our settings."""
    fields = job.fields
    given = {name: _hint(fields, name) for name in CONTROLS if name in fields}
    hints = {name: hint for name, hint in given.items() if hint is not None}
    for sources_field, names_field in (("control_reference", "control_type"), ("control_path", "control_hint")):
        sources, names = (_as_list(field, fields.pop(field, [])) for field in (sources_field, names_field))
        if not all(name in CONTROLS for name in names) or len(sources) not in (0, len(names)):
            raise ArgumentError(
                "`{}` should name one of {} for each `{}`.", names_field, ", ".join(CONTROLS), sources_field
            )
        for name, source in zip(names, sources or [None] * len(names), strict=True):
            if name in given and name not in hints:
                raise ArgumentError("`{}` asks for {}, and `{}` turns it off.", names_field, name, name)
            if source is not None and hints.get(name, {}).get("control_path"):
                raise ArgumentError("Give `{}` or the `control_path` of {}, not both.", sources_field, name)
            hints.setdefault(name, {}).update({"control_path": source} if source else {})
    if not hints:
        return
    if "controls" in fields:
        raise ArgumentError("Give `controls` or `{}`, not both.", min(hints))

    job.arguments["controls"] = {name: _control_path(job, hint) for name, hint in hints.items()}
    weights = {name: hint.get("control_weight", 1) for name, hint in hints.items()}
    has_weights = any("control_weight" in hint for hint in hints.values())
    if has_weights and weights != {min(hints): 1}:
        fields.add("control_weights", weights, "control_weight")


def _hint(fields: Fields, name: str) -> dict[str, Any] | None:
    """True derives the control from the reference, and false leaves it out."""
    value = plain(fields.pop(name))
    if isinstance(value, bool):
        return {} if value else None
    return fields.nested(name, value, _HINT_KEYS)


def _control_path(job: Translation, hint: dict[str, Any]) -> Path | None:
    """None for a control that we derive. A preset applies only to such a one."""
    if "control_path" in hint:
        return job.files.path_of("control_path", hint["control_path"])
    for key in _PRESETS.keys() & hint.keys():
        job.fields.add(_PRESETS[key], hint[key], key)
    return None


def _as_list(field: str, value: Any) -> list[Any]:
    if is_json(value):
        value = json_value(value, f"`{field}`")
    return value if isinstance(value, list) else [value]


def _check_domain(domain_id: int | None, domain_name: str | None) -> None:
    if domain_id is None:
        return
    if domain_name is None:
        raise ArgumentError("`domain_id` does not say how wide an action is. Give `domain_name`.")
    if domain_id != (own := find_embodiment(domain_name).domain):
        raise ArgumentError("`domain_id` is {}, but that of `domain_name` {} is {}.", domain_id, domain_name, own)


def _drop_what_holds_anyway(job: Translation) -> None:
    arguments = job.arguments
    if "image" in arguments and arguments.get("condition_frame_indexes_vision") == [0]:
        del arguments["condition_frame_indexes_vision"]


def _take_seconds(job: Translation, mode: str) -> None:
    """The frame rate may follow an input video, so the request is resolved once to find it."""
    if (seconds := job.fields.take("seconds", cells.real)) is None:
        return
    if "extend_by" in job.arguments:
        raise ArgumentError("`seconds` does not go with `extend_by`, which says how many frames to add.")
    known = {name: value for name, value in job.arguments.items() if name in parameters_of(mode) and value is not None}
    if mode == "transfer":
        _keep_shorter_length(known)
    fps = job.service.pipeline(mode).plan(**{"prompt": ""} | known).request.fps
    frames = round(min(max(seconds * fps, 0), 10**9))
    if "num_frames" not in job.arguments:
        job.arguments["num_frames"] = frames
        job.fields.client_names["num_frames"] = job.fields.client_names["seconds"]
    elif abs(frames - job.arguments["num_frames"]) > _LENGTH_TOLERANCE:
        raise ArgumentError("`seconds` comes to {:,} frames at {:g} a second, and `num_frames` disagrees.", frames, fps)


def _keep_shorter_length(arguments: dict[str, Any]) -> None:
    """Clients send both limits on a transfer's length."""
    if "num_frames" in arguments and "max_frames" in arguments:
        arguments["max_frames"] = min(arguments.pop("num_frames"), arguments["max_frames"])


def _drop_unused_source(job: Translation) -> None:
    """Clients send a source video beside controls that are ready. The other servers do not use it either."""
    arguments = job.arguments
    needs_source = not all(arguments["controls"].values()) or arguments.get("num_first_chunk_conditional_frames")
    if not needs_source and arguments.pop("video", None):
        job.fields.warnings.append("The reference was not used, since no control is derived from it.")


def _take_repeated_sizes(job: Translation) -> dict[str, int]:
    repeated = {name: job.arguments.pop(name) for name in _FOR_ACTIONS if name in job.arguments}
    if repeated.get("num_frames", 0) > 1:
        job.arguments.setdefault("chunk_size", repeated["num_frames"] - 1)
    return repeated


def _check_repeated_sizes(repeated: dict[str, int], arguments: dict[str, Any], plan: Plan[Any]) -> None:
    """Clients state the size of the input, or that of its tier."""
    if "num_frames" in repeated and repeated["num_frames"] - arguments.get("chunk_size", 0) not in (0, 1):
        raise ArgumentError("`num_frames` should be one more than `chunk_size`.")
    if "width" not in repeated and "height" not in repeated:
        return
    own = read_video(arguments["video"]).size if "video" in arguments else read_image(arguments["image"]).shape[1:]
    canvases = [size[::order] for size in LANDSCAPE[plan.request.resolution_tier] for order in (1, -1)]
    if (repeated.get("height"), repeated.get("width")) not in (
        tuple(own),
        (plan.workload.height, plan.workload.width),
        *canvases,
    ):
        raise ArgumentError(
            "`width` cannot be chosen for actions: it follows the input, which is {}x{}.", own[1], own[0]
        )
