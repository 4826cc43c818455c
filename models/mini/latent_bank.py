"""The latents of every solid of `mini-world` at any position, without running the VAE at each training step."""

from pathlib import Path

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan
from torch import Tensor

from mini.latents import encode, patchify
from mini.scenes import SIZE, TABLES, Scene
from mini.world import HIGHEST, KINDS, LOWEST, scene_of

PITCH = 2  # pixels between encoded positions; those in between are interpolated
PHASES = 8 // PITCH  # a move of 8 pixels sideways only shifts the latents by a column, so no more are encoded


class LatentBank:
    def __init__(self, vae: AutoencoderKLWan, path: Path) -> None:
        rooms = encode(vae, [Scene(table, ()) for table in TABLES])
        self.rooms = rooms[[list(TABLES).index(table) for table, _, _ in KINDS]]
        if not path.exists():
            torch.save(torch.stack([_encode_kind(vae, kind) for kind in range(len(KINDS))]), path)
        # [kinds, y, phases, rows, columns, channels]: what the solid adds to its empty room
        self.solids = torch.load(path, weights_only=True) - self.rooms[:, None, None]

    def __call__(self, kinds: Tensor, positions: Tensor) -> Tensor:
        """Patches [..., patches, patch] for kinds [...] at positions [..., 2]."""
        kinds = kinds.expand(positions.shape[:-1])
        steps = (positions.clamp(LOWEST, HIGHEST) - torch.tensor([SIZE // 2, LOWEST[1]])) / PITCH
        (x0, y0), (x1, y1) = steps.floor().long().unbind(-1), steps.ceil().long().unbind(-1)
        across, down = (steps % 1)[..., None, None, None].unbind(-4)
        upper, lower = (self._solid(kinds, x0, y).lerp(self._solid(kinds, x1, y), across) for y in (y0, y1))
        return patchify(self.rooms[kinds] + upper.lerp(lower, down))

    def _solid(self, kinds: Tensor, x: Tensor, y: Tensor) -> Tensor:
        centred = F.pad(self.solids[kinds, y, x % PHASES], (0, 0, 1, 1))
        columns = torch.arange(1, centred.shape[-2] - 1) - (x // PHASES)[..., None]
        return centred.take_along_dim(columns.clamp(0, centred.shape[-2] - 1)[..., None, :, None], -2)

    def locate(self, patches: Tensor, kinds: Tensor, near: Tensor) -> Tensor:
        """Where the solid of each frame [batch, patches, patch] really is: the best match within 2 pixels of `near`."""
        for reach in (1.5, 0.5):
            offsets = reach * torch.cartesian_prod(*[torch.tensor([0.0, -1, 1])] * 2)
            candidates = (near[:, None] + offsets).clamp(LOWEST, HIGHEST)
            errors = (self(kinds[:, None], candidates) - patches[:, None]).square().sum((2, 3))
            near = candidates[torch.arange(len(near)), errors.argmin(1)]
        return near


def _encode_kind(vae: AutoencoderKLWan, kind: int) -> Tensor:
    columns, rows = range(SIZE // 2, SIZE // 2 + 8, PITCH), range(int(LOWEST[1]), int(HIGHEST[1]) + 1, PITCH)
    return torch.stack([encode(vae, [scene_of(kind, x, y) for x in columns]) for y in rows])
