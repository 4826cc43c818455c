"""A recipe is data: how a prompt is worded, how noise levels are spaced, and the defaults of each mode."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from omni_pipelines.spec.arguments import shown
from omni_pipelines.spec.errors import ArgumentError

Defaults = Mapping[str, Mapping[str, Any]]  # the pipeline's default arguments, by mode


@dataclass(frozen=True)
class Recipe:
    rewrites_json: bool  # a JSON caption gets its metadata as fields, not as sentences after the closing brace
    strips_prompt: bool
    negates_metadata: bool  # the negative prompt's metadata says "is not of", instead of repeating the prompt's
    native_grid: bool  # noise levels start at 0.999 whatever the checkpoint says
    interval_has_ends: bool  # a guidance interval includes its endpoints
    rounds_frames_up: bool
    names_controls: bool  # a transfer prompt ends by saying which controls to follow
    attends_per_control: bool  # several controls without weights get equal ones, instead of joint attention
    rounds_fps: bool  # the model is told a whole frame rate
    has_two_by_three: bool  # actions at tier 480 may take a 2:3 canvas
    follows_input: bool  # the fps, and for transfer the shape, default to those of the input video
    resizes_as_diffusers: bool  # input videos go through diffusers' filters, which round differently from ours
    checkpoint_negative_modes: tuple[str, ...]  # the modes whose negative prompt defaults to the checkpoint's
    defaults: Defaults
    family_defaults: Mapping[str, Defaults]
    control_defaults: Defaults  # by control, for a transfer that uses only that control

    def within(self, interval: tuple[float, float] | None, timestep: float) -> bool:
        if interval is None:
            return True
        low, high = interval
        if self.interval_has_ends:
            return low <= timestep <= high
        return low < timestep < high


def _size(width: int, height: int) -> dict[str, Any]:
    return {"width": width, "height": height}


def _sampling(steps: int, guidance: float, shift: float | str) -> dict[str, Any]:
    return {"num_inference_steps": steps, "guidance_scale": guidance, "flow_shift": shift}


def _control(guidance: float, control_guidance: float) -> dict[str, Any]:
    return {"guidance_scale": guidance, "control_guidance": control_guidance}


_NO_SYSTEM = {"use_system_prompt": False}
_NO_METADATA = {"add_resolution_template": False, "add_duration_template": False}
_NVIDIA_VIDEO = _size(1280, 720) | _sampling(35, 6.0, 10.0) | {"fps": 24.0}
_EDIT = _sampling(35, 6.0, 5.0) | {"use_system_prompt": True}
_DIFFUSERS = _sampling(35, 6.0, "scheduler")
_TRANSFER = {"fps": 24.0, "control_guidance": 1.0, "use_system_prompt": True}
_WORLD = {"num_inference_steps": 4, "fps": 30.0, "num_frames": 121}

RECIPES = {
    "nvidia": Recipe(
        rewrites_json=True,
        strips_prompt=True,
        negates_metadata=False,
        native_grid=True,
        interval_has_ends=False,
        rounds_frames_up=True,
        names_controls=True,
        attends_per_control=True,
        rounds_fps=True,
        has_two_by_three=True,
        follows_input=True,
        resizes_as_diffusers=False,
        checkpoint_negative_modes=("video", "transfer"),
        defaults={
            "image": _size(960, 960) | _sampling(50, 4.0, 3.0) | _NO_SYSTEM,
            "edit": _EDIT,
            "video": _NVIDIA_VIDEO | _NO_SYSTEM | {"num_frames": 189},
            "action": _sampling(30, 1.0, 10.0) | _NO_SYSTEM | {"fps": 24.0, "resolution_tier": 256},
            "transfer": _NVIDIA_VIDEO | _TRANSFER | {"num_video_frames_per_chunk": 93},
            "world": _WORLD,
        },
        family_defaults={
            "edge": {"image": _size(640, 640), "video": _size(832, 480) | {"num_frames": 121}},
            "distilled": {"image": _size(1024, 1024), "video": _size(832, 480)},
        },
        control_defaults={
            "edge": _control(3.0, 1.5),
            "blur": _control(3.0, 1.5),
            "depth": _control(3.0, 1.5),
            "seg": _control(3.0, 2.0),
            "wsm": _control(1.0, 3.0) | {"fps": 10.0, "num_video_frames_per_chunk": 101},
        },
    ),
    "diffusers": Recipe(
        rewrites_json=False,
        strips_prompt=False,
        negates_metadata=True,
        native_grid=False,
        interval_has_ends=True,
        rounds_frames_up=False,
        names_controls=False,
        attends_per_control=False,
        rounds_fps=False,
        has_two_by_three=False,
        follows_input=False,
        resizes_as_diffusers=True,
        checkpoint_negative_modes=(),
        defaults={
            "image": _DIFFUSERS | _size(1280, 720),
            "edit": _EDIT,  # diffusers has no such mode.
            "video": _DIFFUSERS | _size(1280, 720) | {"fps": 24.0, "num_frames": 189},
            "action": _DIFFUSERS | {"fps": 24.0, "resolution_tier": 480},
            "transfer": _DIFFUSERS | _size(1280, 720) | _TRANSFER | _NO_METADATA,
            "world": _WORLD,  # diffusers has no such mode.
        },
        family_defaults={},
        control_defaults={},
    ),
}
DEFAULT_RECIPE = "nvidia"
DROID_POLICY: dict[str, Any] = {  # as NVIDIA's policy server runs DROID
    "domain_name": "droid_lerobot",
    "raw_action_dim": 8,
    "chunk_size": 32,
    "fps": 15.0,
    "resolution_tier": 480,
    "view_point": "three_camera_view",
    "num_inference_steps": 4,
    "guidance_scale": 3.0,
    "flow_shift": 5.0,
}


def find_recipe(name: object) -> Recipe:
    if not isinstance(name, str) or name not in RECIPES:
        raise ArgumentError("`recipe` should be {} (got {}).", " or ".join(map(repr, RECIPES)), shown(name))
    return RECIPES[name]
