"""Reads exports with the libraries that they are for."""

import warnings

import datasets
import webdataset


def read_tars(folder, split="*"):
    shards = sorted(map(str, folder.glob(f"{split}-*.tar")))
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        return list(webdataset.WebDataset(shards, shardshuffle=False).decode("pil"))


def names_in(folder, split="*"):
    return [sample["json"]["file_name"] for sample in read_tars(folder, split)]


def load(folder):
    """Videos stay bytes, since `datasets` decodes them with torchcodec."""
    splits = datasets.load_dataset(str(folder), cache_dir=str(folder.with_name(f"{folder.name}-cache")))
    for column, feature in splits["train"].features.items():
        if isinstance(feature, datasets.Video):
            splits = splits.cast_column(column, datasets.Video(decode=False))
    return splits
