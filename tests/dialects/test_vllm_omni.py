"""From a request's fields to a pipeline's arguments, without a server or a model."""

from pathlib import Path

import pytest

from omni_pipelines import ArgumentError
from omni_pipelines.dialects.vllm_omni import media_fields
from omni_pipelines.dialects.vllm_omni_video import video_call


def arguments_of(default_fps=None, **given):
    fields = media_fields(({"prompt": "a cube"} | given).items())
    return video_call(fields, lambda _, source: Path(source), {"ink": "default_0"}, default_fps).arguments


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"steps": "4", "guidance": ".5"}, {"num_inference_steps": 4, "guidance_scale": 0.5}),
        ({"generate_sound": "on", "shift": "scheduler"}, {"enable_sound": True, "flow_shift": "scheduler"}),
        ({"guidance_interval": "400, 1000"}, {"guidance_interval": [400, 1000]}),
        ({"sigmas": "[1, 0.5]", "keep_frames": 1}, {"sigmas": [1, 0.5], "condition_frame_indexes_vision": [1]}),
        ({"size": "80X48", "recipe": "NVIDIA"}, {"width": 80, "height": 48, "recipe": "nvidia"}),
        ({"prompt": "7", "negative_prompt": "true"}, {"prompt": "7", "negative_prompt": "true"}),
        ({"lora": '{"name": "ink", "scale": "0.5"}'}, {"lora": {"default_0": 0.5}}),
        ({"controls": "edge", "control_weights": '{"edge": 2}'}, {"controls": {"edge": None}}),
        ({"depth": {"control_path": "d.mp4", "control_weight": "2"}}, {"control_weights": {"depth": 2}}),
    ],
)
def test_a_forms_text_is_coerced(given, expected):
    arguments = arguments_of(**given)
    assert {name: arguments[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("generate_sound", "wahr"),
        ("guidance", "1,500"),
        ("guidance", "nan"),
        ("steps", True),
        ("steps", '="4"'),
        ("sigmas", "[1, "),
        ("size", "0x48"),
        ("prompt", b"a cube"),
        ("upsample", "someone/model"),
    ],
)
def test_a_value_of_another_kind_is_refused_under_the_clients_name(name, value):
    with pytest.raises(ArgumentError) as refusal:
        arguments_of(**{name: value})
    assert refusal.value.argument == name


def test_seconds_need_neither_a_second_plan_with_fps_nor_the_image_without_it():
    assert arguments_of(seconds="2", fps="8", image="a.png")["num_frames"] == 16
    asked = []
    arguments = arguments_of(lambda _, call: asked.append(call) or 24, seconds="2", image="a.png")
    assert (arguments["num_frames"], asked) == (48, [{"prompt": "a cube"}])
