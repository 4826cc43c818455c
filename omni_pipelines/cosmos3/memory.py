"""How much memory a call needs, and how to load the model so that it fits. It reads configs, but no weights."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLWan

from omni_models.cosmos3.checkpoint import TEXT_PARTS, read_config
from omni_models.cosmos3.transformer import Cosmos3VFMTransformer
from omni_models.loading.files import CheckpointError, WeightFiles, locate, read_json
from omni_models.runtime import memory
from omni_pipelines.cosmos3.checkpoint import (
    INDEX,
    MODULAR_INDEX,
    OPTIONAL_FILES,
    describe_checkpoint,
    read_index,
    read_scheduler,
)
from omni_pipelines.cosmos3.plan import Plan, Workload
from omni_pipelines.media.defaults_file import ACTION_STATISTICS, default_dtype, read_defaults
from omni_pipelines.spec.files import PathLike
from omni_pipelines.spec.modes import request_class

_CAPTION_TOKENS = 1600
_ADAPTER_RANK = 16
_LAYERS_IN_FLIGHT = ("text_layers.0.", "text_layers.1.")  # A streamed layer runs while the next is fetched.
_CONFIGS = ["transformer/config.json", "vae/config.json", "scheduler/*", INDEX, ACTION_STATISTICS]


@dataclass(frozen=True)
class Loading:
    """The options of `from_pretrained` that decide how much memory the weights take."""

    dtype: torch.dtype
    low_memory: bool = False
    quantize: str | None = None


@dataclass(frozen=True)
class Footprint:
    weights: int  # bytes
    working: int

    @property
    def total(self) -> int:
        return self.weights + self.working


class Estimator:
    """Estimates from the configs of the checkpoint in `folder`."""

    def __init__(self, folder: Path, name: PathLike) -> None:
        self.folder = folder
        with torch.device("meta"):
            self.vae = AutoencoderKLWan.from_config(read_json(folder / "vae/config.json"))
            self.model = Cosmos3VFMTransformer(**read_config(folder / "transformer").model_dump())

        has_index = (folder / INDEX).exists() or (folder / MODULAR_INDEX).exists()
        index = read_index(folder) if has_index else {}
        scheduler = read_scheduler(folder / "scheduler", index) if (folder / "scheduler").exists() else None
        defaults = read_defaults(folder, name)
        configs = (self.model.spec, self.vae.config, scheduler, index)
        sound_library, *_ = index.get("sound_tokenizer") or [None]
        negative = ""  # The estimate allows for any text.
        self.checkpoint = describe_checkpoint(*configs, defaults, negative, has_sound_tokenizer=bool(sound_library))
        self.dtype: torch.dtype = default_dtype(defaults) or _stored_dtype(folder / "transformer")

    @classmethod
    def of(cls, name: PathLike, revision: str | None = None) -> "Estimator":
        return cls(locate(name, _CONFIGS, OPTIONAL_FILES, revision=revision), name)

    @staticmethod
    def free_bytes(device: torch.device) -> int:
        return memory.free_bytes(device)

    def plan(self, mode: str, arguments: Mapping[str, Any]) -> Plan[Any]:
        """As `pipe.plan`, before the model is loaded."""
        module = import_module(f"omni_pipelines.cosmos3.modes.{request_class(mode).kind}")
        pipeline_class = getattr(module, f"Cosmos3{mode.title()}Pipeline")
        return pipeline_class._mode().plan({"prompt": "", **arguments}, self.checkpoint)

    def footprint(
        self, workload: Workload, loading: Loading, *, tiled: bool = False, uses_reasoner: bool = False
    ) -> Footprint:
        """`tiled` counts on the VAE's fallback to tiles, and `uses_reasoner` on upsampling with the text tower."""
        spec, itemsize = self.model.spec, loading.dtype.itemsize
        weights = self._transformer_bytes(loading)
        if uses_reasoner and loading.low_memory:  # The text tower, never quantized, takes the other tower's place.
            text_tower = [weight for name, weight in self.model.named_parameters() if name.startswith(TEXT_PARTS)]
            weights = max(weights, sum(_stored_bytes(weight, loading.dtype) for weight in text_tower))
        weights += itemsize * sum(weight.numel() for weight in self.vae.parameters())

        return Footprint(weights, workload.working_bytes(self.checkpoint, spec, self.vae, itemsize, tiled=tiled))

    def training_footprint(
        self, workload: Workload, loading: Loading, text_cache_bytes: int, *, recomputes: bool
    ) -> Footprint:
        """For a batch without guidance, and an adapter of NVIDIA's recipe. Validation images have the same size."""
        spec, itemsize = self.model.spec, loading.dtype.itemsize
        layers, tokens = spec.num_hidden_layers, workload.tokens(self.checkpoint)
        text_tokens = workload.samples * _CAPTION_TOKENS
        kv_bytes_per_token = 2 * spec.num_key_value_heads * spec.head_dim * itemsize
        # A layer keeps these for its backward pass, some of them in float32.
        layer_bytes = tokens * (4 * spec.intermediate_size * itemsize + 12 * spec.hidden_size * 4)
        layer_bytes += (text_tokens + tokens) * kv_bytes_per_token
        activations = layers * layer_bytes
        if recomputes:  # Only each layer's input is kept.
            activations = layers * tokens * spec.hidden_size * itemsize + 2 * layer_bytes
        step = activations + 2 * layers * text_tokens * kv_bytes_per_token  # Each text is there alone, and joined.

        validation = self.footprint(Workload(workload.width, workload.height), loading)
        projected = spec.head_dim * (spec.num_attention_heads + spec.num_key_value_heads)
        adapter_values = layers * _ADAPTER_RANK * (4 * spec.hidden_size + 2 * projected)
        adapter = 16 * adapter_values  # in float32, with gradients and Adam's two averages
        return Footprint(validation.weights + adapter, text_cache_bytes + max(step, validation.working))

    def ways_to_load(self, asked: Loading, *, may_change_dtype: bool) -> list[Loading]:
        """What was asked for, and then ever leaner ways: first streaming the text tower, then bfloat16."""
        dtypes = [asked.dtype]
        if may_change_dtype and asked.dtype == torch.float32:
            dtypes.append(torch.bfloat16)
        streaming = [True] if asked.low_memory else [False, True]
        return [Loading(dtype, low_memory, asked.quantize) for dtype in dtypes for low_memory in streaming]

    def _transformer_bytes(self, loading: Loading) -> int:
        total = 0
        for name, weight in self.model.named_parameters():
            if loading.low_memory and name.startswith(TEXT_PARTS) and not name.startswith(_LAYERS_IN_FLIGHT):
                continue
            if loading.quantize and "_layers." in name and weight.ndim == 2:
                total += weight.numel() + len(weight) * torch.float32.itemsize  # Each output has a scale.
            else:
                total += _stored_bytes(weight, loading.dtype)
        return total


def _stored_dtype(folder: Path) -> torch.dtype:
    """That of the weights if they are there, and before their download what the config states."""
    with suppress(CheckpointError, KeyError):
        return WeightFiles(folder, strip="model.").dtype_of("embed_tokens.weight")
    config = read_json(folder / "config.json")
    return getattr(torch, config.get("dtype") or config.get("torch_dtype") or "bfloat16")


def _stored_bytes(weight: torch.Tensor, dtype: torch.dtype) -> int:
    is_fp8 = weight.dtype.itemsize == 1
    return weight.numel() * (1 if is_fp8 else dtype.itemsize)
