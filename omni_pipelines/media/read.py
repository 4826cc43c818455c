"""Reads images and videos as RGB frames, from files, PIL images, arrays and tensors.

A frame is [3, height, width] in sRGB, from 0 to 255. It is uint8, or float32 if the source had more precision.
Transparent pixels are blended onto white. A file's content decides how it is read, never its suffix.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from omni_pipelines.media.arrays import frames_of_array, on_white
from omni_pipelines.media.file_kinds import group_frame_files, is_for_pillow, is_image
from omni_pipelines.media.read_ffmpeg import VideoFile
from omni_pipelines.media.read_pillow import Animation, read_image_file, read_opened_image
from omni_pipelines.media.video_reader import FramesInMemory, VideoReader
from omni_pipelines.spec.arguments import parsed
from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.files import PathLike, is_path
from omni_pipelines.spec.inputs import TimedFrames, images_in, videos_in


def read_image(source: Any, name: str = "image") -> Tensor:
    """A path, a PIL image, an array, a tensor or a pipeline's output. `name` is the argument, for errors."""
    return on_white(read_image_with_alpha(source, name))


def read_images(value: Any, name: str = "image") -> list[Tensor]:
    """Each image of an argument that may hold one or several, or be left out."""
    return [] if value is None else [read_image(source, name) for source in parsed(name, images_in, value)]


def read_image_with_alpha(source: Any, name: str) -> Tensor:
    """Like `read_image`, but a source that has alpha keeps it, as a fourth channel."""
    if is_path(source):
        return _read_image_file(existing_file(source, name), name)
    if isinstance(source, Image.Image):
        return read_opened_image(source, name)
    if isinstance(source, dict):
        frames = [read_image_with_alpha(image, name) for image in parsed(name, images_in, source)]
    else:
        frames = list(frames_of_array(source, name, one_frame=getattr(source, "ndim", 0) != 4))
    if len(frames) != 1:
        raise ArgumentError("`{}` should be one image (got {}). For a batch, pass a list.", name, len(frames))
    return frames[0]


def read_video(source: Any, name: str = "video") -> VideoReader:
    """A path, a list of images, an array or tensor of frames, or a pipeline's output."""
    videos = parsed(name, videos_in, group_frame_files(source))
    if len(videos) != 1:
        raise ArgumentError("`{}` should be one video (got {}).", name, len(videos))
    (video,) = videos
    if is_path(video):
        path = existing_file(video, name)
        return Animation(path, name) if is_for_pillow(path) else VideoFile(path, name)
    if isinstance(video, TimedFrames):
        return FramesInMemory(_frames_in_memory(video.frames, name), video.fps)
    return FramesInMemory(_frames_in_memory(video, name))


def read_videos(value: Any, name: str = "video") -> list[VideoReader]:
    """Each video of an argument that may hold one or several."""
    return [read_video(video, name) for video in parsed(name, videos_in, group_frame_files(value))]


def existing_file(source: PathLike, name: str) -> Path:
    path = Path(source).expanduser()
    if not path.is_file():
        hint = " Download a URL first, with diffusers' load_image or load_video." if "://" in str(source) else ""
        raise FileNotFoundError(Message("`{}`: there is no file {!r}.{}", name, str(source), hint))
    return path


def _read_image_file(path: Path, name: str) -> Tensor:
    if is_for_pillow(path):
        return read_image_file(path, name)
    video = VideoFile(path, name)
    if video.length(at_most=2) > 1:
        raise ArgumentError("`{}`: {} is a video, not an image. A video goes in `video`.", name, path)
    return video.first_with_alpha()


def _frames_in_memory(source: Any, name: str) -> Any:
    if _is_single_image(source):
        raise ArgumentError("`{}` should be a path, a list of frames or an array of them (got one image).", name)
    if not isinstance(source, list | tuple):
        return frames_of_array(source, name, one_frame=False)
    if not source:
        raise ArgumentError("`{}` should have at least one frame.", name)
    if all(isinstance(frame, np.ndarray | Tensor) and frame.shape == source[0].shape for frame in source):
        # Convert the frames together, because the value range cannot be told from one dark frame.
        stacked = torch.stack(list(source)) if isinstance(source[0], Tensor) else np.stack(source)
        return frames_of_array(stacked, name, one_frame=False)
    return [read_image(frame, name) for frame in source]


def _is_single_image(source: Any) -> bool:
    if isinstance(source, Image.Image):
        return True
    if not is_image(source):
        return False
    is_grey = source.ndim == 2
    is_rgb = 3 in source.shape[::2]  # channels first or last
    return is_grey or is_rgb
