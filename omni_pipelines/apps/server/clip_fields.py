"""The fields of a request for a clip: its references, controls, length and actions."""

from collections.abc import Mapping
from typing import Any

from omni_pipelines.apps.batch import cells
from omni_pipelines.apps.server.fields import json_object, json_value
from omni_pipelines.apps.server.translation import Translation
from omni_pipelines.cosmos3.workload import Workload
from omni_pipelines.media.read import read_image, read_video
from omni_pipelines.spec.clip_requests import CONTROLS
from omni_pipelines.spec.modes import mode_for, parameters_of
from omni_pipelines.spec.pictures import is_still
from omni_pipelines.spec.tiers import LANDSCAPE

_PRESETS = {"preset_edge_threshold": "edge_threshold", "preset_blur_strength": "blur_strength"}
_FOR_ACTIONS = ("width", "height", "num_frames")  # These follow from the input there, and clients repeat them.


def translate_clip(job: Translation) -> tuple[str, dict[str, Any], Workload]:
    """The mode, the arguments and their size. It opens the request's files, so it blocks."""
    _take_references(job)
    _take_controls(job)
    job.take_common_fields()
    if "domain_id" in job.fields and "domain_name" not in job.arguments:
        raise ValueError("`domain_id` does not say how wide an action is. Give `domain_name`.")
    mode = mode_for(job.arguments, ".mp4")
    _drop_what_holds_anyway(job)
    if mode == "transfer":
        _drop_unused_source(job)
    if mode == "action":
        job.arguments["prompt"] = job.arguments["prompt"] or ""
    _take_seconds(job, mode)
    sound_seconds = job.take("sound_duration", cells.real)
    if mode == "transfer":
        _keep_shorter_length(job.arguments)
    repeated = _take_repeated_sizes(job) if mode == "action" else {}

    arguments = job.finish(mode)
    workload = job.service.workload(mode, arguments)
    _check_repeated_sizes(repeated, arguments, workload)
    fps = workload.request.fps
    if sound_seconds is not None and abs(sound_seconds * fps - workload.total_frames) > 4:
        raise ValueError(f"`sound_duration` can only be the clip's own {workload.total_frames / fps:g} seconds.")
    return mode, arguments, workload


def _take_references(job: Translation) -> None:
    """Whichever field it is in, the content says whether a reference is a picture or a clip."""
    given = [name for name in ("input_reference", "image_reference", "video_reference") if name in job.fields]
    if len(given) > 1:
        raise ValueError(f"Give `{given[0]}` or `{given[1]}`, not both.")
    for field in given:
        source = job.fields.pop(field)
        if isinstance(source, Mapping) or (isinstance(source, str) and source.lstrip().startswith("{")):
            reference = json_object(source, f"`{field}`")
            source = reference.get("image_url") or reference.get("video_url")
        path = job.files.path_of(field, source)
        name = "image" if is_still(path) else "video"
        if name in job.fields:
            raise ValueError(f"Give `{field}` or `{name}`, not both.")
        job.arguments[name], job.client_names[name] = path, field


def _take_controls(job: Translation) -> None:
    given = {name: _hint(name, job.fields.pop(name)) for name in CONTROLS if name in job.fields}
    hints = {name: hint for name, hint in given.items() if hint is not None}
    for sources_field, names_field in (("control_reference", "control_type"), ("control_path", "control_hint")):
        sources, names = (_as_list(field, job.fields.pop(field, [])) for field in (sources_field, names_field))
        if not all(name in CONTROLS for name in names) or len(sources) not in (0, len(names)):
            raise ValueError(f"`{names_field}` should name one of {', '.join(CONTROLS)} for each `{sources_field}`.")
        for name, source in zip(names, sources or [None] * len(names), strict=True):
            if source is not None and hints.get(name, {}).get("control_path"):
                raise ValueError(f"Give `{sources_field}` or the `control_path` of {name}, not both.")
            hints.setdefault(name, {}).update({"control_path": source} if source else {})
    if not hints:
        return
    if "controls" in job.fields:
        raise ValueError(f"Give `controls` or `{min(hints)}`, not both.")

    paths = {name: hint.get("control_path") for name, hint in hints.items()}
    job.arguments["controls"] = {
        name: job.files.path_of("control_path", path) if path else None for name, path in paths.items()
    }
    for name, hint in hints.items():
        if not paths[name]:  # A preset applies only to a control that we derive.
            job.fields |= {setting: hint[key] for key, setting in _PRESETS.items() if key in hint}
    if len(hints) > 1 and any("control_weight" in hint for hint in hints.values()):
        job.fields["control_weights"] = {name: hint.get("control_weight", 1) for name, hint in hints.items()}


