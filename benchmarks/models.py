"""One set of random weights behind both pipelines."""

from typing import Any

import diffusers
import torch
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from benchmarks.configs import SCHEDULER
from omni_models import Cosmos3VFMTransformer
from omni_models.cosmos3.keys import published_key
from omni_pipelines import Cosmos3ImagePipeline

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load_tokenizer(name: str) -> PreTrainedTokenizerFast:
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.add_tokens(["<|vision_start|>"], special_tokens=True)
    return tokenizer


def build_pair(
    config: dict[str, Any],
    vae_config: dict[str, Any],
    tokenizer: PreTrainedTokenizerFast,
    device: str,
    dtype: torch.dtype,
) -> tuple[Cosmos3ImagePipeline, diffusers.Cosmos3OmniTransformer]:
    torch.manual_seed(0)
    with torch.device(device):
        theirs = diffusers.Cosmos3OmniTransformer(**config).eval().requires_grad_(False)
        vae = diffusers.AutoencoderKLWan(**vae_config).eval().requires_grad_(False)
    for name, weight in [*theirs.named_parameters(), *vae.named_parameters()]:
        if not name.startswith("time_embedder"):  # as `from_pretrained` does; `.to()` would round RoPE's frequencies
            weight.data = weight.data.to(dtype)
    with torch.device("meta"):
        transformer = Cosmos3VFMTransformer(**config)
    weights = theirs.state_dict()
    transformer.load_state_dict({key: weights[published_key(key)] for key in transformer.state_dict()}, assign=True)
    scheduler = diffusers.UniPCMultistepScheduler(**SCHEDULER)
    ours = Cosmos3ImagePipeline(transformer.eval(), tokenizer, vae, scheduler, enable_safety_checker=False)
    ours.set_progress_bar_config(disable=True)
    ours.sessions.limit(max_bytes=0)  # every call starts cold
    return ours, theirs
