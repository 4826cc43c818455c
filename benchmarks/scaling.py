"""Time and memory at ten times the usual size, on the miniatures: `python -m benchmarks.scaling`. Linux only."""

import ctypes
import gc
import io
import json
import time
import warnings
import wave
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

import numpy as np
from fastapi.testclient import TestClient
from PIL import Image

from benchmarks.full_size import resident_mib
from benchmarks.qwen import write_tool_caller, write_vision_model
from omni_pipelines import (
    Cosmos3ImagePipeline,
    Cosmos3VideoPipeline,
    Cosmos3WorldPipeline,
    Judge,
    StepPlanFitter,
    TextPipeline,
    build_app,
    export_batch,
    load_jobs,
    render_batch,
)
from omni_pipelines.apps.training.data_set import read_data_set
from omni_pipelines.apps.training.settings import settings_for
from omni_pipelines.cosmos3.memory import Estimator
from omni_pipelines.media.audio import read_audio

_SOUND_RATE = 48_000
_JOB_FILES = {
    "csv": ("prompt,seed\n", "a cube {0},{0}\n"),
    "jsonl": ("", '{{"prompt": "a cube {0}", "seed": {0}}}\n'),
    "yaml": ("", "- prompt: a cube {0}\n  seed: {0}\n"),
}


