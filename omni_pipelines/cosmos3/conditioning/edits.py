"""Loads and encodes the images that a call edits, and pastes the redrawn pixels back into them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from omni_models.vae.wan import encode_video
from omni_pipelines.cosmos3.context import CallContext
from omni_pipelines.diffusion.segment_state import Source
from omni_pipelines.media.fit import as_vae_input, fit, interpolated, stretch
from omni_pipelines.media.mask import read_mask
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.requests import ImageRequest
from omni_pipelines.spec.tiers import edit_size
from omni_pipelines.spec.values import broadcast


class EditInput(NamedTuple):
    """One sample's input, at the size of the result."""

    image: Tensor  # [3, height, width], from 0 to 255
    mask: Tensor | None  # [1, height, width], from 0 to 1. One is redrawn.


def edit_inputs(request: ImageRequest, images: list[Tensor]) -> list[EditInput]:
    """One for all prompts, or one for each."""
    if request.mask_image is None:
        return [_edit_input(request, image, None) for image in images]
    masks = [read_mask(source) for source in request.mask_image]
    return [_edit_input(request, image, mask) for image, mask in broadcast(images, masks)]


def _edit_input(request: ImageRequest, image: Tensor, mask: Tensor | None) -> EditInput:
    size = (request.height, request.width)
    if mask is None:
        # cosmos-framework brings an image to its usual size for editing without cropping it.
        is_usual = request.follows_instruction and size == edit_size(*image.shape[1:])
        return EditInput(stretch(image, *size, Image.Resampling.LANCZOS) if is_usual else fit(image, *size), None)
    if mask.shape[1:] != image.shape[1:]:
        raise ArgumentError(
            "`mask_image` is {}, but `image` is {}. They should be equal.", _size_of(mask), _size_of(image)
        )
    if not request.keeps_size:
        image, mask = fit(image, *size), fit(mask, *size)
    if not mask.any():
        raise ArgumentError("`mask_image` marks nothing of `image`. Make what is to be redrawn white, or transparent.")
    return EditInput(image, mask / 255)


def _size_of(frame: Tensor) -> str:
    return f"{frame.shape[2]}x{frame.shape[1]}"


def encode_edits(request: ImageRequest, context: CallContext, edits: list[EditInput]) -> Source:
    """Each sample's latents. A latent is redrawn if the mask touches any of its pixels."""
    size = (request.height, request.width)
    frames = [image if image.shape[1:] == size else stretch(image, *size) for image, _ in edits]
    latents = torch.cat(request.per_sample([encode_video(context.vae, as_vae_input([frame])) for frame in frames]))
    masks = [F.adaptive_max_pool2d(mask, latents.shape[-2:]) > 0 for _, mask in edits if mask is not None]
    is_redrawn = torch.stack(request.per_sample(masks))[:, None].to(context.device) if masks else None
    return Source(latents.to(context.device), is_redrawn)


def paste(pixels: Tensor, edit: EditInput) -> Tensor:
    """The input with the new pixels, which are [3, height, width] in 0..1, where its mask is."""
    if edit.mask is None:
        return pixels
    if pixels.shape != edit.image.shape:
        pixels = interpolated(pixels[None], *edit.image.shape[1:])[0].clamp(0, 1)
    return torch.lerp(edit.image.to(pixels) / 255, pixels, edit.mask.to(pixels))
