"""Training and other backward passes on CUDA, against the CPU."""

import pytest
import torch
from safetensors.torch import load_file

import omni_pipelines
from tests.gpu import IS_PRETEND
from tests.helpers.checkpoints import assert_close, load, seeded
from tests.helpers.media import smooth_frames, write_clip
from tests.pretend_cuda.autograd import allow_backward_passes

FRAMES = smooth_frames(5, 32, 48)
TERSE = {"use_system_prompt": False, "add_resolution_template": False}
if IS_PRETEND:
    allow_backward_passes()


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_training(folder_of, tmp_path, precision):
    """With a streamed text tower and recomputed layers."""
    pytest.importorskip("matplotlib")
    (tmp_path / "data").mkdir()
    FRAMES[0].save(tmp_path / "data/a.png")
    write_clip(tmp_path / "data/b.mp4", FRAMES)
    settings = {"instance_prompt": "a", "resolution": 32, "max_train_steps": 2, "lr_warmup_steps": 0, "rank": 2}
    settings |= {"train_batch_size": 2, "gradient_accumulation_steps": 1, "num_validation_images": 0}
    on_cpu = omni_pipelines.train_lora(folder_of("nano"), tmp_path / "data", tmp_path / "cpu", device="cpu", **settings)
    settings |= {"device": "cuda", "mixed_precision": precision}
    on_gpu = omni_pipelines.train_lora(folder_of("nano"), tmp_path / "data", tmp_path / "gpu", **settings)
    assert on_gpu.losses == pytest.approx(on_cpu.losses, rel=1e-4 if precision == "no" else 0.05)
    if precision == "no":
        assert_close(*(torch.cat([x.flatten() for x in load_file(run.path).values()]) for run in (on_gpu, on_cpu)))


def test_velocity_has_gradients_beside_graphs(ours, folder_of):
    pipe = load(folder_of("nano"), device_map="cuda", cuda_graphs=True)
    on_cpu = torch.randn(1, 6, 1, 2, 3, generator=seeded()).requires_grad_()
    latents, timestep = on_cpu.detach().cuda(), torch.tensor(500).cuda()
    expected = ours("nano").velocity(on_cpu, 500, "a", **TERSE)
    for time in (500, timestep):  # The second one replays a graph.
        assert_close(pipe.velocity(latents, time, "a", **TERSE), expected.detach())

    actual = pipe.velocity(latents.requires_grad_(), 500, "a", **TERSE)
    assert_close(*torch.autograd.grad(actual.sum(), latents), *torch.autograd.grad(expected.sum(), on_cpu))
