"""Writes `mini-judge` from the scenes and the words that `mini` was trained on: `python -m mini.write_judge`."""

import json
from pathlib import Path
from typing import Any

import torch
import tyro
from safetensors.torch import save_file
from torch import Tensor

from mini.phrasing import SAYINGS
from mini.scenes import COLOURS, PLACES, SHAPES, TABLES, TURNS, Scene, Solid, draw
from omni_pipelines.judging.mini.detection import blobs
from omni_pipelines.judging.mini.scorer import MiniScorer


def thumbnails() -> dict[str, Tensor]:
    """For each shape, what the judge sees of each of its poses."""

    def thumbnail(shape: str, turn: int) -> Tensor:
        image = draw(Scene("black", (Solid(shape, "blue", 64, 100, 24, turn),)))
        return blobs(image, COLOURS)[0].thumbnail

    turns = {shape: TURNS if shape == "cube" else (0,) for shape in SHAPES}
    return {shape: torch.stack([thumbnail(shape, turn) for turn in turns[shape]]) for shape in SHAPES}


def config() -> dict[str, Any]:
    def words(name: str) -> list[str]:
        return list(dict.fromkeys(saying.split()[-1] for saying in SAYINGS[name].split("|")))

    def with_plurals(nouns: list[str]) -> list[str]:
        return nouns + [f"{noun}es" if noun == "box" else f"{noun}s" for noun in nouns]

    vocabulary = {
        "colour": {colour: words(colour) for colour in COLOURS},
        "shape": {shape: with_plurals(words(shape)) for shape in SHAPES},
        "anything": {"anything": words("anything")},
        "place": {place: words(place) for place in PLACES},
        "finish": {table: words(table) for table in TABLES},
        "surface": {"table": words("surface")},
        "verb": {"moves": [*words("moves"), "move", "slide", "roll", "glides", "goes", "heads", "direction"]},
    }
    version = 1  # Raise it when a change of the judge's code changes scores, so that batches score their files again.
    return {
        "model_type": MiniScorer.model_type,
        "version": version,
        "colours": COLOURS,
        "tables": TABLES,
        "vocabulary": vocabulary,
    }


def main(output: Path = Path("models/omni_models/builtin/mini-judge")) -> None:
    output.mkdir(exist_ok=True)
    (output / "config.json").write_text(json.dumps(config(), indent=1) + "\n")
    save_file(thumbnails(), output / "model.safetensors")


if __name__ == "__main__":
    tyro.cli(main)
