"""What people who come from diffusers type, and the checkpoints that they have."""

import json
import shutil
import subprocess
import sys
import types
from importlib.machinery import ModuleSpec

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from omni_pipelines import (
    CheckpointError,
    Cosmos3ActionPipeline,
    Cosmos3ImagePipeline,
    Cosmos3TransferPipeline,
    Cosmos3VideoPipeline,
    ImageOutput,
    VideoOutput,
)
from omni_pipelines.apps.cli import main
from tests.helpers.checkpoints import assert_close, edit_json, load, quiet, write_fp8

SMALL = {"prompt": "a", "seed": 0, "height": 32, "width": 32, "num_inference_steps": 2, "output_type": "pt"}


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        (Cosmos3ImagePipeline, {"steps": 2, "hieght": 1}, "`num_inference_steps`.*`height`"),
        (Cosmos3ImagePipeline, {"num_frames": 9}, "Cosmos3VideoPipeline takes it"),
        (Cosmos3VideoPipeline, {"num_images_per_prompt": 2}, "`num_videos_per_prompt`"),
        (Cosmos3TransferPipeline, {}, "`controls` is required, as in controls="),
        (Cosmos3ActionPipeline, {"domain": "umi"}, "Did you mean `domain_name`"),
    ],
)
def test_a_wrong_argument_gets_a_hint(ours, kind, arguments, message):
    with pytest.raises(TypeError, match=message):
        ours("nano", kind)("a", **arguments)


def test_whole_floats_and_sizes_by_tier(ours):
    pipe = ours("nano")
    assert pipe(**SMALL | {"height": np.float64(32), "num_inference_steps": 2.0}).images.equal(pipe(**SMALL).images)
    result = pipe("a", resolution="256p", aspect_ratio="9:16", num_inference_steps=1)
    assert result.images[0].size == (192, 320) and "resolution" not in result.settings[0]
    with pytest.raises(ValueError, match="not both"):
        pipe(**SMALL, aspect_ratio="1:1")


def test_no_guidance_and_an_untrained_size_are_explained(ours):
    with pytest.warns(UserWarning, match="at 0 the prompt has no effect"):
        ours("nano")(**SMALL, guidance_scale=0)
    with pytest.warns(UserWarning, match="other sizes than 128x128"):
        ours("mini")(**SMALL)


@pytest.mark.parametrize(
    ("scheduler", "message"),
    [(diffusers.DDIMScheduler, "Use UniPC"), (diffusers.DPMSolverMultistepScheduler, "use_flow_sigmas=True")],
)
def test_a_scheduler_that_is_not_for_flow_matching(pipe, scheduler, message):
    pipe.scheduler = scheduler()
    with pytest.raises(ValueError, match=f"flow matching.*{message}"):
        pipe(**SMALL, flow_shift="scheduler")


def test_a_scheduler_that_takes_no_sigmas_runs_on_its_own():
    pipe = load("mini")
    pipe.scheduler = diffusers.DPMSolverMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    assert pipe(**SMALL, flow_shift="scheduler").images.isfinite().all()


def test_a_dtype_for_each_component(folder_of):
    pipe = load(folder_of("nano"), torch_dtype={"transformer": "bfloat16", "default": torch.float32})
    assert (pipe.transformer.dtype, pipe.vae.dtype) == (torch.bfloat16, torch.float32)
    assert pipe(**SMALL).images.isfinite().all()
    with pytest.raises(ValueError, match="names 'unet'"):
        load(folder_of("nano"), torch_dtype={"unet": torch.float32})


@pytest.mark.parametrize("part", ["vae", "transformer"])
def test_layerwise_casting_equals_weights_that_were_rounded(pipe, folder_of, part):
    rounded = load(folder_of("nano"))
    getattr(pipe, part).enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    for stored, weight in zip(getattr(pipe, part).parameters(), getattr(rounded, part).parameters(), strict=True):
        weight.copy_(stored)
    assert_close(pipe(**SMALL).images, rounded(**SMALL).images)


