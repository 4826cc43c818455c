"""Translates cosmos-framework's job files to pipeline arguments. What we cannot do as it does is refused by name."""

import json
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from omni_pipelines.dialects import cells, common
from omni_pipelines.media.file_kinds import is_still
from omni_pipelines.spec.embodiments import find_embodiment
from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.modes import accepted_aliases
from omni_pipelines.spec.video_requests import CONTROLS

ALIASES = {
    **accepted_aliases("num_steps shift prompt_upsampling prompt_upsampler_seed"),
    **accepted_aliases("action_path action_chunk_size image_size"),
    "num_outputs": "count",
    "kv_cache_inference_size": "window_frames",
    "attention_sink_size": "sink_frames",
    "prompt_path": "prompt_file",
}
_MODES = {
    "text2image": {"pipeline": "image"},
    "image2image": {"pipeline": "image"},
    "text2video": {"pipeline": "video"},
    "image2video": {"pipeline": "video"},
    "video2video": {"pipeline": "video"},
    "audio_image2video": {"pipeline": "video"},
    "forward_dynamics": {"pipeline": "action", "mode": "forward_dynamics"},
    "inverse_dynamics": {"pipeline": "action", "mode": "inverse_dynamics"},
    "wam": {"pipeline": "action", "mode": "policy"},
    "policy": {"pipeline": "action", "mode": "policy"},
}
_NEED_A_VISION_PATH = ("image2image", "image2video", "video2video")
# Settings that we do not have, each with cosmos-framework's default, which is what we do.
_FIXED: dict[str, Any] = {
    "share_vision_temporal_positions": True,
    "autoregressive": False,
    "show_control_condition": False,
    "show_input": False,
    "video_save_quality": 10,
    "image_save_quality": 95,
    "prompt_upsampler_max_tokens": 20000,
    "prompt_upsampler_temperature": 0.7,
    "prompt_upsampler_top_p": 0.8,
    "prompt_upsampler_top_k": 20,
    "prompt_upsampler_repetition_penalty": 1.0,
    "prompt_upsampler_presence_penalty": 1.5,
    "duration_template": "The video is {duration:.1f} seconds long and is of {fps:.0f} FPS.",
    "inverse_duration_template": "The video is not {duration:.1f} seconds long and is not of {fps:.0f} FPS.",
    "inverse_resolution_template": "This video is not of {height}x{width} resolution.",
}
_READER_OF_TYPE = {bool: cells.truth, int: cells.whole, float: cells.real, str: cells.word}
_SET_BY_A_LONE_CONTROL = ("guidance_scale", "control_guidance", "flow_shift")  # whatever a `defaults_file` says
_BUILT_IN_NEGATIVE = "neg_prompts.json"  # A checkpoint has it as assets/negative_prompt.json.


def _control(value: Any) -> dict[str, Any]:
    known = ("control_path", "weight", *common.PRESETS)
    if value is True:
        return {}
    if not isinstance(value, Mapping) or not value.keys() <= set(known):
        raise ValueError(f"should be an object with some of the keys {', '.join(known)}")
    return {key: item for key, item in value.items() if item is not None}


def _model_mode(value: Any) -> str:
    mode = cells.choice(value)
    if mode == "reasoner":
        raise ValueError("names reasoner, a mode of cosmos-framework that a batch cannot run. `omni chat` does")
    if mode not in _MODES:
        raise ValueError(f"should be one of {', '.join(_MODES)}")
    return mode


def _unsupported(value: Any) -> None:
    raise ValueError("is a setting of cosmos-framework that omni-pipelines does not have; remove it")


