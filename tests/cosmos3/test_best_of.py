"""A judged call returns what the same seeds give without a judge."""

import json
from threading import Event

import numpy as np
import pytest
import torch

from omni_pipelines import (
    ArgumentError,
    Cosmos3ActionPipeline,
    Cosmos3TransferPipeline,
    Cosmos3VideoPipeline,
    Cosmos3WorldPipeline,
    Judge,
    read_metadata,
)
from tests.helpers.media import smooth_frames

SMALL = {"height": 32, "width": 32, "num_inference_steps": 2}
VIDEO = SMALL | {"num_frames": 5, "negative_prompt": ""}
PROMPTS = ["a red cube", "a blue cone"]


def brightness(samples, prompts):
    return [np.mean(sample) for sample in samples]


def in_turn(*scores):
    remaining = iter(scores)
    return lambda samples, prompts: [next(remaining) for _ in samples]


def test_each_prompts_best_samples_are_returned_and_can_be_drawn_again(ours):
    pipe = ours("mini")
    every = pipe(PROMPTS, num_images_per_prompt=4, seed=10, judge=brightness, **SMALL)
    assert every.seeds == list(range(10, 18)) and every.scores == brightness(every.images, None)

    best = pipe(PROMPTS, num_images_per_prompt=2, best_of=4, seed=10, judge=brightness, **SMALL)
    order = [start + index for start in (0, 4) for index in np.argsort(every.scores[start : start + 4])[:1:-1]]
    assert best.seeds == [10 + index for index in order] and best.scores == [every.scores[index] for index in order]
    assert best.images == [every.images[index] for index in order]
    assert np.allclose(pipe(**best.settings[3]).images[0], best.images[3], atol=1)
    assert best.select(1).scores == best.scores[1:2]


def test_the_candidates_share_passes_and_text(ours):
    pipe = ours("mini")
    one, four = pipe("a cube", **SMALL).stats, pipe("a cube", judge=brightness, best_of=4, **SMALL).stats
    assert (four.steps, four.text_tokens_computed) == (one.steps, one.text_tokens_computed)
    assert four.passes_run == 4 * one.passes_run and "judge" in four.seconds
    assert pipe.plan("a cube", judge=brightness, best_of=4, **SMALL).workload.samples == 4


def test_other_forms_of_call_and_result(ours):
    pipe, call = ours("mini"), SMALL | {"best_of": 3, "seed": [7, 3, 5]}
    expected = pipe("a cube", seed=3, output_type="pt", **SMALL).images
    (images,) = pipe("a cube", judge=in_turn(0, 1, 1), output_type="pt", return_dict=False, **call)
    torch.testing.assert_close(images, expected, atol=1e-4, rtol=0)
    assert pipe.submit("a cube", judge=in_turn(0, 0, 1), **call).result().seeds == [5]


def test_the_judge_reads_the_users_prompt_and_not_its_caption(ours):
    seen = []
    judge = lambda samples, prompts: seen.extend(prompts) or [0, 1]  # noqa: E731
    result = ours("mini")("a red cube", upsample=True, judge=judge, best_of=2, seed=0, **SMALL)
    assert seen == ["a red cube"] * 2
    assert result.captions == ours("mini")("a red cube", upsample=True, seed=1, **SMALL).captions


def test_only_the_winning_video_is_written(ours, tmp_path):
    pipe, path = ours("mini", Cosmos3VideoPipeline), tmp_path / "a.mp4"
    lengths = []

    def judge(samples, prompts, fps):
        lengths.append((len(samples[0]), fps[0]))
        return [len(lengths) == 2]

    result = pipe("a cube", judge=judge, best_of=3, seed=4, fps=12, save_to=path, **VIDEO)
    assert result.frames == list(tmp_path.iterdir()) == [path] and lengths == [(5, 12)] * 3
    assert read_metadata(path)["settings"]["seed"] == 5

    before = path.read_bytes()
    with pytest.raises(ArgumentError, match="finite number"):
        pipe("a cube", judge=in_turn(1, np.nan), best_of=2, save_to=path, **VIDEO)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before


def test_audio_and_actions_follow_their_video(ours, tmp_path):
    pipe, call = ours("nano", Cosmos3VideoPipeline), VIDEO | {"enable_sound": True, "output_type": "np"}
    best, alone = pipe("a", judge=in_turn(0, 1), best_of=2, seed=0, **call), pipe("a", seed=1, **call)
    torch.testing.assert_close((best.audio, best.frames), (alone.audio, alone.frames), atol=1e-3, rtol=0)

    pipe = ours("nano", Cosmos3ActionPipeline)
    call = {"image": smooth_frames(1)[0], "domain_name": "umi", "chunk_size": 4, "num_inference_steps": 1}
    call |= {"resolution_tier": 256, "seed": 0}
    best = pipe("a", judge=in_turn(0, 1), best_of=2, save_to=tmp_path / "a.mp4", **call)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.actions.json", "a.mp4"]
    assert np.allclose(json.loads((tmp_path / "a.actions.json").read_text()), best.actions[0], atol=1e-5)


def test_transfer_and_worlds_hand_over_their_source(ours):
    control, motion = smooth_frames(5), Judge.from_pretrained("motion")
    for pipe, call in [
        (ours("nano", Cosmos3TransferPipeline), {"num_inference_steps": 1, "negative_prompt": ""}),
        (ours("sim-transfer", Cosmos3WorldPipeline), {}),
    ]:
        result = pipe("a", controls={"depth": control}, judge=motion, best_of=2, height=48, width=80, **call)
        assert result.scores == motion(result, "a", sources=[control])


def test_a_call_that_is_cancelled_while_it_is_judged_returns_nothing(ours):
    cancel = Event()
    with pytest.raises(InterruptedError):
        ours("mini")("a cube", judge=lambda samples, prompts: cancel.set() or [1], cancel=cancel, **SMALL)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"best_of": 2}, "`best_of` needs a `judge`"),
        ({"judge": brightness, "best_of": 0}, "`best_of` should be greater than 0"),
        ({"judge": brightness, "best_of": 10**6}, "samples in a call"),
        ({"judge": brightness, "best_of": 2, "num_images_per_prompt": 3}, "at least `num_images_per_prompt` 3"),
        ({"judge": brightness, "best_of": 2, "seed": [1]}, "each of 2 samples"),
        ({"judge": brightness, "output_type": "latent"}, "needs pixels"),
        ({"judge": "mini-judge"}, "come from Judge.from_pretrained"),
        ({"judge": Judge.from_pretrained("mini-judge")}, "reads plain prompts"),
    ],
)
def test_a_fault_shows_before_anything_is_rendered(ours, arguments, message):
    with pytest.raises(ArgumentError, match=message):
        ours("mini").plan("a cat", **arguments)
