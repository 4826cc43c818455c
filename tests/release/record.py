"""Writes what the checked-out commit promises: `python -m tests.release.record tests/release/recorded/COMMIT`.

Run it once for each release. The tests hold every recorded folder, so none is ever written again.
"""

import json
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import cache_dit
import numpy as np

from omni_pipelines import Cosmos3VideoPipeline, SeaCacheConfig, read_metadata, render_batch
from tests.release import interface, jobs


def write_json(path, content):
    """One line for each entry, so that a diff is readable."""
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_interface(folder):
    write_json(folder / "names.json", interface.exported_names())
    write_json(folder / "flags.json", {command: interface.flags_of(command) for command in interface.COMMANDS})
    write_json(folder / "routes.json", interface.demo_routes())


def record_results(folder):
    np.savez_compressed(folder / "pixels.npz", **{name: jobs.pixels_of(name) for name in jobs.PICTURES | jobs.CLIPS})
    write_json(folder / "tokens.json", {name: jobs.tokens_of(name) for name in jobs.TEXTS})


def record_media(folder):
    picture = jobs.load()("a red cube, «würfel»", seed=1, step_cache="seacache", **jobs.SMALL)
    clip = jobs.load(Cosmos3VideoPipeline)(**jobs.CLIPS["clip"])
    paths = [picture.save(folder / f"media/picture.{suffix}")[0] for suffix in ("png", "jpg", "webp")]
    paths += [clip.save(folder / f"media/clip.{suffix}")[0] for suffix in ("mp4", "gif", "webp")]
    write_json(folder / "metadata.json", {path.name: read_metadata(path) for path in paths})


def record_step_caches(folder):
    """An output's `cache` is the content of a step-cache file."""
    pipeline = jobs.load()
    caches = {
        "seacache": [SeaCacheConfig(threshold=0.4)],
        "cache-dit": [cache_dit.DBCacheConfig(Fn_compute_blocks=1), cache_dit.TaylorSeerCalibratorConfig()],
        "steps": [{"omni_cache": 1, "method": "steps", "settings": {"num_inference_steps": 3}}],
    }
    (folder / "caches").mkdir()
    for name, arguments in caches.items():
        pipeline.enable_cache(*arguments)
        write_json(folder / f"caches/{name}.json", pipeline("a cube", height=32, width=32).cache)
        pipeline.disable_cache()


def record_checkpoint(folder):
    """The JSON files that `save_pretrained` writes. The weights and the tokenizer are mini's own."""
    with TemporaryDirectory() as saved:
        jobs.load().save_pretrained(saved)
        skipped = shutil.ignore_patterns("*.safetensors", "text_tokenizer", "vae")
        shutil.copytree(saved, folder / "checkpoint", ignore=skipped)


def main(folder):
    folder.mkdir(parents=True)
    record_interface(folder)
    record_results(folder)
    record_media(folder)
    record_step_caches(folder)
    record_checkpoint(folder)
    render_batch(jobs.BATCH, folder / "batch", progress=False)
    (folder / "batch/.lock").unlink(missing_ok=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
