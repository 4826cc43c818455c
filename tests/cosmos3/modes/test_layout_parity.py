"""Editing, sound input, the state row and a last frame, against diffusers."""

import json

import diffusers
import pytest
import torch
from PIL import Image

from omni_pipelines import Cosmos3ActionPipeline, Cosmos3ImagePipeline, Cosmos3VideoPipeline
from tests.helpers.checkpoints import assert_close, quiet, seeded
from tests.helpers.hand_packed import Item, denoised, encoded, token_ids
from tests.helpers.media import smooth_frames

pytestmark = pytest.mark.filterwarnings("ignore:This checkpoint is not made for")
SIGMAS = [1.0, 0.5, 0.25]
EULER = {"sigmas": SIGMAS, "flow_shift": 1, "guidance_scale": 3, "negative_prompt": "", "output_type": "latent"}
(IMAGE,) = smooth_frames(1)


@pytest.fixture
def with_euler(ours):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return lambda family, kind: quiet(kind.from_pipe(ours(family), scheduler=scheduler))


def noise(*shape, seed=0):
    return torch.randn(shape, generator=seeded(seed))


@pytest.mark.parametrize("family", ["nano", "edge"])
def test_editing_by_instruction(with_euler, stock, family):
    peer, start = stock(family), noise(6, 1, 3, 5)
    actual = with_euler(family, Cosmos3ImagePipeline)(
        "Make it blue", image=IMAGE, height=48, width=80, latents=start[None], **EULER
    )
    system = "You are a helpful assistant who will edit images based on the user's instructions."
    size = "This image is of 48x80 resolution."
    texts = [token_ids(peer.text_tokenizer, text, system) for text in (f"Make it blue. {size}", size)]
    items = [Item("vision", encoded(peer.vae, [IMAGE]), [0], []), Item("vision", start, [1], [0])]
    assert_close(actual.images[0], denoised(peer.transformer, *texts, items, SIGMAS, 3)[1])


@pytest.mark.parametrize("family", ["hearing-nano", "hearing-edge"])
def test_audio_as_a_condition(with_euler, stock, family):
    """Nine frames at 12 fps are 36,000 samples. They fill 18 latents, and the 19th is generated."""
    peer, start, sound_noise, sound = stock(family), noise(6, 3, 3, 5), noise(4, 19, seed=1), noise(2, 36_000, seed=2)
    bare = {"add_resolution_template": False, "add_duration_template": False}
    clip = {"num_frames": 9, "fps": 12, "height": 48, "width": 80, "image": IMAGE, "audio": sound / 9}
    starts = {"latents": start[None], "sound_latents": sound_noise[None]}
    actual = with_euler(family, Cosmos3VideoPipeline)("Rain", **clip, **bare, **starts, **EULER)

    with torch.no_grad():
        heard = peer.sound_tokenizer.encode(sound[None] / 9, force_pad=True).latent_dist.mode()[0]
    items = [
        Item("vision", torch.cat([encoded(peer.vae, [IMAGE]), start[:, 1:]], 1), [0, 2, 4], [1, 2]),
        Item("sound", torch.cat([heard[:, :18], sound_noise[:, 18:]], 1), [n * 24 / 25 for n in range(19)], [18]),
    ]
    texts = [token_ids(peer.text_tokenizer, text) for text in ("Rain", "")]
    picture, _ = denoised(peer.transformer, *texts, items, SIGMAS, 3)
    assert_close(actual.frames[0], picture)
    assert torch.equal(actual.audio[0], sound / 9)