def test_nan_in_pixels_or_sound_is_an_error_and_leaves_no_file(folder, tmp_path):
    (file,) = (folder / "vae").glob("*.safetensors")
    weights = {key: tensor.clone() for key, tensor in load_file(file).items()}
    weights["decoder.conv_out.bias"][0] = torch.inf  # which clamping would hide
    save_file(weights, file, {"format": "pt"})
    videos, out = load(folder, Cosmos3VideoPipeline), tmp_path / "out"
    clip = SMALL | {"num_frames": 5, "output_type": "pil", "save_to": out / "a.mp4"}
    frames = np.zeros((1, 2, 16, 16, 3), np.float32)
    for fails in (
        lambda: load(folder)(**SMALL),
        lambda: videos(**clip),
        lambda: ImageOutput(frames[0] + np.nan).save(out / "a.png"),
        lambda: VideoOutput([frames], torch.full((1, 2, 99), torch.nan), 8, 48000).save(out / "a.mp4"),
    ):
        with pytest.raises(FloatingPointError):
            fails()
    assert not list(out.iterdir())


@pytest.mark.parametrize(
    ("file", "marks", "named"),
    [
        ("transformer/config.json", {"cosmos3_nano_sim_bimanual": {"chunk_size": 2}}, "Sim-Bimanual"),
        ("transformer/config.json", {"cosmos_dreams": {}}, "Sim-Transfer"),
        ("transformer/config.json", {"cosmos3_nano_sim_auto": {}, "multiview": {}}, "Sim-Auto"),
        ("transformer/config.json", {"backbone_type": "cosmos3_multiview"}, "Transfer-Auto"),
        ("transformer/config.json", {"video_temporal_causal": True}, "video_temporal_causal"),
        ("transformer/config.json", {"joint_attn_implementation": "three_way"}, "three_way"),
        ("transformer/config.json", {"rope_scaling": {"rope_type": "yarn"}}, "yarn"),
        ("model_index.json", {"_class_name": "Cosmos3NanoSimTransferPipeline"}, "Sim-Transfer"),
        ("model_index.json", {"_class_name": "Cosmos3FuturePipeline"}, "Cosmos3FuturePipeline, which is not"),
    ],
)
def test_other_architectures_are_refused_by_name_before_any_weights_are_read(folder, file, marks, named):
    edit_json(folder / file, **marks)
    for weights in folder.rglob("*.safetensors"):
        weights.unlink()
    with pytest.raises(CheckpointError, match=named):
        load(folder)


def cache_snapshot(cache, name, folder, *, also_listed=(), revision="main"):
    commit, home = "1" * 40, cache / f"models--{name.replace('/', '--')}"
    snapshot = shutil.copytree(folder, home / "snapshots" / commit)
    names = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.*")] + list(also_listed)
    listing = {"format_version": 1, "files": {name: {"size": 1, "blob_id": "2" * 40} for name in names}}
    for file, text in {f"refs/{revision}": commit, f"trees/{commit}.json": json.dumps(listing)}.items():
        (home / file).parent.mkdir()
        (home / file).write_text(text)
    return home


def test_a_revision_loads_offline_from_a_whole_cache(folder_of, ours, tmp_path):
    cache_snapshot(tmp_path, "someone/tiny", folder_of("nano"), also_listed=["assets/example.mp4"], revision="v2")
    result = load("someone/tiny", cache_dir=tmp_path, local_files_only=True, revision="v2")(**SMALL)
    assert result.images.equal(ours("nano")(**SMALL).images)
    assert result.stats.changes == {"revision": "v2"}


@pytest.mark.parametrize("file", ["omni_defaults.json", "modular_model_index.json", "config.json"])
def test_a_cache_that_lacks_a_file_which_changes_results_is_an_error(folder_of, tmp_path, file):
    cache_snapshot(tmp_path, "someone/listed", folder_of("nano"), also_listed=[file])
    with pytest.raises(CheckpointError, match=f"lacks files of someone/listed.*{file}"):
        load("someone/listed", cache_dir=tmp_path, local_files_only=True)
    shutil.rmtree(cache_snapshot(tmp_path, "someone/unlisted", folder_of("nano")) / "trees")
    with pytest.raises(CheckpointError, match=f"does not show whether someone/unlisted has .*{file}"):
        load("someone/unlisted", cache_dir=tmp_path, local_files_only=True)


