from functools import partial

import cv2
import diffusers
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from omni_models.cosmos3.inputs import Branch, Segment
from omni_pipelines import Cosmos3TransferPipeline
from omni_pipelines.media.controls import derive_control
from tests.helpers.checkpoints import assert_close, assert_differs, quiet, seeded
from tests.helpers.media import read_clip, smooth_frames, write_clip
from tests.helpers.prompts import observe

SMALL = {"negative_prompt": "dull", "height": 48, "width": 80, "num_inference_steps": 3, "output_type": "pt"}
DEPTH, EDGE, SEG = (smooth_frames(12, seed=seed) for seed in range(3))
pytestmark = pytest.mark.filterwarnings("ignore:.*(is not made for|take effect)")


@pytest.fixture
def transfer(ours):
    return lambda prompt="a street", **arguments: ours("nano", Cosmos3TransferPipeline)(
        prompt, **SMALL | {"seed": 0, "num_video_frames_per_chunk": 5} | arguments
    )


@pytest.mark.parametrize(
    ("family", "controls", "arguments"),
    [
        ("nano", {"depth": DEPTH[:9]}, {}),
        ("super", {"seg": SEG[:7], "edge": EDGE[:7]}, {"control_guidance": 1.5, "guidance_scale": 3.0}),
        ("edge", {"wsm": SEG[:5]}, {"control_guidance": 3.0, "guidance_scale": 1.0, "fps": 10}),
        ("nano", {"blur": DEPTH[:1]}, {"control_guidance": 2.0}),
        ("nano", {"depth": smooth_frames(9, 96, 160)}, {"num_frames": 6, "use_system_prompt": False}),
        (
            "nano",
            {"depth": DEPTH[:5]},
            {"control_guidance": 2.0, "control_guidance_interval": (0, 990), "guidance_interval": (500, 1000)},
        ),
        ("nano", {"depth": DEPTH}, {"num_video_frames_per_chunk": 5, "control_guidance": 1.5}),
        ("nano", {"depth": DEPTH}, {"num_video_frames_per_chunk": 9, "num_conditional_frames": 6}),
        ("nano", {"depth": DEPTH}, {"num_video_frames_per_chunk": 5, "num_conditional_frames": 0}),
        (
            "nano",
            {"depth": DEPTH[:3]},
            {"num_video_frames_per_chunk": 9, "video": SEG, "num_first_chunk_conditional_frames": 5},
        ),
    ],
)
def test_matches_diffusers_modular_pipeline(ours, stock, family, controls, arguments):
    modular = diffusers.Cosmos3OmniBlocks().init_pipeline()
    modular.update_components(
        **{name: getattr(stock(family), name) for name in ("transformer", "text_tokenizer", "vae", "scheduler")}
    )
    modular.disable_safety_checker()
    arguments = SMALL | arguments | {"prompt": '{"scene": "a street"}'}
    expected = quiet(modular)(**arguments, control_videos=controls, generator=seeded(4), output="videos")
    actual = ours(family, Cosmos3TransferPipeline)(**arguments, controls=controls, seed=4, recipe="diffusers")
    assert_close(actual.frames[0], expected)


def test_weighted_controls_match_a_naive_version_of_the_rule(ours, monkeypatch):
    """Each control sees the text, itself and the target; the target takes the weighted sum of what it gets."""
    model, weights, size = ours("nano").transformer, (0.2, 0.5, 0.3), 2 * 2 * 2

    def predict():
        latents = torch.randn(4, 2, 6, 2, 3, 4, generator=seeded())
        segments = (*(Segment(x, clean_frames=frozenset({0, 1})) for x in latents[:3]), Segment(latents[3]))
        mask = torch.arange(9) < torch.tensor([[9], [5]])
        branch = Branch(torch.arange(18).view(2, 9), mask, segments, control_weights=weights)
        return model([branch], torch.tensor([500.0]))[0][-1]

    def naive(text, branches, backend):
        def attend(index, q, k, v, fp8_scale):
            out = torch.zeros_like(q)
            for sample, (start, length) in enumerate([(0, 9), (9, 5)]):
                for control, weight in enumerate(weights):
                    own, target = (
                        list(range((4 * sample + n) * size, (4 * sample + n + 1) * size)) for n in (control, 3)
                    )
                    keys, values = (
                        torch.cat([stored[start : start + length], new[own + target]]).repeat_interleave(2, 1)
                        for stored, new in zip(text[index], (k, v), strict=True)
                    )
                    scores = F.softmax(torch.einsum("qhd,khd->hqk", q[own + target], keys) / 4, -1)
                    mixed = torch.einsum("hqk,khd->qhd", scores, values)
                    out[own], out[target] = mixed[:size], out[target] + weight * mixed[size:]
            return out

        return [partial(attend, index) for index in range(len(text))]

    actual = predict()
    monkeypatch.setattr("omni_models.cosmos3.stack_input.media_attends", naive)
    assert_close(actual, predict(), 1e-5)


