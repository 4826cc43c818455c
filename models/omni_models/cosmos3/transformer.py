"""Cosmos3's two towers. The text tower runs once per text; only the generation tower runs on every step."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from diffusers import ConfigMixin
from torch import Tensor, nn

import omni_kernels as kernels
from omni_models.cosmos3 import positions
from omni_models.cosmos3.adapter_methods import AdaptableWeights
from omni_models.cosmos3.checkpoint import load_transformer, read_config, save_transformer
from omni_models.cosmos3.config import Cosmos3Config
from omni_models.cosmos3.embeddings import DomainLinear, TimeEmbedder, patchify, unpatchify
from omni_models.cosmos3.foreign_hooks import RefusesForeignHooks, empty_blocks, refuse_foreign_hook
from omni_models.cosmos3.graph_runner import StackGraphRunner
from omni_models.cosmos3.inputs import Branch, Segment, alike_branches
from omni_models.cosmos3.media_attention import BranchRows, if_approximate
from omni_models.cosmos3.parallel import require_divisible, run_across_ranks
from omni_models.cosmos3.prefill import TextTower
from omni_models.cosmos3.stack_input import StackInput
from omni_models.cosmos3.text_cache import fill_caches, window_rope
from omni_models.cosmos3.variants import WORLD_KEY
from omni_models.cosmos3.windows import store_clean
from omni_models.layers.attend import Attend
from omni_models.layers.decoder import decoder_stack, run_layers
from omni_models.layers.linear import Linear, QuantizedLinear
from omni_models.layers.norms import RMSNorm
from omni_models.layers.rope import join_ropes
from omni_models.layers.tensors import join
from omni_models.loading.files import chosen_dtype, locate
from omni_models.loading.keys import COSMOS3_KEYS
from omni_models.loading.quantization import DYNAMIC, require_matmul
from omni_models.runtime.compiling import CompiledLayers
from omni_models.runtime.memory import is_group_offloaded, is_offloaded
from omni_models.runtime.ranks import Parallelism, Ranks
from omni_models.runtime.rollback import moved_wholly
from omni_models.runtime.streaming import ShardedLayers, WeightStream, is_streamed, keeping_meta

FULL_PRECISION_STEPS = 3  # NVIDIA's FP8 checkpoints leave the activations of this many first and last steps alone.


class Cosmos3VFMTransformer(RefusesForeignHooks, AdaptableWeights, ConfigMixin):
    """The generator of Cosmos3 Nano, Super and Edge. It takes the keys of `config.json`."""

    config_name = "config.json"
    _no_split_modules = ["DecoderLayer"]
    _keep_in_fp32_modules = ["time_embedder"]
    _supports_gradient_checkpointing = True
    _keys = COSMOS3_KEYS

    def __init__(self, **config: Any) -> None:
        super().__init__()
        self.spec = spec = Cosmos3Config(**config)
        self.register_to_config(**spec.model_dump(exclude={"quantization_config", WORLD_KEY}))
        self.step_cache: Any = None  # Pipelines read this setting. Each run keeps its own history.
        self.stream: WeightStream | None = None  # It fills the modules that are on the meta device.
        self.graph_runner: StackGraphRunner | None = None  # with `compile` or CUDA graphs
        self.attention_backend: str | None = None  # one of diffusers', in place of our own choice
        self.ranks: Ranks | None = None  # with `parallel`
        self.shards: ShardedLayers | None = None
        self.gradient_checkpointing = False  # diffusers' `enable_gradient_checkpointing` sets it.
        self.quantization: str | None = None  # with `quantize`
        self.full_precision_steps = FULL_PRECISION_STEPS  # With 0, a dynamic `quantize` runs every step in 8 bits.
        self.stored_dtype: torch.dtype | None = None  # of the files that it was loaded from
        self.checkpoint_settings: dict[str, Any] = {}  # A pipeline that is built around this model starts from them.
        width = spec.hidden_size
        self.blocks = empty_blocks(spec.num_hidden_layers)  # first, so a foreign hook meets them before any layer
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

    def forward(
        self,
        branches: Sequence[Branch],
        timesteps: Tensor,
        *,
        stack: Callable[[StackInput], Tensor] | None = None,
        quantized_matmuls: bool = False,
    ) -> list[list[Tensor | None]]:
        """Predict velocities at `timesteps`, from 0 to 1000, and fill each branch's cache as needed.

        `timesteps` has one value, or one for each sample of each branch.
        Returns, for each branch and segment, float32 in the shape of its latents, or None if every frame is clean.
        `stack` takes the place of `_gen_stack`. Step caches skip rows through it, so that an offload's hooks still run.
        """
        inputs = self._gen_preprocess(branches, timesteps, quantized_matmuls=quantized_matmuls)
        hidden_states = (stack or self._gen_stack)(inputs)
        return self._gen_postprocess(hidden_states, branches)

    def quantizes_step(self, step: int, steps: int, device: torch.device) -> bool:
        """Whether the generation tower multiplies in 8 bits in this step. The text tower never does."""
        if self.quantization not in DYNAMIC:
            return self.spec.allows_fp8_matmuls(step, steps) and kernels.has_fp8_matmul(device)
        require_matmul(self.quantization, device)
        edge = min(self.full_precision_steps, steps // 4)  # A few-step model still gets half of its steps in 8 bits.
        return edge <= step < steps - edge

    @property
    def has_quantized_weights(self) -> bool:
        """By `quantize`, or in its files, as FP8 and ConvRot checkpoints are."""
        return bool(self.quantization) or any(isinstance(one, QuantizedLinear) for one in self.gen_layers.modules())

    @property
    def text_source(self) -> WeightStream | None:
        """The stream, while the text tower is not in memory."""
        return self.stream if is_streamed(self.norm) else None

    @property
    def streams_gen_layers(self) -> bool:
        return self.stream is not None and self.shards is None and any(map(is_streamed, self.gen_layers))

    def streamed_gen_layers(self, indices: Sequence[int]) -> Iterator[nn.Module]:
        """These layers with their weights, whether those are resident or not."""
        assert self.stream is not None
        return self.stream.layers("gen_layers", self.gen_layers, self.device, indices, is_hot=True)

    def _text_tower(self) -> TextTower:
        return TextTower(self.spec, self.embed_tokens, self.text_layers, self.text_source)

    def tokens_per_row(self, branch: Branch) -> int:
        return sum(self._tokens_of(segment) for segment in branch.segments)

    def _tokens_of(self, segment: Segment) -> int:
        return math.prod(positions.token_grid(self.spec, segment.geometry))

    def _gen_preprocess(
        self, branches: Sequence[Branch], timesteps: Tensor, *, quantized_matmuls: bool = False
    ) -> StackInput:
        """Brings each cache up to date and embeds the media. With full caches, nothing is read from the device."""
        if windows := [branch.window for branch in branches if branch.window is not None]:
            rope = join_ropes([window_rope(self.spec, *pair) for pair in zip(branches, windows, strict=True)])
            rows = [BranchRows(((0, 0),), self.tokens_per_row(branch), ()) for branch in branches]
            return StackInput(self._embed_all(branches, timesteps), rope, (), rows, None, quantized_matmuls, windows)

        cached = fill_caches(self._text_tower(), branches)
        rows = []
        for branch, (text, _) in zip(branches, cached, strict=True):
            own = BranchRows(text.spans, self.tokens_per_row(branch), branch.control_weights, branch.skipped_layers)
            rows.append(own.shifted(text.offset))
        rope = join_ropes([tables.rope for _, tables in cached])
        first_text, _ = cached[0]
        all_text = first_text.whole or first_text.layers
        tokens = self._embed_all(branches, timesteps)
        return StackInput(tokens, rope, all_text, rows, self.attention_backend, quantized_matmuls)

    def _embed_all(self, branches: Sequence[Branch], timesteps: Tensor) -> Tensor:
        time = self.time_embedder(timesteps.float() * self.spec.timestep_scale)
        time = time[:, None, None].to(self.dtype)  # [rows, frames, tokens, width], to broadcast
        time = time.expand(sum(branch.batch for branch in branches), -1, -1, -1)

        groups = alike_branches(branches)
        times = time.split([sum(branch.batch for branch in group) for group in groups])
        return join([self._embed_group(group, own_time) for group, own_time in zip(groups, times, strict=True)])

    def _gen_stack(self, inputs: StackInput) -> Tensor:
        """The generation tower and its final norm. It writes only a window's own pages, so it can be run again."""
        skipped = inputs.skipped_layers
        if len(set(skipped)) == 1:
            return self._run_tower(inputs)
        outputs = {}  # Rows that skip the same layers run together.
        for layers in dict.fromkeys(skipped):
            alike = inputs.select([own == layers for own in skipped])
            outputs[layers] = iter(alike.per_row(self._run_tower(alike)))
        return join([next(outputs[layers]) for layers in skipped])

    def _run_tower(self, inputs: StackInput) -> Tensor:
        if self.ranks is None:
            hidden_states = self._run_layers(inputs, inputs.attends())
        else:
            hidden_states = run_across_ranks(self.ranks, self._run_layers, inputs)
        return self.norm_moe_gen(hidden_states)

    def _run_layers(self, inputs: StackInput, attends: list[Attend]) -> Tensor:
        layers: Iterable[nn.Module]
        if self.streams_gen_layers:
            if self.graph_runner is not None:
                warnings.warn("While layers are streamed, steps are not compiled or replayed as graphs.", stacklevel=1)
            skipped = inputs.branches[0].skipped_layers
            layers = self.streamed_gen_layers([index for index in range(len(attends)) if index not in skipped])
        elif self.graph_runner is not None and self.graph_runner.takes(self.gen_layers, inputs, attends):
            return self.graph_runner(self.gen_layers, inputs, attends)
        else:
            layers = inputs.without_skipped(self.shards.filled(self.gen_layers) if self.shards else self.gen_layers)
        if inputs.wants_only_kv:
            return store_clean(layers, inputs.hidden_states, inputs.rope, attends)
        recompute = self.gradient_checkpointing and torch.is_grad_enabled()
        return run_layers(
            layers,
            inputs.hidden_states,
            inputs.rope,
            attends,
            quantized_matmuls=inputs.quantized_matmuls,
            recompute=recompute,
        )

    def _gen_postprocess(self, hidden_states: Tensor, branches: Sequence[Branch]) -> list[list[Tensor | None]]:
        """Projects each segment's tokens back to the shape of its latents."""
        velocities: list[list[Tensor | None]] = []
        start = 0
        for group in alike_branches(branches):
            segments, batches = group[0].segments, [branch.batch for branch in group]
            sizes = [self._tokens_of(segment) for segment in segments]
            end = start + sum(batches) * sum(sizes)
            by_segment = hidden_states[start:end].unflatten(0, (sum(batches), -1)).split(sizes, 1)
            projected = [self._project(*pair) for pair in zip(segments, by_segment, strict=True)]
            by_branch = [[None] * len(group) if joined is None else joined.split(batches) for joined in projected]
            velocities += [list(of_branch) for of_branch in zip(*by_branch, strict=True)]
            start = end
        return velocities

    def _embed_group(self, group: Sequence[Branch], time: Tensor) -> Tensor:
        """[tokens, width], for the samples of alike branches."""
        columns = zip(*(branch.segments for branch in group), strict=True)
        embedded = [self._embed(alike[0], join([one.latents for one in alike]), time) for alike in columns]
        return join(embedded, 1).flatten(0, 1)

    def _embed(self, segment: Segment, latents: Tensor, time: Tensor) -> Tensor:
        """[batch, tokens, width]. `time` is embedded once per sample and broadcast over the noisy frames."""
        latents = latents.to(self.dtype)
        match segment.kind:
            case "vision":
                tokens = self.proj_in(patchify(latents, self.spec.latent_patch_size))
            case "audio":
                tokens = self.audio_proj_in(patchify(latents, 1)) + self.audio_modality_embed
            case "action":
                tokens = self.action_proj_in(patchify(latents, 1), segment.domain) + self.action_modality_embed
        for run in segment.noisy_runs:
            tokens[:, run].add_(time)
        return tokens.flatten(1, 2)

    def _project(self, segment: Segment, hidden_states: Tensor) -> Tensor | None:
        if not (runs := segment.noisy_runs):
            return None
        frames, height, width = segment.geometry.grid
        hidden_states = hidden_states.unflatten(1, (frames, -1))
        match segment.kind:
            case "vision":
                predicted = unpatchify(self.proj_out(hidden_states), self.spec.latent_patch_size, height, width)
            case "audio":
                predicted = unpatchify(self.audio_proj_out(hidden_states), 1, 1, 1)
            case "action":
                predicted = unpatchify(self.action_proj_out(hidden_states, segment.domain), 1, 1, 1)
        if not segment.clean_frames:
            return predicted.to(torch.float32, memory_format=torch.contiguous_format)
        velocity = predicted.new_zeros(predicted.shape, dtype=torch.float32)
        for run in runs:
            velocity[:, :, run] = predicted[:, :, run]
        return velocity

    def compile(self, *, cuda_graphs: bool = True, **options: Any) -> None:
        """Compile the generation tower, and on a GPU replay it as a graph. `options` are `torch.compile`'s."""
        self._require_whole_layers("`compile`")
        self.graph_runner = StackGraphRunner(cuda_graphs=cuda_graphs, compiled=CompiledLayers(**options))

    def enable_cuda_graphs(self) -> None:
        """On a GPU, replay the generation tower as a graph. This needs no compiling."""
        self._require_whole_layers("`cuda_graphs`")
        self.graph_runner = StackGraphRunner(cuda_graphs=True, compiled=self.compiled)

    @property
    def compiled(self) -> CompiledLayers | None:
        return self.graph_runner.compiled if self.graph_runner else None

    def release_graphs(self) -> None:
        """Free the CUDA graphs and their buffers. The next call records them again."""
        if self.graph_runner is not None:
            self.graph_runner.release()

    def _require_whole_layers(self, feature: str) -> None:
        if self.ranks and (self.ranks.group_size > 1 or self.shards):
            raise ValueError(f"{feature} goes with parallel guidance, but not with split tokens or sharded weights.")

    def set_attention_backend(self, backend: str) -> None:
        """Let media tokens attend through one of diffusers' backends, such as "flash" or "sage"."""
        with self.weights_lock.changing():
            super().set_attention_backend(backend)  # It checks the name, and that the backend is installed.
            self.attention_backend = backend.lower()

    def reset_attention_backend(self) -> None:
        """Go back to the fastest exact backend that is present."""
        with self.weights_lock.changing():
            self.attention_backend = None

    @property
    def approximate_attention(self) -> str | None:
        return if_approximate(self.attention_backend)

    def resident(self, name: str) -> nn.Module:
        """A part of the text tower with its weights in memory. If the tower is streamed, that is a filled copy."""
        module = self.get_submodule(name)
        return module if self.text_source is None else self.text_source.filled(name, module, self.device)

    @property
    def device(self) -> torch.device:
        return super().device if is_group_offloaded(self) else self.norm_moe_gen.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.norm_moe_gen.weight.dtype

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every move and change of dtype comes through here. An offload moves the weights as part of a call."""
        convert = fn if self.stream is None else keeping_meta(fn)
        if is_offloaded(self):
            return super()._apply(convert, recurse)
        new_dtype = convert(self.norm_moe_gen.weight.new_empty(0)).dtype
        if self.quantization == "fp8" and new_dtype != self.dtype:  # torchao would leave its weights as they are.
            raise ValueError("Weights that `quantize` made cannot change their dtype. Give `torch_dtype` on loading.")
        with self.weights_lock.changing(), moved_wholly(self, dtype=None if new_dtype == self.dtype else new_dtype):
            self.release_graphs()
            return super()._apply(convert, recurse)

    def enable_cache(self, config: Any) -> None:
        """diffusers' spelling of `pipe.enable_cache`. Here the config is checked when a pipeline is next called."""
        refuse_foreign_hook(config)
        self.require_no_step_cache()
        self.step_cache = config

    def disable_cache(self) -> None:
        if getattr(self, "_is_cached", False):
            raise ValueError("This cache was enabled by cache_dit.enable_cache. Use cache_dit.disable_cache.")
        self.step_cache = None

    @property
    def is_cache_enabled(self) -> bool:
        return self.step_cache is not None or getattr(self, "_is_cached", False)  # cache-dit sets the latter.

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
        streamed: bool = False,
        quantize: str | None = None,
        parallel: Parallelism | None = None,
        **hub_options: Any,
    ) -> Self:
        """Load published weights, in their own dtype unless one is given. Any weight that does not fit is an error.

        `streamed` leaves both towers empty, for `residency` to bring in as much of them as there is room for.
        """
        dtype = chosen_dtype(torch_dtype, dtype)
        patterns = [f"{subfolder}/{name}".lstrip("/") for name in ("config.json", "*.safetensors*")]
        folder = locate(pretrained_model_name_or_path, patterns, **hub_options) / subfolder
        with torch.device("meta"):
            model = cls(**read_config(folder).model_dump())

        if parallel is not None:
            model.ranks = Ranks(parallel.guidance_ranks, parallel.timeout_seconds)
            require_divisible(model.spec, model.ranks)
        sharded = parallel is not None and parallel.shard_weights
        ways = {"low_memory": low_memory, "streamed": streamed, "sharded": sharded}
        load_transformer(model, folder, dtype, quantize=quantize, **ways)
        return model

    def save_pretrained(self, save_directory: str | os.PathLike[str], max_shard_size: int | str = "5GB") -> None:
        """Write the published layout, which diffusers' `Cosmos3OmniTransformer` loads too."""
        with self.weights_lock.using():
            save_transformer(self, Path(save_directory), max_shard_size)
