"""The tuner's three files: settings, a plot of quality against passes, and images side by side."""

import json
import textwrap
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from omni_pipelines.apps.tuner.bench import Bench, Score
from omni_pipelines.apps.tuner.search import Goal, Trial, Tuning
from omni_pipelines.media.files import replacing

SETTINGS, PLOT, SHEET = "cache.json", "plot.png", "sheet.png"
_SHEET_ROWS = 6
_PANELS = {"mean_psnr": "mean PSNR (dB)", "psnr": "PSNR of the worst prompt (dB)"}
_LABELS = {
    "SeaCache": "SeaCache's threshold/most skips in a row",
    "cache-dit": "cache-dit's threshold",
    "cache-dit + TaylorSeer": "cache-dit's threshold",
    "fewer steps": "steps/shift",
    "step plan": "a plan's passes",
}


def write_report(folder: Path, tuning: Tuning, goal: Goal, title: str) -> list[Path]:
    """Writes the files and returns their paths. Without a winner, only the plot is written."""
    figures = {PLOT: _plot(tuning, goal, title)}
    if tuning.winner:
        figures[SHEET] = _sheet(tuning.held_out, tuning.winner)
    for name, figure in figures.items():
        with replacing(folder / name) as partial:
            figure.savefig(partial, dpi=110)
    if tuning.winner is None:
        return [folder / PLOT]

    winner, check = tuning.winner
    chosen = next(score for candidate, score in tuning.trials if candidate is winner)
    measured = {
        "for": title,
        "goal": vars(goal),
        "choosing": _figures(chosen),
        "checking": _figures(check) | {"speedup": round(check.speedup, 2)},
    }
    with replacing(folder / SETTINGS) as partial:
        partial.write_text(json.dumps(winner.step_cache | {"measured": measured}, indent=2) + "\n")
    return [folder / name for name in (*figures, SETTINGS)]


def _figures(score: Score) -> dict[str, float]:
    rounded = {name: round(getattr(score, name), 1) for name in ("passes", "mean_psnr", "psnr")}
    return rounded | {"ssim": round(score.ssim, 4)}


def _plot(tuning: Tuning, goal: Goal, title: str) -> Figure:
    figure = Figure((12, 5), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    methods = dict.fromkeys(candidate.method for candidate, _ in tuning.trials)
    for axes, (name, heading) in zip(panels, _PANELS.items(), strict=True):
        for method, marker in zip(methods, "os^Dv", strict=False):
            points = [(score.passes, getattr(score, name)) for one, score in tuning.trials if one.method == method]
            axes.scatter(*zip(*points, strict=True), marker=marker, label=method)
        for candidate, score in tuning.trials:
            point = score.passes, getattr(score, name)
            axes.annotate(candidate.label, point, (5, 3), textcoords="offset points", size=7)
        if tuning.winner:
            winner, check = tuning.winner
            label = f"{winner}, on the other prompts"
            axes.scatter(check.passes, getattr(check, name), 200, "black", "*", label=label)
        if goal.passes is not None:
            axes.axvline(goal.passes, color="grey", linestyle="--", linewidth=1, label="budget")
        axes.set(xlabel="forward passes", title=heading)
    if goal.passes is None:
        panels[1].axhline(goal.psnr, color="grey", linestyle="--", linewidth=1, label="floor")
    panels[1].legend(fontsize=8)
    figure.suptitle(title, parse_math=False)
    labels = dict.fromkeys(_LABELS[method] for method in methods)
    figure.supxlabel(f"Labels: {'; '.join(labels)}.", size=8)
    return figure


def _sheet(bench: Bench, check: Trial) -> Figure:
    candidate, score = check
    prompts = bench.prompts[:_SHEET_ROWS]
    height, width, _ = score.stills[0].shape
    figure = Figure((10, 0.4 + 3 * len(prompts) * height / width), layout="constrained")
    grid = figure.subplots(len(prompts), 3, squeeze=False)
    for index, (cells, prompt) in enumerate(zip(grid, prompts, strict=True)):
        reference, still = bench.exact(index)["frames"][-1].numpy(), score.stills[index].numpy()
        difference = np.minimum(8 * np.abs(still.astype(int) - reference), 255)
        for axes, pixels in zip(cells, (reference, still, difference), strict=True):
            axes.imshow(pixels)
            axes.set(xticks=[], yticks=[])
        cells[0].set_ylabel(textwrap.fill(str(prompt), 28, max_lines=3), size=8, parse_math=False)
    for axes, heading in zip(grid[0], ("exact", str(candidate), "difference × 8"), strict=True):
        axes.set_title(heading)
    return figure
