"""cache-dit's DBCache and calibrators on our generation tower. This module needs the `cache-dit` package.

cache-dit averages its distance over all that it is given, and keeps one state per transformer. So each sample of each
call gets a context and a wrapper of its own around the shared layers, and the transformer is left as it is.
"""

import copy
import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from cache_dit import BlockAdapter, ForwardPattern
from cache_dit.caching.block_adapters import BlockAdapterRegister
from cache_dit.caching.cache_blocks import UnifiedBlocks, apply_stats
from cache_dit.caching.cache_contexts import ContextManager
from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import Tensor, nn

from omni_models.cosmos3.inputs import Branch
from omni_models.cosmos3.parallel import run_across_ranks
from omni_models.cosmos3.stack_input import StackInput
from omni_models.cosmos3.transformer import Cosmos3VFMTransformer
from omni_models.layers.attend import Attend
from omni_models.layers.tensors import join
from omni_models.runtime.ranks import Ranks
from omni_pipelines.diffusion.step_caches.base import LayerStepCache, Step
from omni_pipelines.spec.errors import ArgumentError

_NAME = "gen_layers"
_PATTERN = ForwardPattern.Pattern_3  # hidden states in, hidden states out
# Use the class's `forward`, because the one that `cache_dit.enable_cache` puts on the instance is not thread-safe.
_forward = apply_forward_hook(Cosmos3VFMTransformer.forward)
# cache-dit announces each wrapper that it builds, which here is one for every sample of every call.
_ANNOUNCEMENTS = ("Match Blocks: ", f"Skipped Forward Pattern Check: {_PATTERN}")
_BLOCKS_LOGGER = logging.getLogger("cache_dit.caching.cache_blocks.pattern_base")
_BLOCKS_LOGGER.addFilter(lambda record: not record.getMessage().startswith(_ANNOUNCEMENTS))


class _AcrossRanks(nn.Module):
    """A layer that runs across all ranks. cache-dit sees the same full rows on each rank, so all decide alike."""

    def __init__(self, ranks: Ranks, layer: nn.Module) -> None:
        super().__init__()
        self.ranks, self.layer = ranks, layer

    def forward(self, hidden_states: Tensor, inputs: StackInput) -> Tensor:
        return run_across_ranks(self.ranks, self._run_share, inputs._replace(hidden_states=hidden_states))

    def _run_share(self, share: StackInput, attends: list[Attend]) -> Tensor:
        return self.layer(share.hidden_states, share.rope, attends, quantized_matmuls=share.quantized_matmuls)


class _StreamCursor:
    """Hands out streamed layers as cache-dit asks for them. After a jump, the stream starts again from there."""

    def __init__(self, model: Cosmos3VFMTransformer) -> None:
        self._model = model
        self.close()

    def close(self) -> None:
        self._coming: Iterator[nn.Module] = iter(())
        self._next_index: int | None = None

    def take(self, index: int) -> nn.Module:
        if index != self._next_index:
            self._coming = self._model.streamed_gen_layers(range(index, len(self._model.gen_layers)))
        self._next_index = index + 1
        return next(self._coming)


class _Streamed(nn.Module):
    def __init__(self, cursor: _StreamCursor, index: int) -> None:
        super().__init__()
        self.cursor, self.index = cursor, index

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.cursor.take(self.index)(*args, **kwargs)


class _History(NamedTuple):
    """What a sample's context has counted. Masks, caps and refreshes go by it, so a new context takes it over."""

    steps: int
    cached_steps: list[int]
    accumulated_difference: float
    refresh_hint: int | None

    @classmethod
    def of(cls, context: Any) -> "_History":
        hint = context.cache_config.force_refresh_step_hint
        return cls(context.executed_steps, list(context.cached_steps), context.accumulated_residual_diff, hint)

    def restore(self, context: Any) -> None:
        context.executed_steps = context.transformer_executed_steps = self.steps
        context.cached_steps = list(self.cached_steps)
        context.accumulated_residual_diff = self.accumulated_difference
        context.cache_config.force_refresh_step_hint = self.refresh_hint


