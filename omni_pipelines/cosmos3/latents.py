"""Between pixels, seeds and latents, for users who mix or interpolate latents.

Latents are float32 [batch, channels, frames, height, width], as `output_type="latent"` gives them.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any, Literal

import torch
from diffusers import AutoencoderKLWan
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from omni_models.vae.wan import decode_images, decode_video, encode_video
from omni_pipelines.cosmos3.conditioning.frames import frames_on_grid
from omni_pipelines.cosmos3.context import Room
from omni_pipelines.cosmos3.outputs import ImageOutput, VideoOutput
from omni_pipelines.cosmos3.plan import Workload
from omni_pipelines.cosmos3.safety import SafetyChecker, check_frames
from omni_pipelines.media.file_kinds import is_image
from omni_pipelines.media.fit import as_vae_input, fit
from omni_pipelines.media.pixels import to_output, to_video_output
from omni_pipelines.media.read import read_image, read_videos
from omni_pipelines.media.video_reader import FramesInMemory, VideoReader
from omni_pipelines.spec.arguments import Arguments, Count
from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.inputs import images_in
from omni_pipelines.spec.limits import limit, require_room, require_within
from omni_pipelines.spec.recipes import DEFAULT_RECIPE
from omni_pipelines.spec.resolve import default_arguments
from omni_pipelines.spec.values import Fps, Seeds, as_list

RoomFor = Callable[[Workload, str], AbstractContextManager[Room]]  # from a size and a phase


class _Size(Arguments):
    height: Count | None
    width: Count | None


class _NoiseArguments(_Size):
    seed: Seeds
    num_frames: Count | None


class _DecodeArguments(Arguments):
    output_type: Literal["pil", "np", "pt"]
    fps: Fps | None


def encode_media(
    vae: AutoencoderKLWan,
    room_for: RoomFor,
    checkpoint: Checkpoint,
    media: Any,
    height: int | None,
    width: int | None,
    as_batch: bool,
) -> Tensor:
    asked = _Size.check({"height": height, "width": width})
    videos = _videos_of(media, as_batch)
    sizes = {video.size for video in videos}
    lengths = {video.length(at_most=limit("frames") + 1) for video in videos}
    if len(lengths) > 1 or (len(sizes) > 1 and not (asked.height and asked.width)):
        raise ArgumentError("`media` should have one size and one length. `height` and `width` give it one size.")

    own_height, own_width = checkpoint.trimmed_size(*sizes.pop())
    height, width = asked.height or own_height, asked.width or own_width
    length = lengths.pop()
    checkpoint.require_size(height, width)
    require_within("frames", length, Message("`media`"))
    require_room(len(videos), length, height, width)
    count = frames_on_grid(checkpoint, length, "`media`", round_up=False)

    latents = []
    with room_for(Workload(width, height, encoded_frames=count), "prepare"):
        for video in videos:
            frames = [fit(frame, height, width) for frame in islice(video.frames(), count)]
            latents.append(encode_video(vae, as_vae_input(frames)))
    return torch.cat(latents)


def _videos_of(media: Any, as_batch: bool) -> list[VideoReader]:
    """An image is a video of one frame. A list of images is one video, unless `as_batch`."""
    items = as_list(media)
    if not items:
        raise ArgumentError("`media` is empty.")
    if is_image(items[0]) and (as_batch or len(items) == 1):
        return [FramesInMemory([read_image(image, "media")]) for image in images_in(media)]
    return read_videos(media, "media")


def latent_frame_count(checkpoint: Checkpoint, channels: int, latents: Any) -> int:
    """Checks a user's latents, and returns how many frames they decode to."""
    if not isinstance(latents, Tensor) or latents.ndim != 5 or latents.shape[1] != channels or not latents.numel():
        got = list(latents.shape) if isinstance(latents, Tensor) else type(latents).__name__
        raise ArgumentError("`latents` should be a tensor [batch, {}, frames, height, width] (got {}).", channels, got)
    batch, _, latent_frames, rows, columns = latents.shape
    frames = checkpoint.frames_in(latent_frames)
    require_room(batch, frames, rows * checkpoint.spatial_stride, columns * checkpoint.spatial_stride)
    return frames


def decode_latents(
    vae: AutoencoderKLWan,
    room_for: RoomFor,
    checkpoint: Checkpoint,
    checker: SafetyChecker | None,
    latents: Tensor,
    output_type: str,
    fps: float | None,
) -> ImageOutput | VideoOutput:
    asked = _DecodeArguments.check({"output_type": output_type, "fps": fps})
    frames = latent_frame_count(checkpoint, vae.config["z_dim"], latents)

    def checked(pixels: Tensor) -> Tensor:
        return check_frames(checker, pixels * 0.5 + 0.5)

    if frames == 1 and fps is not None:
        raise ArgumentError("`fps` goes with the latents of a video, and these have one frame.")
    height, width = (side * checkpoint.spatial_stride for side in latents.shape[-2:])
    with room_for(Workload(width, height, frames, len(latents)), "decode") as room:
        if frames == 1:
            images = [checked(image) for image in decode_images(vae, latents, tiled=room.tiled).split(1)]
            return ImageOutput(to_output(torch.cat(images), output_type))
        home = vae.device if output_type == "pt" else "cpu"
        decoded = (decode_video(vae, sample, tiled=room.tiled) for sample in latents)
        videos = [checked(torch.cat([chunk.to(home) for chunk in chunks])) for chunks in decoded]
    usual_fps = default_arguments("video", DEFAULT_RECIPE, checkpoint.for_any_mode())["fps"]
    return VideoOutput(to_video_output(videos, output_type), fps=asked.fps or usual_fps, output_type=output_type)


def seed_noise(
    mode: str,
    checkpoint: Checkpoint,
    channels: int,
    seed: Any,
    height: int | None,
    width: int | None,
    num_frames: int | None,
) -> Tensor:
    """What a call of this mode draws first. A size that is left out is the mode's default."""
    if mode not in ("image", "video"):
        raise NotImplementedError("`noise` is for Cosmos3ImagePipeline and Cosmos3VideoPipeline.")
    if mode == "image" and num_frames is not None:
        raise ArgumentError("`num_frames` goes with Cosmos3VideoPipeline.")
    asked = _NoiseArguments.check({"seed": seed, "height": height, "width": width, "num_frames": num_frames})
    seeds = as_list(asked.seed)
    if not seeds:
        raise ArgumentError("`seed` is empty.")
    size = default_arguments(mode, DEFAULT_RECIPE, checkpoint) | asked.model_dump(exclude_none=True)
    checkpoint.require_size(size["height"], size["width"])
    frames = frames_on_grid(checkpoint, size.get("num_frames", 1), "`num_frames`", round_up=True)
    require_room(len(seeds), frames, size["height"], size["width"])

    shape = (len(seeds), channels, *checkpoint.latent_grid(frames, size["height"], size["width"]))
    return randn_tensor(shape, [torch.Generator().manual_seed(seed) for seed in seeds], dtype=torch.float32)
