"""The `batch` row: 200 `mini` images to PNG files, against a loop over diffusers' pipeline."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import diffusers
import numpy as np
import torch
from PIL import Image

from benchmarks.comparison import compare
from mini.evaluate import held_out
from omni_models.loading.files import BUILTIN
from omni_pipelines import Cosmos3ImagePipeline, render_batch

COUNT = 200


def batch_row(repeats: int) -> bool:
    ours = Cosmos3ImagePipeline.from_pretrained("mini")
    theirs = diffusers.Cosmos3OmniPipeline.from_pretrained(BUILTIN / "mini", dtype=torch.float32)
    theirs.set_progress_bar_config(disable=True)
    names = ("height", "width", "num_inference_steps", "guidance_scale", "add_resolution_template")
    settings = {name: ours.default_arguments()[name] for name in names}
    prompts = [prompt for pair in zip(*(held_out(COUNT // 2, n) for n in (1, 2)), strict=True) for prompt, _ in pair]

    def here(count: int, folder: Path) -> None:
        ours.sessions.clear()
        jobs = [{"name": f"{n:03}", "prompt": prompts[n], "seed": n, "recipe": "diffusers"} for n in range(count)]
        render_batch([job | settings for job in jobs], folder, ours, progress=False)

    def there(count: int, folder: Path) -> None:
        for n in range(count):
            video = theirs(prompts[n], num_frames=1, generator=torch.Generator().manual_seed(n), **settings).video
            video[0].save(folder / f"{n:03}.png")

    _images(here, 2), _images(there, 2)
    result = compare(partial(_images, here, COUNT), partial(_images, there, COUNT), repeats)
    print(result)
    return result.error < 1e-3  # a few pixels round to the next of 256 levels


def _images(render: Callable[[int, Path], Any], count: int) -> torch.Tensor:
    """Reading the files back is timed too, on both sides."""
    with TemporaryDirectory() as folder:
        render(count, Path(folder))
        return torch.from_numpy(np.stack([np.asarray(Image.open(path)) for path in sorted(Path(folder).glob("*.png"))]))
