"""Checks every example before any weight loads, and encodes each once."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from omni_pipelines import Cosmos3Pipeline
from omni_pipelines.apps.training.buckets import bucket_of
from omni_pipelines.apps.training.examples import Found, find_examples
from omni_pipelines.apps.training.indexes import Example
from omni_pipelines.apps.training.settings import TrainingSettings
from omni_pipelines.dialects.tables import fault_report
from omni_pipelines.media.file_kinds import is_still
from omni_pipelines.media.files import file_digest, file_version, json_digest, replacing
from omni_pipelines.media.fit import fit
from omni_pipelines.media.read import read_image, read_video
from omni_pipelines.media.video_reader import VideoReader
from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.modes import MODES
from omni_pipelines.spec.resolve import resolve


class Sample(NamedTuple):
    """An example as it is trained on."""

    path: Path
    caption: str
    height: int
    width: int
    frames: range | None  # of its file, or None for an image
    fps: float | None
    pixels_key: str  # covers all that its latents depend on but the model

    def request(self, checkpoint: Checkpoint) -> Any:
        """The call that should make it. Its prompt is then worded exactly as that call's is."""
        arguments = {"prompt": self.caption, "negative_prompt": "", "height": self.height, "width": self.width}
        if self.frames is None:
            return resolve(MODES["image"], arguments, checkpoint)
        return resolve(MODES["video"], arguments | {"num_frames": len(self.frames), "fps": self.fps}, checkpoint)


def read_data_set(
    data: Path, output: Path, checkpoint: Checkpoint, settings: TrainingSettings, say: Callable[[str], None] = print
) -> list[Sample]:
    """One `ValueError` lists the faults of all files. `say` is told what was found and what was left out."""
    found = find_examples(data, settings, output)
    samples, cut = checked_samples(found, data, checkpoint, settings)
    cuts = f" `max_frames` cuts {cut:,} to {settings.max_frames} frames." if cut else ""
    say(found.summary() + cuts)
    return samples


def checked_samples(
    found: Found, data: Path, checkpoint: Checkpoint, settings: TrainingSettings
) -> tuple[list[Sample], int]:
    """A sample for each example, and the number of videos that `max_frames` cuts."""
    samples: dict[Example, Sample] = {}
    was_cut: dict[Example, bool] = {}

    def faults() -> Iterator[object]:
        yield from {str(fault): fault for fault in found.faults}.values()  # A folder's fault comes with each file.
        for example in dict.fromkeys(found.examples):
            try:
                samples[example], was_cut[example] = _checked(example, checkpoint, settings)
            except (ValueError, OSError) as error:
                names_its_file = isinstance(error, OSError) or example.path in getattr(error, "parts", ())
                yield error if names_its_file else Message("{}: {}", example.path, error)

    if report := fault_report(faults()):
        raise ArgumentError("{}", report)
    if not samples:
        raise ValueError(f"{data} has no images or videos to train on. {found.summary()}")
    return [samples[example] for example in found.examples], sum(was_cut.values())


def _checked(example: Example, checkpoint: Checkpoint, settings: TrainingSettings) -> tuple[Sample, bool]:
    """It decodes all that will be used. Also returns whether `max_frames` leaves some of a video out."""
    frames, fps, was_cut = None, None, False
    if is_still(example.path):
        _, height, width = read_image(example.path, "data").shape
    else:
        video = read_video(example.path, "data")
        frames, was_cut = _frames_to_use(video, example.window, settings)
        frames = frames[: len(frames) - (len(frames) - 1) % checkpoint.temporal_stride]
        height, width = video.size
        fps = video.fps and video.fps / frames.step
    height, width = bucket_of(checkpoint, settings, height, width, is_video=frames is not None)
    key = _pixels_key(example.path, height, width, frames)
    sample = Sample(example.path, example.caption, height, width, frames, fps, key)
    sample.request(checkpoint)
    return sample, was_cut


def _frames_to_use(video: VideoReader, window: range | None, settings: TrainingSettings) -> tuple[range, bool]:
    """As in cosmos-framework, a window ends with its video. Also returns whether `max_frames` cuts it."""
    wanted = (window or range(settings.max_frames + 1))[: settings.max_frames + 1]
    length = video.length(at_most=wanted[-1] + 1)
    frames = range(wanted.start, min(length, wanted[-1] + 1), wanted.step)
    if not frames:
        raise ValueError(f"It has {length} frames, but its window starts at frame {wanted.start}.")
    is_too_long = len(frames) > settings.max_frames
    if is_too_long and "max_frames" not in settings.model_fields_set:
        raise ArgumentError(
            "It has more than {} frames, and its caption may describe the later ones. Split it, or give "
            "`max_frames` to say how many are used.",
            settings.max_frames,
        )
    return frames[: settings.max_frames], is_too_long


def _pixels_key(path: Path, height: int, width: int, frames: range | None) -> str:
    return json_digest([_content_of(path, file_version(path)), height, width, str(frames)])


@lru_cache(1024)
def _content_of(path: Path, version: object) -> str:
    """A long video with many windows is hashed once."""
    return file_digest(path)


class LatentsCache:
    """A file for each sample, which is written at its first use. So memory does not grow with the data set."""

    def __init__(self, pipeline: Cosmos3Pipeline, folder: Path) -> None:
        self.pipeline = pipeline
        self.folder = folder

    def latents_of(self, sample: Sample) -> Tensor:
        """Float32 [1, channels, frames, height, width] on the CPU."""
        path = self.folder / f"{sample.pixels_key}.safetensors"
        if not path.exists():
            latents = self._encode(sample)
            if _pixels_key(sample.path, sample.height, sample.width, sample.frames) != sample.pixels_key:
                raise ValueError(f"{sample.path} has changed since the run began.")
            with replacing(path) as partial:
                partial.write_bytes(save({"latents": latents}))  # `save_file` would not raise an OSError.
        return load_file(path)["latents"]

    def _encode(self, sample: Sample) -> Tensor:
        frames = [read_image(sample.path)] if sample.frames is None else read_video(sample.path).at(sample.frames)
        video = torch.stack([fit(frame, sample.height, sample.width) for frame in frames])
        return self.pipeline.encode(video[None]).cpu().contiguous()
