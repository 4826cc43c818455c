"""The sizes that the published checkpoints were trained on. Going past them works, badly, so it is a warning."""

import math
import warnings
from collections.abc import Iterator

from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.requests import Request

LANDSCAPE = {  # (height, width) at 1:1, 4:3 and 16:9
    256: ((256, 256), (256, 320), (192, 320)),
    480: ((640, 640), (544, 736), (480, 832)),
    704: ((960, 960), (832, 1088), (704, 1280)),
    720: ((960, 960), (832, 1104), (720, 1280)),
    768: ((1024, 1024), (880, 1184), (768, 1360)),
}
TWO_BY_THREE = (768, 512)  # a canvas that only cosmos-framework's actions have, at tier 480
_MOST_FRAMES = {256: 400, 480: 300, 720: 200}
_EDGE_FRAMES = range(50, 151)


def tier_size(tier: int, height: float, width: float, *, with_two_by_three: bool = False) -> tuple[int, int]:
    """The tier's (height, width) whose shape is nearest to this one."""
    sizes = [size for landscape in LANDSCAPE[tier] for size in (landscape, landscape[::-1])]
    if with_two_by_three and tier == 480:
        sizes.append(TWO_BY_THREE)
    return min(sizes, key=lambda size: abs(size[0] / size[1] - height / width))


def shrunk_to_fit(size: tuple[int, int], canvas: tuple[int, int]) -> tuple[int, int]:
    """As in training, an input is scaled down until it fits on the canvas, but never up."""
    height, width = size
    scale = min(canvas[0] / height, canvas[1] / width, 1.0)
    return max(1, int(scale * height + 0.5)), max(1, int(scale * width + 0.5))


def usual_tier(checkpoint: Checkpoint, *, is_video: bool) -> int:
    return 720 if checkpoint.family == "base" else _largest_tier(checkpoint.family, is_video)


def most_pixels(tier: int) -> int:
    return max(rows * columns for rows, columns in LANDSCAPE[tier])


def edit_size(height: int, width: int) -> tuple[int, int]:
    """cosmos-framework's size for editing by instruction: a long side of 512, in multiples of 32."""
    longest = max(height, width)
    return max(32, height * 512 // longest // 32 * 32), max(32, width * 512 // longest // 32 * 32)


def size_like(checkpoint: Checkpoint, height: int, width: int, *, is_video: bool) -> tuple[int, int]:
    """An input's own size in multiples of the VAE's stride, scaled down if it has more pixels than were trained."""
    sizes = checkpoint.defaults.sizes
    most = max(map(math.prod, sizes)) if sizes else most_pixels(_largest_tier(checkpoint.family, is_video))
    scale, stride = min(1.0, math.sqrt(most / (height * width))), checkpoint.spatial_stride
    rows, columns = (max(1, int(side * scale / stride + 1e-9)) for side in (height, width))
    return rows * stride, columns * stride


def most_frames(checkpoint: Checkpoint) -> int:
    """The longest video, of 4k+1 frames, that it was trained for at its usual size."""
    most = max(_EDGE_FRAMES) if checkpoint.family == "edge" else _MOST_FRAMES[usual_tier(checkpoint, is_video=True)]
    return (most - 1) // 4 * 4 + 1


def _fits(tier: int, height: int, width: int) -> bool:
    return height * width <= most_pixels(tier)


def _largest_tier(family: str, is_video: bool) -> int:
    if family == "edge" or (family == "distilled" and is_video):
        return 480
    return 720 if is_video else 768


def warn_if_untrained(request: Request, checkpoint: Checkpoint, height: int, width: int, num_frames: int = 1) -> None:
    has_image = getattr(request, "image", None) is not None
    for aspect in untrained_aspects(request.kind, checkpoint, height, width, num_frames, has_image=has_image):
        warnings.warn(f"This checkpoint is not made for {aspect}. Expect a poor result.", stacklevel=2)


def untrained_aspects(
    mode: str, checkpoint: Checkpoint, height: int, width: int, num_frames: int, *, has_image: bool
) -> Iterator[str]:
    family, is_video = checkpoint.family, num_frames > 1 or mode == "world"
    only_sizes = checkpoint.defaults.sizes
    if only_sizes and (width, height) not in only_sizes:
        yield "other sizes than " + " and ".join(f"{columns}x{rows}" for columns, rows in only_sizes)
        return

    largest = _largest_tier(family, is_video)
    if not _fits(largest, height, width):
        wide_height, wide_width = LANDSCAPE[largest][-1]
        yield f"more pixels than {wide_width}x{wide_height}"

    longest = next((most for tier, most in _MOST_FRAMES.items() if _fits(tier, height, width)), 200)
    if family == "edge" and mode == "video" and is_video and num_frames not in _EDGE_FRAMES:
        yield "fewer than 50 or more than 150 frames"
    elif num_frames > longest:
        yield f"more than {longest} frames at this size"
    if family == "edge" and mode == "transfer":
        yield "transfer"
    if family == "distilled" and num_frames > 1 and not has_image:
        yield "video without a first image"
