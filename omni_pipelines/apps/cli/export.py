"""`omni export`: writes a batch's samples in a format that trainers read."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Literal

import tyro

import omni_pipelines
from omni_pipelines.apps.cli.setting_flags import naming_flags


@dataclass(kw_only=True)
class Export:
    """Write the samples that a batch has kept as WebDataset shards, Parquet or a LeRobot data set."""

    folder: tyro.conf.Positional[Path]
    """The folder that `omni batch` wrote."""
    output: Annotated[Path, tyro.conf.arg(aliases=["-o"])]
    """A new folder for the data set. It appears whole or not at all."""
    format: Literal["webdataset", "parquet", "lerobot"] = "webdataset"
    """lerobot is for videos with actions."""
    split: float | None = None
    """The share for training, such as 0.9. Samples of one source file, or else of one prompt, stay on one side."""
    split_by: str | None = None
    """A column of metadata.jsonl whose equal values stay on one side instead."""
    seed: int = 0
    """Decides the split and the samples' order."""
    shard_megabytes: float = 256
    """The most that a shard holds of images and videos."""
    overwrite: bool = False
    """Replace an earlier export in that folder. Other files are never replaced."""

    def run(self) -> int:
        arguments = asdict(self)
        with naming_flags({name: name for name in arguments}):
            print(omni_pipelines.export_batch(**arguments))
        return 0
