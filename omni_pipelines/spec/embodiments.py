"""The embodiments (robots, vehicles, cameras, hands) whose action spaces Cosmos3 knows."""

import difflib
from typing import NamedTuple

from omni_pipelines.spec.arguments import shown
from omni_pipelines.spec.errors import ArgumentError


class Embodiment(NamedTuple):
    domain: int  # the row of the action projections
    widths: tuple[int, ...]  # values in one action; a pose has nine: three of translation and six of rotation
    takes_any_width: bool = False  # Each data set chooses its own, so actions that are given may have any.
    joint_width: int | None = None  # of a second space, which has to be asked for: joint positions and the gripper


_TABLE = [
    (Embodiment(1, (9,)), "av"),
    (Embodiment(2, (9,)), "camera_pose"),
    (Embodiment(3, (57,), takes_any_width=True), "hand_pose"),
    (Embodiment(4, (2,)), "pusht"),
    (Embodiment(5, (7, 10, 13), takes_any_width=True), "libero"),
    (Embodiment(6, (10,)), "umi"),
    (Embodiment(7, (10,)), "bridge_orig_lerobot"),
    (Embodiment(8, (10,), joint_width=8), "droid_lerobot"),
    (Embodiment(8, (10,)), "robomind-franka"),
    (Embodiment(9, (30,)), "galbot embodiment_b"),
    (Embodiment(12, (20,)), "robomind-franka-dual"),
    (Embodiment(13, (10,)), "robomind-ur"),
    (Embodiment(15, (29,)), "agibotworld agibot_gear_gripper agibot_gear_gripper_ext"),
    (Embodiment(15, (29,)), "embodiment_c_gripper embodiment_c_gripper_ext geniesim3_g2a"),
    (Embodiment(16, (20,)), "xdof_yam molmoact2_yam abc_yam"),
    (Embodiment(17, (14,)), "robotwin robodojo"),
    (Embodiment(20, (10,)), "fractal"),
    (Embodiment(21, (3,)), "drawanything"),
    (Embodiment(22, (23,)), "behavior1k_lerobot"),
    (Embodiment(23, (20,)), "maniparena"),
    (Embodiment(24, (57,)), "webhumanaction_body"),
    (Embodiment(25, (10,)), "so101-molmo-midtrain-15hz"),
    (Embodiment(26, (10,)), "so100-molmo-midtrain-15hz"),
    (Embodiment(27, (20,)), "so101-bimanual-midtrain-conditional"),
    (Embodiment(28, (16,)), "geniesim3_g2a_joint"),
    (Embodiment(29, (29,)), "maniparena_mobile"),
    (Embodiment(30, (10, 15, 20)), "robocasa"),
    (Embodiment(31, (48,)), "webhumanaction_hand"),
]
EMBODIMENTS = {name: embodiment for embodiment, names in _TABLE for name in names.split()}


def find_embodiment(name: str) -> Embodiment:
    if name not in EMBODIMENTS:
        close = difflib.get_close_matches(name.lower(), EMBODIMENTS, 1)
        advice = f"Did you mean {close[0]!r}?" if close else f"The domains are {', '.join(EMBODIMENTS)}."
        raise ArgumentError("`domain_name` {} is unknown. {}", shown(name), advice)
    return EMBODIMENTS[name]


def allowed_widths(name: str, stated: int | None, *, predicted: bool) -> tuple[int, ...]:
    """The widths that an action may have: exactly one if it is predicted. Empty if any will do."""
    body = find_embodiment(name)
    choices = " or ".join(map(str, body.widths))
    if stated is not None:
        if stated not in (*body.widths, body.joint_width) and not body.takes_any_width:
            raise ArgumentError("`raw_action_dim` is {}, but an action of {} has {} numbers.", stated, name, choices)
        return (stated,)
    if predicted and len(body.widths) > 1:
        raise ArgumentError("An action of {} has {} numbers. Say which in `raw_action_dim`.", name, choices)
    return () if body.takes_any_width and not predicted else body.widths
