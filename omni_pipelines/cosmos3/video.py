"""Video from text, from a first frame or from the start of a clip, with or without sound."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, Literal

import torch
from torch import Tensor

from omni_models.wan_vae import encode_clip
from omni_pipelines.cosmos3.base import Cosmos3Pipeline
from omni_pipelines.cosmos3.inputs.clip_requests import VideoRequest
from omni_pipelines.cosmos3.inputs.prompts import Shot
from omni_pipelines.cosmos3.inputs.requests import OutputType, Prompt
from omni_pipelines.cosmos3.inputs.tiers import warn_if_untrained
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
from omni_pipelines.media.fit import as_vae_input, fit
from omni_pipelines.media.read import read_image, read_video


class Cosmos3VideoPipeline(Cosmos3Pipeline):
    """Cosmos3 for clips: `pipe("a blue sphere moving left").save("clip.mp4")`."""

    _schema = VideoRequest

    @torch.no_grad()
    def __call__(
        self,
        prompt: Prompt | Sequence[Prompt],
        negative_prompt: Prompt | Sequence[Prompt] | None = None,
        *,
        image: Any = None,
        video: Any = None,
        condition_frame_indexes_vision: Sequence[int] | None = None,
        condition_video_keep: Literal["first", "last"] | None = None,
        enable_sound: bool = False,
        num_frames: int | None = None,
        fps: float | None = None,
        height: int | None = None,
        width: int | None = None,
        num_inference_steps: int | None = None,
        guidance_scale: float | None = None,
        guidance_interval: tuple[float, float] | None = None,
        flow_shift: float | str | None = None,
        num_videos_per_prompt: int = 1,
        seed: int | Sequence[int] | None = None,
        generator: torch.Generator | Sequence[torch.Generator] | None = None,
        latents: Tensor | None = None,
        sound_latents: Tensor | None = None,
        upsample: Any = None,
        recipe: str = "nvidia",
        session: str | None = None,
        step_cache: Any = None,
        use_system_prompt: bool | None = None,
        add_resolution_template: bool | None = None,
        add_negative_template: bool | None = None,
        add_duration_template: bool | None = None,
        output_type: OutputType = "pil",
        save_to: PathLike | None = None,
        save_metadata: bool = True,
        return_dict: bool = True,
        callback_on_step_end: Callable[..., dict[str, Any] | None] | None = None,
        callback_on_step_end_tensor_inputs: Sequence[str] = ("latents",),
    ) -> Any:
        """Make a clip for each prompt. Arguments not listed here are those of `Cosmos3ImagePipeline`.

        Args:
            image: The first frame, or one for each prompt: a path, PIL image, array or tensor. Cropped to fit.
            video: A clip to continue, or one for each prompt: a path, a list of frames, an array or a tensor.
            condition_frame_indexes_vision: The latent frames kept from `video`. (0, 1), the default, is five frames.
            condition_video_keep: Whether those come from the "first" (default) or "last" frames of `video`.
            enable_sound: Make sound together with the picture.
            num_frames: 4k+1. Another count is rounded as the recipe says, with a warning.
            sound_latents: The sound's starting noise, [batch, channels, latent length].
            add_duration_template: State the length and the frame rate in the prompt, as in training.
            save_to: An .mp4, .gif or .webp file to write while decoding. `.frames` then holds the paths.
            save_metadata: Keep the prompt and settings inside the file of `save_to`.

        Returns:
            A `VideoOutput`, or `(frames, audio)` without `return_dict`.
        """
        call = self._begin(VideoRequest, locals())
        return clip_output(call, render_video(call))


def render_video(call: Call[VideoRequest]) -> Rendered:
    request, pipeline = call.request, call.pipeline
    with call.timed("prepare"):
        require_sound(call)
        num_frames = frames_on_grid(call, request.num_frames, "`num_frames`")
        shape = pipeline._latent_shape(num_frames, request.height, request.width)
        warn_if_untrained(call, request.height, request.width, num_frames)
        noise = call.noise(shape, request.latents)
        segments = [vision_segment(call, noise, *_conditions(call, shape[1])), *sound_segments(call, num_frames)]
        stated_frames = max(num_frames, request.num_frames)  # diffusers rounds down, yet states what was asked for
        shot = Shot(
            request.height,
            request.width,
            stated_frames,
            request.fps,
            request.add_resolution_template,
            request.add_duration_template,
        )
        wanted, unwanted = call.branches(shot, segments)

    latents, *sound = denoise(call, wanted, [Guide(unwanted, request.guidance_interval)])

    audio = decode_sound(call, *sound) if sound else None
    return Rendered(deliver(call, latents, audio), num_frames, audio)


def _conditions(call: Call[VideoRequest], latent_frames: int) -> tuple[Tensor | None, list[int]]:
    """The clip's first latents, and which of them to keep. Only the frames that those depend on are encoded."""
    request, vae = call.request, call.pipeline.vae
    if request.image is None and request.video is None:
        return None, []
    kept = [0] if request.video is None else sorted(set(request.condition_frame_indexes_vision or (0, 1)))
    if kept[-1] >= latent_frames or len(kept) == latent_frames:
        source = "`image`" if request.video is None else f"`video` (`condition_frame_indexes_vision` {kept})"
        raise ValueError(f"`num_frames` {request.num_frames} is too few: nothing would be left to make after {source}.")

    if request.video is None:
        clips = [[fit(read_image(source), request.height, request.width)] for source in request.image]
    else:
        clips = [_opening(call, source, kept[-1] * vae.config.scale_factor_temporal + 1) for source in request.video]
    return torch.cat(request.per_sample([encode_clip(vae, as_vae_input(clip)) for clip in clips])), kept


def _opening(call: Call[VideoRequest], source: Any, count: int) -> list[Tensor]:
    request, clip = call.request, read_video(source)
    if clip.length < count:
        raise ValueError(f"`video` has {clip.length} frames, but `condition_frame_indexes_vision` needs {count}.")
    first = clip.length - count if request.condition_video_keep == "last" else 0
    frames = islice(clip.frames(), first, first + count)
    return [call.recipe.fit_video(frame, request.height, request.width) for frame in frames]
