"""The embodiments (robots, vehicles, cameras, hands) whose action spaces Cosmos3 knows."""

import difflib
from typing import NamedTuple


class Embodiment(NamedTuple):
    domain: int  # the row of the action projections
    width: int  # values in one action; a pose has nine: three of translation and six of rotation


EMBODIMENTS = {
    name: Embodiment(domain, width)
    for domain, width, names in [
        (1, 9, "av"),
        (2, 9, "camera_pose"),
        (3, 57, "hand_pose"),
        (4, 2, "pusht"),
        (6, 10, "umi"),
        (7, 10, "bridge_orig_lerobot"),
        (8, 10, "droid_lerobot robomind-franka"),
        (9, 30, "galbot embodiment_b"),
        (12, 20, "robomind-franka-dual"),
        (13, 10, "robomind-ur"),
        (
            15,
            29,
            "agibotworld agibot_gear_gripper agibot_gear_gripper_ext embodiment_c_gripper embodiment_c_gripper_ext",
        ),
        (16, 20, "xdof_yam molmoact2_yam abc_yam"),
        (17, 14, "robotwin"),
        (20, 10, "fractal"),
        (21, 3, "drawanything"),
        (22, 23, "behavior1k_lerobot"),
        (23, 20, "maniparena"),
    ]
    for name in names.split()
}


def find_embodiment(name: str) -> Embodiment:
    if name not in EMBODIMENTS:
        close = difflib.get_close_matches(name.lower(), EMBODIMENTS, 1)
        advice = f"Did you mean {close[0]!r}?" if close else f"The domains are {', '.join(EMBODIMENTS)}."
        raise ValueError(f"`domain_name` {name!r} is unknown. {advice}")
    return EMBODIMENTS[name]