@pytest.mark.parametrize("family", ["nano", "edge"])
def test_the_state_row(with_euler, stock, family):
    peer, start, action_noise = stock(family), noise(6, 2, 16, 16), noise(4, 32, seed=1)
    (view,), state = smooth_frames(1, 256, 256), [0.1, -0.2, 0.3, 0.4, -0.5, 0.6, 0.7, 0.25]
    robot = {
        "domain_name": "droid_lerobot",
        "raw_action_dim": 8,
        "chunk_size": 4,
        "fps": 15,
        "view_point": "wrist_view",
    }
    starts = {"latents": start[None], "action_latents": action_noise[None]}
    actual = with_euler(family, Cosmos3ActionPipeline)("Go", image=view, state=state, **robot, **starts, **EULER)

    rows = torch.zeros(5, 32)
    rows[0, :8], rows[1:, :8] = torch.tensor([*state[:7], 1 - state[7]]), action_noise[:, :8]
    items = [
        Item("vision", torch.cat([encoded(peer.vae, [view]), start[:, 1:]], 1), [0, 24 / 15], [1]),
        Item("action", rows, [row * 6 / 15 for row in range(5)], [1, 2, 3, 4]),
    ]
    caption = {
        "cinematography": {"framing": "This video is captured from a wrist-mounted camera."},
        "actions": [{"time": "0:00-0:00", "description": "Go."}],
        **{"duration": "0s", "fps": 15.0, "resolution": {"H": 256, "W": 256}, "aspect_ratio": "1,1"},
    }
    texts = [token_ids(peer.text_tokenizer, text) for text in (json.dumps(caption), "")]
    picture, rows = denoised(peer.transformer, *texts, items, SIGMAS, 3, domain=8, used_width=8)
    assert_close(actual.frames[0], picture)
    assert_close(actual.actions[0], torch.cat([rows[1:, :7], 1 - rows[1:, 7:8]], 1))


@pytest.mark.parametrize("family", ["nano", "edge"])
def test_a_last_image_equals_the_built_video(ours, stock, family):
    last = IMAGE.transpose(Image.Transpose.ROTATE_180)
    shared = {"num_frames": 17, "height": 48, "width": 80, "num_inference_steps": 3, "output_type": "pt"}
    actual = ours(family, Cosmos3VideoPipeline)("a", image=IMAGE, last_image=last, seed=0, recipe="diffusers", **shared)
    built = {"video": [IMAGE] * 8 + [last] * 9, "condition_frame_indexes_vision": [0, 4]}
    assert_close(actual.frames[0], stock(family)("a", generator=seeded(), **built, **shared).video)


def test_normalize_cfg_takes_one_length_over_image_and_audio(with_euler):
    """One step from 1 to 0 subtracts the velocity, so each velocity can be read from a result."""
    pipe, start = with_euler("nano", Cosmos3VideoPipeline), noise(1, 6, 2, 3, 5)
    seen = []
    hook = pipe.transformer.register_forward_hook(lambda _, __, output: seen.append(output))
    arguments = EULER | {"sigmas": [1.0], "guidance_scale": 30, "num_frames": 5, "height": 48, "width": 80}
    actual = pipe("a cube", latents=start, seed=0, enable_sound=True, normalize_cfg=True, **arguments).frames
    hook.remove()
    ((towards, away),) = seen
    guided = [b + 30 * (a - b) for a, b in zip(towards, away, strict=True)]
    factor = torch.cat([x.flatten() for x in towards]).norm() / torch.cat([x.flatten() for x in guided]).norm()
    assert factor < 0.99
    assert_close(actual, start - factor * guided[0])


def test_sigmas_are_shifted_as_in_diffusers(ours):
    scheduler, seen = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0), []
    pipe = quiet(Cosmos3ImagePipeline.from_pipe(ours("nano"), scheduler=scheduler))
    for shift in (3.0, "scheduler"):
        watch = {"callback_on_step_end": lambda _, step, timestep, tensors: seen.append(timestep)}
        pipe("a", height=32, width=32, sigmas=[0.9, 0.4, 0.1, 0], flow_shift=shift, **watch)
    scheduler.set_timesteps(sigmas=[0.9, 0.4, 0.1])
    assert_close(torch.stack(seen), scheduler.timesteps.repeat(2), 1e-6)
