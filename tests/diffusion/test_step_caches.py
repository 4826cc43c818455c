import io
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import cache_dit
import diffusers
import numpy as np
import pytest
import torch

from omni_pipelines import Cosmos3ImagePipeline, Cosmos3OmniPipeline, Cosmos3TransferPipeline, SeaCacheConfig
from omni_pipelines.diffusion.step_caches.base import Step
from omni_pipelines.diffusion.step_caches.config import CacheDitConfig, from_json, to_json
from omni_pipelines.diffusion.step_caches.sea_cache import SeaCache
from tests.helpers.actions import FRAMES, condition
from tests.helpers.checkpoints import assert_close, assert_differs, quiet, seeded
from tests.helpers.media import smooth_frames
from tests.helpers.tripwires import host_reads
from tests.models.cosmos3.test_text_cache import TIMESTEP, make_branch

SMALL = {"height": 48, "width": 80, "num_inference_steps": 20, "output_type": "latent", "seed": 0}
pytestmark = pytest.mark.filterwarnings("ignore:This checkpoint is not made for")


def draw(pipe, prompt="a cube", **arguments):
    return pipe(prompt, **SMALL | arguments)


def dbcache(**changes):
    return cache_dit.DBCacheConfig(
        **{"Fn_compute_blocks": 1, "max_warmup_steps": 2, "residual_diff_threshold": 0.1} | changes
    )


CACHES = {
    "seacache": lambda: (SeaCacheConfig(),),
    "dbcache": lambda: (dbcache(),),
    "taylorseer": lambda: (dbcache(Bn_compute_blocks=1), cache_dit.TaylorSeerCalibratorConfig()),
}


@contextmanager
def cached(transformer, config):
    """Yields a list of how many passes each call of the transformer computed."""
    ours = hasattr(transformer, "gen_layers")
    computed = []

    def count(_, args):
        computed[-1] += len(args[2].rows.spans) if ours else 1

    transformer.enable_cache(config)
    try:
        with (
            transformer.register_forward_pre_hook(lambda *_: computed.append(0)),
            (transformer.gen_layers if ours else transformer.layers)[0].register_forward_pre_hook(count),
        ):
            yield computed
    finally:
        transformer.disable_cache()


PICTURE = {"height": 48, "width": 80, "num_frames": 1}
CLIP = PICTURE | {"num_frames": 9}


@pytest.mark.parametrize(
    ("family", "arguments", "settings"),
    [
        ("mini", PICTURE | {"height": 128, "width": 128}, {}),
        ("mini", CLIP | {"num_frames": 5}, {}),
        ("nano", PICTURE, {}),
        ("super", CLIP | {"image": FRAMES[0], "enable_sound": True}, {}),
        ("edge", CLIP | {"video": FRAMES}, {}),
        ("nano", {"action": condition("policy")}, {}),
        ("nano", {"action": condition("forward_dynamics")}, {}),
        ("nano", CLIP, {"threshold": 0.6, "max_consecutive_cached": 0, "residual_order": 0, "power_exp": 2.0}),
        ("nano", CLIP, {"threshold": 9.0, "max_consecutive_cached": 3, "retention_steps": 5, "cache_end_steps": 0}),
    ],
)
def test_seacache_skips_the_steps_that_diffusers_skips(ours, stock, family, arguments, settings):
    runs = []
    for pipe in (ours(family, Cosmos3OmniPipeline), stock(family)):
        with cached(pipe.transformer, diffusers.SeaCacheConfig(**settings)) as computed:
            runs.append((pipe("a red cube", **arguments, generator=seeded(), output_type="latent"), computed))
    (actual, per_step), (expected, per_pass) = runs
    assert per_step == [a + b for a, b in zip(per_pass[::2], per_pass[1::2], strict=True)] and 0 in per_step
    for got, wanted in zip(actual.values(), expected.values(), strict=True):
        assert_close(got[0], wanted[0], 1e-3)


