"""`omni generate --from` makes the same file, or says what it cannot repeat."""

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from omni_pipelines import Cosmos3VideoPipeline, read_metadata
from omni_pipelines.apps.cli import main
from omni_pipelines.apps.cli.output_names import move_to_unused_names
from tests.helpers.adapters import random_adapter
from tests.helpers.checkpoints import load

SMALL = {"prompt": "a", "seed": 1, "height": 32, "width": 32, "num_inference_steps": 4}


@pytest.fixture(autouse=True)
def in_a_folder_with_adapters(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate("ab"):
        save_file(random_adapter(seed), f"{name}.safetensors")


def stop_after_two(pipe, step, *_):
    pipe._interrupt = step == 1


def two_adapters(pipe):
    for name in "ab":
        pipe.load_lora_weights(f"{name}.safetensors", name)
    pipe.set_adapters(["a", "b"], [0.5, 2.0])


def fused_and_unloaded(pipe):
    pipe.load_lora_weights("a.safetensors")
    pipe.fuse_lora(0.7)
    pipe.unload_lora_weights()
    pipe.load_lora_weights("b.safetensors")


def another_scheduler(pipe):
    pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=7.0)


@pytest.mark.parametrize(
    ("options", "change", "arguments", "key"),
    [
        ({}, two_adapters, {}, "adapters"),
        ({}, two_adapters, {"lora": {"b": 0.3}}, "adapters"),
        ({}, fused_and_unloaded, {}, "adapters"),
        ({}, another_scheduler, {"flow_shift": "scheduler"}, "scheduler"),
        ({}, None, {"callback_on_step_end": stop_after_two}, "stopped_after"),
        ({"quantize": "int8"}, None, {}, "quantize"),
        ({"torch_dtype": torch.bfloat16}, None, {}, "dtype"),
    ],
)
def test_it_is_made_again(folder_of, options, change, arguments, key, capsys):
    pipe = load(folder_of("nano"), **options)
    if change:
        change(pipe)
    pipe(**SMALL, **arguments).save("first.png")
    assert read_metadata("first.png").keys() == {"omni_pipelines", "pipeline", "model", "settings", key}
    assert main(["generate", "--from", "first.png", "-o", "again.png"]) == 0
    assert "will differ" not in capsys.readouterr().err
    assert np.abs(np.asarray(Image.open("again.png"), int) - Image.open("first.png")).max() <= 1
    assert key in read_metadata("again.png")


def test_what_cannot_be_repeated_is_named(pipe, tmp_path, capsys):
    Image.new("RGB", (32, 32), "red").save("start.png")
    pipe.load_lora_weights("a.safetensors", "a")
    pipe.load_lora_weights(random_adapter(2), "in memory")
    pipe.set_adapters(["a", "in memory"])

    def brighten(pipe, step, timestep, tensors):
        tensors["latents"].add_(0.1)

    pipe.vae.enable_tiling()
    videos = Cosmos3VideoPipeline.from_pipe(pipe)
    videos(**SMALL, image="start.png", num_frames=5, callback_on_step_end=brighten, save_to="first.mp4")
    Image.new("RGB", (32, 32), "blue").save("start.png")
    save_file(random_adapter(3), "a.safetensors")
    assert main(["generate", "--from", "first.mp4"]) == 0
    said = capsys.readouterr().err
    for cause in (
        "enable_tiling",
        "callback_on_step_end",
        "version of start.png",
        "'in memory'",
        "version of the LoRA adapter a.safe",
    ):
        assert cause in said
    (tmp_path / "a.safetensors").unlink()
    assert main(["generate", "--from", "first.mp4"]) == 1
    assert "--lora" in capsys.readouterr().err


def test_a_name_that_is_taken_during_the_render_is_left_alone(folder_of, tmp_path):
    def another_command_ends(*_):
        (tmp_path / "same.mp4").write_text("theirs")

    flags = ["-m", str(folder_of("nano")), "--width", "32", "--height", "32", "--frames", "5", "--steps", "1"]
    with torch.nn.modules.module.register_module_forward_pre_hook(another_command_ends):
        assert main(["generate", "a", *flags, "-o", "same.mp4"]) == 0
    assert (tmp_path / "same.mp4").read_text() == "theirs"
    assert read_metadata("same_2.mp4")["settings"]["prompt"] == "a"


def test_the_samples_of_one_command_move_on_together(tmp_path):
    for name in ("x.mp4", "x.actions.json", "y.mp4", "out-2.mp4"):
        (tmp_path / name).write_text(name)
    move_to_unused_names([tmp_path / "x.mp4", tmp_path / "y.mp4"], tmp_path / "out.mp4")
    assert {path.name: path.read_text() for path in tmp_path.glob("out*")} == {
        "out-2.mp4": "out-2.mp4",
        "out_2-1.mp4": "x.mp4",
        "out_2-1.actions.json": "x.actions.json",
        "out_2-2.mp4": "y.mp4",
    }
