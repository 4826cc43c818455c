"""What a causal checkpoint says of itself, in a block of its transformer's config. The names are the published ones."""

from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

from omni_pipelines.spec.video_requests import CONTROLS

_ACTION_SCHEMA = 5  # Earlier exports lay their rows out differently.


class _Block(BaseModel):
    model_config = ConfigDict(frozen=True, extra="ignore", defer_build=True)


class WorldEmbodiment(_Block):
    domain_id: NonNegativeInt
    input_action_dim: PositiveInt


class Conditioning(_Block):
    """What steers the world: actions, or else a control video."""

    mode: Literal["action", "control_video"] = "action"
    schema_version: int | None = None

    action_tokens_per_frame: NonNegativeInt = 0
    embodiments: dict[str, WorldEmbodiment] = {}
    default_embodiment: str | None = None
    layout: dict[str, Any] | None = None
    normalizer: dict[str, Any] | None = None

    hints: tuple[str, ...] = ()  # the controls that it follows
    emphasize_control_in_prompt: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.mode == "control_video":
            if not self.hints or not set(self.hints) <= set(CONTROLS):
                raise ValueError(f"should have `hints` among {', '.join(CONTROLS)}")
            return self
        if self.schema_version != _ACTION_SCHEMA:
            raise ValueError(f"has `schema_version` {self.schema_version}, and only {_ACTION_SCHEMA} is implemented")
        if self.default_embodiment not in self.embodiments:
            raise ValueError("should have its `default_embodiment` among its `embodiments`")
        if len({embodiment.input_action_dim for embodiment in self.embodiments.values()}) > 1:
            raise ValueError("should have one `input_action_dim` for all `embodiments`")
        if self.layout is not None and (self.layout.get("id"), self.action_width) != ("unified_v1", 59):
            raise ValueError("has a `layout` other than unified_v1, whose rows have 59 values")
        if self.normalizer is not None and self.normalizer.get("method") != "global_asinh_unified_v1":
            raise ValueError("has a `normalizer` other than global_asinh_unified_v1")
        return self

    @property
    def action_width(self) -> int:
        return next(iter(self.embodiments.values())).input_action_dim


class Sampler(_Block):
    sample_type: Literal["sde"] = "sde"
    num_train_timesteps: Literal[1000] = 1000
    t_list: Annotated[tuple[float, ...], Field(min_length=1)]  # each step's noise level

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.t_list[0] != 1 or not all(before > after for before, after in pairwise((*self.t_list, 0))):
            raise ValueError("should have a `t_list` that falls from 1 and stays above 0")
        return self


class WorldModel(_Block):
    """Its counts are of latent frames."""

    schema_version: Literal[1] = 1
    attention_mode: Literal["three_way"] = "three_way"
    chunk_size: PositiveInt
    window_frames: PositiveInt | None = None  # with the sinks and the frame being made. None keeps every frame.
    sink_frames: NonNegativeInt = 0  # The first frames, which never leave the window.
    fixed_step_sampler_config: Sampler
    conditioning: Conditioning

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.window_frames is not None and self.window_frames < self.sink_frames + 2:
            raise ValueError("`window_frames` should be at least 2 more than `sink_frames`")
        if not self.takes_actions and self.chunk_size != 1:
            raise ValueError("a control video is implemented only with a `chunk_size` of 1")
        return self

    @property
    def takes_actions(self) -> bool:
        """Otherwise it follows a control video."""
        return self.conditioning.mode == "action"

    @property
    def sigmas(self) -> tuple[float, ...]:
        return self.fixed_step_sampler_config.t_list

    @property
    def defaults(self) -> dict[str, Any]:
        """Arguments of a call. Bimanual was trained without a system prompt, whatever its model_index.json says."""
        return {
            "num_inference_steps": len(self.sigmas),
            "window_frames": self.window_frames,
            "sink_frames": self.sink_frames,
            "use_system_prompt": not self.takes_actions,
        }
