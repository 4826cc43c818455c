"""The arguments of the action modes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, PlainValidator, model_validator

from omni_pipelines.spec.arguments import Count, real
from omni_pipelines.spec.embodiments import allowed_widths
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.inputs import recorded
from omni_pipelines.spec.requests import Images, OutputType
from omni_pipelines.spec.settings import Input, Setting
from omni_pipelines.spec.values import Latents, tier
from omni_pipelines.spec.video_requests import AudioRequest

ActionMode = Literal["forward_dynamics", "inverse_dynamics", "policy"]
Tier = Literal[256, 480, 704, 720]
ViewPoint = Literal[
    "ego_view",
    "third_person_view",
    "wrist_view",
    "concat_view",
    "top_down_2d_view",
    "video_game_view",
    "three_camera_view",
]
Normalization = Literal["quantile", "quantile_rot", "minmax", "meanstd"]


def _states(value: Any) -> list[list[float]]:
    """One row, or one for each prompt."""
    rows = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(rows, list | tuple) or not rows:
        raise ValueError("should be a row of numbers, or one for each prompt")
    if not any(isinstance(row, list | tuple) or getattr(row, "ndim", 0) for row in rows):
        return [[real(number) for number in rows]]
    return [row for inner in rows for row in _states(inner)]


def action_mode_for(arguments: Mapping[str, Any]) -> str:
    if "mode" in arguments:
        return arguments["mode"]
    if "actions" in arguments:
        return "forward_dynamics"
    return "inverse_dynamics" if "video" in arguments else "policy"


class ActionRequest(AudioRequest):
    kind = "action"
    selected_by = ("domain_name", "actions", "mode", "state", "left_image")

    domain_name: Annotated[
        str,
        Setting(
            str,
            "The embodiment that the actions are for, such as umi, av or droid_lerobot.",
            short_name="domain",
        ),
    ]
    """A checkpoint whose `checkpoint.json` or `config.json` marks it as a policy has a default, except in job files."""
    mode: Annotated[
        ActionMode,
        Setting(
            ActionMode,
            "What to predict. The default is the mode that fits --actions, --video or --image.",
            short_name="action_mode",
        ),
    ]
    """Forward dynamics and a policy see only the first frame of their input."""
    actions: Annotated[
        Any,
        Setting(
            Path,
            "A JSON file of actions, with a row for each frame after the first.",
            per_sample=True,
            aliases="action action_path",
        ),
    ] = None
    """In Python it may also be a tensor, array or list."""
    chunk_size: Annotated[Count | None, Setting(int, "The number of actions.", aliases="action_chunk_size")] = None
    """The default is the whole input, or 16 for a policy.

    As in cosmos-framework, another number cuts the input or repeats its last step, and gives no frames past its last
    multiple of four. Both come with a warning.
    """
    resolution_tier: Annotated[
        Tier,
        BeforeValidator(tier),
        Setting(Tier, "The resolution to which a larger input is scaled down.", aliases="image_size"),
    ]
    view_point: Annotated[
        ViewPoint, Setting(ViewPoint, "The camera's position, which the prompt states.", aliases="action_view_point")
    ] = "ego_view"
    raw_action_dim: Annotated[
        Count | None, Setting(int, "The number of values in an action, for a domain that has several widths.")
    ] = None
    action_latents: Latents = None
    """The starting noise of predicted actions, `[batch, chunk_size, 64]`."""
    state: Annotated[
        Any,
        PlainValidator(_states),
        Input(tuple[float, ...], "The robot's current state, with as many values as an action."),
    ] = None
    """In DROID's joint space (`raw_action_dim=8`), the last value is the gripper as the robot reports it."""
    left_image: Annotated[Images, Input(Path, "The left camera's view. --image is then the wrist's.")] = None
    """The two go below `image` at half its size. With `view_point="three_camera_view"`, `image` may hold all three."""
    right_image: Annotated[Images, Input(Path, "The right camera's view. --image is then the wrist's.")] = None
    action_statistics: Annotated[
        Any,
        Setting(
            Path,
            "A JSON file of cosmos-framework's statistics, by which actions and states are normalized.",
            per_sample=True,
            aliases="action_stats_path",
        ),
    ] = None
    """Predictions are denormalized by it. In Python it may also be the file's content."""
    action_normalization: Annotated[
        Normalization | None, Setting(Normalization, "The statistics to normalize by. The default is quantile.")
    ] = None
    """`quantile` uses `q01` and `q99`, and `quantile_rot` uses those in `global_raw`."""
    output_type: Literal[OutputType, "actions"] = "pil"  # type: ignore[assignment]
    """For predicted actions, `"actions"` skips decoding the video."""

    def action_widths(self) -> tuple[int, ...]:
        return allowed_widths(self.domain_name, self.raw_action_dim, predicted=self.mode != "forward_dynamics")

    @model_validator(mode="before")
    @classmethod
    def _deduce_mode(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        deduced = {"mode": action_mode_for(arguments)}
        if "left_image" in arguments:
            deduced["view_point"] = "three_camera_view"
        return deduced | arguments

    @model_validator(mode="after")
    def _check_inputs_of_mode(self) -> Self:
        self.action_widths()
        if self.mode == "inverse_dynamics" and self.video is None:
            raise ArgumentError("inverse_dynamics needs a `video`")
        if self.image is None and self.video is None:
            raise ArgumentError("{} needs an `image`", self.mode)
        predicts_actions = self.mode != "forward_dynamics"
        if predicts_actions == (self.actions is not None):
            raise ArgumentError("`actions` go with forward_dynamics, which needs them; the other modes predict them")
        if self.action_latents is not None and not predicts_actions:
            raise ArgumentError("`action_latents` is noise for predicted actions, and forward_dynamics predicts none")
        if self.output_type == "actions" and not predicts_actions:
            raise ArgumentError("`output_type` is 'actions', but with `actions` given, forward_dynamics predicts none")
        if self.state is not None and self.mode != "policy":
            raise ArgumentError("`state` goes with the `mode` policy, not with {}", self.mode)
        if self.action_normalization is not None and self.action_statistics is None:
            raise ArgumentError("`action_normalization` needs `action_statistics`")
        return self

    @model_validator(mode="after")
    def _check_cameras(self) -> Self:
        if self.left_image is None and self.right_image is None:
            return self
        if self.left_image is None or self.right_image is None or self.image is None:
            raise ArgumentError("`left_image` and `right_image` go together, and with the wrist's `image`")
        if self.view_point != "three_camera_view":
            raise ArgumentError("With `left_image` the `view_point` is three_camera_view, not {}", self.view_point)
        return self

    def inputs_of(self, sample: int) -> dict[str, Any]:
        inputs = super().inputs_of(sample)
        for name in ("actions", "action_statistics"):
            if getattr(self, name) is not None:
                inputs[name] = recorded(getattr(self, name))
        if self.state is not None:
            inputs["state"] = self.per_sample(self.state)[sample]
        return inputs
