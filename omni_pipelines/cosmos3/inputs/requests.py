"""A call's arguments, merged with the recipe's defaults and checked before any work."""

import json
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import torch
from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from omni_pipelines.arguments import Arguments, Count, Real, real, whole
from omni_pipelines.cosmos3.inputs.recipes import DEFAULT_RECIPE, find_recipe
from omni_pipelines.limits import require_shallow, require_within

Prompt = str | Mapping[str, Any]
OutputType = Literal["pil", "np", "pt", "latent"]


def _text(value: Any) -> str:
    if not isinstance(value, str | Mapping):
        raise ValueError("should be a string, a dict holding a JSON caption, or a list of those")
    require_shallow(value, "is too deep: it")
    try:
        (value if isinstance(value, str) else json.dumps(dict(value), ensure_ascii=False)).encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"holds half of a character (a lone surrogate) at position {error.start}") from None
    except TypeError as error:
        raise ValueError(f"should be valid JSON: {error}") from None
    text = value if isinstance(value, str) else json.dumps(dict(value))
    require_within("prompt_characters", len(text), "is too long: it")
    return text


def _texts(value: Any) -> list[str]:
    if not (texts := [_text(item) for item in (value if isinstance(value, list | tuple) else [value])]):
        raise ValueError("should hold at least one prompt")
    return texts


def _seeds(value: Any) -> int | list[int]:
    many = isinstance(value, list | tuple | range | np.ndarray)
    require_within("samples", len(value[: 2**62]) if many else 1, "is too long: it")
    seeds = [whole(seed) for seed in (value if many else [value])]
    if not all(0 <= seed < 2**63 for seed in seeds):
        raise ValueError("should be from 0 to 2**63 - 1; leave it out for a random one")
    return seeds if many else seeds[0]


def _generators(value: Any) -> torch.Generator | list[torch.Generator]:
    many = isinstance(value, list | tuple)
    if not all(isinstance(item, torch.Generator) for item in (value if many else [value])):
        raise ValueError("should be a torch.Generator or a list of them; a number goes in `seed`")
    return list(value) if many else value


def _interval(value: Any) -> tuple[float, float]:
    if not isinstance(value, list | tuple) or len(value) != 2 or not 0 <= real(value[0]) < real(value[1]) > 1:
        raise ValueError("should be (low, high) in timesteps, which run from 0 to 1000, such as (400, 1000)")
    return float(value[0]), float(value[1])


def _shift(value: Any) -> float | str:
    if value != "scheduler" and (isinstance(value, str) or real(value) <= 0):
        raise ValueError("should be above 0, or 'scheduler' to keep the scheduler's own noise levels")
    return value if value == "scheduler" else float(value)


Texts = Annotated[list[str], BeforeValidator(_texts)]
Interval = Annotated[tuple[float, float], BeforeValidator(_interval)]


class Request(Arguments):
    """What every pipeline takes."""

    kind: ClassVar[str]  # names its defaults in a recipe
    # Not settings of the picture: the per-sample ones, which are saved apart, and those that cannot be saved.
    unsaved: ClassVar[set[str]] = {
        *("prompt", "negative_prompt", "seed", "copies", "generator", "latents", "output_type", "return_dict"),
        *("session", "step_cache", "upsample", "callback_on_step_end", "callback_on_step_end_tensor_inputs"),
    }

    prompt: Texts
    negative_prompt: Texts = [""]
    copies: Count = 1
    num_inference_steps: Count
    guidance_scale: Real
    guidance_interval: Interval | None = None
    flow_shift: Annotated[Any, PlainValidator(_shift)]
    recipe: str
    session: str | None = None
    step_cache: Any = None
    use_system_prompt: bool
    seed: Annotated[Any, PlainValidator(_seeds)] = None
    generator: Annotated[Any, PlainValidator(_generators)] = None
    latents: torch.Tensor | None = None
    output_type: OutputType = "pil"
    return_dict: bool = True
    callback_on_step_end: Callable[..., Any] | None = None
    callback_on_step_end_tensor_inputs: list[Literal["latents", "denoised"]] = ["latents"]

    @classmethod
    def check_alone(cls, arguments: Mapping[str, Any]) -> None:
        """With the recipe's defaults, and no checkpoint."""
        given = {"recipe": DEFAULT_RECIPE} | {name: value for name, value in arguments.items() if value is not None}
        defaults = find_recipe(given["recipe"]).defaults[cls.kind]
        cls.check({**defaults, "negative_prompt": "", "use_system_prompt": False, **given})

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        require_within("steps", self.num_inference_steps, "`num_inference_steps`")
        require_within("samples", self.batch, "The batch")
        if len(self.negative_prompt) not in (1, len(self.prompt)):
            counts = f"{len(self.negative_prompt)} for {len(self.prompt)} prompts"
            raise ValueError(f"`negative_prompt` should be one for all prompts or one for each (got {counts})")
        if self.seed is not None and self.generator is not None:
            raise ValueError("Pass `seed` or `generator`, not both")
        for name, value in (("seed", self.seed), ("generator", self.generator)):
            if isinstance(value, list) and len(value) != self.batch:
                raise ValueError(f"`{name}` should have one entry for each of {self.batch} samples (got {len(value)})")
        return self

    def require_room(self, height: int, width: int, frames: int) -> None:
        require_within("pixels", height * width, "`width` by `height`")
        require_within("frames", frames, "The clip")
        require_within("call_pixels", self.batch * frames * height * width, "The batch")

    @property
    def batch(self) -> int:
        return len(self.prompt) * self.copies

    def per_sample(self, values: list[Any]) -> list[Any]:
        """Spread one value, or one per prompt, over the samples."""
        return [value for value in values for _ in range(self.batch // len(values))]

    def inputs_of(self, sample: int) -> dict[str, Any]:
        """The paths of a sample's input files, for its saved settings."""
        return {}


class Sized(Request):
    height: Count
    width: Count
    add_resolution_template: bool = True
    add_negative_template: bool = True

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        self.require_room(self.height, self.width, getattr(self, "num_frames", 1) if self.kind == "video" else 1)
        return self


class ImageRequest(Sized):
    kind = "image"
    copies: Count = Field(1, alias="num_images_per_prompt")
    upsample: Any = None
