"""A causal rollout with no cache: each step is one pass of diffusers' layers over all frames, under the full mask."""

from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from diffusers.models.transformers import transformer_cosmos3

from tests.helpers.checkpoints import WORLD_SIGMAS, seeded
from tests.helpers.hand_packed import MARGIN


class Block(NamedTuple):
    """A latent frame's tokens, or its control's."""

    frame: int
    role: str  # "control", "clean" or "noisy"
    latents: torch.Tensor  # [channels, height, width]


class NaiveWorld(NamedTuple):
    transformer: torch.nn.Module
    ids: list[int]
    fps: float
    chunk: int
    window: int | None
    sinks: int
    rows: torch.Tensor | None = None  # normalized, and one for each video frame after the first
    domains: list[int] | None = None

    @torch.no_grad()
    def rollout(self, shape, seed, first=None, control=None, later_sigmas=WORLD_SIGMAS):
        """Latents in `shape`: [channels, frames, height, width]."""
        channels, total, *size = shape
        blocks = [] if first is None else [Block(0, "clean", first[:, 0])]
        start = len(blocks)
        while start < total:
            count = 1 if start == 0 else min(self.chunk, total - start)
            if control is not None:
                blocks.append(Block(start, "control", control[:, start]))
            x = torch.randn(channels, count, *size, generator=seeded(seed + start))
            sigmas = later_sigmas if start else WORLD_SIGMAS
            for step, (sigma, following) in enumerate(zip(sigmas, [*sigmas[1:], 0], strict=True)):
                noisy = [Block(start + index, "noisy", x[:, index]) for index in range(count)]
                clean = x - sigma * self.velocity(blocks + noisy, start, 1000 * sigma)
                noise = torch.randn(x.shape, generator=seeded(seed + 1000003 * start + 9176 * (step + 1)))
                x = (1 - following) * clean + following * noise
            blocks += [Block(start + index, "clean", x[:, index]) for index in range(count)]
            start += count
        return torch.stack([block.latents for block in blocks if block.role == "clean"], 1)

    def sees(self, query, key, chunk_start):
        if query.role == key.role == "noisy" or query is key:
            return True
        frame = chunk_start if query.role == "noisy" else query.frame
        if key.role == "noisy" or key.frame > frame:
            return False
        if key.frame == frame:
            return key.role == "control"
        return self.window is None or key.frame < self.sinks or key.frame >= frame - (self.window - self.sinks - 1)

    def velocity(self, blocks, chunk_start, timestep):
        model, text = self.transformer, len(self.ids)
        time = model.time_embedder(model.time_proj(torch.tensor([timestep * 0.001])))
        tokens, positions, owners, is_patch = [], [], [], []
        for owner, (frame, role, latents) in enumerate(blocks):
            for index in range(4 * frame - 4, 4 * frame) if self.rows is not None else ():
                row = F.pad(self.rows[index], (0, 5)) if frame else torch.zeros(64)
                domain = torch.tensor([self.domains[max(index, 0)]])
                tokens.append(model.action_proj_in(row[None], domain) + model.action_modality_embed)
                positions.append(((index + 1) * 6 / self.fps if frame else 0, 0, 0))
                is_patch.append(False)
            channels, height, width = latents.shape
            patches = latents.view(channels, height // 2, 2, width // 2, 2).permute(1, 3, 2, 4, 0)
            tokens.append(model.proj_in(patches.flatten(2).flatten(0, 1)) + (time if role == "noisy" else 0))
            positions += [(frame * 24 / self.fps, y, x) for y in range(height // 2) for x in range(width // 2)]
            is_patch += [True] * len(tokens[-1])
            owners += [owner] * (len(positions) - len(owners))

        visible = torch.tensor([[self.sees(query, key, chunk_start) for key in blocks] for query in blocks])
        mask = F.pad(visible[owners][:, owners], (text, 0), value=True)
        is_patch = torch.tensor(is_patch)
        is_null = F.pad(torch.tensor([blocks[owner].frame == 0 for owner in owners]) & ~is_patch, (text, 0))
        attend = transformer_cosmos3.dispatch_attention_fn

        def masked(q, k, v, is_causal, **options):
            if is_causal:
                return attend(q, k, v, is_causal=True, **options)
            return attend(q, k, v * ~is_null[:, None, None], attn_mask=mask[None, None], **options)

        places = [(index,) * 3 for index in range(text)] + [(text + MARGIN + t, y, x) for t, y, x in positions]
        cos, sin = (table[0] for table in model.rotary_emb(torch.tensor(places).T[:, None], "cpu", torch.float32))
        words, media = model.embed_tokens(torch.tensor(self.ids)), torch.cat(tokens)
        with patch.object(transformer_cosmos3, "dispatch_attention_fn", masked):
            for layer in model.layers:
                words, media = layer(words, media, (cos[:text], sin[:text], cos[text:], sin[text:]))

        is_noisy = torch.tensor([blocks[owner].role == "noisy" for owner in owners]) & is_patch
        patches = model.proj_out(model.norm_moe_gen(media[is_noisy])).view(-1, height // 2, width // 2, 2, 2, channels)
        return patches.permute(5, 0, 1, 3, 2, 4).reshape(channels, -1, height, width)
