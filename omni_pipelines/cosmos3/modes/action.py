"""The action modes: forward dynamics, inverse dynamics and policies."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from threading import Event
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from omni_models.cosmos3.inputs import Segment
from omni_pipelines.cosmos3.conditioning.audio import audio_segment, require_audio
from omni_pipelines.cosmos3.conditioning.frames import frames_on_grid, open_videos, vision_segment
from omni_pipelines.cosmos3.conditioning.observations import (
    ObservationSizes,
    camera_images,
    encode_observations,
    observation_sizes,
)
from omni_pipelines.cosmos3.conditioning.prompts import text_branch, text_guidance
from omni_pipelines.cosmos3.context import CallContext
from omni_pipelines.cosmos3.decoding import Rendered, decode_audio, decode_frames, video_output
from omni_pipelines.cosmos3.pipeline import ModePipeline
from omni_pipelines.cosmos3.plan import Mode, Plan, Workload
from omni_pipelines.cosmos3.signatures import call_arguments, with_hints
from omni_pipelines.media.action_statistics import Normalizer, read_normalizer
from omni_pipelines.media.actions import read_actions
from omni_pipelines.media.followed import FollowedInputs
from omni_pipelines.media.video_reader import FramesInMemory, VideoReader
from omni_pipelines.spec.action_request import ActionMode, ActionRequest
from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.embodiments import Embodiment, find_embodiment
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.files import PathLike
from omni_pipelines.spec.judges import JudgeFunction
from omni_pipelines.spec.limits import limit
from omni_pipelines.spec.prompts import PromptMetadata, action_caption
from omni_pipelines.spec.requests import OutputType
from omni_pipelines.spec.resolve import resolve
from omni_pipelines.spec.tiers import warn_if_untrained
from omni_pipelines.spec.values import Prompt

POLICY_CHUNK = 16
_POLICY_SEES_ONE_FRAME = (
    "A policy starts from the first frame of `video` and sees no other, as in cosmos-framework and diffusers. "
    "To start from the newest frame, pass that one as `image`."
)


class Cosmos3ActionPipeline(ModePipeline):
    """Cosmos3 for robots, vehicles and cameras. A chunk of n actions spans n + 1 frames."""

    @classmethod
    def _mode(cls) -> "Mode[ActionPlan]":
        return Mode(ActionRequest, plan_action, generate_action)

    @with_hints
    def __call__(
        self,
        prompt: Prompt | Sequence[Prompt],
        negative_prompt: Prompt | Sequence[Prompt] | None = None,
        *,
        domain_name: str | None = None,
        mode: ActionMode | None = None,
        image: Any = None,
        left_image: Any = None,
        right_image: Any = None,
        video: Any = None,
        actions: Any = None,
        state: Any = None,
        action_statistics: Any = None,
        action_normalization: str | None = None,
        chunk_size: int | None = None,
        resolution_tier: int | None = None,
        view_point: str | None = None,
        raw_action_dim: int | None = None,
        enable_sound: bool = False,
        fps: float | None = None,
        num_inference_steps: int | None = None,
        guidance_scale: float | None = None,
        guidance_interval: tuple[float, float] | None = None,
        flow_shift: float | str | None = None,
        sigmas: Sequence[float] | None = None,
        normalize_cfg: bool | None = None,
        guider: Any = None,
        num_videos_per_prompt: int = 1,
        judge: JudgeFunction | None = None,
        best_of: int | None = None,
        seed: int | Sequence[int] | None = None,
        generator: torch.Generator | Sequence[torch.Generator] | None = None,
        latents: Tensor | None = None,
        sound_latents: Tensor | None = None,
        action_latents: Tensor | None = None,
        recipe: str = "nvidia",
        lora: Mapping[str, float] | None = None,
        session: str | None = None,
        cache_salt: str | None = None,
        step_cache: Any = None,
        use_system_prompt: bool | None = None,
        output_type: Literal[OutputType, "actions"] = "pil",
        save_to: PathLike | None = None,
        save_metadata: bool = True,
        return_dict: bool = True,
        cancel: Event | None = None,
        callback_on_step_end: Callable[..., dict[str, Any] | None] | None = None,
        callback_on_step_end_tensor_inputs: Sequence[str] = ("latents",),
    ) -> Any:
        """Run one chunk. Arguments not listed here are those of `Cosmos3VideoPipeline`.

        Args:
            prompt: The instruction. It is wrapped in the JSON caption that the model was trained on, unless it is
                empty or such a caption already.
            domain_name: The embodiment, such as "umi", "av" or "droid_lerobot". It fixes the width of an action.
                A policy checkpoint has its own, and its own defaults for the other arguments.
            mode: "forward_dynamics" (`image` and `actions` to a video), "inverse_dynamics" (`video` to actions) or
                "policy" (`image` to both). If left out, the one that fits the inputs.
            left_image: With `right_image`, the outside cameras. `image` is then the wrist's, and goes above them.
            state: For a policy, the robot's state now, with as many values as an action; or one for each prompt.
            action_statistics: A JSON file or its content. Actions and states are normalized by it for the model.
            action_normalization: "quantile" (the default), "quantile_rot", "minmax" or "meanstd".
            output_type: "actions" skips decoding the video, which a robot does not need.
            actions: [steps, width], or that for each prompt, as a tensor, array, list or JSON file.
            chunk_size: The number of actions. If left out: as many as `actions` or `video` span, or 16 for a policy.
            resolution_tier: 256, 480, 704 or 720. A larger input is scaled down to it; a smaller one keeps its size.
            view_point: "ego_view", "third_person_view", "wrist_view", "concat_view", "top_down_2d_view",
                "video_game_view" or "three_camera_view".
            raw_action_dim: The values in one predicted action, for a domain such as "libero" that has several widths.
            action_latents: The predicted actions' starting noise, [batch, chunk_size, 64].

        Returns:
            An `ActionOutput`, or `(frames, audio, actions)` without `return_dict`.
        """
        return self._call(self._mode(), call_arguments(locals()))


class ActionSpace(NamedTuple):
    """Converts between the robot's actions and the model's."""

    embodiment: Embodiment
    width: int  # values in one action
    normalizer: Normalizer | None

    def to_model(self, actions: Tensor) -> Tensor:
        values = self._flip_gripper(actions)
        return self.normalizer.to_model(values) if self.normalizer else values

    def from_model(self, values: Tensor) -> Tensor:
        return self._flip_gripper(self.normalizer.from_model(values) if self.normalizer else values)

    def _flip_gripper(self, values: Tensor) -> Tensor:
        """In joint space the last value is the gripper, which the model knows as one minus what the robot reports."""
        if self.width != self.embodiment.joint_width:
            return values
        return torch.cat([values[..., :-1], 1 - values[..., -1:]], -1)


@dataclass(frozen=True, kw_only=True, repr=False)
class ActionPlan(Plan[ActionRequest]):
    videos: list[VideoReader]  # An image is a video of one frame.
    sizes: ObservationSizes
    space: ActionSpace
    actions: Tensor | None  # [1 or prompts, steps, width]: those that were given
    states: Tensor | None  # [1 or prompts, width]
    chunk_size: int  # actions in the chunk
    kept_steps: int  # of those, in the result. The rest only fill the last latent frame.


def plan_action(arguments: Mapping[str, Any], checkpoint: Checkpoint) -> ActionPlan:
    # The videos are opened before `resolve`, because the frame rate follows them.
    arguments, videos = open_videos(arguments)
    followed = FollowedInputs(videos, "video") if videos else None
    request = resolve(ActionRequest, arguments, checkpoint, followed)
    videos += [FramesInMemory([image]) for image in camera_images(request)]

    actions = None
    if request.actions is not None:
        actions = read_actions(request.actions, request.action_widths(), len(request.prompt))
    space = _action_space(request, actions)
    states = _states(request, space.width)

    steps = kept_steps = _chunk_size(request, actions, videos)
    if request.chunk_size is None and request.rules.rounds_frames_up:  # so that the end of the input counts too
        steps = checkpoint.whole_frames(steps + 1, round_up=True) - 1
    sizes = observation_sizes(request, checkpoint, videos)
    request.require_room(*sizes.canvas, steps + 1)
    # The count is rounded down, since no frame can follow the last action.
    num_frames = frames_on_grid(checkpoint, steps + 1, f"A chunk of {steps} actions", round_up=False)
    if num_frames == 1 and actions is not None:
        raise ArgumentError("{} `actions` are too few to make a frame after the first. Give at least four.", steps)
    warn_if_untrained(request, checkpoint, *sizes.canvas, num_frames)
    if request.mode == "policy" and any(video.length(at_most=2) > 1 for video in videos):
        warnings.warn(_POLICY_SEES_ONE_FRAME, stacklevel=2)

    height, width = sizes.content
    return ActionPlan(
        request=request,
        checkpoint=checkpoint,
        workload=Workload(width, height, num_frames, request.batch, encoded_size=sizes.canvas),
        total_frames=min(num_frames, kept_steps + 1),
        videos=videos,
        sizes=sizes,
        space=space,
        actions=actions,
        states=states,
        chunk_size=steps,
        kept_steps=kept_steps,
    )


def _action_space(request: ActionRequest, actions: Tensor | None) -> ActionSpace:
    width = request.action_widths()[0] if actions is None else actions.shape[-1]
    normalizer = None
    if request.action_statistics is not None:
        normalizer = read_normalizer(request.action_statistics, request.action_normalization or "quantile", width)
    return ActionSpace(find_embodiment(request.domain_name), width, normalizer)


def _states(request: ActionRequest, width: int) -> Tensor | None:
    if request.state is None:
        return None
    if wrong := [len(row) for row in request.state if len(row) != width]:
        raise ArgumentError(
            "`state` has {} values, but an action has {}, by `domain_name` and `raw_action_dim`.", wrong[0], width
        )
    return torch.tensor(request.state)


def _chunk_size(request: ActionRequest, actions: Tensor | None, videos: list[VideoReader]) -> int:
    if actions is not None:
        name, spans = "actions", {actions.shape[1]}
    elif request.mode == "policy":
        return request.chunk_size or POLICY_CHUNK
    else:
        # One frame past the chunk shows that a video is longer, and the rest of it need not be decoded.
        most = request.chunk_size + 2 if request.chunk_size else limit("frames") + 1
        name, spans = "video", {video.length(at_most=most) - 1 for video in videos}
    if request.chunk_size is None and len(spans) > 1:
        raise ArgumentError("The inputs in `video` differ in length. Give `chunk_size`, or make a call for each.")
    steps = request.chunk_size or min(spans)
    if not steps:
        raise ArgumentError("`video` should have at least two frames, for an action to lie between them.")
    if min(spans) < steps:
        message = f"`{name}` spans {min(spans)} steps but `chunk_size` is {steps}, so its last step is repeated."
        warnings.warn(message, stacklevel=2)
    if max(spans) > steps:
        warnings.warn(f"`{name}` spans more than the chunk's {steps} steps, so the rest is left out.", stacklevel=2)
    return steps


def generate_action(plan: ActionPlan, context: CallContext) -> Any:
    return video_output(plan.request, context, render_action(plan, context))


def render_action(plan: ActionPlan, context: CallContext) -> Rendered:
    request = plan.request
    with context.timed("prepare"):
        require_audio(request, context)
        _require_action_head(plan, context)
        segments = [_observation_segment(plan, context)]
        if request.enable_sound:
            segments.append(audio_segment(request, context, plan.workload.frames))
        segments.append(_action_segment(plan, context))

        metadata = PromptMetadata(*plan.sizes.canvas, plan.chunk_size + 1, request.model_fps)
        captions = [action_caption(text, metadata, request.view_point, request.rules) for text in request.prompt]
        positive = text_branch(request, context.tokenizer, captions, metadata.system_prompt, segments)
        negative = text_branch(request, context.tokenizer, request.negative_prompt, metadata.system_prompt, segments)
        guidance = [text_guidance(request, context.safety_checker, negative)]
    latents, *audio_latents, action_latents = context.denoise(request, positive, guidance)

    audio = decode_audio(context, *audio_latents) if audio_latents else None
    predicted = None
    if plan.actions is None:
        rows = action_latents[:, : plan.space.width, -plan.chunk_size :, 0, 0].mT  # [batch, steps, width]
        predicted = plan.space.from_model(rows[:, : plan.kept_steps].contiguous().cpu())
    if request.output_type == "actions":
        return Rendered([None] * request.batch, plan.total_frames, audio, predicted)
    return decode_frames(request, context, Rendered(latents, plan.total_frames, audio, predicted))


def _require_action_head(plan: ActionPlan, context: CallContext) -> None:
    spec, width = context.transformer.spec, plan.space.width
    if spec.action_gen and width > (spec.action_dim or 0):
        raise ValueError(f"This checkpoint has no action head for {width} values; {spec.action_dim} is the most.")
    if not spec.action_gen or plan.space.embodiment.domain >= spec.num_embodiment_domains:
        name = plan.request.domain_name
        raise ArgumentError("This checkpoint has no action head for `domain_name` {!r}. Cosmos3-Nano has.", name)


def _observation_segment(plan: ActionPlan, context: CallContext) -> Segment:
    """Inverse dynamics sees every frame. The other modes see the first, and the rest is noise."""
    request = plan.request
    count = plan.chunk_size + 1 if request.mode == "inverse_dynamics" else 1
    observed = encode_observations(request, context, plan.videos, plan.sizes, count)
    channels, latent_frames, *_ = context.latent_shape(plan.workload.frames, *plan.sizes.canvas)
    noise = context.noise.draw((channels, latent_frames, *observed.shape[-2:]), request.latents)
    return vision_segment(context.checkpoint, request.model_fps, noise, observed)


def _action_segment(plan: ActionPlan, context: CallContext) -> Segment:
    request, space = plan.request, plan.space
    padded_width = context.transformer.spec.action_dim or 0
    # Noise is drawn even if the actions are given, so that a generator ends in the same state as in diffusers.
    noise = context.noise.draw((plan.chunk_size, padded_width), request.action_latents, "action_latents")
    values = noise[..., : space.width]
    clean_frames: frozenset[int] = frozenset()
    if plan.actions is not None:
        rows = torch.arange(plan.chunk_size).clamp(max=plan.actions.shape[1] - 1)  # The last action is repeated.
        values = torch.stack(request.per_sample(list(space.to_model(plan.actions[:, rows])))).to(context.device)
        clean_frames = frozenset(range(plan.chunk_size))
    if plan.states is not None:  # The state is a clean row at the first frame, before the first action.
        states = torch.stack(request.per_sample(list(space.to_model(plan.states)))).to(context.device)
        values = torch.cat([states[:, None], values], 1)
        clean_frames = frozenset({0})
    return Segment(
        F.pad(values, (0, padded_width - space.width)).mT[..., None, None],
        "action",
        rate=request.model_fps,
        stride=context.checkpoint.temporal_stride,
        clean_frames=clean_frames,
        domain=space.embodiment.domain,
        used_channels=space.width,
        first_frame=1 if plan.states is None else 0,
    )
