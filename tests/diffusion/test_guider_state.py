"""`guider`, against a plain loop over diffusers' transformer."""

import json
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import torch
from diffusers import ClassifierFreeGuidance, LayerSkipConfig, SkipLayerGuidance

from omni_pipelines import (
    ArgumentError,
    Cosmos3ActionPipeline,
    Cosmos3ImagePipeline,
    Cosmos3OmniPipeline,
    Cosmos3TransferPipeline,
    Cosmos3VideoPipeline,
    SeaCacheConfig,
    UnsafeContentError,
    identify_model,
)
from tests.helpers.checkpoints import assert_close, assert_differs, quiet, seeded
from tests.helpers.engine import lined_up
from tests.helpers.guiders import GUIDERS, MOMENTUM, SKIP_LAYER, guided_loop
from tests.helpers.hand_packed import Item, encoded, token_ids
from tests.helpers.media import smooth_frames
from tests.helpers.safety import Checker

pytestmark = pytest.mark.filterwarnings("ignore:This checkpoint is not made for")
SIGMAS = [1.0, 0.8, 0.6, 0.4, 0.2]
EULER = {"sigmas": SIGMAS, "flow_shift": 1, "negative_prompt": "", "output_type": "latent"}
SMALL = {"height": 32, "width": 48, "num_inference_steps": 5, "seed": 1, "output_type": "latent"}


def noise(*shape, seed=0):
    return torch.randn(shape, generator=seeded(seed))


def with_euler(pipe, kind):
    return quiet(kind.from_pipe(pipe, scheduler=diffusers.FlowMatchEulerDiscreteScheduler()))


def scale_of_four(cond, uncond, step):
    return uncond + 4 * (cond - uncond)


class Averaged:
    """Guidance along the mean of all steps' differences so far."""

    def __init__(self):
        self.differences = []

    def __call__(self, cond, uncond, step):
        assert step == len(self.differences)
        self.differences.append(cond - uncond)
        mean = sum(self.differences) / len(self.differences)
        return cond + mean / mean.norm()


@pytest.mark.parametrize("name", GUIDERS)
@pytest.mark.parametrize("family", ["nano", "edge"])
def test_a_video_from_an_image_equals_a_plain_loop(ours, stock, family, name):
    peer, start, (image,) = stock(family), noise(6, 3, 3, 5), smooth_frames(1)
    bare = {"add_resolution_template": False, "add_duration_template": False}
    video = {"num_frames": 9, "fps": 12, "height": 48, "width": 80, "image": image, "latents": start[None]}
    actual = with_euler(ours(family), Cosmos3VideoPipeline)("Rain", **video, **bare, **EULER, guider=GUIDERS[name]())

    items = [Item("vision", torch.cat([encoded(peer.vae, [image]), start[:, 1:]], 1), [0, 2, 4], [1, 2])]
    texts = [token_ids(peer.text_tokenizer, text) for text in ("Rain", "")]
    (expected,) = guided_loop(peer.transformer, *texts, items, SIGMAS, GUIDERS[name])
    assert_close(actual.frames[0], expected)


@pytest.mark.parametrize("name", ["projected", "skip-layer"])
def test_actions_are_guided_apart_from_the_video_and_without_unused_channels(ours, stock, name):
    peer, start, action_noise = stock("nano"), noise(6, 2, 16, 16), noise(4, 32, seed=1)
    (view,), caption = smooth_frames(1, 256, 256), {"actions": "Go"}
    robot = {"domain_name": "droid_lerobot", "raw_action_dim": 8, "chunk_size": 4, "fps": 15, "state": [0.5] * 8}
    starts = {"image": view, "latents": start[None], "action_latents": action_noise[None]}
    pipe = with_euler(ours("nano"), Cosmos3ActionPipeline)
    actual = pipe(caption, **robot, **starts, **EULER, guider=GUIDERS[name]())

    rows = torch.zeros(5, 32)
    rows[0, :8], rows[1:, :8] = 0.5, action_noise[:, :8]
    items = [
        Item("vision", torch.cat([encoded(peer.vae, [view]), start[:, 1:]], 1), [0, 24 / 15], [1]),
        Item("action", rows, [row * 6 / 15 for row in range(5)], [1, 2, 3, 4]),
    ]
    caption |= {"duration": "0s", "fps": 15.0, "resolution": {"H": 256, "W": 256}, "aspect_ratio": "1,1"}
    texts = [token_ids(peer.text_tokenizer, text) for text in (json.dumps(caption), "")]
    video, rows = guided_loop(peer.transformer, *texts, items, SIGMAS, GUIDERS[name], domain=8, used_width=8)
    assert_close(actual.frames[0], video)
    assert_close(actual.actions[0, :, :7], rows[1:, :7])


