"""SeaCache (arXiv 2602.18993): skip the generation tower while the latents' signal, seen past the noise, barely moves.

A skipped pass adds to its input the residual of earlier full ones, which spans the layers and the final norm.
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
    """[batch, channels, frames, height, width] through a Wiener filter for signal with a power-law spectrum."""
    sigma, grid = min(max(sigma, 1e-6), 1 - 1e-6), latents.shape[2:]
    gain = torch.ones((), device=latents.device)
    for size in grid:
        noise_to_signal = sigma**2 * torch.fft.fftfreq(size, device=latents.device).abs() ** power
        along_axis = 1 / ((1 - sigma) ** 2 + noise_to_signal + 1e-16 * sigma**2)
        gain = gain[..., None] * (along_axis / along_axis.mean())
    spectrum = torch.fft.rfftn(latents.float(), dim=(2, 3, 4))
    return torch.fft.irfftn(spectrum * gain[..., : spectrum.shape[-1]], grid, dim=(2, 3, 4)).to(latents.dtype).float()


@dataclass
class _Row:
    """One sample under one branch."""

    last_step: int | None = None
    distance: float = 0.0  # since its last full pass
    skips: int = 0
    residuals: list[tuple[int, Tensor]] = field(default_factory=list)  # (step, residual) of the last full passes

    def predict(self, step: int) -> Tensor:
        (older_step, older), (newer_step, newer) = self.residuals[0], self.residuals[-1]
        return newer if older is newer else newer + (newer - older) * ((step - newer_step) / (newer_step - older_step))


class SeaCache(Predictor):
    def __init__(self, model: Cosmos3VFMTransformer, config: SeaCacheConfig) -> None:
        super().__init__(model)
        self.config, self.dtype = config, model.dtype
        self.signal: Tensor | None = None
        self.rows: dict[tuple[int, int], _Row] = defaultdict(_Row)

    def __call__(self, branches: Sequence[Branch], step: Step, tower: Tower) -> list[list[Tensor | None]]:
        moving = [segment for segment in branches[0].segments if segment.kind == "vision" and segment.noisy_runs]
        if not moving:  # inverse dynamics: there is no picture to watch
            return super().__call__(branches, step, tower)
        (picture,) = moving
        before, now = self.signal, signal_of(picture.latents.to(self.dtype), step.sigma, self.config.power_exp)
        self.signal = now

        @cache
        def distances() -> list[float]:
            """The step's one read from the device, made only if some row may skip."""
            assert before is not None
            own = ((now - before).abs().flatten(1).mean(1) / (before.abs().flatten(1).mean(1) + 1e-16)).tolist()
            return self.model.ranks.first_ranks(own) if self.model.ranks else own

        rows = [[self.rows[id(branch.cache), sample] for sample in range(len(now))] for branch in branches]
        due = [[n for n, row in enumerate(group) if not self._skips(row, step, distances, n)] for group in rows]
        return self.model(
            branches,
            step.timestep,
            fp8_products=self.uses_fp8(step),
            stack=partial(self._stack, tower, rows, due, step.number),
        )

    def _skips(self, row: _Row, step: Step, distances: Callable[[], list[float]], sample: int) -> bool:
        config = self.config
        if row.last_step != step.number - 1:  # its first step, or its branch sat some out
            row.residuals.clear()
        row.last_step = step.number
        may_skip = row.residuals and config.retention_steps <= step.number < step.total - config.cache_end_steps
        if may_skip and not 0 < config.max_consecutive_cached <= row.skips:
            row.distance += distances()[sample]
            if row.distance < config.threshold:
                row.skips, self.skipped = row.skips + 1, self.skipped + 1
                return True
        row.distance, row.skips = 0.0, 0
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
                    del row.residuals[: -1 - self.config.residual_order]
                else:
                    output = hidden_states + row.predict(step)
                outputs.append(output)
        return join(outputs)
