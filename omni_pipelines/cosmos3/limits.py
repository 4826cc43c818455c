"""The sizes that the published checkpoints were trained on. Going past them works, badly, so it is a warning."""

import warnings
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from omni_pipelines.cosmos3.call import Call
    from omni_pipelines.cosmos3.requests import Request

LANDSCAPE = {  # (height, width) at 1:1, 4:3 and 16:9
    256: ((256, 256), (256, 320), (192, 320)),
    480: ((640, 640), (544, 736), (480, 832)),
    704: ((960, 960), (832, 1088), (704, 1280)),
    720: ((960, 960), (832, 1104), (720, 1280)),
    768: ((1024, 1024), (880, 1184), (768, 1360)),
}
_MOST_FRAMES = {256: 400, 480: 300, 720: 200}
_EDGE_FRAMES = range(50, 151)


def tier_size(tier: int, height: int, width: int) -> tuple[int, int]:
    """The tier's (height, width) whose shape is nearest to this one."""
    sizes = [size for landscape in LANDSCAPE[tier] for size in (landscape, landscape[::-1])]
    return min(sizes, key=lambda size: abs(size[0] / size[1] - height / width))


def _fits(tier: int, height: int, width: int) -> bool:
    return height * width <= max(rows * columns for rows, columns in LANDSCAPE[tier])


def warn_if_untrained(call: "Call[Request]", height: int, width: int, num_frames: int = 1) -> None:
    family, still = call.pipeline._family, num_frames == 1
    top = 480 if family == "edge" or (family == "distilled" and not still) else 768 if still else 720
    most_frames = next((most for tier, most in _MOST_FRAMES.items() if _fits(tier, height, width)), 200)
    faults = []
    if not _fits(top, height, width):
        faults.append("more pixels than {1}x{0}".format(*LANDSCAPE[top][2]))
    if family == "edge" and call.request.kind == "video" and not still and num_frames not in _EDGE_FRAMES:
        faults.append("fewer than 50 or more than 150 frames")
    elif num_frames > most_frames:
        faults.append(f"more than {most_frames} frames at this size")
    if family == "edge" and call.request.kind == "transfer":
        faults.append("transfer")
    if family == "distilled" and not still and getattr(call.request, "image", None) is None:
        faults.append("video without a first `image`")
    if faults:
        warnings.warn(f"This checkpoint is not made for {', or '.join(faults)}. Expect a poor result.", stacklevel=2)