@pytest.mark.parametrize("guider", [ClassifierFreeGuidance(4), scale_of_four])
@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (Cosmos3ImagePipeline, {"guidance_interval": (700, 1000)}),
        (Cosmos3ImagePipeline, {"image": smooth_frames(1)[0], "strength": 0.6}),
        (Cosmos3ImagePipeline, {"image": smooth_frames(1)[0]}),
        (Cosmos3VideoPipeline, {"num_frames": 5, "enable_sound": True, "output_type": "pt"}),
        (Cosmos3TransferPipeline, {"controls": {"depth": smooth_frames(5)}, "control_guidance": 2}),
    ],
)
def test_classifier_free_guidance_as_a_guider_equals_the_scale(ours, kind, arguments, guider):
    pipe = ours("nano", kind)
    actual, expected = (
        pipe("a", "b", **SMALL | arguments, **how) for how in ({"guider": guider}, {"guidance_scale": 4})
    )
    assert_close(actual[0], expected[0])
    assert actual.stats.passes_run == expected.stats.passes_run
    if "enable_sound" in arguments:
        assert_close(actual.audio, expected.audio)


def test_skipping_layers_that_do_nothing_leaves_control_guidance_as_it_is(pipe):
    pipe.transformer.gen_layers[1].self_attn.o_proj.weight.zero_()
    pipe.transformer.gen_layers[1].mlp.down_proj.weight.zero_()
    transfer = Cosmos3TransferPipeline.from_pipe(pipe)
    arguments = SMALL | {"controls": {"depth": smooth_frames(5)}, "control_guidance": 3}
    actual = transfer("a", "b", **arguments, guider=SKIP_LAYER(start=0))
    assert_close(actual.frames, transfer("a", "b", **arguments, guidance_scale=3).frames)


def test_only_the_branches_that_a_step_needs_are_run_and_planned(ours):
    pipe = ours("nano")
    skipping, plain = pipe("a", **SMALL, guider=SKIP_LAYER()).stats, pipe("a", **SMALL).stats
    assert skipping.passes_run == 5 + 3 + 3
    assert skipping.text_tokens_computed == plain.text_tokens_computed
    assert pipe("a", **SMALL, guider=MOMENTUM(enabled=False)).stats.passes_run == 5
    assert 2 * pipe.plan("a", **SMALL, guider=SKIP_LAYER()).tokens == 3 * pipe.plan("a", **SMALL).tokens


@pytest.mark.parametrize("guider", [MOMENTUM(adaptive_projected_guidance_norm_dim=(0, 1)), SKIP_LAYER(), Averaged()])
def test_a_sample_depends_on_no_neighbour_and_no_earlier_call(ours, guider):
    pipe, prompts = ours("nano"), ["a", "a longer prompt"]
    alone = torch.cat(
        [pipe(text, **SMALL | {"seed": seed}, guider=guider).images for seed, text in enumerate(prompts, 1)]
    )
    assert_close(pipe(prompts, **SMALL, guider=guider).images, alone)

    with lined_up(pipe, 3):
        futures = [pipe.submit(text, **SMALL | {"seed": seed}, guider=guider) for seed, text in enumerate(prompts, 1)]
        unguided = pipe.submit("c", **SMALL)
    assert all(future.result().stats.steps_shared for future in futures)
    assert_close(torch.cat([future.result().images for future in futures]), alone)
    assert_close(unguided.result().images, pipe("c", **SMALL).images)


def test_a_failure_in_a_shared_pass_does_not_advance_a_guider_twice(pipe):
    expected, passes = pipe("a", **SMALL, guider=Averaged()).images, []

    def fail_once(*_):
        passes.append(None)
        if len(passes) == 3:
            raise torch.OutOfMemoryError

    def fail_at_step_one(cond, uncond, step):
        return cond * (1 / (step - 1))

    pipe.transformer.register_forward_hook(fail_once)
    with ThreadPoolExecutor(3) as pool, lined_up(pipe, 3):
        futures = [pool.submit(pipe, "a", **SMALL, guider=one) for one in (Averaged(), fail_at_step_one, Averaged())]
    assert isinstance(futures[1].exception(), ZeroDivisionError)
    for future in futures[::2]:
        assert_close(future.result().images, expected)


@pytest.mark.parametrize("method", ["__call__", "submit"])
def test_a_guider_that_calls_the_pipeline_gets_an_error_and_does_not_hang(ours, method):
    pipe = ours("nano")

    def calling(cond, uncond, step):
        getattr(pipe, method)("a cone", **SMALL)
        return cond

    with pytest.raises(RuntimeError, match="inside one of its own steps"):
        pipe.submit("a cube", guider=calling, **SMALL).result(60)
    assert pipe("a cube", **SMALL).stats.steps == 5


