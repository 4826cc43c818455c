"""Draws the README's images: `python -m mini.gallery`."""

from pathlib import Path

import torch

from omni_pipelines import Cosmos3ImagePipeline, Cosmos3VideoPipeline, ImageOutput, VideoOutput

IMAGES = [
    "A red cube on a white table, studio lighting.",
    "a blue sphere on a wooden table",
    "a yellow cone on the left, black table",
    "a green cylinder on the right of a white table",
    "a shiny purple ball on a black table",
    "an orange cone on a wooden table",
    "a green cone and a red sphere on a wooden table",
    "a yellow cube to the left of a blue cylinder, black table",
    "on a white table, an orange sphere on the left and a purple cube on the right",
    "a red cylinder in the middle and a blue cone on the right, wooden table",
    "a purple cone next to a yellow sphere on a white table",
    "a green sphere to the right of an orange cube on a black table",
]
VIDEOS = [
    "a blue sphere moving left on a white table",
    "a red cube sliding right on a wooden table",
    "a yellow cone moving left on a black table",
]


def main(folder: Path = Path("docs/images")) -> None:
    pipe = Cosmos3ImagePipeline.from_pretrained("mini")
    images = pipe(IMAGES, seed=0, output_type="pt").images
    grid = torch.cat([torch.cat(list(row), -1) for row in images.split(6)], -2)
    ImageOutput(grid[None]).save(folder / "mini.png")
    videos = Cosmos3VideoPipeline.from_pipe(pipe)(VIDEOS, seed=0, output_type="pt")
    VideoOutput(torch.cat(list(videos.frames), -1)[None], fps=videos.fps).save(folder / "mini-clips.webp")


if __name__ == "__main__":
    main()
