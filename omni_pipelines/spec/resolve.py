"""The one place where a call's arguments, the recipe and the checkpoint's defaults meet."""

import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Any, Protocol, TypeVar

from omni_pipelines.spec.action_request import action_mode_for
from omni_pipelines.spec.arguments import Arguments
from omni_pipelines.spec.checkpoint import IS_NO_WORLD_MODEL, IS_WORLD_MODEL, Checkpoint
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.guiders import read_guider
from omni_pipelines.spec.limits import limit
from omni_pipelines.spec.recipes import DEFAULT_RECIPE, RECIPES, Recipe, find_recipe
from omni_pipelines.spec.requests import Request, Shape, Sized
from omni_pipelines.spec.tiers import edit_size, size_like, tier_size, usual_tier
from omni_pipelines.spec.values import Sigmas
from omni_pipelines.spec.video_requests import control_sources

R = TypeVar("R", bound=Request)
_UNKNOWN_CHECKPOINT = Checkpoint()
# Two ways to say one thing. Where a layer of arguments has one, the weaker layers lose the other.
_ALTERNATIVES = [
    ({"height", "width"}, {"resolution", "aspect_ratio"}),
    ({"num_frames"}, {"max_frames"}),
    ({"num_inference_steps"}, {"sigmas"}),
    ({"guider"}, {"guidance_scale"}),
    ({"prompt"}, {"prompt_file"}),
    ({"negative_prompt"}, {"negative_prompt_file"}),
]
_RIVALS = {name: other for pair in _ALTERNATIVES for one, other in (pair, pair[::-1]) for name in one}
_NO_NEGATIVE_PROMPT = (
    "The checkpoint has no assets/negative_prompt.json, so `negative_prompt` is empty. "
    "If it was tuned from a published one, copy that one's file into it."
)
_NO_PUBLISHED_NEGATIVE_PROMPT = (
    "This checkpoint takes Cosmos3-Nano's assets/negative_prompt.json, which could not be fetched. "
    "Load it once with a network, or give a `negative_prompt`."
)
_LOW_GUIDANCE = (
    "A `guidance_scale` below 1 steers towards the negative prompt, and at 0 the prompt has no effect. "
    "To turn guidance off, pass 1."
)
_GUIDER_CONFLICT = (
    "`{}` does not go with a `guider`, which does the guidance itself. Leave it out, or pass guider=False to do "
    "without the pipeline's own."
)
_CANNOT_FOLLOW_INSTRUCTIONS = (
    "This checkpoint has not learnt to edit by instruction. Describe the image that you want, and give `strength` "
    "or `mask_image` with `image`."
)


class _Levels(Arguments):
    sigmas: Sigmas


class InputVideo(Protocol):
    """The video that a call follows: its first control, or the image or video that it works on."""

    @property
    def fps(self) -> float | None: ...

    @property
    def size(self) -> tuple[int, int]: ...

    @property
    def aspect_ratio(self) -> float: ...

    def length(self, at_most: int | None = None) -> int: ...


def resolve(
    request_class: type[R],
    arguments: Mapping[str, Any],
    checkpoint: Checkpoint = _UNKNOWN_CHECKPOINT,
    input_video: InputVideo | None = None,
) -> R:
    """The request, or a `ValueError` that names the argument at fault. None means that one was left out.

    An argument that was left out takes the value that suits the input video, or else that of `default_arguments`.
    Without a checkpoint, this checks as much as can be known before one is loaded.
    """
    mode = request_class.kind
    given = {name: value for name, value in arguments.items() if value is not None}
    recipe = find_recipe(given.setdefault("recipe", DEFAULT_RECIPE))
    defaults = _stated_defaults(mode, recipe, checkpoint, given)
    if "sigmas" in given and not checkpoint.distilled_steps:
        defaults["num_inference_steps"] = len(_Levels.check({"sigmas": given["sigmas"]}).sigmas)
    if input_video is not None and mode in ("image", "video"):
        defaults |= _like_the_input(mode, input_video, given, checkpoint)
    elif input_video is not None and mode == "world":
        if "fps" not in given and input_video.fps:
            defaults["fps"] = input_video.fps
    elif input_video is not None and recipe.follows_input:
        defaults |= _suited_to(input_video, recipe, given, checkpoint)
    if mode == "transfer" and "controls" in given and recipe.attends_per_control:
        defaults |= _equal_weights(given["controls"])
    if issubclass(request_class, Shape):
        given = with_size_in_pixels(mode, given, checkpoint, input_video)
    merged = defaults | given | _set_by_guider(given)
    if "negative_prompt" not in merged and mode in recipe.checkpoint_negative_modes:
        merged["negative_prompt"] = _own_negative_prompt(checkpoint)

    request = request_class.check(merged)
    _check_against(checkpoint, request)
    if request.guidance_scale is not None and request.guidance_scale < 1:
        warnings.warn(_LOW_GUIDANCE, stacklevel=1)  # always the same location, so Python shows it only once
    return request


