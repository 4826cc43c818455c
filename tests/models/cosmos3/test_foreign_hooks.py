"""diffusers' hooks that cannot run here are refused when they are applied, and leave the model as it was."""

import pytest
from diffusers import hooks

SMALL = {"prompt": "a", "height": 32, "width": 32, "num_inference_steps": 2, "seed": 1, "output_type": "latent"}
TIMED = {"spatial_attention_block_skip_range": 2, "current_timestep_callback": lambda: 500}
CACHES = [
    (hooks.apply_first_block_cache, hooks.FirstBlockCacheConfig(), "first-block cache.*DBCacheConfig"),
    (hooks.apply_faster_cache, hooks.FasterCacheConfig(**TIMED), "FasterCache.*seacache"),
    (hooks.apply_pyramid_attention_broadcast, hooks.PyramidAttentionBroadcastConfig(**TIMED), "pyramid.*seacache"),
    (hooks.apply_mag_cache, hooks.MagCacheConfig(calibrate=True), "MagCache.*seacache"),
    (hooks.apply_taylorseer_cache, hooks.TaylorSeerCacheConfig(), "TaylorSeerCalibratorConfig"),
    (hooks.apply_taylorseer_cache, hooks.TaylorSeerCacheConfig(use_lite_mode=True), "TaylorSeerCalibratorConfig"),
]
OTHERS = [
    (hooks.apply_sea_cache, hooks.SeaCacheConfig(), "Give the SeaCacheConfig"),
    (hooks.apply_layer_skip, hooks.LayerSkipConfig([2]), "SkipLayerGuidance"),
]


@pytest.mark.parametrize(("apply", "config", "message"), CACHES + OTHERS)
def test_applying_one(ours, pipe, apply, config, message):
    with pytest.raises(ValueError, match=message):
        apply(pipe.transformer, config)
    assert pipe(**SMALL).images.equal(ours("nano")(**SMALL).images)


@pytest.mark.parametrize(("config", "message"), [case[1:] for case in CACHES])
def test_enabling_one(ours, config, message):
    pipe = ours("nano")
    for enable in (pipe.enable_cache, pipe.transformer.enable_cache, lambda one: pipe(**SMALL, step_cache=one)):
        with pytest.raises(ValueError, match=message):
            enable(config)
    assert not pipe.transformer.is_cache_enabled
