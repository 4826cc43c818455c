"""The arguments of Cosmos3 calls, of text generation and of training, from the classes that check them."""

import re
from collections.abc import Iterator
from typing import Literal, get_args, get_origin

from docgen.markdown import code, field_list, literal
from omni_pipelines.apps.cli.docstrings import field_docstring
from omni_pipelines.apps.cli.flags import as_flag
from omni_pipelines.apps.cli.setting_flags import SETTING_OF
from omni_pipelines.apps.training.settings import TrainingSettings
from omni_pipelines.spec.modes import MODES, SETTINGS
from omni_pipelines.text.part_options import VideoOptions
from omni_pipelines.text.settings import Settings

_HEADINGS = {
    "image": "Images and shared settings",
    "video": "Videos",
    "transfer": "Transfer",
    "action": "Actions",
    "world": "World models",
}
_FLAG_OF = {name: as_flag(flag) for flag, name in SETTING_OF.items()}
_NAME_OF = {flag: name for name, flag in _FLAG_OF.items()}


def blocks() -> Iterator[str]:
    yield "# Settings"
    yield (
        "These are the arguments of a call to a Cosmos3 pipeline. One that you leave out takes the "
        "[recipe's](../recipes.md) value for the checkpoint, which `pipe.plan(prompt).settings` shows. "
        "A setting with a flag is also a column of [job files](../jobs.md). Each is listed under the first mode that "
        "takes it. [Text settings](#text-settings) and [training settings](#training-settings) come last."
    )
    listed = set()
    for mode, request in MODES.items():
        yield f"## {_HEADINGS[mode]}"
        for field_name, field in request.model_fields.items():
            name = field.alias or field_name
            if name in request.parameters() and name not in listed:
                listed.add(name)
                yield from _argument(name, field_name)

    yield "## Text settings"
    yield (
        "Pass these to a `TextPipeline` call, or to `from_pretrained` to make them its defaults. "
        "A checkpoint's `generation_config.json` comes before the defaults in brackets."
    )
    yield field_list(Settings)
    yield "## Image and video parts"
    yield (
        "These options go in a part of a chat message, beside its source. Choose the size in one way, and the frames "
        "in one way. The options from `total_pixels` on are for videos."
    )
    yield field_list(VideoOptions)
    yield "## Training settings"
    yield "Pass these to `train_lora`. Each is also a flag of [`omni train`](commands.md#omni-train)."
    yield field_list(TrainingSettings)


def _argument(name: str, field_name: str) -> Iterator[str]:
    requests = {mode: request for mode, request in MODES.items() if name in request.parameters()}
    setting = SETTINGS.get(name)
    docstrings = dict.fromkeys(field_docstring(request, field_name) for request in requests.values())
    sentences = [_with_python_names(setting.help) if setting else "", *docstrings]

    facts = [f"Modes: {'all' if len(requests) == len(MODES) else ', '.join(requests)}"]
    if name in _FLAG_OF:
        facts.append(f"Flag: {code(_FLAG_OF[name])}")
    if setting and get_origin(setting.form) is Literal:
        facts.append(f"Values: {', '.join(map(literal, get_args(setting.form)))}")

    yield f"### `{name}`"
    yield " ".join(filter(None, sentences))
    yield " · ".join(facts)


def _with_python_names(text: str) -> str:
    return re.sub(r"(?<!`)--[a-z][a-z-]*", lambda flag: code(_NAME_OF.get(flag[0], flag[0])), text)
