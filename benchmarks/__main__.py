"""Times each row beside diffusers, in turns and after a warm-up, and checks that the outputs agree."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

import torch
import tyro
from diffusers import AutoencoderKLWan
from torch import Tensor

from benchmarks import configs
from benchmarks.captions import caption_of_length
from benchmarks.floor import counted_flops, denoising_flops, matmul_rate
from benchmarks.models import TOKENIZER, build_pair, load_tokenizer
from omni_models.wan_vae import decode_images
from omni_pipelines.comparison import compare
from omni_pipelines.media.text_files import read_text

CUBE, FLAWS = "A red cube on a white table, studio lighting.", "blurry, distorted"


@dataclass(frozen=True)
class Row:
    width: int
    height: int
    caption: bool = True  # 1,550 tokens, or else the cube
    steps: int = 35
    full_size: bool = False  # Nano in bfloat16 on a GPU, decode included; or else `quarter` in float32 on the CPU


ROWS = {
    "short": Row(256, 256, caption=False),
    "caption": Row(832, 480),
    "gpu-256p": Row(320, 192, full_size=True),
    "gpu-480p": Row(832, 480, full_size=True),
    "gpu-720p": Row(1280, 720, full_size=True),
}
Name = Literal["short", "caption", "decode", "gpu-256p", "gpu-480p", "gpu-720p"]


@cache
def _pair(tokenizer: str, full_size: bool) -> tuple[Any, Callable[..., Any]]:
    if full_size:
        return build_pair(configs.NANO, configs.VAE, load_tokenizer(tokenizer), "cuda", torch.bfloat16)
    return build_pair(configs.QUARTER, configs.SMALL_VAE, load_tokenizer(tokenizer), "cpu", torch.float32)


def _denoising(row: Row, tokenizer: str, caption: Path | None, repeats: int) -> str:
    ours, theirs = _pair(tokenizer, row.full_size)
    prompt = CUBE
    if row.caption:
        prompt = read_text(caption) if caption else caption_of_length(ours.text_tokenizer, 1550)
    arguments = {"prompt": prompt, "negative_prompt": FLAWS, "width": row.width, "height": row.height}
    arguments |= {"guidance_scale": 6.0, "output_type": "pt" if row.full_size else "latent"}

    def here(steps: int, **changes: Any) -> Any:
        return ours(**arguments | changes, num_inference_steps=steps, seed=0, recipe="diffusers")

    def there(steps: int) -> Tensor:
        return theirs(**arguments, num_inference_steps=steps, num_frames=1, generator=torch.Generator().manual_seed(0))

    both, wanted = here(2).stats.text_tokens_computed, here(1, guidance_scale=1).stats.text_tokens_computed
    there(2)
    result = compare(lambda: here(row.steps)[0], partial(there, row.steps), repeats)
    media_tokens = math.ceil(row.width / 32) * math.ceil(row.height / 32)
    flops = denoising_flops(ours.transformer.spec, [wanted, both - wanted], media_tokens, row.steps)
    return f"{result}; {_floor(flops, result.ours, ours.device.type, ours.dtype)}"


def _decode(repeats: int) -> str:
    torch.manual_seed(0)
    vae, latents = AutoencoderKLWan(**configs.VAE).eval().requires_grad_(False), torch.randn(1, 48, 1, 12, 20)
    here = partial(decode_images, vae, latents)

    def there() -> Tensor:
        return vae.decode(latents).sample[:, :, 0]

    flops, _ = counted_flops(here), there()
    result = compare(here, there, repeats)
    return f"{result}; {_floor(flops, result.ours, 'cpu', torch.float32)}"


def _floor(flops: float, seconds: list[float], device: str, dtype: torch.dtype) -> str:
    rate = matmul_rate(device, dtype)
    share = flops / rate / statistics.median(seconds)
    return f"floor {flops / rate:.3g} s at {rate / 1e9:.0f} GFLOP/s, and we run at {share:.0%} of its speed"


def main(
    rows: tyro.conf.Positional[tuple[Name, ...]] = ("short", "caption", "decode"),
    repeats: int = 3,
    caption: Path | None = None,
    tokenizer: str = TOKENIZER,
) -> None:
    """Time rows against diffusers. Use an otherwise idle machine.

    Args:
        rows: See docs/performance.md.
        repeats: Timed runs of each side.
        caption: A file to use in place of the built-in 1,550-token caption.
        tokenizer: A Hub id, or a folder for a machine with no network.
    """
    for name in rows:
        report = _decode(repeats) if name == "decode" else _denoising(ROWS[name], tokenizer, caption, repeats)
        print(f"{name}: {report}", flush=True)


tyro.cli(main)
