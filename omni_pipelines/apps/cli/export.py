"""`omni export`: writes a batch's samples in a format that trainers read."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Literal

import tyro

import omni_pipelines


@dataclass(kw_only=True)
class Export:
    """Export a batch's samples as WebDataset shards, Parquet or a LeRobot data set.

    Rejected samples are left out.
    """

    GROUPS = {
        "Input and output": "folder output format shard_megabytes overwrite",
        "Splitting": "split split_by seed",
    }
    EXAMPLES = ("omni export renders -o set --split 0.9", "omni export episodes -o robot --format lerobot")

    folder: tyro.conf.Positional[Path]
    """The folder that `omni batch` wrote."""
    output: Annotated[Path, tyro.conf.arg(aliases=["-o"])]
    """A new folder for the data set. It appears only once it is complete."""
    format: Literal["webdataset", "parquet", "lerobot"] = "webdataset"
    """The format of the data set. lerobot needs videos with actions."""
    split: float | None = None
    """The share of samples for training, such as 0.9. Samples from one source file, or else from one prompt, stay on
    the same side."""
    split_by: Annotated[str | None, tyro.conf.arg(metavar="COLUMN")] = None
    """Keep samples on the same side if they agree in this column of metadata.jsonl instead."""
    seed: int = 0
    """The seed for the split and for the order of the samples."""
    shard_megabytes: float = 256
    """The most megabytes of images and videos in a shard."""
    overwrite: bool = False
    """Replace an earlier export in that folder. Other files are never replaced."""

    def run(self) -> int:
        print(omni_pipelines.export_batch(**asdict(self)))
        return 0
