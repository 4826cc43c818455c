"""Whole rollouts of both kinds of causal checkpoint, against a pass with the full mask through diffusers' layers."""

import json
import math
from threading import Event

import diffusers
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from omni_pipelines import ArgumentError, Cosmos3WorldPipeline, SeaCacheConfig, read_metadata
from omni_pipelines.spec.prompts import TRANSFER_SYSTEM_PROMPT
from tests.helpers.checkpoints import WORLD_SIGMAS, WORLD_STATISTICS, assert_close, assert_differs, load
from tests.helpers.hand_packed import encoded, token_ids
from tests.helpers.naive_world import NaiveWorld
from tests.helpers.worlds import SCENE, SIZE, audit, random_frames, random_rows

USED_SLOTS = {"agibotworld": [*range(18), *range(33, 43), 58], "camera_pose": list(range(9))}


@pytest.fixture
def sim(ours):
    return ours("bimanual", Cosmos3WorldPipeline)


@pytest.fixture
def transfer(ours):
    return ours("sim-transfer", Cosmos3WorldPipeline)


def stock_transformer(folder):
    return diffusers.Cosmos3OmniTransformer.from_pretrained(folder / "transformer")


def normalized(folder, rows, names):
    statistics = json.loads((folder / WORLD_STATISTICS).read_text())["global"]
    low, high = torch.tensor(statistics["q01"]), torch.tensor(statistics["q99"])
    values = torch.asinh((rows - (low + high) / 2) / ((high - low) / 2)) / math.asinh(1)
    return values * torch.tensor([[slot in USED_SLOTS[name] for slot in range(59)] for name in names])


@pytest.mark.parametrize(
    ("changes", "window", "sinks"),
    [({}, 5, 1), ({"image": None, "num_inference_steps": 2}, 5, 1), ({"window_frames": 2, "sink_frames": 0}, 2, 0)],
)
def test_a_rollout_of_actions_equals_the_full_mask(sim, folder_of, changes, window, sinks):
    """Ten latent frames slide the window, the domain changes within a frame, and the last chunk is short."""
    folder, rows, names = folder_of("bimanual"), random_rows(36), ["camera_pose"] * 6 + ["agibotworld"] * 30
    arguments = SCENE | changes
    actual = sim(**arguments, actions=rows, domain_name=names, output_type="latent").frames[0]

    ids, values = token_ids(sim.text_tokenizer, "a robot"), normalized(folder, rows, names)
    naive = NaiveWorld(stock_transformer(folder), ids, 30, 2, window, sinks, values, [2] * 6 + [15] * 30)
    first = arguments["image"] and encoded(sim.vae, [arguments["image"]])
    sigmas = [1, 5 / 6] if "num_inference_steps" in changes else WORLD_SIGMAS
    assert_close(actual, naive.rollout((6, 10, 2, 4), 3, first, later_sigmas=sigmas))
    assert_differs(actual, naive._replace(window=window + 1).rollout((6, 10, 2, 4), 3, first, later_sigmas=sigmas))


def test_a_rollout_of_a_control_equals_the_full_mask(transfer, folder_of):
    control = random_frames(25)
    actual = transfer("a street", controls={"depth": control}, fps=10, seed=3, output_type="latent", **SIZE).frames[0]

    prompt = "a street. The video is 2.5 seconds long and is of 10 FPS. This video is of 32x64 resolution."
    ids = token_ids(transfer.text_tokenizer, prompt, TRANSFER_SYSTEM_PROMPT)
    naive = NaiveWorld(stock_transformer(folder_of("sim-transfer")), ids, 10, 1, 4, 1)
    assert_close(actual, naive.rollout((6, 7, 2, 4), 3, control=encoded(transfer.vae, control)))


