"""One set of random weights behind both pipelines."""

from collections.abc import Callable
from typing import Any, NamedTuple

import diffusers
import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from benchmarks.configs import SCHEDULER
from omni_models import Cosmos3VFMTransformer
from omni_models.loading.files import BUILTIN
from omni_models.loading.keys import COSMOS3_KEYS
from omni_pipelines import Cosmos3ImagePipeline

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
OFFLINE_TOKENIZER = str(BUILTIN / "mini/text_tokenizer")


class Pair(NamedTuple):
    ours: Cosmos3ImagePipeline
    stock_transformer: diffusers.Cosmos3OmniTransformer


def load_tokenizer(name: str) -> PreTrainedTokenizerFast:
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.add_tokens(["<|vision_start|>"], special_tokens=True)
    return tokenizer


def _with_random_weights(build: Callable[[], Any], device: str, dtype: torch.dtype) -> Any:
    """Each weight is cast as it is made, since Nano takes 64 GB in float32. RoPE's frequencies stay float32."""

    def cast(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
        return nn.Parameter(weight.data.to(dtype))

    torch.manual_seed(0)
    with torch.device(device), register_module_parameter_registration_hook(cast):
        return build().eval().requires_grad_(False)


def build_vae(config: dict[str, Any], device: str, dtype: torch.dtype) -> diffusers.AutoencoderKLWan:
    return _with_random_weights(lambda: diffusers.AutoencoderKLWan(**config), device, dtype)


def build_pair(
    config: dict[str, Any],
    vae_config: dict[str, Any],
    tokenizer: PreTrainedTokenizerFast,
    device: str,
    dtype: torch.dtype,
) -> Pair:
    theirs = _with_random_weights(lambda: diffusers.Cosmos3OmniTransformer(**config), device, dtype)
    theirs.time_embedder.float()  # as `from_pretrained` keeps it
    with torch.device("meta"):
        transformer = Cosmos3VFMTransformer(**config).eval().requires_grad_(False)
    # Both models hold the same parameters, so there is still one copy when a GPU packs ours for fused products.
    weights = theirs.state_dict(keep_vars=True)
    transformer.load_state_dict(
        {key: weights[COSMOS3_KEYS.published(key)] for key in transformer.state_dict()}, assign=True
    )

    vae, scheduler = build_vae(vae_config, device, dtype), diffusers.UniPCMultistepScheduler(**SCHEDULER)
    ours = Cosmos3ImagePipeline(transformer.to(device), tokenizer, vae, scheduler, enable_safety_checker=False)
    ours.set_progress_bar_config(disable=True)
    ours.sessions.limit(max_bytes=0)  # every call starts cold
    return Pair(ours, theirs)
