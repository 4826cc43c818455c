"""Finds a data set's images and videos with their captions, and counts what it leaves out."""

import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from omni_pipelines.apps.training import indexes
from omni_pipelines.apps.training.indexes import Example
from omni_pipelines.apps.training.layout import Folders, files_in, names_a_held_out_split, names_the_training_split
from omni_pipelines.apps.training.run_folder import holds_a_run
from omni_pipelines.apps.training.settings import TrainingSettings
from omni_pipelines.dialects.tables import TABLE_SUFFIXES, Row
from omni_pipelines.media.captions import CAPTION_SUFFIXES, MEDIA_SUFFIXES, CaptionFiles, is_set_aside
from omni_pipelines.media.read import read_video
from omni_pipelines.media.text_files import read_prompt_file
from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.limits import require_within

# A file with a media suffix has to be readable. One with another suffix is an example if it turns out to be.
_OPENS_LIKE_MEDIA = (".bin", ".ico", ".m3u", ".m3u8")  # in FFmpeg or Pillow
_NEVER_MEDIA = {*CAPTION_SUFFIXES, *TABLE_SUFFIXES, *_OPENS_LIKE_MEDIA}


@dataclass
class Found:
    examples: list[Example] = field(default_factory=list)  # each as often as it is repeated
    faults: list[Message] = field(default_factory=list)
    repeats: Counter[int] = field(default_factory=Counter)  # how many examples are repeated how often
    left_out: Counter[str] = field(default_factory=Counter)  # by the reason

    def summary(self) -> str:
        count = self.repeats.total()
        text = f"Found {count:,} {'example' if count == 1 else 'examples'}"
        if len(self.examples) > count:
            terms = " + ".join(f"{number:,} x {times}" for times, number in sorted(self.repeats.items()))
            text += f" ({len(self.examples):,} with their folders' repeats: {terms})"
        reasons = ", ".join(f"{number:,} {reason}" for reason, number in self.left_out.most_common(10))
        return f"{text}, and left out {self.left_out.total():,}{': ' if reasons else ''}{reasons}."


def find_examples(data: Path, settings: TrainingSettings, output: Path) -> Found:
    """In an order that depends only on the files' names: the indexes' rows, and then the other files."""
    if settings.instance_prompt is not None and settings.caption_column:
        raise ArgumentError("Give either `instance_prompt` or `caption_column`: the first replaces every caption.")
    if not data.exists():
        raise FileNotFoundError(f"There is no folder or file {data}.")
    finder = _Finder(data.parent if data.is_file() else data, settings)
    if data.is_file():
        finder.add_indexes([data])
        return finder.found
    if data.resolve().is_relative_to(output.resolve()):
        raise ValueError(f"The output folder {output} holds the data. Choose another.")

    def is_skipped(folder: Path) -> bool:
        return folder.resolve() == output.resolve() or holds_a_run(folder) or is_set_aside(folder)

    files = files_in(data, is_skipped)
    index_files = [path for path in files if path.name.lower() in indexes.INDEX_NAMES]
    if settings.caption_column and not index_files:
        raise ArgumentError("`caption_column` needs a metadata.jsonl, .csv or .parquet, and {} has none.", data)
    finder.add_indexes(index_files)
    finder.add_unlisted(files)
    return finder.found


