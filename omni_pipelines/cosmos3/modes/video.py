"""Video from text, and from any of these: a first and a last frame, a video to continue or redraw, and audio."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from threading import Event
from typing import Any, Literal

import torch
from torch import Tensor

from omni_models.vae.wan import encode_video
from omni_pipelines.cosmos3.conditioning.audio import (
    audio_length,
    audio_segment,
    encode_audio,
    require_audio,
    sample_rate_of,
    source_audio,
)
from omni_pipelines.cosmos3.conditioning.frames import frames_on_grid, open_videos, vision_segment, with_endings
from omni_pipelines.cosmos3.conditioning.prompts import prompt_branches, text_guidance
from omni_pipelines.cosmos3.context import CallContext
from omni_pipelines.cosmos3.decoding import Rendered, decode_audio, decode_frames, video_output
from omni_pipelines.cosmos3.modes.extend import plan_extension, render_extended
from omni_pipelines.cosmos3.modes.video_plan import VideoPlan
from omni_pipelines.cosmos3.pipeline import ModePipeline
from omni_pipelines.cosmos3.plan import Mode, Workload
from omni_pipelines.cosmos3.signatures import call_arguments, with_hints
from omni_pipelines.diffusion.segment_state import Source
from omni_pipelines.media.audio import carries_audio, read_audio
from omni_pipelines.media.fit import as_vae_input, fit
from omni_pipelines.media.followed import FollowedInputs
from omni_pipelines.media.read import read_image
from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.files import PathLike, holds_audio, is_path
from omni_pipelines.spec.inputs import videos_in
from omni_pipelines.spec.judges import JudgeFunction
from omni_pipelines.spec.requests import OutputType
from omni_pipelines.spec.resolve import resolve
from omni_pipelines.spec.tiers import warn_if_untrained
from omni_pipelines.spec.values import Prompt
from omni_pipelines.spec.video_requests import VideoRequest


class Cosmos3VideoPipeline(ModePipeline):
    """Cosmos3 for videos: `pipe("a blue sphere moving left").save("video.mp4")`."""

    @classmethod
    def _mode(cls) -> Mode[VideoPlan]:
        return Mode(VideoRequest, plan_video, generate_video)

    @with_hints
    def __call__(
        self,
        prompt: Prompt | Sequence[Prompt],
        negative_prompt: Prompt | Sequence[Prompt] | None = None,
        *,
        image: Any = None,
        last_image: Any = None,
        video: Any = None,
        strength: float | None = None,
        extend_by: int | None = None,
        audio: Any = None,
        condition_frame_indexes_vision: Sequence[int] | None = None,
        condition_video_keep: Literal["first", "last"] | None = None,
        enable_sound: bool | None = None,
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
        upsample: Any = None,
        upsample_seed: int | None = None,
        recipe: str = "nvidia",
        lora: Mapping[str, float] | None = None,
        session: str | None = None,
        cache_salt: str | None = None,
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
        """Make a video for each prompt. Arguments not listed here are those of `Cosmos3ImagePipeline`.

        Args:
            image: The first frame, or one for each prompt: a path, PIL image, array or tensor. Cropped to fit.
            last_image: The last frame, in the same forms.
            video: A video whose first frames the result starts with, or one for each prompt: a path, a list of frames,
                an array or a tensor.
            strength: Add noise to the whole `video` and redraw it. The result keeps its size, length, rate
                and audio.
            extend_by: Add so many frames to `video`, in chunks of at most `num_frames`. See `extend`.
            audio: Audio for the video to follow: a file, `(samples, rate)`, or samples at the model's rate. It is
                the result's audio too.
            condition_frame_indexes_vision: The latent frames kept from `video`. (0, 1), the default, is five frames.
            condition_video_keep: Whether those come from the "first" (default) or "last" frames of `video`.
            enable_sound: Make audio too. If left out, it is on only to extend a `video` that has audio.
            num_frames: 4k+1. Another count is rounded as the recipe says, with a warning.
            sound_latents: The audio's starting noise, [batch, channels, latent length].
            add_duration_template: State the length and the frame rate in the prompt, as in training.
            save_to: An .mp4, .gif or .webp file to write while decoding. `.frames` then holds the paths.
            save_metadata: Keep the prompt and settings inside the file of `save_to`.

        Returns:
            A `VideoOutput`, or `(frames, audio)` without `return_dict`.
        """
        return self._call(self._mode(), call_arguments(locals()))

    def extend(
        self,
        video: Any,
        prompt: Prompt | Sequence[Prompt],
        negative_prompt: Prompt | Sequence[Prompt] | None = None,
        *,
        num_frames: int | None = None,
        chunk_frames: int | None = None,
        enable_sound: bool | None = None,
        **arguments: Any,
    ) -> Any:
        """The video, followed by new frames that go on from its end. Other arguments are those of a call.

        Args:
            video: One video, in any form, or an earlier result. The size and the frame rate follow it.
            num_frames: How many frames to add. If left out, what one chunk adds.
            chunk_frames: The most frames to denoise at once. If left out, the model's usual length.
            enable_sound: Make audio for the new frames. If left out, on if both the video and the model have audio.
        """
        if "extend_by" in arguments:
            raise ArgumentError("`extend` takes the number of new frames as `num_frames`, not `extend_by`.")
        if num_frames is None:
            length = chunk_frames or self.default_arguments(arguments.get("recipe", "nvidia"))["num_frames"]
            overlap = self.checkpoint.frames_in(max(arguments.get("condition_frame_indexes_vision") or [1]) + 1)
            num_frames = max(1, length - overlap)
        arguments |= {"video": video, "extend_by": num_frames, "num_frames": chunk_frames, "enable_sound": enable_sound}
        try:
            return self(prompt, negative_prompt, **arguments)
        except ArgumentError as error:
            raise error.renamed({"extend_by": "num_frames", "num_frames": "chunk_frames"}) from None


def plan_video(arguments: Mapping[str, Any], checkpoint: Checkpoint) -> VideoPlan:
    # The videos are opened before `resolve`, because the defaults follow one that is redrawn or extended.
    arguments, videos = open_videos(arguments)
    is_extended = bool(videos) and arguments.get("extend_by") is not None
    is_redrawn = bool(videos) and arguments.get("strength") is not None
    if is_extended and arguments.get("enable_sound") is None:
        arguments["enable_sound"] = _continues_audio(arguments, checkpoint)
    followed = FollowedInputs(videos, "video") if is_extended or is_redrawn else None

    request = resolve(VideoRequest, arguments, checkpoint, followed)
    if is_extended:
        return plan_extension(request, checkpoint, videos[0])
    frames = _frame_count(request, checkpoint)
    return VideoPlan(
        request=request,
        checkpoint=checkpoint,
        workload=Workload(request.width, request.height, frames, request.batch),
        total_frames=frames,
        videos=videos,
        kept_frames=_kept_frames(request, checkpoint, frames),
        images=_fitted_images(request, "image"),
        last_images=_fitted_images(request, "last_image"),
    )


def _fitted_images(request: VideoRequest, name: Literal["image", "last_image"]) -> list[Tensor]:
    return [fit(read_image(source, name), request.height, request.width) for source in getattr(request, name) or ()]


def _continues_audio(arguments: Mapping[str, Any], checkpoint: Checkpoint) -> bool:
    video, save_to = videos_in(arguments["video"])[0], arguments.get("save_to")
    if not carries_audio(video) or (is_path(save_to) and not holds_audio(save_to)):
        return False
    if not checkpoint.makes_audio:
        warnings.warn("The video keeps its audio, but this model makes none for the new frames.", stacklevel=2)
    return checkpoint.makes_audio


def _frame_count(request: VideoRequest, checkpoint: Checkpoint) -> int:
    """The frames to denoise. A redrawn video is cut back to its own length afterwards."""
    round_up = request.rules.rounds_frames_up
    if request.strength is not None and round_up:
        count = checkpoint.whole_frames(request.num_frames, round_up=True)
    else:
        count = frames_on_grid(checkpoint, request.num_frames, "`num_frames`", round_up=round_up)
    warn_if_untrained(request, checkpoint, request.height, request.width, count)
    return count


def _kept_frames(request: VideoRequest, checkpoint: Checkpoint, num_frames: int) -> list[int]:
    """The latent frames that come from the inputs, and are not denoised."""
    latent_frames, _, _ = checkpoint.latent_grid(num_frames, request.height, request.width)
    kept = request.kept_latent_frames
    if request.last_image is not None:
        kept.append(latent_frames - 1)
    if len(kept) < latent_frames and len(set(kept)) == len(kept) and max(kept, default=0) < latent_frames:
        return kept

    names = [name for name in ("image", "video", "last_image") if getattr(request, name) is not None]
    inputs = Message.join(" and ", [Message("`{}`", name) for name in names])
    if request.video is not None:
        inputs = Message("{} (`condition_frame_indexes_vision` {})", inputs, request.kept_latent_frames)
    raise ArgumentError(
        "`num_frames` {} is too few: nothing would be left to make after {}.", request.num_frames, inputs
    )


def generate_video(plan: VideoPlan, context: CallContext) -> Any:
    render = render_video if plan.request.extend_by is None else render_extended
    return video_output(plan.request, context, render(plan, context))


def render_video(plan: VideoPlan, context: CallContext) -> Rendered:
    request, num_frames = plan.request, plan.workload.frames
    with context.timed("prepare"):
        require_audio(request, context)
        shape = context.latent_shape(num_frames, request.height, request.width)
        noise = context.noise.draw(shape, request.latents)
        given = _encode_inputs(plan, context)
        segments = [vision_segment(context.checkpoint, request.model_fps, noise, given, plan.kept_frames)]
        audio, audio_latents = _input_audio(request, context, num_frames)
        if request.enable_sound:
            given_samples = 0 if audio is None else audio.shape[-1]
            segments.append(audio_segment(request, context, num_frames, audio_latents, given_samples))
        sources = []
        if request.skipped_steps:  # Denoising starts from the noised inputs.
            sources = [Source(latents.to(noise)) for latents in (given, audio_latents) if latents is not None]

        # diffusers rounds down, yet states the count that was asked for.
        metadata = request.prompt_metadata(max(num_frames, request.num_frames))
        positive, negative = prompt_branches(request, context.tokenizer, metadata, segments)
        guidance = [text_guidance(request, context.safety_checker, negative)]
    latents, *new_audio = context.denoise(request, positive, guidance, sources)

    if new_audio and audio is None:
        audio = decode_audio(context, *new_audio)
    if request.strength is not None:
        num_frames = min(num_frames, request.num_frames)
    denoised = Rendered(latents, num_frames, audio, sample_rate=sample_rate_of(context))
    return decode_frames(request, context, denoised)


def _encode_inputs(plan: VideoPlan, context: CallContext) -> Tensor | None:
    """The video's first latents, or all of them. No more frames than needed are encoded."""
    request, num_frames = plan.request, plan.workload.frames
    if not plan.kept_frames and request.strength is None:
        return None
    videos = plan.opening_frames()
    if request.last_image is not None:
        videos = with_endings(videos, plan.last_images, num_frames)
    elif request.strength is not None:  # If the count was rounded up, the last frame is held.
        videos = [(frames + frames[-1:] * plan.checkpoint.temporal_stride)[:num_frames] for frames in videos]
    encoded = [encode_video(context.vae, as_vae_input(frames)) for frames in videos]
    return torch.cat(request.per_sample(encoded))


def _input_audio(request: VideoRequest, context: CallContext, num_frames: int) -> tuple[Tensor | None, Tensor | None]:
    """The [batch, 2, samples] that go into the result as they are, and their latents if the model is to hear them."""
    rate = sample_rate_of(context)
    if request.audio is not None:
        tracks = [read_audio(source, rate, audio_length(request, context, num_frames)) for source in request.audio]
        latents = list(encode_audio(context, tracks))
        return torch.stack(request.per_sample(tracks)), torch.stack(request.per_sample(latents))
    if request.strength is not None and not request.enable_sound and any(map(carries_audio, request.video)):
        tracks = [source_audio(request, source, rate, num_frames) for source in request.video]
        return torch.stack(request.per_sample(tracks)), None
    return None, None
