"""Video that follows control videos: edges, blur, depth, segmentation or a world-scenario map."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from threading import Event
from typing import Any

import torch
from torch import Tensor

from omni_models.cosmos3.inputs import Branch, TextCache
from omni_models.vae.wan import encode_video
from omni_pipelines.cosmos3.conditioning.frames import frames_on_grid, open_videos, vision_segment
from omni_pipelines.cosmos3.conditioning.prompts import prompt_branches, text_guidance
from omni_pipelines.cosmos3.context import CallContext
from omni_pipelines.cosmos3.decoding import FrameSink, Rendered, video_output
from omni_pipelines.cosmos3.pipeline import ModePipeline
from omni_pipelines.cosmos3.plan import Mode, Plan, Workload
from omni_pipelines.cosmos3.signatures import call_arguments, with_hints
from omni_pipelines.diffusion.guidance import GuidanceBranch
from omni_pipelines.media.controls import derive_control, opencv
from omni_pipelines.media.fit import as_vae_input, fit_video_frame
from omni_pipelines.media.read import read_video
from omni_pipelines.media.video_reader import VideoReader
from omni_pipelines.spec.arguments import parsed
from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.files import PathLike
from omni_pipelines.spec.judges import JudgeFunction
from omni_pipelines.spec.limits import limit, require_within
from omni_pipelines.spec.requests import OutputType
from omni_pipelines.spec.resolve import resolve
from omni_pipelines.spec.tiers import warn_if_untrained
from omni_pipelines.spec.values import Prompt
from omni_pipelines.spec.video_requests import BlurStrength, Strength, TransferRequest, control_sources


class Cosmos3TransferPipeline(ModePipeline):
    """Cosmos3 under controls: `pipe(prompt, controls={"depth": "depth.mp4"}).save("video.mp4")`."""

    @classmethod
    def _mode(cls) -> "Mode[TransferPlan]":
        return Mode(TransferRequest, plan_transfer, generate_transfer)

    @with_hints
    def __call__(
        self,
        prompt: Prompt | Sequence[Prompt],
        negative_prompt: Prompt | Sequence[Prompt] | None = None,
        *,
        controls: Mapping[str, Any] | Sequence[str] | str,
        video: Any = None,
        control_weights: Mapping[str, float] | None = None,
        control_guidance: float | None = None,
        control_guidance_interval: tuple[float, float] | None = None,
        edge_threshold: Strength | None = None,
        blur_strength: BlurStrength | None = None,
        emphasize_control_in_prompt: bool | None = None,
        num_frames: int | None = None,
        max_frames: int | None = None,
        num_video_frames_per_chunk: int | None = None,
        num_conditional_frames: int = 1,
        num_first_chunk_conditional_frames: int = 0,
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
        """Make a video for each prompt under the same controls. Other arguments are `Cosmos3VideoPipeline`'s.

        Args:
            controls: A video for each of "edge", "blur", "depth", "seg" and "wsm" that is used. "edge" and "blur"
                are derived from `video` if their video is None, or if only names are given.
            video: The source video, for derived controls and for `num_first_chunk_conditional_frames`.
            control_weights: How much each control counts. If left out they count equally, except that the recipe
                "diffusers" attends to all of them at once.
            control_guidance: Steers away from what the prompt gives without controls. 1 turns it off.
            edge_threshold: For a derived edge control: "very_low", "low", "medium" (default), "high" or "very_high".
            blur_strength: The same five or "none", for a derived blur control.
            emphasize_control_in_prompt: End the prompt with a sentence that names the controls.
            num_frames: Stop after this many frames, which the controls must have. If left out, as many as they have.
            max_frames: In place of `num_frames`: as many frames as the first control has, up to this many.
            num_video_frames_per_chunk: A longer video is made in chunks of this length, 4k+1.
            num_conditional_frames: The frames that a chunk takes over from the end of the one before: 0 or 4k+1.
            num_first_chunk_conditional_frames: The frames of `video` that the video starts with: 0 or 4k+1.

        Returns:
            A `VideoOutput`, or `(frames, None)` without `return_dict`.
        """
        return self._call(self._mode(), call_arguments(locals()))


@dataclass(frozen=True, kw_only=True, repr=False)
class TransferPlan(Plan[TransferRequest]):
    controls: dict[str, VideoReader]  # A control that is to be derived has the source video here.
    source: VideoReader | None
    overlap: int  # the frames that two chunks share


def plan_transfer(arguments: Mapping[str, Any], checkpoint: Checkpoint) -> TransferPlan:
    # The videos are opened before `resolve`, because some defaults follow the first control.
    arguments, videos = open_videos(arguments)
    source = videos[0] if videos else None
    controls = _open_controls(arguments.get("controls"), source)
    if arguments.get("fps") is None:
        _require_one_rate(controls)
    request = resolve(TransferRequest, arguments, checkpoint, next(iter(controls.values()), None))

    total = _total_frames(request, controls)
    length, overlap = _chunk_length(request, checkpoint, total)
    workload = Workload(
        request.width,
        request.height,
        length,
        request.batch,
        vision_segments=len(controls) + 1,
        has_uncontrolled_branch=request.control_guidance != 1,
    )
    return TransferPlan(
        request=request,
        checkpoint=checkpoint,
        workload=workload,
        total_frames=total,
        chunks=math.ceil((total - overlap) / (length - overlap)),
        controls=controls,
        source=source,
        overlap=overlap,
    )


def _open_controls(value: Any, source: VideoReader | None) -> dict[str, VideoReader]:
    """One that has no video is left out, for `resolve` to report."""
    controls = {}
    for name, given in parsed("controls", control_sources, value).items():
        if given is not None:
            controls[name] = read_video(given, f"controls[{name!r}]")
        elif source is not None:
            controls[name] = source
    return controls


def _require_one_rate(controls: Mapping[str, VideoReader]) -> None:
    rates = {name: video.fps for name, video in controls.items() if video.fps}
    if rates and not math.isclose(min(rates.values()), max(rates.values()), rel_tol=0.01):
        raise ArgumentError(
            "`controls` differ in frame rate: {}. To pair them frame by frame anyway, give `fps`.", rates
        )


def _total_frames(request: TransferRequest, controls: Mapping[str, VideoReader]) -> int:
    most = limit("clip_frames") + 1
    most = min(most, request.num_frames or request.max_frames or most)
    if request.max_frames:
        most = next(iter(controls.values())).length(at_most=most)
    lengths = {name: video.length(at_most=most) for name, video in controls.items()}
    require_within("clip_frames", max(lengths.values()), Message("A video in `controls`"))
    total = min(lengths.values())
    if total != max(lengths.values()):
        argument = "max_frames" if request.max_frames else "num_frames"
        raise ArgumentError("`controls` differ in length: {}. Pass {}={} to cut them.", lengths, argument, total)
    if total < (request.num_frames or 0):
        raise ArgumentError(
            "`num_frames` is {}, but the controls end after {}. Leave it out, or give `max_frames` in its place.",
            request.num_frames,
            total,
        )
    return total


def _chunk_length(request: TransferRequest, checkpoint: Checkpoint, total: int) -> tuple[int, int]:
    """The frames in a chunk, and in the overlap of two chunks."""
    _require_whole_latents(request, checkpoint)
    if request.num_video_frames_per_chunk and total > 1:
        asked = request.num_video_frames_per_chunk
        length = frames_on_grid(checkpoint, asked, "`num_video_frames_per_chunk`", round_up=True)
    else:
        length = checkpoint.whole_frames(total, round_up=True)
    has_several = total > length
    if has_several and request.num_conditional_frames >= length:
        raise ArgumentError("`num_conditional_frames` should be less than the {} frames of a chunk.", length)
    if has_several and request.output_type == "latent":
        raise ArgumentError(
            "`output_type` 'latent' needs a single chunk, but {} frames take several of {}.", total, length
        )
    request.require_room(request.height, request.width, length)
    warn_if_untrained(request, checkpoint, request.height, request.width, length)
    return length, request.num_conditional_frames if has_several else 0


def _require_whole_latents(request: TransferRequest, checkpoint: Checkpoint) -> None:
    """Only whole latent frames can be given to the model. diffusers drops the rest, and so does its recipe."""
    for name in ("num_conditional_frames", "num_first_chunk_conditional_frames"):
        count = getattr(request, name)
        usable = checkpoint.whole_frames(count, round_up=False)
        if count in (0, usable):
            continue
        stride = checkpoint.temporal_stride
        error = ArgumentError("`{}` should be {}k+1: only {} of {} take effect.", name, stride, usable, count)
        if request.rules.rounds_frames_up:
            raise error
        warnings.warn(str(error), stacklevel=2)


def generate_transfer(plan: TransferPlan, context: CallContext) -> Any:
    request = plan.request
    total, length, overlap = plan.total_frames, plan.workload.frames, plan.overlap
    with context.timed("prepare"):
        request.require_room_for_result(plan.output_pixels)
        control_frames = [_control_frames(request, name, video, total) for name, video in plan.controls.items()]
        control_chunks = [_overlapping_chunks(frames, length, overlap) for frames in control_frames]
        first_pixels = _first_pixels(request, plan.source, length)
        branches = _branches(request, context, length)

    done = 0
    with FrameSink(request, context) as sink:
        for controls in zip(*control_chunks, strict=True):
            latents = _denoise_chunk(request, context, branches, controls, first_pixels)
            if request.output_type == "latent":  # There is only one chunk.
                latent_frames = context.checkpoint.latent_frames_for(total)
                return video_output(request, context, Rendered(latents[:, :, :latent_frames], total))

            repeated = overlap if done else 0
            fresh = min(length - repeated, total - done)
            first_pixels = sink.add_chunk(latents, range(repeated, repeated + fresh), overlap)
            done += fresh
            if context.steering.interrupt and done < total:
                context.stats.changes["stopped_after"] = context.stats.steps
                break
    return video_output(request, context, Rendered(sink.frames, done))


def _control_frames(request: TransferRequest, name: str, video: VideoReader, total: int) -> Iterator[Tensor]:
    frames = _fitted_frames(request, video, total)
    if request.controls[name] is not None:
        return frames
    opencv()  # If it is missing, say so before any work.
    strength = request.edge_threshold if name == "edge" else request.blur_strength
    return (derive_control(name, frame, strength or "medium") for frame in frames)


def _overlapping_chunks(frames: Iterator[Tensor], length: int, overlap: int) -> Iterator[list[Tensor]]:
    """A last chunk that is too short is filled by playing it backwards and forwards."""
    carried: list[Tensor] = []
    while fresh := list(islice(frames, length - len(carried))):
        chunk = carried + fresh
        while len(chunk) < length:
            backwards = chunk[:0:-1]
            chunk += backwards or chunk
        yield chunk[:length]
        carried = chunk[length - overlap : length]


def _first_pixels(request: TransferRequest, source: VideoReader | None, length: int) -> list[Tensor]:
    """The frames of the source video that every sample starts with, if any."""
    count = request.num_first_chunk_conditional_frames
    if source is None or not count:
        return []
    most = source.length(at_most=length - 1)
    if count > most:
        raise ArgumentError("`num_first_chunk_conditional_frames` should be at most {} here.", most)
    return [as_vae_input(_fitted_frames(request, source, count))]


def _fitted_frames(request: TransferRequest, video: VideoReader, count: int) -> Iterator[Tensor]:
    frames = islice(video.frames(), count)
    return (fit_video_frame(frame, request.height, request.width, request.rules) for frame in frames)


def _branches(request: TransferRequest, context: CallContext, length: int) -> tuple[Branch, Branch, Branch]:
    """The prompts, the negative prompts, and the prompts without controls. Their text caches serve every chunk."""
    positive, negative = prompt_branches(request, context.tokenizer, request.prompt_metadata(length), segments=())
    uncontrolled = replace(positive, cache=TextCache())
    if shares := request.control_shares:
        positive, negative = replace(positive, control_weights=shares), replace(negative, control_weights=shares)
    return positive, negative, uncontrolled


def _denoise_chunk(
    request: TransferRequest,
    context: CallContext,
    branches: tuple[Branch, Branch, Branch],
    controls: Sequence[list[Tensor]],
    first_pixels: list[Tensor],
) -> Tensor:
    """`first_pixels` has no video, one for all samples, or one for each."""
    with context.timed("prepare"):
        noise = context.noise.draw(context.latent_shape(len(controls[0]), request.height, request.width))
        segment_from = partial(vision_segment, context.checkpoint, request.model_fps, noise)
        clean_controls = [segment_from(encode_video(context.vae, as_vae_input(frames))) for frames in controls]
        first_latents = [encode_video(context.vae, pixels) for pixels in first_pixels]
        target = segment_from(torch.cat(first_latents) if first_latents else None)

    positive, negative, uncontrolled = branches
    segments = (*clean_controls, target)
    target_alone = replace(uncontrolled, segments=(target,))
    guidance = [  # Control guidance applies first, and text guidance then applies to its result.
        GuidanceBranch(target_alone, request.control_guidance_interval, request.control_guidance),
        text_guidance(request, context.safety_checker, replace(negative, segments=segments)),
    ]
    return context.denoise(request, replace(positive, segments=segments), guidance)[-1]
