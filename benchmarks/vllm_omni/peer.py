"""vLLM-Omni's own Cosmos3 transformer in a denoising loop. Call `import_for_cpu` first.

The loop is its sequential guidance: two forward passes a step, with a text cache for each. The prompt templates and the
scheduler come from diffusers, so that both sides do the same job.
"""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from benchmarks.models import load_diffusers
from omni_models.loading.files import WeightFiles, read_json

_FPS = 24.0


class Peer:
    def __init__(self, folder: Path, dtype: torch.dtype, *, compiled: bool = False) -> None:
        self.dtype = dtype
        self.stock = load_diffusers(folder, torch.bfloat16)  # Its weights stay in their files, unused.
        self.transformer = _load_transformer(folder / "transformer", dtype)
        if compiled:
            _compile(self.transformer)

    @torch.inference_mode()
    def __call__(
        self, latents: Tensor, num_inference_steps: int, guidance_scale: float, **prompts_and_size: Any
    ) -> Tensor:
        branches = [_Branch(self.transformer, ids) for ids in self.stock.tokenize_prompt(**prompts_and_size)]
        scheduler = self.stock.scheduler
        scheduler.set_timesteps(num_inference_steps)
        for timestep in scheduler.timesteps:
            positive, negative = (branch.velocity(latents.to(self.dtype), timestep) for branch in branches)
            guided = negative + guidance_scale * (positive - negative)
            latents = scheduler.step(guided, timestep, latents).prev_sample
        return latents


class _Branch:
    """One prompt and its text cache. The transformer holds one cache at a time, so the branches swap theirs in."""

    def __init__(self, transformer: Any, token_ids: list[int]) -> None:
        self.transformer = transformer
        self.token_ids = torch.tensor([token_ids])
        self.mask = torch.ones_like(self.token_ids)
        self.cache = (None, None)

    def velocity(self, latents: Tensor, timestep: Tensor) -> Tensor:
        model = self.transformer
        model.cached_kv, model.cached_freqs_gen = self.cache
        velocity = model(latents, timestep[None], self.token_ids, self.mask, tuple(latents.shape[2:]), fps=_FPS)
        self.cache = (model.cached_kv, model.cached_freqs_gen)
        return velocity.float()


def _load_transformer(folder: Path, dtype: torch.dtype) -> Any:
    from vllm_omni.diffusion.models.cosmos3.pipeline_cosmos3 import Cosmos3OmniDiffusersPipeline
    from vllm_omni.diffusion.models.cosmos3.transformer_cosmos3 import Cosmos3VFMTransformer

    config = read_json(folder / "config.json")
    audio = {key: config[key] for key in ("sound_gen", "sound_dim", "sound_latent_fps")}
    model = Cosmos3VFMTransformer(SimpleNamespace(tf_model_config=config, dtype=dtype), **audio)
    for parameter in model.parameters():  # The buffers are left alone, so RoPE's frequencies stay float32.
        parameter.data = parameter.data.to(dtype)

    files = WeightFiles(folder)
    weights = {}
    for key, weight in files.read(files.shapes).items():
        if name := Cosmos3OmniDiffusersPipeline._remap_ckpt_key(key):
            weights[name.removeprefix("transformer.")] = weight
    model.load_state_dict(weights)
    model.eval().post_load_weights()
    return model


def _compile(transformer: Any) -> None:
    """As its model runner does by default: each generation layer is compiled at its first call, for dynamic shapes."""
    from vllm_omni.diffusion.compile import regionally_compile
    from vllm_omni.diffusion.data import OmniDiffusionConfig

    regionally_compile(transformer, dynamic=OmniDiffusionConfig.diffusion_compile_dynamic)
