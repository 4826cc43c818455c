"""Loading, refusing and saving causal checkpoints."""

import json
import shutil

import diffusers
import pytest
import torch

import omni_pipelines
from omni_models.loading.keys import COSMOS3_KEYS
from omni_pipelines import (
    ArgumentError,
    CheckpointError,
    Cosmos3Pipeline,
    Cosmos3VFMTransformer,
    Cosmos3WorldPipeline,
    Estimator,
    LimitError,
    Loading,
)
from tests.helpers.checkpoints import WORLD_STATISTICS, WORLDS, assert_differs, edit_json, load
from tests.helpers.worlds import SCENE, random_rows

KEY = "cosmos3_nano_sim_bimanual"
ROLLOUT = SCENE | {"actions": random_rows(24), "output_type": "latent"}


@pytest.fixture
def folder(folder_of, tmp_path):
    return shutil.copytree(folder_of("bimanual"), tmp_path / "copy")


def edit_block(folder, **changes):
    path = folder / "transformer/config.json"
    edit_json(path, **{KEY: json.loads(path.read_text())[KEY] | changes})


@pytest.mark.parametrize("mode", ["Image", "Video", "Action", "Transfer", "Omni"])
def test_the_other_pipelines_refuse_a_world_model_before_its_weights_are_read(folder, mode):
    for weights in folder.rglob("*.safetensors"):
        weights.unlink()
    with pytest.raises(CheckpointError, match=r"Sim-Bimanual.*Only Cosmos3WorldPipeline"):
        load(folder, getattr(omni_pipelines, f"Cosmos3{mode}Pipeline"))


@pytest.mark.parametrize("mode", ["Image", "Video", "Omni"])
def test_they_refuse_it_through_from_pipe_too(ours, mode):
    pipe = getattr(omni_pipelines, f"Cosmos3{mode}Pipeline").from_pipe(ours("bimanual", Cosmos3Pipeline))
    with pytest.raises(ValueError, match="Only Cosmos3WorldPipeline"):
        pipe("a", height=32, width=32)


def test_the_world_pipeline_refuses_other_checkpoints(ours, folder):
    with pytest.raises(CheckpointError, match=r"no world model.*Cosmos3VideoPipeline"):
        load("mini", Cosmos3WorldPipeline)
    with pytest.raises(ValueError, match="no world model"):
        Cosmos3WorldPipeline.from_pipe(ours("nano")).start("a")
    edit_json(folder / "transformer/config.json", cosmos3_nano_sim_auto={})
    with pytest.raises(CheckpointError, match="Sim-Auto"):
        load(folder, Cosmos3WorldPipeline)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"schema_version": 2}, "schema_version"),
        ({"window_frames": 2}, "at least 2 more"),
        ({"fixed_step_sampler_config": {"t_list": [0.5, 1]}}, "t_list"),
        ({"conditioning": WORLDS["bimanual"]["conditioning"] | {"schema_version": 3}}, "only 5 is implemented"),
        ({"conditioning": WORLDS["sim-transfer"]["conditioning"]}, "`chunk_size` of 1"),
    ],
)
def test_an_export_that_we_would_run_wrongly_is_refused(folder, changes, message):
    edit_block(folder, **changes)
    with pytest.raises(CheckpointError, match=message):
        load(folder, Cosmos3WorldPipeline)


def test_a_saved_world_model_is_still_one_and_keeps_its_statistics(ours, tmp_path):
    sim = ours("bimanual", Cosmos3WorldPipeline)
    sim.save_pretrained(tmp_path)
    assert torch.equal(load(tmp_path, Cosmos3WorldPipeline)(**ROLLOUT).frames, sim(**ROLLOUT).frames)
    assert json.loads((tmp_path / "model_index.json").read_text())["_class_name"] == "Cosmos3NanoSimBimanualPipeline"
    assert json.loads((tmp_path / "transformer/config.json").read_text())["video_temporal_causal"]


def test_without_its_statistics_it_takes_only_normalized_actions(folder):
    (folder / WORLD_STATISTICS).unlink()
    sim = load(folder, Cosmos3WorldPipeline)
    with pytest.raises(ArgumentError, match="lacks the file of action statistics"):
        sim.plan(**ROLLOUT)
    assert sim.plan(**SCENE, actions=torch.zeros(8, 59), normalized=True).total_frames == 9


def test_a_null_window_keeps_every_frame_up_to_a_limit(ours, folder, monkeypatch):
    edit_block(folder, window_frames=None, sink_frames=0)
    sim, sliding = load(folder, Cosmos3WorldPipeline), ours("bimanual", Cosmos3WorldPipeline)
    assert torch.equal(sim(**ROLLOUT).frames, sliding(**ROLLOUT, window_frames=99).frames)
    assert_differs(sim(**ROLLOUT).frames, sliding(**ROLLOUT).frames)
    monkeypatch.setenv("OMNI_MAX_WINDOW_FRAMES", "4")
    with sim.start(**SCENE) as world, pytest.raises(LimitError, match="without `window_frames` has 5 latent frames"):
        world.step(random_rows())
        world.step(random_rows())


def test_the_estimate_counts_the_window(folder):
    estimator, loading = Estimator.of(folder), Loading(torch.float32)
    small, large = (estimator.plan("world", {"window_frames": frames}).workload for frames in (4, 14))
    frame_bytes = 390 * 3 * 2 * 32 * 4  # tokens at 832x480, layers, K and V, their width, float32
    growth = estimator.footprint(large, loading).working - estimator.footprint(small, loading).working
    assert growth >= 10 * frame_bytes


@pytest.mark.parametrize("family", WORLDS)
def test_at_full_size_the_keys_are_nanos_without_audio(family):
    """Sim-Transfer has no action tensors either."""
    action = {"action_gen": True, "action_dim": 64}
    with torch.device("meta"):
        nano = diffusers.Cosmos3OmniTransformer(sound_gen=True, sound_dim=64, **action)
        marks = {KEY: WORLDS[family], "joint_attn_implementation": "three_way", "video_temporal_causal": True}
        world = Cosmos3VFMTransformer(**marks, **action if family == "bimanual" else {})
    absent = ("audio_",) if family == "bimanual" else ("audio_", "action_")
    expected = {key: weight.shape for key, weight in nano.state_dict().items() if not key.startswith(absent)}
    assert {COSMOS3_KEYS.published(name): weight.shape for name, weight in world.named_parameters()} == expected
    assert sum(shape.numel() for shape in expected.values()) > 15e9
