"""Checks every example before any weight loads, and encodes each once."""

import warnings
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from omni_models.vae.wan import encode_clip
from omni_pipelines.apps.training.buckets import bucket_of
from omni_pipelines.apps.training.examples import Example, Fault, find_examples
from omni_pipelines.apps.training.run_folder import digest
from omni_pipelines.apps.training.settings import TrainingSettings
from omni_pipelines.media.files import quick_digest, replacing
from omni_pipelines.media.fit import as_vae_input, fit
from omni_pipelines.media.read import read_image, read_video
from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.limits import limit, require_within
from omni_pipelines.spec.modes import MODES
from omni_pipelines.spec.pictures import is_still
from omni_pipelines.spec.resolve import resolve

_SHOWN_FAULTS = 20


class Sample(NamedTuple):
    """An example as it is trained on."""

    path: Path
    caption: str
    height: int
    width: int
    frames: range | None  # of its file, or None for a picture
    fps: float | None
    pixels_key: str  # covers all that its latents depend on but the model

    def request(self, checkpoint: Checkpoint) -> Any:
        """The call that should make it. Its prompt is then worded exactly as that call's is."""
        arguments = {"prompt": self.caption, "negative_prompt": "", "height": self.height, "width": self.width}
        if self.frames is None:
            return resolve(MODES["image"], arguments, checkpoint)
        return resolve(MODES["video"], arguments | {"num_frames": len(self.frames), "fps": self.fps}, checkpoint)


def read_data_set(data: Path, output: Path, checkpoint: Checkpoint, settings: TrainingSettings) -> list[Sample]:
    """One `ValueError` lists the faults of all files."""
    found = list(islice(find_examples(data, settings, output), limit("examples") + 1))
    require_within("examples", len(found), data)
    samples, faults, cut = [], [], 0
    for example in found:
        if isinstance(example, Fault):
            faults.append(example.message)
            continue
        try:
            sample, was_cut = _checked(example, checkpoint, settings)
        except (ValueError, OSError) as error:
            message = str(error).removeprefix("`data`: ")
            faults.append(message if str(example.path) in message else f"{example.path}: {message}")
        else:
            samples.append(sample)
            cut += was_cut
    if faults:
        more = [f"... and {len(faults) - _SHOWN_FAULTS} more."] if len(faults) > _SHOWN_FAULTS else []
        raise ValueError("\n".join(faults[:_SHOWN_FAULTS] + more))
    if not samples:
        raise ValueError(f"{data} has no pictures or clips.")
    if cut:
        warnings.warn(f"{cut} clips are longer than `max_frames` {settings.max_frames}, and are cut.", stacklevel=2)
    return samples


def _checked(example: Example, checkpoint: Checkpoint, settings: TrainingSettings) -> tuple[Sample, bool]:
    """It decodes all that will be used. Also returns whether `max_frames` leaves some of a clip out."""
    frames, fps, was_cut = None, None, False
    if is_still(example.path):
        _, height, width = read_image(example.path, "data").shape
    else:
        clip = read_video(example.path, "data")
        window = example.window or range(clip.length(at_most=settings.max_frames + 1))
        count = min(len(window), settings.max_frames)
        frames = window[: count - (count - 1) % checkpoint.temporal_stride]
        if (length := clip.length(at_most=frames[-1] + 1)) <= frames[-1]:
            raise ValueError(f"It has {length} frames, but its window goes on to frame {window[-1]}.")
        (height, width), was_cut = clip.size, len(window) > settings.max_frames
        fps = clip.fps and clip.fps / window.step
    height, width = bucket_of(checkpoint, settings, height, width, is_clip=frames is not None)
    key = digest([quick_digest(example.path), height, width, str(frames)])
    sample = Sample(example.path, example.caption, height, width, frames, fps, key)
    sample.request(checkpoint)
    return sample, was_cut


class LatentsCache:
    """A file for each sample, which is written at its first use. So memory does not grow with the data set."""

    def __init__(self, vae: Any, folder: Path) -> None:
        self.vae, self.folder = vae, folder

    def latents_of(self, sample: Sample) -> Tensor:
        """Float32 [1, channels, frames, height, width] on the CPU."""
        path = self.folder / f"{sample.pixels_key}.safetensors"
        if not path.exists():
            with replacing(path) as partial:
                save_file({"latents": self._encode(sample)}, partial)
        return load_file(path)["latents"]

    @torch.no_grad()
    def _encode(self, sample: Sample) -> Tensor:
        frames = [read_image(sample.path)] if sample.frames is None else read_video(sample.path).at(sample.frames)
        pixels = as_vae_input(fit(frame, sample.height, sample.width) for frame in frames)
        return encode_clip(self.vae, pixels).cpu().contiguous()