def _hint(name: str, value: Any) -> dict[str, Any] | None:
    """True derives the control from the reference, and false leaves it out."""
    if str(value).lower() in ("true", "false"):
        return {} if str(value).lower() == "true" else None
    hint = {key: item for key, item in json_object(value, f"`{name}`").items() if item is not None}
    if unknown := hint.keys() - {"control_path", "control_weight", *_PRESETS}:
        raise ValueError(f"`{name}` has the key {min(unknown)[:40]!r}, which this server cannot honour.")
    return hint


def _as_list(field: str, value: Any) -> list[Any]:
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = json_value(value, f"`{field}`")
    return value if isinstance(value, list) else [value]


def _drop_what_holds_anyway(job: Translation) -> None:
    arguments = job.arguments
    if "image" in arguments and arguments.get("condition_frame_indexes_vision") == [0]:
        del arguments["condition_frame_indexes_vision"]


def _take_seconds(job: Translation, mode: str) -> None:
    """The frame rate may follow an input clip, so the request is resolved once without a length to find it."""
    seconds = job.take("seconds", cells.real)
    if seconds is None or "num_frames" in job.arguments:
        return
    known = {name: value for name, value in job.arguments.items() if name in parameters_of(mode) and value is not None}
    fps = job.service.resolved(mode, known).request.fps
    job.arguments["num_frames"] = round(min(max(seconds * fps, 0), 10**9))
    job.client_names["num_frames"] = "seconds"


def _keep_shorter_length(arguments: dict[str, Any]) -> None:
    """Clients send both limits on a transfer's length."""
    if "num_frames" in arguments and "max_frames" in arguments:
        arguments["max_frames"] = min(arguments.pop("num_frames"), arguments["max_frames"])


def _drop_unused_source(job: Translation) -> None:
    """Clients send a source clip beside controls that are ready."""
    arguments = job.arguments
    needs_source = not all(arguments["controls"].values()) or arguments.get("num_first_chunk_conditional_frames")
    if not needs_source and arguments.pop("video", None):
        job.warnings.append("The reference was not used, since no control is derived from it.")


def _take_repeated_sizes(job: Translation) -> dict[str, int]:
    repeated = {name: job.arguments.pop(name) for name in _FOR_ACTIONS if name in job.arguments}
    if repeated.get("num_frames", 0) > 1:
        job.arguments.setdefault("chunk_size", repeated["num_frames"] - 1)
    return repeated


def _check_repeated_sizes(repeated: dict[str, int], arguments: dict[str, Any], workload: Workload) -> None:
    """Clients state the size of the input, or that of its tier."""
    if "num_frames" in repeated and repeated["num_frames"] - arguments.get("chunk_size", 0) not in (0, 1):
        raise ValueError("`num_frames` should be one more than `chunk_size`.")
    if "width" not in repeated and "height" not in repeated:
        return
    own = read_video(arguments["video"]).size if "video" in arguments else read_image(arguments["image"]).shape[1:]
    canvases = [size[::order] for size in LANDSCAPE[workload.request.resolution_tier] for order in (1, -1)]
    if (repeated.get("height"), repeated.get("width")) not in (
        tuple(own),
        (workload.height, workload.width),
        *canvases,
    ):
        raise ValueError(f"`width` cannot be chosen for actions: it follows the input, which is {own[1]}x{own[0]}.")
