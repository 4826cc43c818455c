"""Video that follows control clips: edges, blur, depth, segmentation or a world-scenario map."""

import math
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from omni_models import Branch, Segment, TextCache
from omni_models.wan_vae import decode_clip, encode_clip
from omni_pipelines.cosmos3.base import Cosmos3Pipeline
from omni_pipelines.cosmos3.inputs.clip_requests import TransferRequest, control_sources
from omni_pipelines.cosmos3.inputs.prompts import Shot
from omni_pipelines.cosmos3.inputs.recipes import find_recipe
from omni_pipelines.cosmos3.inputs.requests import OutputType, Prompt
from omni_pipelines.cosmos3.inputs.tiers import tier_size, warn_if_untrained
from omni_pipelines.cosmos3.loop.call import Call
from omni_pipelines.cosmos3.loop.denoise import denoise
from omni_pipelines.cosmos3.loop.guidance import Guide
from omni_pipelines.cosmos3.loop.segments import frames_on_grid, vision_segment
from omni_pipelines.cosmos3.results.delivery import Delivery, clip_output
from omni_pipelines.cosmos3.results.outputs import Rendered
from omni_pipelines.media.controls import Strength, derive_control, opencv
from omni_pipelines.media.files import PathLike
from omni_pipelines.media.fit import as_vae_input
from omni_pipelines.media.read import Clip, read_video


class Cosmos3TransferPipeline(Cosmos3Pipeline):
    """Cosmos3 under controls: `pipe(prompt, controls={"depth": "depth.mp4"}).save("clip.mp4")`."""

    _schema = TransferRequest

    @torch.no_grad()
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
        blur_strength: Strength | None = None,
        num_frames: int | None = None,
        num_video_frames_per_chunk: int | None = None,
        num_conditional_frames: int = 1,
        num_first_chunk_conditional_frames: int = 0,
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
        """Make a clip for each prompt under the same controls. Other arguments are `Cosmos3VideoPipeline`'s.

        Args:
            controls: A clip for each of "edge", "blur", "depth", "seg" and "wsm" that is used. "edge" and "blur"
                are derived from `video` if their clip is None, or if only names are given.
            video: The source clip, for derived controls and for `num_first_chunk_conditional_frames`.
            control_weights: How much each control counts. Without weights the model attends to all of them at once.
            control_guidance: Steers away from what the prompt gives without controls. 1 turns it off.
            edge_threshold: For a derived edge control: "very_low", "low", "medium" (default), "high" or "very_high".
            blur_strength: The same five, for a derived blur control.
            num_frames: Stop after this many frames. If left out, as many as the controls have.
            num_video_frames_per_chunk: A longer clip is made in chunks of this length, 4k+1.
            num_conditional_frames: The frames that a chunk takes over from the end of the one before.
            num_first_chunk_conditional_frames: The frames of `video` that the clip starts with.

        Returns:
            A `VideoOutput`, or `(frames, None)` without `return_dict`.
        """
        arguments = dict(locals())
        clips, source = _open_inputs(controls, video)
        call = self._begin(TransferRequest, arguments, self._suited_to(clips, recipe, sized=bool(height or width)))
        return clip_output(call, _render(call, clips, source))

    def _suited_to(self, clips: Mapping[str, Clip], recipe_name: str, *, sized: bool) -> dict[str, Any]:
        """Defaults that follow the controls: their kind, frame rate and shape."""
        recipe = find_recipe(recipe_name)
        if not (recipe.follows_input and clips):
            return {}
        (name, first), *others = clips.items()
        suited = {} if others else dict(recipe.control_defaults[name])
        if first.fps:
            suited["fps"] = first.fps
        if not sized:
            suited["height"], suited["width"] = tier_size(480 if self._family == "edge" else 720, *first.size)
        return suited


def _open_inputs(controls: Any, video: Any) -> tuple[dict[str, Clip], Clip | None]:
    """A control to derive stands for the source clip here. What is missing is left for the request to report."""
    try:
        sources = control_sources(controls)
    except ValueError as error:
        raise ValueError(f"`controls` {error}.") from None
    source = None if video is None else read_video(video)
    clips = {
        name: source if clip is None else read_video(clip, f"controls[{name!r}]") for name, clip in sources.items()
    }
    return {name: clip for name, clip in clips.items() if clip is not None}, source


def _render(call: Call[TransferRequest], clips: dict[str, Clip], source: Clip | None) -> Rendered:
    request, vae = call.request, call.pipeline.vae
    with call.timed("prepare"):
        total, length, overlap = _plan(call, clips)
        request.require_room(request.height, request.width, length)
        warn_if_untrained(call, request.height, request.width, length)
        windows = [_windows(_control_frames(call, name, clip, total), length, overlap) for name, clip in clips.items()]
        openings = _first_frames(call, source, length)
        stated = (request.add_resolution_template, request.add_duration_template)
        shot = Shot(request.height, request.width, length, request.fps, *stated, controls=tuple(clips))
        wanted, unwanted = call.branches(shot, ())
        weights = [request.control_weights[name] for name in clips] if request.control_weights else []
        wanted, unwanted = (
            replace(b, control_weights=tuple(w / sum(weights) for w in weights)) for b in (wanted, unwanted)
        )
        uncontrolled = replace(wanted, cache=TextCache(), control_weights=())

    done = 0
    with Delivery(call) as delivery:
        for controls in zip(*windows, strict=True):
            with call.timed("prepare"):
                segments = _segments(call, controls, openings, length)
            latents = _denoise_chunk(call, segments, wanted, unwanted, uncontrolled)
            if request.output_type == "latent":
                return Rendered(latents[:, :, : math.ceil((total - 1) / vae.config.scale_factor_temporal) + 1], total)
            repeated = overlap if done else 0
            fresh = min(length - repeated, total - done)
            tails = [deque[Tensor](maxlen=overlap) for _ in latents]
            for sample, tail in enumerate(tails):
                frames = _keeping(tail, chain.from_iterable(decode_clip(vae, latents[sample])))
                delivery.add(sample, (frame[None] for frame in islice(frames, repeated, repeated + fresh)))
            openings, done = [torch.stack(list(tail), 1)[None] for tail in tails if tail], done + fresh
            if call.pipeline.interrupt:
                break
    return Rendered(delivery.frames, done)