def test_a_published_checkpoint_without_a_negative_prompt_takes_nanos(folder_of, folder, tmp_path):
    (folder / "assets").mkdir()
    (folder / "assets/negative_prompt.json").write_text('{"subjects": ["blur"]}')
    cache_snapshot(tmp_path, "nvidia/Cosmos3-Nano", folder)
    for name, expected in {"nvidia/Cosmos3-Super-Image2Video": '{"subjects": ["blur"]}', "someone/tiny": None}.items():
        cache_snapshot(tmp_path, name, folder_of("nano"), revision="v2")
        assert load(name, cache_dir=tmp_path, local_files_only=True, revision="v2").video_negative_prompt == expected


def test_without_nanos_negative_prompt_only_a_call_that_needs_it_is_refused(folder, tmp_path):
    published = folder.rename(tmp_path / "Cosmos3-Super-Image2Video")
    videos = load(published, Cosmos3VideoPipeline, cache_dir=tmp_path, local_files_only=True)
    with pytest.raises(ValueError, match="could not be fetched"):
        videos(**SMALL, num_frames=5)
    assert len(videos(**SMALL, num_frames=5, negative_prompt="").frames[0]) == 5


def test_a_pipeline_from_components_keeps_its_checkpoints_settings(ours):
    edge = ours("edge")
    twin = quiet(type(edge)(**edge.components, enable_safety_checker=False))
    assert twin(**SMALL, recipe="diffusers").images.equal(edge(**SMALL, recipe="diffusers").images)
    overridden = type(edge)(**edge.components, enable_safety_checker=False, default_use_system_prompt=True)
    assert overridden.config["default_use_system_prompt"]


@pytest.mark.parametrize("name", ["guider", "tokenizer", "unet"])
def test_a_component_that_would_never_run_is_refused(ours, name):
    with pytest.raises(AttributeError, match=f"would never use `{name}`"):
        setattr(ours("nano"), name, object())


def test_a_local_checkpoint_named_mini_comes_first(folder_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mini").mkdir()
    assert load("mini").defaults.sizes
    shutil.copytree(folder_of("nano"), "mini", dirs_exist_ok=True)
    with pytest.warns(UserWarning, match="not the built-in"):
        assert not load("mini").defaults.sizes


def test_check_explains_itself_on_fp8(folder, capsys):
    write_fp8(folder, first_steps=0, last_steps=0)
    assert main(["check", str(folder)]) == 1
    assert "is an FP8 checkpoint" in capsys.readouterr().err


def test_importing_prints_nothing():
    program = "from omni_pipelines import Cosmos3ImagePipeline"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stderr == b""


class Guardrail(torch.nn.Module):
    """As cosmos_guardrail 0.3 does, it calls an empty prompt unsafe, and hands its boxes to NumPy."""

    def __init__(self):
        super().__init__()
        self.boxes = torch.nn.Parameter(torch.ones(4), requires_grad=False)

    def check_text_safety(self, prompt):
        return bool(prompt)

    def check_video_safety(self, frames):
        self.boxes.numpy()
        return frames


def test_the_guardrail_keeps_its_dtype_and_never_sees_an_empty_prompt(folder_of):
    pipe = load(folder_of("nano"), safety_checker=Guardrail())
    assert pipe.to(torch.bfloat16) is pipe and pipe.vae.dtype == torch.bfloat16
    assert pipe(**SMALL | {"prompt": ""}).images.isfinite().all()


def test_gated_guardrail_weights_fail_before_the_model_loads(folder, monkeypatch):
    def gated():
        raise OSError("401 Client Error")

    module = types.SimpleNamespace(CosmosSafetyChecker=gated, __spec__=ModuleSpec("cosmos_guardrail", None))
    monkeypatch.setitem(sys.modules, "cosmos_guardrail", module)
    for weights in folder.rglob("*.safetensors"):
        weights.unlink()
    with pytest.raises(CheckpointError, match=r"gated.*401"):
        load(folder, enable_safety_checker=True)


def test_quantizing_leaves_the_compiler_alone_and_fixes_the_dtype(folder_of):
    import torch._inductor.config as compiler

    with compiler.patch(coordinate_descent_tuning=False):
        pipe = load(folder_of("nano"), quantize="fp8")
        assert not compiler.coordinate_descent_tuning
    with pytest.raises(ValueError, match="cannot change their dtype"):
        pipe.to(torch.bfloat16)
    assert pipe(**SMALL).images.isfinite().all()
    with pytest.warns(UserWarning, match="overflows"):
        load(folder_of("nano"), quantize="int8", torch_dtype=torch.float16)
