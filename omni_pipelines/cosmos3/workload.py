"""The size of a call's work, which each mode works out for the memory estimate, sweeps and the server."""

import math
from typing import Any, NamedTuple

from omni_pipelines.spec.checkpoint import Checkpoint


class Workload(NamedTuple):
    width: int
    height: int
    frames: int = 1  # that are denoised at once
    samples: int = 1
    vision_segments: int = 1  # Transfer has one more for each control, and editing for its picture.
    branches: int = 2
    request: Any = None  # resolved
    total_frames: int = 1  # of the result
    chunks: int = 1

    def tokens(self, checkpoint: Checkpoint, patch_size: int) -> int:
        """Of media, in one pass."""
        patch_side = checkpoint.spatial_stride * patch_size
        latent_frames, _, _ = checkpoint.latent_grid(self.frames, self.height, self.width)
        per_segment = latent_frames * math.ceil(self.width / patch_side) * math.ceil(self.height / patch_side)
        return self.branches * self.samples * self.vision_segments * per_segment