def test_frames_that_are_decoded_chunk_by_chunk_equal_the_stock_vaes(sim):
    latents = sim(**SCENE, actions=random_rows(20), output_type="latent").frames
    mean, deviation = (torch.tensor(sim.vae.config[f"latents_{name}"]).view(-1, 1, 1, 1) for name in ("mean", "std"))
    expected = sim.vae.decode(latents * deviation + mean).sample.transpose(1, 2) / 2 + 0.5
    assert_close(sim(**SCENE, actions=random_rows(20), output_type="pt").frames, expected)
    assert_close(sim.decode(latents, output_type="pt").frames, expected)


def test_an_image_is_encoded_on_its_canvas_and_never_enlarged(sim):
    (image,) = random_frames(1, height=40, width=70)
    actual = sim("a", image=image, num_frames=1, output_type="latent")
    padded = np.pad(np.asarray(image), [(0, 440), (0, 762), (0, 0)], "edge")
    assert_close(actual.frames[0], encoded(sim.vae, [padded])[..., :2, :4])
    assert "height" not in actual.settings[0]
    sizes = [sim.plan("a", image=torch.zeros(3, *size)).size for size in ((360, 640), (1080, 1920))]
    assert sizes == [(352, 640), (464, 832)]


@pytest.mark.parametrize(("name", "mode"), [("seg", "nearest"), ("depth", "bilinear"), ("blur", "bicubic")])
def test_a_control_is_stretched_to_its_canvas_with_its_own_filter(transfer, name, mode):
    plan = transfer.plan("a", controls={name: random_frames(5, height=90, width=160)})
    frame = plan.control.first(1)[0]
    expected = F.interpolate(frame[None].float(), (480, 832), mode=mode, antialias=mode != "nearest").clamp(0, 255)
    assert_close(plan.control_pixels([frame])[:, :, 0], expected / 127.5 - 1)


def test_any_number_of_rows_gives_one_frame_more(sim, transfer):
    assert len(sim(**SCENE, actions=random_rows(10)).frames[0]) == 11
    assert len(sim(**SCENE, actions=random_rows(10), num_frames=3).frames[0]) == 3
    assert len(transfer("a", controls={"edge": random_frames(7)}, **SIZE).frames[0]) == 7


def test_samples_and_submitted_calls_share_passes_and_equal_each_alone(sim):
    prompts, rows = ["a robot", "a much longer prompt " * 4], torch.stack([random_rows(16, seed) for seed in (0, 1)])
    common = SCENE | {"output_type": "pt"}
    batch = sim(**common | {"prompt": prompts}, actions=rows)
    assert (batch.stats.steps, batch.stats.steps_shared, batch.stats.passes_run) == (8, 8, 16)
    futures = [sim.submit(**common | {"prompt": prompts[i], "seed": 3 + i}, actions=rows[i]) for i in (0, 1)]
    for index, future in enumerate(futures):
        assert_close(future.result().frames[0], batch.frames[index])
        assert future.plan.steps == future.result().stats.steps
    assert audit(sim, []) == 0


