"""The arguments that every mode takes, and those of images. Each is declared here once."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, InstanceOf, PlainValidator, model_validator

from omni_pipelines.spec.arguments import Arguments, Count, Real
from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.guiders import Guider
from omni_pipelines.spec.inputs import images_in, recorded
from omni_pipelines.spec.limits import require_room, require_within
from omni_pipelines.spec.recipes import RECIPES, Recipe
from omni_pipelines.spec.settings import Input, Setting
from omni_pipelines.spec.values import (
    FlowShift,
    Generators,
    Interval,
    Latents,
    Prompt,
    Scale,
    Seed,
    Seeds,
    Share,
    Sigmas,
    Texts,
    event,
    ratio_of,
    tier,
)

T = TypeVar("T")
OutputType = Literal["pil", "np", "pt", "latent"]
Upsample = Annotated[Any, Setting(bool | str, saved=False, has_flag=False, aliases="prompt_upsampling enhance_prompt")]
UpsampleSeed = Annotated[
    Seed | None,
    Setting(
        int,
        "The seed of the upsampled caption. The default is the sample's own.",
        saved=False,
        aliases="prompt_upsampler_seed",
    ),
]
Images = Annotated[Any, PlainValidator(images_in)]
InputImage = Annotated[
    Images,
    Input(
        Path,
        "The image to edit, or the first frame of a video.",
        aliases="init_image input_image image_path image_file first_frame start_image input_reference image_reference "
        "reference_image url images image_url",
    ),
]
RedrawStrength = Annotated[
    Share | None,
    Setting(
        float,
        "Redraw --image or --video, by running this share of the steps. 1 is plain generation.",
        aliases="denoise denoising_strength",
    ),
]
Resolution = Literal[256, 480, 704, 720, 768]


class Request(Arguments):
    """A call's arguments after `resolve`: complete, checked and frozen."""

    kind: ClassVar[str]  # the mode's name
    omitted: ClassVar[frozenset[str]] = frozenset()  # inherited fields that this mode does not take
    selected_by: ClassVar[tuple[str, ...]] = ()  # arguments that call for this mode, where none is named

    prompt: Annotated[Texts, Setting(Prompt, per_sample=True, has_flag=False)]
    """Text, a JSON caption as a string or dict, or a list of those. Chat control tokens in it stay text."""
    negative_prompt: Annotated[
        Texts,
        Setting(Prompt, per_sample=True, has_flag=False, aliases="negative neg neg_prompt n_prompt negative_text"),
    ] = [""]
    """What guidance steers away from: one for all prompts, or one for each."""
    seed: Annotated[
        Seeds,
        Setting(
            int,
            "The first sample's seed, from which the others count up. The default is a random one.",
            per_sample=True,
            aliases="random_seed noise_seed base_seed manual_seed",
        ),
    ] = None
    """A list gives one for each sample. Only the low 32 bits count. The result has the seeds as `.seeds`."""
    num_inference_steps: Annotated[
        Count,
        Setting(
            int,
            "The number of denoising steps. Fewer are faster and rougher.",
            short_name="steps",
            aliases="num_steps n_steps inference_steps sampling_steps sample_steps",
        ),
    ]
    guidance_scale: Annotated[
        Scale | None,  # None with a `guider`
        Setting(
            float,
            "The scale of classifier-free guidance. 1 turns it off, which halves the work.",
            short_name="guidance",
            aliases="cfg cfg_scale true_cfg_scale",
        ),
    ]
    """Below 1 it steers towards the negative prompt, so you get a warning."""
    guidance_interval: Annotated[
        Interval | None,
        Setting(tuple[float, float], "Guide only between these timesteps, which run from 1000 down to 0."),
    ] = None
    """The other steps skip the negative branch."""
    flow_shift: Annotated[
        FlowShift,
        Setting(float | Literal["scheduler"], "Larger values spend more steps at high noise.", aliases="shift"),
    ]
    """`"scheduler"` keeps the scheduler's own noise levels."""
    sigmas: Annotated[
        Sigmas | None, Setting(tuple[float, ...], "The noise level of each step, in place of --steps.")
    ] = None
    """As in diffusers, the shift then applies to them, so pass `flow_shift=1` for exactly these."""
    normalize_cfg: Annotated[
        bool | None, Setting(bool, "Scale the guided velocity down to the norm that it had before guidance.")
    ] = None
    recipe: Annotated[
        str,
        Setting(
            Literal["nvidia", "diffusers"],
            "The prompt format, schedule and defaults to follow: nvidia (the default) or diffusers.",
        ),
    ]
    use_system_prompt: Annotated[bool, Setting(bool, "Put Cosmos3's system prompt first.")]
    lora: Annotated[
        dict[str, Real] | None, Setting(None, aliases="attention_kwargs cross_attention_kwargs joint_attention_kwargs")
    ] = None
    """A weight for each loaded adapter that is to be active in this call. `{}` turns all of them off."""

    copies: Count = 1  # A mode gives it diffusers' name as an alias.
    judge: Any = None
    """A `Judge`, or any function of `(samples, prompts)` that returns floats. The result has its `.scores`."""
    best_of: Count | None = None
    """Render this many samples of each prompt, and return those that `judge` scores highest."""
    guider: InstanceOf[Guider] | None = None
    """One of diffusers' guiders, its record from `output.settings`, or a function of `(cond, uncond, step)`.

    The default is `pipe.guider`, and False turns that off. It does not go with `guidance_scale`, `normalize_cfg`, a
    step plan or a distilled checkpoint.
    """
    generator: Generators = None
    """A `torch.Generator`, or one for each sample, in place of `seed`."""
    latents: Latents = None
    """The starting noise, `[batch, channels, frames, height, width]`."""
    session: str | None = None
    """A name that makes this call's cached text the last to be evicted, and keeps its RoPE tables."""
    cache_salt: Annotated[str, Field(min_length=1)] | None = None
    """Calls with different salts share no cached text."""
    step_cache: Any = None
    """For this call alone: what `enable_cache` takes, a step plan, an output's `.cache`, or False for none."""
    output_type: OutputType = "pil"
    """`"pil"`, `"np"` (channels last), `"pt"` (channels first) or `"latent"`."""
    return_dict: bool = True
    """False returns a tuple in place of the output object."""
    cancel: Annotated[Any, PlainValidator(event)] = None
    """A `threading.Event`. Once it is set, the call raises `InterruptedError` and writes nothing.

    It is checked at each step, decoded chunk and caption token.
    """
    callback_on_step_end: Callable[..., Any] | None = None
    """A function of `(pipe, step, timestep, tensors)`, which may return `{"latents": ...}`.

    Inside it, the pipeline's `_interrupt`, `guidance_scale` and `num_timesteps` are those of its own call.
    """
    callback_on_step_end_tensor_inputs: list[Literal["latents", "denoised"]] = ["latents"]
    """The tensors that the callback gets: `"latents"`, and `"denoised"` for the estimate of the result."""
    # No argument. `resolve` sets it where the result keeps its input's (height, width) but the model works at another.
    output_size: tuple[int, int] | None = None

    @classmethod
    @cache
    def parameters(cls) -> frozenset[str]:
        """The names in the signature of this mode's pipeline."""
        names = frozenset(field.alias or name for name, field in cls.model_fields.items())
        return names - cls.omitted - {"output_size"}

    @classmethod
    @cache
    def settings(cls) -> Mapping[str, Setting]:
        fields = {name: field for name, field in cls.model_fields.items() if name not in cls.omitted}
        return {name: mark for name, field in fields.items() for mark in field.metadata if isinstance(mark, Setting)}

    @model_validator(mode="after")
    def _check_steps(self) -> Self:
        steps = self.num_inference_steps
        if self.sigmas is not None and len(self.sigmas) != steps:
            raise ArgumentError("`sigmas` has {} levels, but `num_inference_steps` is {}", len(self.sigmas), steps)
        if self.skipped_steps == steps:
            raise ArgumentError(
                "`strength` is so low that none of `num_inference_steps` {} runs. It takes at least 1/{}", steps, steps
            )
        return self

    @model_validator(mode="after")
    def _check_judging(self) -> Self:
        # The pipeline checks the judge itself, so a command can resolve a call before it loads one.
        if self.best_of is not None and self.judge is None:
            raise ArgumentError("`best_of` needs a `judge`")
        if self.best_of is not None and self.best_of < self.copies:
            name = type(self).model_fields["copies"].alias
            raise ArgumentError("`best_of` {} should be at least `{}` {}", self.best_of, name, self.copies)
        if self.judge is not None and self.output_type in ("latent", "actions"):
            raise ArgumentError("A `judge` needs pixels, so `output_type` cannot be {!r}", self.output_type)
        return self

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        for name, values in {**self._inputs(), "negative_prompt": self.negative_prompt}.items():
            if len(values) not in (1, len(self.prompt)):
                counts = f"{len(values)} for {len(self.prompt)} prompts"
                raise ArgumentError("`{}` should be one for all prompts or one for each (got {})", name, counts)
        require_within("steps", self.num_inference_steps, Message("`num_inference_steps`"))
        require_within("samples", self.batch, "The batch")
        if getattr(self, "upsample_seed", None) is not None and not getattr(self, "upsample", None):
            raise ArgumentError("`upsample_seed` needs `upsample`")
        if self.seed is not None and self.generator is not None:
            raise ArgumentError("Pass `seed` or `generator`, not both")
        for name, value in (("seed", self.seed), ("generator", self.generator)):
            if isinstance(value, list) and len(value) != self.batch:
                raise ArgumentError(
                    "`{}` should have one entry for each of {} samples (got {})", name, self.batch, len(value)
                )
        return self

    def require_room(self, height: int, width: int, frames: int) -> None:
        require_room(self.batch, frames, height, width)

    @property
    def keeps_size(self) -> bool:
        return self.output_size is not None

    def stop_if_cancelled(self) -> None:
        if self.cancel is not None and self.cancel.is_set():
            raise InterruptedError("The call was cancelled.")

    @property
    def rules(self) -> Recipe:
        """The recipe that `recipe` names."""
        return RECIPES[self.recipe]

    @property
    def skipped_steps(self) -> int:
        """The first steps, which a `strength` below 1 leaves out."""
        strength = getattr(self, "strength", None) or 1.0
        return self.num_inference_steps - int(self.num_inference_steps * strength + 1e-9)

    @property
    def batch(self) -> int:
        """The samples that are rendered."""
        return len(self.prompt) * (self.best_of or self.copies)

    def per_sample(self, values: Sequence[T]) -> list[T]:
        """Spreads one value, or one for each prompt, over the samples."""
        return [value for value in values for _ in range(self.batch // len(values))]

    def shared_settings(self) -> dict[str, Any]:
        """The saved settings that all samples have in common."""
        names = [name for name, setting in self.settings().items() if setting.saved and not setting.per_sample]
        settings = self.model_dump(include=set(names), exclude_none=True)
        if self.guider is not None and self.guider.record is not None:
            settings["guider"] = self.guider.record
        return settings

    def saved_settings(self, seeds: Sequence[int | None]) -> list[dict[str, Any]]:
        """For each sample, the arguments that make it again."""
        shared = self.shared_settings()
        samples = zip(self.per_sample(self.prompt), self.per_sample(self.negative_prompt), seeds, strict=True)
        return [
            {"prompt": prompt, "negative_prompt": negative, "seed": seed, **self.inputs_of(index), **shared}
            for index, (prompt, negative, seed) in enumerate(samples)
        ]

    def inputs_of(self, sample: int) -> dict[str, Any]:
        """The paths of a sample's input files, for its saved settings."""
        return {name: recorded(self.per_sample(sources)[sample]) for name, sources in self._inputs().items()}

    def _inputs(self) -> dict[str, list[Any]]:
        names = [name for name, setting in self.settings().items() if isinstance(setting, Input)]
        return {name: sources for name in names if (sources := getattr(self, name)) is not None}


class Shape(Arguments):
    """Another way to state a size. `resolve` turns it into `height` and `width`."""

    resolution: Annotated[
        Annotated[Resolution, BeforeValidator(tier)] | None,
        Setting(
            Resolution, "A resolution that the model was trained at, in place of --width and --height.", saved=False
        ),
    ] = None
    aspect_ratio: Annotated[
        Annotated[tuple[int, ...], PlainValidator(ratio_of)] | None,
        Setting(
            str,
            "One of 1:1, 4:3, 3:4, 16:9 and 9:16, in place of --width and --height.",
            saved=False,
            aliases="ar aspect",
        ),
    ] = None


class Sized(Request, Shape):
    """A request that states the size of its output."""

    height: Annotated[Count, Setting(int, "The height in pixels.", aliases="image_height video_height")]
    width: Annotated[Count, Setting(int, "The width in pixels.", aliases="image_width video_width")]
    add_resolution_template: Annotated[
        bool, Setting(bool, "State the size in the prompt, as in training.", aliases="use_resolution_template")
    ] = True
    add_negative_template: Annotated[bool, Setting(bool, "State the size and length in the negative prompt too.")] = (
        True
    )

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        self.require_room(self.height, self.width, 1)
        require_within("call_pixels", self.batch * self.output_pixels, "The batch")
        return self

    @property
    def output_pixels(self) -> int:
        """In one frame of the result."""
        return math.prod(self.output_size or (self.height, self.width))

    def shared_settings(self) -> dict[str, Any]:
        left_out = ("height", "width") if self.keeps_size else ()
        return {name: value for name, value in super().shared_settings().items() if name not in left_out}


class ImageRequest(Sized):
    kind = "image"

    copies: Count = Field(1, alias="num_images_per_prompt")
    """The number of images for each prompt."""
    upsample: Upsample = None
    """Expand the prompt into a JSON caption first, unless it is one already.

    True uses the checkpoint's own language model. A `TextPipeline`, the name of one or an `Upsampler` uses that, and a
    named model stays loaded. The result has the `.captions`.
    """
    upsample_seed: UpsampleSeed = None
    image: InputImage = None
    """Give one for all prompts, or one for each.

    An edit takes its size from the image: a long side of 512 for an instruction, the image's own size in multiples of
    16 with `strength` (at most the largest trained size), and exactly its size with a mask. Images that differ in size
    need `height` and `width`.
    """
    mask_image: Annotated[
        Images,
        Input(
            Path,
            "Redraw --image only where this mask is transparent or, if it is opaque, white.",
            short_name="mask",
            aliases="mask_path mask_file",
        ),
    ] = None
    """It has the size of `image`, and may go with `strength`."""
    strength: RedrawStrength = None
    """The number of steps is rounded down."""

    @model_validator(mode="after")
    def _check_editing(self) -> Self:
        for name in ("mask_image", "strength"):
            if getattr(self, name) is not None and self.image is None:
                raise ArgumentError("`{}` needs an `image` to work on", name)
        if self.follows_instruction and self.upsample:
            raise ArgumentError("`upsample` writes captions, but with `image` alone the prompt is an instruction")
        return self

    @property
    def follows_instruction(self) -> bool:
        return self.image is not None and self.strength is None and self.mask_image is None