def _set_by_guider(given: Mapping[str, Any]) -> dict[str, Any]:
    """A guider takes the place of classifier-free guidance, and so of the defaults for that."""
    if (guider := read_guider(given.get("guider"))) is None:
        return {"guider": None}
    for name in ("guidance_scale", "normalize_cfg"):
        if given.get(name, False) is not False:
            raise ArgumentError(_GUIDER_CONFLICT, name)
    return {"guider": guider, "guidance_scale": None, "normalize_cfg": None}


def _own_negative_prompt(checkpoint: Checkpoint) -> str:
    """NVIDIA's models are run with one. Whether another checkpoint has one is its author's choice."""
    if checkpoint.video_negative_prompt is not None:
        return checkpoint.video_negative_prompt
    if checkpoint.is_published:
        raise ArgumentError(_NO_PUBLISHED_NEGATIVE_PROMPT)
    warnings.warn(_NO_NEGATIVE_PROMPT, stacklevel=3)
    return ""


def default_arguments(mode: str, recipe_name: str, checkpoint: Checkpoint) -> dict[str, Any]:
    """What `resolve` takes for the arguments that are left out, if there is no input video."""
    recipe = find_recipe(recipe_name)
    defaults = _stated_defaults(mode, recipe, checkpoint, {})
    if mode in recipe.checkpoint_negative_modes:
        defaults.setdefault("negative_prompt", checkpoint.video_negative_prompt or "")
    return defaults


def layered(*layers: dict[str, Any]) -> dict[str, Any]:
    """Each layer overrides those before it."""
    merged: dict[str, Any] = {}
    for layer in layers:
        lost = {rival for name in layer for rival in _RIVALS.get(name, ())}
        merged = {name: value for name, value in merged.items() if name not in lost} | layer
    return merged


def with_size_in_pixels(
    mode: str,
    arguments: Mapping[str, Any],
    checkpoint: Checkpoint = _UNKNOWN_CHECKPOINT,
    input_video: InputVideo | None = None,
) -> dict[str, Any]:
    """The arguments with `height` and `width` in place of `resolution` and `aspect_ratio`."""
    others = {name: value for name, value in arguments.items() if name not in Shape.model_fields}
    if len(others) == len(arguments):
        return others
    if "height" in others or "width" in others:
        raise ArgumentError("Give `width` and `height`, or `resolution` and `aspect_ratio`, not both.")
    shape = Shape.check({name: arguments[name] for name in arguments.keys() - others.keys()})
    if shape.aspect_ratio:
        aspect_ratio = shape.aspect_ratio[0] / shape.aspect_ratio[1]
    elif input_video is not None:
        aspect_ratio = input_video.aspect_ratio
    else:
        aspect_ratio = 1 if mode == "image" else 16 / 9
    tier = shape.resolution or usual_tier(checkpoint, is_video=mode != "image")
    height, width = tier_size(tier, 1, aspect_ratio)
    return others | {"height": height, "width": width}


def _stated_defaults(mode: str, recipe: Recipe, checkpoint: Checkpoint, given: Mapping[str, Any]) -> dict[str, Any]:
    """Each source below overrides those before it."""
    if checkpoint is not _UNKNOWN_CHECKPOINT:
        _require_mode(checkpoint, mode)
    defaults: dict[str, Any] = {"use_system_prompt": checkpoint.uses_system_prompt}
    defaults |= recipe.defaults[mode]
    defaults |= recipe.family_defaults.get(checkpoint.family, {}).get(mode, {})
    if mode == "image" and _is_instruction(given):
        if not checkpoint.supports("edit"):
            raise ArgumentError(_CANNOT_FOLLOW_INSTRUCTIONS)
        defaults |= recipe.defaults["edit"]
    if mode == "world":
        return _world_defaults(defaults, checkpoint, given)
    if recipe is RECIPES[DEFAULT_RECIPE]:
        defaults |= _policy_defaults(checkpoint, given) if mode == "action" else getattr(checkpoint.defaults, mode, {})
    return defaults | _fixed_by_distillation(checkpoint)


