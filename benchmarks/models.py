"""One set of random weights behind both pipelines: in a checkpoint folder, or in a GPU's memory."""

import atexit
import shutil
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NamedTuple

import diffusers
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from benchmarks.configs import QUARTER, SCHEDULER, SMALL_VAE
from omni_models.cosmos3.transformer import Cosmos3VFMTransformer
from omni_models.loading.files import BUILTIN, WEIGHTS, write_json
from omni_models.loading.keys import COSMOS3_KEYS
from omni_pipelines import Cosmos3ImagePipeline

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
OFFLINE_TOKENIZER = str(BUILTIN / "mini/text_tokenizer")
_SHARD_BYTES = 4 * 10**9


class Pair(NamedTuple):
    ours: Cosmos3ImagePipeline
    theirs: diffusers.Cosmos3OmniPipeline


def load_tokenizer(name: str) -> PreTrainedTokenizerFast:
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.add_tokens(["<|vision_start|>"], special_tokens=True)
    return tokenizer


def write_checkpoint(folder: Path, config: dict[str, Any], vae_config: dict[str, Any], tokenizer: str) -> None:
    """Writes random bfloat16 weights in the published layout, shard by shard, so they need not fit in memory."""
    with torch.device("meta"):
        transformer = diffusers.Cosmos3OmniTransformer(**config)
    shapes = {key: weight.shape for key, weight in transformer.state_dict().items()}
    if (needed := 2 * sum(shape.numel() for shape in shapes.values()) + 2**32) > shutil.disk_usage(folder).free:
        sys.exit(f"This needs {needed / 2**30:.0f} GiB of free disk in {folder.parent}. TMPDIR chooses another place.")
    parts = {"vae": build_vae(vae_config, "cpu", torch.bfloat16), "text_tokenizer": load_tokenizer(tokenizer)}
    parts["scheduler"] = diffusers.UniPCMultistepScheduler(**SCHEDULER)
    index: dict[str, Any] = {"_class_name": "Cosmos3OmniPipeline", "enable_safety_checker": False}
    for name, part in (parts | {"transformer": transformer}).items():
        (part.save_config if name == "transformer" else part.save_pretrained)(folder / name)
        index[name] = ["transformers" if name == "text_tokenizer" else "diffusers", type(part).__name__]
    write_json(folder / "model_index.json", index)
    _write_random_weights(folder / "transformer", shapes)


def _write_random_weights(folder: Path, shapes: dict[str, torch.Size]) -> None:
    count = min(2**24, sum(shape.numel() for shape in shapes.values()))  # Drawing 15 billion would take minutes.
    pool = (0.02 * torch.randn(count)).bfloat16()
    homes: dict[str, str] = {}
    shard: dict[str, torch.Tensor] = {}
    for number, (key, shape) in enumerate(shapes.items()):
        values = pool.roll(7919 * number).repeat(-(-shape.numel() // len(pool)))
        shard[key] = values[: shape.numel()].view(shape) + ("norm" in key)
        if sum(weight.nbytes for weight in shard.values()) > _SHARD_BYTES or number == len(shapes) - 1:
            save_file(shard, folder / (name := f"{WEIGHTS}-{number:05}.safetensors"))
            homes, shard = homes | dict.fromkeys(shard, name), {}
    write_json(folder / f"{WEIGHTS}.safetensors.index.json", {"metadata": {}, "weight_map": homes})


@cache
def quarter_checkpoint(tokenizer: str) -> Path:
    """A temporary folder, which is written at the first call and removed when the process ends."""
    folder = Path(mkdtemp())
    atexit.register(shutil.rmtree, folder)
    write_checkpoint(folder, QUARTER, SMALL_VAE, tokenizer)
    return folder


def load_ours(folder: Path, dtype: torch.dtype, **options: Any) -> Cosmos3ImagePipeline:
    return _quiet_and_cold(Cosmos3ImagePipeline.from_pretrained(folder, torch_dtype=dtype, **options))


def load_diffusers(folder: Path, dtype: torch.dtype) -> diffusers.Cosmos3OmniPipeline:
    diffusers.utils.logging.disable_progress_bar()
    pipeline = diffusers.Cosmos3OmniPipeline.from_pretrained(folder, dtype=dtype)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def load_pair(folder: Path, dtype: torch.dtype) -> Pair:
    """Each side loads the checkpoint as its users do."""
    return Pair(load_ours(folder, dtype), load_diffusers(folder, dtype))


def _quiet_and_cold(pipeline: Cosmos3ImagePipeline) -> Cosmos3ImagePipeline:
    pipeline.set_progress_bar_config(disable=True)
    pipeline.sessions.limit(max_bytes=0)  # No call finds its text in the cache.
    return pipeline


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
    """Both sides share one copy of the weights, which is made on the device. On a CPU, use `load_pair`."""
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
    stock = diffusers.Cosmos3OmniPipeline(theirs, tokenizer, vae, scheduler, enable_safety_checker=False)
    stock.set_progress_bar_config(disable=True)
    return Pair(_quiet_and_cold(ours), stock)
