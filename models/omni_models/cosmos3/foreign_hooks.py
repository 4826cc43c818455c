"""Refuses diffusers' caching and layer-skipping hooks when they are applied. They cannot follow packed rows.

diffusers' `apply_*` functions never ask a model whether it supports them. They search it for blocks and attention
modules by name and class, and register a hook on whatever they find. In our layers they would find nothing, and then
either crash or do nothing. So the transformer has empty blocks for them to find, which refuse the hook.
"""

from typing import Any

from diffusers.hooks import HookRegistry, ModelHook
from diffusers.models.attention import AttentionModuleMixin
from torch import nn

_USE_A_STEP_CACHE = 'Use `pipe.enable_cache("seacache")`, a cache_dit.DBCacheConfig or a file from `omni tune-cache`.'
# By the module of diffusers that defines the hook and its config: its name, and what to use.
_REFUSED = {
    "first_block_cache": (
        "first-block cache",
        "Use `pipe.enable_cache(cache_dit.DBCacheConfig(Fn_compute_blocks=1))`.",
    ),
    "faster_cache": ("FasterCache", _USE_A_STEP_CACHE),
    "pyramid_attention_broadcast": ("pyramid attention broadcast", _USE_A_STEP_CACHE),
    "mag_cache": ("MagCache", _USE_A_STEP_CACHE),
    "taylorseer_cache": ("TaylorSeer cache", "Give `pipe.enable_cache` cache-dit's TaylorSeerCalibratorConfig."),
    "sea_cache": ("SeaCache hook", "Give the SeaCacheConfig to `pipe.enable_cache`."),
    "layer_skip": ("layer-skip hook", "Pass `guider=diffusers.SkipLayerGuidance(...)` to the pipeline."),
}


def refuse_foreign_hook(hook_or_config: object) -> None:
    kind = type(hook_or_config)
    package, _, module = kind.__module__.rpartition(".")
    if package == "diffusers.hooks" and module in _REFUSED and kind.__name__ != "SeaCacheConfig":
        name, advice = _REFUSED[module]
        raise ValueError(f"diffusers' {name} does not work on this transformer. {advice}")


class _RefusingRegistry(HookRegistry):
    def register_hook(self, hook: ModelHook, name: str) -> None:
        refuse_foreign_hook(hook)
        super().register_hook(hook, name)


class RefusesForeignHooks:
    """diffusers sets an empty registry before the first hook. A module with this mixin takes a refusing one instead."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_diffusers_hook" and type(value) is HookRegistry and not value.hooks:
            value = _RefusingRegistry(self)
        super().__setattr__(name, value)


class _EmptyAttention(RefusesForeignHooks, nn.Module, AttentionModuleMixin):
    processor = None
    is_cross_attention = False


class _EmptyBlock(RefusesForeignHooks, nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attn = _EmptyAttention()


def empty_blocks(layers: int) -> nn.ModuleList:
    """They never run. A layer-skip hook looks for one by its index, and the first-block cache for two."""
    return nn.ModuleList(_EmptyBlock() for _ in range(max(2, layers)))
