"""Pictures: from text, or from a picture that is edited or redrawn."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from threading import Event
from typing import Any

import torch
from torch import Tensor

from omni_models.cosmos3.inputs import Segment
from omni_models.vae.wan import decode_images
from omni_pipelines.cosmos3.base import Cosmos3Pipeline
from omni_pipelines.cosmos3.branches import prompt_branches, text_guide
from omni_pipelines.cosmos3.calling import call_arguments
from omni_pipelines.cosmos3.components import Components
from omni_pipelines.cosmos3.editing import Canvas, canvases_of, pasted, source_of
from omni_pipelines.cosmos3.hints import with_hints
from omni_pipelines.cosmos3.outputs import ImageOutput, common_fields
from omni_pipelines.cosmos3.safety import check_frames
from omni_pipelines.cosmos3.workload import Workload
from omni_pipelines.diffusion.run import Run
from omni_pipelines.diffusion.sampling import Sampling
from omni_pipelines.media.clip import FramesInMemory
from omni_pipelines.media.followed import FollowedInputs
from omni_pipelines.media.pixels import to_output
from omni_pipelines.media.read import read_image
from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.inputs import pictures_in
from omni_pipelines.spec.prompts import Shot
from omni_pipelines.spec.requests import ImageRequest, OutputType
from omni_pipelines.spec.resolve import resolve
from omni_pipelines.spec.tiers import warn_if_untrained
from omni_pipelines.spec.values import Prompt


class Cosmos3ImagePipeline(Cosmos3Pipeline):
    """Cosmos3 for pictures: `pipe("a red cube on a white table").images[0]`. One pipeline serves many threads."""

    _request_class = ImageRequest

    def _workload(self, arguments: Mapping[str, Any], checkpoint: Checkpoint) -> Workload:
        return image_workload(arguments, checkpoint)

    @with_hints
    def __call__(
        self,
        prompt: Prompt | Sequence[Prompt],
        negative_prompt: Prompt | Sequence[Prompt] | None = None,
        *,
        image: Any = None,
        mask_image: Any = None,
        strength: float | None = None,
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
        num_images_per_prompt: int = 1,
        seed: int | Sequence[int] | None = None,
        generator: torch.Generator | Sequence[torch.Generator] | None = None,
        latents: Tensor | None = None,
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
        output_type: OutputType = "pil",
        return_dict: bool = True,
        cancel: Event | None = None,
        callback_on_step_end: Callable[..., dict[str, Any] | None] | None = None,
        callback_on_step_end_tensor_inputs: Sequence[str] = ("latents",),
    ) -> Any:
        """Draw each prompt. An argument left at None takes the recipe's value for this checkpoint.

        Args:
            prompt: Text, a JSON caption as a string or dict, or a list of those.
            negative_prompt: What guidance steers away from: one for all prompts, or one for each.
            image: A picture to work on, or one for each prompt. Alone, it is edited as the prompt instructs. The
                size follows the picture unless it is given.
            mask_image: With `image`, redraw only where this is transparent or, if it is all opaque, where it is white.
                The prompt describes the whole result.
            strength: With `image`, redraw it from part of the way down: the share of the steps that run, up to 1.
            resolution: In place of `height` and `width`, one of the trained tiers: 256, 480, 704, 720 or 768.
            aspect_ratio: "1:1", "4:3", "3:4", "16:9" or "9:16", at `resolution` or else the checkpoint's own tier.
            guidance_scale: 1 turns guidance off, which halves the work.
            guidance_interval: Guide only at timesteps between (low, high). They run from 1000 down to 0.
            flow_shift: Larger values spend more steps at high noise. "scheduler" keeps the scheduler's own levels.
            sigmas: Each step's noise level, from 1 down. As in diffusers they are shifted, unless `flow_shift` is 1.
            normalize_cfg: Keep the guided velocity no longer than the prompt's own, as cosmos-framework can.
            seed: One for each image, or a first seed to count up from. Random if left out; see `.seeds`.
            latents: The starting noise, [batch, channels, 1, latent height, latent width].
            upsample: Expand a short prompt first: True for the model's own reasoner, or a `TextPipeline`, its name
                or an `Upsampler`. The result has the `.captions`.
            upsample_seed: The seed of every caption. If left out, each sample's own.
            recipe: "nvidia" follows cosmos-framework; "diffusers" gives the numbers of diffusers' pipeline.
            lora: For this call alone: a weight for each loaded adapter that is to be active. `{}` turns all off.
            session: Any call reuses cached text K/V. A name also keeps it from eviction, and keeps the RoPE tables.
            cache_salt: Calls with different salts share no cached text K/V.
            step_cache: For this call alone: what `enable_cache` takes, an output's `.cache`, or False for none.
            use_system_prompt: Put Cosmos3's system prompt first.
            add_resolution_template: State the size in the prompt, as in training. On unless the checkpoint says not.
            add_negative_template: False keeps such sentences off the negative prompt.
            output_type: "pil", "np" ([batch, height, width, 3]), "pt" ([batch, 3, height, width]) or "latent".
            cancel: Once another thread sets it, the call raises `InterruptedError` at its next step, decoded chunk
                or token of a caption. Nothing is returned or written.
            callback_on_step_end: Called as `(pipe, step, timestep, {"latents": ...})`. It may return new latents in
                a dict, or set `pipe._interrupt = True` to end this call early.
            callback_on_step_end_tensor_inputs: "latents", and "denoised" for the step's guess at the clean latents.

        Returns:
            An `ImageOutput`, or `(images,)` without `return_dict`.
        """
        arguments = call_arguments(locals())
        pictures = _read_pictures(arguments)
        return self._call(partial(render_image, pictures), ImageRequest, arguments, input_clip=_followed(pictures))


def _read_pictures(arguments: Mapping[str, Any]) -> list[Tensor]:
    """They are read before `resolve`, because the size follows them."""
    try:
        sources = [] if arguments.get("image") is None else pictures_in(arguments["image"])
    except ValueError:
        return []  # `resolve` reports it.
    return [read_image(source) for source in sources]


def _followed(pictures: list[Tensor]) -> FollowedInputs | None:
    return FollowedInputs([FramesInMemory([picture]) for picture in pictures], "image") if pictures else None


def render_image(pictures: list[Tensor], request: ImageRequest, components: Components, sampling: Sampling) -> Any:
    with sampling.timed("prepare"):
        warn_if_untrained(request, components.checkpoint, request.height, request.width)
        canvases = canvases_of(request, pictures) if pictures else []
        run = _run(request, components, sampling, canvases)

    latents = components.denoise(run)[-1]

    images: Any = latents
    if request.output_type != "latent":
        with sampling.timed("decode"):
            pixels = decode_images(components.vae, latents).mul_(0.5).add_(0.5)
            if request.mask_image is not None:
                pixels = torch.stack([pasted(*pair) for pair in zip(pixels, request.per_sample(canvases), strict=True)])
            pixels = torch.cat([check_frames(components.safety_checker, image) for image in pixels.split(1)])
            images = to_output(pixels, request.output_type)
    if not request.return_dict:
        return (images,)
    return ImageOutput(images, **common_fields(request, components.name, sampling))


def _run(request: ImageRequest, components: Components, sampling: Sampling, canvases: list[Canvas]) -> Run:
    noise = sampling.noise.draw(components.latent_shape(1, request.height, request.width), request.latents)
    sources = [source_of(request, components, canvases)] if canvases else []
    segments = [Segment(noise)]
    if request.follows_instruction:  # The model sees the clean picture, and draws the next one in time.
        segments = [Segment(sources.pop().latents, clean_frames=frozenset({0})), Segment(noise, first_frame=1)]
    shot = Shot(
        request.height,
        request.width,
        states_resolution=request.add_resolution_template,
        is_edit=request.follows_instruction,
    )
    positive, negative = prompt_branches(request, components.tokenizer, shot, segments)
    guides = [text_guide(request, components.safety_checker, negative)]
    return Run(request, sampling, components.transformer, positive, guides, sources)


def image_workload(arguments: Mapping[str, Any], checkpoint: Checkpoint) -> Workload:
    pictures = _read_pictures(arguments)
    request = resolve(ImageRequest, arguments, checkpoint, _followed(pictures))
    warn_if_untrained(request, checkpoint, request.height, request.width)
    if pictures:
        canvases_of(request, pictures)
    segments = 2 if request.follows_instruction else 1
    return Workload(request.width, request.height, samples=request.batch, vision_segments=segments, request=request)
