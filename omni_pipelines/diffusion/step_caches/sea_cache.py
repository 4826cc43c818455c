"""SeaCache (arXiv 2602.18993): skips the generation tower while the noise-filtered latents barely change.

A skipped pass adds a residual from earlier full passes to its input. The residual covers all layers and the final norm.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

import torch
from diffusers import SeaCacheConfig
from torch import Tensor

from omni_models.cosmos3.inputs import Branch
from omni_models.cosmos3.stack_input import StackInput
from omni_models.cosmos3.transformer import Cosmos3VFMTransformer
from omni_models.layers.tensors import join
from omni_pipelines.diffusion.step_caches.predictor import Predictor, Step, Tower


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
    residuals: list[tuple[int, Tensor]] = field(default_factory=list)  # (step, residual) of the last full passes

    def predict(self, step: int) -> Tensor:
        """Extrapolates the residual linearly to `step`. A single stored residual is reused as it is."""
        older_step, older = self.residuals[0]
        newer_step, newer = self.residuals[-1]
        if older is newer:
            return newer
        ahead = (step - newer_step) / (newer_step - older_step)
        return newer + (newer - older) * ahead


class SeaCache(Predictor):
    def __init__(self, model: Cosmos3VFMTransformer, config: SeaCacheConfig) -> None:
        super().__init__(model)
        self.config = config
        self.dtype = model.dtype
        self.signal: Tensor | None = None
        self.rows: dict[tuple[int, int], _Row] = defaultdict(_Row)

    def __call__(self, branches: Sequence[Branch], step: Step, tower: Tower) -> list[list[Tensor | None]]:
        moving = [segment for segment in branches[0].segments if segment.kind == "vision" and segment.noisy_runs]
        if not moving:  # Inverse dynamics denoises no vision latents, so there is no signal to measure.
            return super().__call__(branches, step, tower)
        (picture,) = moving
        before = self.signal
        now = signal_of(picture.latents.to(self.dtype), step.sigma, self.config.power_exp)
        self.signal = now

        @cache
        def distances() -> list[float]:
            """Each sample's relative L1 change. This reads from the device: once a step, and only if a row may skip."""
            assert before is not None
            change = (now - before).abs().flatten(1).mean(1)
            magnitude = before.abs().flatten(1).mean(1)
            own = (change / (magnitude + 1e-16)).tolist()
            return self.model.ranks.first_ranks(own) if self.model.ranks else own

        rows = []
        due = []  # for each branch, the samples that need a full pass
        for branch in branches:
            branch_rows = [self.rows[id(branch.cache), sample] for sample in range(len(now))]
            rows.append(branch_rows)
            due.append([n for n, row in enumerate(branch_rows) if not self._skips(row, step, distances, n)])
        return self.model(
            branches,
            step.timestep,
            quantized_matmuls=self.is_quantized(step),
            stack=partial(self._stack, tower, rows, due, step.number),
        )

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

    def _stack(
        self, tower: Tower, rows: list[list[_Row]], due: list[list[int]], step: int, inputs: StackInput
    ) -> Tensor:
        """Sends the rows that are due to the tower, and predicts the others. Both lists have an entry per branch."""
        computed: Iterator[Tensor] = iter(())
        if any(due):
            selected = inputs.select(due)
            computed = iter(selected.per_sample(tower(selected)))
        embedded = iter(inputs.per_sample(inputs.hidden_states))

        outputs = []
        for branch_rows, due_samples in zip(rows, due, strict=True):
            for sample, row in enumerate(branch_rows):
                hidden_states = next(embedded)
                if sample in due_samples:
                    output = next(computed)
                    row.residuals.append((step, output - hidden_states))
                    kept = self.config.residual_order + 1
                    del row.residuals[:-kept]
                else:
                    output = hidden_states + row.predict(step)
                outputs.append(output)
        return join(outputs)
