"""Names files in whatever is passed on to other people, without the folders that they came from."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from omni_pipelines.spec.files import PathLike, is_path
from omni_pipelines.spec.modes import input_paths

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_URL = re.compile(r"\b(?P<scheme>\w{1,16}://)(?:[^/\s]*@)?(?P<host>[^/?#\s]*)[^\s'\"]*")
# From a root up to the last separator. Inside quotes, a folder's name may hold spaces.
_ROOT = r"(?:~?/|[A-Za-z]:[\\/]|\\\\)"
_QUOTED_FOLDERS = re.compile(rf"(?<=['\"]){_ROOT}[^'\"\n]*[\\/]")
_FOLDERS = re.compile(rf"(?<![\w./\\]){_ROOT}[^\s'\"]+[\\/]")


def bare_name(path: PathLike) -> str:
    """The last part of a path, with either system's separators."""
    return PureWindowsPath(os.fspath(path)).name


def source_name(source: PathLike) -> str:
    """For a model or an adapter: a Hub id or a built-in name as it is, and a file or folder by its last part."""
    text = os.fspath(source)
    path = os.path.expanduser(text)  # noqa: PTH111  Unlike pathlib's, these functions never raise.
    is_local = os.path.exists(path) or text.endswith(".safetensors")  # noqa: PTH110
    if not text or (HUB_ID.fullmatch(text) and not is_local):
        return text
    return bare_name(os.path.abspath(path))  # noqa: PTH100  This gives "." a name, and does not follow links.


def public_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A sample's arguments, with each input file, adapter and upsampler by its name alone."""
    public = dict(settings)
    controls = public.pop("controls", None)
    public |= {name: bare_name(path) for name, path in input_paths(public).items()}
    if isinstance(controls, Mapping):
        public["controls"] = {kind: bare_name(path) if is_path(path) else path for kind, path in controls.items()}
    if is_path(public.get("upsample")):
        public["upsample"] = source_name(public["upsample"])
    if isinstance(public.get("lora"), Mapping):  # A call names loaded adapters, and a batch's job their files.
        public["lora"] = {bare_name(key) if Path(key).is_absolute() else key: x for key, x in public["lora"].items()}
    return dict(settings) | public


def public_adapter(adapter: Mapping[str, Any]) -> dict[str, Any]:
    """One of a transformer's `adapters_in_effect`. Paths that start inside its source name no folder of the user's."""
    public = dict(adapter)
    if "source" in public:
        public["source"] = source_name(public["source"])
    for key in public.keys() & {"weight_name", "subfolder"}:
        path = os.fspath(public[key])
        public[key] = bare_name(path) if Path(path).is_absolute() else path
    return public


def without_folders(message: str, paths: Iterable[PathLike] = ()) -> str:
    """An error's text with each path cut to its last part, and each URL to its host.

    A message does not show where an unquoted path with spaces ends, so give those that are known as `paths`.
    """
    folders = {str(Path(path).parent) for path in paths if Path(path).is_absolute()} - {os.sep}
    for folder in sorted(folders, key=len, reverse=True):
        message = message.replace(folder + os.sep, "")
    message = _URL.sub(r"\g<scheme>\g<host>", message)
    return _FOLDERS.sub("", _QUOTED_FOLDERS.sub("", message))