def test_weights_are_normalized_and_a_zero_weight_removes_a_control(transfer):
    def render(**arguments):
        return transfer(
            **{
                "controls": {"depth": DEPTH, "edge": EDGE},
                "guidance_scale": 3,
                "control_guidance": 2,
                "recipe": "diffusers",
            }
            | arguments
        ).frames

    assert_close(render(control_weights={"depth": 7, "edge": 0}), render(controls={"depth": DEPTH}), 1e-5)
    assert_close(
        render(control_weights={"depth": 1, "edge": 3}), render(control_weights={"edge": 0.75, "depth": 0.25}), 1e-6
    )
    assert_differs(render(control_weights={"depth": 1, "edge": 1}), render())


def test_a_batch_in_chunks_equals_its_prompts_alone_and_reads_each_text_once(transfer):
    together = transfer(["a", "a long wet street"], controls={"depth": DEPTH})
    assert together.frames.shape == (2, 12, 3, 48, 80)
    assert_close(together.frames[1], transfer("a long wet street", controls={"depth": DEPTH}, seed=1).frames[0], 1e-5)
    one_chunk = transfer(["a", "a long wet street"], controls={"depth": DEPTH[:5]}).stats
    assert together.stats.text_tokens_computed == one_chunk.text_tokens_computed
    assert together.stats.passes_run == 3 * one_chunk.passes_run == 3 * 3 * 3 * 2


def test_streaming_to_a_file_and_stopping(transfer, tmp_path):
    transfer(controls={"depth": DEPTH}, output_type="pil").save(tmp_path / "held.mp4")
    transfer(controls={"depth": DEPTH}, output_type="pil", save_to=tmp_path / "streamed.mp4")
    assert np.array_equal(read_clip(tmp_path / "held.mp4"), read_clip(tmp_path / "streamed.mp4"))
    stopped = transfer(
        controls={"depth": DEPTH}, callback_on_step_end=lambda pipe, *_: setattr(pipe, "_interrupt", True)
    )
    assert (stopped.frames.shape[1], stopped.stats.steps) == (5, 1)


def test_derived_controls(transfer):
    source = [Image.fromarray(255 * (np.array(frame) > 128).astype(np.uint8)) for frame in DEPTH[:5]]
    edges = [cv2.Canny(np.array(frame), 100, 200) for frame in source]
    assert edges[0].any()
    assert torch.equal(transfer(controls="edge", video=source).frames, transfer(controls={"edge": edges}).frames)
    assert_differs(
        *(transfer(controls=["blur"], video=source, blur_strength=strength).frames for strength in ("low", "high"))
    )


def test_blur_keeps_the_colours_and_loses_the_detail():
    plain = torch.from_numpy(np.array(smooth_frames(1, 240, 320)[0])).permute(2, 0, 1).clamp(30, 225)
    noisy = plain + torch.randint(-30, 31, plain.shape, generator=seeded())
    assert (derive_control("blur", noisy, "medium").float() - plain).abs().mean() < 4


