"""Camera moves as rows, against the geometry that they describe."""

import math

import numpy as np
import pytest
import torch

from omni_pipelines import ArgumentError, CameraPath


def final_pose(rows):
    """Reads the rows as the model's training data wrote them: row i is inverse(pose[16 * (i // 16)]) @ pose[i + 1]."""
    poses = [np.eye(4)]
    for index, row in enumerate(rows.double().numpy()):
        relative = np.eye(4)
        relative[:3] = np.stack([row[3:6], row[6:9], np.cross(row[3:6], row[6:9]), row[:3]], axis=1)
        poses.append(poses[16 * (index // 16)] @ relative)
    return poses[-1]


def test_a_steady_move_is_a_ramp_that_starts_again_every_16_rows():
    rows = CameraPath().move(40, forward=4, left=2, up=1)
    ramp = torch.arange(40) % 16 + 1
    torch.testing.assert_close(rows[:, :3], ramp[:, None] * torch.tensor([-0.05, -0.025, 0.1]))
    assert rows[:, 3:].tolist() == [[1, 0, 0, 0, 1, 0] + [0] * 50] * 40


def test_after_a_left_turn_forward_is_to_the_left():
    path = CameraPath()
    rows = torch.cat([path.move(7, forward=1), path.move(13, turn=90), path.move(21, forward=2)])
    assert final_pose(rows)[:3, 3] == pytest.approx([-2, 0, 1], abs=1e-5)


def test_moving_while_turning_follows_a_circle():
    pose = final_pose(CameraPath().move(50, forward=math.pi, turn=-180))
    assert pose[:3, 3] == pytest.approx([2, 0, 0], abs=1e-5)
    assert pose[:3, 2] == pytest.approx([0, 0, -1], abs=1e-5)


def test_steps_and_forks_go_on_from_the_same_anchor():
    path = CameraPath()
    first, fork = path.move(8, forward=1, turn=10), path.fork()
    path.move(3, left=1)
    rest = fork.move(16, forward=2, turn=20)
    torch.testing.assert_close(torch.cat([first, rest]), CameraPath().move(24, forward=3, turn=30))


@pytest.mark.parametrize("move", [{"frames": 0}, {"frames": 10**9}, {"frames": 4, "turn": math.nan}])
def test_a_wrong_move_is_refused(move):
    with pytest.raises(ArgumentError, match=r"frames|turn"):
        CameraPath().move(**move)
