"""Cosmos3 as a world model: what actions lead to, which actions were taken, and which to take."""

import warnings
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from omni_models import Segment
from omni_models.wan_vae import encode_clip
from omni_pipelines.cosmos3.base import Cosmos3Pipeline
from omni_pipelines.cosmos3.inputs.clip_requests import ActionMode, ActionRequest
from omni_pipelines.cosmos3.inputs.embodiments import Embodiment, find_embodiment, read_actions
from omni_pipelines.cosmos3.inputs.prompts import Shot, action_caption
from omni_pipelines.cosmos3.inputs.recipes import find_recipe
from omni_pipelines.cosmos3.inputs.requests import OutputType, Prompt
from omni_pipelines.cosmos3.inputs.tiers import tier_size, warn_if_untrained
from omni_pipelines.cosmos3.loop.call import Call
from omni_pipelines.cosmos3.loop.denoise import denoise
from omni_pipelines.cosmos3.loop.guidance import Guide
from omni_pipelines.cosmos3.loop.segments import (
    decode_sound,
    frames_on_grid,
    require_sound,
    sound_segments,
    vision_segment,
)
from omni_pipelines.cosmos3.results.delivery import clip_output, deliver
from omni_pipelines.cosmos3.results.outputs import Rendered
from omni_pipelines.media.files import PathLike
from omni_pipelines.media.fit import as_vae_input
from omni_pipelines.media.read import Clip, is_path, read_image, read_video

POLICY_CHUNK = 16


class Cosmos3ActionPipeline(Cosmos3Pipeline):
    """Cosmos3 for robots, vehicles and cameras. A chunk of n actions spans n + 1 frames."""

    _schema = ActionRequest

    @torch.no_grad()
    def __call__(
        self,
        prompt: Prompt | Sequence[Prompt],
        negative_prompt: Prompt | Sequence[Prompt] | None = None,
        *,
        domain_name: str,
        mode: ActionMode | None = None,
        image: Any = None,
        video: Any = None,
        actions: Any = None,
        chunk_size: int | None = None,
        resolution_tier: int | None = None,
        view_point: str = "ego_view",
        enable_sound: bool = False,
        fps: float | None = None,
        num_inference_steps: int | None = None,
        guidance_scale: float | None = None,
        guidance_interval: tuple[float, float] | None = None,
        flow_shift: float | str | None = None,
        num_videos_per_prompt: int = 1,
        seed: int | Sequence[int] | None = None,
        generator: torch.Generator | Sequence[torch.Generator] | None = None,
        latents: Tensor | None = None,
        action_latents: Tensor | None = None,
        recipe: str = "nvidia",
        session: str | None = None,
        step_cache: Any = None,
        use_system_prompt: bool | None = None,
        output_type: OutputType = "pil",
        save_to: PathLike | None = None,
        save_metadata: bool = True,
        return_dict: bool = True,
        callback_on_step_end: Callable[..., dict[str, Any] | None] | None = None,
        callback_on_step_end_tensor_inputs: Sequence[str] = ("latents",),
    ) -> Any:
        """Run one chunk. Arguments not listed here are those of `Cosmos3VideoPipeline`.

        Args:
            prompt: The instruction. It is wrapped in the JSON caption that the model was trained on.
            domain_name: The embodiment, such as "umi", "av" or "droid_lerobot". It fixes the width of an action.
            mode: "forward_dynamics" (`image` and `actions` to a clip), "inverse_dynamics" (`video` to actions) or
                "policy" (`image` to both). If left out, the one that fits the inputs.
            actions: [steps, width], or that for each prompt, as a tensor, array, list or JSON file.
            chunk_size: The number of actions. If left out: as many as `actions` or `video` span, or 16 for a policy.
            resolution_tier: 256, 480, 704 or 720. A larger input is scaled down to it; a smaller one keeps its size.
            view_point: "ego_view", "third_person_view", "wrist_view" or "concat_view".
            action_latents: The predicted actions' starting noise, [batch, chunk_size, 64].

        Returns:
            An `ActionOutput`, or `(frames, audio, actions)` without `return_dict`.
        """
        arguments = dict(locals())
        own_fps = read_video(video).fps if is_path(video) and find_recipe(recipe).follows_input else None
        call = self._begin(ActionRequest, arguments, {"fps": own_fps} if own_fps else None)
        return clip_output(call, render_action(call))


