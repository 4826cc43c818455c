"""WebDataset and Parquet: each split as numbered shards, and a card by which `datasets` opens the folder."""

import io
import json
import tarfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from omni_pipelines.apps.batch.export.columns import Columns, Type
from omni_pipelines.apps.batch.export.samples import Sample, Samples
from omni_pipelines.apps.batch.export.splits import Splits
from omni_pipelines.spec.extras import require

Read = Callable[[Iterable[int]], Iterator[Sample]]  # the samples with these numbers, which it counts as progress
_ACTIONS: Type = [["float32"]]
# A reader takes a whole row group at once. These are about the sizes that `datasets` itself writes for media.
_GROUP_ROWS = 100
_GROUP_BYTES = 2**25


def write_webdataset(target: Path, samples: Samples, splits: Splits, read: Read, shard_bytes: int) -> None:
    columns = Columns(sample.row for sample in samples)
    features: dict[str, Type] = {"__key__": "string", "__url__": "string", "txt": "string", "json": columns.types}
    count = 0
    for name, numbers in _shards(samples, splits, shard_bytes):
        with tarfile.open(target / f"{name}.tar", "w") as tar:
            for sample in read(numbers):
                extension = sample.suffix[1:].replace("jpeg", "jpg")
                features[extension] = sample.kind
                members = {
                    extension: sample.read(),
                    "txt": sample.prompt.encode(),
                    "json": json.dumps(columns.conform(sample.row)).encode(),
                }
                if (actions := sample.read_actions()) is not None:
                    features["actions.json"] = _ACTIONS
                    members["actions.json"] = json.dumps(actions.tolist()).encode()
                for field, data in members.items():
                    member = tarfile.TarInfo(f"{count:09}.{field}")  # A key ends at its first dot, so it is no name.
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
                count += 1
    _write_card(target, splits, ".tar", features)


def write_parquet(target: Path, samples: Samples, splits: Splits, read: Read, shard_bytes: int) -> None:
    pa, pq = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    columns = Columns(sample.row for sample in samples)
    media: dict[str, Type] = {}
    for sample in samples:
        media[sample.kind] = sample.kind
        if sample.actions_path:
            media["actions"] = _ACTIONS
    headers = {column: _free_name(column, media, columns.types) for column in columns.types}
    features = media | {headers[column]: kind for column, kind in columns.types.items()}
    media_features = {kind: {"_type": kind.title()} for kind in media if kind != "actions"}
    metadata = {"huggingface": json.dumps({"info": {"features": media_features}})}
    schema = pa.schema(list(_arrow_type(pa, features)), metadata)

    def record_of(sample: Sample) -> dict[str, Any]:
        record = {headers[column]: value for column, value in columns.conform(sample.row).items()}
        record[sample.kind] = {"bytes": sample.read(), "path": sample.path.name}
        if (actions := sample.read_actions()) is not None:
            record["actions"] = actions.tolist()
        return record

    for name, numbers in _shards(samples, splits, shard_bytes):
        with pq.ParquetWriter(target / f"{name}.parquet", schema) as writer:
            for group in _runs(samples, numbers, _GROUP_BYTES, _GROUP_ROWS):
                writer.write_table(pa.Table.from_pylist([record_of(sample) for sample in read(group)], schema))
    _write_card(target, splits, ".parquet", features)


def _shards(samples: Samples, splits: Splits, shard_bytes: int) -> Iterator[tuple[str, list[int]]]:
    for split, numbers in splits.items():
        for index, run in enumerate(_runs(samples, numbers, shard_bytes, len(numbers))):
            yield f"{split}-{index:06}", run


def _runs(samples: Samples, numbers: list[int], most_bytes: int, most_samples: int) -> Iterator[list[int]]:
    """Cuts the numbers into runs whose files fit the limits. A file that is larger than that lies alone."""
    run: list[int] = []
    total = 0
    for number in numbers:
        size = samples[number].path.stat().st_size
        if run and (total + size > most_bytes or len(run) == most_samples):
            yield run
            run, total = [], 0
        run.append(number)
        total += size
    yield run


def _free_name(column: str, media: Mapping[str, Type], columns: Mapping[str, Type]) -> str:
    name = column
    while name in media or (name != column and name in columns):
        name += "_label"
    return name


def _arrow_type(pa: Any, kind: Type) -> Any:
    if isinstance(kind, list):
        return pa.list_(_arrow_type(pa, kind[0]))
    if isinstance(kind, dict):
        return pa.struct({name: _arrow_type(pa, item) for name, item in kind.items()})
    if kind in ("image", "video"):
        return pa.struct({"bytes": pa.binary(), "path": pa.string()})
    return pa.type_for_alias(kind)


def _write_card(target: Path, splits: Splits, suffix: str, features: dict[str, Type]) -> None:
    """Without it, `datasets` would guess a tar's types from five samples, and fail at the first that differs."""
    data_files = [{"split": split, "path": f"{split}-*{suffix}"} for split in splits]
    header = {
        "configs": [{"config_name": "default", "data_files": data_files}],
        "dataset_info": {"features": _card_type(features)["struct"]},
    }
    counts = " and ".join(f"{len(numbers):,} in `{split}`" for split, numbers in splits.items())
    card = (
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n\nGenerated samples: {counts}. Made with omni-pipelines.\n"
    )
    (target / "README.md").write_text(card, encoding="utf-8")


def _card_type(kind: Type) -> dict[str, Any]:
    if isinstance(kind, list):
        return {"list": _card_type(kind[0])}
    if isinstance(kind, dict):
        return {"struct": [{"name": name, **_card_type(item)} for name, item in kind.items()]}
    return {"dtype": kind}