def test_seacache_in_transfer_with_branches_out_of_step(ours, stock):
    modular = diffusers.Cosmos3OmniBlocks().init_pipeline()
    modular.update_components(
        **{name: getattr(stock("nano"), name) for name in ("transformer", "text_tokenizer", "vae", "scheduler")}
    )
    modular.disable_safety_checker()
    arguments = {"prompt": "a", "height": 48, "width": 80, "num_inference_steps": 20, "output_type": "pt"}
    arguments |= {"control_guidance": 2.0, "guidance_interval": (0, 992), "control_guidance_interval": (600, 990)}
    arguments |= {"num_video_frames_per_chunk": 5}
    pipe, controls = ours("nano", Cosmos3TransferPipeline), {"depth": smooth_frames(9)}
    with cached(modular.transformer, SeaCacheConfig()) as theirs, cached(pipe.transformer, SeaCacheConfig()) as mine:
        expected = quiet(modular)(**arguments, control_videos=controls, generator=seeded(), output="videos")
        actual = pipe(**arguments, controls=controls, seed=0, recipe="diffusers")
    assert_close(actual.frames[0], expected, 1e-3)
    assert sum(mine) == sum(theirs) == actual.stats.passes_run
    assert actual.stats.passes_skipped == theirs.count(0) > 0 and {1, 2} <= set(mine)


def test_inverse_dynamics_has_no_image_to_watch_and_runs_in_full(ours):
    pipe = ours("nano", Cosmos3OmniPipeline)
    with cached(pipe.transformer, SeaCacheConfig(threshold=9)) as computed:
        pipe("a", action=condition("inverse_dynamics"), num_inference_steps=5, output_type="latent")
    assert computed == [2] * 5


@pytest.mark.parametrize("config", [SeaCacheConfig(threshold=0), dbcache(residual_diff_threshold=0)])
def test_threshold_zero_equals_no_cache(pipe, config):
    expected = draw(pipe).images
    pipe.enable_cache(config)
    assert torch.equal(draw(pipe).images, expected)


def test_a_jump_in_the_latents_forces_a_full_step(pipe):
    def jump(_, step, timestep, tensors):
        return {"latents": -tensors["latents"]} if step == 0 else None

    for callback, expected in ((None, 0), (jump, 2)):
        with cached(pipe.transformer, SeaCacheConfig()) as computed:
            draw(pipe, callback_on_step_end=callback, recipe="diffusers", num_inference_steps=35)
        assert computed[1] == expected


def test_seacache_reads_from_the_device_at_most_once_a_step(ours):
    model, branches = ours("nano").transformer, [make_branch(), make_branch((3, 3))]
    cache, reads = SeaCache(model, SeaCacheConfig(threshold=9)), []
    model(branches, TIMESTEP)
    for number in range(5):
        with host_reads() as seen:
            step = Step(branches, number, 5, 0.9 - number / 10, TIMESTEP)
            is_due = cache.rows_to_compute(step)
            cache.fill_skipped(step, [torch.zeros(1)] * step.rows, [torch.ones(1)] * sum(is_due))
        reads.append(seen)
    assert reads == [[], ["tolist"], ["tolist"], [], []]


@pytest.mark.parametrize("name", CACHES)
@pytest.mark.parametrize("arguments", [{}, {"guidance_interval": (500, 950)}])
def test_in_a_batch_each_sample_skips_as_it_would_alone(pipe, name, arguments):
    prompts = ["a", "a long and winding road", "b"]
    noise = torch.randn(3, 6, 1, 3, 5, generator=seeded()) * torch.tensor([0.3, 1, 5]).view(3, 1, 1, 1, 1)
    exact = draw(pipe, prompts, latents=noise, **arguments).images
    pipe.enable_cache(*CACHES[name]())
    together = draw(pipe, prompts, latents=noise, **arguments)
    alone = [draw(pipe, prompt, latents=start[None], **arguments) for prompt, start in zip(prompts, noise, strict=True)]
    assert_close(together.images, torch.cat([result.images for result in alone]), 1e-5)
    skipped = [result.stats.passes_skipped for result in alone]
    assert together.stats.passes_skipped == sum(skipped) and len(set(skipped)) > 1
    assert_differs(together.images, exact)


@pytest.mark.parametrize("name", CACHES)
def test_no_call_leaves_a_trace_on_the_next(pipe, folder_of, name):
    fresh = quiet(Cosmos3ImagePipeline.from_pretrained(folder_of("nano")))
    exact = draw(fresh).images
    fresh.enable_cache(*CACHES[name]())
    expected = draw(fresh).images

    def fail_in_step_0():
        with pipe.transformer.gen_layers[2].register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
            draw(pipe, "another")

    def interrupt():
        draw(pipe, seed=3, callback_on_step_end=lambda view, step, *_: setattr(view, "_interrupt", step == 6))

    draw(pipe)
    pipe.enable_cache(*CACHES[name]())
    for disturb in (lambda: None, lambda: draw(pipe, width=32, num_inference_steps=7), interrupt, fail_in_step_0):
        disturb()
        assert torch.equal(draw(pipe).images, expected)
    pipe.disable_cache()
    assert torch.equal(draw(pipe).images, exact)


