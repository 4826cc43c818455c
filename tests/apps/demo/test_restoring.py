import gradio as gr
import pytest

from omni_pipelines import DemoLimits, read_metadata
from omni_pipelines.apps.demo.backend import DemoBackend
from omni_pipelines.apps.demo.form import Form
from omni_pipelines.apps.demo.restoring import Restored
from tests.release.records import RECORDED


@pytest.fixture(scope="module")
def form(mini):
    built = Form(DemoBackend(mini, DemoLimits(), "seacache"), "image")
    with gr.Blocks(analytics_enabled=False):
        built.add_prompt()
        built.add_settings()
    return built


@pytest.fixture(scope="module")
def saved(mini, tmp_path_factory):
    (file,) = mini("a", num_inference_steps=1).save(tmp_path_factory.mktemp("saved") / "a.png")
    return file


@pytest.mark.parametrize(
    ("changes", "settings", "named"),
    [
        ({}, {}, []),
        ({"cache": {"omni_cache": 1, "method": "steps", "settings": {"num_inference_steps": 1}}}, {}, []),
        ({"dtype": "float16", "quantize": "int8"}, {}, ["dtype", "quantize"]),
        ({"attention_backend": "sage"}, {}, ["attention backend"]),
        ({"model_digest": "0" * 64}, {}, ["model"]),
        ({"adapters": [{"digest": "0" * 16, "weight": 1.0}]}, {}, ["adapters"]),
        ({"stopped_after": 1}, {}, ["an early stop"]),
        ({}, {"width": "wide", "guidance_interval": [900, 100]}, ["guidance_interval", "width"]),
    ],
)
def test_a_restore_names_exactly_what_would_differ(form, saved, changes, settings, named):
    record = read_metadata(saved) | changes
    record["settings"] |= settings
    assert sorted(Restored(form, record).differences) == named


@pytest.mark.parametrize("file", ["142e3a2/media/picture.png", "c9ac46f/media/image.png"])
def test_a_file_of_a_release_is_restored(form, file):
    record = read_metadata(RECORDED / file)
    result = Restored(form, record)
    assert result.differences == [] and result.values["seed"] == str(record["settings"]["seed"])
