"""Turns camera moves into the action rows of Sim-Bimanual's domain `camera_pose`."""

import math
from copy import copy
from typing import Self

import torch
from torch import Tensor

from omni_pipelines.spec.arguments import Arguments, Count, Real
from omni_pipelines.spec.limits import require_within

_ROW_WIDTH = 59  # The camera's pose takes the first nine values. The others are for arms and hands.
_ROWS_PER_ANCHOR = 16


class _Move(Arguments):
    frames: Count
    forward: Real
    left: Real
    up: Real
    turn: Real

    def pose_after_one_frame(self) -> Tensor:
        """[4, 4], in OpenCV's axes: x points right, y down and z ahead. Moving while turning gives an arc."""
        angle = math.radians(self.turn)
        twist = [[0, 0, -angle, -self.left], [0, 0, 0, -self.up], [angle, 0, 0, self.forward], [0, 0, 0, 0]]
        return torch.linalg.matrix_exp(torch.tensor(twist, dtype=torch.float64) / self.frames)


class CameraPath:
    """The raw action rows of a camera that makes one move after another.

    A row is the camera's pose relative to an anchor, and every 16th pose becomes the new anchor. So the rows of a move
    depend on all moves before it: keep one path for each world, from its first step on.
    """

    def __init__(self) -> None:
        self._pose = torch.eye(4, dtype=torch.float64)  # relative to the anchor
        self._frames = 0

    def move(self, frames: int, *, forward: float = 0, left: float = 0, up: float = 0, turn: float = 0) -> Tensor:
        """[frames, 59]: a move at a steady speed, which is spread over these frames.

        Args:
            forward: In metres, as are `left` and `up`. Negative values go the other way.
            turn: In degrees to the left.
        """
        move = _Move.check({"frames": frames, "forward": forward, "left": left, "up": up, "turn": turn})
        require_within("world_frames", move.frames, "The move")
        step = move.pose_after_one_frame()

        rows = torch.zeros(move.frames, _ROW_WIDTH)
        for row in rows:
            starts_at_anchor = self._frames % _ROWS_PER_ANCHOR == 0
            self._pose = step if starts_at_anchor else self._pose @ step
            self._frames += 1
            first_column, second_column, _, translation = self._pose[:3].T
            row[:9] = torch.cat([translation, first_column, second_column])
        return rows

    def fork(self) -> Self:
        """A path that goes on from here, for a fork of the world."""
        return copy(self)
