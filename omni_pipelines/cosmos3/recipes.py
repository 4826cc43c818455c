"""A recipe is data: how a prompt is worded, how noise levels are spaced, and the defaults of each mode."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

Defaults = Mapping[str, Mapping[str, Any]]  # mode: the pipeline's arguments


@dataclass(frozen=True)
class Recipe:
    rewrites_json: bool  # a JSON caption gets its metadata as fields, not as sentences after the closing brace
    strips_prompt: bool
    negates_metadata: bool  # the negative prompt says "is not of", not the prompt's own sentences
    native_grid: bool  # noise levels start at 0.999 whatever the checkpoint says
    interval_has_ends: bool
    defaults: Defaults
    family_defaults: Mapping[str, Defaults]

    def within(self, interval: tuple[float, float] | None, timestep: float) -> bool:
        return (
            interval is None
            or interval[0] < timestep < interval[1]
            or (self.interval_has_ends and timestep in interval)
        )


def _sampling(width: int, height: int, steps: int, guidance: float, shift: float | str) -> dict[str, Any]:
    return {
        "width": width,
        "height": height,
        "num_inference_steps": steps,
        "guidance_scale": guidance,
        "flow_shift": shift,
    }


RECIPES = {
    "nvidia": Recipe(
        rewrites_json=True,
        strips_prompt=True,
        negates_metadata=False,
        native_grid=True,
        interval_has_ends=False,
        defaults={"image": _sampling(960, 960, 50, 4.0, 3.0) | {"use_system_prompt": False}},
        family_defaults={
            "edge": {"image": {"width": 640, "height": 640}},
            "distilled": {"image": {"width": 1024, "height": 1024}},
        },
    ),
    "diffusers": Recipe(
        rewrites_json=False,
        strips_prompt=False,
        negates_metadata=True,
        native_grid=False,
        interval_has_ends=True,
        defaults={"image": _sampling(1280, 720, 35, 6.0, "scheduler")},
        family_defaults={},
    ),
}
DEFAULT_RECIPE = "nvidia"


class CheckpointDefaults(BaseModel):
    """A checkpoint's `omni_defaults.json`: its own arguments for each mode, which override the default recipe's."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    format_version: Literal[1] = 1
    torch_dtype: Literal["float32", "bfloat16", "float16"] | None = None
    image: dict[str, Any] = {}
    video: dict[str, Any] = {}


def find_recipe(name: object) -> Recipe:
    if not isinstance(name, str) or name not in RECIPES:
        raise ValueError(f"`recipe` should be {' or '.join(map(repr, RECIPES))} (got {name!r}).")
    return RECIPES[name]
