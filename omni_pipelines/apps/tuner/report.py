"""The tuner's three files: settings, a plot of speed against quality, and images side by side."""

import json
import textwrap
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from omni_pipelines.apps.tuner.search import Floor, Score, Tuning
from omni_pipelines.media.files import replacing

SETTINGS, PLOT, SHEET = "cache.json", "plot.png", "sheet.png"
_SHEET_ROWS = 6


def write_report(folder: Path, tuning: Tuning, floor: Floor, title: str) -> list[Path]:
    """Writes the files and returns their paths. Without a winner, only the plot is written."""
    figures = {PLOT: _plot(tuning, floor, title)}
    if tuning.winner:
        figures[SHEET] = _sheet(tuning)
    for name, figure in figures.items():
        with replacing(folder / name) as partial:
            figure.savefig(partial, dpi=110)
    if tuning.winner is None:
        return [folder / PLOT]
    chosen = next(score for candidate, score in tuning.trials if candidate is tuning.winner)
    measured = {
        "for": title,
        "floor": vars(floor),
        "choosing": _figures(chosen),
        "checking": _figures(tuning.checks[-1][1]),
    }
    settings = tuning.winner.step_cache | {"measured": measured}
    with replacing(folder / SETTINGS) as partial:
        partial.write_text(json.dumps(settings, indent=2) + "\n")
    return [folder / name for name in (*figures, SETTINGS)]


def _figures(score: Score) -> dict[str, float]:
    return {"speedup": round(score.speedup, 2), "psnr": round(score.psnr, 1), "ssim": round(score.ssim, 4)}


def _plot(tuning: Tuning, floor: Floor, title: str) -> Figure:
    figure = Figure((8, 5), layout="constrained")
    axes = figure.subplots()
    methods = dict.fromkeys(candidate.method for candidate, _ in tuning.trials)
    for method, marker in zip(methods, "os^D", strict=False):
        scores = [score for candidate, score in tuning.trials if candidate.method == method]
        axes.scatter([score.speedup for score in scores], [score.psnr for score in scores], marker=marker, label=method)
    for candidate, score in tuning.trials:
        axes.annotate(candidate.label, (score.speedup, score.psnr), (5, 3), textcoords="offset points", size=7)
        if candidate is tuning.winner:
            axes.scatter(score.speedup, score.psnr, 220, "none", edgecolors="black", label="chosen")
    axes.axhline(floor.psnr, color="grey", linestyle="--", linewidth=1, label="floor")
    axes.set(xlabel="times faster than without a cache", ylabel="PSNR of the worst prompt (dB)")
    axes.set_title(title, parse_math=False)
    figure.supxlabel("Labels: SeaCache's threshold/most skips in a row, cache-dit's threshold, or the steps.", size=8)
    axes.legend()
    return figure


def _sheet(tuning: Tuning) -> Figure:
    candidate, score = tuning.checks[-1]
    references = [video[-1] for video in tuning.held_out.videos]
    rows = list(zip(tuning.held_out.prompts, references, score.stills, strict=True))[:_SHEET_ROWS]
    height, width, _ = references[0].shape
    figure = Figure((10, 0.4 + 3 * len(rows) * height / width), layout="constrained")
    grid = figure.subplots(len(rows), 3, squeeze=False)
    for cells, (prompt, reference, still) in zip(grid, rows, strict=True):
        difference = np.minimum(8 * np.abs(still.astype(int) - reference), 255)
        for axes, pixels in zip(cells, (reference, still, difference), strict=True):
            axes.imshow(pixels)
            axes.set(xticks=[], yticks=[])
        cells[0].set_ylabel(textwrap.fill(str(prompt), 28, max_lines=3), size=8, parse_math=False)
    headings = ("no cache", str(candidate), "difference × 8")
    for axes, heading in zip(grid[0], headings, strict=True):
        axes.set_title(heading)
    return figure
