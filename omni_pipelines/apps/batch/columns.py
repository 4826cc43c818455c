"""The columns of a job, and how each is read. A column that is no setting is a label."""

import difflib
import re
import unicodedata
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

from omni_pipelines.apps.batch import cells, framework
from omni_pipelines.apps.batch.input_files import PROMPT_FILES
from omni_pipelines.spec.arguments import shown
from omni_pipelines.spec.modes import MODES, SETTINGS, parameters_of
from omni_pipelines.spec.values import Prompt

# How a cell is read, for each form that a setting may have.
_READERS: dict[Any, Callable[[Any], Any]] = {
    bool: cells.truth,
    int: cells.whole,
    float: cells.real,
    str: cells.choice,
    Path: cells.path,
    Prompt: cells.prompt,
    bool | str: cells.upsampler,
    float | Literal["scheduler"]: cells.shift,
    tuple[float, float]: cells.reals,
    tuple[float, ...]: cells.signed_reals,
    tuple[int, ...]: cells.wholes,
    dict[str, Path]: cells.pairs,
    dict[str, float]: cells.weights,
}


def _only_in_a_job(value: Any) -> None:
    """A job's own grid and templates are applied before its cells are read. This sees those of a `defaults_file`."""
    raise ValueError("belongs in the job itself")


def _reader_of(form: Any) -> Callable[[Any], Any]:
    if get_origin(form) is Literal:  # The request checks that it is one of the choices.
        form = type(get_args(form)[0])
    return _READERS[form]


TEMPLATES = {"prompt_template": "prompt", "negative_prompt_template": "negative_prompt", "name_template": "name"}
COLUMNS = {
    **{name: _reader_of(setting.form) for name, setting in SETTINGS.items() if setting.form},
    "resolution": cells.choice,  # It may be written 480p.
    "name": cells.word,
    "pipeline": cells.choice,
    "count": cells.whole,
    "defaults_file": cells.path,
    **dict.fromkeys((*TEMPLATES, "grid"), _only_in_a_job),
    **dict.fromkeys(PROMPT_FILES, cells.path),
    **framework.COLUMNS,
}
_ALIASES = {
    **{setting.short_name: name for name, setting in SETTINGS.items() if setting.short_name},
    **framework.ALIASES,
    "num_images_per_prompt": "count",
    "num_videos_per_prompt": "count",
}
# What well-known prompt lists call the prompt, best first. Beside a column `prompt` they are labels.
PROMPT_STAND_INS = ("prompts", "prompt_en", "caption", "text")
# Other programs' names for our settings. As labels they would leave the setting at its default.
_OTHER_NAMES = {
    **dict.fromkeys(("cfg", "cfg_scale"), "guidance"),
    **dict.fromkeys(("negative", "neg_prompt", "n_prompt"), "negative_prompt"),
    **dict.fromkeys(("init_image", "input_image", "image_path", "image_file", "first_frame"), "image"),
    **dict.fromkeys(("input_video", "video_path"), "video"),
    **dict.fromkeys(("batch_size", "n_iter", "num_images", "num_samples"), "count"),
    **dict.fromkeys(("mask_path", "mask_file"), "mask_image"),
    **dict.fromkeys(("denoise", "denoising_strength"), "strength"),
    **dict.fromkeys(("last_frame", "end_image"), "last_image"),
    "audio_path": "audio",
    "frame_rate": "fps",
}
_PARAMETERS = {name for mode in MODES for name in parameters_of(mode)}
_NOT_FOR_JOBS = _PARAMETERS - COLUMNS.keys() - _ALIASES.keys()
_NOT_FOR_JOBS |= {"model", "scheduler", "sampler", "sampler_name", "cache", "quantize"}


class Cells(NamedTuple):
    values: dict[str, Any]  # typed, by column
    labels: dict[str, Any]  # by header, as it was written


@lru_cache(4096)
def spelling_of(header: str) -> str:
    """`Negative Prompt`, `negative-prompt` and `negativePrompt` are all spelt `negative_prompt`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", header))
    return "_".join(re.findall(r"[^\W_]+", spaced.lower()))


def column_of(header: str) -> str:
    """The column that a header stands for, which may be unknown."""
    spelling = spelling_of(header)
    return _ALIASES.get(spelling, spelling)


def is_note(header: object) -> bool:
    return str(header).lstrip().startswith(("#", "_"))


@lru_cache(256)
def columns_of(headers: tuple[Any, ...]) -> list[str | None]:
    """The column of each header. It is None for a label, and for a note, whose header starts with # or _."""
    names = [None if is_note(header) else column_of(str(header)) for header in headers]
    if "prompt" not in names and "prompt_file" not in names:
        stand_in = next((name for name in PROMPT_STAND_INS if name in names), "prompt")
        names = ["prompt" if name == stand_in else name for name in names]

    faults = {}
    for header, name in zip(headers, names, strict=True):
        if name in COLUMNS and names.count(name) > 1:
            faults[name] = f"`{name}` is given twice."
        elif name in _NOT_FOR_JOBS:
            faults[name] = f"{str(header)[:60]!r} is not a column: a job cannot set that."
        elif name is not None and name not in COLUMNS and (meant := near_miss(name)):
            faults[name] = f"{str(header)[:60]!r} is not a column. Did you mean `{meant}`?"
    if faults.keys() - COLUMNS.keys():
        faults["advice"] = "To keep such a column as a note, start its name with #."
    if faults:
        raise ValueError(" ".join(faults.values()))
    return [name if name in COLUMNS else None for name in names]


def near_miss(name: str) -> str | None:
    """The column of which `name` is probably a misspelling. `prompt_id` and `country` are none."""
    if name in _OTHER_NAMES:
        return _OTHER_NAMES[name]
    for known in difflib.get_close_matches(name, [*COLUMNS, *_ALIASES], 3, 0.75):
        is_slip = known[0] == name[0] and abs(len(known) - len(name)) <= 1
        if is_slip or difflib.SequenceMatcher(None, name, known).ratio() >= 0.85:
            return known
    return None


def read_cells(given: Mapping[Any, Any]) -> Cells:
    """The row's values and labels, without the empty ones."""
    values, labels, faults = {}, {}, []
    for name, (header, value) in zip(columns_of(tuple(given)), given.items(), strict=True):
        is_blank = isinstance(value, str) and not value.strip()
        # An empty negative prompt turns the default one off.
        if cells.is_missing(value) or is_note(header) or (is_blank and name != "negative_prompt"):
            continue
        try:
            if name is None:
                labels[str(header)] = cells.label(value)
            else:
                values[name] = COLUMNS[name](value)
        except ValueError as error:
            faults.append(f"`{name or header}` {str(error).rstrip('.')} (got {shown(value)}).")
    if faults:
        raise ValueError(" ".join(faults))
    return Cells(values, labels)
