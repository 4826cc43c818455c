"""Edge and blur controls from a source frame, with the filters and settings that Cosmos3 was trained on."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from omni_pipelines.spec.extras import require
from omni_pipelines.spec.video_requests import BlurStrength

_CANNY = {"very_low": (20, 50), "low": (50, 100), "medium": (100, 200), "high": (200, 300), "very_high": (300, 400)}
# Two downscale factors: one for the bilateral filter, and one for the resize that removes detail.
_SHRINK = {"very_low": (1, 4), "low": (4, 4), "medium": (2, 10), "high": (1, 16), "very_high": (4, 16)}


def opencv() -> Any:
    return require("cv2", "controls")


def derive_control(kind: str, frame: Tensor, strength: BlurStrength) -> Tensor:
    """The edge or blur control of a frame. Input and result are [3, height, width], from 0 to 255."""
    if strength == "none":
        return frame
    pixels = frame.float().round().to(torch.uint8).permute(1, 2, 0).contiguous().numpy()
    if kind == "edge":
        return torch.from_numpy(opencv().Canny(pixels, *_CANNY[strength])).expand(3, -1, -1)
    return torch.from_numpy(_blur(pixels, *_SHRINK[strength])).permute(2, 0, 1)


def _blur(pixels: np.ndarray, filter_shrink: int, detail_shrink: int) -> np.ndarray:
    cv2 = opencv()
    height, width = pixels.shape[:2]

    def scaled(image: np.ndarray, shrink: int, method: int) -> np.ndarray:
        return cv2.resize(image, (max(1, width // shrink), max(1, height // shrink)), interpolation=method)

    small = scaled(pixels, filter_shrink, cv2.INTER_AREA)
    reach = max(small.shape[:2]) / 720  # the filter's settings are for a longest side of 720
    diameter = round(30 * reach) | 1  # must be odd
    sigma_color = max(1, 150 * reach)
    sigma_space = max(1, 100 * reach)
    smooth = cv2.bilateralFilter(small, diameter, sigma_color, sigma_space)
    full_size = scaled(smooth, 1, cv2.INTER_LINEAR)
    coarse = scaled(full_size, detail_shrink, cv2.INTER_CUBIC)
    return scaled(coarse, 1, cv2.INTER_CUBIC)
