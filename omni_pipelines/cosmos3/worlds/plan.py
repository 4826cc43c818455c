"""The plan of a rollout: its size, its length and its opened inputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from omni_pipelines.cosmos3.conditioning.observations import on_canvas
from omni_pipelines.cosmos3.plan import Plan, Workload
from omni_pipelines.cosmos3.worlds.actions import Actions, WorldActionSpace
from omni_pipelines.media.fit import as_vae_input, fit, interpolated
from omni_pipelines.media.followed import FollowedInputs
from omni_pipelines.media.read import read_images, read_video
from omni_pipelines.media.video_reader import FramesInMemory, VideoReader
from omni_pipelines.spec.arguments import parsed
from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.limits import limit, require_within
from omni_pipelines.spec.resolve import resolve
from omni_pipelines.spec.tiers import shrunk_to_fit, tier_size, warn_if_untrained
from omni_pipelines.spec.video_requests import control_sources
from omni_pipelines.spec.world_model import WorldModel
from omni_pipelines.spec.world_request import WorldRequest

_TIER = 480  # the only one that the published checkpoints were trained at
_MOST_DISTORTION = 0.03
_CONTROL_FILTERS = {"depth": "bilinear", "blur": "bicubic"}  # The others are labels, and take the nearest pixel.


@dataclass(frozen=True, kw_only=True, repr=False)
class WorldPlan(Plan[WorldRequest]):
    model: WorldModel
    first_pixels: Sequence[Tensor]  # the VAE's input for each image. It may be padded below and to the right.
    control: VideoReader | None
    actions: Sequence[Actions] = ()  # one for all prompts, or one for each
    stated_frames: int | None = None  # the length that the prompt of a control video states
    records: bool = True  # Otherwise a `World` keeps only its latest frame.

    @property
    def size(self) -> tuple[int, int]:
        return self.workload.height, self.workload.width

    @property
    def frames_per_step(self) -> int:
        return self.model.chunk_size * self.checkpoint.temporal_stride

    @property
    def steps(self) -> int:
        first_frame = 0 if self.first_pixels else len(self.model.sigmas)
        return first_frame + self.chunks * self.request.num_inference_steps

    def sigmas(self, first_frame: int) -> Sequence[float]:
        """With fewer steps, every other level is left out. A first frame that is generated always takes all."""
        sigmas = self.model.sigmas
        return sigmas if first_frame == 0 or self.request.num_inference_steps == len(sigmas) else sigmas[::2]

    def require_length(self, frames: int) -> None:
        require_within("world_frames", frames, "The world")
        if self.request.window_frames is None:
            latent_frames = self.checkpoint.latent_frames_for(frames)
            require_within("window_frames", latent_frames, Message("A world without `window_frames`"))

    def control_pixels(self, frames: Sequence[Tensor]) -> Tensor:
        """The VAE's input for these frames of the control, which are stretched as in training."""
        (name,) = self.request.controls or {}
        mode = _CONTROL_FILTERS.get(name, "nearest")
        resized: list[Tensor] = []
        for frame in frames:
            _require_shape(frame.shape[1:], self.size)
            resized += F.interpolate(frame[None].float(), self.size, mode=mode, antialias=mode != "nearest")
        return as_vae_input(resized).clamp(-1, 1)


def plan_start(arguments: Mapping[str, Any], checkpoint: Checkpoint) -> WorldPlan:
    """The plan of a world's first frame."""
    # The inputs are opened before `resolve`, because the frame rate and the shape follow them.
    control = _open_control(arguments.get("controls"))
    images = read_images(arguments.get("image"))
    inputs = [control] if control else [FramesInMemory([image]) for image in images]
    followed = FollowedInputs(inputs, "controls" if control else "image") if inputs else None
    request = resolve(WorldRequest, arguments, checkpoint, followed)
    model = checkpoint.world
    assert model is not None
    _require_suitable(request, model)

    if request.height is not None and request.width is not None:
        size = (request.height, request.width)
        first_pixels = [as_vae_input([fit(image, *size)]) for image in images]
    elif images and followed is not None:
        size, first_pixels = _as_trained(images, followed.size, checkpoint)
    else:
        size, first_pixels = tier_size(_TIER, *(control.size if control else (9, 16))), []
    checkpoint.require_size(*size)
    if control is not None:
        _require_shape(control.size, size)
    warn_if_untrained(request, checkpoint, *size)

    pages_per_frame = 1 if model.takes_actions else 2
    frames = checkpoint.frames_in(model.chunk_size)
    stored_frames = pages_per_frame * ((request.window_frames or 1) + model.chunk_size - 1)
    workload = Workload(size[1], size[0], frames, request.batch, branches=1, stored_frames=stored_frames)
    return WorldPlan(
        request=request,
        checkpoint=checkpoint,
        workload=workload,
        chunks=0,
        model=model,
        first_pixels=first_pixels,
        control=control,
        stated_frames=request.num_frames,
    )


