"""Loads, sizes and encodes the frames that an action call observes."""

from itertools import islice
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from omni_models.vae.wan import encode_video
from omni_pipelines.cosmos3.context import CallContext
from omni_pipelines.media.fit import as_vae_input, fit, interpolated, stretch_as_diffusers_video
from omni_pipelines.media.read import read_image
from omni_pipelines.media.video_reader import VideoReader
from omni_pipelines.spec.action_request import ActionRequest
from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.tiers import shrunk_to_fit, tier_size
from omni_pipelines.spec.values import broadcast

_THREE_CAMERA_SIZE = (540, 640)


class ObservationSizes(NamedTuple):
    """Each is (height, width)."""

    trimmed: tuple[int, int]  # the input, without the few pixels past a multiple of the VAE's stride
    content: tuple[int, int]  # the same, scaled down to fit on the canvas
    canvas: tuple[int, int]  # the size of the resolution tier


def camera_images(request: ActionRequest) -> list[Tensor]:
    """With three cameras, the wrist's view lies above the two others, which have half its size."""
    wrists = [read_image(source) for source in request.image or ()]
    if request.left_image is None:
        return wrists
    lefts = [read_image(source, "left_image") for source in request.left_image]
    rights = [read_image(source, "right_image") for source in request.right_image]
    images = []
    for wrist, left, right in broadcast(wrists, lefts, rights):
        height, width = max(1, wrist.shape[1] // 2), max(2, wrist.shape[2])
        top = _bilinear(wrist, wrist.shape[1], width)
        bottom = torch.cat([_bilinear(left, height, width // 2), _bilinear(right, height, width - width // 2)], 2)
        images.append(torch.cat([top, bottom], 1))
    return images


def observation_sizes(request: ActionRequest, checkpoint: Checkpoint, videos: list[VideoReader]) -> ObservationSizes:
    sizes = {_THREE_CAMERA_SIZE}
    if request.view_point != "three_camera_view":
        sizes = {checkpoint.trimmed_size(*video.size) for video in videos}
    if len(sizes) > 1:
        raise ValueError(f"The images or videos of one batch should have one size (got {sorted(sizes)}).")
    height, width = sizes.pop()
    canvas = tier_size(request.resolution_tier, height, width, with_two_by_three=request.rules.has_two_by_three)
    return ObservationSizes((height, width), shrunk_to_fit((height, width), canvas), canvas)


def encode_observations(
    request: ActionRequest, context: CallContext, videos: list[VideoReader], sizes: ObservationSizes, count: int
) -> Tensor:
    """The latents of each sample's first `count` frames.

    As in training, frames lie in the corner of their tier's canvas and are mirrored to fill it. The padding is cut
    from the latents again.
    """
    stride = context.checkpoint.spatial_stride
    height, width = sizes.content
    encoded = []
    for video in videos:
        frames = [_resize(request, sizes, frame) for frame in islice(video.frames(), count)]
        frames += frames[-1:] * (count - len(frames))
        pixels = on_canvas(torch.cat(frames, 1), sizes.canvas)
        latents = encode_video(context.vae, pixels[None])
        encoded.append(latents[..., : max(1, height // stride), : max(1, width // stride)])
    return torch.cat(request.per_sample(encoded))


def on_canvas(pixels: Tensor, canvas: tuple[int, int]) -> Tensor:
    """Pads [3, frames, height, width] below and to the right."""
    height, width = pixels.shape[-2:]
    below, right = canvas[0] - height, canvas[1] - width
    return F.pad(pixels, (0, right, 0, below), "reflect" if below < height and right < width else "replicate")


def _resize(request: ActionRequest, sizes: ObservationSizes, frame: Tensor) -> Tensor:
    """One frame to [3, 1, height, width] in -1..1, at the size that it has on the canvas."""
    trim = stretch_as_diffusers_video if request.rules.resizes_as_diffusers else fit
    if request.view_point == "three_camera_view":
        trim = _bilinear
    pixels = as_vae_input([trim(frame, *sizes.trimmed)])[0]
    if sizes.content == sizes.trimmed:
        return pixels
    return interpolated(pixels, *sizes.content)


def _bilinear(frame: Tensor, height: int, width: int) -> Tensor:
    return F.interpolate(frame[None].float(), (height, width), mode="bilinear")[0]