COLUMNS: dict[str, Callable[[Any], Any]] = {
    "extra": lambda notes: None,
    "sigma_max": cells.real,  # Only the EDM sampler reads it, which a job cannot select.
    "vision_path": cells.path,
    "sound_path": cells.path,
    "model_mode": _model_mode,
    "negative_metadata_mode": cells.choice,
    "negative_prompt_keep_metadata": cells.truth,
    "resolution_template": cells.word,
    **{name: _READER_OF_TYPE[type(default)] for name, default in _FIXED.items()},
    **dict.fromkeys(CONTROLS, _control),
    "content_crop_box": cells.wholes,
    **dict.fromkeys(("tensors_file", "pickle_file", "output_dir", "kv_cache_frustum_path"), _unsupported),
}
# The keys that mark a row as cosmos-framework's, and those that it shares with us.
MARKS = {*COLUMNS, "resolution", "aspect_ratio"}
SHARED_KEYS = {
    *("name", "seed", "prompt", "negative_prompt", "negative_prompt_file", "defaults_file", "guidance"),
    *("guidance_interval", "fps", "num_frames", "enable_sound", "condition_frame_indexes_vision"),
    *("condition_video_keep", "normalize_cfg"),
}


class Files(Protocol):
    """What the meaning of a job depends on, of the files that it names."""

    def find(self, name: str, written: Any) -> str: ...
    def has(self, written: str) -> bool: ...


@dataclass
class FrameworkJob:
    arguments: dict[str, Any]
    implied: dict[str, Any] = field(default_factory=dict)  # cosmos-framework's defaults, where ours differ
    ignored: list[str] = field(default_factory=list)  # what the job says, but cosmos-framework does not read

    def ignore(self, *names: str) -> None:
        self.ignored += [name for name in names if self.arguments.pop(name, None) is not None]


def translate(values: dict[str, Any], inherited: Container[str], files: Files) -> FrameworkJob:
    """`inherited` names the values that come from a `defaults_file`. Our own columns pass through."""
    job = FrameworkJob({name: value for name, value in values.items() if name not in COLUMNS})
    _drop_what_holds_anyway(job.arguments)
    if values.keys().isdisjoint(COLUMNS):
        return job

    if "content_crop_box" in values:
        raise ArgumentError("`content_crop_box` is for a world model. Crop the image instead.")
    _set_mode(job, values)
    require_supported(values, is_image=job.arguments.get("pipeline") == "image" or values.get("num_frames") == 1)
    _set_input(job, values, files)
    _set_audio(job, values)
    _set_prompts(job, values, files)
    if not values.keys().isdisjoint(CONTROLS):
        _set_transfer(job, values, inherited)
    elif job.arguments.get("pipeline") == "action" and "model_mode" in values:
        _set_action(job)
    elif job.arguments.get("pipeline") == "image":
        _set_image(job)
    job.ignored = [name for name in job.ignored if name not in inherited]
    return job


def _set_mode(job: FrameworkJob, values: dict[str, Any]) -> None:
    if "model_mode" not in values:
        return
    implied = _MODES[values["model_mode"]]
    if given := job.arguments.keys() & implied.keys():
        raise ArgumentError("Give `model_mode` or `{}`, not both.", min(given))
    job.arguments |= implied


def require_supported(values: dict[str, Any], *, is_image: bool) -> None:
    medium = "image" if is_image else "video"
    fixed = _FIXED | {"resolution_template": f"This {medium} is of {{height}}x{{width}} resolution."}
    changed = [name for name, only in fixed.items() if values.get(name, only) != only]
    if faults := [Message("`{}` can only be {} here.", name, json.dumps(fixed[name])) for name in changed]:
        raise ArgumentError.join(" ", faults)


def _set_input(job: FrameworkJob, values: dict[str, Any], files: Files) -> None:
    mode = values.get("model_mode")
    if "vision_path" in values:
        path = files.find("vision_path", values["vision_path"])
        is_transfer = not values.keys().isdisjoint(CONTROLS)
        is_image = is_still(Path(path)) and not is_transfer
        if job.arguments.get("pipeline") == "image" and not is_image and not is_transfer:
            raise ArgumentError("`model_mode` {} edits an image, but `vision_path` is a video.", mode)
        job.arguments[common.reference_argument(job.arguments, "vision_path", is_image=is_image)] = path
    elif mode in _NEED_A_VISION_PATH and values.keys().isdisjoint(("image", "video", *CONTROLS)):
        raise ArgumentError("`model_mode` {} needs a `vision_path`.", mode)

    if "video" not in job.arguments:
        job.ignore("condition_video_keep")
    if common.states_default_frames(job.arguments):
        del job.arguments["condition_frame_indexes_vision"]


