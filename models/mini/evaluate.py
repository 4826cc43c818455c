"""Scores `mini` on phrasings that training never produces: `python -m mini.evaluate`."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from random import Random

import torch
import tyro

from mini.scenes import MOTIONS, Scene, draw, random_scene
from mini.scorer import follows, shows
from omni_pipelines import Cosmos3ImagePipeline, Cosmos3VideoPipeline
from omni_pipelines.apps.comparison import timed
from omni_pipelines.spec.quantization import Quantize

# Each has words that are not in the tokenizer's list, or an order of parts that phrasing.py cannot give, or both.
ONE_SOLID = [
    "Picture this: a {table} table, and over on the {0.place}, a lone {0.colour} {0.shape}.",
    "My daughter wants a {0.colour} {0.shape}; keep it {0.place}, {table} table please",
    "{0.shape}, {0.colour}, {0.place}, {table} table",
    "Somebody has set a polished {0.colour} {0.shape} down at the {0.place} of their {table} table.",
    "The {0.place} part of a {table} table holds exactly one {0.colour} {0.shape}, gently lit.",
    "Could you illustrate a {0.shape} whose colour is {0.colour}? Position: {0.place}. Table: {table}.",
    "CGI ARTWORK OF A {0.colour} {0.shape} ({0.place}) ABOVE A {table} TABLE!",
    "Morning sunlight falls on a {table} table where a {0.colour} {0.shape} occupies the {0.place}.",
]
TWO_SOLIDS = [
    "Two things share a {table} table: a {0.colour} {0.shape} ({0.place}) and a {1.colour} {1.shape} ({1.place}).",
    "Put a {0.colour} {0.shape} over on the {0.place}, then add a {1.colour} {1.shape} over on the {1.place}.",
    "{0.place}: {0.colour} {0.shape} / {1.place}: {1.colour} {1.shape} / {table} table",
    "The {0.place} spot holds a {0.colour} {0.shape}, whereas the {1.place} spot holds a {1.colour} {1.shape}.",
    "A {0.colour} {0.shape} occupies the {0.place} of a {table} table, but a {1.colour} {1.shape} takes the {1.place}.",
    "Imagine some {0.colour} {0.shape} waiting at the {0.place}, together with another {1.colour} {1.shape} at the "
    "{1.place}, gently lit.",
]
VIDEOS = [
    "Watch a {0.colour} {0.shape} moving {motion} over a {table} table.",
    "Short animation: {0.colour} {0.shape}, {table} table, direction: {motion}",
    "Somebody pushes a {0.colour} {0.shape} and it slides steadily to the {motion}.",
    "A {0.colour} {0.shape} heads {motion}, crossing a {table} table, while the camera stays put.",
    "Towards the {motion} glides a {0.colour} {0.shape}",
]


def held_out(count: int, solids: int) -> list[tuple[str, Scene]]:
    rng, templates = Random(f"held out {solids}"), ONE_SOLID if solids == 1 else TWO_SOLIDS
    scenes = [random_scene(rng, solids) for _ in range(count)]
    return [
        (templates[n % len(templates)].format(*rng.sample(scene.solids, solids), table=scene.table), scene)
        for n, scene in enumerate(scenes)
    ]


def score_images(pipe: Cosmos3ImagePipeline, count: int, solids: int) -> list[bool]:
    cases, verdicts = held_out(count, solids), []
    for start in range(0, count, 10):
        prompts, scenes = zip(*cases[start : start + 10], strict=True)
        verdicts += list(map(shows, pipe(prompts, seed=start, output_type="pt").images.cpu(), scenes))
    return verdicts


def score_videos(pipe: Cosmos3VideoPipeline, count: int, *, from_image: bool) -> list[bool]:
    """A first frame has its solid on the side that it has to leave, so that it stays in view."""
    rng, verdicts = Random("held out clips"), []
    for n in range(count):
        scene, motion = random_scene(rng, 1), rng.choice(MOTIONS)
        scene = replace(scene, solids=(replace(scene.solids[0], x=96 if motion == "left" else 32),))
        prompt = VIDEOS[n % len(VIDEOS)].format(*scene.solids, table=scene.table, motion=motion)
        (frames,) = pipe(prompt, image=draw(scene) if from_image else None, seed=n, output_type="pt").frames
        verdicts.append(follows(frames.cpu(), scene, motion))
    return verdicts


def load(model: str, device: str, quantize: Quantize | None = None) -> Cosmos3ImagePipeline:
    pipe = Cosmos3ImagePipeline.from_pretrained(model, device_map=device, quantize=quantize)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def compare_quantized(model: str, device: str, kinds: Sequence[Quantize], count: int) -> None:
    """Prints each kind's PSNR against the exact images, and its score. Half of the prompts have two solids."""
    prompts, scenes = zip(*held_out(count // 2, 1), *held_out(count // 2, 2), strict=True)

    def draw_all(pipe: Cosmos3ImagePipeline) -> torch.Tensor:
        batches = [pipe(prompts[at : at + 20], seed=at, output_type="pt").images for at in range(0, len(prompts), 20)]
        return torch.cat(batches).cpu()

    def report(name: str, images: torch.Tensor) -> None:
        psnr = -10 * (images - exact).square().mean((1, 2, 3)).log10()
        right = f"{sum(map(shows, images, scenes))} of {len(scenes)} right"
        print(f"{name}: {right}, median PSNR {psnr.median():.1f} dB, worst {psnr.min():.1f} dB", flush=True)

    exact = draw_all(load(model, device))
    report("exact", exact)
    for kind in kinds:
        pipe = load(model, device, kind)
        report(kind, draw_all(pipe))
        if kind.endswith("-dynamic"):
            pipe.transformer.full_precision_steps = 0
            report(f"{kind} in every step", draw_all(pipe))


def main(
    model: str = "mini", count: int = 200, videos: int = 50, device: str = "cpu", quantize: tuple[Quantize, ...] = ()
) -> None:
    """Print the share of prompts that the model follows, and its time for one image.

    Args:
        quantize: Instead, compare these kinds with the exact model on `count` images.
    """
    if quantize:
        compare_quantized(model, device, quantize, count)
        return
    pipe = load(model, device)
    for solids in (1, 2):
        print(f"{solids} solid(s): {sum(score_images(pipe, count, solids))} of {count} right", flush=True)

    for source in ("text", "a first frame"):
        verdicts = score_videos(Cosmos3VideoPipeline.from_pipe(pipe), videos, from_image=source != "text")
        print(f"videos from {source}: {sum(verdicts)} of {videos} right", flush=True)

    pipe.sessions.limit(max_bytes=0)

    def one_image() -> torch.Tensor:
        return pipe("A red cube on a white table, studio lighting.", output_type="pt").images

    print(f"one image: {statistics.median(timed(one_image)[1] for _ in range(9)):.2f} s")


if __name__ == "__main__":
    tyro.cli(main)
