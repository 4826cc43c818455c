"""A safety checker for images of 32x48."""

import numpy as np


class Checker:
    def __init__(self, verdict=lambda frames: frames // 2):
        self.verdict = verdict

    def check_text_safety(self, prompt):
        return "bleeding" not in prompt

    def check_video_safety(self, frames):
        assert (frames.dtype, frames.shape) == (np.uint8, (1, 48, 32, 3))
        return self.verdict(frames)
