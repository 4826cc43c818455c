"""Converts HDR and wide-gamut pixels to sRGB, as a player does for an ordinary screen."""

from typing import NamedTuple

import numpy as np

# The code points of ITU-T H.273, which FFmpeg, HEIF, AVIF and PNG share.
_PQ, _HLG = 16, 18
_TO_SRGB_PRIMARIES = {
    9: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],  # from BT.2020
    12: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]],  # from Display P3
}
_BT2020_LUMINANCE = np.array([0.2627, 0.678, 0.0593], np.float32)
_WHITE_NITS = 203  # the white of paper in HDR, by ITU-R BT.2408
_KNEE = 0.6  # Light below this share of white is kept as it is. The highlights above it are compressed.


class ColourTags(NamedTuple):
    primaries: int
    transfer: int

    @property
    def is_hdr(self) -> bool:
        return self.transfer in (_PQ, _HLG)

    @property
    def needs_conversion(self) -> bool:
        return self.is_hdr or self.primaries in _TO_SRGB_PRIMARIES


def to_srgb(pixels: np.ndarray, tags: ColourTags) -> np.ndarray:
    """Takes uint8 or uint16 [height, width, 3 or 4], and returns float32 from 0 to 1. Alpha is kept."""
    signal = pixels.astype(np.float32) / np.iinfo(pixels.dtype).max
    light = _linear_light(signal[..., :3], tags.transfer)
    if tags.primaries in _TO_SRGB_PRIMARIES:
        light = light @ np.array(_TO_SRGB_PRIMARIES[tags.primaries], np.float32).T
    if tags.is_hdr:
        light = _compress_highlights(light)
    light = light.clip(0, 1)
    signal[..., :3] = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return signal


def _linear_light(signal: np.ndarray, transfer: int) -> np.ndarray:
    """White is 1. The HDR curves are those of ITU-R BT.2100."""
    if transfer == _PQ:
        power = signal ** (1 / 78.84375)
        ratio = (power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)
        return ratio ** (1 / 0.1593017578125) * (10_000 / _WHITE_NITS)
    if transfer == _HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene = np.where(signal <= 0.5, signal**2 / 3, bright)
        luminance = (scene @ _BT2020_LUMINANCE)[..., None]
        return scene * luminance**0.2 * (1000 / _WHITE_NITS)  # on a screen of 1,000 nits
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _compress_highlights(light: np.ndarray) -> np.ndarray:
    """Scales a pixel's three channels together, which keeps its hue."""
    brightest = light.max(-1, keepdims=True).clip(_KNEE)
    excess = (brightest - _KNEE) / (1 - _KNEE)
    compressed = _KNEE + (1 - _KNEE) * excess / (1 + excess)
    return light * (compressed / brightest)
