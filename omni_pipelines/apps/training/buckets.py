"""The size at which an image or a video is trained."""

import math

from omni_pipelines.apps.training.settings import TrainingSettings
from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.prompts import ASPECT_RATIOS
from omni_pipelines.spec.tiers import LANDSCAPE, tier_size


def bucket_of(
    checkpoint: Checkpoint, settings: TrainingSettings, height: int, width: int, *, is_video: bool
) -> tuple[int, int]:
    """The (height, width) whose shape is nearest to this one."""
    resolution = settings.resolution or (256 if is_video else 480)
    if settings.resolution is None and checkpoint.defaults.sizes:
        sizes = [(rows, columns) for columns, rows in checkpoint.defaults.sizes]
    elif resolution in LANDSCAPE:
        return tier_size(resolution, height, width)
    else:
        stride = checkpoint.spatial_stride

        def side(share: float) -> int:
            return max(1, round(resolution * math.sqrt(share) / stride)) * stride

        sizes = [(side(down / across), side(across / down)) for across, down in ASPECT_RATIOS]
    return min(sizes, key=lambda size: abs(size[0] / size[1] - height / width))
