"""diffusers' transformer on a sequence that is packed by hand, for the layouts that its pipeline lacks."""

from typing import NamedTuple

import numpy as np
import torch

MARGIN = 15_000  # between the text's positions and the media's


class Item(NamedTuple):
    kind: str
    latents: torch.Tensor  # vision [channels, frames, height, width]; sound [channels, frames]; action [frames, width]
    times: list[float]  # of its frames, from the first media position
    noisy: list[int]


def token_ids(tokenizer, text, system=None):
    opening = f"<|im_start|>system\n{system}<|im_end|>\n" if system else ""
    framed = f"{opening}<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n<|im_end|><|vision_start|>"
    return tokenizer(framed, add_special_tokens=False).input_ids


def velocities(transformer, ids, items, timestep, domain=0):
    """One for each item, in its own shape."""
    positions = [(index,) * 3 for index in range(len(ids))]
    packed = {}
    for kind, latents, times, noisy in items:
        rows, columns = ((side + 1) // 2 for side in latents.shape[2:]) if kind == "vision" else (1, 1)
        own = packed.setdefault(kind, {"tokens": [], "shapes": [], "frames": [], "all": [], "noisy": []})
        own["tokens"].append(latents[None] if kind == "vision" else latents)
        own["shapes"].append((len(times), rows, columns))
        own["frames"].append(torch.tensor(noisy, dtype=torch.long))
        for frame, time in enumerate(times):
            indexes = range(len(positions), len(positions) + rows * columns)
            own["all"] += indexes
            own["noisy"] += indexes if frame in noisy else ()
            positions += [(len(ids) + MARGIN + time, y, x) for y in range(rows) for x in range(columns)]

    arguments = {"action_domain_ids": [torch.tensor([domain])]} if "action" in packed else {}
    for kind, own in packed.items():
        arguments |= {
            f"{kind}_tokens": own["tokens"],
            f"{kind}_token_shapes": own["shapes"],
            f"{kind}_sequence_indexes": torch.tensor(own["all"]),
            f"{kind}_mse_loss_indexes": torch.tensor(own["noisy"], dtype=torch.long),
            f"{kind}_timesteps": torch.full((len(own["noisy"]),), float(timestep)),
            f"{kind}_noisy_frame_indexes": own["frames"],
        }
    text = (torch.tensor(ids), torch.arange(len(ids)))
    position_ids = torch.tensor(positions, dtype=torch.float32).T
    outputs = transformer(*text, position_ids, len(ids), len(positions), **arguments, return_dict=False)
    flat = [velocity for of_kind in outputs for velocity in of_kind or ()]
    return [velocity.reshape(item.latents.shape) for velocity, item in zip(flat, items, strict=True)]


@torch.no_grad()
def denoised(transformer, ids, negative_ids, items, sigmas, guidance, domain=0, used_width=None):
    """Each item's latents after Euler steps with guidance."""
    for sigma, following in zip(sigmas, [*sigmas[1:], 0], strict=True):
        towards, away = (velocities(transformer, x, items, 1000 * sigma, domain) for x in (ids, negative_ids))
        steps = [(following - sigma) * (b + guidance * (a - b)) for a, b in zip(towards, away, strict=True)]
        if used_width:
            steps[-1][:, used_width:] = 0
        items = [item._replace(latents=item.latents + step) for item, step in zip(items, steps, strict=True)]
    return [item.latents for item in items]


@torch.no_grad()
def encoded(vae, frames):
    """PIL images to normalized latents [channels, frames, height, width], through the stock VAE."""
    pixels = torch.from_numpy(np.stack(frames)).permute(3, 0, 1, 2) / 127.5 - 1
    mean, deviation = (torch.tensor(vae.config[f"latents_{name}"]).view(-1, 1, 1, 1) for name in ("mean", "std"))
    return (vae.encode(pixels[None]).latent_dist.mode()[0] - mean) / deviation
