"""Names files in whatever is passed on to other people, without the folders that they came from."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from omni_pipelines.spec.files import PathLike

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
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
    if not text or (_HUB_ID.fullmatch(text) and not is_local):
        return text
    return bare_name(os.path.abspath(path))  # noqa: PTH100  This gives "." a name, and does not follow links.


def without_folders(message: str, paths: Iterable[PathLike] = ()) -> str:
    """An error's text with each path cut to its last part, and each URL to its host.

    A message does not show where an unquoted path with spaces ends, so give those that are known as `paths`.
    """
    folders = {str(Path(path).parent) for path in paths if Path(path).is_absolute()} - {os.sep}
    for folder in sorted(folders, key=len, reverse=True):
        message = message.replace(folder + os.sep, "")
    message = _URL.sub(r"\g<scheme>\g<host>", message)
    return _FOLDERS.sub("", _QUOTED_FOLDERS.sub("", message))
