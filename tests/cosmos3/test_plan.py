"""`pipe.plan`."""

from unittest import mock

import pytest

from omni_pipelines import Cosmos3ActionPipeline, Cosmos3ImagePipeline, Cosmos3TransferPipeline, Cosmos3VideoPipeline
from tests.helpers.media import smooth_frames

FRAMES = smooth_frames(9, 32, 64)
QUICK = {"num_inference_steps": 2, "guidance_scale": 3, "seed": 0}
SIZE = {"height": 32, "width": 64}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (Cosmos3ImagePipeline, SIZE | {"num_images_per_prompt": 2}),
        (Cosmos3ImagePipeline, SIZE | {"image": FRAMES[0], "strength": 0.5}),
        (Cosmos3VideoPipeline, SIZE | {"num_frames": 7, "image": FRAMES[0]}),
        (Cosmos3VideoPipeline, SIZE | {"num_frames": 9, "video": FRAMES, "extend_by": 7}),
        (Cosmos3TransferPipeline, SIZE | {"controls": {"depth": FRAMES}, "num_video_frames_per_chunk": 5}),
    ],
)
def test_a_plan_foretells_the_calls_steps_tokens_and_frames(ours, kind, arguments):
    pipe, tokens = ours("nano", kind), []
    plan = pipe.plan("a cube", **QUICK, **arguments)
    with pipe.transformer.norm_moe_gen.register_forward_pre_hook(lambda _, args: tokens.append(len(args[0]))):
        result = pipe("a cube", **QUICK, **arguments)
    assert plan.steps == result.stats.steps
    assert plan.tokens == max(tokens)
    assert plan.total_frames == (len(result.frames[0]) if hasattr(result, "frames") else 1)
    assert (plan.settings["height"], plan.settings["width"], plan.memory_bytes > 0) == (32, 64, True)


def test_planning_writes_nothing_and_runs_no_model(ours, tmp_path):
    pipe = ours("nano", Cosmos3ActionPipeline)
    with mock.patch("torch.nn.Module.__call__", side_effect=AssertionError):
        plan = pipe.plan("Go", image=FRAMES[0], domain_name="umi", save_to=tmp_path / "new/run.mp4")
    assert plan.total_frames == 17 and not list(tmp_path.iterdir())


def test_a_submitted_plan_does_not_open_its_image_again(ours, tmp_path):
    pipe = ours("nano", Cosmos3VideoPipeline)
    FRAMES[0].save(tmp_path / "first.png")
    plan = pipe.plan("a cube", "dark", image=tmp_path / "first.png", num_frames=5, **QUICK, **SIZE)
    with mock.patch("PIL.Image.open", side_effect=AssertionError):
        assert len(pipe.submit(plan).result(60).frames[0]) == 5


def test_a_list_of_image_files_is_one_video(ours, tmp_path):
    files = [tmp_path / f"{index}.png" for index in range(5)]
    for frame, file in zip(FRAMES, files, strict=False):
        frame.save(file)
    arguments = {"prompt": "a", "negative_prompt": "", "video": files, "extend_by": 4}
    Cosmos3VideoPipeline.check_arguments(**arguments)
    assert ours("nano", Cosmos3VideoPipeline).plan(**arguments).total_frames == 9
