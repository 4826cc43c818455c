"""Fitted step plans against default SeaCache on `mini`: the `plan` row, and `python -m benchmarks.step_plans`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any, NamedTuple

import torch
import tyro
from torch import Tensor

from benchmarks.comparison import compare
from benchmarks.machine import describe_machine
from mini.evaluate import VIDEOS, held_out
from mini.scenes import MOTIONS, random_scene
from omni_pipelines import Cosmos3ImagePipeline, Cosmos3VideoPipeline, StepPlanFitter

SCHEDULE: dict[str, Any] = {"num_inference_steps": 35, "guidance_scale": 6.0, "flow_shift": 10.0}
_SHARE = 0.8  # of SeaCache's passes, which a plan may use
_TEST_SEED = 1000
_BATCH = 8


class Rendered(NamedTuple):
    pixels: Tensor
    passes: float  # for each sample

    def psnr(self, exact: "Rendered") -> Tensor:
        return -10 * (self.pixels - exact.pixels).square().flatten(1).mean(1).log10()

    def against(self, exact: "Rendered") -> str:
        psnr = self.psnr(exact)
        return f"{self.passes:.1f} passes, mean {psnr.mean():.1f} dB, worst {psnr.min():.1f} dB"


def image_prompts(count: int) -> list[str]:
    """With one solid and with two, in turn."""
    pairs = zip(held_out(count // 2, solids=1), held_out(count // 2, solids=2), strict=True)
    return [prompt for pair in pairs for prompt, _ in pair]


def video_prompts(count: int) -> list[str]:
    rng = Random("step plans")
    scenes = [random_scene(rng, 1) for _ in range(count)]
    return [rng.choice(VIDEOS).format(*one.solids, table=one.table, motion=rng.choice(MOTIONS)) for one in scenes]


def render(pipeline: Any, prompts: Sequence[str], step_cache: Any, call: Mapping[str, Any] = SCHEDULE) -> Rendered:
    draw = partial(pipeline, **call, step_cache=step_cache, output_type="pt")
    outputs = [draw(prompts[at : at + _BATCH], seed=_TEST_SEED + at) for at in range(0, len(prompts), _BATCH)]
    passes = sum(output.stats.passes_run for output in outputs) / len(prompts)
    return Rendered(torch.cat([output[0] for output in outputs]), passes)


def _mini(kind: Any) -> Any:
    pipeline = kind.from_pretrained("mini")
    pipeline.set_progress_bar_config(disable=True)
    pipeline.sessions.limit(max_bytes=0)
    return pipeline


def plan_row(repeats: int) -> bool:
    """32 images, with a plan that was fitted on 12 other prompts."""
    pipeline, prompts = _mini(Cosmos3ImagePipeline), image_prompts(44)
    draw = partial(render, pipeline, prompts[:32])
    exact, sea_cache = draw(False), draw("seacache")
    step_plan = StepPlanFitter(pipeline, prompts[32:], **SCHEDULE).fit(int(_SHARE * sea_cache.passes))
    planned = draw(step_plan)
    result = compare(lambda: draw(step_plan).pixels, lambda: draw("seacache").pixels, repeats)
    print(f"{replace(result, peer='SeaCache')}; ours {planned.against(exact)}; SeaCache {sea_cache.against(exact)}")
    return bool(planned.psnr(exact).mean() >= sea_cache.psnr(exact).mean())


def qualities(
    pipeline: Any, prompts: list[str], tested: int, fits: int, call: Mapping[str, Any] = SCHEDULE
) -> Iterator[tuple[str, str]]:
    """Of SeaCache and of each plan. The prompts after the first `tested` are shared out between the fits."""
    draw = partial(render, pipeline, prompts[:tested], call=call)
    exact, sea_cache = draw(False), draw("seacache")
    yield "SeaCache", sea_cache.against(exact)
    for fit in range(fits):
        fitter = StepPlanFitter(pipeline, prompts[tested + fit :: fits], seed=100 * fit, **call)
        yield f"Plan {fit + 1}", draw(fitter.fit(int(_SHARE * sea_cache.passes))).against(exact)


def main(images: int = 32, videos: int = 6, fits: int = 3) -> None:
    """Print the PSNR against the exact result, on prompts and seeds that no plan was fitted on."""
    print(describe_machine())
    for kind, prompts, tested in [
        (Cosmos3ImagePipeline, image_prompts(images + 12 * fits), images),
        (Cosmos3VideoPipeline, video_prompts(videos + 3 * fits), videos),
    ]:
        for name, quality in qualities(_mini(kind), prompts, tested, fits) if tested else ():
            print(f"{kind.__name__}, {name}: {quality}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
