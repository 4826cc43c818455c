import pickle

import pytest

from omni_pipelines import ArgumentError, LimitError
from omni_pipelines.media.inline import as_source
from omni_pipelines.media.read import read_image, read_video
from omni_pipelines.spec.modes import ALIASES, SETTINGS, SHORT_NAMES
from omni_pipelines.spec.resolve import resolve
from omni_pipelines.spec.video_requests import VideoRequest

FLAGS = {name: f"--{name}" for name in VideoRequest.parameters()} | {"widht": "--widht"}


def error_of(**arguments):
    with pytest.raises(ArgumentError) as caught:
        resolve(VideoRequest, {"prompt": "a", **arguments})
    return caught.value


@pytest.mark.parametrize(
    ("arguments", "argument", "rendered"),
    [
        ({"height": 0}, "height", "--height should be greater than 0 (got 0)."),
        ({"prompt": None}, "prompt", "--prompt is required."),
        ({"widht": 1}, "widht", "--widht is not an argument. Did you mean --width?"),
        ({"extend_by": 4}, "extend_by", "--extend_by needs a --video."),
        ({"generator": 1}, "generator", "a number goes in --seed (got 1)."),
        ({"fps": "x", "width": 0}, "width", "(got 0). --fps should be a finite number (got 'x')."),
        ({"width": 2**20}, "width", "--width by --height has "),
    ],
)
def test_every_name_is_rendered(arguments, argument, rendered):
    error = error_of(**arguments)
    assert error.argument == argument
    assert rendered in error.render(FLAGS)


def test_a_users_text_is_not_taken_for_a_name_or_a_field():
    assert error_of(recipe="`fps` {}").render(FLAGS).endswith("(got '`fps` {}').")


@pytest.mark.parametrize(
    ("arguments", "variable"),
    [({"num_inference_steps": 10**5}, "OMNI_MAX_STEPS"), ({"prompt": "a" * 10**6}, "OMNI_MAX_PROMPT_CHARACTERS")],
)
def test_a_limit_names_its_variable_only_in_the_details(arguments, variable):
    error = error_of(**arguments)
    assert isinstance(error, LimitError)
    assert error.variable == variable
    assert str(error) == f"{error.render(details=False)} The environment variable {variable} changes it."


@pytest.mark.parametrize("arguments", [{"recipe": "`{"}, {"num_inference_steps": 10**5}])
def test_an_error_pickles(arguments):
    error = error_of(**arguments)
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), copy.args, vars(copy)) == (type(error), (str(error),), vars(error))
    assert copy.render(FLAGS, details=False) == error.render(FLAGS, details=False)


def test_names_can_be_swapped():
    error = error_of(extend_by=4)
    assert str(error.renamed({"extend_by": "video", "video": "extend_by"})) == "`video` needs a `extend_by`."
    assert error.argument == "extend_by"


@pytest.mark.parametrize("read", [read_image, read_video])
@pytest.mark.parametrize("content", [b"", b"\x89PNG\r\n\x1a\n", b"GIF89a\1\0\1\0\0\0\0,\0\0\0\0\1\0\1\0\0\2"])
def test_a_files_error_renders_without_its_path(read, content, tmp_path):
    path = tmp_path / "upload"
    path.write_bytes(content)
    with pytest.raises(ArgumentError) as caught:
        read(path, "input")
    assert str(path) in str(caught.value)
    public = caught.value.render(show_path=lambda _: "that file", details=False)
    assert public.startswith("`input`: that file is damaged")
    assert "(" not in public

    with pytest.raises(ArgumentError, match=r"^`input`: the data is damaged"), as_source(content, "input") as source:
        read(source, "input")


def test_an_alias_means_one_setting():
    declared = [alias for setting in SETTINGS.values() for alias in setting.aliases.split()]
    assert len(declared) == len(ALIASES)
    assert ALIASES.keys().isdisjoint({*SETTINGS, *SHORT_NAMES})
