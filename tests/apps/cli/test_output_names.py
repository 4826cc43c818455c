import torch

from omni_pipelines import read_metadata
from omni_pipelines.apps.cli import main
from omni_pipelines.apps.cli.output_names import move_to_unused_names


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
