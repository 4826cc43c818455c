"""Whether a judge can tell `mini`'s images apart by their prompts: `python -m benchmarks.judges`."""

from itertools import product
from random import Random

import tyro

from mini.scenes import COLOURS, SHAPES
from omni_pipelines import Cosmos3ImagePipeline, Judge


def main(judge: str = "google/siglip-base-patch16-224", device: str = "cpu") -> None:
    """Print how many of 48 images score higher with their own prompt than with one of another colour or shape."""
    pipe = Cosmos3ImagePipeline.from_pretrained("mini", device_map=device)
    scorer, rng = Judge.from_pretrained(judge, device_map=device), Random(0)
    solids = list(product(COLOURS, SHAPES)) * 2
    images = pipe([f"a {colour} {shape}" for colour, shape in solids], seed=0).images

    def scores(named: list[tuple[str, str]]) -> list[float]:
        return scorer(images, [f"a {colour} {shape}" for colour, shape in named])

    others = {
        "colour": [(rng.choice([one for one in COLOURS if one != colour]), shape) for colour, shape in solids],
        "shape": [(colour, rng.choice([one for one in SHAPES if one != shape])) for colour, shape in solids],
    }
    own = scores(solids)
    for changed, named in others.items():
        wins = sum(right > wrong for right, wrong in zip(own, scores(named), strict=True))
        print(f"against another {changed}: {wins} of {len(solids)}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
