"""Step plans on real weights, beside DPM-Solver++ and UniPC: `python -m benchmarks.step_plans_ddpm`.

google/ddpm-cifar10-32 is an unconditional U-Net that predicts noise. It uses the same fitting code as Cosmos3.
"""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import torch
import tyro
from diffusers import DDPMScheduler, DPMSolverMultistepScheduler, UNet2DModel, UniPCMultistepScheduler
from torch import Tensor

from omni_pipelines.diffusion.step_plans.fitting import choose_steps, fit_jump
from omni_pipelines.diffusion.step_plans.jumps import History, weighted_sum
from omni_pipelines.diffusion.step_plans.traces import Trace, Tracer, gram_of, sketch

MODEL = "google/ddpm-cifar10-32"
_SPACINGS = {"linspace": {}, "Karras": {"use_karras_sigmas": True}}

Weights = Callable[[int, list[Tensor]], list[float]]  # of a jump, from its number and its terms


class Sampler:
    def __init__(self, exact_steps: int) -> None:
        self.unet = UNet2DModel.from_pretrained(MODEL)
        self.config = DDPMScheduler.load_config(MODEL)
        self.exact_steps = exact_steps
        self.timesteps = self._solver(UniPCMultistepScheduler, exact_steps).timesteps

    def _solver(self, kind: Any, steps: int, **options: Any) -> Any:
        solver = kind.from_config(self.config, timestep_spacing="linspace", **options)
        solver.set_timesteps(steps)
        return solver

    def solve(self, noise: Tensor, kind: Any, steps: int, **options: Any) -> tuple[Tensor, Trace]:
        solver, tracer, sample = self._solver(kind, steps, **options), Tracer(), noise
        for timestep in solver.timesteps:
            prediction = self.unet(sample, timestep).sample
            tracer.add(sample, prediction, None)
            sample = solver.step(prediction, timestep, sample).prev_sample
        return sample, tracer.finish(sample)

    def follow(self, noise: Tensor, steps: list[int], weights: Weights) -> Tensor:
        history: History[Tensor] = History()
        sample = noise
        for number, step in enumerate(steps):
            history.add(sample, self.unet(sample, self.timesteps[step]).sample, None)
            sample = weighted_sum(history.terms, weights(number, history.terms))
        return sample

    def fit(self, noise: Tensor, trace: Trace, passes: int) -> tuple[list[int], Weights]:
        steps = [step for step, _ in choose_steps([trace["gram"]], [0] * self.exact_steps, passes)]
        ends, fitted = [*steps[1:], self.exact_steps], []

        def fit_next(number: int, terms: list[Tensor]) -> list[float]:
            fitted.append(fit_jump(gram_of([*map(sketch, terms), trace["latents"][:, ends[number]]])))
            return fitted[-1]

        self.follow(noise, steps, fit_next)
        return steps, lambda number, _: fitted[number]

    def rivals(self, noise: Tensor, passes: int) -> Iterator[tuple[str, Tensor]]:
        kinds = {"DPM-Solver++": DPMSolverMultistepScheduler, "UniPC": UniPCMultistepScheduler}
        for (name, kind), order, (spacing, options) in product(kinds.items(), (2, 3), _SPACINGS.items()):
            yield f"{name}, order {order}, {spacing}", self.solve(noise, kind, passes, solver_order=order, **options)[0]


def _quality(images: Tensor, exact: Tensor) -> str:
    errors = (images.clamp(-1, 1) - exact.clamp(-1, 1)).square().flatten(1).mean(1)
    psnr = 10 * (4 / errors).log10()
    return f"mean {psnr.mean():.1f} dB, worst {psnr.min():.1f} dB"


@torch.no_grad()
def main(passes: tuple[int, ...] = (6, 10), exact_steps: int = 50, fitted: int = 8, tested: int = 12) -> None:
    """Print each method's PSNR against UniPC with `exact_steps`, on noise that the plans were not fitted on."""
    sampler = Sampler(exact_steps)
    noise = torch.randn(fitted + tested, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    for_fitting, for_testing = noise.split([fitted, tested])
    _, trace = sampler.solve(for_fitting, UniPCMultistepScheduler, exact_steps)
    exact, _ = sampler.solve(for_testing, UniPCMultistepScheduler, exact_steps)
    for budget in passes:
        steps, weights = sampler.fit(for_fitting, trace, budget)
        print(f"{budget} passes\n  step plan {steps}: {_quality(sampler.follow(for_testing, steps, weights), exact)}")
        for name, images in sampler.rivals(for_testing, budget):
            print(f"  {name}: {_quality(images, exact)}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
