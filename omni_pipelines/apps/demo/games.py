"""The Play tab's back end: a world for each visitor, which is closed when they leave or stop playing."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from PIL import Image

from omni_pipelines import CameraPath, Cosmos3WorldPipeline, World
from omni_pipelines.apps.demo.limits import DemoLimits
from omni_pipelines.spec.checkpoint import Checkpoint

_CAMERA = "camera_pose"
_METRES_PER_SECOND, _DEGREES_PER_SECOND = 0.5, 30


class NoGameError(ValueError):
    """The visitor has no world, or no longer has one."""


class _Moment(NamedTuple):
    world: World
    camera: CameraPath | None  # None where the arrows are themselves the action

    def fork(self) -> "_Moment":
        return _Moment(self.world.fork(), self.camera and self.camera.fork())

    def step(self, right: float, up: float) -> list[Image.Image]:
        world, rows = self.world, self.world.frames_per_step
        if self.camera is None:
            return world.step(torch.tensor([right, up]).repeat(rows, 1))
        seconds = rows / world.fps
        forward, turn = up * _METRES_PER_SECOND * seconds, -right * _DEGREES_PER_SECOND * seconds
        return world.step(self.camera.move(rows, forward=forward, turn=turn))


class Game:
    """A world, and forks of its latest moments to rewind to. They share their common past."""

    def __init__(self, limits: DemoLimits) -> None:
        self.lock = threading.Lock()
        self.is_over = threading.Event()
        self.used_at = time.monotonic()
        self._limits = limits
        self._moments: deque[_Moment] = deque()  # the present comes last

    @property
    def has_world(self) -> bool:
        return bool(self._moments)

    @property
    def world(self) -> World:
        return self._moments[-1].world

    def begin(self, world: World, camera: CameraPath | None) -> None:
        self.close()
        self._moments.append(_Moment(world, camera))

    def step(self, right: float, up: float) -> list[Image.Image]:
        if self.world.num_frames + self.world.frames_per_step > (most := self._limits.max_world_frames):
            raise ValueError(f"This demo allows {most:,} frames in a world. Download it, rewind or start again.")
        moment = self._moments[-1].fork()
        try:
            frames = moment.step(right, up)
        except BaseException:
            moment.world.close()
            raise
        self._moments.append(moment)
        if len(self._moments) > self._limits.max_rewind_steps + 1:
            self._moments.popleft().world.close()
        return frames

    def rewind(self) -> None:
        if len(self._moments) == 1:
            raise ValueError("That is as far as it rewinds.")
        self._moments.pop().world.close()

    def close(self) -> None:
        while self._moments:
            self._moments.pop().world.close()


class Games:
    def __init__(self, pipeline: Cosmos3WorldPipeline, limits: DemoLimits) -> None:
        self.pipeline = pipeline
        self.limits = limits
        self.steers_camera = steers_camera(pipeline.checkpoint)
        self._games: dict[str, Game] = {}  # by visitor
        self._lock = threading.Lock()

    def start(self, visitor: str, prompt: str, **arguments: Any) -> None:
        """The new world replaces the visitor's earlier one, which stays if this fails."""
        if not isinstance(prompt, str) or not prompt.strip():
            raise ValueError("Describe the scene first.")
        self.limits.check_prompt(prompt)
        if self.steers_camera:
            arguments["domain_name"] = _CAMERA
        arguments |= self._size_within_limit(prompt, arguments)
        with self._locked(visitor, self._admit(visitor)) as game:
            camera = CameraPath() if self.steers_camera else None
            game.begin(self.pipeline.start(prompt, **arguments), camera)

    @contextmanager
    def playing(self, visitor: str) -> Iterator[Game]:
        with self._locked(visitor, self._games.get(visitor)) as game:
            if not game.has_world:
                raise self._no_game()
            yield game

    def leave(self, visitor: str) -> None:
        with suppress(NoGameError), self._locked(visitor, self._games.get(visitor)) as game:
            game.close()

    def _size_within_limit(self, prompt: str, arguments: dict[str, Any]) -> dict[str, int]:
        """It is empty if the model's own size will do."""
        plan = self.pipeline.plan(prompt, **arguments, num_frames=1)
        own = (plan.workload.height, plan.workload.width)
        height, width = self.limits.size_within(*own, plan.checkpoint.spatial_stride)
        return {} if (height, width) == own else {"height": height, "width": width}

    def _admit(self, visitor: str) -> Game:
        with self._lock:
            if game := self._games.get(visitor):
                return game
            if len(self._games) >= self.limits.max_worlds:
                raise ValueError("Too many people are playing. Try again in a moment.")
            game = self._games[visitor] = Game(self.limits)
        threading.Thread(target=self._close_when_idle, args=(visitor, game), daemon=True).start()
        return game

    @contextmanager
    def _locked(self, visitor: str, game: Game | None) -> Iterator[Game]:
        """One thread at a time uses a game. A game that is left without a world gives up its place."""
        if game is None:
            raise self._no_game()
        with game.lock:
            if game.is_over.is_set():
                raise self._no_game()
            try:
                yield game
            finally:
                game.used_at = time.monotonic()
                if not game.has_world:
                    self._end(visitor, game)

    def _close_when_idle(self, visitor: str, game: Game) -> None:
        """It runs on a thread of its own, which ends with the game."""
        remaining: float = self.limits.world_idle_seconds
        while not game.is_over.wait(remaining):
            with game.lock:  # A long step does not count as idle time.
                remaining = game.used_at + self.limits.world_idle_seconds - time.monotonic()
                if remaining <= 0:
                    self._end(visitor, game)

    def _end(self, visitor: str, game: Game) -> None:
        """The caller holds the game's lock."""
        if not game.is_over.is_set():
            game.close()
            game.is_over.set()
            del self._games[visitor]

    def _no_game(self) -> NoGameError:
        seconds = self.limits.world_idle_seconds
        return NoGameError(f"This world was closed, as it is after {seconds:,} seconds without a move. Press Start.")


def steers_camera(checkpoint: Checkpoint) -> bool:
    """The arrows move a free camera, or else they are an action of two numbers: right and up."""
    assert checkpoint.world is not None
    conditioning = checkpoint.world.conditioning
    has_camera = _CAMERA in conditioning.embodiments
    if not (checkpoint.world.takes_actions and (has_camera or conditioning.action_width == 2)):
        raise ValueError("The demo steers a world with arrow keys, which this one cannot follow. Use `omni generate`.")
    return has_camera
