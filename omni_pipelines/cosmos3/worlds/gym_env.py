"""A world as a Gymnasium environment."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from omni_pipelines.cosmos3.worlds.actions import WorldActionSpace
from omni_pipelines.cosmos3.worlds.world import World
from omni_pipelines.spec.arguments import Arguments, Count
from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.errors import ArgumentError

_SET_HERE = {
    "seed": "Give it to reset.",
    "normalized": "Its actions are always normalized.",
    "output_type": "Its observations are always arrays.",
}


class Episode(Arguments):
    reward: Callable[[np.ndarray, np.ndarray], float]
    terminated: Callable[[np.ndarray], bool] | None
    max_steps: Count | None


class WorldEnv(gymnasium.Env[np.ndarray, np.ndarray]):
    """An observation is the latest frame, as uint8 [height, width, 3].

    An action is the normalized rows of one step, without the slots that the embodiment does not use.
    """

    def __init__(
        self, start: Callable[..., World], options: dict[str, Any], checkpoint: Checkpoint, episode: Episode
    ) -> None:
        if checkpoint.world is not None and not checkpoint.world.takes_actions:
            raise ArgumentError("This world model follows a control video, so it has no actions for an agent.")
        if name := min(options.keys() & _SET_HERE, default=None):
            raise ArgumentError("`{}` is not an option of an environment. {}", name, _SET_HERE[name])
        self.world = world = start(**{"record": False} | options, normalized=True)
        space = WorldActionSpace(checkpoint)
        (domain,) = space.domains(options.get("domain_name"), rows=1)
        self._episode, self._used_slots = episode, space.used_slots(domain)
        self._steps = 0
        self.observation_space = Box(0, 255, (world.height, world.width, 3), np.uint8)
        self.action_space = Box(-1, 1, (world.frames_per_step, len(self._used_slots)), np.float32)
        self.render_mode = "rgb_array"
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": world.fps / world.frames_per_step}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """As in any environment, a seed decides this episode and the later ones that are given none."""
        if options:
            raise ArgumentError("`options` should be empty, since a world has none.")
        super().reset(seed=seed)
        world_seed = int(self.np_random.integers(2**31))
        self.world.reset(world_seed)
        self._steps = 0
        return self.render(), {"seed": world_seed}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.world.step(self._whole_rows(action))
        self._steps += 1
        episode, observation = self._episode, self.render()
        reward = float(episode.reward(observation, action))
        terminated = episode.terminated is not None and bool(episode.terminated(observation))
        truncated = episode.max_steps is not None and self._steps >= episode.max_steps
        return observation, reward, terminated, truncated, {}

    def render(self) -> Any:
        return np.array(self.world.frame)

    def close(self) -> None:
        self.world.close()

    def _whole_rows(self, action: np.ndarray) -> np.ndarray:
        if np.shape(action) != self.action_space.shape:
            raise ArgumentError(
                "`action` should have the shape {} (got {}).", self.action_space.shape, np.shape(action)
            )
        assert self.world.action_shape is not None
        rows = np.zeros(self.world.action_shape, np.float32)
        rows[:, self._used_slots] = action
        return rows
