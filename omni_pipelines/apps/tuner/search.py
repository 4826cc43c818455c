"""Finds the fastest way to stay above a quality floor: SeaCache, cache-dit, or simply fewer steps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from time import perf_counter
from typing import Any

import numpy as np
from skimage.metrics import mean_squared_error, structural_similarity

from omni_pipelines import Cosmos3Pipeline, step_cache_settings

IDENTICAL = 100.0  # dB: stands for infinity, which neither JSON nor a plot can hold


@dataclass(frozen=True)
class Candidate:
    method: str
    label: str
    step_cache: dict[str, Any]  # as a step-cache file holds it

    def __str__(self) -> str:
        return f"{self.method} {self.label}"


@dataclass(frozen=True)
class Score:
    """Quality is that of the worst prompt, against the run without a cache."""

    speedup: float
    psnr: float
    ssim: float
    stills: list[np.ndarray]  # each prompt's last frame

    def __str__(self) -> str:
        return f"{self.speedup:.2f}x, PSNR {self.psnr:.1f} dB, SSIM {self.ssim:.4f}"


@dataclass(frozen=True)
class Floor:
    psnr: float
    ssim: float

    def admits(self, score: Score) -> bool:
        return score.psnr >= self.psnr and score.ssim >= self.ssim


@dataclass(frozen=True)
class Tuning:
    trials: list[tuple[Candidate, Score]]  # on the prompts used for ranking
    checks: list[tuple[Candidate, Score]]  # on the held-out prompts, fastest first, until one passed
    winner: Candidate | None
    steps: int
    held_out: "Bench"


def has_cache_dit() -> bool:
    return find_spec("cache_dit") is not None


def candidates(steps: int, layers: int) -> list[Candidate]:
    found = []
    for threshold, most in ((0.1, 2), (0.25, 2), (0.25, 4), (0.5, 2), (0.5, 4), (1.0, 4)):
        sea_cache = _step_cache("seacache", {"threshold": threshold, "max_consecutive_cached": most})
        found.append(Candidate("SeaCache", f"{threshold:g}/{most}", sea_cache))
    if has_cache_dit() and layers > 1:
        shared = {"Fn_compute_blocks": max(1, layers // 8), "max_warmup_steps": max(2, steps // 8)}
        for threshold in (0.08, 0.16, 0.32):
            settings = shared | {"residual_diff_threshold": threshold, "max_continuous_cached_steps": 3}
            plain = _step_cache("cache-dit", settings)
            taylor = _step_cache("cache-dit", settings, calibrator={"calibrator_type": "taylorseer"})
            found.append(Candidate("cache-dit", f"{threshold:g}", plain))
            found.append(Candidate("cache-dit + TaylorSeer", f"{threshold:g}", taylor))
    step_counts = {round(steps * share) for share in (0.8, 0.65, 0.5, 0.4, 0.3)}
    for count in sorted(step_counts - {0, steps}, reverse=True):
        found.append(Candidate("fewer steps", str(count), _step_cache("steps", {"num_inference_steps": count})))
    return found


def _step_cache(method: str, settings: Mapping[str, float], **others: Any) -> Any:
    """With its defaults filled in. That also imports cache-dit, which must not count in a candidate's time."""
    return step_cache_settings({"omni_cache": 1, "method": method, "settings": settings, **others})


class Bench:
    """Renders prompts one at a time from fixed seeds, first without a cache and then with each one to score."""

    def __init__(
        self, pipeline: Cosmos3Pipeline, prompts: Sequence[Any], arguments: Mapping[str, Any], first_seed: int
    ) -> None:
        self.pipeline = pipeline
        self.prompts = prompts
        self.arguments = dict(arguments)
        self.first_seed = first_seed
        self.videos, self.seconds = self._render(self.arguments)

    def score(self, step_cache: dict[str, Any]) -> Score:
        # The method `steps` only lowers the default, which a given number of steps would override.
        overrides = step_cache["settings"] if step_cache["method"] == "steps" else {"step_cache": step_cache}
        videos, seconds = self._render(self.arguments | overrides)
        pairs = list(zip(videos, self.videos, strict=True))
        worst_psnr = min(psnr(video, reference) for video, reference in pairs)
        worst_ssim = min(ssim(video, reference) for video, reference in pairs)
        stills = [video[-1].copy() for video in videos]
        return Score(self.seconds / seconds, worst_psnr, worst_ssim, stills)

    def _render(self, arguments: Mapping[str, Any]) -> tuple[list[np.ndarray], float]:
        videos = []
        seconds = 0.0
        for seed, prompt in enumerate(self.prompts, self.first_seed):
            started = perf_counter()
            pixels = self.pipeline(prompt, **arguments, seed=seed, output_type="np")[0]
            seconds += perf_counter() - started
            pixels = (255 * pixels).round().astype(np.uint8)
            videos.append(pixels.reshape(-1, *pixels.shape[-3:]))  # [frames, height, width, 3]
        return videos, seconds


def psnr(video: np.ndarray, reference: np.ndarray) -> float:
    """Both are uint8 [frames, height, width, 3]."""
    error = np.mean([mean_squared_error(a, b) for a, b in zip(video, reference, strict=True)])
    return float(10 * np.log10(255**2 / error)) if error else IDENTICAL


def ssim(video: np.ndarray, reference: np.ndarray) -> float:
    frames = zip(video, reference, strict=True)
    return float(np.mean([structural_similarity(a, b, channel_axis=-1, data_range=255) for a, b in frames]))


def tune(
    pipeline: Cosmos3Pipeline,
    prompts: Sequence[Any],
    arguments: Mapping[str, Any],
    floor: Floor,
    say: Callable[[str], None],
) -> Tuning:
    """Ranks the candidates on every other prompt, and checks the fastest on the held-out ones."""
    steps = pipeline(prompts[0], **arguments).stats.steps  # This call also warms up.
    choosing = Bench(pipeline, prompts[::2], arguments, 0)
    trials = []
    for candidate in candidates(steps, pipeline.transformer.spec.num_hidden_layers):
        score = choosing.score(candidate.step_cache)
        trials.append((candidate, score))
        say(f"{candidate}: {score}")

    held_out = Bench(pipeline, prompts[1::2], arguments, len(prompts))
    checks = []
    for candidate, score in sorted(trials, key=lambda trial: -trial[1].speedup):
        if floor.admits(score) and score.speedup > 1.05:  # A smaller speedup is within timing noise.
            check = held_out.score(candidate.step_cache)
            checks.append((candidate, check))
            say(f"{candidate} {'passes' if floor.admits(check) else 'fails'} its check: {check}")
            if floor.admits(check):
                return Tuning(trials, checks, candidate, steps, held_out)
    return Tuning(trials, checks, None, steps, held_out)
