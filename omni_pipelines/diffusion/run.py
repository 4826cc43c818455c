"""One request on its way from noise. Modes differ only in the segments and guides that they put in it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

import torch
from torch import Tensor

from omni_models.cosmos3.inputs import Branch
from omni_models.cosmos3.transformer import Cosmos3VFMTransformer
from omni_pipelines.diffusion.guidance import Guide, Velocities, guided, no_longer_than
from omni_pipelines.diffusion.sampling import Sampling, checked_latents
from omni_pipelines.diffusion.step_caches.choices import new_predictor
from omni_pipelines.diffusion.step_caches.predictor import Step, Tower
from omni_pipelines.diffusion.track import Source, Track
from omni_pipelines.spec.requests import Request


class Run:
    """Owns the latents, the schedulers and the step cache's history. Only its caller's thread ever touches it.

    A step is `advance(predict(branches(), tower))`, followed by `call_back()`. `Engine.denoise` repeats that until
    the run is `done`.

    Args:
        model: The transformer, with this call's adapters.
        main: The prompts' branch. Its segments hold the starting latents.
        guides: The branches to steer away from, in the order in which they apply. The text's comes last.
        sources: For a run that redraws, what each segment starts from.
    """

    def __init__(
        self,
        request: Request,
        sampling: Sampling,
        model: Cosmos3VFMTransformer,
        main: Branch,
        guides: Sequence[Guide],
        sources: Sequence[Source | None] = (),
    ) -> None:
        self.request, self.sampling, self.model = request, sampling, model
        self.main, self.guides = main, guides
        self._predictor = new_predictor(model, sampling.step_cache)
        self._tracks = [
            Track(segment, sampling.new_scheduler(), sampling.noise.generator, source)
            for segment, source in zip_longest(main.segments, sources)
        ]
        # Controls are vision segments too, and come first. Callbacks see the last one, which is the picture.
        last_vision = max(index for index, segment in enumerate(main.segments) if segment.kind == "vision")
        self._picture = self._tracks[last_vision]

        scheduler = self._picture.scheduler
        skipped = request.skipped_steps * getattr(scheduler, "order", 1)
        timesteps = scheduler.timesteps[skipped:]
        self.times: list[float] = timesteps.tolist()
        self._timesteps: Sequence[Tensor] = timesteps.unbind()
        self._device_timesteps = timesteps.to(sampling.noise.device, torch.float32).split(1)
        self._sigmas: list[float] = scheduler.sigmas[skipped:].tolist()
        if skipped:
            for track in self._tracks:
                track.skip_to(skipped, self._sigmas[0])
        self._steps_taken = 0
        self._scales: dict[int, float] = {}  # of the guides in the current step, by their place
        sampling.steering.scheduler = scheduler
        sampling.steering.num_timesteps = len(self.times)

    @property
    def done(self) -> bool:
        return self._steps_taken == len(self.times) or self.sampling.steering.interrupt

    @property
    def latents(self) -> list[Tensor]:
        """One tensor for each segment of the main branch."""
        return [track.latents for track in self._tracks]

    def branches(self) -> dict[int, Branch]:
        """What the next step needs, at the current latents. The main branch has place 0, and the guides follow."""
        self.request.stop_if_cancelled()
        self._scales = {}
        for place, guide in enumerate(self.guides, 1):
            scale = self.sampling.steering.guidance_scale if guide.scale is None else guide.scale
            assert scale is not None
            if scale != 1 and self.request.rules.within(guide.interval, self.times[self._steps_taken]):
                self._scales[place] = float(scale)
            if scale < 1 and guide.require_safe is not None:
                guide.require_safe()
        active = {0: self.main} | {place: self.guides[place - 1].branch for place in self._scales}
        return {place: _at_latents(branch, self.latents) for place, branch in active.items()}

    def predict(self, branches: Sequence[Branch], tower: Tower) -> list[Velocities]:
        """Each branch's velocities. The step cache, if there is one, keeps some rows from going to the `tower`."""
        number, stats = self._steps_taken, self.sampling.stats
        step = Step(number, len(self.times), self._sigmas[number], self._device_timesteps[number])
        skipped_before = self._predictor.skipped
        velocities = self._predictor(branches, step, tower)

        skipped = self._predictor.skipped - skipped_before
        stats.steps += 1
        stats.passes_run += sum(branch.batch for branch in branches) - skipped
        stats.passes_skipped += skipped
        return velocities

    def advance(self, velocities: Sequence[Velocities]) -> None:
        """Takes the step, given the velocities of what `branches` asked for."""
        timestep = self._timesteps[self._steps_taken]
        for track, velocity in zip(self._tracks, self._guided(velocities), strict=True):
            if velocity is not None:
                track.step(velocity, timestep, self._sigmas[self._steps_taken])
        self.sampling.steering.current_timestep = timestep
        self._steps_taken += 1

    def _guided(self, velocities: Sequence[Velocities]) -> Velocities:
        main, *guides = velocities
        scales = list(self._scales.values())
        result = guided(main, guides, scales)
        has_text_guidance = len(self.guides) in self._scales
        if not (self.request.normalize_cfg and has_text_guidance):
            return result
        return no_longer_than(result, guided(main, guides[:-1], scales[:-1]), self.main.segments)

    def call_back(self) -> None:
        """Shows the step that was just taken to the user's callback, which may replace the picture's latents."""
        if self.sampling.on_step is None:
            return
        number, picture = self._steps_taken - 1, self._picture
        names = self.request.callback_on_step_end_tensor_inputs
        names = getattr(self.request.callback_on_step_end, "tensor_inputs", names)  # diffusers' callback classes
        tensors = {
            name: picture.denoised(self._sigmas[number]) if name == "denoised" else picture.latents for name in names
        }
        before = _identity(picture.latents)
        returned = self.sampling.on_step(number, self._timesteps[number], tensors)
        if returned is not None and not isinstance(returned, dict):
            raise TypeError(f"`callback_on_step_end` should return a dict or None (got {type(returned).__name__}).")
        if returned and returned.get("latents") is not None:
            latents = checked_latents(returned["latents"], picture.latents.shape, "callback_on_step_end's latents")
            picture.latents = latents.to(picture.latents.device, torch.float32)

        stats, steering = self.sampling.stats, self.sampling.steering
        if _identity(picture.latents) != before or steering.guidance_scale != self.request.guidance_scale:
            stats.note_unrecorded("callback_on_step_end")
        if steering.interrupt and self._steps_taken < len(self.times):
            stats.changes["stopped_after"] = stats.steps

    def require_finite(self) -> None:
        if not all(latents.isfinite().all() for latents in self.latents):
            raise FloatingPointError(
                "Denoising gave NaN or infinite latents. If the dtype is float16, try bfloat16 or float32; "
                "otherwise check `latents`, `guidance_scale` and the checkpoint."
            )


def _identity(latents: Tensor) -> tuple[int, int]:
    """It changes if the tensor is replaced or written to."""
    return id(latents), 0 if latents.is_inference() else latents._version


def _at_latents(branch: Branch, latents: Sequence[Tensor]) -> Branch:
    """A guide may have fewer segments than the main branch. They are then its last ones."""
    own_latents = latents[-len(branch.segments) :]
    segments = [replace(segment, latents=x) for segment, x in zip(branch.segments, own_latents, strict=True)]
    return replace(branch, segments=tuple(segments))
