"""How a Wan VAE's work is cut into passes, and how much memory a pass takes. It follows the tensors of `WanPass`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from omni_models.vae import wan_tiles

PIXELS_PER_PASS = 2**18  # Small images, or a small video's frames, share a pass. More would only cost memory.
_WORKSPACE = 1.1  # cuDNN's share. Where less is free, it takes a leaner algorithm.
_OUTPUT_BYTES = 10 * 4  # for each pixel: three float32 copies of its channels are on their way out, and a mask


class _Stage(NamedTuple):
    """Residual blocks at one resolution, and the upsampler after them if there is one."""

    area: int
    frames: int  # in one pass
    inputs: int  # channels
    width: int
    blocks: int
    upsampled_frames: int = 0

    @property
    def convolved(self) -> int:
        """The input channels of all its convolutions over time."""
        return self.inputs + (2 * self.blocks - 1 + (self.upsampled_frames > self.frames)) * self.width

    @property
    def weights(self) -> int:
        """An upsampler has 16 taps, as four phases."""
        return (27 * self.convolved + 16 * bool(self.upsampled_frames) * self.width) * self.width

    def starting_a_video(self, steps: int) -> "_Stage":
        """For a pass of so many latent frames, whose first gives a single frame."""
        frames, upsampled = (count and count - count // steps + 1 for count in (self.frames, self.upsampled_frames))
        return self._replace(frames=frames, upsampled_frames=upsampled)

    def activations(self, *, has_history: bool) -> int:
        # A convolution's window has two earlier frames, and their replacements. A video's start is joined from parts.
        window = self.frames + 4 if has_history else self.frames * (self.frames > 1)
        first_block = (self.frames + window) * self.inputs + self.frames * self.width
        later_block = (3 * self.frames + window) * self.width
        upsampler = (self.frames + 13 * self.upsampled_frames) * self.width
        return self.area * (self.frames * self.inputs + max(first_block, later_block, upsampler))


def images_per_pass(pixels: int) -> int:
    return max(1, PIXELS_PER_PASS // pixels)


def steps_per_pass(config: Mapping[str, Any], pixels: int) -> int:
    """How many latent frames of a video share a pass."""
    return images_per_pass(pixels * config["scale_factor_temporal"])


def decode_bytes(
    config: Mapping[str, Any], height: int, width: int, frames: int, itemsize: int, *, goes_on: bool = False
) -> int:
    """The working memory for one video, or for one image in a pass. With `goes_on`, more frames come later."""
    stride = config["scale_factor_spatial"]
    areas = [height * width // stride**2 * 4**level for level in range(len(config["dim_mult"]))]
    steps = min(steps_per_pass(config, height * width), _latent_frames(config, frames))
    has_history = goes_on or steps < _latent_frames(config, frames)
    stages = _decoder_stages(config, areas[0], areas, steps, is_video=goes_on or frames > 1)
    if not has_history:
        stages = [stage.starting_a_video(steps) for stage in stages]
    working = _pass_bytes(stages, itemsize, has_history=has_history)
    output = stages[-1].frames * height * width * _OUTPUT_BYTES
    if has_history:  # The pass before is still on its way out.
        return working + output
    return max(working, output * 4 // 3 if frames > 1 else output)  # A video's frames are rescaled in a fourth copy.


def tiled_decode_bytes(config: Mapping[str, Any], height: int, width: int, frames: int, itemsize: int) -> int:
    """The same in tiles: a tile with its margins, and the whole video after the attention block."""
    rows, columns = (_window_sides(config, side // config["scale_factor_spatial"]) for side in (height, width))
    latent_area = height * width // config["scale_factor_spatial"] ** 2
    areas = [math.prod(sides) for sides in zip(rows, columns, strict=True)]
    whole, *tiled = _decoder_stages(config, latent_area, areas, 1, is_video=frames > 1)
    features = _latent_frames(config, frames) * latent_area * whole.width * itemsize
    passes = [_pass_bytes(stages, itemsize, has_history=frames > 1) for stages in ([whole], tiled)]
    output = min(frames, 2) * height * width * _OUTPUT_BYTES  # A frame comes from the host while the last one leaves.
    return max(features + max(passes), output)


def encode_bytes(config: Mapping[str, Any], height: int, width: int, frames: int, itemsize: int) -> int:
    widths = [config["base_dim"] * factor for factor in (1, *config["dim_mult"])]
    area = height * width // (config.get("patch_size") or 1) ** 2
    count = min(frames, config["scale_factor_temporal"] * steps_per_pass(config, height * width))
    # The frames as they arrive, in patches, channels last, and in the first convolution's window with its history.
    copies = 4 * count + 6 if frames > 1 else 3
    pixels = copies * height * width * 3 * itemsize
    stages = []
    for level, halves in enumerate([*config["temperal_downsample"], False]):
        stages.append(_Stage(area // 4**level, count, widths[level], widths[level + 1], config["num_res_blocks"]))
        count = math.ceil(count / 2) if halves else count
    stages.append(stages[-1]._replace(inputs=widths[-1], blocks=3))  # the middle block and the last convolution
    return pixels + _pass_bytes(stages, itemsize, has_history=frames > 1)


def _decoder_stages(
    config: Mapping[str, Any], latent_area: int, areas: Sequence[int], steps: int, *, is_video: bool
) -> list[_Stage]:
    """The middle block, and then an up block for each of the `areas`."""
    base = config.get("decoder_base_dim") or config["base_dim"]
    widths = [base * factor for factor in (config["dim_mult"][-1], *reversed(config["dim_mult"]))]
    doubles_frames = config["temperal_downsample"][::-1]
    stages = [_Stage(latent_area, steps, widths[0], widths[0], blocks=2)]
    frames = steps
    for level, area in enumerate(areas):
        upsampled = 0
        if level < len(doubles_frames):
            upsampled = 2 * frames if is_video and doubles_frames[level] else frames
        stages.append(_Stage(area, frames, widths[level], widths[level + 1], config["num_res_blocks"] + 1, upsampled))
        frames = upsampled
    return stages


def _pass_bytes(stages: Sequence[_Stage], itemsize: int, *, has_history: bool) -> int:
    values = max(stage.activations(has_history=has_history) for stage in stages)
    if has_history:  # Each convolution keeps two frames, and on a GPU its weight in a second layout.
        values += sum(2 * stage.area * stage.convolved + stage.weights for stage in stages)
    else:
        values += 32 * max(stage.width for stage in stages) ** 2  # One weight is laid out at a time.
    return int(_WORKSPACE * values * itemsize)


def _window_sides(config: Mapping[str, Any], latent_side: int) -> list[int]:
    """The side of a tile's window in each up block."""
    levels, reach = len(config["dim_mult"]), 2 * (config["num_res_blocks"] + 1)
    sides = [wan_tiles.TILE_SIDE // (config.get("patch_size") or 1) + 2 * (1 + reach)]
    while len(sides) < levels:
        sides.insert(0, sides[0] // 2 + 1 + 2 * (1 + reach))
    return [min(side, latent_side * 2**level) for level, side in enumerate(sides)]


def _latent_frames(config: Mapping[str, Any], frames: int) -> int:
    return 1 + (frames - 1) // config["scale_factor_temporal"]
