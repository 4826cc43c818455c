"""The rows in which separate calls run at once."""

import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from benchmarks.comparison import compare
from benchmarks.denoising import CUBE, FLAWS, ROWS
from mini.evaluate import held_out
from omni_pipelines import Cosmos3ImagePipeline, Cosmos3VideoPipeline
from omni_pipelines.apps.comparison import TOLERANCES, relative_error, timed

_THREADS = 8


def threads_row(repeats: int) -> bool:
    """Eight threads draw a `mini` image each, against one call with the eight prompts."""
    pipeline = Cosmos3ImagePipeline.from_pretrained("mini")
    pipeline.set_progress_bar_config(disable=True)
    pipeline.sessions.limit(max_bytes=0)
    prompts = [prompt for prompt, _ in held_out(_THREADS, solids=1)]

    def draw(prompt: str | list[str], seed: int) -> Tensor:
        return pipeline(prompt, seed=seed, output_type="pt").images

    def on_threads() -> Tensor:
        with ThreadPoolExecutor(_THREADS) as pool:
            return torch.cat(list(pool.map(draw, prompts, range(_THREADS))))

    in_one_call = partial(draw, prompts, 0)
    on_threads(), in_one_call()
    result = compare(on_threads, in_one_call, 3 * repeats)
    print(replace(result, peer="one call"))
    return result.error <= TOLERANCES[torch.float32]


def mixed_row(pipeline: Cosmos3ImagePipeline, repeats: int) -> bool:
    """A `short` image that starts in the middle of a step of a `long` video, against the same image alone."""
    common: dict[str, Any] = {"guidance_scale": 6.0, "output_type": "latent", "seed": 0, "recipe": "diffusers"}
    short, long = ROWS["short"], ROWS["long"]
    step_ends: list[float] = []
    stepped, enough = threading.Event(), threading.Event()

    def image() -> Tensor:
        return pipeline(CUBE, FLAWS, width=short.width, height=short.height, **common).images

    def on_video_step(caller: Any, *_: Any) -> None:
        step_ends.append(time.perf_counter())
        caller._interrupt = enough.is_set()
        stepped.set()

    def wait_for_a_step() -> None:
        stepped.clear()
        stepped.wait()

    image()
    alone = [timed(image) for _ in range(repeats)]
    video = partial(Cosmos3VideoPipeline.from_pipe(pipeline), CUBE, FLAWS, **common, callback_on_step_end=on_video_step)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(video, width=long.width, height=long.height, num_frames=long.frames, num_inference_steps=1000)
        try:
            for _ in range(3):
                wait_for_a_step()
            video_step = statistics.median(end - start for start, end in pairwise(step_ends))
            during = []
            for _ in range(repeats):
                time.sleep(video_step / 10)  # The image has to wait for nearly the whole step.
                during.append(timed(image))
                wait_for_a_step()
        finally:
            enough.set()

    seconds_alone = statistics.median(seconds for _, seconds in alone)
    seconds = [seconds for _, seconds in during]
    error = relative_error(during[-1][0], alone[-1][0])
    print(
        f"alone {seconds_alone:.3g} s, during the video {statistics.median(seconds):.3g} s ({min(seconds):.3g} to "
        f"{max(seconds):.3g} in {repeats} runs), a step of the video {video_step:.3g} s, relative error {error:.1e}"
    )
    return error <= TOLERANCES[pipeline.dtype]