class _Finder:
    def __init__(self, root: Path, settings: TrainingSettings) -> None:
        self.settings = settings
        self.folders = Folders(root)
        self.found = Found()
        self._index_of_folder: dict[Path, Path] = {}
        self._listed: set[str] = set()
        self._first_listed: dict[tuple[str, range | None], tuple[Path, set[str]]] = {}  # its index, and the captions

    def add_indexes(self, files: list[Path]) -> None:
        for index in files:
            self._index_of_folder[index.parent] = index
            if names_the_training_split(index.parent.name):  # cosmos-framework's videos may lie beside train/.
                self._index_of_folder.setdefault(index.parent.parent, index)
            for row in indexes.index_rows(index, self.settings):
                try:
                    self._add_row(row, index)
                except ValueError as error:
                    self.found.faults.append(Message("{}: {}", row.place, error))
                require_within("examples", len(self.found.examples) + len(self.found.faults), index)

    def add_unlisted(self, files: list[Path]) -> None:
        """The files that no index names. Their captions lie beside them."""
        captions = CaptionFiles(files)
        media_stems = {path.with_suffix("") for path in files if path.suffix.lower() in MEDIA_SUFFIXES}
        for path in files:
            if path.suffix.lower() in _NEVER_MEDIA or _identity_of(path) in self._listed:
                continue
            caption_file = captions.beside(path)
            if path.suffix.lower() not in MEDIA_SUFFIXES:
                is_companion = path.with_suffix("") in media_stems  # such as a photo's RAW file, or kohya's latents
                has_caption = caption_file is not None or self.settings.instance_prompt is not None
                if is_companion or not has_caption or not self._is_readable(path, counts=caption_file is not None):
                    continue
            try:
                self._add_file(path, caption_file)
            except (ValueError, OSError) as error:
                self.found.faults.append(Message("{}", error))
            require_within("examples", len(self.found.examples), self.folders.root)

    def _add_row(self, row: Row, index: Path) -> None:
        columns = indexes.columns_in(row.read())
        path = indexes.path_in(columns, index.parent)
        self._listed.add(_identity_of(path))
        if self._is_held_out(index) or self._is_held_out(path):
            return
        if names_a_held_out_split(str(columns.get("split"))):
            self.found.left_out[f"whose `split` is {columns['split']}"] += 1
            return
        for example in indexes.examples_in(columns, index.parent, self.settings):
            if not self._is_duplicate(example, index):
                self._add(example)

    def _is_duplicate(self, example: Example, index: Path) -> bool:
        """One index may list a file many times, as with several captions. A second index adds nothing to that."""
        first, captions = self._first_listed.setdefault((_identity_of(example.path), example.window), (index, set()))
        if first == index:
            captions.add(example.caption)
            return False
        if example.caption not in captions:
            raise ValueError(f"{first} has another caption for {example.path.name}. Give the index to use as the data.")
        self.found.left_out["listed by a second index"] += 1
        return True

    def _add_file(self, path: Path, caption_file: Path | None) -> None:
        if self._is_held_out(path):
            return
        index = next(filter(None, map(self._index_of_folder.get, path.parents)), None)
        if self.settings.instance_prompt is not None:
            if index is not None and caption_file is None:
                raise ValueError(f"{path} is not in {index}. List it there, or give that file as the data.")
            self._add(Example(path, self.settings.instance_prompt))
        elif caption_file is not None:
            self._add(Example(path, self._read_caption(caption_file)))
        elif index is not None:
            self.found.left_out["with no caption and not in the index"] += 1
        else:
            raise ArgumentError("{} has no caption. Put {}.txt beside it, or give `instance_prompt`.", path, path.stem)

    def _add(self, example: Example) -> None:
        times = self.folders.repeats(example.path)
        self.found.examples += [example] * times
        self.found.repeats[times] += 1

    def _is_held_out(self, path: Path) -> bool:
        """It counts the file as left out if so."""
        folder = self.folders.held_out_folder(path)
        if folder is not None:
            self.found.left_out[f"in the held-out folder {folder}"] += 1
        return folder is not None

    def _is_readable(self, path: Path, *, counts: bool) -> bool:
        try:
            read_video(path)  # An image is a video of one frame.
        except (ValueError, OSError):
            if counts:
                self.found.left_out[f"{path.suffix or 'unsuffixed'} with a caption but no image or video"] += 1
            return False
        return True

    def _read_caption(self, file: Path) -> str:
        content = read_prompt_file(file)
        try:
            return indexes.caption_of(content, self.settings)
        except ValueError as error:
            raise ArgumentError("{}: {}", file, error) from None


def _identity_of(path: Path) -> str:
    """The same for each way to reach a file's folder. Links to one file stay apart, as in the Hub's cache."""
    return os.path.join(os.path.realpath(path.parent), path.name)  # noqa: PTH118  Unlike `resolve`, it takes a loop.
