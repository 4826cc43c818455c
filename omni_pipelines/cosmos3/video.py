"""Video from text, from a first frame or from the start of a clip, with or without sound."""

from collections.abc import Callable, Mapping, Sequence
from threading import Event
from typing import Any, Literal

import torch
from torch import Tensor

from omni_models.vae.wan import encode_clip
from omni_pipelines.cosmos3.base import Cosmos3Pipeline
from omni_pipelines.cosmos3.branches import prompt_branches
from omni_pipelines.cosmos3.calling import call_arguments
from omni_pipelines.cosmos3.components import Components
from omni_pipelines.cosmos3.delivery import Rendered, clip_output, decode_frames, decode_sound
from omni_pipelines.cosmos3.given import kept_latent_frames, opening_frames
from omni_pipelines.cosmos3.hints import with_hints
from omni_pipelines.cosmos3.segments import frames_on_grid, require_sound, sound_segments, vision_segment
from omni_pipelines.cosmos3.workload import Workload
from omni_pipelines.diffusion.guidance import Guide
from omni_pipelines.diffusion.run import Run
from omni_pipelines.diffusion.sampling import Sampling
from omni_pipelines.media.fit import as_vae_input
from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.clip_requests import VideoRequest
from omni_pipelines.spec.files import PathLike
from omni_pipelines.spec.prompts import Shot
from omni_pipelines.spec.requests import OutputType
from omni_pipelines.spec.resolve import resolve
from omni_pipelines.spec.tiers import warn_if_untrained
from omni_pipelines.spec.values import Prompt


class Cosmos3VideoPipeline(Cosmos3Pipeline):
    """Cosmos3 for clips: `pipe("a blue sphere moving left").save("clip.mp4")`."""

    _request_class = VideoRequest

    @with_hints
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
        resolution: int | str | None = None,
        aspect_ratio: str | None = None,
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
        upsample_seed: int | None = None,
        recipe: str = "nvidia",
        lora: Mapping[str, float] | None = None,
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
        cancel: Event | None = None,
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
        return self._call(_video_output, VideoRequest, call_arguments(locals()))


def _video_output(request: VideoRequest, components: Components, sampling: Sampling) -> Any:
    return clip_output(request, components, sampling, render_video(request, components, sampling))


def render_video(request: VideoRequest, components: Components, sampling: Sampling) -> Rendered:
    with sampling.timed("prepare"):
        require_sound(request, components)
        num_frames = _frame_count(request, components.checkpoint)
        shape = components.latent_shape(num_frames, request.height, request.width)
        noise = sampling.noise.draw(shape, request.latents)
        given, kept_frames = _given_latents(request, components, latent_frames=shape[1])
        segments = [vision_segment(components.checkpoint, request.model_fps, noise, given, kept_frames)]
        segments += sound_segments(request, components, sampling.noise, num_frames)
        shot = Shot(
            request.height,
            request.width,
            max(num_frames, request.num_frames),  # diffusers rounds down, yet states the count that was asked for.
            request.model_fps,
            request.add_resolution_template,
            request.add_duration_template,
        )
        positive, negative = prompt_branches(request, components.tokenizer, shot, segments)
        run = Run(request, sampling, components.transformer, positive, [Guide(negative, request.guidance_interval)])

    latents, *sound = components.denoise(run)

    audio = decode_sound(components, sampling, *sound) if sound else None
    return Rendered(decode_frames(request, components, sampling, latents, audio), num_frames, audio)


def video_workload(arguments: Mapping[str, Any], checkpoint: Checkpoint) -> Workload:
    request = resolve(VideoRequest, arguments, checkpoint)
    return Workload(request.width, request.height, _frame_count(request, checkpoint), request.batch)


def _frame_count(request: VideoRequest, checkpoint: Checkpoint) -> int:
    count = frames_on_grid(checkpoint, request.num_frames, "`num_frames`", round_up=request.rules.rounds_frames_up)
    warn_if_untrained(request, checkpoint, request.height, request.width, count)
    return count


def _given_latents(
    request: VideoRequest, components: Components, latent_frames: int
) -> tuple[Tensor | None, list[int]]:
    """The clip's first latents, and which of them to keep. Only the frames that those depend on are encoded."""
    kept = kept_latent_frames(request)
    if not kept:
        return None, []
    if kept[-1] >= latent_frames or len(kept) == latent_frames:
        subject = "`image`" if request.image is not None else f"`video` (`condition_frame_indexes_vision` {kept})"
        raise ValueError(
            f"`num_frames` {request.num_frames} is too few: nothing would be left to make after {subject}."
        )
    clips = opening_frames(request, components.checkpoint)
    encoded = [encode_clip(components.vae, as_vae_input(clip)) for clip in clips]
    return torch.cat(request.per_sample(encoded)), kept
