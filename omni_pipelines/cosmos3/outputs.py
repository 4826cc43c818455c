"""What pipelines return: the media, how to make it again, and what it cost."""

import base64
import html
import io
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
from diffusers.utils import BaseOutput
from torch import Tensor

from omni_pipelines.cosmos3.context import CallContext
from omni_pipelines.diffusion.stats import Stats
from omni_pipelines.diffusion.step_caches.config import to_json
from omni_pipelines.media.actions import write_actions
from omni_pipelines.media.files import Destination, numbered, saved
from omni_pipelines.media.metadata import metadata_json
from omni_pipelines.media.pixels import to_pil
from omni_pipelines.media.write_image import write_image
from omni_pipelines.media.write_video import Audio, video_writer
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.files import ACTIONS_SUFFIX
from omni_pipelines.spec.modes import input_paths
from omni_pipelines.spec.requests import Request

_PER_SAMPLE_FIELDS = ("images", "frames", "audio", "actions", "seeds", "settings", "captions", "scores")


def common_fields(request: Request, context: CallContext) -> dict[str, Any]:
    """The fields that every output carries."""
    return {
        "seeds": list(context.noise.seeds),
        "settings": request.saved_settings(context.noise.seeds),
        "stats": context.stats,
        "model": context.name,
        "cache": to_json(context.step_cache) if context.step_cache else None,
        "captions": request.prompt if getattr(request, "upsample", None) else None,
    }


class _Output(BaseOutput):
    def select(self, index: int) -> Self:
        """The output of one sample of the batch."""
        return self.take([index])

    def take(self, indexes: list[int]) -> Self:
        """The output of these samples, in this order. It holds no memory of the others."""
        fields = {name: _taken(self[name], indexes) for name in _PER_SAMPLE_FIELDS if name in self}
        return replace(self, **fields)

    def save(self, path: Destination, *, metadata: bool = True, format: str | None = None) -> list[Path]:
        """Write PNG, JPEG or WebP images, or MP4, GIF or WebP videos, with the settings inside. Several are numbered.

        `path` may be a binary file object, for one sample. Then `format`, such as "png", says what to write.
        """
        return saved(partial(self._save, metadata=metadata), len(self[0]), path, format)


@dataclass(repr=False)
class ImageOutput(_Output):
    """The images of a call. It displays itself in a notebook."""

    images: Any
    """A list of PIL images, or one array or tensor, as `output_type` asked."""
    seeds: list[int | None] | None = None
    """Each sample's seed, or None if its noise came from `generator` or `latents`."""
    settings: list[dict[str, Any]] | None = None
    """For each sample, the arguments that make it again."""
    stats: Stats | None = None
    """The work that the call did."""
    model: str | None = None
    """The checkpoint's name."""
    cache: dict[str, Any] | None = None
    """The step cache that was on, in the form of its settings file."""
    captions: list[str] | None = None
    """What `upsample` made of each sample's prompt."""
    scores: list[float] | None = None
    """Each sample's score from the call's `judge`."""

    def _save(self, path: Path, *, metadata: bool) -> list[Path]:
        if _is_latent(self.images):
            raise ValueError("Latents are not images. Call the pipeline with output_type='pil' to save its result.")
        paths = numbered(path, len(self.images))
        for index, (image, target) in enumerate(zip(to_pil(self.images), paths, strict=True)):
            record = saved_record("image", self, index) if metadata else None
            write_image(image, target, record)
        return paths

    def __repr__(self) -> str:
        return f"ImageOutput({len(self.images)} images, seeds={self.seeds})"

    def _repr_html_(self) -> str | None:
        if _is_latent(self.images):
            return None
        tags = []
        all_settings = self.settings or [{}] * len(self.images)
        for image, settings in zip(to_pil(self.images), all_settings, strict=True):
            buffer = io.BytesIO()
            image.save(buffer, "PNG")
            tags.append(f"<img {_attributes('image/png', buffer.getvalue(), settings)}>")
        return "".join(tags)