@pytest.mark.parametrize("name", ["dbcache", "taylorseer"])
def test_cache_dits_own_entry_gives_the_numbers_of_its_own_patched_forward(pipe, folder_of, name, monkeypatch):
    other = quiet(Cosmos3ImagePipeline.from_pretrained(folder_of("nano")))
    exact = draw(other).images
    cache_dit.enable_cache(pipe, *CACHES[name]())
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: draw(pipe), range(4)))
    assert results[0].stats.passes_skipped == 2 * len(cache_dit.summary(pipe)[-1].cached_steps) > 0
    assert torch.equal(draw(other).images, exact)  # a second instance is untouched
    other.enable_cache(*CACHES[name]())
    with monkeypatch.context() as patch:  # the library unaided: its own wrapper and its one shared context
        patch.setattr("omni_pipelines.cosmos3.pipeline.active_step_cache", lambda *_: None)
        unaided = draw(pipe).images
    for result in (*results, draw(other)):
        assert_close(result.images, unaided, 1e-6)
    cache_dit.disable_cache(pipe)
    assert torch.equal(draw(pipe).images, exact)


def test_cache_dit_still_adapts_diffusers_own_class(stock):
    adapter = cache_dit.caching.block_adapters.BlockAdapterRegister.get_adapter(stock("nano"), skip_post_init=True)
    assert adapter.blocks is stock("nano").transformer.layers


@pytest.mark.parametrize("name", ["dbcache", "taylorseer"])
def test_a_call_with_cache_dit_logs_nothing(pipe, name, monkeypatch):
    pipe.enable_cache(*CACHES[name]())
    monkeypatch.setattr(cache_dit.logger._default_handler, "stream", printed := io.StringIO())
    assert draw(pipe).stats.steps == 20 and printed.getvalue() == ""


def test_cache_dit_can_keep_the_branches_apart(pipe):
    pipe.enable_cache(dbcache(enable_separate_cfg=True))
    sizes = []
    with pipe.transformer.gen_layers[0].register_forward_pre_hook(lambda _, args: sizes.append(len(args[0]))):
        assert draw(pipe).stats.passes_skipped > 0
    assert sizes == [6] * 40


@pytest.mark.parametrize("separate", [False, True])
def test_cache_dits_mask_and_cap_count_the_calls_steps_across_a_guidance_interval(pipe, separate):
    def full_steps(config):
        ran, now = set(), [0]
        pipe.enable_cache(config)
        with pipe.transformer.gen_layers[1].register_forward_hook(lambda *_: ran.add(now[-1])):
            draw(
                pipe,
                num_inference_steps=12,
                guidance_interval=(700, 950),
                callback_on_step_end=lambda _, n, *__: now.append(n + 1),
            )
        pipe.disable_cache()
        return ran

    mask = [1, 1, 1, 0, 0, 1, 0, 0, 1, 0, 1, 1]
    masked = full_steps(
        dbcache(steps_computation_mask=mask, steps_computation_policy="static", enable_separate_cfg=separate)
    )
    assert masked - {7} == {step for step, full in enumerate(mask) if full}  # the interval closes at step 7
    assert len(full_steps(dbcache(residual_diff_threshold=0.9, max_cached_steps=2))) == 10


def test_two_caches_at_once_are_refused(pipe):
    pipe.enable_cache("seacache")
    for second in (lambda: pipe.enable_cache(dbcache()), lambda: cache_dit.enable_cache(pipe, dbcache())):
        with pytest.raises(ValueError, match="already on"):
            second()
    pipe.disable_cache()
    cache_dit.enable_cache(pipe, dbcache())
    with pytest.raises(ValueError, match="already on"):
        pipe.transformer.enable_cache(SeaCacheConfig())


