"""Loading a pipeline's folder: from the Hub's cache, in another dtype, or from a stranger."""

import json
import os
import pickle
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from omni_pipelines import (
    CheckpointError,
    Cosmos3ImagePipeline,
    Cosmos3VideoPipeline,
)
from omni_pipelines.apps.cli import main
from tests.helpers.caps import files_capped
from tests.helpers.checkpoints import assert_close, edit_json, load, quiet, write_fp8

SMALL = {"prompt": "a", "seed": 0, "height": 32, "width": 32, "num_inference_steps": 2, "output_type": "pt"}


def test_a_dtype_for_each_component(folder_of, ours):
    pipe = load(folder_of("nano"), torch_dtype={"transformer": "bfloat16", "default": torch.float32})
    assert (pipe.transformer.dtype, pipe.vae.dtype) == (torch.bfloat16, torch.float32)
    assert_close(pipe(**SMALL).images, ours("nano")(**SMALL).images, 0.15)
    with pytest.raises(ValueError, match="names 'unet'"):
        load(folder_of("nano"), torch_dtype={"unet": torch.float32})


@pytest.mark.parametrize(
    ("file", "marks", "named"),
    [
        (
            "transformer/config.json",
            {"cosmos3_nano_sim_bimanual": {"chunk_size": 2}},
            "cosmos3_nano_sim_bimanual.*conditioning",
        ),
        ("transformer/config.json", {"cosmos_dreams": {}}, "Sim-Transfer"),
        ("transformer/config.json", {"cosmos3_nano_sim_auto": {}, "multiview": {}}, "Sim-Auto"),
        ("transformer/config.json", {"backbone_type": "cosmos3_multiview"}, "Transfer-Auto"),
        ("transformer/config.json", {"video_temporal_causal": True}, "video_temporal_causal"),
        ("transformer/config.json", {"joint_attn_implementation": "three_way"}, "three_way"),
        ("transformer/config.json", {"rope_scaling": {"rope_type": "yarn"}}, "yarn"),
        ("model_index.json", {"_class_name": "Cosmos3NanoSimTransferPipeline"}, "SimTransfer.*lacks"),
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


def test_quantizing_leaves_the_compiler_alone_and_fixes_the_dtype(folder_of):
    import torch._inductor.config as compiler

    with compiler.patch(coordinate_descent_tuning=False):
        pipe = load(folder_of("nano"), quantize="fp8")
        assert not compiler.coordinate_descent_tuning
    before = pipe(**SMALL).images
    with pytest.raises(ValueError, match="cannot change their dtype"):
        pipe.to(torch.bfloat16)
    assert pipe(**SMALL).images.equal(before)
    with pytest.warns(UserWarning, match="overflows"):
        load(folder_of("nano"), quantize="int8", torch_dtype=torch.float16)


def test_a_full_disk_keeps_the_old_checkpoint(folder):
    def contents():
        return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}

    before, pipe = contents(), Cosmos3ImagePipeline.from_pretrained(folder, dtype=torch.float16)
    with files_capped(100_000), pytest.raises(OSError, match="Cannot write"):
        pipe.save_pretrained(folder)
    assert contents() == before


def test_no_network(tmp_path):
    with socket.socket() as closed:  # bound, so it is nobody else's, but not listening
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HOME": str(tmp_path), "NO_PROXY": "*"}
        command = [sys.executable, "-m", "omni_pipelines.apps.cli", "generate", "a", "-m", "nvidia/Cosmos3-Nano"]
        result = subprocess.run(command, cwd=tmp_path, env=os.environ | hub, capture_output=True, text=True)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "'nvidia/Cosmos3-Nano' is not a folder" in result.stderr and "can be reached" in result.stderr


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("part", ["transformer", "vae", "sound_tokenizer"])
def test_pickles_are_not_read(folder, pipe, tmp_path, part):
    (weights,) = folder.glob(f"{part}/*.safetensors")
    weights.rename(trap := weights.with_suffix(".bin")).write_bytes(pickle.dumps(Trap(tmp_path / "sprung")))
    with pytest.raises(CheckpointError, match=r"lacks .*\.safetensors"):
        Cosmos3ImagePipeline.from_pretrained(folder)
    with pytest.raises(CheckpointError, match="pickles are not read"):
        pipe.load_lora_weights(trap)
    assert not (tmp_path / "sprung").exists()


def test_a_checkpoints_code_is_not_run(folder, ours, tmp_path):
    for home in (folder, folder / "vae", folder / "text_tokenizer"):
        (home / "theirs.py").write_text(f"open({str(tmp_path / 'sprung')!r}, 'w')")
    edit_json(folder / "model_index.json", vae=["theirs", "Vae"])
    edit_json(folder / "vae/config.json", auto_map={"AutoModel": "theirs.Vae"})
    edit_json(folder / "text_tokenizer/tokenizer_config.json", auto_map={"AutoTokenizer": [None, "theirs.Tokenizer"]})
    loaded = quiet(Cosmos3ImagePipeline.from_pretrained(folder))
    assert_close(loaded(**SMALL).images, ours("nano")(**SMALL).images, 1e-6)
    assert not (tmp_path / "sprung").exists()