def _set_audio(job: FrameworkJob, values: dict[str, Any]) -> None:
    follows_audio = values.get("model_mode") == "audio_image2video"
    if "sound_path" not in values:
        if follows_audio and "audio" not in values:
            raise ArgumentError("`model_mode` audio_image2video needs a `sound_path`.")
    elif "audio" in values:
        raise ArgumentError("Give `sound_path` or `audio`, not both.")
    elif follows_audio or values.get("enable_sound"):
        job.arguments["audio"] = values["sound_path"]
    else:
        job.ignored.append("sound_path")


def _set_image(job: FrameworkJob) -> None:
    job.arguments.pop("fps", None)  # cosmos-framework's files set `fps` for images too.
    if "image" not in job.arguments:
        return
    job.ignore("upsample", "upsample_seed")
    job.implied.pop("upsample_seed", None)
    if not {"resolution", "aspect_ratio"} <= job.arguments.keys():  # Only both together replace the image's own shape.
        job.ignore("resolution", "aspect_ratio")


def _set_prompts(job: FrameworkJob, values: dict[str, Any], files: Files) -> None:
    mode = values.get("negative_metadata_mode", "none")
    if not common.adds_negative_template(mode, keeps_metadata=values.get("negative_prompt_keep_metadata", True)):
        job.arguments["add_negative_template"] = False
    if values.get("negative_prompt_file") == _BUILT_IN_NEGATIVE and not files.has(_BUILT_IN_NEGATIVE):
        del job.arguments["negative_prompt_file"]
    if job.arguments.get("upsample"):
        job.implied["upsample_seed"] = 3407
    else:
        job.ignore("upsample_seed")


def _drop_what_holds_anyway(arguments: dict[str, Any]) -> None:
    """It must not change the job's key."""
    if arguments.get("normalize_cfg") is False:
        del arguments["normalize_cfg"]
    width = arguments.get("raw_action_dim")
    if width is not None and find_embodiment(arguments.get("domain_name", "")).widths == (width,):
        del arguments["raw_action_dim"]


def _set_action(job: FrameworkJob) -> None:
    job.ignore("resolution", "aspect_ratio", "num_frames", "upsample", "upsample_seed", "add_negative_template")
    job.implied = {"prompt": ""}
    if job.arguments["mode"] != "forward_dynamics":
        job.ignore("actions")
    if job.arguments["mode"] != "policy":  # Ours would follow the input.
        job.implied["chunk_size"] = 16
    if "video" in job.arguments:
        job.implied["fps"] = 24.0


def _set_transfer(job: FrameworkJob, values: dict[str, Any], inherited: Container[str]) -> None:
    given = {name: dict(values[name]) for name in CONTROLS if name in values}
    for hint in given.values():
        if "weight" in hint and len(given) > 1:  # Weights are relative, so a lone control's has no effect.
            hint["control_weight"] = cells.real(hint["weight"])
    job.arguments |= {"pipeline": "transfer", **common.control_arguments(given)}

    is_wsm_alone = list(given) == ["wsm"]
    if len(given) == 1:
        overridden = (*_SET_BY_A_LONE_CONTROL, "fps") if is_wsm_alone else _SET_BY_A_LONE_CONTROL
        job.ignore(*(name for name in overridden if name in inherited))
    if not job.arguments.get("enable_sound"):
        job.arguments.pop("enable_sound", None)
    job.ignore("num_frames", "upsample", "upsample_seed")
    job.implied = {"max_frames": 5000, "fps": 10.0 if is_wsm_alone else 24.0}
    if "video" in job.arguments:
        _follow_source_video(job)
    else:
        job.ignore("aspect_ratio")  # The first control's shape wins.


def _follow_source_video(job: FrameworkJob) -> None:
    """Its frame rate beats the job's. Beside ready-made controls, that may be all that it gives."""
    from omni_pipelines.media.read import read_video  # This imports torch, which checking most jobs does not need.

    job.implied["aspect_ratio"] = "16,9"
    source = job.arguments["video"]
    if not common.needs_source_video(job.arguments):
        del job.arguments["video"]
    if fps := read_video(source, "vision_path").fps:
        if job.arguments.get("fps", fps) != fps:
            job.ignore("fps")
        job.arguments["fps"] = fps
