"""A script for diffusers' class gives the same numbers on ours, in every mode."""

import inspect

import diffusers
import numpy as np
import pytest
import torch

from omni_pipelines import Cosmos3OmniPipeline, Cosmos3VideoPipeline
from omni_pipelines.apps.comparison import diffusers_twin
from tests.helpers.actions import condition
from tests.helpers.checkpoints import assert_close, quiet, seeded
from tests.helpers.media import smooth_frames
from tests.helpers.safety import Checker

SIZE = {"height": 48, "width": 80, "num_frames": 13}
FRAMES = smooth_frames(14)
LARGE = smooth_frames(9, 96, 160)
pytestmark = pytest.mark.filterwarnings("ignore:This checkpoint is not made for")


def assert_same_result(ours, stock, family, **arguments):
    arguments = {"prompt": "A cube slides.", "num_inference_steps": 4, "output_type": "pt"} | arguments
    actual, expected = (
        pipe(**arguments, generator=seeded(1)) for pipe in (ours(family, Cosmos3OmniPipeline), stock(family))
    )
    assert type(actual) is type(expected) and list(actual) == list(expected)
    for got, wanted in zip(actual.values(), expected.values(), strict=True):
        assert_close(*((got[0], wanted[0]) if isinstance(wanted, list) else (got, wanted)))


VIDEO = {
    "text": {},
    "image": {"image": smooth_frames(1, 70, 90)[0]},
    "video": {"video": FRAMES},
    "sound": {"enable_sound": True, "fps": 29.97},
}


@pytest.mark.parametrize("output_type", ["latent", "pt"])
@pytest.mark.parametrize(
    ("family", "mode"),
    [(family, mode) for family in ("nano", "super", "edge") for mode in VIDEO if (family, mode) != ("edge", "sound")],
)
def test_video(ours, stock, family, mode, output_type):
    assert_same_result(ours, stock, family, **SIZE, **VIDEO[mode], output_type=output_type)


@pytest.mark.parametrize(
    "changes",
    [
        {"num_frames": 1},
        {"num_frames": 1, "enable_sound": True},
        {"image": FRAMES[0], "enable_sound": True, "fps": 10, "negative_prompt": ["still"]},
        {"image": np.array(FRAMES[0]) / 255, "add_duration_template": False, "use_system_prompt": False},
        {"video": LARGE, "condition_video_keep": "last", "enable_sound": True},
        {"video": FRAMES, "condition_frame_indexes_vision": [0, 2]},
        {"video": np.stack(LARGE).astype(np.float32) / 255, "condition_frame_indexes_vision": [1]},
        {"latents": torch.randn(1, 6, 4, 3, 5), "enable_sound": True, "sound_latents": torch.randn(4, 14)},
    ],
    ids=lambda changes: "-".join(changes),
)
def test_video_arguments(ours, stock, changes):
    assert_same_result(ours, stock, "nano", **SIZE | changes)


def test_frames_off_the_grid_round_down_with_a_warning(ours, stock):
    with pytest.warns(UserWarning, match="so 9 are made"):
        assert_same_result(ours, stock, "nano", **SIZE | {"num_frames": 12})


@pytest.mark.parametrize("mode", ["text", "image"])
def test_mini_videos(ours, stock, mode):
    assert_same_result(ours, stock, "mini", **SIZE | {"num_frames": 5}, **VIDEO[mode])


@pytest.mark.parametrize("mode", ["text", "image"])
def test_distilled_video_matches_the_modular_pipeline(ours, stock, mode):
    arguments = {"prompt": "a cone", "output_type": "pt"} | SIZE | VIDEO[mode]
    pipe = ours("distilled", Cosmos3VideoPipeline)
    expected = diffusers_twin(pipe, stock("distilled").transformer)(**arguments, generator=seeded(2))
    assert_close(pipe(**arguments, seed=2, recipe="diffusers").frames[0], expected)


@pytest.mark.parametrize("family", ["nano", "super", "edge"])
@pytest.mark.parametrize("mode", ["forward_dynamics", "inverse_dynamics", "policy"])
def test_actions(ours, stock, family, mode):
    assert_same_result(ours, stock, family, action=condition(mode), fps=20)


