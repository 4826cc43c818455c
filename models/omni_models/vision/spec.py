"""How a checkpoint wants its pictures and clips, from its `config.json` and its preprocessors' files."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from omni_models.loading.files import CheckpointError, causes_of, read_json

CONFIG_FILES = ("config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_MOST_ASPECT_RATIO = 200


class Areas(NamedTuple):
    """The fewest and the most pixels."""

    least: int
    most: int


@dataclass(frozen=True)
class Family:
    """What differs between the models, with the values that hold where a checkpoint's files are silent."""

    name: str  # of transformers' folder
    patch_size: int
    picture_areas: Areas
    clip_areas: Areas
    frames_per_patch: int = 2
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    deviation: tuple[float, ...] = (0.5, 0.5, 0.5)
    # Each group of frames is a span of its own after its time in words, and the clip's areas count all frames.
    has_timestamps: bool = True
    channels_last: bool = False  # within a patch


_QWEN2: dict[str, Any] = {
    "patch_size": 14,
    "picture_areas": Areas(4 * 28**2, 1280 * 28**2),
    "clip_areas": Areas(128 * 28**2, 768 * 28**2),
    "mean": (0.48145466, 0.4578275, 0.40821073),
    "deviation": (0.26862954, 0.26130258, 0.27577711),
    "has_timestamps": False,
}
_QWEN3: dict[str, Any] = {
    "patch_size": 16,
    "picture_areas": Areas(2**16, 2**24),
    "clip_areas": Areas(2**12, 24 * 2**20),
}
EDGE = Family("cosmos3_edge", frames_per_patch=1, channels_last=True, **_QWEN3)
_FAMILIES = {
    "qwen2_vl": Family("qwen2_vl", **_QWEN2),
    "qwen2_5_vl": Family("qwen2_5_vl", **_QWEN2),
    "qwen3_vl": Family("qwen3_vl", **_QWEN3),
    "qwen3_vl_moe": Family("qwen3_vl", **_QWEN3),
    "cosmos3_omni": Family("qwen3_vl", **_QWEN3),
    "cosmos3_edge": EDGE,
}


def family_of(config: Mapping[str, Any]) -> Family | None:
    """The tower's own type comes first, since the root of Edge's policy checkpoint calls itself `cosmos3_omni`."""
    if not isinstance(config.get("vision_config"), Mapping):
        return None
    tower_type = str(config["vision_config"].get("model_type")).removesuffix("_vision")
    return _FAMILIES.get(tower_type) or _FAMILIES.get(str(config.get("model_type")))


class VisionSpec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="ignore")

    family: Family
    image_token_id: NonNegativeInt = 151655
    video_token_id: NonNegativeInt = 151656
    vision_start_token_id: NonNegativeInt = 151652
    vision_end_token_id: NonNegativeInt = 151653
    patch_size: PositiveInt
    temporal_patch_size: PositiveInt
    spatial_merge_size: PositiveInt = 2
    tokens_per_second: PositiveFloat | None = None  # only in Qwen2.5-VL, whose time positions follow the clock
    image_mean: tuple[float, float, float]
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]
    picture_areas: Areas
    clip_areas: Areas

    @classmethod
    def read(cls, folder: Path, config: Mapping[str, Any], family: Family) -> Self:
        pictures, clips = (read_json(folder / name) if (folder / name).exists() else {} for name in CONFIG_FILES[1:])
        usual: dict[str, Any] = {"patch_size": family.patch_size, "temporal_patch_size": family.frames_per_patch}
        usual |= {"image_mean": family.mean, "image_std": family.deviation}
        if family.name == "qwen2_5_vl":
            usual["tokens_per_second"] = 4
        colours = {name: pictures[name] for name in ("image_mean", "image_std") if name in pictures}
        areas = {
            "picture_areas": _areas(pictures, family.picture_areas),
            "clip_areas": _areas(clips, family.clip_areas),
        }
        try:
            return cls(**{**usual, **config, **config["vision_config"], **colours, **areas, "family": family})
        except ValidationError as error:
            raise CheckpointError(f"The vision settings in {folder} cannot be used: {causes_of(error)}") from None

    @property
    def token_side(self) -> int:
        """The pixels along one side of a token."""
        return self.patch_size * self.spatial_merge_size

    def fitted_size(self, height: int, width: int, areas: Areas, frames: int = 1) -> tuple[int, int]:
        """Whole tokens on each side, at about the same shape, with the area of all `frames` within `areas`."""
        if max(height, width) > _MOST_ASPECT_RATIO * min(height, width):
            raise ValueError(f"{width}×{height} is too thin: one side may be {_MOST_ASPECT_RATIO} times the other.")
        side = self.token_side
        rows, columns = round(height / side), round(width / side)
        area = frames * rows * columns * side**2
        if area > areas.most:
            shrinking = math.sqrt(frames * height * width / areas.most)
            rows, columns = math.floor(height / shrinking / side), math.floor(width / shrinking / side)
        elif area < areas.least:
            growth = math.sqrt(areas.least / (frames * height * width))
            rows, columns = math.ceil(height * growth / side), math.ceil(width * growth / side)
        return max(rows, 1) * side, max(columns, 1) * side


def _areas(preprocessor: Mapping[str, Any], usual: Areas) -> tuple[Any, Any]:
    """Despite their names, `shortest_edge` and `longest_edge` are areas."""
    size = preprocessor.get("size")
    size = size if isinstance(size, Mapping) else {}
    least = preprocessor.get("min_pixels") or size.get("min_pixels") or size.get("shortest_edge") or usual.least
    most = preprocessor.get("max_pixels") or size.get("max_pixels") or size.get("longest_edge") or usual.most
    return least, most
