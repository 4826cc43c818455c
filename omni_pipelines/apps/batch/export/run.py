"""Exports a batch: finds its samples, splits them, and has a format's writer stream them to a new folder."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from omni_pipelines.apps.batch.export.lerobot import write_lerobot
from omni_pipelines.apps.batch.export.samples import Sample, open_samples
from omni_pipelines.apps.batch.export.shards import write_parquet, write_webdataset
from omni_pipelines.apps.batch.export.splits import split_samples
from omni_pipelines.apps.batch.export.target import replacing_folder, require_replaceable
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.files import PathLike

_WRITERS = {"webdataset": write_webdataset, "parquet": write_parquet, "lerobot": write_lerobot}


@dataclass(frozen=True)
class ExportReport:
    """What `export_batch` returns."""

    folder: Path
    samples: dict[str, int]
    """The number of samples in each split."""
    left_out: dict[str, int]
    """The number of samples left out for each reason, such as "rejected" or "pending"."""

    def __repr__(self) -> str:
        counts = " and ".join(f"{count:,} {split}" for split, count in self.samples.items())
        return f"Exported {counts} samples to {self.folder}.{_left_out_sentence(self.left_out)}"


def export_batch(
    folder: PathLike,
    output: PathLike,
    format: str = "webdataset",
    *,
    split: float | None = None,
    split_by: str | None = None,
    seed: int = 0,
    shard_megabytes: float = 256,
    overwrite: bool = False,
    progress: bool = True,
) -> ExportReport:
    """Write the samples that a batch has kept as a data set. `output` appears whole or not at all.

    Files that you added to `metadata.jsonl` go along. Samples that are rejected or unfinished, or whose file is gone or
    has another size, are left out and counted. Any other change to a file is an error. Files keep the settings that
    are saved inside them. The same folder and options give the same bytes, and only one sample or Parquet row group is
    in memory at a time.

    Args:
        folder: What `render_batch` wrote. It is only read, so it may be read-only or still rendering.
        output: A new folder outside the batch. The export is written beside it, and the next one removes what a
            killed export left there.
        format: "webdataset", "parquet", or "lerobot" for videos with actions.
        split: The share of the samples for "train". The others are "test". Samples stay together if they share an
            input image, video or control by content, and that file goes with them if the batch rendered it too.
            Samples without those are grouped by their audio or actions, or else by the job's prompt, in any case and
            spacing. If all form one group, that is an error. A folder from version 0.1 knows its inputs only by name
            and lacks the prompts from before upsampling. Run its batch once more to add both, which renders nothing.
        split_by: A column of `metadata.jsonl` whose equal values stay together instead.
        seed: Decides the split and the samples' order.
        shard_megabytes: The most that a shard holds of images and videos.
        overwrite: Replace an earlier export. Other files are never replaced.
    """
    _check(format, split, split_by, seed, shard_megabytes)
    source, target = Path(folder).expanduser(), Path(output).expanduser().resolve()
    if target.is_relative_to(source.resolve()):
        raise ArgumentError("`output` should lie outside {}, where it would be taken for a part of the batch.", source)
    require_replaceable(target, overwrite=overwrite)

    with open_samples(source) as samples:
        if not len(samples):
            raise ValueError(f"{source} has no samples to export.{_left_out_sentence(samples.left_out)}")
        splits = split_samples(samples, split, split_by, seed)
        counts = {name: len(numbers) for name, numbers in splits.items()}
        facts = {"format": format, "split": split and float(split), "split_by": split_by, "seed": seed}
        with (
            replacing_folder(target, facts | {"samples": counts}, overwrite=overwrite) as aside,
            tqdm(total=len(samples), unit="sample", disable=not progress) as bar,
        ):

            def read(numbers: Iterable[int]) -> Iterator[Sample]:
                for number in numbers:
                    yield samples[number]
                    bar.update()

            _WRITERS[format](aside, samples, splits, read, int(shard_megabytes * 10**6))
    return ExportReport(Path(output), counts, dict(samples.left_out))


def _check(format: Any, split: Any, split_by: Any, seed: Any, shard_megabytes: Any) -> None:
    if format not in tuple(_WRITERS):
        raise ArgumentError("`format` should be one of {} (got {!r}).", ", ".join(_WRITERS), format)
    if split is not None and not (isinstance(split, Real) and 0 < float(split) < 1):
        raise ArgumentError("`split` should be the share for training, between 0 and 1, as in 0.9 (got {!r}).", split)
    if split_by is not None and (split is None or not isinstance(split_by, str)):
        raise ArgumentError("`split_by` should name a column, and needs a `split`.")
    if not isinstance(seed, int):
        raise ArgumentError("`seed` should be a whole number (got {!r}).", seed)
    if not (isinstance(shard_megabytes, Real) and 0 < float(shard_megabytes) < math.inf):
        raise ArgumentError("`shard_megabytes` should be above 0 (got {!r}).", shard_megabytes)


def _left_out_sentence(left_out: dict[str, int]) -> str:
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in left_out.items())
    return f" Left out: {reasons}." if reasons else ""
