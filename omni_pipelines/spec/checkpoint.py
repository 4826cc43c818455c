"""What `resolve` needs to know about a checkpoint. All of it can be read from the configs, without weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.world_model import WorldModel

IS_WORLD_MODEL = "a world model, as Sim-Bimanual and Sim-Transfer are. Only Cosmos3WorldPipeline runs it."
IS_NO_WORLD_MODEL = (
    "no world model. Cosmos3WorldPipeline runs Sim-Bimanual, Sim-Transfer and mini-world. "
    "Cosmos3VideoPipeline, Cosmos3ActionPipeline and Cosmos3TransferPipeline make videos with the others."
)


class CheckpointDefaults(BaseModel):
    """`omni_defaults.json`, in which a checkpoint may say how it is best used."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    format_version: Literal[1] = 1
    torch_dtype: Literal["float32", "bfloat16", "float16"] | None = None
    modes: list[Literal["image", "video", "action", "transfer", "edit", "world"]] | None = None  # it was trained for
    sizes: list[tuple[int, int]] | None = None  # each (width, height), if it was trained at a few sizes only
    image: dict[str, Any] = {}  # arguments, which override the default recipe's
    video: dict[str, Any] = {}
    world: dict[str, Any] | None = None
    policy: dict[str, Any] | None = None  # the same for a robot policy. They hold for its `domain_name` alone.
    action_statistics: dict[str, Any] | None = None  # a world model's, from the file that its config names
    training: dict[str, Any] | None = None  # settings of `train_lora`
    upsampler: str | None = None  # the model that `upsample=True` means, if not its own reasoner
    upsampling: dict[str, Any] = {}  # for a language model: the arguments of its `Upsampler`


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """The default values stand for a checkpoint that is not known yet, and that so rules nothing out."""

    is_edge: bool = False
    is_published: bool = False  # one of NVIDIA's, by its name
    distilled_steps: int | None = None
    spatial_stride: int = 1  # pixels for each latent, along the height and the width
    temporal_stride: int = 4  # frames for each latent frame after the first
    patch_size: int = 1  # latents for each token, along the height and the width
    makes_audio: bool = False
    uses_system_prompt: bool = False
    uses_native_schedule: bool = False
    video_negative_prompt: str | None = ""  # its assets/negative_prompt.json, or None if it has no such file
    world: WorldModel | None = None  # of a causal checkpoint, which runs in no other mode
    defaults: CheckpointDefaults = field(default_factory=CheckpointDefaults)

    @property
    def family(self) -> Literal["base", "edge", "distilled"]:
        if self.distilled_steps or self.world:
            return "distilled"
        return "edge" if self.is_edge else "base"

    @property
    def trained_modes(self) -> Sequence[str] | None:
        """None if it may be used for every mode but that of world models."""
        if self.world is not None:
            return ["world"]
        if self.defaults.modes:
            return self.defaults.modes
        return ["image", "video"] if self.distilled_steps else None

    def supports(self, mode: str) -> bool:
        if mode == "world":
            return self.world is not None
        return self.trained_modes is None or mode in self.trained_modes

    def for_any_mode(self) -> "Checkpoint":
        """For work that needs only the VAE."""
        return replace(self, world=None, defaults=self.defaults.model_copy(update={"modes": None}))

    def require_size(self, height: int, width: int) -> None:
        stride = self.spatial_stride
        for name, side in (("height", height), ("width", width)):
            below = side - side % stride
            if below != side:
                nearest = f"{below} or {below + stride}" if below else stride
                raise ArgumentError(
                    "`{}` should be a multiple of {}, such as {} (got {}).", name, stride, nearest, side
                )

    def trimmed_size(self, height: int, width: int) -> tuple[int, int]:
        """Rounded down to multiples of the VAE's stride, but to no less than one."""
        stride = self.spatial_stride
        return max(stride, height - height % stride), max(stride, width - width % stride)

    def whole_frames(self, count: int, *, round_up: bool) -> int:
        """The VAE takes one frame, and then a whole number of steps in time."""
        rounding = math.ceil if round_up else math.floor
        return rounding((count - 1) / self.temporal_stride) * self.temporal_stride + 1

    def frames_in(self, latent_frames: int) -> int:
        return 1 + (latent_frames - 1) * self.temporal_stride

    def latent_frames_for(self, frames: int) -> int:
        """The last one may be only partly filled."""
        return 1 + math.ceil((frames - 1) / self.temporal_stride)

    def latent_grid(self, frames: int, height: int, width: int) -> tuple[int, int, int]:
        latent_frames = (frames - 1) // self.temporal_stride + 1
        return latent_frames, height // self.spatial_stride, width // self.spatial_stride
