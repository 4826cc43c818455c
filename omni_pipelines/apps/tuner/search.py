"""Finds the fastest way to stay above a quality floor: SeaCache, cache-dit, or simply fewer steps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np
from diffusers import SeaCacheConfig
from skimage.metrics import structural_similarity

from omni_pipelines.diffusion.step_caches.config import CacheDitConfig, FewerSteps, StepCacheConfig, load_cache_dit
from omni_pipelines.diffusion.step_caches.registration import has_cache_dit

IDENTICAL = 100.0  # dB: stands for infinity, which neither JSON nor a plot can hold


@dataclass(frozen=True)
class Candidate:
    method: str
    label: str
    choice: StepCacheConfig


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
    check_prompts: Sequence[Any]
    references: list[np.ndarray]  # their last frames without a cache


def candidates(steps: int, layers: int) -> list[Candidate]:
    found = [
        Candidate("SeaCache", f"{threshold:g}/{most}", SeaCacheConfig(threshold, max_consecutive_cached=most))
        for threshold, most in ((0.1, 2), (0.25, 2), (0.25, 4), (0.5, 2), (0.5, 4), (1.0, 4))
    ]
    if has_cache_dit() and layers > 1:
        library = load_cache_dit()
        shared = {"Fn_compute_blocks": max(1, layers // 8), "max_warmup_steps": max(2, steps // 8)}
        for threshold in (0.08, 0.16, 0.32):
            config = library.DBCacheConfig(**shared, residual_diff_threshold=threshold, max_continuous_cached_steps=3)
            taylor = CacheDitConfig(config, library.TaylorSeerCalibratorConfig())
            found.append(Candidate("cache-dit", f"{threshold:g}", CacheDitConfig(config)))
            found.append(Candidate("cache-dit + TaylorSeer", f"{threshold:g}", taylor))
    step_counts = {round(steps * share) for share in (0.8, 0.65, 0.5, 0.4, 0.3)}
    fewer = sorted(step_counts - {0, steps}, reverse=True)
    return found + [Candidate("fewer steps", str(count), FewerSteps(count)) for count in fewer]


class Bench:
    """Renders prompts one at a time from fixed seeds, first without a cache and then with each one to score."""

    def __init__(self, pipeline: Any, prompts: Sequence[Any], arguments: Mapping[str, Any], first_seed: int) -> None:
        self.pipeline = pipeline
        self.prompts = prompts
        self.arguments = dict(arguments)
        self.first_seed = first_seed
        self.clips, self.seconds = self._render(self.arguments)

    def score(self, choice: StepCacheConfig) -> Score:
        overrides = vars(choice) if isinstance(choice, FewerSteps) else {}
        self.pipeline.enable_cache(choice)
        try:
            clips, seconds = self._render(self.arguments | overrides)
        finally:
            self.pipeline.disable_cache()
        pairs = list(zip(clips, self.clips, strict=True))
        worst_psnr = min(psnr(clip, reference) for clip, reference in pairs)
        worst_ssim = min(ssim(clip, reference) for clip, reference in pairs)
        stills = [clip[-1].copy() for clip in clips]
        return Score(self.seconds / seconds, worst_psnr, worst_ssim, stills)

    def _render(self, arguments: Mapping[str, Any]) -> tuple[list[np.ndarray], float]:
        clips = []
        seconds = 0.0
        for seed, prompt in enumerate(self.prompts, self.first_seed):
            started = perf_counter()
            pixels = self.pipeline(prompt, **arguments, seed=seed, output_type="np")[0]
            seconds += perf_counter() - started
            pixels = (255 * pixels).round().astype(np.uint8)
            clips.append(pixels.reshape(-1, *pixels.shape[-3:]))  # [frames, height, width, 3]
        return clips, seconds


def psnr(clip: np.ndarray, reference: np.ndarray) -> float:
    """Both are uint8 [frames, height, width, 3]."""
    error = np.mean([np.square(a.astype(np.float32) - b).mean() for a, b in zip(clip, reference, strict=True)])
    return float(10 * np.log10(255**2 / error)) if error else IDENTICAL


def ssim(clip: np.ndarray, reference: np.ndarray) -> float:
    frames = zip(clip, reference, strict=True)
    return float(np.mean([structural_similarity(a, b, channel_axis=-1, data_range=255) for a, b in frames]))


def tune(
    pipeline: Any, prompts: Sequence[Any], arguments: Mapping[str, Any], floor: Floor, say: Callable[[str], None]
) -> Tuning:
    """Ranks the candidates on every other prompt, and checks the fastest on the held-out ones."""
    warm_up = pipeline(prompts[0], **arguments)
    steps = warm_up.stats.steps
    layers = pipeline.transformer.spec.num_hidden_layers
    choosing = Bench(pipeline, prompts[::2], arguments, 0)
    trials = []
    for candidate in candidates(steps, layers):
        score = choosing.score(candidate.choice)
        trials.append((candidate, score))
        say(f"{candidate.method} {candidate.label}: {score}")

    checking = Bench(pipeline, prompts[1::2], arguments, len(prompts))
    checks = []
    winner = None
    for candidate, score in sorted(trials, key=lambda trial: -trial[1].speedup):
        if floor.admits(score) and score.speedup > 1.05:  # A smaller speedup is within timing noise.
            check = checking.score(candidate.choice)
            checks.append((candidate, check))
            passed = floor.admits(check)
            verdict = "passes" if passed else "fails"
            say(f"{candidate.method} {candidate.label} {verdict} its check: {check}")
            if passed:
                winner = candidate
                break
    references = [clip[-1] for clip in checking.clips]
    return Tuning(trials, checks, winner, steps, checking.prompts, references)
