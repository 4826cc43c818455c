"""diffusers' `Cosmos3OmniPipeline`, argument for argument, on our engine."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

import diffusers
import torch
from diffusers.pipelines.cosmos.pipeline_cosmos3_omni import Cosmos3OmniPipelineOutput
from torch import Tensor

from omni_pipelines.cosmos3.modes.action import plan_action, render_action
from omni_pipelines.cosmos3.modes.video import plan_video, render_video
from omni_pipelines.cosmos3.pipeline import Cosmos3Pipeline
from omni_pipelines.cosmos3.plan import Mode
from omni_pipelines.cosmos3.signatures import call_arguments, with_hints
from omni_pipelines.media.actions import read_actions
from omni_pipelines.spec.action_request import ActionRequest
from omni_pipelines.spec.embodiments import allowed_widths
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.requests import OutputType, Request
from omni_pipelines.spec.video_requests import VideoRequest

_VIDEO_ONLY = ("image", "video", "num_frames", "height", "width")


class CosmosActionCondition(diffusers.CosmosActionCondition):
    """diffusers' class, whose `raw_actions` may also be an array, a list or a JSON file. Either one is taken."""

    def __post_init__(self) -> None:
        given: Any = self.raw_actions  # type: ignore[has-type]
        if not isinstance(given, Tensor | None):
            (self.raw_actions,) = read_actions(given, allowed_widths(self.domain_name, None, predicted=False), 1)
        super().__post_init__()


class Cosmos3OmniPipeline(Cosmos3Pipeline):
    """Change a script's import to this class and it gives the same numbers, sooner."""

    _loads_world_models = False

    @with_hints
    def __call__(
        self,
        prompt: str | list[str],
        negative_prompt: str | list[str] | None = None,
        image: Any = None,
        video: Any = None,
        condition_frame_indexes_vision: Iterable[int] = (0, 1),
        condition_video_keep: Literal["first", "last"] = "first",
        num_frames: int | None = None,
        height: int | None = None,
        width: int | None = None,
        fps: float = 24.0,
        num_inference_steps: int | None = None,
        guidance_scale: float | None = None,
        enable_sound: bool = False,
        generator: torch.Generator | None = None,
        latents: Tensor | None = None,
        sound_latents: Tensor | None = None,
        action_latents: Tensor | None = None,
        action: diffusers.CosmosActionCondition | None = None,
        output_type: OutputType = "pil",
        return_dict: bool = True,
        use_system_prompt: bool | None = None,
        callback_on_step_end: Callable[..., dict[str, Any] | None] | None = None,
        callback_on_step_end_tensor_inputs: Iterable[str] = ("latents",),
        add_resolution_template: bool = True,
        add_duration_template: bool = True,
        enable_safety_check: bool = True,
        mixed_precision_format: str | None = None,
        mixed_precision_first_steps: int | None = None,
        mixed_precision_last_steps: int | None = None,
        mixed_precision_reasoner_policy: str | None = None,
    ) -> Any:
        """One sample, as diffusers documents it: 35 steps at guidance 6 unless told otherwise.

        An input that diffusers would silently drop is an error here.
        """
        given = call_arguments(locals())
        _refuse_what_would_be_dropped(given)
        mode: Mode[Any]
        if action is None:
            mode, arguments = Mode(VideoRequest, plan_video, render_video), _video_arguments(given)
        else:
            mode, arguments = Mode(ActionRequest, plan_action, render_action), _action_arguments(given)
        rendered = self._call(mode, arguments, safety_check=enable_safety_check)

        frames = rendered.frames if output_type == "latent" else rendered.frames[0]
        audio = None if rendered.audio is None else rendered.audio[0]
        actions = None if rendered.actions is None else list(rendered.actions)
        if return_dict:
            return Cosmos3OmniPipelineOutput(frames, audio, actions)
        return (frames, audio) if action is None else (frames, audio, actions)


def _shared_arguments(request_class: type[Request], given: dict[str, Any]) -> dict[str, Any]:
    """Those that have the same name in our pipeline."""
    arguments = {name: value for name, value in given.items() if name in request_class.parameters()}
    arguments["recipe"] = "diffusers"
    for name in ("sound_latents", "action_latents"):
        if given[name] is not None:
            arguments[name] = given[name][None]  # diffusers gives these no batch dimension.
    return arguments


def _video_arguments(given: dict[str, Any]) -> dict[str, Any]:
    arguments = _shared_arguments(VideoRequest, given)
    # Ours refuses these two without a `video`, so diffusers' defaults count as left out.
    indexes, end = tuple(arguments.pop("condition_frame_indexes_vision")), arguments.pop("condition_video_keep")
    if (indexes, end) != ((0, 1), "first"):
        arguments |= {"condition_frame_indexes_vision": indexes, "condition_video_keep": end}
    return arguments


def _action_arguments(given: dict[str, Any]) -> dict[str, Any]:
    action = given["action"]
    names = ("mode", "chunk_size", "domain_name", "resolution_tier", "image", "video", "view_point")
    own = {name: getattr(action, name) for name in names}
    return _shared_arguments(ActionRequest, given) | own | {"actions": action.raw_actions}


def _pipeline_for_batches(given: dict[str, Any]) -> str:
    if given["action"] is not None:
        return "Cosmos3ActionPipeline"
    return "Cosmos3ImagePipeline" if given["num_frames"] == 1 else "Cosmos3VideoPipeline"


def _refuse_what_would_be_dropped(given: dict[str, Any]) -> None:
    action = given["action"]
    for name in ("prompt", "negative_prompt", "generator"):
        if isinstance(given[name], list | tuple) and len(given[name]) > 1:
            other = _pipeline_for_batches(given)
            raise ArgumentError("This class makes one sample, so `{}` takes one. For a batch use {}.", name, other)
    if given["image"] is not None and given["num_frames"] == 1:
        raise ArgumentError(
            "`image` would be ignored with one frame. Cosmos3VideoPipeline animates it over more frames."
        )
    if action is None and given["action_latents"] is not None:
        raise ArgumentError("`action_latents` needs an `action`, as in Cosmos3ActionPipeline.")
    for name, value in given.items():
        if value is not None and action is not None and name in _VIDEO_ONLY:
            raise ArgumentError("`{}` cannot go with `action`, which brings its own frames and size.", name)
        if name.startswith("mixed_precision") and value not in (None, "none"):
            raise ArgumentError("`{}` is not supported: an FP8 checkpoint follows the step policy in its config.", name)
