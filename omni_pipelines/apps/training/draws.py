"""All that is random in training. Each draw follows from the seed and the sample's number in the run.

So a run gives the same weights however it is interrupted, and however its samples are split among processes.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni_pipelines.apps.training.data_set import Sample
from omni_pipelines.apps.training.settings import TrainingSettings

_CLEAN_FRAME_ODDS = (0.7, 0.2, 0.1)  # of a video's first 0, 1 or 2 latent frames
_ORDER, _NOISE = range(2)  # separate streams of random numbers


class Draw(NamedTuple):
    sigma: float
    noise: Tensor
    clean_frames: int
    drops_caption: bool


def sample_at(samples: Sequence[Sample], seed: int, number: int) -> Sample:
    """Each epoch has every sample once, in an order of its own."""
    epoch, place = divmod(number, len(samples))
    return samples[_order(len(samples), seed, epoch)[place]]


@lru_cache(2)
def _order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, _ORDER, epoch]).permutation(count)


def draw_for(sample: Sample, shape: Sequence[int], settings: TrainingSettings, number: int) -> Draw:
    """`shape` is that of its latents, [1, channels, frames, height, width]."""
    random = np.random.default_rng([settings.seed, _NOISE, number])
    latent_frames = shape[2]
    if latent_frames == 1:
        level = 1 / (1 + math.exp(-random.standard_normal()))
    else:  # Waver's mode sampling, which favours the middle
        uniform = random.random()
        level = 1 - uniform - 1.29 * (math.cos(math.pi * uniform / 2) ** 2 - 1 + uniform)
    shift = settings.flow_shift or _usual_shift(min(sample.height, sample.width))
    return Draw(
        sigma=shift * level / (1 + (shift - 1) * level),
        noise=torch.from_numpy(random.standard_normal(tuple(shape), np.float32)),
        clean_frames=min(int(random.choice(3, p=_CLEAN_FRAME_ODDS)), latent_frames - 1),
        drops_caption=random.random() < settings.caption_dropout,
    )


def _usual_shift(short_side: int) -> float:
    if short_side <= 256:
        return 3.0
    return 5.0 if short_side <= 640 else 10.0
