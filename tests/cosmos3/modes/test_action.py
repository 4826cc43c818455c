import json

import diffusers
import pytest
import torch

from omni_pipelines import Cosmos3ActionPipeline, Cosmos3VFMTransformer
from omni_pipelines.spec.embodiments import EMBODIMENTS
from tests.helpers.checkpoints import TINY, assert_close, assert_differs, seeded
from tests.helpers.media import read_clip, smooth_frames, write_clip
from tests.helpers.prompts import framed

FRAMES = smooth_frames(5)
ACTIONS = torch.randn(4, 10, generator=seeded())


@pytest.fixture
def act(ours):
    small = {"domain_name": "umi", "num_inference_steps": 3, "output_type": "pt", "seed": 0}
    return lambda prompt="pick it up", **arguments: ours("nano", Cosmos3ActionPipeline)(prompt, **small | arguments)


def test_the_mode_follows_from_the_inputs(act):
    results = [act(image=FRAMES[0], actions=ACTIONS), act(video=FRAMES), act(image=FRAMES[0])]
    assert [result.settings[0]["mode"] for result in results] == ["forward_dynamics", "inverse_dynamics", "policy"]
    assert [result.frames.shape[1] for result in results] == [5, 5, 17]
    assert [None if r.actions is None else r.actions.shape for r in results] == [None, (1, 4, 10), (1, 16, 10)]


def test_a_video_file_brings_its_fps(act, tmp_path):
    path = write_clip(tmp_path / "seen.mp4", FRAMES, fps=20)
    assert [act(video=path, **changes).fps for changes in ({}, {"fps": 5}, {"recipe": "diffusers"})] == [20, 5, 24]


def test_actions_in_every_form(act, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(ACTIONS.tolist(), indent=1), encoding="utf-16")
    expected = act(image=FRAMES[0], actions=ACTIONS).frames
    for form in (
        ACTIONS.double().numpy(),
        ACTIONS.tolist(),
        ACTIONS[None],
        tmp_path / "a.json",
        str(tmp_path / "a.json"),
    ):
        assert torch.equal(act(image=FRAMES[0], actions=form).frames, expected)
    assert_differs(act(image=FRAMES[0], actions=-ACTIONS).frames, expected)


def test_a_batch_equals_its_prompts_alone(act):
    together = act(["a", "push the door open"], image=FRAMES[:2], actions=torch.stack([ACTIONS, -ACTIONS]))
    assert_close(
        together.frames[1], act("push the door open", image=FRAMES[1], actions=-ACTIONS, seed=1).frames[0], 1e-5
    )
    together = act(["a", "push the door open"], video=[FRAMES, FRAMES[::-1]])
    assert_close(together.actions[1], act("push the door open", video=FRAMES[::-1], seed=1).actions[0], 1e-5)


def test_saved_actions_can_be_played_back(act, tmp_path):
    result = act(image=FRAMES[0], chunk_size=4)
    clip, actions = result.save(tmp_path / "plan.mp4")
    assert len(read_clip(clip)) == 5 and json.loads(actions.read_text()) == result.actions[0].tolist()
    assert result.save(tmp_path / "only.json")[0].read_text() == actions.read_text()
    assert torch.equal(
        act(image=FRAMES[0], actions=actions).frames, act(image=FRAMES[0], actions=result.actions).frames
    )


def test_the_default_recipes_caption(ours, act):
    pipe, seen = ours("nano", Cosmos3ActionPipeline), []
    with pipe.transformer.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        act(" go ", image=FRAMES[0], fps=10, view_point="wrist_view")
    caption = {
        "cinematography": {"framing": "This video is captured from a wrist-mounted camera."},
        "actions": [{"time": "0:00-0:02", "description": "go."}],
    }
    caption |= {"duration": "1s", "fps": 10.0, "resolution": {"H": 192, "W": 320}, "aspect_ratio": "16,9"}
    assert [pipe.text_tokenizer.decode(branch.text_ids[0]) for branch in seen[0]] == [framed(json.dumps(caption))]


def test_every_domain_of_diffusers_is_known():
    theirs = diffusers.pipelines.cosmos.pipeline_cosmos3_omni
    for name, width in theirs._EMBODIMENT_TO_RAW_ACTION_DIM.items():
        assert EMBODIMENTS[name][:2] == (theirs._EMBODIMENT_TO_DOMAIN_ID[name], (width,))


