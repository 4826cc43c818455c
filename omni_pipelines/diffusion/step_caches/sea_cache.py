"""SeaCache (arXiv 2602.18993): skips the generation tower while the noise-filtered latents barely change.

A skipped pass adds a residual from earlier full passes to its input. The residual covers all layers and the final norm.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import torch
from diffusers import SeaCacheConfig
from torch import Tensor

from omni_models.cosmos3.transformer import Cosmos3VFMTransformer
from omni_pipelines.diffusion.step_caches.base import Step, StepCache


def signal_of(latents: Tensor, sigma: float, power: float) -> Tensor:
    """Applies a Wiener filter for a power-law spectrum to [batch, channels, frames, height, width]."""
    sigma = min(max(sigma, 1e-6), 1 - 1e-6)
    grid = latents.shape[2:]
    gain = torch.ones((), device=latents.device)
    for size in grid:
        noise_to_signal = sigma**2 * torch.fft.fftfreq(size, device=latents.device).abs() ** power
        along_axis = 1 / ((1 - sigma) ** 2 + noise_to_signal + 1e-16 * sigma**2)
        gain = gain[..., None] * (along_axis / along_axis.mean())
    spectrum = torch.fft.rfftn(latents.float(), dim=(2, 3, 4))
    filtered = torch.fft.irfftn(spectrum * gain[..., : spectrum.shape[-1]], grid, dim=(2, 3, 4))
    return filtered.to(latents.dtype).float()


@dataclass
class _Row:
    """One sample under one branch."""

    last_step: int | None = None
    distance: float = 0.0  # accumulated since its last full pass
    skips: int = 0  # consecutive skipped steps
    residuals: dict[int, Tensor] = field(default_factory=dict)  # of the last full passes, by their step

    def predict(self, step: int) -> Tensor:
        """Extrapolates the residual linearly to `step`. A single stored residual is reused as it is."""
        older_step, newer_step = min(self.residuals), max(self.residuals)
        older, newer = self.residuals[older_step], self.residuals[newer_step]
        if older is newer:
            return newer
        ahead = (step - newer_step) / (newer_step - older_step)
        return newer + (newer - older) * ahead


class SeaCache(StepCache):
    config: SeaCacheConfig

    def __init__(self, model: Cosmos3VFMTransformer, config: SeaCacheConfig) -> None:
        self.config = config
        self.dtype, self.ranks = model.dtype, model.ranks
        self.signal: Tensor | None = None
        self.rows: dict[tuple[int, int], _Row] = defaultdict(_Row)

    def rows_to_compute(self, step: Step) -> list[bool]:
        moving = [segment for segment in step.branches[0].segments if segment.kind == "vision" and segment.noisy_runs]
        if not moving:  # Inverse dynamics denoises no vision latents, so there is no signal to measure.
            return super().rows_to_compute(step)
        (target,) = moving
        before = self.signal
        now = signal_of(target.latents.to(self.dtype), step.sigma, self.config.power_exp)
        self.signal = now

        @cache
        def distances() -> list[float]:
            """Each sample's relative L1 change. This reads from the device: once a step, and only if a row may skip."""
            assert before is not None
            change = (now - before).abs().flatten(1).mean(1)
            magnitude = before.abs().flatten(1).mean(1)
            own = (change / (magnitude + 1e-16)).tolist()
            return self.ranks.broadcast(own) if self.ranks else own

        return [not self._skips(row, step, distances, sample) for sample, row in self._rows_of(step)]

    def fill_skipped(self, step: Step, inputs: list[Tensor], computed: list[Tensor]) -> list[Tensor]:
        results = iter(computed)
        outputs = []
        for (_, row), hidden_states in zip(self._rows_of(step), inputs, strict=True):
            if row.skips:
                outputs.append(hidden_states + row.predict(step.number))
                continue
            outputs.append(next(results))
            row.residuals[step.number] = outputs[-1] - hidden_states
            if len(row.residuals) > self.config.residual_order + 1:
                del row.residuals[min(row.residuals)]
        return outputs

    def _rows_of(self, step: Step) -> list[tuple[int, _Row]]:
        """Each row's sample and history."""
        keys = [(id(branch.cache), sample) for branch in step.branches for sample in range(branch.batch)]
        return [(sample, self.rows[branch, sample]) for branch, sample in keys]

    def _skips(self, row: _Row, step: Step, distances: Callable[[], list[float]], sample: int) -> bool:
        config = self.config
        if row.last_step != step.number - 1:  # This is its first step, or its branch was inactive on the last one.
            row.residuals.clear()
        row.last_step = step.number
        in_cached_range = config.retention_steps <= step.number < step.total - config.cache_end_steps
        at_skip_limit = config.max_consecutive_cached > 0 and row.skips >= config.max_consecutive_cached
        if row.residuals and in_cached_range and not at_skip_limit:
            row.distance += distances()[sample]
            if row.distance < config.threshold:
                row.skips += 1
                self.skipped += 1
                return True
        row.distance = 0.0
        row.skips = 0
        return False
