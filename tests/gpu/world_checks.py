"""Worlds on CUDA, against the CPU."""

import pytest
import torch

import omni_kernels as kernels
from omni_pipelines import Cosmos3WorldPipeline
from omni_pipelines.cosmos3.worlds.chunk import Chunk
from omni_pipelines.diffusion.engine import Engine
from tests.gpu import IS_PRETEND
from tests.gpu.counts import logged
from tests.gpu.pipeline_checks import OFFLOADS
from tests.helpers.checkpoints import assert_close, load
from tests.helpers.worlds import SCENE, SIZE, random_frames, random_rows

pytestmark = pytest.mark.filterwarnings("error:The Triton", "error:A CUDA graph", "error:`cuda_graphs`")
SHORT = SCENE | {"num_inference_steps": 2, "window_frames": 3, "output_type": "pt"}  # Triton's interpreter is slow.
ROWS = random_rows(32)


def test_a_full_window_is_replayed_and_no_forward_pass_waits(ours, folder_of, monkeypatch):
    sim = load(folder_of("bimanual"), Cosmos3WorldPipeline, device_map="cuda", cuda_graphs=True)
    world = sim.start(**SHORT)
    chunks = [world.step(rows) for rows in ROWS[:24].split(8)]  # These check the kernels and record the graphs.

    def strictly(method):
        def run(*arguments):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return method(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        return run

    for owner, name in ((Chunk, "__init__"), (Chunk, "denoising"), (Chunk, "clean_pass"), (Engine, "denoise")):
        monkeypatch.setattr(owner, name, strictly(getattr(owner, name)))
    with logged() as launches:
        chunks.append(world.step(ROWS[24:]))
    monkeypatch.undo()
    assert launches["graph"] == 3 or not IS_PRETEND
    assert kernels.paged_attention.checked and kernels.paged_attention.backend(sim.device) == "triton"
    assert_close(torch.cat(chunks), ours("bimanual", Cosmos3WorldPipeline)(**SHORT, actions=ROWS).frames[0, 1:])


def test_forks_step_together_in_half_precision(ours, folder_of):
    results = []
    on_gpu = load(folder_of("bimanual"), Cosmos3WorldPipeline, device_map="cuda", dtype=torch.float16, cuda_graphs=True)
    for sim in (on_gpu, ours("bimanual", Cosmos3WorldPipeline)):
        world = sim.start(**SHORT)
        results.append(torch.cat(sim.step([world, world.fork()], ROWS[:16].split(8))))
    assert_close(*results, 0.02)


def test_a_control(ours, folder_of):
    arguments = {"controls": {"depth": random_frames(5)}, "use_system_prompt": False, "output_type": "pt", **SIZE}
    sim = load(folder_of("sim-transfer"), Cosmos3WorldPipeline, device_map="cuda")
    expected = ours("sim-transfer", Cosmos3WorldPipeline)("a", seed=0, num_inference_steps=2, **arguments)
    assert_close(sim("a", seed=0, num_inference_steps=2, **arguments).frames, expected.frames)


@pytest.mark.parametrize("offload", OFFLOADS)
def test_offloads(ours, folder_of, offload):
    sim = load(folder_of("bimanual"), Cosmos3WorldPipeline)
    OFFLOADS[offload](sim)
    expected = ours("bimanual", Cosmos3WorldPipeline).start(**SHORT).step(ROWS[:8])
    assert_close(sim.start(**SHORT).step(ROWS[:8]), expected)
    assert not any(weight.is_cuda for weight in sim.transformer.gen_layers.parameters())


def test_a_world_stays_on_its_stream(folder_of):
    world = load(folder_of("bimanual"), Cosmos3WorldPipeline, device_map="cuda").start(**SHORT)
    with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(RuntimeError, match="CUDA stream"):
        world.step(ROWS[:8])
