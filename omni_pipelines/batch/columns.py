"""The columns of a job, and how each is read."""

import difflib
import os
import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

from omni_pipelines.arguments import shown
from omni_pipelines.batch import cells, framework
from omni_pipelines.media.text_files import read_prompt_file
from omni_pipelines.modes import SHORT_NAMES

INPUTS = ("image", "video", "actions")
_PROMPT_FILES = {"prompt_file": "prompt", "negative_prompt_file": "negative_prompt"}


def _each(read: Callable[[Any], Any], names: str) -> dict[str, Callable[[Any], Any]]:
    return dict.fromkeys(names.split(), read)


def _path(value: Any) -> str:
    return cells.word(os.fspath(value) if isinstance(value, os.PathLike) else value)


COLUMNS = {
    **_each(cells.word, "name"),
    **_each(cells.prompt, "prompt negative_prompt"),
    **_each(_path, "prompt_file negative_prompt_file image video actions"),
    **_each(cells.whole, "seed count width height num_inference_steps num_frames chunk_size resolution_tier"),
    **_each(cells.whole, "num_video_frames_per_chunk num_conditional_frames num_first_chunk_conditional_frames"),
    **_each(cells.real, "guidance_scale fps control_guidance"),
    **_each(cells.upsampler, "upsample"),
    **_each(cells.shift, "flow_shift"),
    **_each(cells.reals, "guidance_interval control_guidance_interval"),
    **_each(cells.wholes, "condition_frame_indexes_vision"),
    **_each(cells.truth, "enable_sound use_system_prompt"),
    **_each(cells.truth, "add_resolution_template add_duration_template add_negative_template"),
    **_each(cells.choice, "pipeline recipe mode domain_name view_point condition_video_keep"),
    **_each(cells.choice, "edge_threshold blur_strength"),
    **_each(cells.pairs, "controls"),
    **_each(cells.weights, "control_weights"),
    **framework.COLUMNS,
}
_ALIASES = SHORT_NAMES | framework.ALIASES | {"num_images_per_prompt": "count", "num_videos_per_prompt": "count"}


@lru_cache(4096)
def column_of(header: str) -> str:
    """`Negative Prompt`, `negative-prompt` and `negativePrompt` are one column. It may be an unknown one."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", header))
    name = "_".join(re.findall(r"[^\W_]+", spaced.lower()))
    return _ALIASES.get(name, name)


def is_note(header: object) -> bool:
    return str(header).lstrip().startswith(("#", "_"))


@lru_cache(256)
def columns_of(headers: tuple[Any, ...]) -> list[str | None]:
    """None stands for a column of notes, whose header starts with # or _."""
    names = [None if is_note(header) else column_of(str(header)) for header in headers]
    for header, name in zip(headers, names, strict=True):
        if name is not None and name not in COLUMNS:
            raise ValueError(f"{str(header)[:60]!r} is not a column. {_advice(name)}")
        if name is not None and names.count(name) > 1:
            raise ValueError(f"`{name}` is given twice.")
    return names


def _advice(name: str) -> str:
    close = difflib.get_close_matches(name, [*COLUMNS, *_ALIASES], 1, 0.7)
    return f"Did you mean `{close[0]}`?" if close else "To keep it as a note, start its name with #."


def read_values(given: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """Typed values by column, without the empty ones."""
    given, values = list(given), {}
    for name, (_, value) in zip(columns_of(tuple(header for header, _ in given)), given, strict=True):
        is_blank = isinstance(value, str) and not value.strip()
        if name is None or value is None or (is_blank and name != "negative_prompt"):  # which "" turns off
            continue
        try:
            values[name] = COLUMNS[name](value)
        except ValueError as error:
            raise ValueError(f"`{name}` {str(error).rstrip('.')} (got {shown(value)}).") from None
    return values if values.keys().isdisjoint(framework.COLUMNS) else framework.translate(values)


def with_files(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Makes the paths absolute, and reads the prompts that are in files."""
    values = dict(values)
    for source, name in _PROMPT_FILES.items():
        if source in values and name in values:
            raise ValueError(f"Give `{name}` or `{source}`, not both.")
        if source in values:
            values[name] = cells.prompt(read_prompt_file(Path(find_file(source, values.pop(source), folder))))
    return map_inputs(values, lambda name, path: find_file(name, path, folder))


def map_inputs(arguments: dict[str, Any], change: Callable[[str, str], str]) -> dict[str, Any]:
    """The arguments with `change(name, path)` in place of each input file's path."""
    changed: dict[str, Any] = {name: change(name, arguments[name]) for name in INPUTS if name in arguments}
    if "controls" in arguments:
        changed["controls"] = {kind: path and change("controls", path) for kind, path in arguments["controls"].items()}
    return arguments | changed


def input_paths(arguments: dict[str, Any]) -> list[str]:
    return [path for path in (*map(arguments.get, INPUTS), *arguments.get("controls", {}).values()) if path]


def find_file(name: str, written: Any, folder: Path) -> str:
    written = _path(written)
    for spelling in (written, written.replace("\\", "/")):
        if os.path.isfile(path := folder / os.path.expanduser(spelling)):  # noqa: PTH111, PTH113  # these never raise
            return str(path.resolve())
    raise ValueError(f"`{name}`: there is no file {str(folder / written)!r}.")
