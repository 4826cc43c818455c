"""Translates cosmos-framework's job files to pipeline arguments. An unsupported setting is an error."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from omni_pipelines.apps.batch import cells
from omni_pipelines.spec.clip_requests import CONTROLS
from omni_pipelines.spec.embodiments import find_embodiment
from omni_pipelines.spec.prompts import ASPECT_RATIOS
from omni_pipelines.spec.tiers import LANDSCAPE, tier_size

ALIASES = {
    "num_steps": "num_inference_steps",
    "shift": "flow_shift",
    "prompt_upsampling": "upsample",
    "num_outputs": "count",
    "prompt_path": "prompt_file",
    "action_path": "actions",
    "action_chunk_size": "chunk_size",
    "image_size": "resolution_tier",
}
_MODES = {
    "text2image": {"pipeline": "image"},
    "text2video": {"pipeline": "video"},
    "image2video": {"pipeline": "video"},
    "video2video": {"pipeline": "video"},
    "forward_dynamics": {"pipeline": "action", "mode": "forward_dynamics"},
    "inverse_dynamics": {"pipeline": "action", "mode": "inverse_dynamics"},
    "wam": {"pipeline": "action", "mode": "policy"},
    "policy": {"pipeline": "action", "mode": "policy"},
}
_ALWAYS = {"share_vision_temporal_positions": True, "normalize_cfg": False}
_CONTROL_KEYS = {"preset_blur_strength": "blur_strength", "preset_edge_threshold": "edge_threshold"}
_PICTURES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")


def _control(value: Any) -> dict[str, Any]:
    known = ("control_path", "weight", *_CONTROL_KEYS)
    if value is True:
        return {}
    if not isinstance(value, Mapping) or not value.keys() <= set(known):
        raise ValueError(f"should be an object with some of the keys {', '.join(known)}")
    return {key: item for key, item in value.items() if item is not None}


def _unsupported(value: Any) -> None:
    raise ValueError("is a setting of cosmos-framework that omni-pipelines does not have; remove it")


COLUMNS: dict[str, Callable[[Any], Any]] = {
    "extra": lambda notes: None,
    "vision_path": cells.word,
    "resolution": cells.choice,
    "aspect_ratio": cells.word,
    "model_mode": cells.choice,
    "negative_metadata_mode": cells.choice,
    "raw_action_dim": cells.whole,
    **dict.fromkeys(("negative_prompt_keep_metadata", *_ALWAYS), cells.truth),
    **dict.fromkeys(CONTROLS, _control),
    **dict.fromkeys(("sound_path", "sigma_max", "image_save_quality", "video_save_quality"), _unsupported),
    **dict.fromkeys(("duration_template", "resolution_template"), _unsupported),
    **dict.fromkeys(("inverse_duration_template", "inverse_resolution_template"), _unsupported),
}


def translate(values: dict[str, Any]) -> dict[str, Any]:
    ours = {name: value for name, value in values.items() if name not in COLUMNS}
    for name, only in _ALWAYS.items():
        if values.get(name, only) != only:
            raise ValueError(f"`{name}` can only be {str(only).lower()} here.")

    model_mode = values.get("model_mode")
    if model_mode is not None:
        if model_mode not in _MODES:
            raise ValueError(f"`model_mode` should be one of {', '.join(_MODES)} (got {model_mode!r}).")
        implied = _MODES[model_mode]
        if given := ours.keys() & implied.keys():
            raise ValueError(f"Give `model_mode` or `{min(given)}`, not both.")
        ours |= implied

    if "vision_path" in values:
        is_picture = Path(values["vision_path"]).suffix.lower() in _PICTURES
        input_name = "image" if is_picture else "video"
        ours[input_name] = values["vision_path"]
    elif model_mode in ("image2video", "video2video") and values.keys().isdisjoint(("image", "video", *CONTROLS)):
        raise ValueError(f"`model_mode` {model_mode} needs a `vision_path`.")

    if ours.get("pipeline") == "image":
        ours.pop("fps", None)  # cosmos-framework's files set `fps` for images too.
    if "image" in ours and ours.get("condition_frame_indexes_vision") == [0]:
        del ours["condition_frame_indexes_vision"]  # `image` already conditions on the first frame.
    if "raw_action_dim" in values:
        _check_action_width(values["raw_action_dim"], ours.get("domain_name", ""))
    ours |= _controls(values) | _negative_template(values)
    return ours | _size(values, ours)


def _check_action_width(width: int, domain: str) -> None:
    known = find_embodiment(domain).width
    if width != known:
        raise ValueError(f"`raw_action_dim` is {width}, but an action of {domain} has {known} numbers.")


def _controls(values: dict[str, Any]) -> dict[str, Any]:
    given = {name: values[name] for name in CONTROLS if name in values}
    if not given:
        return {}
    ours = {"pipeline": "transfer", "controls": {name: item.get("control_path") for name, item in given.items()}}
    presets = {}
    for item in given.values():
        if "control_path" in item:  # Presets apply only to controls that we derive.
            continue
        for key, name in _CONTROL_KEYS.items():
            if key in item:
                presets[name] = item[key]
    if len(given) > 1 and any("weight" in item for item in given.values()):
        presets["control_weights"] = {name: cells.real(item.get("weight", 1)) for name, item in given.items()}
    return ours | presets


def _negative_template(values: dict[str, Any]) -> dict[str, Any]:
    mode = values.get("negative_metadata_mode", "none")
    if mode not in ("none", "same"):
        raise ValueError(f"`negative_metadata_mode` should be none or same (got {mode!r}).")
    if mode == "none" and not values.get("negative_prompt_keep_metadata", True):
        return {"add_negative_template": False}
    return {}


def _size(values: dict[str, Any], ours: dict[str, Any]) -> dict[str, Any]:
    if values.keys().isdisjoint(("resolution", "aspect_ratio")):
        return {}
    if "width" in ours or "height" in ours:
        raise ValueError("Give `width` and `height`, or `resolution` and `aspect_ratio`, not both.")
    tier = values.get("resolution", "720").removesuffix("p").removesuffix(".0")
    if tier not in map(str, LANDSCAPE):
        raise ValueError(f"`resolution` should be one of {', '.join(map(str, LANDSCAPE))} (got {tier!r}).")
    if "domain_name" in ours:
        if "aspect_ratio" in values:
            raise ValueError("With actions the clip has the shape of its input, so leave `aspect_ratio` out.")
        return {"resolution_tier": ours.get("resolution_tier", int(tier))}
    default_ratio = "1,1" if ours.get("pipeline") == "image" else "16,9"
    written = values.get("aspect_ratio", default_ratio)
    ratio = tuple(map(int, re.findall(r"\d+", written)))
    if ratio not in ASPECT_RATIOS:
        raise ValueError(f"`aspect_ratio` should be 1:1, 4:3, 3:4, 16:9 or 9:16 (got {written!r}).")
    height, width = tier_size(int(tier), ratio[1], ratio[0])
    return {"height": height, "width": width}
