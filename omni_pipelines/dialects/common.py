"""The rules that cosmos-framework's job files share with the requests of vLLM-Omni and SGLang."""

from collections.abc import Mapping
from typing import Any

from omni_pipelines.spec.errors import ArgumentError

PRESETS = {"preset_blur_strength": "blur_strength", "preset_edge_threshold": "edge_threshold"}
_IN_EVERY_ROLLOUT = {
    **dict.fromkeys(("guidance_scale", "control_guidance"), 1),
    **dict.fromkeys(("upsample", "enable_sound", "normalize_cfg", "emphasize_control_in_prompt"), False),
    "num_first_chunk_conditional_frames": 0,
    "mode": "forward_dynamics",
}


def control_arguments(hints: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """`controls`, and any presets and `control_weights`, from a hint for each control.

    A hint may have a `control_path`, a `control_weight` and presets. Without a path, its control is derived.
    """
    arguments: dict[str, Any] = {"controls": {name: hint.get("control_path") for name, hint in hints.items()}}
    derived = [hint for hint in hints.values() if "control_path" not in hint]
    for preset, name in PRESETS.items():  # A preset applies only to a control that we derive.
        for value in [hint[preset] for hint in derived if preset in hint]:
            if arguments.setdefault(name, value) != value:
                raise ArgumentError("Two controls give different values for `{}`.", preset)

    weights = {name: hint.get("control_weight", 1.0) for name, hint in hints.items()}
    has_weights = any("control_weight" in hint for hint in hints.values())
    if has_weights and list(weights.values()) != [1]:
        arguments["control_weights"] = weights
    return arguments


def needs_source_video(arguments: Mapping[str, Any]) -> bool:
    """Whether a transfer reads its `video`. Other programs accept one beside ready-made controls, and do not use it."""
    derives_a_control = not all(arguments["controls"].values())
    return derives_a_control or bool(arguments.get("num_first_chunk_conditional_frames"))


def reference_argument(arguments: Mapping[str, Any], field: str, *, is_image: bool) -> str:
    """Our name for the input that other programs take in one field, whether it is an image or a video."""
    name = "image" if is_image else "video"
    if name in arguments:
        raise ArgumentError("Give `{}` or `{}`, not both.", field, name)
    return name


def states_default_frames(arguments: Mapping[str, Any]) -> bool:
    """Whether `condition_frame_indexes_vision` only says what holds anyway: frame 0 of an image, and otherwise none."""
    default = [0] if "image" in arguments else []
    return "video" not in arguments and arguments.get("condition_frame_indexes_vision") == default


def drop_what_a_rollout_does_anyway(arguments: dict[str, Any]) -> None:
    """Other programs state these settings for a world model too. Any other value stays, and is then refused."""
    for name, value in _IN_EVERY_ROLLOUT.items():
        if arguments.get(name) == value:
            del arguments[name]


def adds_negative_template(mode: str, *, keeps_metadata: bool = False) -> bool:
    """From `negative_metadata_mode`. cosmos-framework's `negative_prompt_keep_metadata` turns none into same."""
    if mode not in ("none", "same"):
        raise ArgumentError("`negative_metadata_mode` should be none or same (got {!r}).", mode[:60])
    return mode == "same" or keeps_metadata
