"""Renders every combination of some settings, and shows the results as a labelled grid."""

import copy
import math
import re
from collections.abc import Generator, Mapping
from concurrent.futures import wait
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, get_origin

from PIL import Image

from omni_pipelines.cosmos3.outputs import ImageOutput, VideoOutput
from omni_pipelines.cosmos3.plan import Plan
from omni_pipelines.diffusion.noise import random_seed
from omni_pipelines.media.file_kinds import is_image
from omni_pipelines.media.files import Destination
from omni_pipelines.media.grid import labelled_grid
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.files import is_path
from omni_pipelines.spec.guiders import read_guider
from omni_pipelines.spec.limits import require_within
from omni_pipelines.spec.modes import SETTINGS, input_paths

_COPIES = ("num_images_per_prompt", "num_videos_per_prompt")
_NOT_IN_A_SWEEP = (*_COPIES, "generator", "output_type", "return_dict", "save_to")
_ROWS_OF_NUMBERS = [name for name, setting in SETTINGS.items() if get_origin(setting.form) is tuple]


@dataclass(frozen=True, repr=False)
class SweepOutput:
    """`outputs` has an output of one sample for each combination of the `axes`. The last axis changes fastest."""

    axes: dict[str, list[Any]]
    outputs: list[Any]

    @property
    def images(self) -> list[Image.Image]:
        """The image of each cell."""
        return [output.images[0] for output in self.outputs]

    @property
    def frames(self) -> list[list[Image.Image]]:
        """The video of each cell."""
        return [output.frames[0] for output in self.outputs]

    @property
    def settings(self) -> list[dict[str, Any]]:
        """The settings of each cell."""
        return [output.settings[0] for output in self.outputs]

    def grid(self) -> ImageOutput | VideoOutput:
        """One image or video, with a column for each value of the last axis. Videos play frame for frame."""
        *outer, columns = ([_label(name, *item) for item in enumerate(values)] for name, values in self.axes.items())
        draw = partial(labelled_grid, columns=columns, rows=["\n".join(labels) for labels in product(*outer)])
        are_images = isinstance(self.outputs[0], ImageOutput)
        videos = [[image] for image in self.images] if are_images else self.frames
        length = max(map(len, videos))
        cell_pixels = max(video[0].width for video in videos) * max(video[0].height for video in videos)
        require_within("call_pixels", len(videos) * length * cell_pixels, "The grid")
        frames = [draw([video[min(at, len(video) - 1)] for video in videos]) for at in range(length)]
        if are_images:
            return ImageOutput(frames)
        return VideoOutput([frames], fps=self.outputs[0].fps, output_type="pil")

    def save(self, path: Destination, *, format: str | None = None) -> list[Path]:
        """Write the grid. Each of `outputs` saves its own sample, with the settings inside."""
        return self.grid().save(path, format=format)

    def __repr__(self) -> str:
        return f"SweepOutput({' × '.join(f'{len(values)} {name}' for name, values in self.axes.items())})"

    def _repr_html_(self) -> str | None:
        return self.grid()._repr_html_()


def run_sweep(pipeline: Any, arguments: Mapping[str, Any]) -> SweepOutput:
    axes, fixed = _split(arguments)
    if "seed" not in axes and fixed.get("seed") is None and "latents" not in arguments:
        fixed["seed"] = random_seed(pipeline.transformer.ranks)  # Settings can be compared only on the same noise.
    calls = [fixed | dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    plans = [pipeline.plan(**call) for call in calls]  # A fault in any shows before the first runs.
    require_within("call_pixels", sum(plan.output_pixels for plan in plans), "The sweep")

    quiet = copy.copy(pipeline)
    quiet.set_progress_bar_config(disable=True)
    outputs = []
    with pipeline.progress_bar(total=len(calls)) as progress, closing(_outputs(quiet, plans)) as coming:
        for output in coming:
            outputs.append(output)
            progress.update()
    return SweepOutput(axes, outputs)


def _outputs(pipeline: Any, plans: list[Plan[Any]]) -> Generator[Any, None, None]:
    """An error or Ctrl-C stops all of the calls."""
    if pipeline.transformer.ranks is not None:
        yield from (pipeline._generate(pipeline._mode().generate, plan) for plan in plans)
        return
    futures = []
    try:
        for plan in plans:
            futures.append(pipeline.submit(plan))
        yield from (future.result() for future in futures)
    finally:
        for future in reversed(futures):  # Those that wait go first, or they would take the places that come free.
            future.cancel()
        wait(futures)


def _split(arguments: Mapping[str, Any]) -> tuple[dict[str, list[Any]], dict[str, Any]]:
    """The axes, and the arguments that all calls share."""
    for name in _NOT_IN_A_SWEEP:
        if name in arguments:
            raise ArgumentError("`{}` does not go with a sweep, which makes one sample for each combination.", name)
    sized = {name: value for name, value in arguments.items() if _is_axis(name, value)}
    if not sized:
        raise ValueError("A sweep needs a list of values for some setting, such as guidance_scale=[2, 4, 6].")
    counts = {name: len(values[: 2**62]) for name, values in sized.items()}  # `len` overflows on a longer range.
    for name, count in counts.items():
        if not count:
            raise ArgumentError("`{}` has no values to sweep over.", name)
    require_within("samples", math.prod(counts.values()), "The sweep")
    axes = {name: values.tolist() if hasattr(values, "tolist") else list(values) for name, values in sized.items()}
    return axes, {name: value for name, value in arguments.items() if name not in axes}


def _is_axis(name: str, value: Any) -> bool:
    """A setting that is a list itself is swept by a list of lists."""
    if name in _ROWS_OF_NUMBERS:
        return _is_sequence(value) and any(item is None or _is_sequence(item) for item in value)
    if name == "actions":
        return _is_sequence(value) and all(map(_is_action_sequence, value))
    is_vector = getattr(value, "ndim", 0) == 1 and name != "audio"
    if not (is_vector or isinstance(value, list | tuple | range)) or name == "callback_on_step_end_tensor_inputs":
        return False
    if name == "controls":
        return not any(isinstance(item, str) for item in value)
    if name == "video":
        return not any(map(is_image, value[:1]))
    return name != "audio" or isinstance(value, list)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _is_action_sequence(value: Any) -> bool:
    """A file, an output or rows, as opposed to a single row."""
    return is_path(value) or isinstance(value, Mapping) or (_is_sequence(value) and any(map(_is_sequence, value)))


def _label(name: str, index: int, value: Any) -> str:
    if name == "prompt" and isinstance(value, str):
        return value
    if paths := input_paths({name: value}):  # A grid gets passed on, so it names no folder.
        return f"{name} {', '.join(Path(path).name for path in paths.values())}"
    if name == "guider" and (guider := read_guider(value)):
        kind = guider.class_name or getattr(value, "__name__", type(value).__name__)
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", kind)  # so that the label wraps between them
        return f"#{index + 1} {words}"
    if isinstance(value, Path):
        return f"{name} {value.name}"
    if isinstance(value, float):
        return f"{name} {value:.4g}"
    is_plain = isinstance(value, str | int | tuple | None) or type(value) is dict or name in _ROWS_OF_NUMBERS
    is_media = name in ("actions", "audio", "controls", "video")
    return f"{name} {value}" if is_plain and not is_media else f"{name} #{index + 1}"
