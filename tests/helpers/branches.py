"""Random input for the transformer of a tiny checkpoint."""

import torch

from omni_models.cosmos3.inputs import Branch, Segment
from tests.helpers.checkpoints import seeded

TIMESTEP = torch.tensor([700.0])


def mask_of(lengths):
    return (torch.arange(12) < torch.tensor(lengths)[:, None]).long()


def make_branch(lengths=(9, 4), grid=(1, 3, 5), device="cpu"):
    ids = torch.randint(500, (len(lengths), 12), generator=seeded())
    latents = torch.randn(len(lengths), 6, *grid, generator=seeded())
    return Branch(ids.to(device), mask_of(lengths).to(device), (Segment(latents.to(device)),))
