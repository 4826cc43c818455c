"""Scores a setting on some prompts, by its forward passes and its distance from the exact results."""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from statistics import mean
from time import perf_counter
from typing import Any, TypedDict

import numpy as np
import torch
from skimage.metrics import mean_squared_error, structural_similarity
from torch import Tensor
from tqdm.auto import tqdm

from omni_pipelines.apps.tuner.candidates import Candidate

IDENTICAL = 100.0  # dB: stands for infinity, which neither JSON nor a plot can hold


@dataclass(frozen=True)
class Score:
    passes: float  # for each sample
    speedup: float
    mean_psnr: float
    psnr: float  # of the worst prompt
    ssim: float  # of the worst prompt
    stills: list[Tensor]  # each prompt's last frame

    def __str__(self) -> str:
        quality = f"PSNR {self.mean_psnr:.1f} dB in the mean and {self.psnr:.1f} at worst, SSIM {self.ssim:.4f}"
        return f"{self.passes:.1f} passes, {quality}"


class Sample(TypedDict):
    frames: Tensor  # uint8 [frames, height, width, 3]
    signals: list[Tensor]  # its audio and its predicted actions, if it has them
    passes: float
    seconds: float


class Bench:
    """Renders prompts one at a time from fixed seeds. What it has measured is kept in `store`, under its `name`."""

    def __init__(
        self,
        name: str,
        pipeline: Any,
        prompts: Sequence[Any],
        arguments: Mapping[str, Any],
        store: MutableMapping[str, Any],
        run_exact: Callable[[int], Any] | None = None,
    ) -> None:
        """`run_exact` makes the exact output of a prompt, by its index, in place of the plain call."""
        self.name, self.prompts, self.store = name, prompts, store
        self.pipeline = type(pipeline).from_pipe(pipeline)
        self.pipeline.set_progress_bar_config(disable=True)
        self.arguments = dict(arguments)
        self.chunks = pipeline.plan(prompts[0], **arguments).chunks
        for index in self._indexes("exact"):
            if (key := f"{name} {index}") not in store:
                store[key] = self._sample(run_exact or self._caller(self.arguments), index)

    def exact(self, index: int) -> Sample:
        return self.store[f"{self.name} {index}"]

    def score(self, candidate: Candidate) -> Score:
        if (key := f"{self.name} {candidate}") not in self.store:
            self.store[key] = vars(self._measure(candidate))
        return Score(**self.store[key])

    def _measure(self, candidate: Candidate) -> Score:
        step_cache = candidate.step_cache
        arguments = self.arguments | {"step_cache": step_cache}
        if step_cache["method"] == "steps":  # It only sets defaults, which given values would override.
            arguments |= {"sigmas": None, **step_cache["settings"]}
        rows, stills = [], []
        for index in self._indexes(str(candidate)):
            sample, exact = self._sample(self._caller(arguments), index), self.exact(index)
            similarity = ssim(sample["frames"].numpy(), exact["frames"].numpy())
            rows.append(
                (sample["passes"], exact["seconds"], sample["seconds"], _lowest_psnr(sample, exact), similarity)
            )
            stills.append(sample["frames"][-1].clone())
        passes, exact_seconds, seconds, psnrs, ssims = zip(*rows, strict=True)
        return Score(mean(passes), sum(exact_seconds) / sum(seconds), mean(psnrs), min(psnrs), min(ssims), stills)

    def _indexes(self, description: str) -> Any:
        return tqdm(range(len(self.prompts)), description, leave=False, disable=None)

    def _caller(self, arguments: dict[str, Any]) -> Callable[[int], Any]:
        return lambda index: self.pipeline(self.prompts[index], **arguments | {"seed": arguments["seed"] + index})

    def _sample(self, run: Callable[[int], Any], index: int) -> Sample:
        started = perf_counter()
        output = run(index)
        seconds = perf_counter() - started
        pixels = (255 * output[0]).round().astype(np.uint8)
        signals = [torch.as_tensor(output[name]).cpu() for name in ("audio", "actions") if name in output]

        # cache-dit runs the first layers of a pass that it skips.
        first_layers = (output.cache or {}).get("settings", {}).get("Fn_compute_blocks", 0)
        partly_run = output.stats.passes_skipped * first_layers / self.pipeline.transformer.spec.num_hidden_layers
        passes = (output.stats.passes_run + partly_run) / self.chunks
        frames = torch.from_numpy(pixels.reshape(-1, *pixels.shape[-3:]))
        return Sample(frames=frames, signals=signals, passes=passes, seconds=seconds)


def _lowest_psnr(sample: Sample, exact: Sample) -> float:
    """Of the frames, the audio and the actions. The peak of the last two is the range of the exact values."""
    psnrs = [psnr(sample["frames"].numpy(), exact["frames"].numpy())]
    for signal, reference in zip(sample["signals"], exact["signals"], strict=True):
        psnrs.append(psnr(signal.numpy(), reference.numpy(), peak=float(reference.max() - reference.min()) or 1))
    return min(psnrs)


def psnr(values: np.ndarray, reference: np.ndarray, peak: float = 255) -> float:
    error = np.mean([mean_squared_error(a, b) for a, b in zip(values, reference, strict=True)])
    return min(IDENTICAL, float(10 * np.log10(peak**2 / error))) if error else IDENTICAL


def ssim(video: np.ndarray, reference: np.ndarray) -> float:
    """Both are uint8 [frames, height, width, 3]."""
    frames = zip(video, reference, strict=True)
    return float(np.mean([structural_similarity(a, b, channel_axis=-1, data_range=255) for a, b in frames]))
