"""Reads what a batch wrote."""

import json

import numpy as np
from PIL import Image

SMALL = {"width": 32, "height": 32, "steps": 1}
GRID = {
    "prompt_template": "a {colour} {shape}",
    "name_template": "{shape}/{colour}-{seed:03}",
    "grid": {"shape": ["cube", "cone"], "colour": ["red", "blue", "green"], "seed": [1, 2]},
    **SMALL,
}
A, B, C = ({"name": name, "prompt": f"cube {name}", "colour": "red", "seed": 0, **SMALL} for name in "abc")


def manifest(folder):
    return {entry["file"]: entry for entry in map(json.loads, (folder / "manifest.jsonl").read_text().splitlines())}


def pixels(source):
    return np.asarray(source if isinstance(source, Image.Image) else Image.open(source)).astype(int)


def assert_same_images(folder, other):
    names = sorted(path.name for path in other.glob("*.png"))
    assert names and sorted(path.name for path in folder.glob("*.png")) == names
    assert max(abs(pixels(folder / name) - pixels(other / name)).max() for name in names) <= 1


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.png"))


def rows_of(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def write_rows(path, rows):
    """As Notepad saves it."""
    text = "".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in rows)
    path.write_bytes(text.encode("utf-8-sig"))


def corner(images, prompts):
    """A judge to which a random model's seeds give scores all over 0 to 1."""
    return [np.asarray(image)[:4, :4].mean() / 255 for image in images]


class Scripted:
    """A judge that gives these scores in turn."""

    def __init__(self, *scores, identity="first"):
        self.scores = list(scores)
        self.identity = identity

    def __call__(self, samples, prompts):
        return [self.scores.pop(0) for _ in samples]


def contents(folder):
    return {name: (folder / name).read_bytes() for name in files_in(folder)}


def indexed(folder):
    return {row["file_name"]: row.get("score") for row in rows_of(folder / "metadata.jsonl")}
