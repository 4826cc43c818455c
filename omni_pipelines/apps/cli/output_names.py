"""Gives a command's finished files names that nothing else has, even if another command ends at the same moment."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path

from omni_pipelines.media.files import numbered
from omni_pipelines.spec.files import ACTIONS_SUFFIX


def move_to_unused_names(files: Sequence[Path], wanted: Path) -> list[Path]:
    """Moves the samples, and the actions beside them, to `wanted`, or else to `stem_2`, `stem_3` and so on."""
    for attempt in count(1):
        targets = numbered(wanted if attempt == 1 else wanted.with_stem(f"{wanted.stem}_{attempt}"), len(files))
        moves = dict(zip(files, targets, strict=True))
        actions = {file.with_suffix(ACTIONS_SUFFIX): new.with_suffix(ACTIONS_SUFFIX) for file, new in moves.items()}
        moves |= {file: target for file, target in actions.items() if file.exists()}
        if not any(target.exists() for target in actions.values()) and _claim(list(moves.values())):
            break
    for file, target in moves.items():
        file.replace(target)
    return targets


def _claim(paths: list[Path]) -> bool:
    """Creates all of the files, empty, or none if one exists."""
    for index, path in enumerate(paths):
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            for claimed in paths[:index]:
                claimed.unlink()
            return False
    return True
