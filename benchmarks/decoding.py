"""The rows that decode latents, through our path and through the stock `vae.decode`."""

from dataclasses import dataclass

import torch
from diffusers import AutoencoderKLWan
from torch import Tensor

from benchmarks.comparison import compare
from benchmarks.floor import Measured, Rate, counted_flops
from omni_models.vae.wan import decode_video


@dataclass(frozen=True)
class Row:
    width: int
    height: int
    frames: int = 1


ROWS = {"decode": Row(320, 192), "decode-clip": Row(160, 96, frames=9)}


def measure(row: Row, vae: AutoencoderKLWan, rate: Rate, repeats: int) -> Measured:
    torch.manual_seed(0)
    shape = (vae.config.z_dim, row.frames // 4 + 1, row.height // 16, row.width // 16)
    latents = torch.randn(shape).to(vae.device, vae.dtype)

    def here() -> Tensor:
        return torch.cat(list(decode_video(vae, latents)))

    def there() -> Tensor:
        return vae.decode(latents[None]).sample[0].transpose(0, 1).float()

    flops = counted_flops(here)
    here(), there()  # the warm-up
    return Measured(compare(here, there, repeats, before=rate.sample), flops, rate)