def _cost(job: Callable[[], object]) -> tuple[float, float]:
    """Seconds, and the MiB by which the resident size peaks above where it started."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, started = resident_mib("VmRSS"), time.perf_counter()
    job()
    return time.perf_counter() - started, resident_mib("VmHWM") - before


def _report(name: str, size: int, prepare: Callable[[int], Callable[[], object]]) -> None:
    _, usual, larger = (_cost(prepare(count)) for count in (size, size, 10 * size))
    print(
        f"{name}, {size:,} and ten times that: " + ", ".join(f"{s:.2f} s and {m:.0f} MiB" for s, m in (usual, larger))
    )


def report_plans_and_worlds(folder: Path, images: Cosmos3ImagePipeline) -> None:
    def fitting(prompts: int, steps: int) -> Callable[[], object]:
        """The plan has a third of the exact run's passes."""
        texts = [f"a red cube {number}" for number in range(prompts)]
        fitter = StepPlanFitter(images, texts, num_inference_steps=steps, guidance_scale=6)
        return partial(fitter.fit, 2 * steps // 3)

    _report("prompts of a step plan", 3, partial(fitting, steps=12))
    _report("steps of a step plan", 12, partial(fitting, 3))

    sim = Cosmos3WorldPipeline.from_pretrained("mini-world")
    sim.set_progress_bar_config(disable=True)
    rollout = partial(sim, "a red cube", save_to=folder / "a.mp4")
    _report("frames in a rollout", 10, lambda count: partial(rollout, actions=[[1, 0]] * count))
    _report("rows of actions read", 9000, lambda count: partial(sim.plan, "a red cube", actions=[[1, 0]] * count))
    world = sim.start("a red cube")

    def stepping(count: int) -> Callable[[], object]:
        return partial(sim.step, [world.fork() for _ in range(count)], [[[1, 0], [1, 0]]] * count)

    _report("worlds stepped together", 4, stepping)


def _reading(path: Path, count: int) -> Callable[[], object]:
    header, row = _JOB_FILES[path.suffix[1:]]
    path.write_text(header + "".join(map(row.format, range(count))))
    return partial(load_jobs, path)


def _noise(height: int, width: int, seed: int = 0) -> Image.Image:
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def _masked_image(pixels: int) -> dict[str, Any]:
    mask = np.zeros((1024, pixels // 1024), bool)
    mask[:512] = True
    return {"image": _noise(*mask.shape), "mask_image": mask, "height": 128, "width": 128}


def _reading_audio(path: Path, seconds: int) -> Callable[[], object]:
    """The file is mono at 44.1 kHz, so it has to be resampled."""
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 44_100, 0, "NONE", ""))
        file.writeframes(np.random.default_rng(0).bytes(2 * 44_100 * seconds))
    return partial(read_audio, path, _SOUND_RATE, _SOUND_RATE * seconds)


def _checking_examples(folder: Path, count: int) -> Callable[[], object]:
    data = folder / f"examples-{count}"
    data.mkdir(exist_ok=True)
    for number in range(count):
        _noise(128, 128, number).save(data / f"{number}.png")
    checkpoint = Estimator.of("mini", None).checkpoint
    settings = settings_for(checkpoint, {"instance_prompt": "a red cube"})
    return partial(read_data_set, data, folder / "run", checkpoint, settings)


def _captioned_files(folder: Path, count: int) -> Callable[[], object]:
    inputs = folder / f"inputs-{count}"
    inputs.mkdir(exist_ok=True)
    for number in range(count):
        _noise(16, 16, number).save(inputs / f"{number}.png")
        (inputs / f"{number}.txt").write_text(f"a cube {number}")
    return partial(load_jobs, each=inputs)


def _tiny_images(count: int) -> dict[str, Any]:
    return {"prompt_template": "a cube {number}", "grid": {"number": range(count)}, "size": "16x16", "steps": 1}


def _rendering(folder: Path, count: int, **options: Any) -> Callable[[], object]:
    return partial(render_batch, _tiny_images(count), folder / uuid4().hex, progress=False, **options)


def _curating(folder: Path, count: int) -> Callable[[], object]:
    """The judge rejects 15% of the samples."""
    rng = np.random.default_rng(0)
    return _rendering(folder, count, judge=lambda images, prompts: rng.random(len(images)), min_score=0.15, attempts=4)


def _scoring_again(folder: Path, count: int) -> Callable[[], object]:
    """Each judge differs from the last by the time that it holds."""
    batch, now = folder / f"images-{count}", time.time()
    render = partial(render_batch, _tiny_images(count), batch, progress=False)
    render()
    return partial(render, judge=lambda images, prompts: [now] * len(images))


def _exporting(folder: Path, format: str, count: int) -> Callable[[], object]:
    if format == "lerobot":
        (actions := folder / "actions.json").write_text(json.dumps([[1, 0]] * 4))
        batch, model, jobs = "episodes", "mini-world", {"prompt": "a red cube", "actions": actions, "count": count}
    else:
        batch, model, jobs = "images", "mini", _tiny_images(count)
    report = render_batch(jobs, folder / f"{batch}-{count}", model, progress=False)
    options: dict[str, Any] = {"split": 0.9, "split_by": "file_name" if format == "lerobot" else None}
    return partial(export_batch, report.folder, folder / "export", format, overwrite=True, progress=False, **options)


def _asking(llm: TextPipeline, count: int) -> Callable[[], object]:
    llm.clear_cache()
    judge = Judge.from_pretrained(llm, ask=[f"Are there {number} cubes?" for number in range(count)])
    return partial(judge, _noise(256, 256), "a cube")


def report_data_sets(folder: Path, llm: TextPipeline) -> None:
    _report("captioned files for --each", 1000, partial(_captioned_files, folder))
    _report("questions for an LLM judge", 3, partial(_asking, llm))
    _report("images in a batch", 500, partial(_rendering, folder))
    _report("images in a curated batch", 500, partial(_curating, folder))
    _report("samples scored again", 500, partial(_scoring_again, folder))
    for format, count in {"webdataset": 500, "parquet": 500, "lerobot": 10}.items():
        _report(f"samples exported as {format}", count, partial(_exporting, folder, format))


def _writing_json(llm: TextPipeline, count: int) -> Callable[[], object]:
    properties = {f"field_{number}": {"type": "integer"} for number in range(count)}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return partial(llm, "A record:", json_schema=schema, max_new_tokens=8)


def _reading_images(llm: TextPipeline, count: int) -> Callable[[], object]:
    llm.clear_cache()
    content = [{"type": "image", "image": _noise(256, 256, number)} for number in range(count)]
    return partial(llm, [{"role": "user", "content": content}], max_new_tokens=1)


def _calling_tools(llm: TextPipeline, tools: int = 1, tokens: int = 8) -> Callable[[], object]:
    """With its end token forbidden, the model makes one call after another. Fresh names keep every cache cold."""
    parameters = {"type": "object", "properties": {"hand": {"enum": ["left", "right"]}}, "required": ["hand"]}
    schemas = [{"name": f"grip_{uuid4().hex[:4]}_{number}", "parameters": parameters} for number in range(tools)]
    settings = {"tool_choice": "required", "max_new_tokens": tokens, "forbidden_token_ids": llm.tokenizer.eos_token_id}
    return partial(llm, [{"role": "user", "content": "Pick up the cube."}], tools=schemas, **settings)


def _report_tools(folder: Path) -> None:
    write_tool_caller(folder)
    llm = TextPipeline.from_pretrained(folder)
    _report("tools", 12, partial(_calling_tools, llm))
    _report("tokens of tool calls", 400, lambda count: _calling_tools(llm, tokens=count))


def _uploading(client: TestClient, pixels: int) -> Callable[[], object]:
    file = io.BytesIO()
    _noise(1024, pixels // 1024).save(file, "PNG")
    fields = {"prompt": "a red cube", "size": "128x128", "strength": "0.5"}
    return lambda: client.post("/v1/images/edits", data=fields, files={"image": file.getvalue()}).raise_for_status()


def main(folder: Path) -> None:
    images = Cosmos3ImagePipeline.from_pretrained("mini")
    images.set_progress_bar_config(disable=True)
    images.sessions.limit(max_bytes=0)
    videos = Cosmos3VideoPipeline.from_pipe(images)

    def draw(**arguments: Any) -> Callable[[], object]:
        pipeline: Any = videos if "num_frames" in arguments else images
        return lambda: pipeline(**{"prompt": "a red cube"} | arguments)

    _report("prompt characters", 7000, lambda count: draw(prompt=("a red cube " * count)[:count]))
    _report("pixels", 128 * 128, lambda count: draw(height=128, width=count // 128))
    _report("frames", 9, lambda count: draw(num_frames=count, num_inference_steps=4, save_to=folder / "a.mp4"))
    _report("steps", 35, lambda count: draw(num_inference_steps=count))
    _report("samples", 4, lambda count: draw(num_images_per_prompt=count))
    for suffix in _JOB_FILES:
        _report(f"jobs in a .{suffix} file", 10_000, partial(_reading, folder / f"jobs.{suffix}"))

    _report("pixels in a masked image", 1024 * 1024, lambda count: draw(**_masked_image(count)))
    start = [Image.new("RGB", (128, 128))] * 2
    extend = partial(videos.extend, start, "a red cube", num_inference_steps=2, save_to=folder / "a.mp4")
    _report("frames added to a video", 7, lambda count: partial(extend, num_frames=count))
    _report("seconds of audio", 8, partial(_reading_audio, folder / "a.wav"))
    _report("training examples", 200, partial(_checking_examples, folder))
    with TestClient(build_app(images)) as client:
        _report("pixels in an uploaded image", 1024 * 1024, partial(_uploading, client))

    report_plans_and_worlds(folder, images)

    write_vision_model(folder / "llm")
    llm = TextPipeline.from_pretrained(folder / "llm")
    _report("properties in a schema", 100, partial(_writing_json, llm))
    _report("images in a chat", 6, partial(_reading_images, llm))
    report_data_sets(folder, llm)
    _report_tools(folder / "caller")


if __name__ == "__main__":
    with TemporaryDirectory() as place, warnings.catch_warnings(action="ignore"):
        main(Path(place))
