"""The columns of a job, and how each is read. A column that is no setting is a label."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

from omni_pipelines.dialects import cells, framework
from omni_pipelines.dialects.tables import is_note, spelling_of
from omni_pipelines.spec.arguments import shown
from omni_pipelines.spec.errors import ArgumentError, LimitError, Message
from omni_pipelines.spec.modes import ALIASES, MODES, SETTINGS, SHORT_NAMES, parameters_of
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


PROMPT_FILES = {"prompt_file": "prompt", "negative_prompt_file": "negative_prompt"}
TEMPLATES = {"prompt_template": "prompt", "negative_prompt_template": "negative_prompt", "name_template": "name"}
COLUMNS = {
    **{name: _reader_of(setting.form) for name, setting in SETTINGS.items() if setting.form},
    "resolution": cells.choice,  # It may be written 480p.
    "size": cells.size,
    "name": cells.word,
    "pipeline": cells.choice,
    "count": cells.whole,
    "lora": cells.adapters,
    "defaults_file": cells.path,
    **dict.fromkeys((*TEMPLATES, "grid"), _only_in_a_job),
    **dict.fromkeys(PROMPT_FILES, cells.path),
    **framework.COLUMNS,
}
_ALIASES = {
    **SHORT_NAMES,
    **framework.ALIASES,
    "num_images_per_prompt": "count",
    "num_videos_per_prompt": "count",
}
# `side` and `flora` are no slips.
_SPELLINGS = [name for name in (*COLUMNS, *_ALIASES) if name not in ("size", "lora")]
# What well-known prompt lists call the prompt, best first. Beside a column `prompt` they are labels.
PROMPT_STAND_INS = ("prompts", "prompt_en", "caption", "text")
LABEL_PREFIX = "label:"  # makes a label of any header
# Other programs' names for our settings. As labels they would leave the setting at its default.
_OTHER_NAMES = {
    **{alias: SETTINGS[name].short_name or name for alias, name in ALIASES.items()},
    **dict.fromkeys(("batch_size", "batch_count", "n_iter", "num_images", "num_videos"), "count"),
    **dict.fromkeys(("num_samples", "n_samples", "num_outputs_per_prompt"), "count"),
    "loras": "lora",
}
# More such names, which are as likely to be what a template fills in.
_EVERYDAY_NAMES = {"n": "count", "w": "width", "h": "height", "seconds": "frames", "duration": "frames"}
_PARAMETERS = {name for mode in MODES for name in parameters_of(mode)}
_NOT_FOR_JOBS = _PARAMETERS - COLUMNS.keys() - _ALIASES.keys()
_NOT_FOR_JOBS |= {"model", "checkpoint", "revision", "dtype", "torch_dtype", "quantize", "cache", "guardrails"}
_NOT_FOR_JOBS |= {"scheduler", "sampler", "sampler_name", "clip_skip", "lora_path", "output_format"}
_NOT_FOR_JOBS |= {"lora_scale", "lora_weight", "lora_strength"}
SETTING_WORDS = {"size", *_OTHER_NAMES, *_NOT_FOR_JOBS}  # no columns, or not always, yet they name a setting


class Cells(NamedTuple):
    values: dict[str, Any]  # typed, by column
    labels: dict[str, Any]  # by header, as it was written


def column_of(header: str) -> str:
    """The column that a header stands for, which may be unknown."""
    spelling = spelling_of(header)
    return _ALIASES.get(spelling, spelling)


def header_of(column: str, row: Iterable[Any]) -> Any:
    """The row's header for this column, or None."""
    return next((header for header in row if column_of(str(header)) == column and not is_note(header)), None)


def label_name(header: object) -> str | None:
    """The name in a header such as `label:speed`."""
    text = str(header).strip()
    return text[len(LABEL_PREFIX) :].strip() if text.lower().startswith(LABEL_PREFIX) else None


def names_of(headers: Iterable[Any]) -> list[str | None]:
    """What each header would stand for as a setting. It is None for a note and for a label with the prefix."""
    names = [None if is_note(header) or label_name(header) else column_of(str(header)) for header in headers]
    if "prompt" in names or "prompt_file" in names:
        return names
    stand_in = next((name for name in PROMPT_STAND_INS if name in names), "prompt")
    return ["prompt" if name == stand_in else name for name in names]


