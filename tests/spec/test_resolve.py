"""A setting is declared once. The signatures, the flags, the job columns and the saved files follow from that."""

import inspect
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest

from omni_pipelines.apps.pipelines import pipeline_class
from omni_pipelines.spec.checkpoint import Checkpoint, CheckpointDefaults
from omni_pipelines.spec.modes import MODES
from omni_pipelines.spec.resolve import resolve

NEW_SETTING = """
from typing import Annotated
from omni_pipelines.spec import requests
from omni_pipelines.spec.settings import Setting

class ImageRequest(requests.ImageRequest):
    sharpness: Annotated[float, Setting(float, "How sharp.", short_name="sharp")] = 1.0

requests.ImageRequest = ImageRequest

from omni_pipelines.apps.cli import main
from omni_pipelines.spec.resolve import resolve

main(["batch", "jobs.csv", "--dry-run", "--sharp", "3"])
print(resolve(ImageRequest, {"prompt": "a", "sharpness": 4}).saved_settings([0])[0]["sharpness"])
"""


@pytest.mark.parametrize("mode", MODES)
def test_a_pipelines_signature_is_its_declaration(mode):
    declared = {field.alias or name: field for name, field in MODES[mode].model_fields.items()}
    _, *parameters = inspect.signature(pipeline_class(mode).__call__).parameters.values()
    assert {parameter.name for parameter in parameters} == MODES[mode].parameters()
    for parameter in parameters:
        field = declared[parameter.name]
        if parameter.default not in (None, parameter.empty) and not field.is_required():
            written = list(parameter.default) if isinstance(parameter.default, tuple) else parameter.default
            assert written == field.default


def test_a_new_declaration_is_a_flag_a_column_and_a_saved_setting(tmp_path):
    (tmp_path / "jobs.csv").write_text('prompt,Sharpness\na,"2,5"\nb,\n')
    printed = subprocess.check_output([sys.executable, "-c", NEW_SETTING], cwd=tmp_path, text=True).splitlines()
    assert '"sharpness": 2.5' in printed[0] and '"sharpness": 3.0' in printed[1] and printed[2] == "4.0"


def test_each_source_of_defaults_overrides_the_one_before():
    def size_and_steps(arguments, **checkpoint):
        request = resolve(MODES["image"], {"prompt": "a"} | arguments, Checkpoint(**checkpoint))
        return request.width, request.height, request.num_inference_steps

    own = CheckpointDefaults(image={"height": 128, "num_inference_steps": 9})
    assert size_and_steps({}) == (960, 960, 50)
    assert size_and_steps({}, is_edge=True) == (640, 640, 50)
    assert size_and_steps({}, is_edge=True, defaults=own) == (640, 128, 9)
    assert size_and_steps({}, distilled_steps=4, defaults=own) == (1024, 128, 4)
    assert size_and_steps({"height": 64, "width": None}, defaults=own) == (960, 64, 9)
    assert size_and_steps({"recipe": "diffusers"}, defaults=own) == (1280, 720, 35)


def test_defaults_follow_the_input_video_unless_the_argument_is_given():
    clip, arguments = SimpleNamespace(fps=12.0, size=(900, 500)), {"prompt": "a", "controls": {"seg": "a.mp4"}}
    followed = resolve(MODES["transfer"], arguments, input_video=clip)
    assert (followed.fps, followed.width, followed.height, followed.control_guidance) == (12, 720, 1280, 2)
    given = resolve(MODES["transfer"], arguments | {"fps": 30, "width": 64}, input_video=clip)
    assert (given.fps, given.width, given.height) == (30, 64, 720)


def test_a_missing_default_negative_prompt_is_an_error_for_a_published_checkpoint():
    def negative_of(arguments, **checkpoint):
        return resolve(MODES["video"], {"prompt": "a"} | arguments, Checkpoint(**checkpoint)).negative_prompt

    own = CheckpointDefaults(video={"negative_prompt": ""})
    with warnings.catch_warnings(action="error"):
        assert negative_of({}, video_negative_prompt="dull") == ["dull"]
        assert negative_of({"recipe": "diffusers"}, video_negative_prompt="dull") == [""]
        assert negative_of({"negative_prompt": "dark"}, video_negative_prompt=None) == ["dark"]
        assert negative_of({}, video_negative_prompt=None, defaults=own) == [""]
    with pytest.warns(UserWarning, match="no assets/negative_prompt.json"):
        assert negative_of({}, video_negative_prompt=None) == [""]
    with pytest.raises(ValueError, match="give a `negative_prompt`"):
        negative_of({}, video_negative_prompt=None, is_published=True)
