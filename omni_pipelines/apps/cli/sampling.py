"""The flags that `omni generate` and `omni batch` share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from omni_pipelines.apps.cli.placement import LoadingFlags
from omni_pipelines.apps.cli.setting_flags import SettingFlags, given_settings
from omni_pipelines.media.text_files import read_prompt_file


@dataclass(kw_only=True)
class SamplingFlags(SettingFlags, LoadingFlags):
    negative_prompt: str | None = None
    """What guidance steers away from, in place of the recipe's or the checkpoint's own negative prompt."""
    negative_prompt_file: Path | None = None
    """Read the negative prompt from this file."""
    count: int = 1
    """The number of samples for each prompt."""
    upsample: bool = False
    """Expand the prompt into a detailed JSON caption first, with the checkpoint's own language model."""
    upsampler: Annotated[str | None, tyro.conf.arg(metavar="MODEL")] = None
    """Expand the prompt with this language model instead."""
    cache: str | None = None
    """Trade a little quality for speed with a step cache: seacache, a file from `omni tune-cache`, or none."""
    metadata: bool = True
    """Store the prompt and the settings inside each file."""

    judge: str | None = None
    """Score each sample with a vision LLM or SigLIP (a Hub id or a folder), reasoner (the checkpoint's own language
    model), motion, mini-judge, or your own module:function."""
    ask: Annotated[tyro.conf.UseAppendAction[tuple[str, ...]], tyro.conf.arg(metavar="QUESTION")] = ()
    """What an LLM judge is asked: adherence, physics, or your own yes-or-no or 1-to-5 question. It may contain
    {prompt}, and in a batch a job's labels."""

    def arguments(self) -> dict[str, Any]:
        """The flags that were given, under the pipelines' names."""
        arguments = given_settings(self)
        if self.upsampler or self.upsample:
            arguments["upsample"] = self.upsampler or True
        negative = text_or_file(
            "--negative-prompt", self.negative_prompt, "--negative-prompt-file", self.negative_prompt_file
        )
        if negative is not None:
            arguments["negative_prompt"] = negative
        return arguments


def checked_cache(cache: str | None) -> str | None:
    """The value of --cache as the pipelines take it. A mistyped one is refused before the model loads."""
    if cache not in (None, "none", "seacache") and not Path(str(cache)).expanduser().is_file():
        raise FileNotFoundError(f"--cache should be seacache or a file, or none (got {cache!r}).")
    return None if cache == "none" else cache


def text_or_file(text_name: str, text: str | None, file_name: str, path: Path | None) -> Any:
    if path is None:
        return text
    if text is not None:
        raise ValueError(f"Give {text_name} or {file_name}, not both.")
    return read_prompt_file(path)
