"""The flags that `omni generate` and `omni batch` share."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

import tyro

from omni_pipelines.cli.placement import Loading
from omni_pipelines.media.text_files import read_prompt_file
from omni_pipelines.modes import SHORT_NAMES

# A flag has the name of the pipeline's argument, but for these.
ARGUMENT_OF = SHORT_NAMES | {
    "keep": "condition_video_keep",
    "keep_frames": "condition_frame_indexes_vision",
    "control": "controls",
    "control_weight": "control_weights",
    "chunk_frames": "num_video_frames_per_chunk",
    "overlap": "num_conditional_frames",
    "start_frames": "num_first_chunk_conditional_frames",
    "action_mode": "mode",
}
_PASSED = ("width", "height", "steps", "guidance", "guidance_interval", "flow_shift", "seed", "recipe", "frames", "fps")


@dataclass(kw_only=True)
class Sampling(Loading):
    negative_prompt: str | None = None
    negative_prompt_file: Path | None = None
    width: int | None = None
    height: int | None = None
    steps: int | None = None
    guidance: float | None = None
    guidance_interval: tuple[float, float] | None = None
    """Guide only between these timesteps, which run from 1000 down to 0."""
    flow_shift: float | Literal["scheduler"] | None = None
    seed: int | None = None
    """With --count, the seeds count up from it."""
    count: int = 1
    """Samples for each prompt."""
    recipe: Literal["nvidia", "diffusers"] | None = None
    """nvidia if left out."""
    frames: int | None = None
    fps: float | None = None
    sound: tyro.conf.FlagCreatePairsOff[bool] = False
    upsample: bool = False
    """Have the model's reasoner expand the prompt into a caption first."""
    upsampler: str | None = None
    """A language model to do that instead."""
    cache: str | None = None
    """Skip steps: seacache, a file from `omni tune-cache`, or none."""
    metadata: bool = True
    """Keep the prompt and settings inside the file."""

    def arguments(self, *more_flags: str) -> dict[str, Any]:
        """The flags that were given, under the pipelines' names."""
        values = {ARGUMENT_OF.get(flag, flag): getattr(self, flag) for flag in (*_PASSED, *more_flags)}
        values |= {"enable_sound": self.sound or None, "upsample": self.upsampler or self.upsample or None}
        values["negative_prompt"] = text_or_file(
            "--negative-prompt", self.negative_prompt, "--negative-prompt-file", self.negative_prompt_file
        )
        return {name: value for name, value in values.items() if value is not None}

    def step_cache(self) -> str | None:
        if self.cache not in (None, "none", "seacache") and not Path(str(self.cache)).expanduser().is_file():
            raise FileNotFoundError(f"--cache should be seacache or a file, or none (got {self.cache!r}).")
        return None if self.cache == "none" else self.cache

    @contextmanager
    def naming_flags(self) -> Iterator[None]:
        """Errors name the pipeline's arguments, but the user typed flags."""
        flags = {ARGUMENT_OF.get(field.name, field.name): field.name for field in fields(self)}
        flags |= {"num_images_per_prompt": "count", "num_videos_per_prompt": "count"}

        def as_flag(name: re.Match[str]) -> str:
            return f"--{flags[name[1]].replace('_', '-')}" if name[1] in flags and name[1] != "prompt" else name[0]

        try:
            yield
        except (ValueError, FileExistsError) as error:
            raise ValueError(re.sub(r"`(\w+)`", as_flag, str(error))) from error


def text_or_file(text_name: str, text: str | None, file_name: str, path: Path | None) -> Any:
    if path is None:
        return text
    if text is not None:
        raise ValueError(f"Give {text_name} or {file_name}, not both.")
    return read_prompt_file(path)