def _plan(call: Call[TransferRequest], clips: dict[str, Clip]) -> tuple[int, int, int]:
    """Frames in all, frames in a chunk, and the frames that two chunks share."""
    request, stride = call.request, call.pipeline.vae.config.scale_factor_temporal
    lengths = {name: min(clip.length, request.num_frames or clip.length) for name, clip in clips.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(
            f"`controls` differ in length: {lengths}. Pass num_frames={min(lengths.values())} to cut them."
        )
    total = min(lengths.values())
    if total < (request.num_frames or 0):
        warnings.warn(f"`num_frames` is {request.num_frames}, but the controls end after {total}.", stacklevel=2)
    for name in ("num_conditional_frames", "num_first_chunk_conditional_frames"):
        if (count := getattr(request, name)) and (spare := (count - 1) % stride):
            warnings.warn(f"`{name}` should be {stride}k+1: only {count - spare} of {count} take effect.", stacklevel=2)
    length = math.ceil((total - 1) / stride) * stride + 1
    if request.num_video_frames_per_chunk and total > 1:
        length = frames_on_grid(call, request.num_video_frames_per_chunk, "`num_video_frames_per_chunk`", up=True)
    if total <= length:
        return total, length, 0
    if request.num_conditional_frames >= length:
        raise ValueError(f"`num_conditional_frames` should be less than the {length} frames of a chunk.")
    if request.output_type == "latent":
        raise ValueError(f"`output_type` 'latent' needs a single chunk, but {total} frames take several of {length}.")
    return total, length, request.num_conditional_frames


def _control_frames(call: Call[TransferRequest], name: str, clip: Clip, total: int) -> Iterator[Tensor]:
    request = call.request
    frames = (call.recipe.fit_video(frame, request.height, request.width) for frame in islice(clip.frames(), total))
    if request.controls[name] is not None:
        return frames
    opencv()  # say now if it is missing
    strength = (request.edge_threshold if name == "edge" else request.blur_strength) or "medium"
    return (derive_control(name, frame, strength) for frame in frames)


def _windows(frames: Iterator[Tensor], length: int, overlap: int) -> Iterator[list[Tensor]]:
    """Overlapping runs of `length` frames. A short one is filled by playing it backwards and forwards."""
    carried: list[Tensor] = []
    while fresh := list(islice(frames, length - len(carried))):
        window = carried + fresh
        while len(window) < length:
            window += window[:0:-1] or window
        yield window[:length]
        carried = window[length - overlap : length]


def _first_frames(call: Call[TransferRequest], source: Clip | None, length: int) -> list[Tensor]:
    request, count = call.request, call.request.num_first_chunk_conditional_frames
    if source is None or not count:
        return []
    if count > min(source.length, length - 1):
        raise ValueError(
            f"`num_first_chunk_conditional_frames` should be at most {min(source.length, length - 1)} here."
        )
    frames = islice(source.frames(), count)
    return [as_vae_input(call.recipe.fit_video(frame, request.height, request.width) for frame in frames)]


def _segments(
    call: Call[TransferRequest], controls: Iterable[list[Tensor]], openings: list[Tensor], length: int
) -> tuple[Segment, ...]:
    """The controls, all clean, then the target. `openings` has its first pixels: none, one for all, or one each."""
    request, vae = call.request, call.pipeline.vae
    noise = call.noise(call.pipeline._latent_shape(length, request.height, request.width), None)
    segments = [vision_segment(call, noise, encode_clip(vae, as_vae_input(frames))) for frames in controls]
    given = torch.cat([encode_clip(vae, pixels) for pixels in openings]) if openings else None
    return (*segments, vision_segment(call, noise, given))


def _denoise_chunk(
    call: Call[TransferRequest], segments: tuple[Segment, ...], wanted: Branch, unwanted: Branch, uncontrolled: Branch
) -> Tensor:
    """Control guidance first, then text guidance on its result. The branches' caches serve every chunk."""
    request = call.request
    guides = [
        Guide(
            replace(uncontrolled, segments=segments[-1:]), request.control_guidance_interval, request.control_guidance
        ),
        Guide(replace(unwanted, segments=segments), request.guidance_interval),
    ]
    return denoise(call, replace(wanted, segments=segments), guides)[-1]


def _keeping(tail: deque[Tensor], frames: Iterable[Tensor]) -> Iterator[Tensor]:
    for frame in frames:
        tail.append(frame)
        yield frame
