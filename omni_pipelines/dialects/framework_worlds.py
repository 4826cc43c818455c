"""Translates cosmos-framework's jobs for its Sim checkpoints. There, as here, the checkpoint makes them rollouts."""

from collections.abc import Container
from pathlib import Path
from typing import Any

from omni_pipelines.dialects import common
from omni_pipelines.dialects.framework import COLUMNS, Files, FrameworkJob, require_supported
from omni_pipelines.media.text_files import read_json_file
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.video_requests import CONTROLS

_MODEL_MODES = ("forward_dynamics", "text2video", "image2video", "video2video")
# The sampler is fixed and takes no guidance, and there are no long chunks to join.
_UNREAD = ("flow_shift", "negative_prompt", "negative_prompt_file", "guidance_interval", "upsample_seed")
CHUNK_KEYS = ("num_video_frames_per_chunk", "num_conditional_frames")


def translate(values: dict[str, Any], inherited: Container[str], files: Files) -> FrameworkJob:
    """As `framework.translate`."""
    job = FrameworkJob({name: value for name, value in values.items() if name not in COLUMNS})
    if values.keys().isdisjoint((*COLUMNS, "chunk_size", "resolution_tier")):
        return job

    if values.get("model_mode", "forward_dynamics") not in _MODEL_MODES:
        raise ArgumentError("`model_mode` should be one of {} for a world model.", ", ".join(_MODEL_MODES))
    require_supported(values | {"autoregressive": False}, is_image=False)  # Either value gives a rollout.
    common.drop_what_a_rollout_does_anyway(job.arguments)
    job.ignore(*_UNREAD)
    if values.keys().isdisjoint(CONTROLS):
        _set_actions(job, values, files)
    else:
        _set_control(job, values)
    job.ignored = [name for name in job.ignored if name not in inherited]
    return job


def _set_actions(job: FrameworkJob, values: dict[str, Any], files: Files) -> None:
    arguments = job.arguments
    if "vision_path" in values:
        name = common.reference_argument(arguments, "vision_path", is_image=True)
        arguments[name] = files.find("vision_path", values["vision_path"])
    if "content_crop_box" in values:
        _require_whole_image(arguments.get("image"), values["content_crop_box"])
    if (rows := arguments.pop("chunk_size", None)) and arguments.setdefault("num_frames", rows + 1) != rows + 1:
        raise ArgumentError("`num_frames` should be one more than `action_chunk_size`.")
    if tier := arguments.pop("resolution_tier", None):
        arguments["resolution"] = tier
    if str(arguments.get("resolution")) == "480" and "image" in arguments:  # The image is then fitted as in training.
        del arguments["resolution"]
        arguments.pop("aspect_ratio", None)
    if "actions" in arguments and _names_its_domains(files.find("actions", arguments["actions"])):
        arguments.pop("domain_name", None)  # There it is only the fallback.


def _set_control(job: FrameworkJob, values: dict[str, Any]) -> None:
    hints = {name: values[name] for name in CONTROLS if name in values}
    if len(hints) > 1 or not all("control_path" in hint for hint in hints.values()):
        raise ArgumentError("A world model takes one control, with a ready-made video as its `control_path`.")
    if "vision_path" in values or "content_crop_box" in values:
        raise ArgumentError("A world model that follows a `control_path` takes no `vision_path`.")
    job.arguments["controls"] = {name: hint["control_path"] for name, hint in hints.items()}
    job.ignore(*CHUNK_KEYS)
    if most := job.arguments.pop("max_frames", None):
        job.arguments["num_frames"] = min(most, job.arguments.get("num_frames", most))


def _require_whole_image(path: str | None, box: list[int]) -> None:
    from omni_pipelines.media.read import read_image  # This imports torch, which checking most jobs does not need.

    if path is None or list(box) != [0, 0, *reversed(read_image(path, "vision_path").shape[1:])]:
        raise ArgumentError("`content_crop_box` can only be all of `vision_path` here. Crop the image first.")


def _names_its_domains(path: str) -> bool:
    content = read_json_file(Path(path))
    return isinstance(content, dict) and "domain_names" in content
