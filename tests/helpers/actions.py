"""Inputs for the action modes of diffusers' pipeline."""

import torch

from omni_pipelines import CosmosActionCondition
from tests.helpers.checkpoints import seeded
from tests.helpers.media import smooth_frames

FRAMES = smooth_frames(14)


def condition(mode, **changes):
    inputs = {"video": FRAMES[:5]} if mode == "inverse_dynamics" else {"image": FRAMES[0]}
    if mode == "forward_dynamics":
        inputs["raw_actions"] = torch.randn(4, 10, generator=seeded())
    return CosmosActionCondition(
        **{"mode": mode, "chunk_size": 4, "domain_name": "umi", "resolution_tier": 256} | inputs | changes
    )
