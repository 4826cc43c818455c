"""Finds the files that a saved record names, in the only places that a stranger's record may reach."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from omni_pipelines.media.public_names import bare_name

_MOST_FOLDERS = 10_000


def candidates(written: str, source: Path) -> Iterator[Path]:
    """Files and folders of that name beside `source` or under the working folder, the likeliest first."""
    beside, working = source.absolute().parent, Path.cwd()
    name = bare_name(written)
    as_written = os.path.expanduser(written)  # noqa: PTH111  Version 1 of the record holds whole paths.
    likeliest = [working / as_written, beside / name, *(home for home in (beside, working) if home.name == name)]
    further = (folder / name for folder in islice(_folders_under(working), _MOST_FOLDERS))
    seen = set()
    for path in chain(likeliest, further):
        if path not in seen and _is_within_reach(path, source):
            seen.add(path)
            yield path


def _is_within_reach(path: Path, source: Path) -> bool:
    """Whether it exists beside `source` or under the working folder, once links and `..` are followed."""
    if not os.path.exists(path):  # noqa: PTH110  Unlike pathlib's, this takes any name without raising.
        return False
    real, beside = path.resolve(), source.absolute().parent.resolve()
    return beside in (real, real.parent) or real.is_relative_to(Path.cwd())


def _folders_under(root: Path) -> Iterator[Path]:
    """The shallowest first, without hidden or linked ones."""
    waiting = deque([root])
    while waiting:
        folder = waiting.popleft()
        yield folder
        with suppress(OSError), os.scandir(folder) as entries:
            names = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
            waiting.extend(folder / name for name in sorted(names) if not name.startswith("."))
