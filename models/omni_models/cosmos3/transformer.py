"""Cosmos3's two towers. The text tower runs once per text; only the generation tower runs on every step."""

import math
import os
from collections.abc import Callable, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any, Self

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.loaders import PeftAdapterMixin
from pydantic import ValidationError
from torch import Tensor, nn

from omni_models import checkpoint
from omni_models.compiling import CompiledLayers
from omni_models.cosmos3 import positions, streaming, weights
from omni_models.cosmos3.config import Cosmos3Config
from omni_models.cosmos3.embeddings import DomainLinear, TimeEmbedder, patchify, unpatchify
from omni_models.cosmos3.fixed import FixedStack
from omni_models.cosmos3.inputs import (
    Branch,
    MediaTables,
    Segment,
    Text,
    TextKV,
    joined,
    length_of,
    real_texts,
    text_lengths,
)
from omni_models.cosmos3.media_attention import BranchRows, MediaAttention, StackInput, if_approximate
from omni_models.cosmos3.parallel import require_divisible, run_shared
from omni_models.cosmos3.text_pass import read_texts
from omni_models.decoder import RMSNorm, Rope, decoder_stack, join, run_layers
from omni_models.projections import Linear
from omni_models.ranks import Parallelism, Ranks


class Cosmos3VFMTransformer(ModelMixin, ConfigMixin, PeftAdapterMixin):
    """The generator of Cosmos3 Nano, Super and Edge, for inference. It takes the keys of `config.json`."""

    config_name = "config.json"
    _no_split_modules = ["DecoderLayer"]
    _keep_in_fp32_modules = ["time_embedder"]

    def __init__(self, **config: Any) -> None:
        super().__init__()
        self.spec = spec = Cosmos3Config(**config)
        self.register_to_config(**spec.model_dump(exclude={"quantization_config"}))
        self.step_cache: Any = None  # a setting that pipelines read; the history of a call is theirs to keep
        self.text_source: streaming.TextSource | None = None  # with `low_memory`
        self.fixed: FixedStack | None = None  # with `compile` or CUDA graphs
        self.attention_backend: str | None = None  # one of diffusers', in place of our own choice
        self.ranks: Ranks | None = None  # with `parallel`
        self.shards: streaming.ShardedLayers | None = None
        width = spec.hidden_size
        self.embed_tokens = nn.Embedding(spec.vocab_size, width)
        self.text_layers = decoder_stack(spec.tower(text=True))
        self.norm = RMSNorm(width, spec.rms_norm_eps)
        self.lm_head = Linear(width, spec.vocab_size, bias=False)
        self.time_embedder = TimeEmbedder(width)
        self.proj_in = Linear(spec.patch_latent_dim, width)
        self.gen_layers = decoder_stack(spec.tower(text=False))
        self.norm_moe_gen = RMSNorm(width, spec.rms_norm_eps)
        self.proj_out = Linear(width, spec.patch_latent_dim)
        if spec.sound_gen and spec.sound_dim:
            self.audio_proj_in = Linear(spec.sound_dim, width)
            self.audio_proj_out = Linear(width, spec.sound_dim)
            self.audio_modality_embed = nn.Parameter(torch.zeros(width))
        if spec.action_gen and spec.action_dim:
            self.action_proj_in = DomainLinear(spec.action_dim, width, spec.num_embodiment_domains)
            self.action_proj_out = DomainLinear(width, spec.action_dim, spec.num_embodiment_domains)
            self.action_modality_embed = nn.Parameter(torch.zeros(width))

    @torch.no_grad()
    def forward(
        self,
        branches: Sequence[Branch],
        timesteps: Tensor,
        *,
        stack: Callable[[StackInput], Tensor] | None = None,
        fp8_products: bool = False,
    ) -> list[list[Tensor | None]]:
        """Predict velocities at `timesteps` ([batch] or [1], from 0 to 1000), filling each branch's cache as needed.

        Returns, for each branch and segment, float32 in the shape of its latents, or None if every frame is clean.
        A step cache passes its own `stack`, which calls `_gen_stack` for the samples that it does not skip.
        """
        inputs = self._gen_preprocess(branches, timesteps)
        inputs.attend.fp8_products = fp8_products
        return self._gen_postprocess((stack or self._gen_stack)(inputs), branches)

    def _gen_preprocess(self, branches: Sequence[Branch], timesteps: Tensor) -> StackInput:
        """Bring each cache up to date and embed the media. With full caches, nothing is read from the device."""
        cached = self._fill_caches(branches)
        time = self.time_embedder(timesteps.float() * self.spec.timestep_scale)[:, None, None].to(self.dtype)
        tokens = [join([self._embed(segment, time) for segment in branch.segments], 1) for branch in branches]
        rope = Rope(*map(join, zip(*(tables.rope for _, tables in cached), strict=True)))
        rows = []
        for (text, _), part, branch in zip(cached, tokens, branches, strict=True):
            spans = tuple((text.offset + start, length) for start, length in text.spans)
            rows.append(BranchRows(spans, part.shape[1], branch.control_weights))
        attend = MediaAttention(text.whole or text.layers, rows, backend=self.attention_backend)
        return StackInput(join([part.flatten(0, 1) for part in tokens]), rope, attend)

    def _gen_stack(self, inputs: StackInput) -> Tensor:
        hidden_states = run_shared(self.ranks, self._own_layers, inputs) if self.ranks else self._own_layers(inputs)
        return self.norm_moe_gen(hidden_states)

    def _own_layers(self, inputs: StackInput) -> Tensor:
        if self.fixed is not None and self.fixed.takes(inputs.attend):
            return self.fixed(self.gen_layers, inputs)
        layers = self.shards.filled(self.gen_layers) if self.shards else self.gen_layers
        return run_layers(layers, inputs.hidden_states, inputs.rope, repeat(inputs.attend))

    def compile(self, *, cuda_graphs: bool = True, **options: Any) -> None:
        """Compile the generation tower, and on a GPU replay it as a graph. `options` are `torch.compile`'s."""
        self._require_whole_layers("`compile`")
        self.fixed = FixedStack(cuda_graphs=cuda_graphs, compiled=CompiledLayers(**options))

    def enable_cuda_graphs(self) -> None:
        """On a GPU, replay the generation tower as a graph. This needs no compiling."""
        self._require_whole_layers("`cuda_graphs`")
        self.fixed = FixedStack(cuda_graphs=True, compiled=self.compiled)

    @property
    def compiled(self) -> CompiledLayers | None:
        return self.fixed.compiled if self.fixed else None

    def release_graphs(self) -> None:
        """Free the CUDA graphs and their buffers. The next call records them again."""
        if self.fixed is not None:
            self.fixed.release()

    def _require_whole_layers(self, feature: str) -> None:
        if self.ranks and (self.ranks.group_size > 1 or self.shards):
            raise ValueError(f"{feature} goes with parallel guidance, but not with split tokens or sharded weights.")

    def set_attention_backend(self, backend: str) -> None:
        """Let media tokens attend through one of diffusers' backends, such as "flash" or "sage"."""
        super().set_attention_backend(backend)  # It checks the name, and that the backend is installed.
        self.attention_backend = backend.lower()

    def reset_attention_backend(self) -> None:
        """Go back to the fastest exact backend that is present."""
        self.attention_backend = None

    @property
    def approximate_attention(self) -> str | None:
        return if_approximate(self.attention_backend)

    def fuse_lora(self, *args: Any, **kwargs: Any) -> None:
        super().fuse_lora(*args, **kwargs)
        for layer in (*self.text_layers, *self.gen_layers):  # peft has put each merged weight in a tensor of its own.
            layer.pack_weights()

    def _gen_postprocess(self, hidden_states: Tensor, branches: Sequence[Branch]) -> list[list[Tensor | None]]:
        velocities, start = [], 0
        for branch in branches:
            batch, sizes = len(branch.segments[0].latents), self._token_counts(branch)
            samples = hidden_states[start : (start := start + batch * sum(sizes))].unflatten(0, (batch, -1))
            velocities.append(list(map(self._project, branch.segments, samples.split(sizes, 1))))
        return velocities

    def _fill_caches(self, branches: Sequence[Branch]) -> list[tuple[TextKV, MediaTables]]:
        """Every check comes before any work, and the caches change only once all of the work has succeeded."""
        unread: dict[int, list[Text]] = {}
        for branch in branches:
            text, tables = branch.cache.cached_kv, branch.cache.cached_freqs_gen
            if text is None:
                unread[id(branch)] = real_texts(branch)
            elif tables is None:
                if (lengths := text_lengths(branch)) != text.lengths:
                    raise ValueError(f"`text_mask` has real lengths {lengths}, but the cached K/V has {text.lengths}.")
            elif tables.built_for != (text.spans, branch.layout):
                raise ValueError(
                    "`cached_freqs_gen` was built for other texts or segments. Set it to None to rebuild it."
                )

        known = {text: layers for branch in branches for text, layers in branch.cache.known.items()}
        if new := {text for own in unread.values() for text in own if length_of(known.get(text)) < len(text)}:
            known |= read_texts(self, {text: known.get(text) for text in new}, branches[0].segments[0].latents.device)
        texts = joined([branch.cache.cached_kv or TextKV.pack(unread[id(branch)], known) for branch in branches])
        filled = []
        for branch, text in zip(branches, texts, strict=True):
            tables = branch.cache.cached_freqs_gen if branch.cache.cached_kv else None
            filled.append((text, tables or self._media_tables(branch, text)))
        for branch, pair in zip(branches, filled, strict=True):
            branch.cache.cached_kv, branch.cache.cached_freqs_gen = pair
            if id(branch) in unread:
                branch.cache.known = {text: known[text] for text in unread[id(branch)]}
        return filled

    def resident(self, name: str) -> nn.Module:
        """A part of the text tower with its weights: itself, or if it is streamed, a copy that holds them."""
        module = self.get_submodule(name)
        return module if self.text_source is None else self.text_source.filled(name, module, self.device)

    @property
    def device(self) -> torch.device:
        return super().device if self.text_source is None else self.norm_moe_gen.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.norm_moe_gen.weight.dtype

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.release_graphs()
        return super()._apply(fn if self.text_source is None else streaming.keeping_meta(fn), recurse)

    def _media_tables(self, branch: Branch, text: TextKV) -> MediaTables:
        (segments, _), device = branch.layout, branch.segments[0].latents.device
        return MediaTables(positions.media_rope(self.spec, text.lengths, segments, device), (text.spans, branch.layout))

    def _token_counts(self, branch: Branch) -> list[int]:
        return [math.prod(positions.token_grid(self.spec, segment.geometry)) for segment in branch.segments]

    def _embed(self, segment: Segment, time: Tensor) -> Tensor:
        """[batch, tokens, width]. `time` is embedded once per sample and broadcast over the noisy frames."""
        latents = segment.latents.to(self.norm_moe_gen.weight.dtype)
        match segment.kind:
            case "vision":
                tokens = self.proj_in(patchify(latents, self.spec.latent_patch_size))
            case "sound":
                tokens = self.audio_proj_in(patchify(latents, 1)) + self.audio_modality_embed
            case "action":
                tokens = self.action_proj_in(patchify(latents, 1), segment.domain) + self.action_modality_embed
        for run in segment.noisy_runs:
            tokens[:, run].add_(time)
        return tokens.flatten(1, 2)

    def _project(self, segment: Segment, hidden_states: Tensor) -> Tensor | None:
        if not (runs := segment.noisy_runs):
            return None
        frames, height, width = segment.latents.shape[2:]
        hidden_states = hidden_states.unflatten(1, (frames, -1))
        match segment.kind:
            case "vision":
                predicted = unpatchify(self.proj_out(hidden_states), self.spec.latent_patch_size, height, width)
            case "sound":
                predicted = unpatchify(self.audio_proj_out(hidden_states), 1, 1, 1)
            case "action":
                predicted = unpatchify(self.action_proj_out(hidden_states, segment.domain), 1, 1, 1)
        if not segment.clean_frames:
            return predicted.to(torch.float32, memory_format=torch.contiguous_format)
        velocity = predicted.new_zeros(predicted.shape, dtype=torch.float32)
        for run in runs:
            velocity[:, :, run] = predicted[:, :, run]
        return velocity

    def enable_cache(self, config: Any) -> None:
        """diffusers' spelling of `pipe.enable_cache`. Here the config is checked when a pipeline is next called."""
        self.require_no_step_cache()
        self.step_cache = config

    def disable_cache(self) -> None:
        if getattr(self, "_is_cached", False):
            raise ValueError("This cache was enabled by cache_dit.enable_cache. Use cache_dit.disable_cache.")
        self.step_cache = None

    @property
    def is_cache_enabled(self) -> bool:
        return self.step_cache is not None or getattr(self, "_is_cached", False)  # the latter is cache-dit's mark

    def require_no_step_cache(self) -> None:
        if self.is_cache_enabled:
            raise ValueError("A step cache is already on, and two cannot work together. Call `disable_cache()` first.")

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | os.PathLike[str],
        *,
        subfolder: str = "",
        torch_dtype: torch.dtype | None = None,
        dtype: torch.dtype | None = None,
        low_memory: bool = False,
        quantize: str | None = None,
        parallel: Parallelism | None = None,
        **hub_options: Any,
    ) -> Self:
        """Load published weights, in their own dtype unless one is given. Any weight that does not fit is an error."""
        dtype = checkpoint.chosen_dtype(torch_dtype, dtype)
        patterns = [f"{subfolder}/{name}".lstrip("/") for name in ("config.json", "*.safetensors*")]
        folder = checkpoint.locate(pretrained_model_name_or_path, patterns, **hub_options) / subfolder
        try:
            with torch.device("meta"):
                model = cls(**checkpoint.read_json(folder / cls.config_name))
        except ValidationError as error:
            raise checkpoint.CheckpointError(f"{folder / cls.config_name} cannot be used: {error}") from error

        if parallel is not None:
            model.ranks = Ranks(parallel.guidance_ranks, parallel.timeout_seconds)
            require_divisible(model.spec, model.ranks)
        sharers = model.ranks if parallel and parallel.shard_weights else None
        weights.load_weights(model, folder, dtype, low_memory=low_memory, quantize=quantize, sharers=sharers)
        return model.eval()

    def save_pretrained(self, save_directory: str | os.PathLike[str], max_shard_size: int | str = "5GB") -> None:
        """Write the published layout, which diffusers' `Cosmos3OmniTransformer` loads too."""
        weights.save_weights(self, Path(save_directory), max_shard_size)