@lru_cache(256)
def columns_of(headers: tuple[Any, ...], templated: frozenset[str] = frozenset()) -> list[str | None]:
    """The column of each header. It is None for a label, and for a note, whose header starts with # or _.

    `templated` has the names that templates use. Those that are no settings are labels, even if they look like one.
    """
    names = names_of(headers)
    faults = {}
    for header, name in zip(headers, names, strict=True):
        if name in COLUMNS and names.count(name) > 1:
            faults[name] = Message("`{}` is given twice.", name)
        elif name is None or name in COLUMNS or name in templated:
            continue
        elif name in _NOT_FOR_JOBS:
            faults[name] = Message("{!r} is not a column: a job cannot set that.", str(header)[:60])
        elif meant := near_miss(name):
            faults[name] = Message("{!r} is not a column. Did you mean `{}`?", str(header)[:60], meant)
    if faults.keys() - COLUMNS.keys():
        faults["advice"] = Message("To keep such a column as a label, start its name with `{}`.", LABEL_PREFIX)
    if faults:
        raise ArgumentError.join(" ", list(faults.values()))
    return [name if name in COLUMNS else None for name in names]


def header_for_label(label: str, value: Any) -> str:
    """A header under which the label is read as a label again, without the template that made it one."""
    name = column_of(label)
    if name == "size":
        looks_like_a_setting = _states_a_size(value)
    else:
        looks_like_a_setting = name in COLUMNS or name in _NOT_FOR_JOBS or near_miss(name) is not None
    needs_prefix = looks_like_a_setting or is_note(label) or label_name(label)
    return LABEL_PREFIX + label if needs_prefix else label


@lru_cache(4096)
def near_miss(name: str) -> str | None:
    """The column for which `name` is another program's word, or probably a misspelling."""
    return _OTHER_NAMES.get(name) or _EVERYDAY_NAMES.get(name) or misspelling_of(name, _SPELLINGS)


def misspelling_of(name: str, known: Iterable[str]) -> str | None:
    """`widht` is one of `width`, but `prompt_id` is none of `prompt`, nor `country` of `count`."""
    for candidate in difflib.get_close_matches(name, list(known), 3, 0.75):
        is_slip = candidate[0] == name[0] and abs(len(candidate) - len(name)) <= 1
        if is_slip or difflib.SequenceMatcher(None, name, candidate).ratio() >= 0.85:
            return candidate
    return None


def read_cells(given: Mapping[Any, Any], templated: frozenset[str] = frozenset()) -> Cells:
    """The row's values and labels, without the empty ones."""
    values, labels, faults = {}, {}, []
    for name, (header, value) in zip(columns_of(tuple(given), templated), given.items(), strict=True):
        is_blank = isinstance(value, str) and not value.strip()
        # An empty negative prompt turns the default one off.
        if cells.is_missing(value) or is_note(header) or (is_blank and name != "negative_prompt"):
            continue
        try:
            if name is None or (name == "size" and _is_size_label(value, templated)):
                labels[label_name(header) or str(header)] = cells.label(value)
            else:
                values[name] = COLUMNS[name](value)
        except LimitError as error:  # This one is a whole sentence.
            faults.append(Message("`{}` {}", name or header, error))
        except ValueError as error:
            faults.append(Message("`{}` {} (got {}).", name or header, error, shown(value)))
    if faults:
        raise ArgumentError.join(" ", faults)
    return Cells(_with_width_and_height(values), labels)


def _states_a_size(value: Any) -> bool:
    return any(map(str.isdigit, str(value)))


def _is_size_label(value: Any, templated: frozenset[str]) -> bool:
    """`large` describes the subject, and so does the 42 in "a shoe of size {size}". 640x480 never does."""
    return not cells.is_size(value) if "size" in templated else not _states_a_size(value)


def _with_width_and_height(values: dict[str, Any]) -> dict[str, Any]:
    if "size" not in values:
        return values
    sides = dict(zip(("width", "height"), values.pop("size"), strict=True))
    if any(values.get(name, side) != side for name, side in sides.items()):
        raise ArgumentError("`size` differs from `width` and `height`. Give only one of them.")
    return values | sides
