"""Reads audio from files, arrays and outputs, as stereo at the rate that the caller needs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from torch import Tensor

from omni_pipelines.media.audio_track import has_audio_track, read_audio_track, write_as_stereo
from omni_pipelines.media.file_kinds import is_for_pillow
from omni_pipelines.media.read import existing_file
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.files import is_path
from omni_pipelines.spec.inputs import TimedFrames


def read_audio(source: Any, rate: int, length: int, name: str = "audio") -> Tensor:
    """Float32 [2, length], cut or padded with silence. No more of a file than that is decoded.

    `source` is a file with audio, a video's output, `(samples, rate)`, or samples that are at `rate` already.
    """
    if is_path(source):
        samples = torch.from_numpy(read_audio_track(existing_file(source, name), rate, length, name))
    else:
        samples = torch.from_numpy(_from_samples(source, rate, length, name))
    if not samples.isfinite().all():
        raise ArgumentError("`{}` has samples that are NaN or infinite.", name)
    return samples


def carries_audio(source: Any) -> bool:
    """Whether a video, as `videos_in` gives it, has an audio track."""
    if isinstance(source, TimedFrames):
        return source.audio is not None
    if not is_path(source):
        return False
    path = Path(source).expanduser()
    return not is_for_pillow(path) and has_audio_track(path, "video")


def _from_samples(source: Any, rate: int, length: int, name: str) -> np.ndarray:
    if isinstance(source, TimedFrames):
        source = source.audio
    if isinstance(source, Mapping):
        if source.get("audio") is None or len(source["audio"]) != 1:
            raise ArgumentError("`{}` should be an output of one video that has audio.", name)
        source = (source["audio"][0], source["sample_rate"])
    values, own_rate = source if isinstance(source, tuple) else (source, rate)
    given = _channels_first(values, name)[:, : length * own_rate // rate + own_rate]
    if len(given) > 2:  # Unlike a file, an array does not say which speaker each channel is for.
        raise ArgumentError("`{}` has {} channels. Mix it down to mono or stereo first.", name, len(given))
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(given), "fltp", "mono" if len(given) == 1 else "stereo")
    frame.sample_rate = int(own_rate)
    samples = np.zeros((2, length), np.float32)
    write_as_stereo([frame], rate, samples)
    return samples


def _channels_first(values: Any, name: str) -> np.ndarray:
    """Float32 [channels, samples], from either order. Whole numbers are scaled as in a WAV file."""
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values
    array = np.atleast_2d(values)
    if array.ndim == 3 and len(array) == 1:
        array = array[0]
    if array.ndim != 2 or not array.size or not (array.dtype.kind == "f" or array.dtype in (np.int16, np.int32)):
        raise ArgumentError("`{}` should be a file, or samples [channels, samples] as floats, int16 or int32.", name)
    if array.dtype.kind == "i":
        array = array / -np.iinfo(array.dtype).min
    return (array.T if len(array) > array.shape[1] else array).astype(np.float32)
