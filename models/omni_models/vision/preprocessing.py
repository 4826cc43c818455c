"""What a checkpoint's image and video processors say, from whichever of their files transformers would read."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from PIL.Image import Resampling
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, field_validator

from omni_models.loading.files import CheckpointError, read_optional_json

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


class Areas(NamedTuple):
    """The fewest and the most pixels."""

    least: int
    most: int


class ImageProcessing(BaseModel):
    model_config = ConfigDict(frozen=True, extra="ignore")

    areas: Areas
    do_resize: Literal[True] = True
    resample: Resampling = Resampling.BICUBIC
    do_rescale: bool = True
    rescale_factor: PositiveFloat = 1 / 255
    do_normalize: bool = True
    image_mean: tuple[float, float, float]
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]
    patch_size: PositiveInt | None = None  # These two repeat the tower's config.
    merge_size: PositiveInt | None = None

    @field_validator("image_mean", "image_std", mode="before")
    @classmethod
    def _for_each_channel(cls, value: Any) -> Any:
        return (value,) * 3 if isinstance(value, int | float) else value


class VideoProcessing(ImageProcessing):
    do_sample_frames: bool = True
    fps: PositiveFloat = 2.0
    num_frames: PositiveInt | None = None
    min_frames: PositiveInt = 4
    max_frames: PositiveInt = 768
    cap_pixels_per_frame: bool = False
    max_video_tokens: PositiveInt | None = None


def read_processors(folder: Path) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The keys of the image processor, and those of the video processor if the checkpoint describes one.

    transformers 5 nests both in `processor_config.json`, which wins over the files of earlier versions.
    """
    nested, images, videos = (read_optional_json(folder / name) for name in PROCESSOR_FILES)
    images = nested.get("image_processor", images)
    videos = nested.get("video_processor", videos)
    if not isinstance(images, dict) or not isinstance(videos, dict):
        raise CheckpointError(f"Each processor in {folder / PROCESSOR_FILES[0]} must be a JSON object.")
    return _stated(images), _stated(videos) or None


def areas_of(processor: Mapping[str, Any], usual: Areas) -> tuple[Any, Any]:
    """Despite their names, `shortest_edge` and `longest_edge` are areas."""
    size = processor.get("size")
    size = size if isinstance(size, Mapping) else {}
    least = processor.get("min_pixels") or size.get("min_pixels") or size.get("shortest_edge") or usual.least
    most = processor.get("max_pixels") or size.get("max_pixels") or size.get("longest_edge") or usual.most
    return least, most


def _stated(processor: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in processor.items() if value is not None}
