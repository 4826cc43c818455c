"""How much memory a job needs, computed from the checkpoint's configs alone."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLWan
from pydantic import ValidationError

from omni_models import CheckpointError, Cosmos3VFMTransformer
from omni_models.checkpoint import locate, read_json
from omni_models.cosmos3.weights import TEXT_PARTS
from omni_models.wan_vae import decode_bytes
from omni_pipelines.cosmos3.inputs.recipes import DEFAULT_RECIPE, find_recipe
from omni_pipelines.defaults import DEFAULTS, read_defaults
from omni_pipelines.media.files import PathLike

TEXT_TOKENS = 4500  # a long caption and NVIDIA's negative prompt
_TILE_PIXELS = 256 * 256
_LAYERS_IN_FLIGHT = ("text_layers.0.", "text_layers.1.")  # A streamed layer runs while the next is fetched.


@dataclass(frozen=True)
class Footprint:
    weights: int  # bytes
    working: int

    @property
    def total(self) -> int:
        return self.weights + self.working


class Estimator:
    def __init__(self, transformer: dict[str, Any], vae: dict[str, Any], folder: Path | None = None) -> None:
        with torch.device("meta"):
            self.model, self.vae = Cosmos3VFMTransformer(**transformer), AutoencoderKLWan.from_config(vae)
        self.defaults = read_defaults(folder) if folder else None
        stated = transformer.get("dtype") or transformer.get("torch_dtype") or "bfloat16"
        self.dtype: torch.dtype = (self.defaults and self.defaults.dtype) or getattr(torch, stated)

    @classmethod
    def of(cls, name: PathLike) -> "Estimator":
        folder = locate(name, ["transformer/config.json", "vae/config.json", DEFAULTS])
        try:
            return cls(read_json(folder / "transformer/config.json"), read_json(folder / "vae/config.json"), folder)
        except ValidationError as error:
            raise CheckpointError(f"{folder / 'transformer/config.json'} cannot be used: {error}") from error

    def shape(self, mode: str, given: dict[str, Any]) -> tuple[int, int, int]:
        """Width, height and frames, with the default recipe's for what is not `given`."""
        recipe, kind = find_recipe(DEFAULT_RECIPE), "image" if mode == "image" else "video"
        edge = recipe.family_defaults["edge"][kind] if self.model.spec.is_edge else {}
        chosen = {**recipe.defaults[kind], **edge, **getattr(self.defaults, kind, {}), **given}
        return chosen["width"], chosen["height"], chosen.get("num_frames", 1)

    def __call__(
        self,
        shape: tuple[int, int, int],
        dtype: torch.dtype | None = None,
        *,
        low_memory: bool = False,
        quantize: str | None = None,
        tiled: bool = False,
        samples: int = 1,
        reasoner: bool = False,
    ) -> Footprint:
        """With guidance. A streamed `reasoner` takes the generation tower's place, and is never quantized."""
        spec, config, size = self.model.spec, self.vae.config, (dtype or self.dtype).itemsize
        width, height, frames = shape
        weights = text_tower = 0
        for key, weight in self.model.named_parameters():
            stored = 1 if weight.dtype.itemsize == 1 else size
            text_tower += weight.numel() * stored * key.startswith(TEXT_PARTS)
            if not (low_memory and key.startswith(TEXT_PARTS)) or key.startswith(_LAYERS_IN_FLIGHT):
                weights += weight.numel() * (1 if quantize and "_layers." in key and weight.ndim == 2 else stored)
        weights = max(weights, text_tower if reasoner and low_memory else 0)
        weights += size * sum(map(torch.numel, self.vae.parameters()))
        side = config.scale_factor_spatial * spec.latent_patch_size
        latent_frames = (frames - 1) // config.scale_factor_temporal + 1
        media = 2 * samples * math.ceil(width / side) * math.ceil(height / side) * latent_frames
        per_token = 3 * spec.intermediate_size + 4 * spec.hidden_size + 4 * spec.num_attention_heads * spec.head_dim
        text_kv = TEXT_TOKENS * spec.num_hidden_layers * 2 * spec.num_key_value_heads * spec.head_dim
        decode = decode_bytes(
            config, min(width * height, _TILE_PIXELS) if tiled else width * height, size, clip=frames > 1
        )
        # Text K/V is there twice: for the call, and in the store for the next.
        return Footprint(weights, 2 * text_kv * size + max(max(media, TEXT_TOKENS) * per_token * size, decode))


def gib(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