def test_default_recipe_follows_the_control(ours, tmp_path):
    pipe, controls = ours("nano", Cosmos3TransferPipeline), {"seg": write_clip(tmp_path / "seg.mp4", SEG[:5], fps=30)}
    (wanted, uncontrolled, unwanted), _, _ = observe(pipe, "Rain", controls=controls, negative_prompt="")
    facts = "The video is 3.1 seconds long and is of 30 FPS. This video is of 48x80 resolution."
    assert wanted == uncontrolled and "control signals (edge maps, blur, depth, or segmentation).<|im_end|>" in wanted
    assert f"user\nRain. {facts} Follow the seg control video precisely: shape," in wanted
    assert f"user\n{facts}<|im_end|>" in unwanted
    (settings,) = pipe("a", controls=controls, **SMALL | {"num_inference_steps": 1}).settings
    assert (settings["guidance_scale"], settings["control_guidance"], settings["controls"]) == (
        3,
        2,
        {"seg": str(controls["seg"])},
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"controls": {"pose": DEPTH}}, "edge, blur, depth, seg, wsm"),
        ({"controls": {}}, "`controls`"),
        ({"controls": ["depth"], "video": DEPTH}, "no video for depth"),
        ({"controls": "edge"}, "no video for edge"),
        ({"controls": {"depth": DEPTH, "seg": SEG[:7]}}, "num_frames=7"),
        ({"video": SEG}, "`video` goes with"),
        ({"control_weights": {"edge": 1}}, "each of depth"),
        ({"control_weights": {"depth": -1}}, "`control_weights`"),
        ({"edge_threshold": "high"}, "`edge_threshold`"),
        ({"num_conditional_frames": 5}, "less than the 5"),
        ({"num_conditional_frames": 3}, "only 1 of 3 take effect"),
        ({"num_frames": 99}, "the controls end after.*`max_frames`"),
        ({"output_type": "latent"}, "single chunk"),
    ],
)
def test_bad_arguments(transfer, arguments, message):
    with pytest.raises(ValueError, match=message):
        transfer(**{"controls": {"depth": DEPTH}} | arguments)


def test_controls_of_two_rates_are_refused(transfer, tmp_path):
    controls = {name: write_clip(tmp_path / f"{name}.mp4", DEPTH, fps) for name, fps in (("depth", 15), ("seg", 30))}
    with pytest.raises(ValueError, match="`controls` differ in frame rate"):
        transfer(controls=controls)


def test_latents_end_where_the_controls_do(transfer):
    assert (
        transfer(controls={"depth": DEPTH[:5]}, num_video_frames_per_chunk=13, output_type="latent").frames.shape[2]
        == 2
    )


def test_several_controls_count_equally_by_default(transfer):
    controls = {"depth": DEPTH[:5], "seg": SEG[:5]}
    default = transfer(controls=controls)
    assert torch.equal(default.frames, transfer(controls=controls, control_weights={"depth": 3, "seg": 3}).frames)
    assert not torch.equal(default.frames, transfer(controls=controls, control_weights={"depth": 3, "seg": 1}).frames)
    assert default.settings[0]["control_weights"] == {"depth": 1, "seg": 1}


def test_the_caption_rounds_the_rate_and_may_leave_the_controls_unnamed(ours):
    pipe, given = ours("nano", Cosmos3TransferPipeline), {"controls": {"depth": DEPTH[:5]}, "fps": 29.97}
    (named, *_), *_ = observe(pipe, {"scene": "a"}, **given)
    (unnamed, *_), *_ = observe(pipe, {"scene": "a"}, **given, emphasize_control_in_prompt=False)
    assert '"fps": 30.0' in named and "Follow the depth" in named
    assert "Follow the" not in unnamed and "control signals" in unnamed


def test_no_blur_makes_the_source_its_own_control(transfer):
    derived = transfer(controls="blur", video=DEPTH[:5], blur_strength="none")
    assert torch.equal(derived.frames, transfer(controls={"blur": DEPTH[:5]}).frames)


def test_the_whole_video_counts_against_the_limits_unless_it_is_streamed(transfer, monkeypatch, tmp_path):
    monkeypatch.setenv("OMNI_MAX_CALL_PIXELS", str(8 * 48 * 80))
    call = partial(transfer, controls={"depth": DEPTH[:9]}, output_type="pil", num_inference_steps=1)
    for target in (None, tmp_path / "a.gif"):
        with pytest.raises(ValueError, match="OMNI_MAX_CALL_PIXELS"):
            call(save_to=target)
    assert call(save_to=tmp_path / "a.mp4").frames[0].exists()

    monkeypatch.setenv("OMNI_MAX_CLIP_FRAMES", "8")
    with pytest.raises(ValueError, match="OMNI_MAX_CLIP_FRAMES"):
        call(save_to=tmp_path / "b.mp4")
    assert len(call(max_frames=5).frames[0]) == 5