class CacheDit(LayerStepCache):
    def __init__(self, model: Cosmos3VFMTransformer, cache_config: Any, calibrator_config: Any) -> None:
        self.model = model
        self.config = (cache_config, calibrator_config)
        if model.graph_runner or model.shards:
            raise ArgumentError(
                "cache-dit runs the layers itself, so not with `compile`, `cuda_graphs` or `shard_weights`. SeaCache "
                "does."
            )
        self.layers = model.gen_layers
        self.cursor = _StreamCursor(model)
        if model.ranks is not None:
            self.layers = nn.ModuleList(_AcrossRanks(model.ranks, layer) for layer in model.gen_layers)
        elif model.stream is not None:
            self.layers = nn.ModuleList(_Streamed(self.cursor, index) for index in range(len(model.gen_layers)))
        self.separate = bool(cache_config.enable_separate_cfg)
        # Each call gets new contexts, and none alternates between branches, so cache-dit must not reset or alternate.
        context_config = replace(cache_config, enable_separate_cfg=False, num_inference_steps=None)
        self.settings = {"cache_config": context_config}
        if calibrator_config:
            self.settings["calibrator_config"] = calibrator_config
        self.blocks: dict[tuple[int, tuple[int, ...]], Any] = {}  # by sample and branches
        self.histories: dict[int, _History] = {}  # by sample

    def forward(self, step: Step) -> list[list[Tensor | None]]:
        forward = partial(_forward, self.model) if getattr(self.model, "_is_cached", False) else self.model
        stack = partial(self._stack, step.branches)
        return forward(step.branches, step.timestep, stack=stack, quantized_matmuls=step.quantized_matmuls)

    def _stack(self, branches: Sequence[Branch], inputs: StackInput) -> Tensor:
        places = range(len(branches))
        batch = len(branches[0].segments[0].latents)
        # The branches of a group share one cache context, and so skip together.
        groups = [[place] for place in places] if self.separate else [list(places)]
        # Keep only the blocks that this step uses. When a branch joins or leaves, its group's history is invalid.
        previous, histories = self.blocks, dict(self.histories)
        self.blocks = {}

        outputs: dict[tuple[int, int], Tensor] = {}
        for group in groups:
            for sample in range(batch):
                key = (sample, tuple(id(branches[place].cache) for place in group))
                blocks = previous[key] if key in previous else self._new_blocks(histories.get(sample))
                self.blocks[key] = blocks

                selected = inputs.select([place in group and row == sample for place in places for row in range(batch)])
                parts = selected.per_row(self.model.norm_moe_gen(self._run_blocks(blocks, selected)))
                for place, part in zip(group, parts, strict=True):
                    outputs[place, sample] = part

                context = blocks.context_manager.get_context(_NAME)
                self.histories[sample] = _History.of(context)
                if context.get_current_step() in context.get_cached_steps():
                    self.skipped += len(group)
        if getattr(self.model, "_is_cached", False):  # for `cache_dit.summary`
            apply_stats(self.model, _NAME, blocks.context_manager)
        return join([outputs[key] for key in sorted(outputs)])

    def _run_blocks(self, blocks: Any, inputs: StackInput) -> Tensor:
        if self.model.ranks is not None:
            return blocks(inputs.hidden_states, inputs)
        with closing(self.cursor):
            attends = inputs.attends()
            return blocks(inputs.hidden_states, inputs.rope, attends, quantized_matmuls=inputs.quantized_matmuls)

    def _new_blocks(self, history: _History | None) -> Any:
        """Blocks with an empty cache."""
        kind = self.settings["cache_config"].cache_type
        manager = ContextManager(name=_NAME, cache_type=kind, persistent_context=True)
        context = manager.reset_context(_NAME, name=_NAME, **copy.deepcopy(self.settings))
        if history is not None:
            history.restore(context)
        if context.cache_config.steps_computation_mask is not None:
            # The cache is empty, so this step must be computed in full. Steps past the mask's end count as cached.
            mask = list(context.cache_config.steps_computation_mask)
            mask += [0] * (context.executed_steps + 1 - len(mask))
            mask[context.executed_steps] = 1
            context.cache_config.steps_computation_mask = mask
        blocks = UnifiedBlocks(
            self.layers,
            self.model,
            context_manager=manager,
            cache_type=kind,
            cache_prefix=_NAME,
            cache_context=_NAME,
            forward_pattern=_PATTERN,
            check_forward_pattern=False,
            check_num_outputs=False,
        )
        # Under torchrun cache-dit would average its decision over all processes, which may be drawing other prompts.
        blocks._is_parallelized = lambda: False
        return blocks


def _adapter(stock: Any, pipe: Any, **options: Any) -> BlockAdapter:
    model = pipe.transformer
    if not isinstance(model, Cosmos3VFMTransformer):
        return stock(pipe, **options)
    model.require_no_step_cache()
    # Given `pipe=`, cache-dit would patch `__call__` on the pipeline's class, and so on every instance.
    return BlockAdapter(
        transformer=model, blocks=model.gen_layers, forward_pattern=_PATTERN, check_forward_pattern=False, **options
    )


# `cache_dit.enable_cache(pipe)` picks an adapter by class-name prefix. It already has one for "Cosmos", so wrap that.
BlockAdapterRegister.register("Cosmos")(partial(_adapter, BlockAdapterRegister._adapters["Cosmos"]))