def test_a_saved_rollout_can_be_made_again_from_its_settings(sim, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    SCENE["image"].save(tmp_path / "first.png")
    (tmp_path / "rows.json").write_text(json.dumps(random_rows(16).tolist()))
    files = {"image": tmp_path / "first.png", "actions": tmp_path / "rows.json"}
    sim(**SCENE | files | {"seed": None}, save_to=tmp_path / "streamed.mp4")
    saved = read_metadata(tmp_path / "streamed.mp4")
    assert saved["pipeline"] == "world"
    sim(**saved["settings"]).save(tmp_path / "again.mp4")
    assert (tmp_path / "again.mp4").read_bytes() == (tmp_path / "streamed.mp4").read_bytes()


def test_cosmos_frameworks_object_holds_normalized_rows_and_their_domains(sim, folder_of):
    rows, names = random_rows(), ["camera_pose"] * 4 + ["agibotworld"] * 4
    values = normalized(folder_of("bimanual"), rows, names).tolist()
    given = {"action_space": "normalized_unified_v1", "action": values, "domain_names": names}
    expected = sim(**SCENE, actions=rows, domain_name=names, output_type="latent").frames
    assert_close(sim(**SCENE, actions=given, output_type="latent").frames, expected)


def test_a_callback_sees_each_denoising_step_and_can_stop_or_cancel(sim, tmp_path):
    seen = []

    def stop_in_the_second_chunk(pipe, step, timestep, tensors):
        seen.append((step, tuple(tensors["latents"].shape)))
        pipe._interrupt = len(seen) == 6

    result = sim(**SCENE, actions=random_rows(32), callback_on_step_end=stop_in_the_second_chunk)
    assert seen == [(step, (1, 6, 2, 2, 4)) for step in (0, 1, 2, 3, 0, 1)] and len(result.frames[0]) == 17
    cancel = Event()
    with pytest.raises(InterruptedError):
        sim(**SCENE, cancel=cancel, callback_on_step_end=lambda *_: cancel.set(), save_to=tmp_path / "a.mp4")
    assert not list(tmp_path.iterdir())


def test_a_callback_cannot_turn_guidance_on(sim):
    def guide(pipe, *_):
        pipe._guidance_scale = 3

    with pytest.raises(ArgumentError, match="has no guidance"):
        sim(**SCENE, callback_on_step_end=guide)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"actions": torch.zeros(8, 58)}, r"\[steps, 59\]"),
        ({"actions": random_rows(), "normalized": True}, "Row 0 of `actions` should have 0 in slot 18"),
        ({"actions": np.full((8, 59), np.inf)}, "finite"),
        ({"actions": {"action": [], "action_space": "raw"}}, "action_space"),
        ({"actions": {"action": "other.json", "action_space": "normalized_unified_v1"}}, "list of rows"),
        ({"actions": random_rows(), "num_frames": 10}, "end after 9 frames"),
        ({"actions": random_rows(), "domain_name": ["camera_pose"] * 3}, "each of 8 rows"),
        ({"domain_name": "umi"}, "should be one of agibotworld"),
        ({"num_inference_steps": 3}, "2 or 4"),
        ({"window_frames": 2}, "at least 2 more than `sink_frames` 1"),
        ({"window_frames": 10**6}, "OMNI_MAX_WINDOW_FRAMES"),
        ({"num_frames": 10**6}, "OMNI_MAX_WORLD_FRAMES"),
        ({"num_frames": 90_000, "height": 480, "width": 832}, "Without an .mp4 as `save_to`"),
        ({"height": None}, "both `width` and `height`"),
        ({"height": 40}, "multiple of 16"),
        ({"image": None, "controls": {"depth": random_frames(5)}}, "takes `actions`"),
    ],
)
def test_wrong_arguments_for_actions_are_named(sim, arguments, message):
    with pytest.raises(ArgumentError, match=message):
        sim.plan(**SCENE | arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs `controls`, with a video for one of edge"),
        ({"controls": {"wsm": random_frames(5)}}, "one of edge"),
        ({"controls": "edge"}, "one video"),
        ({"controls": {"edge": random_frames(5), "depth": random_frames(5)}}, "one video"),
        ({"controls": {"edge": random_frames(5)}, "image": SCENE["image"]}, "`image` does not go with `controls`"),
        ({"controls": {"edge": random_frames(5)}}, "from 64x32 to 832x480 would distort"),
    ],
)
def test_wrong_arguments_for_a_control_are_named(transfer, arguments, message):
    with pytest.raises(ArgumentError, match=message):
        transfer.plan("a", **arguments)


def test_what_a_world_model_cannot_use_is_refused(folder_of):
    sim = load(folder_of("bimanual"), Cosmos3WorldPipeline)
    world = sim.start(**SCENE)
    sim.enable_cache(SeaCacheConfig())
    for run in (lambda: sim(**SCENE), lambda: world.step(random_rows())):
        with pytest.raises(ArgumentError, match="step cache"):
            run()
    sim.disable_cache()
    sim.vae.enable_tiling()
    with pytest.raises(ValueError, match="tiling"):
        world.step(random_rows())
    sim.guider = diffusers.ClassifierFreeGuidance()
    with pytest.raises(ArgumentError, match="guider"):
        sim(**SCENE)
