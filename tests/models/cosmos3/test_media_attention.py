"""diffusers' `set_attention_backend`. Its "sage" needs a GPU, so a stand-in that rounds the queries takes that name."""

import pytest
import torch
from diffusers.models import attention_dispatch
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

from omni_pipelines import Cosmos3VideoPipeline, read_metadata, render_batch
from tests.helpers.checkpoints import assert_close, assert_differs, load

SMALL = {"prompt": ["a cube", "a red cone"], "height": 32, "width": 48, "num_inference_steps": 2, "seed": 0}
VIDEO = SMALL | {"negative_prompt": "still", "num_frames": 5}


@pytest.fixture(autouse=True)
def restore_the_active_backend(monkeypatch):
    """diffusers also makes the choice for every other model in the process."""
    monkeypatch.setattr(_AttentionBackendRegistry, "_active_backend", _AttentionBackendRegistry._active_backend)


@pytest.fixture
def sage(monkeypatch):
    exact = _AttentionBackendRegistry._backends[AttentionBackendName.NATIVE]

    def rounding(query, key, value, **_):
        return exact(query.round(), key, value)

    monkeypatch.setattr(attention_dispatch, "_CAN_USE_SAGE_ATTN", True)
    monkeypatch.setitem(_AttentionBackendRegistry._backends, AttentionBackendName.SAGE, rounding)


def test_an_exact_backend_changes_nothing_and_is_not_recorded(ours, pipe, tmp_path):
    pipe.transformer.set_attention_backend("native")
    assert_close(pipe(**SMALL, output_type="pt").images, ours("nano")(**SMALL, output_type="pt").images, 1e-5)
    assert "attention_backend" not in read_metadata(pipe(**SMALL).save(tmp_path / "a.png")[0])


def test_an_approximate_backend_is_used_until_it_is_reset(ours, folder_of, sage):
    pipe, exact = load(folder_of("nano"), attention_backend="sage"), ours("nano")(**SMALL, output_type="latent").images
    assert_differs(pipe(**SMALL, output_type="latent").images, exact)
    pipe.transformer.reset_attention_backend()
    assert torch.equal(pipe(**SMALL, output_type="latent").images, exact)


def test_an_approximate_backend_is_recorded_in_images_videos_and_batches(folder_of, sage, tmp_path):
    pipe = load(folder_of("nano"), attention_backend="sage")
    videos = Cosmos3VideoPipeline.from_pipe(pipe)
    paths = pipe(**SMALL).save(tmp_path / "image.png")
    paths += videos(**VIDEO).save(tmp_path / "held.mp4")
    paths += videos(**VIDEO, save_to=tmp_path / "streamed.mp4").frames
    render_batch([SMALL | {"prompt": "a cube", "name": "job"}], tmp_path / "batch", pipe)
    paths.append(tmp_path / "batch/job.png")
    assert [read_metadata(path)["attention_backend"] for path in paths] == ["sage"] * 7


def test_a_batch_does_not_take_an_exact_image_for_an_approximate_one(pipe, sage, tmp_path):
    jobs = [SMALL | {"prompt": "a cube", "name": "job"}]
    render_batch(jobs, tmp_path, pipe)
    pipe.transformer.set_attention_backend("sage")
    render_batch(jobs, tmp_path, pipe)
    assert read_metadata(tmp_path / "job.png")["attention_backend"] == "sage"


@pytest.mark.parametrize(("name", "complaint"), [("fastest", "must be one of"), ("flash", "flash-attn")])
def test_an_unknown_or_missing_backend_is_refused(pipe, name, complaint):
    with pytest.raises((ValueError, RuntimeError), match=complaint):
        pipe.transformer.set_attention_backend(name)
    assert pipe.transformer.attention_backend is None
