"""Time and memory at ten times the usual size, on the miniatures: `python -m benchmarks.scaling`. Linux only."""

import ctypes
import gc
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.full_size import resident_mib
from omni_pipelines import Cosmos3ImagePipeline, Cosmos3VideoPipeline, load_jobs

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


def _reading(path: Path, count: int) -> Callable[[], object]:
    header, row = _JOB_FILES[path.suffix[1:]]
    path.write_text(header + "".join(map(row.format, range(count))))
    return partial(load_jobs, path)


def main(folder: Path) -> None:
    images = Cosmos3ImagePipeline.from_pretrained("mini")
    images.set_progress_bar_config(disable=True)
    images.sessions.limit(max_bytes=0)
    clips = Cosmos3VideoPipeline.from_pipe(images)

    def draw(**arguments: Any) -> Callable[[], object]:
        pipeline: Any = clips if "num_frames" in arguments else images
        return lambda: pipeline(**{"prompt": "a red cube"} | arguments)

    _report("prompt characters", 7000, lambda count: draw(prompt=("a red cube " * count)[:count]))
    _report("pixels", 128 * 128, lambda count: draw(height=128, width=count // 128))
    _report("frames", 9, lambda count: draw(num_frames=count, num_inference_steps=4, save_to=folder / "a.mp4"))
    _report("steps", 35, lambda count: draw(num_inference_steps=count))
    _report("samples", 4, lambda count: draw(num_images_per_prompt=count))
    for suffix in _JOB_FILES:
        _report(f"jobs in a .{suffix} file", 10_000, partial(_reading, folder / f"jobs.{suffix}"))


if __name__ == "__main__":
    with TemporaryDirectory() as place, warnings.catch_warnings(action="ignore"):
        main(Path(place))
