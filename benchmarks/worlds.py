"""The rows of world models, on `quarter` under Sim-Bimanual's chunks and window."""

import statistics
from dataclasses import replace
from functools import partial
from typing import Any

import psutil
import torch
from torch import Tensor

from benchmarks.comparison import compare
from benchmarks.configs import DISTILLED_SIGMAS
from benchmarks.denoising import CUBE
from omni_pipelines import Cosmos3ImagePipeline, Cosmos3VFMTransformer, Cosmos3WorldPipeline, World
from omni_pipelines.apps.comparison import TOLERANCES, timed

_BLOCK = {
    "chunk_size": 2,
    "window_frames": 64,
    "sink_frames": 8,
    "fixed_step_sampler_config": {"t_list": DISTILLED_SIGMAS},
    "conditioning": {
        "schema_version": 5,
        "action_tokens_per_frame": 4,
        "default_embodiment": "robot",
        "embodiments": {"robot": {"domain_id": 15, "input_action_dim": 59}},
    },
}
_SCENE: dict[str, Any] = {"width": 128, "height": 128, "seed": 0, "output_type": "pt"}
_FUTURES = 8
_PAST_CHUNKS = 15  # 30 latent frames after the first


def as_world_model(images: Cosmos3ImagePipeline) -> Cosmos3WorldPipeline:
    """A causal checkpoint has the same tensors."""
    with torch.device("meta"):
        transformer = Cosmos3VFMTransformer(
            **images.transformer.spec.model_dump() | {"cosmos3_nano_sim_bimanual": _BLOCK}
        )
    transformer.load_state_dict(images.transformer.state_dict(), assign=True)
    return Cosmos3WorldPipeline.from_pipe(images, transformer=transformer.eval().requires_grad_(False))


def _actions(*shape: int) -> Tensor:
    return 2 * torch.rand(*shape, 59, generator=torch.Generator().manual_seed(0)) - 1


def step_row(sim: Cosmos3WorldPipeline, repeats: int) -> bool:
    """A world's 200th step against its 40th. Forks of both are timed in turns, since the machine's speed drifts."""
    actions = _actions(200, 8)
    world = sim.start(CUBE, **_SCENE)
    before: dict[int, World] = {}
    resident = {}
    for number, rows in enumerate(actions, 1):
        if number in (40, 200):
            before[number] = world.fork()
        world.step(rows)
        resident[number] = psutil.Process().memory_info().rss / 2**20

    seconds: dict[int, list[float]] = {number: [] for number in before}
    for _ in range(3 * repeats):
        for number, past in before.items():
            seconds[number].append(timed(partial(past.fork().step, actions[number - 1]))[1])
    ratios = [late / early for early, late in zip(seconds[40], seconds[200], strict=True)]
    print(
        f"step 40 {statistics.median(seconds[40]):.3g} s, step 200 {statistics.median(seconds[200]):.3g} s: "
        f"{statistics.median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f} in {len(ratios)} runs); "
        f"resident {resident[40]:.0f} and {resident[200]:.0f} MiB, the latter with the fork of step 40"
    )
    return bool(world.frame.isfinite().all())


def search_row(sim: Cosmos3WorldPipeline, repeats: int) -> bool:
    """Eight futures of two chunks from one past, against one call that rolls all eight out from the start."""
    actions = _actions(_FUTURES, _PAST_CHUNKS + 2, 8)
    actions[:, :_PAST_CHUNKS] = actions[0, :_PAST_CHUNKS].clone()
    world = sim.start(CUBE, **_SCENE)
    for rows in actions[0, :_PAST_CHUNKS]:
        world.step(rows)

    def by_forking() -> Tensor:
        futures = [world.fork() for _ in range(_FUTURES)]
        chunks = [torch.stack(sim.step(futures, list(rows))) for rows in actions[:, _PAST_CHUNKS:].unbind(1)]
        return torch.cat(chunks, 1)

    def from_the_start() -> Tensor:
        same_seeds: dict[str, Any] = _SCENE | {"seed": [0] * _FUTURES}
        return sim([CUBE] * _FUTURES, actions=actions.flatten(1, 2), **same_seeds).frames[:, -16:]

    by_forking()
    result = compare(by_forking, from_the_start, repeats)
    print(replace(result, peer="from the start"))
    return result.error <= TOLERANCES[sim.dtype]


ROWS = {"world-step": step_row, "world-search": search_row}
