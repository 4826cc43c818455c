"""The one rule by which a mask says what to redraw.

With transparency, transparent parts are redrawn and opaque ones stay, whatever their colour, as in OpenAI's API.
Without it, white is redrawn and black stays. Values in between are blended.
"""

from pathlib import Path
from typing import Any

from torch import Tensor

from omni_pipelines.media.file_kinds import is_animation
from omni_pipelines.media.read import read_image_with_alpha
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.files import is_path

_NOISE = 8  # of 255. Lossy compression leaves less than this in a flat area.
_NEARLY_WHITE = 0.85
_NEARLY_ALL = 0.98


def read_mask(source: Any, name: str = "mask_image", *, refuse_white_paint: bool = True) -> Tensor:
    """[1, height, width], from 0 where the image stays to 255 where it is redrawn. That is a valid mask itself.

    White paint on a transparent layer could mean either half of the rule, unless the caller's API says which.
    """
    pixels = read_image_with_alpha(source, name)
    if is_path(source) and is_animation(Path(source).expanduser()):
        raise ArgumentError("`{}` should be one image, but {} is an animation.", name, Path(source))
    is_array = hasattr(source, "ndim")
    if is_array and pixels.max() == 1:  # integers that are all zero or one
        pixels = pixels * 255
    colour, alpha = pixels[:3], pixels[3:]

    transparency = _without_noise(255 - alpha)
    if not transparency.any():
        return _without_noise(colour.amax(0, keepdim=True))
    if refuse_white_paint and _is_white_paint(colour, alpha):
        raise ArgumentError(
            "`{}` is white paint on a transparent layer, so either part could be the one to redraw. To redraw "
            "the paint, flatten the layer onto black; in Pillow, pass mask.getchannel('A'). To keep the "
            "painted part, paint it black.",
            name,
        )
    return transparency


def _without_noise(values: Tensor) -> Tensor:
    return values * (values >= _NOISE)


def _is_white_paint(colour: Tensor, alpha: Tensor) -> bool:
    """Comparing with alpha also finds premultiplied white, whose soft edge is as dark as it is transparent."""
    is_white = colour.amin(0, keepdim=True) >= _NEARLY_WHITE * alpha
    return bool(alpha[is_white].sum() > _NEARLY_ALL * alpha.sum())