@dataclass(repr=False)
class VideoOutput(_Output):
    """The videos of a call. Its other fields are those of `ImageOutput`."""

    frames: Any
    """A video for each sample: a list of PIL images, a slice of one array or tensor, or a file's path."""
    audio: Tensor | None = None
    """[batch, channels, samples] in -1..1 at `sample_rate`, as long as the video, or None."""
    fps: float | None = None
    sample_rate: int | None = None
    seeds: list[int | None] | None = None
    settings: list[dict[str, Any]] | None = None
    stats: Stats | None = None
    model: str | None = None
    cache: dict[str, Any] | None = None
    captions: list[str] | None = None
    pipeline: str | None = None
    output_type: str | None = None
    scores: list[float] | None = field(default=None, kw_only=True)

    def _save(self, path: Path, *, metadata: bool) -> list[Path]:
        if self.output_type in ("latent", "file"):
            held = "latents" if self.output_type == "latent" else f"only the path {self.frames[0]}"
            raise ValueError(f"This output holds {held}. Call the pipeline with output_type='pil' to get frames.")
        paths = numbered(path, len(self.frames))
        for index, target in enumerate(paths):
            record = saved_record(self.pipeline, self, index) if metadata else None
            audio = audio_of(self.audio, index, self.sample_rate)
            with video_writer(target, self.fps or 24, audio, record) as add:
                for image in to_pil(self.frames[index]):
                    add(np.asarray(image)[None])
        return paths

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.frames)} videos, seeds={self.seeds})"

    def _repr_html_(self) -> str | None:
        if self.output_type in ("latent", "file", "actions"):
            return None
        with TemporaryDirectory() as folder:
            paths = VideoOutput._save(self, Path(folder, "video.mp4"), metadata=False)
            videos = [path.read_bytes() for path in paths]
        playing = "controls loop" if self.audio is not None else "controls loop autoplay muted"
        tags = []
        all_settings = self.settings or [{}] * len(videos)
        for video, settings in zip(videos, all_settings, strict=True):
            tags.append(f"<video {playing} {_attributes('video/mp4', video, settings)}></video>")
        return "".join(tags)


@dataclass(repr=False)
class ActionOutput(VideoOutput):
    """`actions` is [batch, chunk_size, the domain's width], or None for forward dynamics, which predicts none.
    With `output_type="actions"`, `frames` has None for each sample.

    `save` writes predicted actions beside each video, as `NAME.actions.json`, or alone if the format is JSON.
    A file object gets only the one that `format` names.
    """

    actions: Tensor | None = None

    def _save(self, path: Path, *, metadata: bool) -> list[Path]:
        if path.suffix.lower() == ".json":
            if self.actions is None:
                raise ValueError("Forward dynamics predicts no actions. Save its video as .mp4, .gif or .webp.")
            return write_actions(self.actions, numbered(path, len(self.actions)))
        if self.output_type == "actions":
            raise ValueError("This output holds only actions. Save them as .json.")
        paths = super()._save(path, metadata=metadata)
        return paths + write_actions(self.actions, [path.with_suffix(ACTIONS_SUFFIX) for path in paths])


def require_finite_audio(audio: Tensor) -> None:
    if not audio.isfinite().all():
        raise FloatingPointError("The audio is NaN or infinite. If the dtype is float16, try bfloat16 or float32.")


def audio_of(audio: Tensor | None, sample: int, rate: int | None) -> Audio | None:
    if audio is None:
        return None
    if rate is None:
        raise ArgumentError("`audio` needs its `sample_rate` to be saved.")
    require_finite_audio(audio[sample])
    return Audio(audio[sample].float().cpu().numpy(), rate)


def saved_record(pipeline: str | None, fields: Mapping[str, Any], sample: int) -> str | None:
    """What goes into a sample's file. `fields` is an output, or its `common_fields`."""
    if not fields.get("settings"):
        return None
    settings, stats = fields["settings"][sample], fields.get("stats") or Stats()
    digests = {name: stats.input_digests.get(path) for name, path in input_paths(settings).items()}
    return metadata_json(
        pipeline,
        fields.get("model"),
        settings,
        model_digest=stats.weights and stats.weights.digest,
        cache=fields.get("cache"),
        attention_backend=stats.approximate_attention,
        input_digests={name: digest for name, digest in digests.items() if digest},
        **stats.changes,
    )


def _taken(values: Any, indexes: list[int]) -> Any:
    return [values[index] for index in indexes] if isinstance(values, list | tuple) else values[indexes]


def _attributes(media_type: str, data: bytes, settings: dict[str, Any]) -> str:
    label = html.escape(f"{settings.get('prompt', '')[:200]} (seed {settings.get('seed')})")
    source = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
    return f'src="{source}" title="{label}" aria-label="{label}" style="display:inline;margin:2px"'


def _is_latent(images: Any) -> bool:
    return isinstance(images, Tensor) and images.ndim == 5