def test_the_pipelines_guider_is_the_default_of_its_calls(pipe):
    plain, guided = pipe("a", **SMALL).images, pipe("a", **SMALL, guider=MOMENTUM())
    assert_differs(guided.images, plain)
    assert_close(pipe(**guided.settings[0], output_type="latent").images, guided.images)
    unguided_identity = identify_model(pipe)

    pipe.guider = MOMENTUM()
    assert_close(Cosmos3ImagePipeline.from_pipe(pipe)("a", **SMALL).images, guided.images)
    assert_close(pipe("a", **SMALL, guider=False).images, plain)
    assert identify_model(pipe) != unguided_identity
    plan = pipe.plan("a", **SMALL)
    pipe.guider.disable()
    assert_close(pipe.submit(plan).result().images, guided.images)
    assert pipe("a", **SMALL).settings[0]["guider"]["enabled"] is False

    pipe.guider = scale_of_four
    with pytest.raises(ArgumentError, match="function"):
        identify_model(pipe)
    drop_in = Cosmos3OmniPipeline.from_pipe(pipe)
    arguments = {"height": 32, "width": 32, "num_frames": 1, "num_inference_steps": 2, "output_type": "latent"}
    actual = drop_in("a", **arguments, generator=seeded()).video
    drop_in.guider = None
    assert_close(actual, drop_in("a", **arguments, generator=seeded(), guidance_scale=4).video)


def test_a_sweep_over_guiders(ours):
    pipe, arguments = ours("nano"), {"height": 32, "width": 32, "num_inference_steps": 3, "seed": 1}
    sweep = pipe.sweep("a", **arguments, guider=[MOMENTUM(), scale_of_four, None])
    assert ["guider" in settings for settings in sweep.settings] == [True, False, False]
    assert sweep.images[0] != sweep.images[1]
    assert sweep.grid().images[0].width >= 3 * 32


def test_step_caches_and_compiled_layers(pipe):
    arguments = SMALL | {"num_inference_steps": 12, "guider": SKIP_LAYER()}
    exact = pipe("a", **arguments).images
    cached = pipe("a", **arguments, step_cache=SeaCacheConfig(0.4))
    assert cached.stats.passes_skipped
    assert_close(cached.images, exact, 0.05)
    assert_close(pipe.compile(backend="eager")("a", **arguments).images, exact)


def test_cache_dit_takes_every_guider_but_skip_layer(ours):
    pipe, config = ours("nano"), pytest.importorskip("cache_dit").DBCacheConfig(Fn_compute_blocks=1)
    assert_close(
        pipe("a", **SMALL, guider=MOMENTUM(), step_cache=config).images, pipe("a", **SMALL, guider=MOMENTUM()).images
    )
    with pytest.raises(ArgumentError, match="cache-dit"):
        pipe.plan("a", **SMALL, guider=SKIP_LAYER(), step_cache=config)


def test_skip_layer_guidance_refuses_a_group_offload(pipe):
    pipe.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")
    with pytest.raises(ArgumentError, match="group offload"):
        pipe.plan("a", **SMALL, guider=SKIP_LAYER())


class Subclass(ClassifierFreeGuidance):
    pass


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"guider": diffusers.PerturbedAttentionGuidance(perturbed_guidance_layers=[1])}, "be 'PerturbedAttention"),
        ({"guider": Subclass()}, "cannot be .*Subclass"),
        ({"guider": ClassifierFreeGuidance}, "an instance"),
        ({"guider": "apg"}, "or a function"),
        ({"guider": lambda cond, uncond: cond}, "three arguments"),
        ({"guider": lambda cond, uncond, step: cond[0]}, r"shape \[1, 6, 1, 2, 3\]"),
        ({"guider": ClassifierFreeGuidance(float("nan"))}, "finite number"),
        ({"guider": MOMENTUM(adaptive_projected_guidance_norm_dim=5)}, "should name dimensions"),
        ({"guider": GUIDERS["zero-star"](guidance_rescale=0.5)}, "NaN"),
        ({"guider": SKIP_LAYER(skip_layer_guidance_layers=[1, 3])}, "layers 0 to 2"),
        ({"guider": SKIP_LAYER(skip_layer_guidance_layers=[0, 1, 2])}, "not all"),
        ({"guider": SkipLayerGuidance(skip_layer_config=LayerSkipConfig([1], skip_ff=False))}, "whole layers"),
        ({"guider": {"_class_name": "ClassifierFreeGuidance", "eta": 1}}, "no valid ClassifierFreeGuidance"),
        ({"guider": scale_of_four, "guidance_scale": 4}, "`guidance_scale` does not go with a `guider`"),
        ({"guider": scale_of_four, "normalize_cfg": True}, "`normalize_cfg` does not go with a `guider`"),
    ],
)
def test_what_cannot_be_honoured_is_refused(ours, arguments, message):
    with pytest.raises(ArgumentError, match=message):
        ours("nano")("a", **SMALL, **arguments)


def test_other_refusals(ours, pipe):
    with pytest.raises(ArgumentError, match=r"distilled.*`guider`"):
        ours("distilled")("a", height=32, width=32, guider=MOMENTUM())
    with pytest.raises(ArgumentError, match="AutoGuidance"):
        pipe.guider = diffusers.AutoGuidance(auto_guidance_layers=[1], dropout=1.0)
    with pytest.raises(AttributeError, match="does not go with a `guider`"):
        pipe("a", **SMALL, guider=MOMENTUM(), callback_on_step_end=lambda own, *_: setattr(own, "_guidance_scale", 2))
    pipe.safety_checker = Checker()
    with pytest.raises(UnsafeContentError, match="`guider` can draw"):
        pipe("a", "bleeding", **SMALL, guider=lambda cond, uncond, step: uncond)
