"""How much memory a call needs, and how to load the model so that it fits. It reads configs, but no weights."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLWan, Cosmos3AVAEAudioTokenizer

from omni_models.cosmos3.checkpoint import read_config
from omni_models.cosmos3.transformer import Cosmos3VFMTransformer
from omni_models.layers.linear import QuantizedLinear
from omni_models.loading.convrot import adopt_convrot, transformer_files
from omni_models.loading.files import CheckpointError, locate, missing_bytes, read_json
from omni_models.loading.keys import COSMOS3_KEYS
from omni_models.runtime import memory
from omni_pipelines.cosmos3.checkpoint import (
    INDEX,
    MODULAR_INDEX,
    OPTIONAL_FILES,
    describe_checkpoint,
    read_index,
    read_scheduler,
)
from omni_pipelines.cosmos3.demand import DemandModel, Weights
from omni_pipelines.cosmos3.plan import Plan, Workload
from omni_pipelines.cosmos3.ways import LAYERS_IN_FLIGHT, DoesNotFitError, Way, fastest_way
from omni_pipelines.kv.sessions import MAX_BYTES
from omni_pipelines.media.defaults_file import ACTION_STATISTICS, default_dtype, read_defaults
from omni_pipelines.media.weights import WEIGHTED
from omni_pipelines.spec.files import PathLike
from omni_pipelines.spec.modes import request_class

CAPTION_TOKENS = 1600
_ADAPTER_RANK = 16
_CONFIGS = ["transformer/config.json", "vae/config.json", "sound_tokenizer/config.json", "scheduler/*"]
_CONFIGS += [INDEX, ACTION_STATISTICS]
_GPU = torch.device("cuda")
_USABLE_SHARE = 0.95  # of free memory. The rest is for gaps between the allocator's blocks, and for libraries.
_CACHED_TEXT_SHARE = 1 / 16  # of a budget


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
        self.folder, self._name = folder, name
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
        stored_dtype = _adopt_files(self.model, folder / "transformer")
        self.dtype: torch.dtype = default_dtype(defaults) or stored_dtype

    @classmethod
    def of(cls, name: PathLike, revision: str | None = None, **hub_options: Any) -> "Estimator":
        return cls(locate(name, _CONFIGS, OPTIONAL_FILES, revision=revision, **hub_options), name)

    @staticmethod
    def free_bytes(device: torch.device) -> int:
        return memory.free_bytes(device)

    def plan(self, mode: str, arguments: Mapping[str, Any]) -> Plan[Any]:
        """As `pipe.plan`, before the model is loaded."""
        module = import_module(f"omni_pipelines.cosmos3.modes.{request_class(mode).kind}")
        pipeline_class = getattr(module, f"Cosmos3{mode.title()}Pipeline")
        return pipeline_class._mode().plan({"prompt": "", **arguments}, self.checkpoint).completed()

    @staticmethod
    def budget(device: torch.device, cap: int | None = None) -> int:
        """The bytes that `device_map="auto"` plans with on this machine."""
        return usable_bytes(memory.free_bytes(device), cap)

    def choose(
        self,
        workload: Workload,
        loading: Loading,
        budget: int,
        device: torch.device = _GPU,
        *,
        uses_reasoner: bool = False,
    ) -> Way:
        """The fastest exact way within `budget` bytes. The device need not be present.

        Args:
            uses_reasoner: The call upsamples its prompt with the text tower, which then has to fit whole.

        Raises:
            DoesNotFitError: If there is none.
        """
        way = self.fastest_way(workload, loading, budget, device)
        if way.peak > budget:
            quantized = None
            if not (loading.quantize or self.is_quantized):
                quantized = self.fastest_way(workload, replace(loading, quantize="int8"), budget, device).peak
            raise DoesNotFitError(way.peak, budget, quantized if quantized and quantized <= budget else None)
        if uses_reasoner and way.streams_text:
            require_room_for_reasoner(self._weights(replace(loading, low_memory=True)), budget)
        return way

    def fastest_way(self, workload: Workload, loading: Loading, budget: int, device: torch.device) -> Way:
        """As `choose`, but if nothing fits this is the leanest way."""
        demand = self._demand_model(loading, device).demand(workload, 0, max_cached_text(budget))
        if not loading.low_memory:
            way = fastest_way(self._weights(loading), demand, budget, may_keep_text=True)
            if not way.streams_text:
                return way
        # Quantized layers wait in the host's memory, which only a CUDA device has apart from its own.
        unstreamable = ("gen_layers.",) if loading.quantize and device.type != "cuda" else ()
        weights = self._weights(replace(loading, low_memory=True), unstreamable)
        return fastest_way(weights, demand, budget, may_keep_text=False)

    def footprint(
        self, workload: Workload, loading: Loading, *, tiled: bool = False, uses_reasoner: bool = False
    ) -> Footprint:
        """With the generation tower resident on a GPU.

        `tiled` counts on the VAE's fallback to tiles, and `uses_reasoner` on upsampling with the text tower.
        """
        weights = self._weights(loading)
        text = LAYERS_IN_FLIGHT * weights.text_layer if loading.low_memory else weights.text_tower
        towers = text + weights.layers * weights.layer
        if uses_reasoner:  # A streamed text tower takes the other tower's place.
            towers = max(towers, weights.text_tower)
        demand = self._demand_model(loading, _GPU).demand(workload, 0, MAX_BYTES)
        return Footprint(weights.fixed + towers, demand.most(tiled=tiled))

    def usual_workload(self, mode: str | None = None) -> Workload:
        """That of the mode's default call. For a mode that needs inputs, it is the default image's or video's."""
        for kind in filter(None, (mode, "image", "video")):
            with suppress(ValueError), warnings.catch_warnings(action="ignore"):
                return self.plan(kind, {}).workload
        return Workload(832, 480)

    def training_footprint(
        self, workload: Workload, loading: Loading, text_cache_bytes: int, *, recomputes: bool
    ) -> Footprint:
        """For a batch without guidance, and an adapter of NVIDIA's recipe. Validation images have the same size."""
        spec, itemsize = self.model.spec, loading.dtype.itemsize
        layers, tokens = spec.num_hidden_layers, workload.tokens(self.checkpoint)
        text_tokens = workload.samples * CAPTION_TOKENS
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

    @property
    def download_bytes(self) -> int | None:
        """The size of the weights that the Hub's cache still lacks, or None for a local checkpoint."""
        return missing_bytes(str(self._name), self.folder, [f"{part}/*.safetensors*" for part in WEIGHTED])

    @property
    def is_quantized(self) -> bool:
        """Whether the files are, as FP8 and ConvRot ones."""
        return self.model.has_quantized_weights

    def _weights(self, loading: Loading, unstreamable: tuple[str, ...] = ()) -> Weights:
        """A streamed text tower is never quantized."""
        quantized = ("gen_layers.",) if loading.low_memory else ("gen_layers.", "text_layers.")
        # `.to(dtype)` leaves these as they are.
        unconverted = {*self.model.time_embedder.parameters()}
        for module in self.model.modules():
            if isinstance(module, QuantizedLinear):
                unconverted.update(module.parameters())

        def size(name: str, weight: torch.Tensor) -> int:
            if loading.quantize and name.startswith(quantized) and weight.ndim == 2:
                return weight.numel() + len(weight) * torch.float32.itemsize  # Each output has a scale.
            return weight.nbytes if weight in unconverted else weight.numel() * loading.dtype.itemsize

        return Weights.of(self.model, [self.vae], size, unstreamable)

    def _demand_model(self, loading: Loading, device: torch.device) -> DemandModel:
        sound = self.sound_tokenizer
        return DemandModel(
            checkpoint=self.checkpoint,
            spec=self.model.spec,
            vae_config=self.vae.config,
            vae_values=self.vae.num_parameters(),
            dtype=loading.dtype,
            vae_dtype=loading.dtype,
            device=device,
            sound_config=sound.config if sound else None,
            unloaded_sound_bytes=sound.num_parameters() * loading.dtype.itemsize if sound else 0,
            is_quantized=bool(loading.quantize) or self.is_quantized,
        )

    @cached_property
    def sound_tokenizer(self) -> Cosmos3AVAEAudioTokenizer | None:
        path = self.folder / "sound_tokenizer/config.json"
        with torch.device("meta"), warnings.catch_warnings(action="ignore", category=FutureWarning):
            return Cosmos3AVAEAudioTokenizer.from_config(read_json(path)) if path.exists() else None


def usable_bytes(free: int, cap: int | None) -> int:
    usable = int(_USABLE_SHARE * free)
    return usable if cap is None else min(usable, cap)


def max_cached_text(budget: int) -> int:
    return min(MAX_BYTES, int(_CACHED_TEXT_SHARE * budget))


def require_room_for_reasoner(weights: Weights, budget: int) -> None:
    if (needed := weights.fixed + weights.text_tower) > budget:
        advice = "Upsampling needs the whole text tower. Give `upsample` a smaller language model instead."
        raise DoesNotFitError(needed, budget, advice=advice)


def _adopt_files(model: Cosmos3VFMTransformer, folder: Path) -> torch.dtype:
    """Gives the model the layers that its files hold, and returns their dtype. Before a download the config says."""
    with suppress(CheckpointError, KeyError):  # Loading reports any fault.
        files = transformer_files(folder)
        adopt_convrot(model, files, COSMOS3_KEYS)
        return files.dtype_of("embed_tokens.weight")
    config = read_json(folder / "config.json")
    return getattr(torch, config.get("dtype") or config.get("torch_dtype") or "bfloat16")
