"""Upgrades a run of version 1, so that it goes on without training or encoding anything again.

Version 1 hashed only a file's two ends, and found examples by other rules. Its digests are checked once and replaced.
Its rules stay with the run for good, as `example_rules`, since other examples would make it another run.
"""

import codecs
import csv
import io
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import dropwhile
from pathlib import Path
from typing import Any

from omni_pipelines.apps.training.adapter import ADAPTER_FILE
from omni_pipelines.apps.training.data_set import Sample, checked_samples
from omni_pipelines.apps.training.examples import Found
from omni_pipelines.apps.training.indexes import Example, caption_of, columns_in, examples_in
from omni_pipelines.apps.training.run_folder import LATENTS, RECORD, VERSION, RunFolder, read_record
from omni_pipelines.apps.training.settings import TrainingSettings
from omni_pipelines.media.files import json_digest
from omni_pipelines.media.migrate import two_ends_digest
from omni_pipelines.media.text_files import read_text
from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.limits import parse_json

_INDEXES = ("metadata.jsonl", "metadata.csv", "video_dataset_file.jsonl")
_MEDIA = ".png .jpg .jpeg .jfif .webp .avif .heic .heif .bmp .tif .tiff .gif .mp4 .m4v .mov .mkv .webm .avi"
_OTHER_SPLITS = ("test", "testing", "eval", "evaluation", "validation", "valid", "val", "dev")


def began_in_version_1(record: dict[str, Any] | None) -> bool:
    return record is not None and record.get("example_rules", 1) == 1


def read_data_set(data: Path, output: Path, checkpoint: Checkpoint, settings: TrainingSettings) -> list[Sample]:
    """The samples as version 1 found them. They had no faults then, so any fault means that the data has changed."""
    try:
        examples = list(_examples(data, settings, output))
    except (OSError, ValueError, csv.Error) as error:
        raise ArgumentError("{} holds a run that differs in `data`. Choose another folder. {}", output, error) from None
    cutting = settings.model_copy(update={"max_frames": settings.max_frames})  # It cut long videos without being asked.
    return checked_samples(Found(examples), data, checkpoint, cutting)[0]


def upgraded(record: dict[str, Any], folder: RunFolder, model: Path, samples: list[Sample]) -> dict[str, Any]:
    """A checkpoint's record in today's version. A digest that does not match stays, and so shows as a difference."""
    if record["omni_training"] == VERSION:
        return record
    progress = {"steps": record.get("steps"), "losses": record["losses"]}
    own = read_record(folder.path)
    if own is not None and own["omni_training"] == VERSION:  # An earlier upgrade has left the whole files' digests.
        return own | progress

    keys = _pixels_keys(samples)
    old = {
        "model_files": _model_digest(model),
        "data": json_digest([(key, sample.caption, sample.fps) for key, sample in zip(keys, samples, strict=True)]),
    }
    confirmed = [name for name, value in old.items() if record.get(name) == value]
    return record | {name: folder.identity[name] for name in (*confirmed, "dtype", "example_rules")}


def adopt_files(record: dict[str, Any], folder: RunFolder, samples: list[Sample]) -> None:
    """Takes over the files of a run that has passed its check. Doing it twice does no harm."""
    if record["omni_training"] == VERSION:
        return
    own = read_record(folder.path)
    if own is not None and own.keys() == record.keys():  # Version 1 noted no digests, so added keys are the only sign.
        folder.adopt(folder.path / RECORD)
    if _is_a_checkpoints_adapter(folder.path / ADAPTER_FILE, folder.checkpoints()):
        folder.adopt(folder.path / ADAPTER_FILE)
    _adopt_latents(record, folder, samples)


def _is_a_checkpoints_adapter(path: Path, checkpoints: list[Path]) -> bool:
    """The same weights may have been saved with their header in another order, so the rest is compared."""

    def tensor_bytes(file: Path) -> bytes:
        data = file.read_bytes() if file.is_file() else b""
        return data[8 + int.from_bytes(data[:8], "little") :]

    result = tensor_bytes(path)
    return bool(result) and any(tensor_bytes(folder / ADAPTER_FILE) == result for folder in reversed(checkpoints))


