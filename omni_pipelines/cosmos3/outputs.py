"""What pipelines return: the media, how to make it again, and what it cost."""

import base64
import html
import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from diffusers.utils import BaseOutput
from torch import Tensor

from omni_pipelines.media.files import PathLike, metadata_json, numbered
from omni_pipelines.media.pixels import to_pil
from omni_pipelines.media.write_image import write_image


@dataclass
class Stats:
    """The work of one call. A pass is one sample under one guidance branch at one step."""

    steps: int = 0
    passes_run: int = 0
    passes_skipped: int = 0
    text_tokens_computed: int = 0
    text_tokens_reused: int = 0  # read from the cache by passes that would otherwise have computed them
    seconds: dict[str, float] = field(default_factory=dict)


@dataclass(repr=False)
class ImageOutput(BaseOutput):
    """`images` is a list of PIL images, or one array or tensor, as `output_type` asked.

    `seeds` has None where the noise came from a `generator` or `latents`. Otherwise `pipe(**settings[i])` draws
    image i again.
    """

    images: Any
    seeds: list[int | None] | None = None
    settings: list[dict[str, Any]] | None = None
    stats: Stats | None = None
    model: str | None = None

    def save(self, path: PathLike, *, metadata: bool = True) -> list[Path]:
        """Write PNG, JPEG or WebP with the settings inside, numbering the names if there are several images."""
        if _is_latent(self.images):
            raise ValueError("Latents are not pictures. Call the pipeline with output_type='pil' to save its result.")
        paths = numbered(path, len(self.images))
        for index, (image, target) in enumerate(zip(to_pil(self.images), paths, strict=True)):
            record = metadata_json("image", self.model, self.settings[index]) if metadata and self.settings else None
            write_image(image, target, record)
        return paths

    def __repr__(self) -> str:
        return f"ImageOutput({len(self.images)} images, seeds={self.seeds})"

    def _repr_html_(self) -> str | None:
        if _is_latent(self.images):
            return None
        tags = []
        for image, settings in zip(to_pil(self.images), self.settings or [{}] * len(self.images), strict=True):
            image.save(buffer := io.BytesIO(), "PNG")
            source = f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
            label = html.escape(f"{settings.get('prompt', '')[:200]} (seed {settings.get('seed')})")
            tags.append(f'<img src="{source}" alt="{label}" title="{label}" style="display:inline;margin:2px">')
        return "".join(tags)


def _is_latent(images: Any) -> bool:
    return isinstance(images, Tensor) and images.ndim == 5
