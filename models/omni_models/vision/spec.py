"""How a checkpoint wants its images and videos, from its `config.json` and its processors' files."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from omni_models.loading.files import checking
from omni_models.vision.preprocessing import Areas, ImageProcessing, VideoProcessing, areas_of, read_processors

_COLOR_KEYS = ("image_mean", "image_std", "do_normalize", "do_rescale", "rescale_factor")
_TOKEN_KEYS = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
_MOST_ASPECT_RATIO = 200


@dataclass(frozen=True)
class Family:
    """What differs between the models, with the values that hold where a checkpoint's files are silent."""

    name: str  # of transformers' folder
    patch_size: int
    image_areas: Areas
    video_areas: Areas
    frames_per_patch: int = 2
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    deviation: tuple[float, ...] = (0.5, 0.5, 0.5)
    # Each group of frames is a span of its own after its time in words, and the video's areas count all frames.
    has_timestamps: bool = True
    samples_whole_groups: bool = False  # An odd count of frames is rounded down. Otherwise the last frame repeats.
    channels_last: bool = False  # within a patch
    token_ids: tuple[int, ...] = (151652, 151653, 151655, 151656)  # in the order of `_TOKEN_KEYS`


_QWEN2: dict[str, Any] = {
    "patch_size": 14,
    "image_areas": Areas(4 * 28**2, 1280 * 28**2),
    "video_areas": Areas(128 * 28**2, 768 * 28**2),
    "mean": (0.48145466, 0.4578275, 0.40821073),
    "deviation": (0.26862954, 0.26130258, 0.27577711),
    "has_timestamps": False,
    "samples_whole_groups": True,
}
_QWEN3: dict[str, Any] = {
    "patch_size": 16,
    "image_areas": Areas(2**16, 2**24),
    "video_areas": Areas(2**12, 24 * 2**20),
}
_QWEN3_5: dict[str, Any] = _QWEN3 | {"token_ids": (248053, 248054, 248056, 248057)}
EDGE = Family("cosmos3_edge", frames_per_patch=1, channels_last=True, **_QWEN3)
_FAMILIES = {
    "qwen2_vl": Family("qwen2_vl", **_QWEN2),
    "qwen2_5_vl": Family("qwen2_5_vl", **_QWEN2),
    "qwen3_vl": Family("qwen3_vl", **_QWEN3),
    "qwen3_vl_moe": Family("qwen3_vl", **_QWEN3),
    "qwen3_5": Family("qwen3_5", **_QWEN3_5),
    "qwen3_5_moe": Family("qwen3_5", **_QWEN3_5),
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
    image_token_id: NonNegativeInt
    video_token_id: NonNegativeInt
    vision_start_token_id: NonNegativeInt
    vision_end_token_id: NonNegativeInt
    patch_size: PositiveInt
    temporal_patch_size: PositiveInt
    spatial_merge_size: PositiveInt = 2
    tokens_per_second: PositiveFloat | None = None  # only in Qwen2.5-VL, whose time positions follow the clock
    images: ImageProcessing
    videos: VideoProcessing

    @classmethod
    def read(cls, folder: Path, config: Mapping[str, Any], family: Family) -> Self:
        usual: dict[str, Any] = {"patch_size": family.patch_size, "temporal_patch_size": family.frames_per_patch}
        usual |= zip(_TOKEN_KEYS, family.token_ids, strict=True)
        if family.name == "qwen2_5_vl":
            usual["tokens_per_second"] = 4
        with checking(f"The vision settings in {folder}"):
            images, videos = _processing(folder, family)
            return cls(**{**usual, **config, **config["vision_config"]}, family=family, images=images, videos=videos)

    @model_validator(mode="after")
    def _check_patches(self) -> Self:
        for processing in (self.images, self.videos):
            if processing.patch_size not in (None, self.patch_size):
                raise ValueError(f"the processor's `patch_size` is not the tower's, {self.patch_size}")
            if processing.merge_size not in (None, self.spatial_merge_size):
                raise ValueError(f"the processor's `merge_size` is not the tower's, {self.spatial_merge_size}")
        return self

    @property
    def token_side(self) -> int:
        """The pixels along one side of a token."""
        return self.patch_size * self.spatial_merge_size

    def video_areas(self, frames: int) -> Areas:
        """The checkpoint's areas for a video of so many frames, under transformers' `cap_pixels_per_frame`."""
        least, most = self.videos.areas
        if not self.videos.cap_pixels_per_frame:
            return self.videos.areas
        token_area, floor = self.token_side**2, int(least * 1.05)
        if self.family.has_timestamps:  # The cap is on the tokens of a frame.
            cap = (self.videos.max_video_tokens or 768) * token_area
            return Areas(least, max(min(cap, most // frames), floor) * frames)
        total = int((self.videos.max_video_tokens or 128_000) * token_area * 0.9)
        return Areas(least, max(min(most, total * self.temporal_patch_size // frames), floor))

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


def _processing(folder: Path, family: Family) -> tuple[ImageProcessing, VideoProcessing]:
    image_keys, own_video_keys = read_processors(folder)
    video_keys = own_video_keys or image_keys  # as in transformers
    colors: dict[str, Any] = {"image_mean": family.mean, "image_std": family.deviation}
    colors |= {key: image_keys[key] for key in _COLOR_KEYS if key in image_keys}
    images = ImageProcessing.model_validate(colors | image_keys | {"areas": areas_of(image_keys, family.image_areas)})
    videos = VideoProcessing.model_validate(colors | video_keys | {"areas": areas_of(video_keys, family.video_areas)})
    if family.samples_whole_groups:
        # These checkpoints leave it to qwen-vl-utils to sample the frames, and to keep them smaller than an image.
        most = videos.areas.most if own_video_keys else min(videos.areas.most, family.video_areas.most)
        areas = Areas(min(videos.areas.least, most), most)
        videos = videos.model_copy(update={"do_sample_frames": True, "areas": areas})
    return images, videos
