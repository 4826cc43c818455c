"""Reads sound from files, arrays and outputs, as stereo at the rate that the caller needs."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from torch import Tensor

from omni_pipelines.spec.files import is_path
from omni_pipelines.spec.inputs import TimedFrames
from omni_pipelines.spec.pictures import is_for_pillow


def read_sound(source: Any, rate: int, length: int, name: str = "audio") -> Tensor:
    """Float32 [2, length], cut or padded with silence. No more of a file than that is decoded.

    `source` is a file with sound, a clip's output, `(samples, rate)`, or samples that are at `rate` already.
    """
    if is_path(source):
        return _from_file(Path(source).expanduser(), rate, length, name)
    if isinstance(source, TimedFrames):
        source = source.sound
    if isinstance(source, Mapping):
        if source.get("audio") is None or len(source["audio"]) != 1:
            raise ValueError(f"`{name}` should be an output of one clip that has sound.")
        source = (source["audio"][0], source["sample_rate"])
    values, own_rate = source if isinstance(source, tuple) else (source, rate)
    samples = _channels_first(values, name)[:, : length * own_rate // rate + own_rate]
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), "fltp", _layout(len(samples), name))
    frame.sample_rate = int(own_rate)
    return _stereo([frame], len(samples), rate, length, name)


def has_sound(source: Any) -> bool:
    """Whether a clip, as `clips_in` gives it, has a sound track."""
    if isinstance(source, TimedFrames):
        return source.sound is not None
    if not is_path(source) or is_for_pillow(Path(source).expanduser()):
        return False
    with _opened(Path(source).expanduser()) as file:
        return bool(file.streams.audio)


def _opened(path: Path) -> Any:
    return av.open(path.resolve(), options={"protocol_whitelist": "file"}, metadata_errors="replace")


def _from_file(path: Path, rate: int, length: int, name: str) -> Tensor:
    if not path.is_file():
        raise FileNotFoundError(f"`{name}`: there is no file {str(path)!r}.")
    try:
        with _opened(path) as file:
            if not file.streams.audio or file.streams.audio[0].codec_context is None:
                raise ValueError(f"`{name}`: {path} has no sound that FFmpeg can decode.")
            stream = file.streams.audio[0]
            return _stereo(file.decode(stream), stream.channels, rate, length, name)
    except av.FFmpegError as error:
        raise ValueError(f"`{name}`: {path} is damaged or in an unknown format ({error.strerror}).") from None


def _layout(channels: int, name: str) -> str:
    if channels not in (1, 2):
        raise ValueError(f"`{name}` has {channels} channels. Mix it down to mono or stereo first.")
    return "mono" if channels == 1 else "stereo"


def _stereo(frames: Iterable[av.AudioFrame], channels: int, rate: int, length: int, name: str) -> Tensor:
    """Mono is copied here, since FFmpeg would lower its level."""
    resampler = av.AudioResampler("fltp", _layout(channels, name), rate)
    parts, count = [], 0
    for frame in frames:
        new = [resampled.to_ndarray() for resampled in resampler.resample(frame)]
        parts += new
        count += sum(part.shape[1] for part in new)
        if count >= length:
            break
    parts += [resampled.to_ndarray() for resampled in resampler.resample(None)]
    if not parts:
        raise ValueError(f"`{name}` has no samples.")
    samples = torch.from_numpy(np.concatenate(parts, 1)[:, :length])
    if not samples.isfinite().all():
        raise ValueError(f"`{name}` has samples that are NaN or infinite.")
    return torch.nn.functional.pad(samples, (0, length - samples.shape[1])).expand(2, -1).contiguous()


def _channels_first(values: Any, name: str) -> np.ndarray:
    """Float32 [channels, samples], from either order. Whole numbers are scaled as in a WAV file."""
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values
    array = np.atleast_2d(values)
    if array.ndim == 3 and len(array) == 1:
        array = array[0]
    if array.ndim != 2 or not array.size or not (array.dtype.kind == "f" or array.dtype in (np.int16, np.int32)):
        raise ValueError(f"`{name}` should be a file, or samples [channels, samples] as floats, int16 or int32.")
    if array.dtype.kind == "i":
        array = array / -np.iinfo(array.dtype).min
    return (array.T if len(array) > array.shape[1] else array).astype(np.float32)