def test_the_end_of_an_input_of_any_length_counts(act):
    """It equals the input whose last step is held to the end of the latent frame."""
    actions = torch.cat([ACTIONS, -ACTIONS[:2]])
    held = act(image=FRAMES[0], actions=actions[[0, 1, 2, 3, 4, 5, 5, 5]]).frames
    assert torch.equal(act(image=FRAMES[0], actions=actions).frames, held[:, :7])
    frames = smooth_frames(7)
    assert torch.equal(act(video=frames).actions, act(video=frames + frames[-1:] * 2).actions[:, :6])


def test_videos_that_differ_are_refused_unless_the_call_settles_it(act, tmp_path):
    timed = write_clip(tmp_path / "seen.mp4", FRAMES, fps=20)
    with pytest.raises(ValueError, match="differ in frame rate"):
        act(["a", "b"], video=[timed, FRAMES])
    with pytest.raises(ValueError, match="differ in length"):
        act(["a", "b"], video=[timed, FRAMES * 2], fps=20)


def test_a_mismatched_length_is_a_warning(act):
    with pytest.warns(UserWarning, match="`actions` spans.*last step is repeated"):
        act(image=FRAMES[0], actions=ACTIONS[:2], chunk_size=4)


def test_actions_need_an_action_head(ours, pipe):
    headless = Cosmos3ActionPipeline.from_pipe(pipe, transformer=Cosmos3VFMTransformer(**TINY, vocab_size=800))
    for pipeline in (headless, ours("mini", Cosmos3ActionPipeline), ours("distilled", Cosmos3ActionPipeline)):
        with pytest.raises(ValueError, match=r"no action head|not for action"):
            pipeline("a", domain_name="umi", image=FRAMES[0])


@pytest.mark.filterwarnings("ignore:A chunk of", "ignore:`actions` spans")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"domain_name": "UMI"}, "Did you mean 'umi'"),
        ({"actions": ACTIONS[:, :9]}, r"\[steps, 10\]"),
        ({"actions": [[0] * 10, [0] * 9]}, "in every row"),
        ({"actions": [["0"] * 10]}, "finite numbers"),
        ({"actions": ACTIONS * torch.nan}, "finite numbers"),
        ({"actions": ACTIONS, "chunk_size": 3}, "too few"),
        ({"actions": []}, r"\[steps, 10\]"),
        ({"actions": ACTIONS, "mode": "policy"}, "go with forward_dynamics"),
        ({"mode": "forward_dynamics"}, "needs them"),
        ({"mode": "inverse_dynamics"}, "needs a `video`"),
        ({"image": None}, "needs an `image`"),
        ({"image": None, "video": FRAMES[:1]}, "two frames"),
        ({"resolution_tier": 1080}, "256, 480, 704 or 720"),
        ({"view_point": "top"}, "`view_point`"),
    ],
)
def test_bad_arguments(act, arguments, message):
    with pytest.raises(ValueError, match=message):
        act(**{"image": FRAMES[0]} | arguments)


def caption_of(pipe, prompt, **arguments):
    seen = []
    with pipe.transformer.register_forward_pre_hook(lambda _, args: seen.append(args[0][0].text_ids[0])):
        pipe(prompt, domain_name="umi", chunk_size=4, num_inference_steps=1, output_type="latent", **arguments)
    return pipe.text_tokenizer.decode(seen[0])


def test_an_empty_instruction_and_a_ready_caption_are_not_wrapped(ours):
    pipe, portrait = ours("nano", Cosmos3ActionPipeline), smooth_frames(1, 48, 32)[0]
    assert caption_of(pipe, " ", image=portrait) == framed("")
    stamp = {"duration": "0s", "fps": 24.0, "resolution": {"H": 768, "W": 512}, "aspect_ratio": "2,3"}
    ready = {"actions": [{"description": "Wave."}]}
    assert caption_of(pipe, ready, image=portrait, resolution_tier=480) == framed(json.dumps(ready | stamp))


def test_a_domain_with_several_widths(act):
    assert act(image=FRAMES[0], domain_name="libero", raw_action_dim=7).actions.shape == (1, 16, 7)
    with pytest.raises(ValueError, match="raw_action_dim"):
        act(image=FRAMES[0], domain_name="libero")


def test_a_policy_says_which_frame_of_a_video_it_sees(act, tmp_path):
    with pytest.warns(UserWarning, match="first frame of `video`"):
        result = act(video=[write_clip(tmp_path / "seen.mp4", FRAMES, fps=20)], mode="policy")
    assert result.fps == 20
    assert act(image=FRAMES[0], actions=result).frames.shape[1] == 17
