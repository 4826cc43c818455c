"""Images: from text, or from an image that is edited or redrawn."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from threading import Event
from typing import Any

import torch
from torch import Tensor

from omni_models.cosmos3.inputs import Segment
from omni_pipelines.cosmos3.conditioning.edits import EditInput, edit_inputs, encode_edits, paste
from omni_pipelines.cosmos3.conditioning.prompts import prompt_branches, text_guidance
from omni_pipelines.cosmos3.context import CallContext
from omni_pipelines.cosmos3.outputs import ImageOutput, common_fields
from omni_pipelines.cosmos3.pipeline import ModePipeline
from omni_pipelines.cosmos3.plan import Mode, Plan, Workload
from omni_pipelines.cosmos3.safety import check_frames
from omni_pipelines.cosmos3.signatures import call_arguments, with_hints
from omni_pipelines.diffusion.segment_state import Source
from omni_pipelines.media.fit import fit
from omni_pipelines.media.followed import FollowedInputs
from omni_pipelines.media.pixels import to_output
from omni_pipelines.media.read import read_images
from omni_pipelines.media.video_reader import FramesInMemory
from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.judges import JudgeFunction
from omni_pipelines.spec.prompts import PromptMetadata
from omni_pipelines.spec.requests import ImageRequest, OutputType
from omni_pipelines.spec.resolve import resolve
from omni_pipelines.spec.tiers import warn_if_untrained
from omni_pipelines.spec.values import Prompt


class Cosmos3ImagePipeline(ModePipeline):
    """Cosmos3 for images: `pipe("a red cube on a white table").images[0]`. One pipeline serves many threads."""

    _encodes_list_as_batch = True

    @classmethod
    def _mode(cls) -> "Mode[ImagePlan]":
        return Mode(ImageRequest, plan_image, generate_image)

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
        guider: Any = None,
        num_images_per_prompt: int = 1,
        judge: JudgeFunction | None = None,
        best_of: int | None = None,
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
            image: An image to work on, or one for each prompt. Alone, it is edited as the prompt instructs. The
                size follows the image unless it is given.
            mask_image: With `image`, redraw only where this is transparent or, if it is all opaque, where it is white.
                The prompt describes the whole result.
            strength: With `image`, add noise to it and redraw it: the share of the steps that run, up to 1.
            resolution: In place of `height` and `width`, one of the trained tiers: 256, 480, 704, 720 or 768.
            aspect_ratio: "1:1", "4:3", "3:4", "16:9" or "9:16", at `resolution` or else the checkpoint's own tier.
            guidance_scale: 1 turns guidance off, which halves the work.
            guidance_interval: Guide only at timesteps between (low, high). They run from 1000 down to 0.
            flow_shift: Larger values spend more steps at high noise. "scheduler" keeps the scheduler's own levels.
            sigmas: Each step's noise level, from 1 down. As in diffusers they are shifted, unless `flow_shift` is 1.
            normalize_cfg: Keep the guided velocity no longer than the prompt's own, as cosmos-framework can.
            guider: In place of `guidance_scale`: one of diffusers' guiders, or a function of (cond, uncond, step)
                that returns the guided velocity. `pipe.guider` if left out, and False for none.
            judge: A `Judge`, or any function of (samples, prompts) that returns floats. The result has its `.scores`.
            best_of: Make this many samples of each prompt, and return those that `judge` scores highest.
            seed: One for each image, or a first seed to count up from. Random if left out; see `.seeds`.
            latents: The starting noise, [batch, channels, 1, latent height, latent width].
            upsample: Expand a short prompt first: True for the model's own reasoner, or a `TextPipeline`, its name
                or an `Upsampler`. The result has the `.captions`.
            upsample_seed: The seed of every caption. If left out, each sample's own.
            recipe: "nvidia" follows cosmos-framework; "diffusers" gives the numbers of diffusers' pipeline.
            lora: For this call alone: a weight for each loaded adapter that is to be active. `{}` turns all off.
            session: Every call reuses cached text K/V. A name also keeps it from eviction, and keeps the RoPE tables.
            cache_salt: Calls with different salts share no cached text K/V.
            step_cache: For this call alone: what `enable_cache` takes, a step plan, an output's `.cache`, or False
                for none.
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
        return self._call(self._mode(), call_arguments(locals()))


@dataclass(frozen=True, kw_only=True, repr=False)
class ImagePlan(Plan[ImageRequest]):
    edits: list[EditInput]  # none, one for all prompts, or one for each

    def opening_frames(self) -> list[list[Tensor]]:
        return [[fit(edit.image, self.request.height, self.request.width)] for edit in self.edits]


def plan_image(arguments: Mapping[str, Any], checkpoint: Checkpoint) -> ImagePlan:
    # The images are read before `resolve`, because the size follows them.
    images = read_images(arguments.get("image"))
    followed = FollowedInputs([FramesInMemory([image]) for image in images], "image") if images else None

    request = resolve(ImageRequest, arguments, checkpoint, followed)
    warn_if_untrained(request, checkpoint, request.height, request.width)
    edits = edit_inputs(request, images) if images else []
    vision_segments = 2 if request.follows_instruction else 1
    workload = Workload(request.width, request.height, samples=request.batch, vision_segments=vision_segments)
    return ImagePlan(request=request, checkpoint=checkpoint, workload=workload, edits=edits)


def generate_image(plan: ImagePlan, context: CallContext) -> Any:
    request = plan.request
    with context.timed("prepare"):
        segments, sources = _segments(plan, context)
        metadata = PromptMetadata(
            request.height,
            request.width,
            states_resolution=request.add_resolution_template,
            is_edit=request.follows_instruction,
        )
        positive, negative = prompt_branches(request, context.tokenizer, metadata, segments)
        guidance = [text_guidance(request, context.safety_checker, negative)]
    *_, latents = context.denoise(request, positive, guidance, sources)

    images = latents if request.output_type == "latent" else _decode(plan, context, latents)
    if not request.return_dict:
        return (images,)
    return ImageOutput(images, **common_fields(request, context))


def _segments(plan: ImagePlan, context: CallContext) -> tuple[list[Segment], list[Source]]:
    """The segments, and the source of one that is redrawn."""
    request = plan.request
    noise = context.noise.draw(context.latent_shape(1, request.height, request.width), request.latents)
    if not plan.edits:
        return [Segment(noise)], []
    source = encode_edits(request, context, plan.edits)
    if not request.follows_instruction:
        return [Segment(noise)], [source]
    # The model sees the clean image, and draws the next one in time.
    reference = Segment(source.latents, clean_frames=frozenset({0}))
    return [reference, Segment(noise, first_frame=1)], []


def _decode(plan: ImagePlan, context: CallContext, latents: Tensor) -> Any:
    request = plan.request
    with context.timed("decode"):
        pixels = context.engine.decode_images(context.vae, latents, tiled=context.room.tiled).mul_(0.5).add_(0.5)
        if request.mask_image is not None:
            edits = request.per_sample(plan.edits)
            pixels = torch.stack([paste(image, edit) for image, edit in zip(pixels, edits, strict=True)])
        pixels = torch.cat([check_frames(context.safety_checker, image) for image in pixels.split(1)])
        return to_output(pixels, request.output_type)
