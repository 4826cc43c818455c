"""The pictures that a call works on: their masks, their latents, and the way back into them."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from omni_models.vae.wan import encode_clip
from omni_pipelines.cosmos3.components import Components
from omni_pipelines.diffusion.track import Source
from omni_pipelines.media.fit import as_vae_input, fit, interpolated, stretch
from omni_pipelines.media.mask import read_mask
from omni_pipelines.spec.requests import ImageRequest
from omni_pipelines.spec.tiers import edit_size


class Canvas(NamedTuple):
    """One sample's input, at the size of the result."""

    picture: Tensor  # [3, height, width], from 0 to 255
    mask: Tensor | None  # [1, height, width], from 0 to 1. One is redrawn.


def canvases_of(request: ImageRequest, pictures: list[Tensor]) -> list[Canvas]:
    """One for all prompts, or one for each."""
    masks: list[Any] = [read_mask(source) for source in request.mask_image or ()] or [None]
    count = max(len(pictures), len(masks))
    pairs = zip(pictures * (count // len(pictures)), masks * (count // len(masks)), strict=True)
    return [_canvas(request, picture, mask) for picture, mask in pairs]


def _canvas(request: ImageRequest, picture: Tensor, mask: Tensor | None) -> Canvas:
    size = (request.height, request.width)
    if mask is None:
        # cosmos-framework brings a picture to its usual size for editing without cropping it.
        is_usual = request.follows_instruction and size == edit_size(*picture.shape[1:])
        return Canvas(stretch(picture, *size, Image.Resampling.LANCZOS) if is_usual else fit(picture, *size), None)
    if mask.shape[1:] != picture.shape[1:]:
        raise ValueError(f"`mask_image` is {_size_of(mask)}, but `image` is {_size_of(picture)}. They should be equal.")
    if not request.keeps_size:
        picture, mask = fit(picture, *size), fit(mask, *size)
    if not mask.any():
        raise ValueError("`mask_image` marks nothing of `image`. Make what is to be redrawn white, or transparent.")
    return Canvas(picture, mask / 255)


def _size_of(frame: Tensor) -> str:
    return f"{frame.shape[2]}x{frame.shape[1]}"


def source_of(request: ImageRequest, components: Components, canvases: list[Canvas]) -> Source:
    """Each sample's latents. A latent is redrawn if the mask touches any of its pixels."""
    size = (request.height, request.width)
    frames = [picture if picture.shape[1:] == size else stretch(picture, *size) for picture, _ in canvases]
    latents = torch.cat(request.per_sample([encode_clip(components.vae, as_vae_input([frame])) for frame in frames]))
    masks = [F.adaptive_max_pool2d(mask, latents.shape[-2:]) > 0 for _, mask in canvases if mask is not None]
    is_redrawn = torch.stack(request.per_sample(masks))[:, None].to(components.device) if masks else None
    return Source(latents.to(components.device), is_redrawn)


def pasted(pixels: Tensor, canvas: Canvas) -> Tensor:
    """The canvas with the new pixels, which are [3, height, width] in 0..1, where its mask is."""
    if canvas.mask is None:
        return pixels
    if pixels.shape != canvas.picture.shape:
        pixels = interpolated(pixels[None], *canvas.picture.shape[1:])[0].clamp(0, 1)
    return torch.lerp(canvas.picture.to(pixels) / 255, pixels, canvas.mask.to(pixels))
