"""Finds the files that jobs name, and downloads those that are URLs if that is allowed."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

from omni_pipelines.apps.batch import names
from omni_pipelines.dialects import cells
from omni_pipelines.dialects.columns import PROMPT_FILES
from omni_pipelines.media.download import download, is_web_address
from omni_pipelines.media.files import digest_of, replacing
from omni_pipelines.media.public_names import HUB_ID
from omni_pipelines.media.text_files import read_prompt_file
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.modes import SETTINGS

INPUTS = tuple(name for name, setting in SETTINGS.items() if setting.form is Path)


@dataclass(frozen=True)
class InputFiles:
    folder: Path  # where relative paths start
    allow_urls: bool

    def find(self, name: str, written: Any) -> str:
        """The absolute path of the file in the column `name`."""
        written = cells.path(written)
        if is_web_address(written):
            if not self.allow_urls:
                raise ArgumentError("`{}` is a URL. Download it first, or let that be done with `allow_urls`.", name)
            return str(_downloaded(written))
        for spelling in (written, written.replace("\\", "/")):
            # Unlike their pathlib counterparts, these two functions never raise.
            path = self.folder / os.path.expanduser(spelling)  # noqa: PTH111
            if os.path.isfile(path):  # noqa: PTH113
                return str(path.resolve())
        if "://" in written:
            raise ArgumentError("`{}` is a URL that cannot be downloaded: only http and https can.", name)
        raise ArgumentError("`{}`: there is no file {!r}.", name, str(self.folder / written))

    def find_adapter(self, written: str) -> str:
        """The absolute path of an adapter's file or folder, or else its Hub id."""
        for spelling in (written, written.replace("\\", "/")):
            path = self.folder / os.path.expanduser(spelling)  # noqa: PTH111
            if os.path.isdir(path) and len(list(path.glob("*.safetensors"))) != 1:  # noqa: PTH112
                raise ArgumentError("`lora`: the folder {!r} should hold one .safetensors file.", str(path))
            if os.path.exists(path):  # noqa: PTH110
                return os.path.abspath(path)  # noqa: PTH100  A link into the Hub's cache keeps its name and neighbours.
        owner, _, _ = written.partition("/")
        if HUB_ID.fullmatch(written) and not written.endswith(".safetensors") and not self.has(owner):
            return written
        raise ArgumentError("`lora`: there is no file or folder {!r}.", str(self.folder / written))

    def has(self, written: str) -> bool:
        return (self.folder / written).exists()

    def resolved(self, values: dict[str, Any]) -> dict[str, Any]:
        """Makes the paths absolute, and reads the prompts that are in files."""
        values = dict(values)
        for source, name in PROMPT_FILES.items():
            if source in values and name in values:
                raise ArgumentError("Give `{}` or `{}`, not both.", name, source)
            if source in values:
                prompt_path = self.find(source, values.pop(source))
                values[name] = cells.prompt(read_prompt_file(Path(prompt_path)))
        if adapters := values.get("lora"):
            values["lora"] = {self.find_adapter(source): weight for source, weight in adapters.items()}
            if len(values["lora"]) < len(adapters):
                raise ArgumentError("`lora` names an adapter twice.")
        return map_inputs(values, self.find)


def map_inputs(arguments: dict[str, Any], change: Callable[[str, str], str]) -> dict[str, Any]:
    """The arguments with `change(name, path)` in place of each input file's path."""
    changed: dict[str, Any] = {name: change(name, arguments[name]) for name in INPUTS if name in arguments}
    if "controls" in arguments:
        changed["controls"] = {kind: path and change("controls", path) for kind, path in arguments["controls"].items()}
    return arguments | changed


def map_adapters(arguments: dict[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """The arguments with `lora` as sorted pairs of `change(source)` and the weight, for a digest."""
    if "lora" not in arguments:
        return arguments
    return arguments | {"lora": sorted((change(source), weight) for source, weight in arguments["lora"].items())}


def _downloaded(url: str) -> Path:
    """Each URL is fetched once, into the folder that Hugging Face's cache has for other libraries' files."""
    from huggingface_hub import cached_assets_path

    file_name = names.safe_stem(unquote(PurePosixPath(urlsplit(url).path).name))
    path = cached_assets_path("omni-pipelines", "downloads") / digest_of(url)[:32] / file_name
    if not path.is_file():
        with replacing(path) as partial:
            download(url, partial)
    return path.resolve()