def render_action(call: Call[ActionRequest]) -> Rendered:
    request, spec = call.request, call.pipeline.transformer.spec
    with call.timed("prepare"):
        require_sound(call)
        body = find_embodiment(request.domain_name)
        if not spec.action_gen or body.width > spec.action_dim or body.domain >= spec.num_embodiment_domains:
            raise ValueError(
                f"This checkpoint has no action head for `domain_name` {request.domain_name!r}. Cosmos3-Nano has."
            )
        actions = None if request.actions is None else read_actions(request.actions, body.width, len(request.prompt))
        clips = [read_video(source) for source in request.video or ()]
        clips += [Clip.of([read_image(source)]) for source in request.image or ()]
        steps = _chunk_size(request, actions, clips)
        request.require_room(*tier_size(request.resolution_tier, *clips[0].size), steps + 1)
        num_frames = frames_on_grid(call, steps + 1, f"A chunk of {steps} actions", up=False)  # none past the last
        if num_frames == 1 and actions is not None:
            raise ValueError(f"{steps} `actions` are too few to make a frame after the first. Give at least four.")

        given, canvas = _observe(call, clips, steps + 1 if request.mode == "inverse_dynamics" else 1)
        warn_if_untrained(call, *canvas, num_frames)
        shape = (*call.pipeline._latent_shape(num_frames, *canvas)[:2], *given.shape[-2:])
        segments = [vision_segment(call, call.noise(shape, request.latents), given), *sound_segments(call, num_frames)]
        segments.append(_action_segment(call, body, steps, actions))
        shot = Shot(*canvas, steps + 1, request.fps)
        captions = [action_caption(text, shot, request.view_point) for text in request.prompt]
        wanted, unwanted = (
            call.branch(texts, shot.system_prompt, segments) for texts in (captions, request.negative_prompt)
        )

    latents, *sound, stepped = denoise(call, wanted, [Guide(unwanted, request.guidance_interval)])

    audio = decode_sound(call, *sound) if sound else None
    predicted = stepped[:, : body.width, :, 0, 0].mT.contiguous().cpu() if actions is None else None
    return Rendered(deliver(call, latents, audio), num_frames, audio, predicted)


def _chunk_size(request: ActionRequest, actions: Tensor | None, clips: list[Clip]) -> int:
    if actions is None and request.mode == "policy":
        return request.chunk_size or POLICY_CHUNK
    name, spans = ("video", {clip.length - 1 for clip in clips}) if actions is None else ("actions", {actions.shape[1]})
    steps = request.chunk_size or min(spans)
    if not steps:
        raise ValueError("`video` should have at least two frames, for an action to lie between them.")
    if spans != {steps}:
        outcome = "its last step is repeated" if min(spans) < steps else "the rest is left out"
        warnings.warn(f"`{name}` spans {sorted(spans)} steps but `chunk_size` is {steps}, so {outcome}.", stacklevel=2)
    return steps


def _observe(call: Call[ActionRequest], clips: list[Clip], count: int) -> tuple[Tensor, tuple[int, int]]:
    """The latents of each sample's first `count` frames, and the size of the canvas that they were encoded on.

    As in training, frames lie in the corner of their tier's canvas and are mirrored to fill it. The filling is cut
    from the latents again.
    """
    vae = call.pipeline.vae
    step = vae.config.scale_factor_spatial
    sizes = {tuple(max(step, side - side % step) for side in clip.size) for clip in clips}
    if len(sizes) > 1:
        raise ValueError(f"The images or videos of one batch should have one size (got {sorted(sizes)}).")
    ((height, width),) = sizes
    canvas = tier_size(call.request.resolution_tier, height, width)
    scale = min(canvas[0] / height, canvas[1] / width, 1.0)
    content = [max(1, int(scale * side + 0.5)) for side in (height, width)]
    spare = [whole - part for whole, part in zip(canvas, content, strict=True)]

    def shrink(frame: Tensor) -> Tensor:
        pixels = as_vae_input([call.recipe.trim_observation(frame, height, width)])[0]
        return F.interpolate(pixels, content, mode="bicubic", antialias=True) if scale < 1 else pixels

    encoded = []
    for clip in clips:
        frames = [shrink(frame) for frame in islice(clip.frames(), count)]
        pixels = torch.cat(frames + frames[-1:] * (count - len(frames)), 1)
        mirrors = spare[0] < content[0] and spare[1] < content[1]
        pixels = F.pad(pixels, (0, spare[1], 0, spare[0]), "reflect" if mirrors else "replicate")
        encoded.append(encode_clip(vae, pixels[None])[..., : max(1, content[0] // step), : max(1, content[1] // step)])
    return torch.cat(call.request.per_sample(encoded)), canvas


def _action_segment(call: Call[ActionRequest], body: Embodiment, steps: int, actions: Tensor | None) -> Segment:
    request, padded_width = call.request, call.pipeline.transformer.spec.action_dim
    values = call.noise((steps, padded_width), request.action_latents, "action_latents")[..., : body.width]
    if actions is not None:
        rows = torch.arange(steps).clamp(max=actions.shape[1] - 1)
        values = torch.stack(request.per_sample(list(actions[:, rows]))).to(call.device)
    latents = F.pad(values, (0, padded_width - body.width)).mT[..., None, None]
    clean = frozenset(() if actions is None else range(steps))
    stride = call.pipeline.vae.config.scale_factor_temporal
    return Segment(latents, "action", request.fps, stride, clean, body.domain, body.width)
