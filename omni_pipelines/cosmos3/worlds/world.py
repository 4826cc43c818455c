"""The world that a user steps, forks and saves."""

import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self
from weakref import WeakSet

import numpy as np
import torch
from PIL import Image

from omni_models.runtime.fingerprint import fingerprint
from omni_models.runtime.memory import is_offloaded
from omni_models.runtime.rollback import deferred_interrupts
from omni_models.runtime.thread_state import thread_state
from omni_pipelines.cosmos3.context import CallContext
from omni_pipelines.cosmos3.outputs import common_fields, saved_record
from omni_pipelines.cosmos3.pipeline import Cosmos3Pipeline
from omni_pipelines.cosmos3.safety import SafetyChecker, check_frames
from omni_pipelines.cosmos3.worlds.actions import Domains, WorldActionSpace
from omni_pipelines.cosmos3.worlds.plan import WorldPlan
from omni_pipelines.cosmos3.worlds.rollout import Advanced, Drive, Rollout, advance, begin, require_supported
from omni_pipelines.media.files import Destination, numbered, saved
from omni_pipelines.media.pixels import to_bytes, to_output
from omni_pipelines.media.read import read_video
from omni_pipelines.media.recording import Recording, record
from omni_pipelines.media.write_video import video_writer
from omni_pipelines.spec.arguments import Arguments, shown
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.inputs import recorded
from omni_pipelines.spec.limits import require_within
from omni_pipelines.spec.values import Seed

_LOCK = threading.RLock()  # for the moment in which a world opens, closes or takes its next state
_OPEN: "WeakSet[World]" = WeakSet()
_STALE = (
    "The weights, adapters, device, autocast state or CUDA stream differ from those that this world started with, so "
    "the K/V of its past does not fit them. Change them back, or call `reset()`."
)


@dataclass(frozen=True)
class _State:
    """All that a world is at one moment. A step makes a new one, so forks share it and a failure leaves it whole."""

    rollout: Rollout
    origin: Hashable  # what computed its K/V
    recording: Recording | None = None  # None if it is not decoded


class World:
    """What `sim.start(...)` returns. As a context manager, it closes at the end of the block.

    Attributes:
        action_shape: The rows that a step takes and the values in a row. None for a world that follows a control.
        frames_per_step: The frames that a step makes, which is also how many rows or control frames it takes.
        fps: The frame rate of its video, whose size is `width` by `height`.
    """

    def __init__(self, pipeline: Cosmos3Pipeline, plan: WorldPlan, state: _State | None = None) -> None:
        self._pipeline, self._plan = pipeline, plan
        self._space = WorldActionSpace(plan.checkpoint) if plan.model.takes_actions else None
        self.fps = plan.request.fps
        self.height, self.width = plan.size
        self.frames_per_step = plan.frames_per_step
        self.action_shape = (plan.frames_per_step, self._space.width) if self._space else None

        require_within("worlds", len(_OPEN) + 1, "The process")  # before any work, and again below for other threads
        self._state: _State | None = state or pipeline._generate(partial(_first_state, pipeline), plan)
        with _LOCK:
            require_within("worlds", len(_OPEN) + 1, "The process")
            _OPEN.add(self)

    @property
    def num_frames(self) -> int:
        """The frames so far, with the first one."""
        return self._current().rollout.num_frames

    @property
    def seed(self) -> int:
        """The seed of its noise."""
        return self._current().rollout.scene.seed

    @property
    def frame(self) -> Any:
        """The latest frame in the form of `output_type`, rounded to 8 bits."""
        pixels = _recording_of(self._current()).last_frame()
        if self._plan.request.output_type == "pil":
            return Image.fromarray(pixels)
        return to_output(torch.tensor(pixels).permute(2, 0, 1)[None] / 255, self._plan.request.output_type)[0]

    @property
    def still_action(self) -> np.ndarray | None:
        """The row that stands still. It is normalized if the world was started with `normalized`."""
        if self._space is None:
            return None
        request: Any = self._plan.request
        return self._space.still(request.domain_name, normalized=request.normalized).numpy()

    @property
    def closed(self) -> bool:
        """Whether `close` was called."""
        return self._state is None

    def step(self, actions: Any, *, normalized: bool | None = None, domain_name: Domains = None) -> Any:
        """Advance by one chunk, and return its frames. If this fails or is interrupted, the world stays where it was.

        Args:
            actions: Rows in the shape `action_shape`, or the next `frames_per_step` frames of a control.
            normalized: For this step, in place of what `start` was given.
            domain_name: The same. It may be a list with a name for each row.
        """
        return step_together([self], [actions], normalized=normalized, domain_name=domain_name)[0]

    def check_actions(self, actions: Any) -> None:
        """Raise the error that `step` would for any of these rows, however many they are."""
        if self._space is None:
            raise ArgumentError("This world follows a control, and takes no rows as `actions`.")
        request = self._plan.request
        self._space.read(actions, request.domain_name, normalized=request.normalized)

    def fork(self) -> "World":
        """A second world with this one's past and seed. Nothing is copied, and neither affects the other."""
        return World(self._pipeline, self._plan, self._current())

    def reset(self, seed: int | None = None) -> None:
        """Go back to the first frame, with the weights as they are now. Without a `seed`, the world keeps its own."""
        request = self._plan.request.model_copy(
            update={"seed": self.seed if seed is None else _NewSeed.check({"seed": seed}).seed}
        )
        plan = replace(self._plan, request=request)
        state = self._pipeline._generate(partial(_first_state, self._pipeline), plan)
        with _LOCK:
            self._current()  # Another thread may have closed it.
            self._state = state

    def save(self, path: Destination, *, metadata: bool = True, format: str | None = None) -> list[Path]:
        """Write all frames so far as an MP4, GIF or WebP. For a binary file object, `format` says which."""
        state = self._current()
        if not self._plan.records:
            raise ArgumentError("This world was started without `record`, so it has only its latest frame.")
        recording, scene = _recording_of(state), state.rollout.scene
        fields = common_fields(scene.plan.request, scene.context)
        if self._space is not None:
            fields["settings"][0] |= {"actions": recorded(None), "num_frames": state.rollout.num_frames}

        def write(target: Path) -> list[Path]:
            paths = numbered(target, 1)
            if target.suffix.lower() != ".mp4":  # The other formats are held in memory until their end.
                require_within("call_pixels", state.rollout.num_frames * self.height * self.width, target)
            with video_writer(paths[0], self.fps, None, saved_record("world", fields, 0) if metadata else None) as add:
                for frame in recording.frames():
                    add(frame[None])
            return paths

        return saved(write, 1, path, format)

    def close(self) -> None:
        """Free what no fork shares. A world that is garbage-collected does that too."""
        with _LOCK:
            self._state = None
            _OPEN.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __copy__(self) -> "World":
        return self.fork()

    def __deepcopy__(self, memo: dict[int, Any]) -> "World":
        return self.fork()

    def __repr__(self) -> str:
        state = self._state
        return f"World({self.width}x{self.height}, {f'{state.rollout.num_frames} frames' if state else 'closed'})"

    def _current(self) -> _State:
        if (state := self._state) is None:
            raise ValueError("This world is closed.")
        return state

    def _read_drive(self, source: Any, normalized: bool | None, domain_name: Domains) -> Drive:
        request, count = self._plan.request, self.frames_per_step
        if normalized not in (None, False, True):
            raise ArgumentError("`normalized` should be True or False (got {}).", shown(normalized))
        if self._space is None:
            if normalized or domain_name is not None:
                raise ArgumentError("`normalized` and `domain_name` are for actions, and this world follows a control.")
            frames = read_video(source, "actions").first(count + 1)
            if len(frames) != count:
                raise ArgumentError("`actions` should be the next {} frames of the control.", count)
            return frames
        normalized = request.normalized if normalized is None else normalized
        domain_name = request.domain_name if domain_name is None else domain_name
        (actions,) = self._space.read(source, domain_name, normalized=normalized)
        if len(actions.rows) != count:
            raise ArgumentError("`actions` should have {} rows for a step (got {}).", count, len(actions.rows))
        return actions


