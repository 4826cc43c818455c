"""What a data set's folders say: which files it has, which folders are held out, and how often each is repeated."""

import os
import re
from collections import deque
from collections.abc import Callable
from pathlib import Path

# The names of splits are those of Hugging Face's `datasets`, and a few more.
_TRAINING = {"train", "training"}
_HELD_OUT = {
    *("test", "tests", "testing", "eval", "evaluation"),
    *("validation", "valid", "val", "dev", "heldout", "holdout"),
}
_CONTENTS = {"set", "split", "data", "dataset", "images", "imgs", "photos", "videos", "clips"}
# kohya's `10_cat`. A leading zero or four digits, as in `01_intro` and `2024_trip`, only number or date a folder.
_REPEATS = re.compile(r"(0|[1-9][0-9]{0,2})_.*[^\W\d_].*")


def files_in(root: Path, is_skipped: Callable[[Path], bool]) -> list[Path]:
    """Every file that is not hidden, sorted. Links are followed, and a folder that is reached twice counts once."""
    files, seen = [], set()
    waiting = deque([root])
    while waiting:
        folder = waiting.popleft()
        if folder.resolve() in seen or (folder != root and is_skipped(folder)):
            continue
        seen.add(folder.resolve())
        for path in sorted(folder.iterdir()):
            if path.name.startswith((".", "__MACOSX")):
                continue
            if path.is_file():
                files.append(path)
            elif not path.exists():
                raise FileNotFoundError(f"{path} is a link to something that is not there.")
            elif path.is_dir() and not path.is_symlink():
                waiting.appendleft(path)  # Links come last, so that a folder is known by its own name.
            elif path.is_dir() and not _leads_upwards(path, root):
                waiting.append(path)
    return sorted(files)


def _leads_upwards(link: Path, root: Path) -> bool:
    return any(folder.resolve().is_relative_to(link.resolve()) for folder in (link.parent, root))


def names_a_held_out_split(name: str) -> bool:
    """`val`, `Test2017`, `test_images` and `testset` do. `test tubes` and kohya's `10_test` do not."""
    joined = "".join(word for word in _words(name) if word not in _CONTENTS)
    return joined.removesuffix("set") in _HELD_OUT and not _REPEATS.fullmatch(name)


def names_the_training_split(name: str) -> bool:
    return any(word.removesuffix("set") in _TRAINING for word in _words(name))


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


class Folders:
    """Only the folders below `root` count, so a held-out one can be given as the data. A file's name never counts."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._has_training_split: dict[Path, bool] = {}

    def held_out_folder(self, file: Path) -> Path | None:
        """The held-out folder that the file lies in, from the root."""
        return next((folder for folder in reversed(self._above(file)) if self._is_held_out(folder)), None)

    def repeats(self, file: Path) -> int:
        """The nearest folder that states a number decides."""
        for folder in self._above(file):
            if not (match := _REPEATS.fullmatch(folder.name)):
                continue
            if match[1] == "0":
                raise ValueError(
                    f"In kohya's layout, {self.root / folder} means no repeats at all. If the numbers only order the "
                    "folders, rename them, as in 00_cat and 01_dog. Otherwise move this one away."
                )
            return int(match[1])
        return 1

    def _above(self, file: Path) -> list[Path]:
        """The folders between the file and the root, the nearest first."""
        path, root = Path(os.path.abspath(file)), os.path.abspath(self.root)  # noqa: PTH100  Links keep their names.
        return list(path.relative_to(root).parents)[:-1] if path.is_relative_to(root) else []

    def _is_held_out(self, folder: Path) -> bool:
        """Beside `cats_train`, a name such as `cats_test` or `val_unseen` is a split's too."""
        if names_a_held_out_split(folder.name):
            return True
        if _HELD_OUT.isdisjoint(_words(folder.name)) or names_the_training_split(folder.name):
            return False
        if folder.parent not in self._has_training_split:
            siblings = (path for path in (self.root / folder.parent).glob("*") if path.is_dir())
            self._has_training_split[folder.parent] = any(names_the_training_split(path.name) for path in siblings)
        return self._has_training_split[folder.parent]