@pytest.mark.parametrize("name", CACHES)
def test_an_output_records_its_cache_in_a_form_that_enables_it_again(pipe, name, tmp_path):
    pipe.enable_cache(*CACHES[name]())
    result = draw(pipe, output_type="pt")
    assert json.dumps(result.cache).encode() in result.save(tmp_path / "a.png")[0].read_bytes()
    (tmp_path / "cache.json").write_text(json.dumps(result.cache))
    pipe.disable_cache()
    pipe.enable_cache(tmp_path / "cache.json")
    assert torch.equal(draw(pipe, output_type="pt").images, result.images)


def test_numpy_numbers_and_other_calibrators_are_recorded(pipe):
    for choice in (SeaCacheConfig(np.float64(0.5)), CacheDitConfig(dbcache(), cache_dit.DMDCalibratorConfig())):
        assert from_json(json.loads(json.dumps(to_json(choice)))) == choice


def test_a_file_may_choose_fewer_steps(pipe, tmp_path):
    (tmp_path / "a.json").write_text('{"omni_cache": 1, "method": "steps", "settings": {"num_inference_steps": 7}}')
    pipe.enable_cache(str(tmp_path / "a.json"))
    assert [draw(pipe, num_inference_steps=steps).stats.steps for steps in (None, 3)] == [7, 3]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (0.25, "should be a SeaCacheConfig"),
        ("teacache", "neither 'seacache' nor a file"),
        (cache_dit.DBCacheConfig(), "3 layers"),
        (cache_dit.DBPruneConfig(), "DBCacheConfig is supported"),
        (SeaCacheConfig(raw_vision_callback=print), "raw_vision_callback"),
        (
            {"omni_cache": 1, "method": "cache-dit", "settings": {"residual_diff_threshold": "0.1"}},
            "should be a number",
        ),
        ({"omni_cache": 3, "method": "seacache"}, "of this version"),
        ({"omni_cache": 1, "method": "seacache", "settings": {"treshold": 1}}, "treshold"),
        ({"omni_cache": 1, "method": "steps", "settings": {"num_inference_steps": 0}}, "greater than 0"),
    ],
)
def test_bad_choices(pipe, tmp_path, config, message):
    if isinstance(config, dict):
        (tmp_path / "a.json").write_text(json.dumps(config))
        config = tmp_path / "a.json"
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=message):
        pipe.enable_cache(config)
    assert not pipe.transformer.is_cache_enabled


def computed_steps(pipe, config, **arguments):
    ran, now = set(), [0]
    with pipe.transformer.gen_layers[1].register_forward_hook(lambda *_: ran.add(now[-1])):
        watch = {"callback_on_step_end": lambda _, n, *__: now.append(n + 1)}
        draw(pipe, num_inference_steps=12, step_cache=config, **watch, **arguments)
    return ran


def test_cache_dits_refreshes_caps_and_short_masks_hold_across_a_guidance_interval(pipe):
    closes_at_7 = {"guidance_interval": (700, 1000)}
    repeating = dbcache(residual_diff_threshold=0.9, force_refresh_step_hint=4, force_refresh_step_policy="repeat")
    capped = dbcache(residual_diff_threshold=0.9, max_accumulated_residual_diff_threshold=0.01)
    short_mask = dbcache(steps_computation_mask=[1, 1, 0], steps_computation_policy="static")
    for config in (repeating, capped, short_mask):
        assert computed_steps(pipe, config, **closes_at_7) == computed_steps(pipe, config) | {7}


def test_cache_dit_decides_alone_in_a_process_group(pipe, monkeypatch):
    expected = draw(pipe, step_cache=dbcache()).images
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda *_: 2)
    assert torch.equal(draw(pipe, step_cache=dbcache()).images, expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"steps_computation_policy": "Static"},
        {"residual_diff_threshold": True},
        {"residual_diff_threshold": "n/a"},
        {"max_cached_steps": None},
        {"Bn_compute_blocks": -1},
        {"steps_computation_mask": 1},
    ],
)
def test_a_wrong_value_in_a_cache_dit_file_is_named(pipe, settings):
    record = {"omni_cache": 1, "method": "cache-dit", "settings": {"Fn_compute_blocks": 1.0}}
    assert from_json(record).cache_config.Fn_compute_blocks == 1
    with pytest.raises(ValueError, match=f"`{min(settings)}` should be"):
        pipe.enable_cache(record | {"settings": record["settings"] | settings})