@torch.no_grad()
def step_together(
    worlds: Sequence[World], actions: Sequence[Any], *, normalized: bool | None, domain_name: Domains
) -> list[Any]:
    """Advances all worlds or none. They have to be of one transformer."""
    states = [world._current() for world in worlds]
    drives = [world._read_drive(own, normalized, domain_name) for world, own in zip(worlds, actions, strict=True)]
    for world, state in zip(worlds, states, strict=True):
        world._plan.require_length(state.rollout.num_frames + world.frames_per_step)

    pipeline = worlds[0]._pipeline
    with pipeline.transformer.weights_lock.using():
        origins = {owner: _origin(owner) for owner in {world._pipeline for world in worlds}}
        if any(state.origin != origins[world._pipeline] for world, state in zip(worlds, states, strict=True)):
            raise RuntimeError(_STALE)
        require_supported(pipeline.transformer)
        results = advance([state.rollout for state in states], drives)
    pipeline._free_offloaded_models()
    finished = [
        _finish(world._pipeline.safety_checker, result, state.origin, state.recording)
        for world, state, result in zip(worlds, states, results, strict=True)
    ]

    with _LOCK, deferred_interrupts():
        if any(world._current() is not state for world, state in zip(worlds, states, strict=True)):
            raise RuntimeError("Another thread has stepped or reset this world meanwhile. Give each thread a fork.")
        for world, (state, _) in zip(worlds, finished, strict=True):
            world._state = state
    return [frames for _, frames in finished]


def _first_state(pipeline: Cosmos3Pipeline, plan: WorldPlan, context: CallContext) -> _State:
    (result,) = begin(plan, [context])
    state, _ = _finish(context.safety_checker, result, _origin(pipeline), None)
    return state


def _finish(
    checker: SafetyChecker | None, result: Advanced, origin: Hashable, earlier: Recording | None
) -> tuple[_State, Any]:
    """Checks and records the new frames. Returns the world's next state, and the frames as the caller gets them."""
    plan = result.rollout.scene.plan
    output_type = plan.request.output_type
    if output_type == "latent":
        return _State(result.rollout, origin), result.frames
    pixels = check_frames(checker, result.frames * 0.5 + 0.5)
    recording = record(earlier, to_bytes(pixels)) if plan.records else record(None, to_bytes(pixels[-1:]))
    return _State(result.rollout, origin, recording), to_output(pixels, output_type)


def _origin(pipeline: Cosmos3Pipeline) -> Hashable:
    transformer, device = pipeline.transformer, pipeline.execution_device
    weights = fingerprint(transformer, probe=not is_offloaded(transformer))
    state = thread_state(device)
    return weights, id(pipeline.vae), next(pipeline.vae.parameters()).dtype, device, state.autocast, state.stream


def _recording_of(state: _State) -> Recording:
    if state.recording is None:
        raise ValueError("This world makes only latents. Start it with another `output_type` to get frames.")
    return state.recording


class _NewSeed(Arguments):
    seed: Seed
