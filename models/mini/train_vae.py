"""Trains `mini`'s Wan VAE as a 2-D network: 8 times smaller in space, frame for frame in time."""

from dataclasses import replace
from pathlib import Path
from random import Random

import torch
from diffusers import AutoencoderKLWan
from torch import Tensor, nn

from mini.scenes import SIZE, Scene, draw, random_scene
from mini.training import fast_precision, fit
from omni_models.vae.wan_layers import decode_frame, encode_frame

CONFIG = {
    "base_dim": 16,
    "decoder_base_dim": 32,
    "z_dim": 8,
    "dim_mult": [1, 2, 2],
    "num_res_blocks": 1,
    "temperal_downsample": [False, False],
    "is_residual": True,
    "in_channels": 12,
    "out_channels": 12,
    "patch_size": 2,
    "scale_factor_spatial": 8,
    "scale_factor_temporal": 1,
}
STEPS = 5000
CROP = 64
LATENT_NOISE = 0.25  # of a channel's deviation, at most: the decoder learns to forgive the transformer's errors


def train_vae(work: Path) -> AutoencoderKLWan:
    torch.manual_seed(0)
    vae = AutoencoderKLWan(**CONFIG)
    convolutions = [module for module in vae.modules() if isinstance(module, nn.Conv3d)]
    for conv in convolutions:  # train the last time slice alone
        conv.weight = nn.Parameter(conv.weight[:, :, -1:] * conv.kernel_size[0] ** 0.5)
    # The middle attention stays out, so that what is learnt on crops holds for whole images.
    attentions = [(block, block.attentions) for block in (vae.encoder.mid_block, vae.decoder.mid_block)]
    for block, _ in attentions:
        block.attentions = nn.ModuleList()

    @torch.compile(dynamic=False)
    def reconstruct(pixels: Tensor) -> dict[str, Tensor]:
        with fast_precision():
            latents = encode_frame(vae, pixels).float()
            noise = LATENT_NOISE * torch.rand(len(pixels), 1, 1, 1) ** 2 * torch.randn_like(latents)
            error = decode_frame(vae, latents + noise * latents.std((0, 2, 3), keepdim=True)).float() - pixels
        return {"l1": error.abs().mean(), "rmse": error.square().mean().sqrt(), "size": 1e-4 * latents.square().mean()}

    def losses(rng: Random, progress: float) -> dict[str, Tensor]:
        whole = rng.random() < 0.5 * progress**2
        images = [_random_view(rng, SIZE if whole else CROP) for _ in range(3 if whole else 8)]
        return reconstruct(torch.stack(images) * 2 - 1)

    matrices = [p for p in vae.parameters() if p.ndim > 3 and p.shape[-1] == 3 and min(p.shape[:2]) >= 16]
    fit(vae, losses, matrices=matrices, steps=STEPS, lr=3e-3, checkpoint=work / "vae.pt")

    vae.requires_grad_(False)
    for conv in convolutions:
        conv.weight.data = nn.functional.pad(conv.weight, (0, 0, 0, 0, conv.kernel_size[0] - 1, 0))
    for block, attention in attentions:
        block.attentions = attention.requires_grad_(False)
        nn.init.zeros_(attention[0].proj.weight)
        nn.init.zeros_(attention[0].proj.bias)
    vae.quant_conv.weight[vae.z_dim :] = 0  # no variance: a sample of the posterior is its mean
    vae.quant_conv.bias[vae.z_dim :] = -30
    vae.half().float()  # the precision it is stored in

    rng = Random("statistics")
    latents = encode_frame(vae, torch.stack([draw(random_scene(rng, 1 + n % 2)) for n in range(256)]) * 2 - 1)
    vae.register_to_config(latents_mean=latents.mean((0, 2, 3)).tolist(), latents_std=latents.std((0, 2, 3)).tolist())
    return vae.eval()


def _random_view(rng: Random, side: int) -> Tensor:
    """A square near a solid, on the latent grid. Solids are nudged sideways, so that they encode well anywhere."""
    scene = random_scene(rng, rng.choice((1, 2)))
    nudge = rng.choice((0, 0, 0, 4 * rng.randint(-8, 8)))
    solids = tuple(replace(solid, x=solid.x + nudge) for solid in scene.solids)
    focus = rng.choice(solids)
    top, left = (
        min(max(8 * round((centre - side / 2 + rng.gauss(0, 16)) / 8), 0), SIZE - side)
        for centre in (focus.y - focus.radius, focus.x)
    )
    return draw(Scene(scene.table, solids))[:, top : top + side, left : left + side]