@pytest.mark.filterwarnings("ignore:.*(spans|asks for)")
@pytest.mark.parametrize(
    ("action", "arguments"),
    [
        (condition("policy", image=smooth_frames(1, 300, 421)[0], domain_name="av"), {"guidance_scale": 1.0}),
        (condition("policy", image=smooth_frames(1, 200, 170)[0], view_point="wrist_view"), {"enable_sound": True}),
        (condition("forward_dynamics", chunk_size=8), {"fps": 0.1, "negative_prompt": "shaky"}),
        (condition("forward_dynamics", raw_actions=torch.ones(7, 10), image=None, video=FRAMES), {}),
        (condition("inverse_dynamics", chunk_size=10, domain_name="pusht"), {"output_type": "latent"}),
    ],
)
def test_action_arguments(ours, stock, action, arguments):
    assert_same_result(ours, stock, "nano", action=action, **arguments)


def test_nvidias_notebook_with_only_its_import_changed(folder_of):
    def script(kind):
        pipe = quiet(kind.from_pretrained(folder_of("nano"), dtype=torch.float32, safety_checker=None, token=None))
        pipe.scheduler = diffusers.UniPCMultistepScheduler.from_config(pipe.scheduler.config, flow_shift=10.0)
        pipe.to("cpu")
        result = pipe(
            "a robot", "", None, num_frames=1, height=32, width=32, add_resolution_template=False, generator=seeded()
        )
        video, sound = pipe("a robot", **SIZE, num_inference_steps=2, enable_sound=True, return_dict=False)
        return np.array(result.video[0], int), len(video), sound.shape, pipe.sound_tokenizer.config.sampling_rate

    (actual, *facts), (expected, *expected_facts) = script(Cosmos3OmniPipeline), script(diffusers.Cosmos3OmniPipeline)
    assert np.abs(actual - expected).max() <= 1 and facts == expected_facts


def test_the_arguments_are_diffusers_own():
    ours, theirs = (
        list(inspect.signature(kind.__call__).parameters)
        for kind in (Cosmos3OmniPipeline, diffusers.Cosmos3OmniPipeline)
    )
    assert ours == theirs


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (SIZE | {"prompt": ["a", "b"]}, "Cosmos3VideoPipeline"),
        ({"prompt": ["a", "b"], "num_frames": 1}, "Cosmos3ImagePipeline"),
        ({"negative_prompt": ["a", "b"], "action": condition("policy")}, "Cosmos3ActionPipeline"),
        (SIZE | {"generator": [seeded(), seeded()]}, "`generator`"),
        ({"image": FRAMES[0], "num_frames": 1}, "`image` would be ignored"),
        (SIZE | {"sound_latents": torch.zeros(4, 14)}, "enable_sound"),
        (SIZE | {"action_latents": torch.zeros(4, 32)}, "needs an `action`"),
        (SIZE | {"video": FRAMES, "condition_video_keep": "First"}, "'first' or 'last'"),
        (SIZE | {"condition_video_keep": "last"}, "needs a `video`"),
        ({"action": condition("policy"), "height": 64}, "`height`"),
        ({"action": condition("policy", raw_actions=torch.zeros(4, 10))}, "`actions`"),
        (SIZE | {"mixed_precision_format": "fp8"}, "FP8"),
    ],
)
def test_what_diffusers_would_drop_is_refused(ours, arguments, message):
    with pytest.raises(ValueError, match=message):
        ours("nano", Cosmos3OmniPipeline)(**{"prompt": "a"} | arguments)


def test_the_safety_check_can_be_skipped_for_one_call(pipe):
    guarded = Cosmos3OmniPipeline.from_pipe(pipe, safety_checker=Checker(lambda frames: None))
    arguments = {"prompt": "bleeding", "height": 48, "width": 32, "num_frames": 1, "num_inference_steps": 1}
    assert len(guarded(**arguments, enable_safety_check=False).video) == 1
    with pytest.raises(ValueError, match="refused"):
        guarded(**arguments)
