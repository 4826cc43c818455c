"""The models and the mutable state of one call. They are taken from the pipeline when the call starts."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from diffusers import AutoencoderKLWan, SchedulerMixin
from torch import Tensor

from omni_models.cosmos3.inputs import Branch
from omni_models.cosmos3.transformer import Cosmos3VFMTransformer
from omni_models.runtime.memory import is_out_of_memory
from omni_models.vision.source import VisionSource
from omni_pipelines.cosmos3.safety import SafetyChecker
from omni_pipelines.diffusion.engine import Engine
from omni_pipelines.diffusion.guidance import GuidanceBranch
from omni_pipelines.diffusion.noise import Noise
from omni_pipelines.diffusion.planned_state import PlannedSegment, PlannedState
from omni_pipelines.diffusion.segment_state import SegmentState, Source
from omni_pipelines.diffusion.solvers.schedule import solver_for
from omni_pipelines.diffusion.state import DenoiseState, OnStep
from omni_pipelines.diffusion.stats import Stats
from omni_pipelines.diffusion.steering import Steering
from omni_pipelines.diffusion.step_caches.config import StepCacheConfig, new_step_cache
from omni_pipelines.diffusion.step_plans.step_plan import StepPlan
from omni_pipelines.kv.state_adapter import Cosmos3StateAdapter
from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.requests import Request
from omni_pipelines.text.inputs import InputProcessor

_LESS_MEMORY = 'Try a smaller size or batch, or device_map="auto" with a lower `max_memory`.'


class Room:
    """A call reports its phases and texts to this. With `device_map="auto"`, a subclass moves weights to fit them."""

    tiled = False  # whether the VAE has to decode in tiles

    def enter(self, phase: str) -> None:
        pass

    def note_texts(self, branches: Sequence[Branch]) -> None:
        pass


@dataclass(frozen=True, kw_only=True)
class CallContext:
    name: str | None  # of the checkpoint, for saved files
    checkpoint: Checkpoint
    device: torch.device
    tokenizer: InputProcessor
    transformer: Cosmos3VFMTransformer  # with the adapters that this call chose
    vae: AutoencoderKLWan
    scheduler: SchedulerMixin  # the pipeline's, from which each segment gets a solver of its own
    sound_tokenizer: Any
    vision: VisionSource | None
    safety_checker: SafetyChecker | None
    engine: Engine

    cached_text: Cosmos3StateAdapter
    noise: Noise
    step_cache: StepCacheConfig | None
    steering: Steering
    on_step: OnStep | None
    progress_bar: Callable[..., Any]
    stats: Stats
    room: Room

    def latent_shape(self, frames: int, height: int, width: int) -> Sequence[int]:
        """[channels, frames, height, width] of one sample."""
        return self.transformer.spec.latent_channel, *self.checkpoint.latent_grid(frames, height, width)

    def denoise(
        self, request: Request, main: Branch, guidance: Sequence[GuidanceBranch], sources: Sequence[Source] = ()
    ) -> list[Tensor]:
        """The final latents of each segment of `main`, which holds the starting ones.

        Args:
            sources: For a call that redraws, what each segment starts from.
        """
        state_class: Callable[..., DenoiseState] = DenoiseState
        segment_class = SegmentState
        if isinstance(self.step_cache, StepPlan):
            state_class, segment_class = partial(PlannedState, step_plan=self.step_cache), PlannedSegment
        segments = [
            segment_class(segment, solver_for(request, self.checkpoint, self.scheduler), self.noise.generator, source)
            for segment, source in zip_longest(main.segments, sources)
        ]
        state = state_class(
            request=request,
            model=self.transformer,
            main=main,
            guidance=guidance,
            segments=segments,
            step_cache=new_step_cache(self.transformer, self.step_cache),
            cached_text=self.cached_text,
            steering=self.steering,
            stats=self.stats,
            on_step=self.on_step,
        )
        self.room.note_texts([main, *(one.branch for one in guidance)])
        with self.timed("denoise"), self.cached_text.pinned(), self.progress_bar(total=len(state.times)) as progress:
            state.on_progress = progress.update
            self.engine.denoise(state)
        state.require_finite()
        request.stop_if_cancelled()
        return state.latents

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """Makes room for a phase, adds its seconds to the statistics, and names it if memory runs out in it."""
        started = time.perf_counter()
        try:
            self.room.enter(phase)
            yield
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                error.add_note(f"Out of memory in the phase {phase!r}. {_LESS_MEMORY}")
            raise
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        self.stats.seconds[phase] = self.stats.seconds.get(phase, 0.0) + time.perf_counter() - started
