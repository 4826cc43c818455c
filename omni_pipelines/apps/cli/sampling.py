"""The flags that `omni generate` and `omni batch` share."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from omni_pipelines.apps.cli.placement import LoadingFlags
from omni_pipelines.apps.cli.setting_flags import SETTING_OF, SettingFlags, given_settings, naming_flags
from omni_pipelines.media.text_files import read_prompt_file

# The flag that stands for each of the pipelines' arguments.
_FLAG_OF = {name: flag for flag, name in SETTING_OF.items()}
_FLAG_OF |= dict.fromkeys(("num_images_per_prompt", "num_videos_per_prompt"), "count")


@dataclass(kw_only=True)
class CallFlags:
    negative_prompt: str | None = None
    """What guidance steers away from, in place of the recipe's or the checkpoint's own."""
    negative_prompt_file: Path | None = None
    """Read the negative prompt from this file."""
    count: int = 1
    """Samples for each prompt."""
    upsample: bool = False
    """Have the model's reasoner expand the prompt into a caption first."""
    upsampler: str | None = None
    """A language model to do that instead."""
    cache: str | None = None
    """Skip steps: seacache, a file from `omni tune-cache`, or none."""
    metadata: bool = True
    """Keep the prompt and settings inside the file."""


@dataclass(kw_only=True)
class SamplingFlags(CallFlags, SettingFlags, LoadingFlags):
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

    def step_cache(self) -> str | None:
        if self.cache not in (None, "none", "seacache") and not Path(str(self.cache)).expanduser().is_file():
            raise FileNotFoundError(f"--cache should be seacache or a file, or none (got {self.cache!r}).")
        return None if self.cache == "none" else self.cache

    def naming_flags(self) -> AbstractContextManager[None]:
        return naming_flags({field.name: field.name for field in fields(self) if field.name != "prompt"} | _FLAG_OF)


def text_or_file(text_name: str, text: str | None, file_name: str, path: Path | None) -> Any:
    if path is None:
        return text
    if text is not None:
        raise ValueError(f"Give {text_name} or {file_name}, not both.")
    return read_prompt_file(path)