def plan_world(arguments: Mapping[str, Any], checkpoint: Checkpoint) -> WorldPlan:
    """The plan of a whole rollout."""
    plan = plan_start(arguments, checkpoint)
    request, workload = plan.request, plan.workload
    actions: Sequence[Actions] = ()
    if plan.control is not None:
        name, available = "controls", plan.control.length(at_most=request.num_frames or limit("world_frames") + 1)
    else:
        actions = _actions_of(request, checkpoint)
        name, available = "actions", len(actions[0].rows) + 1
    total = request.num_frames or available
    if total > available and (request.actions is not None or plan.control is not None):
        raise ArgumentError("`num_frames` is {}, but `{}` end after {} frames.", total, name, available)

    plan.require_length(total)
    request.require_room_for_result(request.batch * total * math.prod(plan.size))
    chunks = math.ceil((total - 1) / plan.frames_per_step)
    if request.window_frames is None:
        workload = workload._replace(stored_frames=workload.stored_frames * (1 + chunks))
    return replace(plan, workload=workload, total_frames=total, chunks=chunks, actions=actions, stated_frames=total)


def _actions_of(request: WorldRequest, checkpoint: Checkpoint) -> list[Actions]:
    """Without any, the world stands still."""
    space = WorldActionSpace(checkpoint)
    rows = request.actions
    if rows is None:
        if isinstance(request.domain_name, list):
            raise ArgumentError("A list as `domain_name` needs `actions`, with a row for each name.")
        rows = space.still(request.domain_name, normalized=request.normalized)[None]
    return space.read(rows, request.domain_name, normalized=request.normalized, prompts=len(request.prompt))


def _open_control(value: Any) -> VideoReader | None:
    """None unless there is exactly one. `resolve` reports any other number."""
    if value is None:
        return None
    (name, source), *others = parsed("controls", control_sources, value).items()
    return None if others or source is None else read_video(source, f"controls[{name!r}]")


def _require_suitable(request: WorldRequest, model: WorldModel) -> None:
    if model.takes_actions and request.controls is not None:
        raise ArgumentError("This world model takes `actions`. `controls` need Cosmos3-Nano-Sim-Transfer.")
    hints = model.conditioning.hints
    if not model.takes_actions and (request.controls is None or not request.controls.keys() <= set(hints)):
        raise ArgumentError("This world model needs `controls`, with a video for one of {}.", ", ".join(hints))
    if request.guider is not None:
        raise ArgumentError("A world model takes no guidance, so set the pipeline's `guider` to None.")
    counts = sorted({len(model.sigmas), len(model.sigmas[::2])})
    if request.num_inference_steps not in counts:
        raise ArgumentError("`num_inference_steps` should be {} for this world model.", " or ".join(map(str, counts)))
    if request.window_frames is None and request.sink_frames != model.sink_frames:
        raise ArgumentError("`sink_frames` needs `window_frames`, since this checkpoint keeps every frame.")


def _as_trained(
    images: Sequence[Tensor], size: tuple[int, int], checkpoint: Checkpoint
) -> tuple[tuple[int, int], list[Tensor]]:
    """Images shrink to fit the tier's canvas, but never grow. Returns the video's size, and each padded canvas."""
    canvas = tier_size(_TIER, *size)
    content = shrunk_to_fit(size, canvas)
    canvases = []
    for image in images:
        pixels = as_vae_input([image])[0]
        if content != size:
            pixels = interpolated(pixels, *content)
        canvases.append(on_canvas(pixels, canvas)[None])
    return checkpoint.trimmed_size(*content), canvases


def _require_shape(control: Sequence[int], size: tuple[int, int]) -> None:
    stretch = (size[1] / size[0]) / (control[1] / control[0])
    if abs(stretch - 1) > _MOST_DISTORTION:
        raise ArgumentError(
            "Stretching `controls` from {}x{} to {}x{} would distort them. Crop them, or give `width` and `height`.",
            *control[::-1],
            *size[::-1],
        )