def _adopt_latents(record: dict[str, Any], folder: RunFolder, samples: list[Sample]) -> None:
    """Files that differ only in the middle shared a key, and so the latents of one. Those are encoded anew."""
    encoder = [record.get(name) for name in ("model", "revision", "model_files", "mixed_precision")]
    old_folder = folder.path / LATENTS / json_digest(encoder)
    if not old_folder.is_dir():
        return
    renamings = set(zip(_pixels_keys(samples), (sample.pixels_key for sample in samples), strict=True))
    uses = Counter(old for old, _ in renamings)
    folder.latents.mkdir(exist_ok=True)
    for old, new in renamings:
        if uses[old] == 1 and (old_folder / f"{old}.safetensors").exists():
            (old_folder / f"{old}.safetensors").replace(folder.latents / f"{new}.safetensors")


def _pixels_keys(samples: list[Sample]) -> list[str]:
    content_of = cache(two_ends_digest)
    return [
        json_digest([content_of(sample.path), sample.height, sample.width, str(sample.frames)]) for sample in samples
    ]


def _model_digest(model: Path) -> str | None:
    """None for a built-in name or a Hub id, whose weights version 1 did not hash."""
    weights = sorted([*model.glob("transformer/*.safetensors"), *model.glob("vae/*.safetensors")])
    return json_digest([two_ends_digest(path) for path in weights]) if weights else None


def _examples(data: Path, settings: TrainingSettings, output: Path) -> Iterator[Example]:
    if data.is_file():
        return _listed(data, settings)
    if any((data / "train" / name).is_file() for name in _INDEXES):
        data = data / "train"
    held_out = {data / name for name in _OTHER_SPLITS} if (data / "train").is_dir() else set()
    found = _in_folder(data, settings, output, held_out)
    return (example for example in found if held_out.isdisjoint(example.path.parents))


def _in_folder(data: Path, settings: TrainingSettings, output: Path, held_out: set[Path]) -> Iterator[Example]:
    runs = {output.resolve(), *(record.parent.resolve() for record in data.glob(f"*/**/{RECORD}"))}
    files = sorted(path for path in data.rglob("*") if _is_data(path, data, runs))
    indexes = [path for path in files if path.name in _INDEXES]
    listed = [example for index in indexes for example in _listed(index, settings)]
    yield from listed
    indexed_folders = {index.parent for index in indexes}
    listed_paths = {example.path.resolve() for example in listed}
    for path in files:
        is_unlisted = indexed_folders.isdisjoint(path.parents) and path.resolve() not in listed_paths
        if is_unlisted and path.suffix.lower() in _MEDIA.split() and held_out.isdisjoint(path.parents):
            yield Example(path, _caption_beside(path, settings))


def _is_data(path: Path, data: Path, runs: set[Path]) -> bool:
    is_hidden = any(part.startswith((".", "__MACOSX")) for part in path.relative_to(data).parts)
    return path.is_file() and not is_hidden and runs.isdisjoint(path.resolve().parents)


def _caption_beside(path: Path, settings: TrainingSettings) -> str:
    if settings.instance_prompt is not None:
        return settings.instance_prompt
    files = [path.with_name(stem + suffix) for suffix in (".txt", ".json") for stem in (path.stem, path.name)]
    file = next(filter(Path.is_file, files), files[0])
    return caption_of(parse_json(_text(file)) if file.suffix == ".json" else _text(file), settings)


def _listed(index: Path, settings: TrainingSettings) -> Iterator[Example]:
    lines = list(io.StringIO(_text(index).replace("\ufeff", "")))
    if index.suffix.lower() == ".jsonl":
        rows = [parse_json(line) for line in lines if line.strip()]
    else:
        table = list(dropwhile(lambda line: "file_name" not in line.lower(), lines)) or [""]
        reader = csv.DictReader(table, delimiter=max(",;\t", key=table[0].count), skipinitialspace=True, strict=True)
        rows = [row for row in reader if any(row.values())]
    for row in rows:
        yield from examples_in(columns_in(row), index.parent, settings)


def _text(path: Path) -> str:
    """Whatever was not Unicode was Windows-1252."""
    data = path.read_bytes()
    if b"\0" in data or data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return read_text(path)
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        return path.read_text("cp1252")
