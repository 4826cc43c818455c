"""The names, arguments, flags and demo parameters of every release still exist. More may be added."""

import inspect

import pytest

from omni_pipelines import TextPipeline, load_jobs, render_batch
from tests.release import interface, jobs
from tests.release.records import each_release, read


@pytest.fixture(scope="module")
def objects(folder_of, tmp_path_factory):
    """The objects whose members the records name. The checkpoint has Nano's shape, for transfer and actions."""
    pipelines = interface.pipelines_like(jobs.load(model=folder_of("nano")))
    pipe, videos, transfer, robot, drop_in = pipelines.values()
    llm = TextPipeline.from_pretrained("mini-text")
    image = jobs.SIZE | {"num_inference_steps": 1}
    video = image | {"num_frames": 5}
    batch = load_jobs([{"prompt": "a cube"}], **image)
    return pipelines | {
        "llm": llm,
        "job": batch[0],
        "image_result": pipe("a cube", **image),
        "video_result": videos("a cube", **video),
        "transfer_result": transfer("a cube", controls={"depth": jobs.RAMPS}, num_video_frames_per_chunk=5, **image),
        "action_result": robot("a cube", domain_name="umi", image=jobs.RAMP, chunk_size=4, num_inference_steps=1),
        "drop_in_result": drop_in("a cube", **video),
        "image_sweep": pipe.sweep("a cube", seed=[1, 2], **image),
        "video_sweep": videos.sweep("a cube", seed=[1, 2], **video),
        "text_result": llm("a cube", max_new_tokens=1),
        "batch_report": render_batch(batch, tmp_path_factory.mktemp("batch"), pipe, progress=False),
    }


def check_calls(text, function):
    """Raises a TypeError if a call that fits the recorded signature would fail or mean something else."""
    released = inspect.signature(eval(f"lambda {text}: None")).parameters.values()
    current = inspect.signature(function)
    named = [parameter for parameter in released if parameter.kind != parameter.VAR_KEYWORD]
    takes_options = len(named) < len(released)

    by_place = [parameter for parameter in named if parameter.kind != parameter.KEYWORD_ONLY]
    by_name = [parameter for parameter in named if parameter.kind != parameter.POSITIONAL_ONLY]
    for name, parameter in current.bind_partial(*by_place).arguments.items():
        if parameter in by_name and parameter.name != name:
            raise TypeError(f"`{name}` has taken the place of `{parameter.name}`")
    for parameter in by_name:
        if parameter.name not in current.parameters and not takes_options:
            raise TypeError(f"`{parameter.name}` is gone")
        if parameter.default not in (parameter.empty, ...):
            default = current.parameters[parameter.name].default
            if default != parameter.default:
                raise TypeError(f"the default of `{parameter.name}` is now {default!r}")
    current.bind_partial(**{parameter.name: None for parameter in by_name})

    required = [parameter for parameter in named if parameter.default is parameter.empty]
    keywords = {parameter.name: None for parameter in required if parameter not in by_place}
    current.bind(*required[: len(required) - len(keywords)], **keywords)


@each_release(having="names.json")
def test_names_keep_their_arguments(release, objects):
    faults = {}
    for name, text in read(release / "names.json").items():
        try:
            found = interface.find(name, objects)
            if text is not None:
                check_calls(text, found)
        except (AttributeError, TypeError) as error:
            faults[name] = str(error)
    assert faults == {}


@each_release(having="flags.json")
def test_commands_keep_their_flags_and_choices(release):
    for command, released in read(release / "flags.json").items():
        current = interface.flags_of(command)
        assert released.keys() <= current.keys(), f"omni {command}"
        for flag, choices in released.items():
            assert set(choices) <= set(current[flag]), f"omni {command} {flag}"


@each_release(having="routes.json")
def test_the_demo_keeps_its_routes_and_their_parameters(release):
    current = interface.demo_routes()
    for route, released in read(release / "routes.json").items():
        assert set(released["parameters"]) <= set(current[route]["parameters"])
        assert current[route]["results"] == released["results"]
