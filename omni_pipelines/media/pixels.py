"""Conversions between float tensors in 0..1, arrays and PIL images."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor


def to_bytes(pixels: Tensor) -> np.ndarray:
    """[count, 3, height, width] in 0..1 to uint8 [count, height, width, 3]."""
    return (pixels * 255).round_().to(torch.uint8).permute(0, 2, 3, 1).contiguous().cpu().numpy()


def to_output(pixels: Tensor, output_type: str) -> Any:
    """[count, 3, height, width] in 0..1 as diffusers returns it for "pil", "np" or "pt"."""
    if output_type == "pil":
        return [Image.fromarray(image) for image in to_bytes(pixels)]
    if output_type == "pt":
        return pixels.contiguous()
    return pixels.permute(0, 2, 3, 1).contiguous().cpu().numpy()


def to_video_output(videos: list[Tensor], output_type: str) -> Any:
    """From each [frames, 3, height, width] to a list of PIL frames for each, or to one array or tensor of them all."""
    if output_type == "pil":
        return [to_output(video, "pil") for video in videos]
    frames = to_output(torch.cat(videos), output_type)
    return frames.reshape(len(videos), -1, *frames.shape[1:])


def to_pil(output: Any) -> list[Image.Image]:
    """The inverse of `to_output`, to 8 bits."""
    if not isinstance(output, np.ndarray | Tensor):
        return [image if isinstance(image, Image.Image) else to_pil(image[None])[0] for image in output]
    pixels = torch.tensor(output).permute(0, 3, 1, 2) if isinstance(output, np.ndarray) else output
    if not pixels.isfinite().all():
        raise FloatingPointError("The pixels are NaN or infinite.")
    in_unit_range = pixels / 255 if pixels.dtype == torch.uint8 else pixels.clamp(0, 1)
    return to_output(in_unit_range, "pil")
