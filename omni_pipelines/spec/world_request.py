"""The arguments of a world model's rollout."""

from typing import Annotated, Any, Self

from pydantic import Field, PlainValidator, model_validator

from omni_pipelines.spec.action_request import ActionRequest
from omni_pipelines.spec.arguments import Count, Index
from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.inputs import recorded
from omni_pipelines.spec.limits import require_within
from omni_pipelines.spec.requests import Shape
from omni_pipelines.spec.settings import Setting
from omni_pipelines.spec.video_requests import FramesRequest, TransferRequest, control_sources

_SHARED = {**TransferRequest.settings(), **ActionRequest.settings()}  # A flag or a column means one thing in all modes.


class WorldRequest(FramesRequest, Shape):
    """Its checkpoint calls for this mode, and no argument does."""

    kind = "world"
    omitted = frozenset(
        {"negative_prompt", "guidance_scale", "guidance_interval", "normalize_cfg", "guider", "flow_shift", "sigmas"}
        | {"video", "generator", "latents", "step_cache"}
    )

    guidance_scale: float | None = 1.0
    flow_shift: str = "scheduler"

    height: Annotated[Count | None, _SHARED["height"]] = None
    """Without a size, a world's first image shrinks to fit the 480 tier, as in training, so 640×360 gives 640×352."""
    width: Annotated[Count | None, _SHARED["width"]] = None
    num_frames: Annotated[Count | None, _SHARED["num_frames"]] = None
    actions: Annotated[Any, _SHARED["actions"]] = None
    """A world also takes cosmos-framework's object around the rows, and stands still without any."""
    domain_name: Annotated[str | Annotated[list[str], Field(min_length=1)] | None, _SHARED["domain_name"]] = None
    """A world also takes a list, with a name for each row."""
    normalized: Annotated[bool, Setting(bool, "Take --actions as normalized already.")] = False
    controls: Annotated[dict[str, Any] | None, PlainValidator(control_sources), _SHARED["controls"]] = None
    """A world takes one control, which is stretched to its size, and refused if that would distort it by over 3%."""
    window_frames: Annotated[
        Count | None, Setting(int, "The number of latent frames that a new one attends to, with the sinks and itself.")
    ] = None
    """The default comes from the checkpoint. One that has no window keeps every frame."""
    sink_frames: Annotated[Index, Setting(int, "The number of first latent frames that never leave the window.")] = 0

    @model_validator(mode="after")
    def _check_world(self) -> Self:
        if (self.height is None) != (self.width is None):
            raise ArgumentError("Give both `width` and `height`, or neither")
        if self.height is not None and self.width is not None:
            self.require_room(self.height, self.width, 1)
        require_within("world_frames", self.num_frames or 0, Message("`num_frames`"))
        if self.window_frames is not None:
            require_within("window_frames", self.window_frames, Message("`window_frames`"))
            if self.window_frames < self.sink_frames + 2:
                raise ArgumentError("`window_frames` should be at least 2 more than `sink_frames` {}", self.sink_frames)
        if self.controls is not None:
            self._check_control(self.controls)
        return self

    def _check_control(self, controls: dict[str, Any]) -> None:
        if len(controls) > 1 or any(source is None for source in controls.values()):
            raise ArgumentError("`controls` should have one video for a world model, as in {}", '{"depth": "a.mp4"}')
        for name in ("image", "actions", "domain_name", "normalized"):
            if getattr(self, name) is not None and getattr(self, name) is not False:
                raise ArgumentError("`{}` does not go with `controls`", name)

    def inputs_of(self, sample: int) -> dict[str, Any]:
        inputs = super().inputs_of(sample)
        if self.actions is not None:
            inputs["actions"] = recorded(self.actions)
        if self.controls is not None:
            inputs["controls"] = {name: recorded(source) for name, source in self.controls.items()}
        return inputs

    def saved_settings(self, seeds: Any) -> list[dict[str, Any]]:
        samples = super().saved_settings(seeds)
        return [{name: value for name, value in sample.items() if name not in self.omitted} for sample in samples]
