"""Writes what the checked-out commit promises: `python -m tests.release.record tests/release/recorded/COMMIT`.

Run it once for each release, after bringing manual.py up to date. The tests hold every recorded folder, so none is ever
written again. It works in a temporary folder, because a batch saves the absolute paths of its inputs.
"""

import inspect
import json
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import cache_dit
import numpy as np
from diffusers import UniPCMultistepScheduler

from omni_pipelines import Cosmos3VideoPipeline, SeaCacheConfig, read_metadata, render_batch
from omni_pipelines.apps.cli import COMMANDS
from tests.release import interface, jobs, manual
from tests.release.records import ROOT, digest_of_weights


def write_json(path, content):
    """One line for each entry, so that a diff is readable."""
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items()]
    Path(path).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_names():
    pipelines, names = interface.pipelines_like(jobs.load()), dict(manual.NAMES)
    for name, text in manual.NAMES.items():
        if text == manual.EVERY_ARGUMENT:
            names[name] = interface.signature_text(interface.find(name, pipelines))
    write_json("names.json", names)


def record_demo_routes():
    """The manual shows two routes, and those of their parameters that have the pipelines' names."""
    pipelines, routes = interface.pipelines_like(jobs.load()), interface.demo_routes()
    shown = {}
    for route, pipeline in {"/image": pipelines["pipe"], "/video": pipelines["videos"]}.items():
        arguments = inspect.signature(pipeline.__call__).parameters
        shown[route] = routes[route] | {"parameters": sorted(arguments.keys() & routes[route]["parameters"])}
    write_json("routes.json", shown)


def record_results():
    np.savez_compressed("pixels.npz", **{name: jobs.pixels_of(name) for name in jobs.IMAGES | jobs.VIDEOS})
    write_json("tokens.json", {name: jobs.tokens_of(name) for name in jobs.TEXTS})


def record_media():
    image = jobs.load()("a red cube, «würfel»", seed=1, step_cache="seacache", **jobs.SMALL)
    video = jobs.load(Cosmos3VideoPipeline)(**jobs.VIDEOS["clip"])
    for suffix in ("png", "jpg", "webp"):
        image.save(f"media/image.{suffix}")
    for suffix in ("mp4", "gif", "webp"):
        video.save(f"media/video.{suffix}")


def record_batch():
    """The jobs have automatic and given names and seeds, a label and an input file."""
    rows = [
        {"prompt": "a red cube", "seed": 1},
        {"prompt": "a green cone", "name": "cones/green", "colour": "green"},
        {"prompt": "a blue sphere moving left", "image": "media/image.png", "num_frames": 3},
    ]
    Path("jobs.jsonl").write_text("".join(json.dumps(row | jobs.SMALL) + "\n" for row in rows))
    render_batch("jobs.jsonl", "batch", progress=False)


def record_edit():
    """This image has the optional keys of the saved settings: an adapter, an input, a scheduler and an early stop."""

    def stop_early(pipe, step, timestep, tensors):
        pipe._interrupt = step == 1

    pipe = jobs.load(lora={f"training/{jobs.ADAPTER}": 0.8})
    pipe.scheduler = UniPCMultistepScheduler.from_config(pipe.scheduler.config, solver_order=1)
    arguments = {"image": "media/image.png", "strength": 0.75, "callback_on_step_end": stop_early}
    pipe("a blue cube", seed=2, **arguments, **jobs.SMALL).save("media/edit.png")


def record_step_caches():
    """An output's `cache` is the content of a step-cache file."""
    pipeline = jobs.load()
    caches = {
        "seacache": [SeaCacheConfig(threshold=0.4)],
        "cache-dit": [cache_dit.DBCacheConfig(Fn_compute_blocks=1), cache_dit.TaylorSeerCalibratorConfig()],
        "steps": [{"omni_cache": 1, "method": "steps", "settings": {"num_inference_steps": 3}}],
    }
    Path("caches").mkdir()
    for name, arguments in caches.items():
        pipeline.enable_cache(*arguments)
        write_json(f"caches/{name}.json", pipeline("a cube", height=32, width=32).cache)
        pipeline.disable_cache()


def record_checkpoint():
    """The JSON files that `save_pretrained` writes. The weights are too large to keep, so a hash stands for them."""
    with TemporaryDirectory() as saved:
        jobs.load().save_pretrained(saved)
        write_json("weights.json", {part: digest_of_weights(Path(saved, part)) for part in ("transformer", "vae")})
        shutil.copytree(saved, "checkpoint", ignore=shutil.ignore_patterns("*.safetensors", "text_tokenizer", "vae"))


def record_gpu_report():
    """The stages run on pretend CUDA. A dry run never resumes, so the report is then marked as a real one."""
    path = Path("gpu.json").resolve()
    command = [sys.executable, "-m", "benchmarks.gpu", "machine", "loading", "--dry", "--output", path]
    subprocess.run(command, cwd=ROOT, check=True)
    write_json(path, json.loads(path.read_text()) | {"dry": False})


def record_all():
    record_names()
    write_json("flags.json", {command: interface.flags_of(command) for command in COMMANDS})
    record_demo_routes()
    record_results()
    record_media()
    record_batch()
    jobs.train()
    record_edit()
    write_json("metadata.json", {path.name: read_metadata(path) for path in sorted(Path("media").iterdir())})
    record_step_caches()
    record_checkpoint()
    record_gpu_report()
    for lock in Path().glob("*/.*lock"):
        lock.unlink()


def main(folder):
    with TemporaryDirectory() as draft:
        with chdir(draft):
            record_all()
        shutil.copytree(draft, folder)


if __name__ == "__main__":
    main(sys.argv[1])
