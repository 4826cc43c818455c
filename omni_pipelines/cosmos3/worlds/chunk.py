"""The forward passes that make one chunk of a world, as requests for the engine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch.nn.functional as F
from torch import Tensor

from omni_kernels.transfer import send
from omni_models.cosmos3.inputs import Branch, Segment, TextCache
from omni_models.cosmos3.windows import Window, WindowRow
from omni_pipelines.cosmos3.context import CallContext
from omni_pipelines.cosmos3.worlds.actions import Actions
from omni_pipelines.cosmos3.worlds.plan import WorldPlan
from omni_pipelines.diffusion.segment_state import SegmentState
from omni_pipelines.diffusion.solvers.chunk_solver import ChunkSolver
from omni_pipelines.diffusion.state import DenoiseState
from omni_pipelines.diffusion.stats import Stats
from omni_pipelines.diffusion.steering import Steering
from omni_pipelines.kv.frame_store import FrameStore, History, Pages


@dataclass(frozen=True)
class Scene:
    """What stays the same for a world and all of its forks."""

    plan: WorldPlan
    context: CallContext
    seed: int
    prompt: Branch  # without segments
    store: FrameStore
    text: Pages


@dataclass(frozen=True)
class ChunkInputs:
    frames: int  # latent frames
    actions: Actions | None = None  # the rows that lead to them
    control: Tensor | None = None  # latents
    given: Tensor | None = None  # the latents of a first image, which need no denoising


class Chunk:
    """Its control is stored, its frames are denoised, and then they are run again clean to store their K/V.

    All of that is written to new pages, so the world stays as it was until it takes `history`.
    """

    def __init__(self, scene: Scene, past: History, first_frame: int, inputs: ChunkInputs) -> None:
        """The engine has to be paused."""
        self.inputs = inputs
        self._scene, self._past, self._first_frame = scene, past, first_frame
        self._solver = ChunkSolver(scene.plan.sigmas(first_frame), scene.seed, first_frame)

        # A frame's last page is its own. With a control, the page before that is the control's.
        tokens = scene.store.pool.shape.tokens * (1 if inputs.control is None else 2)
        self._frames = [scene.store.allocate(tokens) for _ in range(inputs.frames)]
        self.history = past
        self._clean_rows = []
        for frame in self._frames:
            *control_pages, own_page = frame.numbers
            self._clean_rows.append(WindowRow([*self.history.pages, *control_pages], [own_page]))
            self.history = self.history.with_frame(frame)

    def control_pass(self) -> DenoiseState:
        assert self.inputs.control is not None
        (frame,) = self._frames
        row = WindowRow(self._past.pages, frame.numbers[:1])
        return self._clean_state([self._vision(self.inputs.control, 0, is_clean=True)], [row])

    def denoising(self) -> DenoiseState:
        """The chunk sees its first frame's window, and all of itself. Its noisy K/V passes through its own pages."""
        plan, context = self._scene.plan, self._scene.context
        channels, _, height, width = context.latent_shape(1, *plan.size)
        noise = self._solver.first_noise((1, channels, self.inputs.frames, height, width), context.device)
        segments = [*self._actions(range(self.inputs.frames)), self._vision(noise, 0, is_clean=False)]
        row = WindowRow(self._clean_rows[0].past, [frame.numbers[-1] for frame in self._frames])
        return self._state(self._branch(segments, [row], is_clean=False), self._solver, context)

    def clean_pass(self, latents: Tensor) -> DenoiseState:
        """Each frame is a row with a window of its own, so it never sees a later frame of its chunk."""
        segments = []
        for index, frame in enumerate(latents.split(1, 2)):
            segments += [*self._actions(range(index, index + 1)), self._vision(frame, index, is_clean=True)]
        return self._clean_state(segments, self._clean_rows)

    def _vision(self, latents: Tensor, index: int, *, is_clean: bool) -> Segment:
        plan = self._scene.plan
        stride = plan.checkpoint.temporal_stride
        return Segment(
            latents,
            rate=plan.request.model_fps / stride,
            stride=stride,
            clean_frames=frozenset(range(latents.shape[2]) if is_clean else ()),
            first_frame=self._first_frame + index,
        )

    def _actions(self, frames: range) -> list[Segment]:
        """A segment for each run of rows of one domain. A row lies at the time of the video frame that it leads to."""
        if self.inputs.actions is None:
            return []
        plan, context = self._scene.plan, self._scene.context
        stride = plan.checkpoint.temporal_stride
        rows, domains = self.inputs.actions
        padded = F.pad(rows, (0, (context.transformer.spec.action_dim or 0) - rows.shape[1]))
        values = send(padded, context.device).T[None, :, :, None, None]  # [1, action_dim, rows, 1, 1]
        rate, first_row = plan.request.model_fps, (self._first_frame - 1) * stride + 1
        if self._first_frame == 0:  # Its null rows all lie at its own time.
            rate, first_row = math.inf, 0

        segments = []
        for domain, run in groupby(range(frames.start * stride, frames.stop * stride), domains.__getitem__):
            start, *others = run
            count = 1 + len(others)
            own = values[:, :, start : start + count]
            clean = frozenset(range(count))
            segments.append(Segment(own, "action", rate, stride, clean, domain, first_frame=first_row + start))
        return segments

    def _branch(self, segments: Sequence[Segment], rows: Sequence[WindowRow], *, is_clean: bool) -> Branch:
        scene, actions = self._scene, self.inputs.actions
        null_tokens = len(actions.rows) if actions is not None and self._first_frame == 0 else 0
        text_length = scene.prompt.text_ids.shape[1]
        window = Window(scene.store.pool.layers, scene.text.numbers, text_length, rows, is_clean, null_tokens)
        return replace(scene.prompt, segments=tuple(segments), cache=TextCache(), window=window)

    def _clean_state(self, segments: Sequence[Segment], rows: Sequence[WindowRow]) -> DenoiseState:
        """A request of one step, in which nothing is noisy. Callbacks and statistics see only the denoising steps."""
        unobserved = replace(self._scene.context, steering=Steering(), stats=Stats(), on_step=None)
        return self._state(self._branch(segments, rows, is_clean=True), ChunkSolver([0.0], 0, 0), unobserved)

    def _state(self, branch: Branch, solver: ChunkSolver, context: CallContext) -> DenoiseState:
        return DenoiseState(
            request=self._scene.plan.request,
            model=context.transformer,
            main=branch,
            guidance=[],
            segments=[SegmentState(segment, solver, None, None) for segment in branch.segments],
            step_cache=None,
            cached_text=None,
            steering=context.steering,
            stats=context.stats,
            on_step=context.on_step,
        )