def _require_mode(checkpoint: Checkpoint, mode: str) -> None:
    if checkpoint.supports(mode):
        return
    if checkpoint.world is not None or mode == "world":
        raise ValueError(f"This checkpoint is {IS_WORLD_MODEL if checkpoint.world else IS_NO_WORLD_MODEL}")
    trained = " and ".join(checkpoint.trained_modes or ())
    raise ValueError(f"This checkpoint was trained for {trained} only, not for {mode}.")


def _world_defaults(recipes: dict[str, Any], checkpoint: Checkpoint, given: Mapping[str, Any]) -> dict[str, Any]:
    defaults = recipes | (checkpoint.world.defaults if checkpoint.world else {}) | (checkpoint.defaults.world or {})
    if "actions" in given or "controls" in given:  # They give the length.
        del defaults["num_frames"]
    return defaults


def _is_instruction(given: Mapping[str, Any]) -> bool:
    return "image" in given and given.keys().isdisjoint(("strength", "mask_image"))


def _policy_defaults(checkpoint: Checkpoint, given: Mapping[str, Any]) -> dict[str, Any]:
    own = checkpoint.defaults.policy or {}
    is_its_domain = given.get("domain_name", own.get("domain_name")) == own.get("domain_name")
    return own if is_its_domain and action_mode_for(given) == "policy" else {}


def _like_the_input(mode: str, video: InputVideo, given: Mapping[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
    """For a call that redraws, edits or extends its input. The input is asked only for what was left out."""
    liked = _size_like_the_input(mode, video, given, checkpoint)
    if "fps" not in given and video.fps:
        liked["fps"] = video.fps
    if mode == "video" and "strength" in given and "num_frames" not in given:
        liked["num_frames"] = video.length(at_most=limit("frames") + 1)
    return liked


def _size_like_the_input(
    mode: str, video: InputVideo, given: Mapping[str, Any], checkpoint: Checkpoint
) -> dict[str, Any]:
    """If one side is given, the other keeps the shape."""
    stride = checkpoint.spatial_stride
    if {"height", "width"} <= given.keys() or not given.keys().isdisjoint(Shape.model_fields):
        return {}
    if isinstance(given.get("height"), Real):
        return {"width": max(1, round(given["height"] * video.aspect_ratio / stride)) * stride}
    if isinstance(given.get("width"), Real):
        return {"height": max(1, round(given["width"] / video.aspect_ratio / stride)) * stride}
    if mode == "image" and _is_instruction(given):
        height, width = edit_size(*video.size)
        return {"height": height, "width": width}

    height, width = size_like(checkpoint, *video.size, is_video=mode == "video")
    keeps_size = "mask_image" in given or (mode == "video" and (height, width) != video.size)
    return {"height": height, "width": width, "output_size": video.size if keeps_size else None}


def _suited_to(video: InputVideo, recipe: Recipe, given: Mapping[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
    suited: dict[str, Any] = {}
    if "controls" in given:
        first, *others = control_sources(given["controls"])
        if not others:
            suited |= recipe.control_defaults[first]
        if "height" not in given and "width" not in given:
            tier = usual_tier(checkpoint, is_video=True)
            suited["height"], suited["width"] = tier_size(tier, *video.size)
    if "fps" not in given and video.fps:
        suited["fps"] = video.fps
    return suited


def _equal_weights(controls: Any) -> dict[str, Any]:
    try:
        names = control_sources(controls)
    except ValueError:
        return {}  # The request's own check reports it.
    return {"control_weights": dict.fromkeys(names, 1.0)} if len(names) > 1 else {}


def _fixed_by_distillation(checkpoint: Checkpoint) -> dict[str, Any]:
    if not checkpoint.distilled_steps:
        return {}
    return {
        "num_inference_steps": checkpoint.distilled_steps,
        "flow_shift": "scheduler",
        "guidance_scale": 1.0,
        "guidance_interval": None,
        "negative_prompt": [""],
    }


def _check_against(checkpoint: Checkpoint, request: Request) -> None:
    if isinstance(request, Sized):
        checkpoint.require_size(request.height, request.width)
    if not checkpoint.distilled_steps:
        return
    for name, value in {"guider": None, "sigmas": None, **_fixed_by_distillation(checkpoint)}.items():
        if getattr(request, name) != value:
            steps = checkpoint.distilled_steps
            raise ArgumentError("This distilled checkpoint takes {} unguided steps: leave `{}` out.", steps, name)
