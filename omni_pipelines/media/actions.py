"""Actions from and to JSON files: a list of rows, as in NVIDIA's examples."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omni_pipelines.media.files import replacing
from omni_pipelines.media.text_files import read_json_file
from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.files import is_path


def read_actions(source: Any, widths: tuple[int, ...], prompts: int) -> Tensor:
    """Reads [steps, width] or [prompts, steps, width] from a tensor, array, list or JSON file.

    The result is [1 or prompts, steps, width]. The width is one of `widths`, or any if that is empty.
    """
    width = " or ".join(map(str, widths)) or "width"
    label = Message("`actions`")
    values = source
    if is_path(source):
        path = Path(source).expanduser()
        label = Message("`actions` in {}", path)
        values = read_json_file(path)
    elif isinstance(source, Mapping) and "actions" in source:  # an `ActionOutput`
        values = source["actions"]
    if isinstance(values, Tensor):
        values = values.detach().float().cpu()
    try:
        array = np.asarray(values)
    except ValueError:
        raise ArgumentError(
            "{} should have the same number of values in every row: [steps, {}].", label, width
        ) from None
    if array.dtype.kind not in "fiu" or not np.isfinite(array).all():
        raise ArgumentError("{} should be a list of rows that hold only finite numbers.", label)

    has_rows = array.ndim >= 2 and array.size > 0 and (not widths or array.shape[-1] in widths)
    fits_the_prompts = array.shape[:-2] in ((), (1,), (prompts,))
    if not (has_rows and fits_the_prompts):
        raise ArgumentError(
            "{} should be [steps, {}] for this domain, or that for each prompt (got {}).",
            label,
            width,
            list(array.shape),
        )
    return torch.tensor(array.astype(np.float32)).reshape(-1, *array.shape[-2:])


def write_actions(actions: Tensor | None, paths: list[Path]) -> list[Path]:
    """Writes a file for each sample, or none if there are no actions."""
    if actions is None:
        return []
    for rows, path in zip(actions.tolist(), paths, strict=True):
        with replacing(path) as partial:
            partial.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
    return paths
