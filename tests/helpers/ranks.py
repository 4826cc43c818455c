"""What each process of test_parallel.py runs: `python -m tests.helpers.ranks SCENARIO FOLDER`."""

import os
import sys
from pathlib import Path

import cache_dit
import pytest
import torch

from omni_pipelines import (
    Cosmos3ImagePipeline,
    Cosmos3TransferPipeline,
    Cosmos3VideoPipeline,
    Parallelism,
    SeaCacheConfig,
)
from omni_pipelines.diffusion.step_caches import sea_cache
from tests.helpers.checkpoints import assert_close, quiet
from tests.helpers.guiders import SKIP_LAYER
from tests.helpers.media import smooth_frames
from tests.helpers.step_plans import SIZE, fitted

RANK = int(os.environ["RANK"])
SMALL = {"height": 32, "width": 96, "num_inference_steps": 4, "output_type": "latent", "seed": 3}  # three tokens
LONG = SMALL | {"num_inference_steps": 10}
LORA = {"A": (2, 64), "B": (96, 2)}


def load(folder, **options):
    return quiet(Cosmos3ImagePipeline.from_pretrained(folder, **options))


def results(pipe, *, with_cache_dit):
    controls = {"depth": smooth_frames(5), "seg": smooth_frames(5, seed=1)}
    outputs = [
        pipe("a cube", **SMALL, guidance_interval=(800, 1000)),
        pipe("a cube", **SMALL, guider=SKIP_LAYER()),
        pipe(["a", "a longer prompt", "c"], **SMALL | {"width": 32}),  # fewer tokens than processes
        Cosmos3VideoPipeline.from_pipe(pipe)("a", "b", **SMALL, num_frames=9, enable_sound=True),
        Cosmos3TransferPipeline.from_pipe(pipe)(
            "a", "b", **SMALL, controls=controls, control_weights={"depth": 1, "seg": 2}, control_guidance=2
        ),
    ]
    caches = [SeaCacheConfig(0.4)]
    caches += [cache_dit.DBCacheConfig(Fn_compute_blocks=1, max_warmup_steps=2, residual_diff_threshold=0.2)]
    for cache in caches[: 1 + with_cache_dit]:
        outputs.append(pipe(["a", "b c"], **LONG, step_cache=cache))
        assert outputs[-1].stats.passes_skipped
    torch.manual_seed(0)
    pair = {f"layers.1.mlp_moe_gen.up_proj.lora_{role}.weight": torch.randn(shape) for role, shape in LORA.items()}
    pipe.load_lora_weights(pair, "style")
    return [*outputs, pipe("a cube", **SMALL)]


def agree(folder):
    size, expected = int(os.environ["WORLD_SIZE"]), results(load(folder), with_cache_dit=True)
    for plan in (Parallelism(), Parallelism(1), Parallelism(size, shard_weights=True), Parallelism(1, True)):
        pipe = load(folder, parallel=plan)
        actual = results(pipe, with_cache_dit=not plan.shard_weights)
        for mine, alone in zip(actual, expected if len(actual) == 8 else expected[:6] + expected[7:], strict=True):
            assert_close(mine[0], alone[0], 1e-5)
            assert mine.stats.passes_skipped == alone.stats.passes_skipped
            if alone.get("audio") is not None:
                assert_close(mine.audio, alone.audio, 1e-4)
    held = sum(share.untyped_storage().nbytes() for share in pipe.transformer.shards.shares)
    whole = sum(weight.nbytes for weight in load(folder).transformer.gen_layers.parameters())
    assert whole / size <= held < 1.02 * whole / size
    assert all(weight.is_meta for weight in pipe.transformer.gen_layers[0].parameters())


def faults(folder):
    pipe, alone = load(folder, parallel=Parallelism(timeout_seconds=120)), load(folder)
    torch.manual_seed(RANK)
    unseeded = pipe("a cube", **SMALL | {"seed": None})
    assert_close(unseeded.images, alone("a cube", **SMALL | {"seed": unseeded.seeds}).images, 1e-5)
    assert len(pipe.sweep("a cube", height=32, width=32, num_inference_steps=1, guidance_scale=[2, 4]).images) == 2
    with pytest.raises(ValueError, match="same call"):
        pipe(f"prompt {RANK}", **SMALL)
    with pytest.raises(ValueError, match="input media differ"):
        Cosmos3TransferPipeline.from_pipe(pipe)("a", "b", **SMALL, controls={"depth": smooth_frames(5, seed=RANK)})
    with pytest.raises(ValueError, match="same `_guidance_scale`"):
        pipe("a", **SMALL, callback_on_step_end=lambda own, *_: setattr(own, "_guidance_scale", 1 + RANK))

    step_plan = fitted(alone, **SIZE)
    planned = SIZE | {"seed": 1, "output_type": "latent", "step_cache": step_plan}
    assert_close(pipe("a", **planned).images, alone("a", **planned).images, 1e-4)

    latents = alone.noise(1, height=32, width=96)
    assert_close(pipe.velocity(latents, 500, "a"), alone.velocity(latents, 500, "a"), 1e-5)
    with pytest.raises(ValueError, match="no gradients with `parallel`"):
        pipe.velocity(latents.requires_grad_(), 500, "a")

    def stop(own, step, *_):
        own._interrupt = RANK == 1 and step == 1

    assert pipe("a", **SMALL, callback_on_step_end=stop).stats.steps == 2
    with pytest.raises(InterruptedError if RANK else ZeroDivisionError):
        pipe("a", **SMALL, callback_on_step_end=lambda *_: {"ratio": 1 / RANK})

    expected = alone("a", **LONG, step_cache=SeaCacheConfig(0.4))
    if RANK:  # left to itself, this one would never skip
        sea_cache.signal_of = lambda latents, *_: torch.randn_like(latents)
    assert_close(pipe("a", **LONG, step_cache=SeaCacheConfig(0.4)).images, expected.images, 1e-5)
    assert_close(pipe.compile(backend="eager")("a", **SMALL).images, alone("a", **SMALL).images, 1e-5)

    with pytest.raises(ConnectionError, match="Another process of this call has died"):
        pipe("a", **SMALL, callback_on_step_end=lambda *_: os._exit(0) if RANK else None)


if __name__ == "__main__":
    {"agree": agree, "faults": faults}[sys.argv[1]](Path(sys.argv[2]))
    sys.stdout.flush()
    os._exit(0)
