"""The sizes that the published checkpoints were trained on. Going past them works, badly, so it is a warning."""

import warnings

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


def tier_size(tier: int, height: int, width: int, *, with_two_by_three: bool = False) -> tuple[int, int]:
    """The tier's (height, width) whose shape is nearest to this one."""
    sizes = [size for landscape in LANDSCAPE[tier] for size in (landscape, landscape[::-1])]
    if with_two_by_three and tier == 480:
        sizes.append(TWO_BY_THREE)
    return min(sizes, key=lambda size: abs(size[0] / size[1] - height / width))


def usual_tier(checkpoint: Checkpoint, *, is_clip: bool) -> int:
    return 720 if checkpoint.family == "base" else _largest_tier(checkpoint.family, is_clip)


def _fits(tier: int, height: int, width: int) -> bool:
    return height * width <= max(rows * columns for rows, columns in LANDSCAPE[tier])


def _largest_tier(family: str, is_clip: bool) -> int:
    if family == "edge" or (family == "distilled" and is_clip):
        return 480
    return 720 if is_clip else 768


def warn_if_untrained(request: Request, checkpoint: Checkpoint, height: int, width: int, num_frames: int = 1) -> None:
    family, is_clip = checkpoint.family, num_frames > 1
    only_sizes = checkpoint.defaults.sizes
    if only_sizes and (width, height) not in only_sizes:
        trained = " and ".join(f"{columns}x{rows}" for columns, rows in only_sizes)
        _warn(f"other sizes than {trained}")
        return

    largest = _largest_tier(family, is_clip)
    if not _fits(largest, height, width):
        wide_height, wide_width = LANDSCAPE[largest][-1]
        _warn(f"more pixels than {wide_width}x{wide_height}")

    most_frames = next((most for tier, most in _MOST_FRAMES.items() if _fits(tier, height, width)), 200)
    if family == "edge" and request.kind == "video" and is_clip and num_frames not in _EDGE_FRAMES:
        _warn("fewer than 50 or more than 150 frames")
    elif num_frames > most_frames:
        _warn(f"more than {most_frames} frames at this size")
    if family == "edge" and request.kind == "transfer":
        _warn("transfer")
    if family == "distilled" and is_clip and getattr(request, "image", None) is None:
        _warn("video without a first `image`")


def _warn(fault: str) -> None:
    warnings.warn(f"This checkpoint is not made for {fault}. Expect a poor result.", stacklevel=3)
