"""What a run shows of itself: validation images, and a plot of the loss."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from omni_pipelines import Cosmos3ImagePipeline
from omni_pipelines.apps.training.data_set import Sample
from omni_pipelines.apps.training.settings import TrainingSettings
from omni_pipelines.media.grid import labelled_grid


def validation_grid(pipeline: Cosmos3ImagePipeline, settings: TrainingSettings, first: Sample) -> Image.Image:
    """A row for each prompt and a column for each seed, at the size of the first sample."""
    prompts, seeds = settings.validation_prompt or [first.caption], range(settings.num_validation_images)
    size: dict[str, Any] = {"height": first.height, "width": first.width}
    cells = [pipeline(prompt, seed=seed, **size).images[0] for prompt in prompts for seed in seeds]
    return labelled_grid(cells, [f"seed {seed}" for seed in seeds], prompts)


def write_loss_plot(path: Path, losses: Sequence[float]) -> None:
    """A step's loss depends mostly on its noise levels, so only the running mean shows the trend."""
    window = max(1, len(losses) // 15)
    steps = np.arange(1, len(losses) + 1)
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(steps, losses, color="lightsteelblue", linewidth=0.8, label="Each step")
    axes.plot(steps[window - 1 :], np.convolve(losses, np.ones(window) / window, "valid"), label=f"Mean of {window}")
    axes.set(xlabel="Step", ylabel="Loss", ylim=(0, None))
    axes.legend(frameon=False)
    figure.savefig(path)
